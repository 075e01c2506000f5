"""Index maps: which element of an operand each element of a result is a copy of."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis.elements.ndslice import NDSlice, intersect, positions, within
from gemsbok._analysis.elements.sets import Elements, Shape

Ranges = Sequence[range] | None
Axes = Sequence[int | None] | None
Reader = Callable[[NDSlice], Any]


def cut(array: Any, block: NDSlice) -> Any:
    """A block of an array. An axis of length 1 is taken to broadcast, and is left alone."""
    shape = np.shape(array)
    if not shape:
        return array
    ranges = [range(1) if n == 1 else r for n, r in zip(shape, block.ranges, strict=True)]
    if tuple(map(len, ranges)) == shape:
        return array
    if isinstance(array, np.ndarray):
        return array[NDSlice(*ranges).index]
    return lax.slice(array, *zip(*((r.start, r.stop, r.step) for r in ranges), strict=True))


def place(array: Array, block: NDSlice, shape: Shape) -> Any:
    """An array of `shape` that holds `array` in `block`, and zeros elsewhere."""
    if block.shape == shape:
        return array
    widths = [(r.start, n - r.stop, r.step - 1) for r, n in zip(block.ranges, shape, strict=True)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


@dataclass(frozen=True, eq=False)
class Link(abc.ABC):
    """Copies elements from an array of shape `source` to some of one of shape `target`."""

    source: Shape
    target: Shape

    @abc.abstractmethod
    def image(self, elements: Elements) -> Elements:
        """The copies of some source elements."""

    @abc.abstractmethod
    def preimage(self, elements: Elements) -> Elements:
        """The source elements that some target elements are copies of."""

    @abc.abstractmethod
    def fetch(self, read: Reader, frame: NDSlice) -> Any:
        """A block of the target, from blocks of the source. Elements out of reach are arbitrary."""

    @abc.abstractmethod
    def back(self, elements: Elements) -> "Link":
        """A one-to-one link the other way, that starts from at least one of these elements."""

    @functools.cached_property
    def reach(self) -> Elements:
        return self.image(Elements.whole(self.source))

    @functools.cached_property
    def footprint(self) -> Elements:
        return self.preimage(Elements.whole(self.target))

    def passes(self, axis: int) -> int | None:
        """The target axis along which a source axis is carried whole and in order."""
        return None


@dataclass(frozen=True, eq=False)
class BlockLink(Link):
    """`target[put] = source[take]`, where target axis i runs along source axis `axes[i]`.

    A range in `take` may descend. An axis of None is a broadcast.
    """

    take: tuple[range, ...]
    put: tuple[range, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def of(
        source: Shape, target: Shape, take: Ranges = None, put: Ranges = None, axes: Axes = None
    ) -> "BlockLink":
        """What is left out is whole, and in order."""
        take = tuple(map(range, source) if take is None else take)
        put = tuple(map(range, target) if put is None else put)
        axes = tuple(range(len(target)) if axes is None else axes)
        return BlockLink(source, target, take, put, axes)

    @functools.cached_property
    def _reversed(self) -> "BlockLink":
        axes = [self.axes.index(a) if a in self.axes else None for a in range(len(self.source))]
        take, put = list(self.put), list(self.take)
        for axis, span in enumerate(put):
            if span.step < 0:
                put[axis] = span[::-1]
                if (other := axes[axis]) is not None:
                    take[other] = take[other][::-1]
        return BlockLink.of(self.target, self.source, take, put, axes)

    def _block_image(self, block: NDSlice) -> NDSlice | None:
        spans = []
        for given, take in zip(block.ranges, self.take, strict=True):
            rising = take if take.step > 0 else take[::-1]
            if not (shared := intersect(given, rising)):
                return None
            spans.append(positions(shared, rising))
        ranges = []
        for put, axis in zip(self.put, self.axes, strict=True):
            if axis is not None:
                put = put[spans[axis]] if self.take[axis].step > 0 else put[::-1][spans[axis]][::-1]
            ranges.append(put)
        return NDSlice(*ranges)

    def image(self, elements: Elements) -> Elements:
        if elements.irregular is None:
            blocks = filter(None, map(self._block_image, elements.blocks))
            images = (Elements.of(self.target, [block]) for block in blocks)
            return functools.reduce(Elements.__or__, images, Elements.none(self.target))
        mask = elements.irregular
        for axis, take in enumerate(self.take):
            if mask.shape[axis] > 1:
                mask = mask.take(np.arange(take.start, take.stop, take.step), axis)
        used = [axis for axis in self.axes if axis is not None]
        mask = mask.any(tuple(a for a in range(mask.ndim) if a not in used))
        mask = mask.transpose([sorted(used).index(axis) for axis in used])
        mask = np.expand_dims(mask, tuple(i for i, a in enumerate(self.axes) if a is None))
        lengths = zip(self.target, self.put, mask.shape, strict=True)
        painted = np.zeros([1 if m == 1 and len(put) == n else n for n, put, m in lengths], bool)
        painted[NDSlice(*self.put).index] = mask
        return Elements.where(self.target, painted)

    def preimage(self, elements: Elements) -> Elements:
        return self._reversed.image(elements)

    def fetch(self, read: Reader, frame: NDSlice) -> Any:
        part = frame & NDSlice(*self.put)
        block = self._reversed._block_image(part)
        assert block is not None
        array = read(block)
        if flipped := [a for a, take in enumerate(self.take) if take.step < 0 and len(take) > 1]:
            array = lax.rev(array, flipped)
        used = [axis for axis in self.axes if axis is not None]
        if used != sorted(used):
            array = lax.transpose(array, used + [a for a in range(array.ndim) if a not in used])
        lengths = [1 if axis is None else block.shape[axis] for axis in self.axes]
        array = jnp.broadcast_to(jnp.reshape(array, lengths), part.shape)
        return place(array, within(part, frame), frame.shape)

    def back(self, elements: Elements) -> Link:
        if all(a is not None or len(put) == 1 for a, put in zip(self.axes, self.put, strict=True)):
            return self._reversed
        if elements.irregular is None:
            first = [span.start for span in elements.blocks[0].ranges]
        else:
            first = np.argwhere(elements.irregular)[0].tolist()
        layout = zip(first, self.put, self.axes, strict=True)
        put = [range(i, i + 1) if axis is None else span for i, span, axis in layout]
        return BlockLink.of(self.source, self.target, self.take, put, self.axes)._reversed

    def passes(self, axis: int) -> int | None:
        if axis not in self.axes or self.take[axis] != range(self.source[axis]):
            return None
        other = self.axes.index(axis)
        return other if self.target[other] == self.source[axis] else None


@dataclass(frozen=True, eq=False)
class MaskLink(Link):
    """Copies some elements in place."""

    chosen: Elements

    def image(self, elements: Elements) -> Elements:
        return elements & self.chosen

    preimage = image

    def fetch(self, read: Reader, frame: NDSlice) -> Any:
        return read(frame)

    def back(self, elements: Elements) -> Link:
        return self

    def passes(self, axis: int) -> int | None:
        return axis


@dataclass(frozen=True, eq=False)
class ReshapeLink(Link):
    """Copies every element, in row-major order."""

    def image(self, elements: Elements) -> Elements:
        if elements.is_whole or not elements:
            return Elements.whole(self.target) if elements else Elements.none(self.target)
        blocks = [self._block_image(block) for block in elements.blocks]
        if blocks and None not in blocks:
            return Elements.of(self.target, filter(None, blocks))
        mask, lengths = elements.mask, list(self.target)
        spread = list(mask.shape)
        for before, after in self._groups():
            constant = all(mask.shape[axis] == 1 for axis in before)
            for axis in before:
                spread[axis] = 1 if constant else self.source[axis]
            for axis in after:
                lengths[axis] = 1 if constant else self.target[axis]
        return Elements.where(self.target, np.broadcast_to(mask, spread).reshape(lengths))

    def _groups(self) -> list[tuple[list[int], list[int]]]:
        """The runs of source axes and of target axes that hold the same elements."""
        ends = sorted(set(np.cumprod((1, *self.source))) & set(np.cumprod((1, *self.target))))

        def run(shape: Shape, low: np.integer, high: np.integer) -> list[int]:
            return [a for a, n in enumerate(shape) if n > 1 and low <= math.prod(shape[:a]) < high]

        pairs = itertools.pairwise(ends)
        return [(run(self.source, *pair), run(self.target, *pair)) for pair in pairs]

    def _block_image(self, block: NDSlice) -> NDSlice | None:
        ranges = [range(1)] * len(self.target)
        for before, after in self._groups():
            flat = _flatten([block.ranges[a] for a in before], [self.source[a] for a in before])
            lengths = [self.target[axis] for axis in after]
            if flat is None:
                return None
            # Guess a block from the first and last elements, and check it by flattening it.
            corners = zip(*(np.unravel_index(i, lengths) for i in (flat[0], flat[-1])), strict=True)
            guess = [
                range(int(low), int(high) + 1, max(1, flat.step // math.prod(lengths[i + 1 :])))
                for i, (low, high) in enumerate(corners)
            ]
            if not all(guess) or _flatten(guess, lengths) != flat:
                return None
            for axis, span in zip(after, guess, strict=True):
                ranges[axis] = span
        return NDSlice(*ranges)

    def preimage(self, elements: Elements) -> Elements:
        return ReshapeLink(self.target, self.source).image(elements)

    def fetch(self, read: Reader, frame: NDSlice) -> Any:
        if (block := ReshapeLink(self.target, self.source)._block_image(frame)) is not None:
            return jnp.reshape(read(block), frame.shape)
        return cut(jnp.reshape(read(NDSlice.whole(self.source)), self.target), frame)

    def back(self, elements: Elements) -> Link:
        return ReshapeLink(self.target, self.source)

    def passes(self, axis: int) -> int | None:
        found = [b[0] for a, b in self._groups() if a == [axis] and len(b) == 1]
        return found[0] if found else None


def _flatten(ranges: Sequence[range], lengths: Sequence[int]) -> range | None:
    """A block's row-major positions, if they are evenly spaced."""
    start, step, count, stride = 0, 1, 1, 1
    for span, length in zip(reversed(ranges), reversed(lengths), strict=True):
        start += span.start * stride
        if len(span) > 1:
            if count == 1:
                step = span.step * stride
            elif span.step * stride != step * count:
                return None
            count *= len(span)
        stride *= length
    return range(start, start + step * count, step)


