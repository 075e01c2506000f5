"""Turn a method's points into a Posterior."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import Path, nested
from gemsbok.infer._model import Data, Model, Target, Task
from gemsbok.infer._results.posterior import Origin, Posterior
from gemsbok.infer._runtime.cache import MemoKey, Work
from gemsbok.infer._runtime.devices import Placement
from gemsbok.infer._runtime.draws import as_key, bytes_of, check_room, over_draws, seeds
from gemsbok.infer._runtime.processes import is_global
from gemsbok.infer._runtime.staging import Staged, stage
from gemsbok.infer._types import ByPath, Named, Rng, SiteValues, Values
from gemsbok.infer._warning import warn
from gemsbok.ppl._internal import DeterministicSite, Names, as_paths, check_exist, covers

MAX_UNASKED_BYTES = 2**28  # of deterministic sites, in all


class Results:
    """Maps a method's points to the values of the sites, and makes a `Posterior` of them.

    It is made before the fit, so that a result that would be too large is refused at once. `record`
    names the deterministic sites to keep. By default they are those that are small.
    """

    def __init__(self, target: Target, num_draws: int, record: Names | None = None) -> None:
        self.target, self.model, self.placement = target, target.model, Placement.now()
        derived = [p for p in self.model.paths(DeterministicSite) if p in target.value_types]
        if record is None:
            self.skipped = self._too_large(derived, num_draws)
        else:
            check_exist(as_paths(record), list(self.model.uses))
            self.skipped = [path for path in derived if not covers(as_paths(record), path)]
        self.check_room(num_draws)

    def _too_large(self, paths: list[Path], num_draws: int) -> list[Path]:
        sizes = {path: num_draws * bytes_of(self.target.value_types[path]) for path in paths}
        skipped = []
        while sum(sizes.values()) > MAX_UNASKED_BYTES:
            skipped.append(path := max(sizes, key=sizes.__getitem__))
            warn(
                f"{num_draws} draws of {self.model.site(path)} would take "
                f"{sizes.pop(path) / 2**20:,.0f} MiB, so it is left out of the samples. Name the "
                "deterministic sites to keep with record=[...], or compute it for a few draws "
                "afterwards with infer.predict(..., names=..., num_samples=...)."
            )
        return skipped

    def check_room(self, num_draws: int) -> None:
        types = {p: each for p, each in self.target.value_types.items() if p not in self.skipped}
        check_room(
            {str(self.model.site(path)): each for path, each in types.items()},
            num_draws,
            "Make fewer draws. Leave a deterministic site out of record, or hide it with "
            "ppl.block(program, name).",
        )

    def posterior(
        self, method: str, points: np.ndarray, rng: Rng, stats: Named | None = None, **more: Any
    ) -> Posterior:
        """`points` has the shape (chains, draws, coordinates)."""
        # Draws come first, so that a longer run begins with the same keys.
        keys = seeds(rng, *points.shape[1::-1]).swapaxes(0, 1)
        model, values = self.model, self._values(keys, points)
        origin = Origin(
            latents=tuple(p for p in model.site_info if p in values and p not in model.imputed),
            summed_out=tuple(path for path in model.discrete if path not in values),
            observed=tuple(model.data.observed),
            columns=model.traced.columns,
        )
        likelihood = _ModelLikelihood(model, values, self.target.is_derived)
        samples = nested(model.filled(values))
        return Posterior(method, samples, dict(stats or {}), origin, likelihood, **more)

    def compile(self, point: np.ndarray) -> None:
        """Do now what would delay `posterior`."""
        self._values(np.zeros((1, 1, 2), np.uint32), point[None, None])

    def _values(self, keys: np.ndarray, points: np.ndarray) -> Values:
        def values(data: Data, seed: jax.Array, u: jax.Array) -> Values:
            return self.target.values(data, as_key(seed), u, self.skipped)

        model, key = self.model, MemoKey(Work.VALUES, (self.target.task, *self.skipped))
        constrain = model.memo.stage(key, values, model.data, keys[0, 0], model.example)
        return over_draws(constrain, keys, points)


class _ModelLikelihood:
    """The observed data, and the log-density of each of its parts at each draw."""

    def __init__(self, model: Model, values: SiteValues, is_derived: bool) -> None:
        self.model, self.is_derived, self.placement = model, is_derived, Placement.now()
        self.is_global = any(map(is_global, jax.tree.leaves((model.data, model.traced.constants))))
        # Unasked, nothing may wait for other processes: perhaps only one of them is saving.
        observed = [] if is_derived or self.is_global else jax.tree.leaves(model.data.observed)
        self.size = sum(x.size for x in observed)
        # A copy, since the user may change the samples in place.
        random = [path for path in model.site_info if path in values]
        self.given = ByPath((path, list(map(np.array, values[path]))) for path in random)
        if model.traced.holds_objects and not is_derived:
            _ = self._staged  # now, while the user's objects are as they were in the fit

    def observed(self) -> dict[Any, Any]:
        values = {}
        for path, arrays in self.model.data.observed.items():
            if all(x.is_fully_addressable or x.is_fully_replicated for x in arrays):
                copies = [np.asarray(x) for x in arrays]
                if path in self.model.gaps:
                    copies = [np.where(self.model.gaps[path], np.nan, copies[0])]
                values[path] = self.model.site(path).skeleton.combine(copies)
        return nested(values)

    @cached_property
    def _staged(self) -> Staged:
        def terms(data: Data, given: SiteValues) -> PyTree:
            written = self.model.run(Task.TERMS, data, jax.random.key(0), given=given)
            return ByPath((path, written[path].term) for path in data.observed)

        return stage(terms, self.model.data, jax.tree.map(lambda x: x[0, 0], self.given))

    def pointwise(self, picks: slice | np.ndarray) -> dict[Any, Any]:
        with self.placement.resumed(alone=not self.is_global):
            return self._terms(jax.tree.map(lambda x: x[:, picks], self.given))

    def _terms(self, given: SiteValues) -> dict[Any, Any]:
        model = self.model
        if self.is_derived:
            raise NotImplementedError(
                "Some draws were summed out over all the data at once, so the likelihood has no "
                "term for each observation. Make those draws inside the observed site's simulator, "
                "or use MixtureSameFamily."
            )
        count = jax.tree.leaves(given)[0].shape[:2]
        types = {str(model.site(path)): model.types(path) for path in model.data.observed}
        check_room(types, count[0] * count[1], "Use fewer, with log_likelihood(num_samples=...).")
        result = over_draws(self._staged, given)
        for path, gaps in model.gaps.items():
            is_missing = gaps.all(tuple(range(result[path].ndim - 2, gaps.ndim)))
            result[path] = result[path][:, :, ~is_missing]
        return nested(result)
