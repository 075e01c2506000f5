"""Rectangular, evenly strided blocks of an array's elements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, init=False)
class NDSlice:
    """A block of an array's elements: one increasing `range` of indices for each axis.

    It takes the same space however many elements it covers. `a & b` is the block that two
    share, and `a - b` is a list of disjoint blocks.

    >>> evens = NDSlice(range(2), range(0, 6, 2))
    >>> print(evens & NDSlice.whole((1, 4)))
    [0:1, 0:3:2]
    """

    ranges: tuple[range, ...]

    def __init__(self, *ranges: range) -> None:
        for axis in ranges:
            if not isinstance(axis, range):
                raise TypeError(f"NDSlice takes one range for each axis, not {axis!r}.")
            if axis and (axis.start < 0 or (axis.step < 0 and len(axis) > 1)):
                raise ValueError(f"An NDSlice's indices must rise from 0 or more, unlike {axis}.")
        object.__setattr__(self, "ranges", tuple(map(_tight, ranges)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "NDSlice":
        """Every element of an array of this shape."""
        return cls(*map(range, shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `array[self.index]`."""
        return tuple(map(len, self.ranges))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(map(len, self.ranges))

    @property
    def index(self) -> tuple[slice, ...]:
        """What to put in square brackets to get these elements."""
        return tuple(slice(axis.start, axis.stop, axis.step) for axis in self.ranges)

    def __and__(self, other: "NDSlice") -> "NDSlice":
        if len(self.ranges) != len(other.ranges):
            raise ValueError(f"{self} and {other} have different numbers of axes.")
        return NDSlice(*map(intersect, self.ranges, other.ranges))

    def __sub__(self, other: "NDSlice") -> list["NDSlice"]:
        return list(difference(self, other))

    def __str__(self) -> str:
        axes = (f"{r.start}:{r.stop}" + (f":{r.step}" if r.step > 1 else "") for r in self.ranges)
        return f"[{', '.join(axes)}]"


def _tight(axis: range) -> range:
    if len(axis) > 1:
        return range(axis.start, axis[-1] + 1, axis.step)
    return range(axis.start, axis.start + 1) if axis else range(0)


def intersect(a: range, b: range) -> range:
    """The indices that two increasing ranges share."""
    low, high = max(a.start, b.start), min(a.stop, b.stop)
    common = math.gcd(a.step, b.step)
    if low >= high or (b.start - a.start) % common:
        return range(0)
    # The Chinese remainder theorem gives one shared index; the others are `step` apart.
    period = b.step // common
    step = a.step * period
    shared = a.start + a.step * ((b.start - a.start) // common * pow(a.step // common, -1, period))
    return range(low + (shared - low) % step, high, step)


def positions(part: range, whole: range) -> slice:
    """The slice of `whole` that is `part`, for two increasing ranges."""
    step = part.step // whole.step if len(part) > 1 else 1
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, step)


def within(part: NDSlice, frame: NDSlice) -> NDSlice:
    """Where `part` lies in an array that holds just the elements of `frame`."""
    spans = map(positions, part.ranges, frame.ranges)
    return NDSlice(*(range(span.start, span.stop, span.step) for span in spans))


def difference(block: NDSlice, other: NDSlice) -> Iterator[NDSlice]:
    """Disjoint blocks that make up `block` without `other`."""
    shared = block & other
    if not shared.size:
        if block.size:
            yield block
        return
    for axis, (whole, part) in enumerate(zip(block.ranges, shared.ranges, strict=True)):
        for rest in _without(whole, part):
            if rest:
                yield NDSlice(*shared.ranges[:axis], rest, *block.ranges[axis + 1 :])


def _without(whole: range, part: range) -> Iterator[range]:
    span = positions(part, whole)
    if span.step == 2:
        yield whole[: max(span.start - 1, 0)]
        yield whole[span.start - 1 if span.start else 1 : span.stop + 1 : 2]
        yield whole[span.stop + 1 :]
        return
    yield whole[: span.start]
    if span.step < len(part):
        yield from (whole[span.start + k : span.stop : span.step] for k in range(1, span.step))
    else:
        for i in range(span.start, span.stop - 1, span.step):
            yield whole[i + 1 : i + span.step]
    yield whole[span.stop :]


def merge(a: NDSlice, b: NDSlice) -> NDSlice | None:
    """The one block that two disjoint blocks make up, if they do."""
    differing = [i for i, (p, q) in enumerate(zip(a.ranges, b.ranges, strict=True)) if p != q]
    if len(differing) != 1:
        return None
    (axis,) = differing
    p, q = a.ranges[axis], b.ranges[axis]
    low, high, count = min(p[0], q[0]), max(p[-1], q[-1]), len(p) + len(q)
    step, remainder = divmod(high - low, count - 1)
    if remainder or (count == 2 and step > 1):
        return None
    both = range(low, high + 1, step)
    if intersect(both, p) != p or intersect(both, q) != q:
        return None
    return NDSlice(*a.ranges[:axis], both, *a.ranges[axis + 1 :])


def spans(shape: Sequence[int], axis: int, span: range) -> list[range]:
    """Whole ranges on every axis but one."""
    return [span if i == axis else range(n) for i, n in enumerate(shape)]