@dataclass(frozen=True, eq=False)
class TableLink(Link):
    """`target = take(source, table, axis)`, or the same on flattened arrays if `axis` is None.

    An entry of -1 copies nothing.
    """

    table: np.ndarray
    axis: int | None

    def _mask(self, elements: Elements) -> np.ndarray:
        mask = elements.mask
        if self.axis is None:
            return np.broadcast_to(mask, elements.shape).ravel()
        mask = np.moveaxis(mask, self.axis, 0)
        return np.broadcast_to(mask, (elements.shape[self.axis], *mask.shape[1:]))

    def _elements(self, shape: Shape, mask: np.ndarray) -> Elements:
        mask = mask.reshape(shape) if self.axis is None else np.moveaxis(mask, 0, self.axis)
        return Elements.where(shape, mask)

    @property
    def _length(self) -> int:
        return math.prod(self.source) if self.axis is None else self.source[self.axis]

    def image(self, elements: Elements) -> Elements:
        mask = self._mask(elements)[self.table]
        mask[self.table < 0] = False
        return self._elements(self.target, mask)

    def preimage(self, elements: Elements) -> Elements:
        given = self._mask(elements)[self.table >= 0]
        mask = np.zeros((self._length, *given.shape[1:]), bool)
        np.logical_or.at(mask, self.table[self.table >= 0], given)
        return self._elements(self.source, mask)

    @functools.cached_property
    def _leading_axes(self) -> int:
        """How many axes come first whose every row a flat table rearranges in the same way."""
        for rank in range(min(len(self.source), len(self.target)) - 1, 0, -1):
            if self.source[:rank] == self.target[:rank]:
                rows = self.table.reshape(math.prod(self.source[:rank]), -1)
                length = math.prod(self.source[rank:])
                shifts = length * np.arange(len(rows))[:, None]
                expected = np.where(rows[0] < 0, -1, rows[0] + shifts)
                if rows[0].max() < length and (rows == expected).all():
                    return rank
        return 0

    def fetch(self, read: Reader, frame: NDSlice) -> Any:
        table = np.maximum(self.table, 0)
        if self.axis is None:
            # Axes that the table leaves alone stay apart, so that they can stay sharded.
            rank = self._leading_axes
            lead, rest = frame.ranges[:rank], frame.index[rank:]
            rows = read(NDSlice(*lead, *map(range, self.source[rank:])))
            rows = jnp.reshape(rows, (*frame.shape[:rank], -1))
            first = table.reshape(self.target)[(0,) * rank + rest]
            return rows.at[..., first].get(mode="promise_in_bounds")
        ranges = list(frame.ranges)
        ranges[self.axis] = range(self._length)
        index = (*[slice(None)] * self.axis, table[frame.index[self.axis]])
        return jnp.asarray(read(NDSlice(*ranges))).at[index].get(mode="promise_in_bounds")

    @functools.cached_property
    def _reversed(self) -> "TableLink | None":
        used = self.table[self.table >= 0]
        return self._section(self.table >= 0) if len(np.unique(used)) == len(used) else None

    def _section(self, chosen: np.ndarray) -> "TableLink":
        table = np.full(self._length, -1)
        table[self.table[chosen]] = np.flatnonzero(chosen)
        return TableLink(self.target, self.source, table, self.axis)

    def back(self, elements: Elements) -> Link:
        if self._reversed is not None:
            return self._reversed
        chosen = self._mask(elements).reshape(len(self.table), -1).any(1)
        return self._section(chosen & (self.table >= 0))

    def passes(self, axis: int) -> int | None:
        return None if self.axis in (None, axis) else axis
