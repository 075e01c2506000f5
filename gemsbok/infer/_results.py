"""Turn a method's points into a Posterior."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gemsbok.harvest._scopes import Path
from gemsbok.infer._batches import check_room, over_draws
from gemsbok.infer._model import ByPath, Data, Model, as_key, nested, seeds
from gemsbok.infer._placer import Task
from gemsbok.infer._posterior import Origin, Posterior
from gemsbok.infer._staging import stage
from gemsbok.infer._target import Target


class Results:
    def __init__(self, target: Target, num_draws: int) -> None:
        self.target, self.model = target, target.model
        self.check_room(num_draws)

    def check_room(self, num_draws: int) -> None:
        check_room(
            {str(self.model.site(p)): types for p, types in self.target.value_types.items()},
            num_draws,
            "Make fewer draws, or hide a deterministic site with ppl.block(program, name).",
        )

    def posterior(
        self,
        method: str,
        points: np.ndarray,
        rng: np.random.Generator,
        stats: Any = None,
        **more: Any,
    ) -> Posterior:
        """`points` has the shape (chains, draws, coordinates)."""
        # Draws come first, so that a longer run begins with the same keys.
        keys = seeds(rng, *points.shape[1::-1]).swapaxes(0, 1)
        constrain = stage(
            lambda data, seed, u: self.target.values(data, as_key(seed), u),
            self.model.data,
            keys[0, 0],
            self.model.example,
        )
        return self.from_values(method, over_draws(constrain, keys, points), stats, **more)

    def from_values(
        self, method: str, values: Mapping[Path, list[Any]], stats: Any = None, **more: Any
    ) -> Posterior:
        model = self.model
        origin = Origin(
            latents=tuple(
                path for path in model.facts if path in values and path not in model.imputed
            ),
            summed_out=tuple(path for path in model.discrete if path not in values),
            observed=tuple(model.data.observed),
        )
        likelihood = _Likelihood(model, values, self.target.is_derived)
        return Posterior(
            method, nested(model.filled(values)), stats or {}, origin, likelihood, **more
        )


class _Likelihood:
    """The observed data, and the log-density of each of its parts at each draw."""

    def __init__(self, model: Model, values: Mapping[Path, list[Any]], is_derived: bool) -> None:
        self.model, self.is_available = model, not is_derived
        self.given = ByPath((path, values[path]) for path in model.facts if path in values)

    @property
    def size(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.model.data.observed))

    def observed(self) -> dict[Any, Any]:
        values = {}
        for path, arrays in self.model.data.observed.items():
            if all(x.is_fully_addressable for x in arrays):
                arrays = list(map(np.asarray, arrays))
                if path in self.model.gaps:
                    arrays = [np.where(self.model.gaps[path], np.nan, arrays[0])]
                values[path] = self.model.site(path).skeleton.fill(arrays)
        return nested(values)

    def pointwise(self) -> dict[Any, Any]:
        model = self.model
        if not self.is_available:
            raise NotImplementedError(
                "Some draws were summed out over all the data at once, so the likelihood has no "
                "term for each observation. Make those draws inside the observed site's simulator, "
                "or use MixtureSameFamily."
            )

        def terms(data: Data, given: Any) -> Any:
            written = model.run(Task.TERMS, data, jax.random.key(0), given=given)
            return ByPath((path, written[path].term) for path in data.observed)

        one = jax.tree.map(lambda x: x[0, 0], self.given)
        count = jax.tree.leaves(self.given)[0].shape[:2]
        types = {str(model.site(path)): model.types(path) for path in model.data.observed}
        check_room(types, count[0] * count[1], "Make fewer draws.")
        result = over_draws(stage(terms, model.data, one), self.given)
        for path, gaps in model.gaps.items():
            is_missing = gaps.all(tuple(range(result[path].ndim - 2, gaps.ndim)))
            result[path] = result[path][:, :, ~is_missing]
        return nested(result)
