"""The density over unconstrained coordinates, for samplers that aren't ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from gemsbok._jaxpr import PyTree, own_settings
from gemsbok.effects._internal import nested
from gemsbok.infer._model import Data, Gaps, HiddenValues, Model, Starts, Target
from gemsbok.infer._results.collect import Results
from gemsbok.infer._results.posterior import Posterior
from gemsbok.infer._runtime.devices import Placement, placed
from gemsbok.infer._runtime.draws import host_rng
from gemsbok.infer._types import Named, Program


@dataclass(frozen=True)
class Unconstrained:
    """A model as a density over one real vector.

    Attributes:
        log_density: From a vector to its log-density, Jacobians included. It is a pytree that
            holds the arguments and the observed data, so a jit can take it as an argument.
        start: A vector at which the density and its gradient are finite.
        constrain: From a vector to the values of the latent and deterministic sites. If any of
            those are discrete they are drawn, and it takes a key as well. Given a key, it also
            draws the hidden values that the density sums out.
        to_posterior: From an array of shape (chains, draws, len(start)) to a Posterior.
    """

    log_density: Callable[[Any], Any]
    start: jax.Array
    constrain: Callable[..., dict[Any, Any]]
    to_posterior: Callable[[Any], Posterior]


@placed(keeps_mesh=True)  # what it returns is called under the user's mesh
def unconstrain(
    program: Program,
    key: jax.Array,
    /,
    *args: PyTree,
    observed: Named | None = None,
    init: Named | None = None,
) -> Unconstrained:
    """The posterior of `program(key, *args)` as any gradient-based sampler wants it.

    >>> from gemsbok import ppl
    >>> model = ppl.seed(lambda: ppl.sample("x", ppl.distributions.Exponential(1)))
    >>> problem = unconstrain(model, jax.random.key(0), init={"x": 1.0})
    >>> round(float(problem.log_density(problem.start)), 4)
    -1.0
    >>> float(problem.constrain(problem.start)["x"])
    1.0
    """
    rng = host_rng(key)
    model = Model(program, args, observed, Gaps.IMPUTED)
    starts, target = Starts(model, init), Target(model)
    start, seed = starts.find(target.gradient, rng).point, rng.integers(2**63)

    def as_vector(u: ArrayLike) -> jax.Array:
        if (u := jnp.asarray(u, start.dtype)).shape != start.shape:
            raise ValueError(f"Expected shape {start.shape}, not {u.shape}. For many, use vmap.")
        return u

    @own_settings()
    def log_density(data: Data, u: ArrayLike) -> jax.Array:
        return target.log_density(data, as_vector(u))

    @own_settings()
    def constrain(u: ArrayLike, key: jax.Array | None = None) -> dict[Any, Any]:
        if key is None and target.draws_values:
            raise TypeError("Some of this model's values are drawn: call constrain(vector, key).")
        inputs = model.data, jax.random.key(0) if key is None else key, as_vector(u)
        values = target.values(*inputs)
        return nested(model.filled(values if key is None else {**values, **hidden()(*inputs)}))

    @cache
    def hidden() -> HiddenValues:
        return HiddenValues(target, list(HiddenValues.types(target)))

    def to_posterior(points: ArrayLike) -> Posterior:
        points = np.asarray(points, start.dtype)
        if points.ndim != 3 or points.shape[2] != model.size or not points.size:
            raise ValueError(f"Expected shape (chains, draws, {model.size}), not {points.shape}.")
        with placement.resumed():
            results = Results(target, points.shape[0] * points.shape[1])
            return results.posterior("unconstrain", points, np.random.default_rng(seed))

    placement = Placement.now()
    density = Partial(log_density, model.data)
    return Unconstrained(density, jnp.asarray(start), constrain, to_posterior)
