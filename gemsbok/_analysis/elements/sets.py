"""Sets of an array's elements: a few `NDSlice`s where that will do, and otherwise a mask."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gemsbok._analysis.elements.ndslice import NDSlice, difference, merge

Shape = tuple[int, ...]

_MOST_BLOCKS = 8
# Below this many elements a mask costs less than one operation for each block.
_SMALL = 4096


@dataclass(frozen=True, eq=False)
class Elements:
    """A set of the elements of an array of some shape, with the operators of Python's sets.

    It is held as a few disjoint `blocks` where possible, so that its cost doesn't grow with the
    array. Otherwise it is the mask `irregular`, whose constant axes are cut to length 1.
    """

    shape: Shape
    size: int
    blocks: tuple[NDSlice, ...] = ()
    irregular: np.ndarray | None = None

    @staticmethod
    @functools.lru_cache(1024)
    def whole(shape: Shape) -> "Elements":
        size = math.prod(shape)
        return Elements(shape, size, (NDSlice.whole(shape),) if size else ())

    @staticmethod
    def none(shape: Shape) -> "Elements":
        return Elements(shape, 0)

    @staticmethod
    def of(shape: Shape, blocks: Iterable[NDSlice]) -> "Elements":
        """The union of disjoint blocks."""
        given = [block for block in blocks if block.size]
        size = sum(block.size for block in given)
        if size == math.prod(shape):
            return Elements.whole(shape)
        if len(given) <= 4 * _MOST_BLOCKS:
            given = functools.reduce(_insert, given, [])
        if len(given) > _MOST_BLOCKS:
            return Elements.where(shape, _paint(shape, given))
        return Elements(shape, size, tuple(given))

    @staticmethod
    def where(shape: Shape, mask: ArrayLike) -> "Elements":
        """The elements at which a mask, broadcast to `shape`, is true."""
        mask = np.asarray(mask, bool)
        if not mask.any() or 0 in shape:
            return Elements.none(shape)
        if mask.all():
            return Elements.whole(shape)
        ranges = []
        for axis, length in enumerate(shape):
            first = mask.take([0], axis)
            if (mask == first).all():
                mask = first
                ranges.append(range(length))
            else:
                others = tuple(i for i in range(len(shape)) if i != axis)
                ranges.append(as_range(np.flatnonzero(mask.any(others))) or range(0))
        size = int(np.count_nonzero(mask)) * (math.prod(shape) // mask.size)
        if (block := NDSlice(*ranges)).size == size:
            return Elements(shape, size, (block,))
        return Elements(shape, size, (), mask)

    def __bool__(self) -> bool:
        return self.size > 0

    @functools.cached_property
    def is_whole(self) -> bool:
        return self.size == math.prod(self.shape)

    @property
    def mask(self) -> np.ndarray:
        """A mask that broadcasts to `shape`."""
        return _paint(self.shape, self.blocks) if self.irregular is None else self.irregular

    @property
    def frame(self) -> NDSlice:
        """The block that an array holding these elements covers."""
        return self.blocks[0] if len(self.blocks) == 1 else NDSlice.whole(self.shape)

    @property
    def pattern(self) -> np.ndarray | None:
        """Which elements of the frame belong to the set. None if all do."""
        return None if len(self.blocks) == 1 or self.is_whole else self.mask

    def parts(self) -> list["Elements"]:
        """The sets to handle one at a time, so that a large array needs no mask."""
        if len(self.blocks) > 1 and math.prod(self.shape) > _SMALL:
            return [Elements.of(self.shape, [block]) for block in self.blocks]
        return [self] if self else []

    def __and__(self, other: "Elements") -> "Elements":
        if other.is_whole or not self:
            return self
        if self.is_whole or not other:
            return other
        if self.irregular is None and other.irregular is None:
            return Elements.of(self.shape, (a & b for a in self.blocks for b in other.blocks))
        return Elements.where(self.shape, self.mask & other.mask)

    def __sub__(self, other: "Elements") -> "Elements":
        if not self or not other:
            return self
        if other.is_whole:
            return Elements.none(self.shape)
        if self.irregular is None and other.irregular is None:
            rest = list(self.blocks)
            for removed in other.blocks:
                pieces = (piece for block in rest for piece in difference(block, removed))
                rest = list(itertools.islice(pieces, 8 * _MOST_BLOCKS))
                if len(rest) == 8 * _MOST_BLOCKS:
                    break
            else:
                return Elements.of(self.shape, rest)
        return Elements.where(self.shape, self.mask & ~other.mask)

    def __or__(self, other: "Elements") -> "Elements":
        if self.is_whole or not other:
            return self
        if other.is_whole or not self:
            return other
        if self.irregular is None and (new := other - self).irregular is None:
            return Elements.of(self.shape, self.blocks + new.blocks)
        return Elements.where(self.shape, self.mask | other.mask)

    def __invert__(self) -> "Elements":
        return Elements.whole(self.shape) - self

    def __le__(self, other: "Elements") -> bool:
        return self.size <= other.size and (self & other).size == self.size

    def __str__(self) -> str:
        if self.is_whole:
            return "all elements"
        if self.irregular is None:
            return "elements " + " and ".join(map(str, self.blocks))
        first = ", ".join(str(index.tolist()) for index in np.argwhere(self.irregular)[:4])
        return f"{self.size} elements, among them {first}"


def as_range(indices: np.ndarray) -> range | None:
    """Evenly spaced, distinct indices as a range."""
    if len(indices) == 0:
        return None
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step == 0 or (np.diff(indices) != step).any():
        return None
    return range(int(indices[0]), int(indices[-1]) + step, step)


def _insert(blocks: list[NDSlice], new: NDSlice) -> list[NDSlice]:
    for i, block in enumerate(blocks):
        if (both := merge(block, new)) is not None:
            return _insert(blocks[:i] + blocks[i + 1 :], both)
    return [*blocks, new]


def _paint(shape: Shape, blocks: Iterable[NDSlice]) -> np.ndarray:
    blocks = list(blocks)
    varies = [any(len(b.ranges[axis]) != n for b in blocks) for axis, n in enumerate(shape)]
    mask = np.zeros([n if v else 1 for n, v in zip(shape, varies, strict=True)], bool)
    for block in blocks:
        mask[block.index] = True
    return mask
