"""Intervals of values, for the laws that can give the probability of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gemsbok._jaxpr import is_inexact
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._tfp.corrections.tails import log_between, log_tails
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.support_table import support_of

End = Array | float | None
Flag = Array | bool


class Span(NamedTuple):
    """An interval for each element, which holds an end where `has_low` or `has_high` says so.

    An end that is None is infinite. Ends may be integers, which keeps large ones exact.
    """

    low: End = None
    high: End = None
    has_low: Flag = True
    has_high: Flag = True

    @property
    def mirrored(self) -> "Span":
        """The span of the negated values."""
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return Span(low, high, self.has_high, self.has_low)

    def contains(self, x: Array | float) -> Array:
        above = True if self.low is None else (x > self.low) | (self.has_low & (x == self.low))
        below = True if self.high is None else (x < self.high) | (self.has_high & (x == self.high))
        return jnp.logical_and(above, below)

    def __and__(self, other: "Span") -> "Span":
        low, has_low = _later_start(self, other)
        high, has_high = _later_start(self.mirrored, other.mirrored)
        return Span(low, None if high is None else -high, has_low, has_high)

    def only(self, flag: Flag) -> "Span":
        """The span where a flag is true, and an empty one elsewhere."""
        endless = infinity_like(next((x for x in (self.low, self.high) if x is not None), 0.0))
        low = jnp.where(flag, -endless if self.low is None else self.low, endless)
        return self._replace(low=low, has_low=jnp.logical_and(flag, self.has_low))

    def loosened(self, slack: Slack) -> "Span":
        """The span with its ends moved, so that a point within the slack of one counts as at it."""

        def moved(end: End, is_closed: Flag, side: int) -> End:
            if end is None or not is_inexact(end):
                return end
            return end + jnp.where(is_closed, side * slack, -side * slack)

        low, high = moved(self.low, self.has_low, -1), moved(self.high, self.has_high, 1)
        return self._replace(low=low, high=high)

    def integer_ends(self) -> tuple[Array | None, Array | None]:
        """The first and the last integer inside, as floats."""
        first, last = _first_integer(self), _first_integer(self.mirrored)
        return first, None if last is None else -last

    def mapped(self, function: Callable[..., Array]) -> "Span":
        """The span, with each of its arrays rearranged."""
        return Span._make(x if x is None or np.ndim(x) == 0 else function(x) for x in self)


def _first_integer(span: Span) -> Array | None:
    if (low := span.low) is None:
        return None
    if not is_inexact(low):
        low = jnp.where(is_infinite(low), jnp.where(low > 0, np.inf, -np.inf), real(low))
    return jnp.where(span.has_low, jnp.ceil(low), jnp.floor(low) + 1)


def _later_start(first: Span, second: Span) -> tuple[End, Flag]:
    if first.low is None or second.low is None:
        return (second.low, second.has_low) if first.low is None else (first.low, first.has_low)
    has = (first.has_low | (first.low < second.low)) & (second.has_low | (second.low < first.low))
    return jnp.where(first.low > second.low, first.low, second.low), has


def sides(comparison: str, bound: Array | float, holds: Flag) -> list[Span]:
    """The spans where `x <comparison> bound` holds, or where it doesn't."""
    endless = infinity_like(bound)
    if comparison in ("eq", "ne"):
        equal = holds == (comparison == "eq")
        below = Span(jnp.where(equal, bound, -endless), bound, True, equal)
        return [below, Span(jnp.where(equal, endless, bound), None, False)]
    is_below = holds == (comparison in ("lt", "le"))
    is_closed = holds == (comparison in ("le", "ge"))
    ends = jnp.where(is_below, -endless, bound), jnp.where(is_below, bound, endless)
    return [Span(*ends, is_closed, is_closed)]


def stacked_spans(spans: Sequence[Span], shape: tuple[int, ...], dtype: DTypeLike) -> Span:
    """Several spans of floats along a new first axis, for vmap."""
    lows, highs, *flags = zip(*spans, strict=True)
    ends = [
        [jnp.asarray(endless if end is None else end, dtype) for end in column]
        for column, endless in ((lows, -np.inf), (highs, np.inf))
    ]
    return Span(*(jnp.stack([jnp.broadcast_to(x, shape) for x in xs]) for xs in (*ends, *flags)))


def real(value: ArrayLike) -> Array:
    value = jnp.asarray(value)
    return value if is_inexact(value) else value.astype(float)


def signed(value: ArrayLike) -> Array:
    """Floats as they are, and flags and integers in a type that can be negated without loss."""
    value = jnp.asarray(value)
    if is_inexact(value):
        return value
    wide = jnp.result_type(int)
    fits = value.dtype == bool or jnp.iinfo(value.dtype).max <= jnp.iinfo(wide).max
    return value.astype(wide if fits else float)


def infinity_like(value: ArrayLike) -> Array:
    """Infinity. Among integers, which a float would round, the largest stands for it."""
    dtype = jnp.result_type(value)
    return jnp.asarray(np.inf if is_inexact(value) else jnp.iinfo(dtype).max, dtype)


def is_infinite(value: ArrayLike) -> Array:
    return jnp.abs(value) >= infinity_like(value)


def log_mass(distribution: tfd.Distribution, span: Span) -> Array:
    """The log-probability that one of TFP's scalar distributions falls in a span."""
    low, high = span.low, span.high
    if support_of(distribution).is_integer:
        first, high = span.integer_ends()
        low = None if first is None else first - 1
    if low is None:
        return jnp.zeros(()) if high is None else log_tails(distribution, high)[0]
    return log_tails(distribution, low)[1] if high is None else log_between(distribution, low, high)
