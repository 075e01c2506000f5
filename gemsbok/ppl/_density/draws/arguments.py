"""What jax.random's samplers make of arguments that their distributions don't allow.

Some are rounded or clipped, and the distribution of the result is still known. Others give draws
of some other law, which are called strays here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import xp
from gemsbok._jaxpr import is_inexact


def chance(p: Array) -> Array:
    """A probability outside [0, 1] is taken for the nearer end."""
    return jnp.where(p > 1, 1, jnp.where(p < 0, 0, p))


def whole_trials(dtype: np.dtype, trials: Array, p: Array) -> tuple[Array, Array]:
    return xp.floor(trials) if is_inexact(trials) else trials, p


def integer_bounds(dtype: np.dtype, low: Array, stop: Array) -> tuple[Array, Array]:
    """randint's bounds, which are rounded towards zero, and clipped to what the dtype can hold."""

    def within(bound: Array, least: int, most: int) -> Array:
        if not jnp.issubdtype(bound.dtype, jnp.integer):
            bound = bound.astype(jax.dtypes.canonicalize_dtype(int))
        own = jnp.iinfo(bound.dtype)
        if least <= own.min and own.max <= most:
            return bound
        ends = np.array([max(least, own.min), min(most, own.max)], bound.dtype)
        return xp.clip(bound, *ends)

    limits = jnp.iinfo(dtype)
    return within(low, limits.min, limits.max), within(stop, limits.min, limits.max + 1)


def symmetric_only(dtype: np.dtype, mean: Array, cov: Array) -> tuple[Array, Array]:
    """A singular value decomposition makes another covariance out of an asymmetric matrix."""
    gap = abs(cov - xp.swapaxes(cov, -1, -2)).max((-1, -2), keepdims=True)
    return mean, xp.where(gap > 1e-4 * abs(cov).max((-1, -2), keepdims=True), np.nan, cov)


class Stray(NamedTuple):
    """Where `happens`, JAX's draws don't follow the distribution, and lie between the two ends.

    The arguments for which it doesn't happen must form a convex set, so that trying the corners of
    their ranges can rule it out.
    """

    happens: Any
    cause: str
    low: Any = -np.inf
    high: Any = np.inf


Strays = Callable[..., Sequence[Stray]]  # of the draw's dtype and the sampler's arguments


def if_negative(*names: str) -> Strays:
    def strays(dtype: np.dtype, *params: Array) -> list[Stray]:
        return [Stray(x < 0, f"a negative {name}") for x, name in zip(params, names, strict=True)]

    return strays


def of_uniform(dtype: np.dtype, low: Array, high: Array) -> list[Stray]:
    only = low.astype(dtype)
    return [Stray(high <= low, "a maxval that isn't above its minval", only, only)]


def of_truncated_normal(dtype: np.dtype, low: Array, high: Array) -> list[Stray]:
    # Each draw is the float below the upper bound.
    near = 1e-30 + 4 * float(jnp.finfo(dtype).eps) * abs(high)
    cause = "an upper bound that isn't above its lower bound"
    return [Stray(high <= low, cause, high - near, high + near)]


def of_triangular(dtype: np.dtype, left: Array, mode: Array, right: Array) -> list[Stray]:
    return [Stray((mode < left) | (right < mode), "a mode outside its bounds")]


def of_poisson(dtype: np.dtype, rate: Array) -> list[Stray]:
    strays = [Stray(rate < 0, "a negative rate", -1, -1)]
    if dtype.itemsize < 4:
        most = jnp.iinfo(dtype).max
        strays.append(Stray(rate > most - 5 * most**0.5, f"a rate too large for {dtype}"))
    return strays


def of_geometric(dtype: np.dtype, p: Array) -> list[Stray]:
    most = float(jnp.iinfo(dtype).max)
    strays = [
        Stray(p > 1, "a probability above 1", 0, 0),
        Stray(p < 0, "a negative probability", high=1),
        Stray(p == 0, "a probability of 0", most, most),
    ]
    if dtype.itemsize < 4:
        strays.append(Stray(p < 1 - 1e-6 ** (1 / most), f"a probability too small for {dtype}"))
    return strays


def of_bernoulli(dtype: np.dtype, p: Array) -> list[Stray]:
    """The probability is compared with a uniform number of its own width, which may be coarse."""
    if p.dtype.itemsize >= 4:
        return []
    least = 16 * float(jnp.finfo(p.dtype).eps)
    return [Stray((p > 0) & (p < least), f"a probability too small for {p.dtype}")]


def of_rademacher(dtype: np.dtype) -> list[Stray]:
    return [Stray(True, f"the dtype {dtype}, which has no -1")] if dtype.kind in "ub" else []
