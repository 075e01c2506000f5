"""Arithmetic on log-densities and on intervals, with gradients that are never NaN."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._jaxpr import is_inexact
from gemsbok.ppl._density.unbroadcast import compactly
from gemsbok.ppl._tfp.log_arithmetic import log_difference as log_difference
from gemsbok.ppl._tfp.log_arithmetic import log_sum as log_sum


class Score(NamedTuple):
    """A log-density for each cell: a part of a value that is independent of the others.

    `dims` counts the continuous dimensions that it is a density in. At a point with mass, a
    density with more of them is negligible, so the two must never be added.
    """

    logp: Any
    dims: Any  # an int, where it is the same for every value
    terms: Any = None  # finer terms with the same sum, each conditional on those before

    def reduced(self, ndims: int) -> "Score":
        """The score of cells that span all but the first axes."""
        axes = tuple(range(ndims, jnp.ndim(self.logp)))
        if not axes:
            return self
        count = int(np.prod(self.logp.shape[ndims:]))
        dims = self.dims * count if isinstance(self.dims, int) else self.dims.sum(axes)
        return Score(self.logp.sum(axes), dims, self.finest)

    @property
    def finest(self) -> Any:
        return self.logp if self.terms is None else self.terms

    def plus(self, log_weight: Any) -> "Score":
        return Score(self.logp + log_weight, self.dims)

    def only(self, possible: Any) -> "Score":
        return Score(jnp.where(possible, self.logp, -np.inf), self.dims)


def joined(scores: Sequence[Score], ndims: int) -> Score:
    """The score of independent parts together."""
    parts = [score.reduced(ndims) for score in scores]
    if len(parts) == 1:
        return parts[0]
    return Score(total(p.logp for p in parts), total(p.dims for p in parts))


def total(terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def stacked(scores: Sequence[Score]) -> Score:
    """Several scores along a new first axis."""
    logp = jnp.stack(jnp.broadcast_arrays(*(score.logp for score in scores)))
    dims = [score.dims for score in scores]
    if all(isinstance(each, int) and each == dims[0] for each in dims):
        return Score(logp, dims[0])
    return Score(logp, jnp.stack([jnp.broadcast_to(each, logp.shape[1:]) for each in dims]))


def for_each(function: Callable[[Any], Score], rows: Any) -> Score:
    """A function's score for each row, along a new first axis. It is traced only once."""
    fixed_dims = []

    def one(row: Any) -> tuple[Any, Any]:
        score = function(row)
        if isinstance(score.dims, int):
            fixed_dims.append(score.dims)
        return score.logp, None if fixed_dims else jnp.broadcast_to(score.dims, score.logp.shape)

    logp, dims = compactly(lambda: jax.vmap(one)(rows))
    return Score(logp, fixed_dims[0] if fixed_dims else dims)


def marginalise(ways: Score) -> Score:
    """Add up exclusive ways to get a value, which run along the first axis."""
    if isinstance(ways.dims, int):
        return Score(log_sum(ways.logp), ways.dims)
    fewest = jnp.where(ways.logp == -np.inf, ways.dims.max(0), ways.dims).min(0)
    return Score(log_sum(jnp.where(ways.dims > fewest, -np.inf, ways.logp)), fewest)


def certain(condition: Any) -> Any:
    """The log-probability of something that isn't random."""
    return jnp.where(condition, 0.0, -np.inf)


def real(value: Any) -> Any:
    value = jnp.asarray(value)
    return value if is_inexact(value) else value.astype(float)


def signed(value: Any) -> Any:
    """Floats as they are, and flags and integers in a type that can be negated without loss."""
    value = jnp.asarray(value)
    if is_inexact(value):
        return value
    wide = jnp.result_type(int)
    fits = value.dtype == bool or jnp.iinfo(value.dtype).max <= jnp.iinfo(wide).max
    return value.astype(wide if fits else float)


def infinity_like(value: Any) -> Any:
    """Infinity. Among integers, which a float would round, the largest stands for it."""
    dtype = jnp.result_type(value)
    return np.asarray(np.inf if is_inexact(value) else jnp.iinfo(dtype).max, dtype)


def is_infinite(value: Any) -> Any:
    return jnp.abs(value) >= infinity_like(value)


def rounding(value: Any) -> Any:
    """How far rounding may have moved a value that was computed."""
    if not is_inexact(value):
        return 0.0
    size = jnp.abs(lax.stop_gradient(value))
    return 4 * jnp.finfo(value.dtype).eps * jnp.where(jnp.isfinite(size), size, 0)


class Span(NamedTuple):
    """An interval for each element. An end that is None is infinite.

    Ends may be integers, which keeps large ones exact.
    """

    low: Any = None
    high: Any = None
    has_low: Any = True
    has_high: Any = True

    @property
    def mirrored(self) -> "Span":
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return Span(low, high, self.has_high, self.has_low)

    def contains(self, x: Any) -> Any:
        above = True if self.low is None else (x > self.low) | (self.has_low & (x == self.low))
        below = True if self.high is None else (x < self.high) | (self.has_high & (x == self.high))
        return above & below

    def __and__(self, other: "Span") -> "Span":
        low, has_low = _later(self.low, self.has_low, other.low, other.has_low)
        first, second = self.mirrored, other.mirrored
        high, has_high = _later(first.low, first.has_low, second.low, second.has_low)
        return Span(low, None if high is None else -high, has_low, has_high)

    def loosened(self, slack: Any) -> "Span":
        """Ends moved so that a point within the slack of one counts as being at it."""

        def moved(end: Any, is_closed: Any, side: int) -> Any:
            if end is None or not is_inexact(end):
                return end
            return end + jnp.where(is_closed, side * slack, -side * slack)

        return self._replace(
            low=moved(self.low, self.has_low, -1), high=moved(self.high, self.has_high, 1)
        )

    def whole_ends(self) -> tuple[Any, Any]:
        """The first and the last whole number inside."""
        first = last = None
        low, high = (_as_float(end) for end in (self.low, self.high))
        if low is not None:
            first = jnp.where(self.has_low, jnp.ceil(low), jnp.floor(low) + 1)
        if high is not None:
            last = jnp.where(self.has_high, jnp.floor(high), jnp.ceil(high) - 1)
        return first, last

    def mapped(self, function: Any) -> "Span":
        """The span, with each of its arrays rearranged."""
        return Span(
            *(part if part is None or np.ndim(part) == 0 else function(part) for part in self)
        )


def _as_float(end: Any) -> Any:
    if end is None or is_inexact(end):
        return end
    return jnp.where(is_infinite(end), jnp.where(end > 0, np.inf, -np.inf), real(end))


def _later(first: Any, has_first: Any, second: Any, has_second: Any) -> tuple[Any, Any]:
    if first is None or second is None:
        return (second, has_second) if first is None else (first, has_first)
    has = (has_first | (first < second)) & (has_second | (second < first))
    return jnp.where(first > second, first, second), has
