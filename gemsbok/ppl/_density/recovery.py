"""What laws share when they draw hidden values given a result."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gemsbok._jaxpr import Value, select
from gemsbok.ppl._density.observation import Mask, both, either
from gemsbok.ppl._density.scores import Score, leading_terms, stacked, total_mass
from gemsbok.ppl._density.spans import Span


class Known(NamedTuple):
    """An array for a value of a graph, which counts only within a mask."""

    array: Array
    where: Mask = None

    def over(self, other: Array | None) -> Array:
        """This array where it counts, and the other elsewhere."""
        if self.where is None or other is None:
            return self.array
        return select(self.where, self.array, other)


# The draws that a result bears on, each drawn given that result. Any other draw, and any entry
# outside a mask, is independent of the result given these, so running the program draws it.
# A value of a scan's body has a leading axis for the steps.
Found = dict[Value, Known]


def merged(*founds: Found) -> Found:
    """All that was found. Where several know an entry, the last one counts."""
    result: Found = {}
    for found in founds:
        for value, new in found.items():
            old = result.get(value)
            result[value] = Known(new.over(old.array), either(old.where, new.where)) if old else new
    return result


def only_where(found: Found, flag: Array) -> Found:
    """What was found if a scalar flag is true, and otherwise nothing."""
    return {value: Known(x, both(where, flag)) for value, (x, where) in found.items()}


def pick(key: Array, ways: Score | Sequence[Score]) -> Array:
    """For each cell, one of the ways that `marginalise` adds up, drawn by its share of the sum."""
    logp = leading_terms(ways if isinstance(ways, Score) else stacked(ways)).logp
    return pick_by_sums(jax.random.uniform(key, logp.shape[1:], logp.dtype), running_shares(logp))


def running_shares(logp: Array) -> Array:
    """The distribution function along the first axis, from weights on a log scale."""
    if len(logp) > 4:
        sums = jnp.cumsum(jnp.exp(logp - logp.max(0)), 0)
    else:  # then XLA fuses it all, as it doesn't across a reduction
        top = reduce(jnp.maximum, logp)
        sums = jnp.stack(list(accumulate(jnp.exp(x - top) for x in logp)))
    return sums / sums[-1]


def pick_by_sums(uniform: Array, shares: Array) -> Array:
    """The first place where `running_shares` pass a uniform number."""
    return (shares[:-1] <= uniform).sum(0)


def draw_within(
    mass: Callable[[Span], Array], value: Value, key: Array, spans: Sequence[Span]
) -> Array:
    """Draw each element of a value, given that it lies in one of some disjoint spans.

    `mass` is that of the value's law. The draw is the least number at which the mass so far reaches
    a uniform share of the whole. The search runs over the numbers that the dtype can hold, so it
    lands exactly on an atom, and it works on a log scale, so far tails are no harder.
    """
    line = _NumberLine(value.dtype)

    def mass_up_to(place: Array) -> Array:
        masses = [mass(span & Span(high=line.number(place))) for span in spans]
        return lax.stop_gradient(jnp.broadcast_to(total_mass(masses), value.shape))

    top = jnp.full(value.shape, line.end, line.places)
    total = mass_up_to(top)
    target = total + jnp.log1p(-jax.random.uniform(key, value.shape, total.dtype))

    def is_open(bracket: _Bracket) -> Array:
        return jnp.isfinite(total) & (bracket.below + 1 < bracket.above)

    def narrow(bracket: _Bracket) -> _Bracket:
        place = line.between(bracket.below, bracket.above)
        so_far = mass_up_to(place)
        is_above = is_open(bracket) & (so_far >= target)
        is_below = is_open(bracket) & ~is_above
        return _Bracket(
            jnp.where(is_below, place, bracket.below),
            jnp.where(is_above, place, bracket.above),
            jnp.where(is_below, jnp.isnan(so_far), bracket.is_unknown),
        )

    start = _Bracket(-top, top, ~jnp.isfinite(total))
    end = lax.while_loop(lambda bracket: is_open(bracket).any(), narrow, start)
    x = line.number(end.above)
    if line.is_float:  # the hardware may read the smallest floats as zero
        x = jnp.where(end.is_unknown, np.nan, jnp.where(x == 0, 0, x))
    return x.astype(value.dtype)


class _Bracket(NamedTuple):
    """Two places on a number line. The draw lies past the first, and not past the second."""

    below: Array
    above: Array
    is_unknown: Array  # the mass at the first is NaN


class _NumberLine:
    """The numbers of a dtype, in order, with an integer place for each. The ends are infinite."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype, self.is_float = np.dtype(dtype), bool(jnp.issubdtype(dtype, jnp.floating))
        self.places = np.dtype(f"i{self.dtype.itemsize}") if self.is_float else jnp.result_type(int)
        endless = np.array(np.inf if self.is_float else 0, self.dtype)
        self.end = int(endless.view(self.places)) if self.is_float else jnp.iinfo(self.places).max

    def number(self, place: Array) -> Array:
        if not self.is_float:
            return place
        size = lax.bitcast_convert_type(jnp.abs(place), self.dtype)
        return jnp.where(place < 0, -size, size)

    def between(self, below: Array, above: Array) -> Array:
        """The next place to try. A distribution function is never asked far beyond the draw."""
        middle = (below >> 1) + (above >> 1) + (below & above & 1)
        is_rising, is_falling = above == self.end, below == -self.end
        last = jnp.abs(jnp.where(is_rising, below, above))
        if self.is_float:
            further = lax.bitcast_convert_type(4 * self.number(last) + 1, self.places)
        else:
            further = 4 * jnp.minimum(last, self.end // 8) + 1
        is_outward = (is_rising != is_falling) & (last < further) & (further < self.end)
        return jnp.where(is_outward, jnp.where(is_rising, further, -further), middle)
