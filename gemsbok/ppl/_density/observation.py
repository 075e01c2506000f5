"""A value of a law of which some entries may be missing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gemsbok._jaxpr import select
from gemsbok.ppl._density.rounding import Slack

# Flags over an array's leading axes. None is true everywhere.
Mask = Array | np.ndarray | None


@dataclass(frozen=True)
class Observation:
    """An array for each of a law's outputs, and a mask of the entries that were seen.

    An entry that wasn't seen may hold anything. A mask has as few axes as will do, so its rank
    tells whether it splits a law's cells, even where it is traced. Outputs whose masks are equal
    share one object, for the same reason. `of` sees to both.
    """

    ys: Sequence[Array]
    seen: Sequence[Mask]
    slack: Slack = 0.0

    @classmethod
    def of(
        cls, ys: Sequence[Array], seen: Sequence[Mask] = (), slack: Slack = 0.0
    ) -> "Observation":
        masks: list[Mask] = []
        for mask in map(coarsest, seen or [None] * len(ys)):
            equal = (other for other in masks if _are_equal(mask, other))
            masks.append(next(equal, mask))
        return cls(list(ys), masks, slack)

    @property
    def is_whole(self) -> bool:
        return all(mask is None for mask in self.seen)

    def keeps_whole(self, ndims: int) -> bool:
        """Whether each cell with that many axes is either seen or missing, in every output."""
        first = self.seen[0] if self.seen else None
        return all(mask is first for mask in self.seen) and rank(first) <= ndims

    def any_seen(self, ndims: int) -> Mask:
        """For each cell with that many axes, whether any of its entries was seen."""
        if any(mask is None for mask in self.seen):
            return None
        return reduce(either, (any_within(mask, ndims) for mask in self.seen))

    def within(self, mask: Mask) -> "Observation":
        """The observation, with nothing seen outside a mask."""
        narrowed = {id(own): both(own, mask) for own in self.seen}
        return replace(self, seen=[narrowed[id(own)] for own in self.seen])

    def instead(self, x: Array, slack: Slack = 0.0) -> "Observation":
        """Another array, which is known in the cells where this one was seen."""
        return Observation([x], self.seen[:1], slack)

    def filled(self, filler: ArrayLike) -> list[Array]:
        """The arrays, with a harmless number in each missing entry."""
        return [
            y if mask is None else select(mask, y, jnp.asarray(filler).astype(y.dtype))
            for y, mask in zip(self.ys, self.seen, strict=True)
        ]


def rank(mask: Mask) -> int:
    return 0 if mask is None else mask.ndim


def coarsest(mask: Mask) -> Mask:
    """A NumPy mask without the last axes along which it doesn't change."""
    if not isinstance(mask, np.ndarray):
        return mask
    if mask.all():
        return None
    while mask.ndim and (mask == mask[..., :1]).all():
        mask = np.asarray(mask[..., 0])
    return mask


def _are_equal(first: Mask, second: Mask) -> bool:
    are_known = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return are_known and np.array_equal(first, second)  # type: ignore[arg-type]


def spread(mask: Mask, shape: Sequence[int]) -> Array | np.ndarray:
    """A flag for each entry of an array of that shape. A NumPy mask stays one."""
    if mask is None:
        return np.ones(shape, bool)
    broadcast = np.broadcast_to if isinstance(mask, np.ndarray) else jnp.broadcast_to
    return broadcast(_padded(mask, len(shape)), tuple(shape))  # type: ignore[operator]


def _padded(mask: Array | np.ndarray, ndim: int) -> Array | np.ndarray:
    return mask.reshape(mask.shape + (1,) * (ndim - mask.ndim))


def _as_mask(flags: Array | np.ndarray | np.bool_) -> Array | np.ndarray:
    return np.asarray(flags) if isinstance(flags, np.bool_) else flags


def any_within(mask: Mask, ndims: int) -> Mask:
    """The mask over just its first axes: whether any entry behind them is true."""
    return None if mask is None else _as_mask(mask.any(tuple(range(ndims, mask.ndim))))


def both(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return second if first is None else first
    ndim = max(first.ndim, second.ndim)
    return _as_mask(_padded(first, ndim) & _padded(second, ndim))


def either(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return None
    ndim = max(first.ndim, second.ndim)
    return _as_mask(_padded(first, ndim) | _padded(second, ndim))
