"""Arithmetic on log-densities, with gradients that are never NaN."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gemsbok._jaxpr import select
from gemsbok.ppl._density.unbroadcast import unbroadcast
from gemsbok.ppl._tfp.log_arithmetic import log_sum


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Score:
    """A log-density for each cell, which is a part of a value that is independent of the others.

    `dims` counts the continuous dimensions that it is a density in, so 0 means a mass. Beside a
    mass a density is negligible, and the two must never be added. Where `dims` is the same for
    every value it is an int, and stays one through vmap and scan.

    `terms`, if given, splits each cell's log-density further, each term given those before it.
    """

    logp: Array
    dims: Array | int
    terms: Array | None = None

    def tree_flatten(self) -> tuple[tuple[object, ...], int | None]:
        fixed = self.dims if isinstance(self.dims, int) else None
        return (self.logp, self.dims if fixed is None else None, self.terms), fixed

    @classmethod
    def tree_unflatten(cls, fixed: int | None, arrays: Sequence[Array]) -> "Score":
        return cls(arrays[0], arrays[1] if fixed is None else fixed, arrays[2])

    def spread(self, cells: Sequence[int] | None = None) -> "Score":
        """The score with an entry for every cell, as it must have to be stacked."""
        logp = self.logp if cells is None else jnp.broadcast_to(self.logp, cells)
        dims = self.dims if isinstance(self.dims, int) else jnp.broadcast_to(self.dims, logp.shape)
        return Score(logp, dims, self.terms)

    def reduced(self, ndims: int) -> "Score":
        """The score of larger cells, which span all but the first `ndims` axes."""
        axes = tuple(range(ndims, jnp.ndim(self.logp)))
        if not axes:
            return self
        count = math.prod(self.logp.shape[ndims:])
        dims = self.dims * count if isinstance(self.dims, int) else self.dims.sum(axes)
        return Score(self.logp.sum(axes), dims, self.finest)

    @property
    def finest(self) -> Array:
        return self.logp if self.terms is None else self.terms

    def plus(self, log_weight: ArrayLike) -> "Score":
        return Score(self.logp + log_weight, self.dims)

    def only(self, possible: ArrayLike) -> "Score":
        return Score(jnp.where(possible, self.logp, -np.inf), self.dims)

    def kept(self, seen: Array | np.ndarray | None) -> "Score":
        """The score with the cells outside a mask left out. It must have an entry for each cell."""
        if seen is None:
            return self
        terms = None if self.terms is None else select(seen, self.terms, 0)
        is_mass = isinstance(self.dims, int) and self.dims == 0
        dims = 0 if is_mass else select(seen, jnp.broadcast_to(self.dims, self.logp.shape), 0)
        return Score(select(seen, self.logp, 0), dims, terms)

    def unless(self, is_unknown: ArrayLike) -> "Score":
        """NaN where something shows, only while scoring, that the density isn't known."""
        return Score(jnp.where(is_unknown, np.nan, self.logp), self.dims)


def joined(scores: Sequence[Score], ndims: int) -> Score:
    """The score of independent parts together."""
    parts = [score.reduced(ndims) for score in scores]
    return reduce(lambda a, b: Score(a.logp + b.logp, a.dims + b.dims), parts)


def stacked(scores: Sequence[Score]) -> Score:
    """Several scores along a new first axis."""
    logp = jnp.stack(jnp.broadcast_arrays(*(score.logp for score in scores)))
    dims = [score.dims for score in scores]
    if all(isinstance(each, int) and each == dims[0] for each in dims):
        return Score(logp, dims[0])
    return Score(logp, jnp.stack([jnp.broadcast_to(each, logp.shape[1:]) for each in dims]))


def for_each(function: Callable[[Array], Score], rows: np.ndarray) -> Score:
    """A function's score for each row, along a new first axis. It is traced only once."""
    return unbroadcast(lambda: jax.vmap(lambda row: function(row).spread())(jnp.asarray(rows)))


def marginalise(ways: Score | Sequence[Score]) -> Score:
    """Add up the exclusive ways to get a value: several scores, or the first axis of one."""
    if not isinstance(ways, Score):
        return ways[0] if len(ways) == 1 else marginalise(stacked(ways))
    ways = leading_terms(ways)
    return Score(log_sum(ways.logp), ways.dims)


def leading_terms(ways: Score) -> Score:
    """The ways along a first axis, less the densities that stand beside a mass.

    The result's `dims` is that of their sum.
    """
    if isinstance(ways.dims, int):
        return ways
    fewest = jnp.where(ways.logp == -np.inf, ways.dims.max(0), ways.dims).min(0)
    # A density that isn't known may hide an atom, as a scale of zero does, so its NaN stays.
    is_negligible = (ways.dims > fewest) & ~jnp.isnan(ways.logp)
    return Score(jnp.where(is_negligible, -np.inf, ways.logp), fewest)


def total_mass(masses: Sequence[Array]) -> Array:
    """The log-probability of any of some exclusive events."""
    return masses[0] if len(masses) == 1 else log_sum(list(masses))


def certain(condition: ArrayLike) -> Array:
    """The log-probability of something that isn't random."""
    return jnp.where(condition, 0.0, -np.inf)
