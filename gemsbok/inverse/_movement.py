"""Describe each primitive that only moves data as links from its operands to its results."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gemsbok._jaxpr.graph import Node, Value
from gemsbok.inverse._elements import Elements
from gemsbok.inverse._links import (
    BlockLink,
    Link,
    MaskLink,
    ReshapeLink,
    TableLink,
    along_axis,
    spans,
)
from gemsbok.inverse._ndslice import NDSlice, intersect, positions
from gemsbok.inverse._nodes import MARKER, Opened

# A value as a NumPy array, or None if it isn't static.
Static = Callable[[Value], Any]


class Move(NamedTuple):
    source: Value
    target: Value
    link: Link


COPIES = {
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stage",
    "stop_gradient",
}


def moves_of(node: Node, static: Static) -> list[Move] | None:
    """None if the node does more than move data, or its indices aren't static."""
    if isinstance(node, Opened):
        moves = _copies(node.results, node.outputs)
    elif node.name in COPIES or node.name == MARKER or _is_relabel(node):
        moves = _copies(node.inputs, node.outputs)
    else:
        moves = _RULES[node.name](node, static) if node.name in _RULES else None
    return None if moves is None else [m for m in moves if m.source.size and m.target.size]


def _is_relabel(node: Node) -> bool:
    return node.name == "convert_element_type" and node.inputs[0].dtype == node.outputs[0].dtype


def _copies(sources: Sequence[Value], targets: Sequence[Value]) -> list[Move] | None:
    return [_block(*pair) for pair in zip(sources, targets, strict=False)]


def _block(source: Value, target: Value, **layout: Sequence) -> Move:
    return Move(source, target, BlockLink.of(source.shape, target.shape, **layout))


def _slice(node: Node, static: Static) -> list[Move]:
    starts, limits = node.params["start_indices"], node.params["limit_indices"]
    take = list(map(range, starts, limits, node.params["strides"] or [1] * len(starts)))
    return [_block(*node.inputs, *node.outputs, take=take)]


def _rev(node: Node, static: Static) -> list[Move]:
    (x,), flipped = node.inputs, node.params["dimensions"]
    take = [range(n)[:: -1 if axis in flipped else 1] for axis, n in enumerate(x.shape)]
    return [_block(x, *node.outputs, take=take)]


def _transpose(node: Node, static: Static) -> list[Move]:
    return [_block(*node.inputs, *node.outputs, axes=node.params["permutation"])]


def _broadcast(node: Node, static: Static) -> list[Move]:
    (x,), (y,), kept = node.inputs, node.outputs, node.params["broadcast_dimensions"]
    origin = {new: old for old, new in enumerate(kept) if x.shape[old] == y.shape[new]}
    return [_block(x, y, axes=[origin.get(axis) for axis in range(len(y.shape))])]


def _reshape(node: Node, static: Static) -> list[Move] | None:
    (x,), (y,) = node.inputs, node.outputs
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return _tabulate(node, static, [0])
    if [n for n in x.shape if n != 1] != [n for n in y.shape if n != 1]:
        return [Move(x, y, ReshapeLink(x.shape, y.shape))]
    long = (axis for axis, n in enumerate(x.shape) if n != 1)
    return [_block(x, y, axes=[None if n == 1 else next(long) for n in y.shape])]


def _runs(parts: Sequence[Value], whole: Value, axis: int) -> list[list[range]]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [spans(whole.shape, axis, range(*pair)) for pair in itertools.pairwise(ends)]


def _concatenate(node: Node, static: Static) -> list[Move]:
    (y,) = node.outputs
    runs = _runs(node.inputs, y, node.params["dimension"])
    return [_block(x, y, put=put) for x, put in zip(node.inputs, runs, strict=True)]


def _split(node: Node, static: Static) -> list[Move]:
    (x,) = node.inputs
    runs = _runs(node.outputs, x, node.params["axis"])
    return [_block(x, y, take=take) for y, take in zip(node.outputs, runs, strict=True)]


def _stack(node: Node, static: Static) -> list[Move]:
    (y,), axis = node.outputs, node.params["axis"]
    axes = [*range(axis), None, *range(axis, len(y.shape) - 1)]
    return [
        _block(x, y, put=spans(y.shape, axis, range(i, i + 1)), axes=axes)
        for i, x in enumerate(node.inputs)
    ]


def _unstack(node: Node, static: Static) -> list[Move]:
    (x,), axis = node.inputs, node.params["axis"]
    axes = [other for other in range(len(x.shape)) if other != axis]
    return [
        _block(x, y, take=spans(x.shape, axis, range(i, i + 1)), axes=axes)
        for i, y in enumerate(node.outputs)
    ]


def _pad(node: Node, static: Static) -> list[Move]:
    (x, filler), (y,) = node.inputs, node.outputs
    take, put = [], []
    for n, length, (low, _, gap) in zip(
        x.shape, y.shape, node.params["padding_config"], strict=True
    ):
        landing = range(low, low + n * (gap + 1), gap + 1)
        put.append(intersect(landing, range(length)))
        take.append(range(n)[positions(put[-1], landing)] if put[-1] else range(0))
    rest = ~Elements.of(y.shape, [NDSlice(*put)])
    moves = [_block(x, y, take=take, put=put)] if all(put) else []
    if rest.irregular is not None:
        table = np.where(np.broadcast_to(rest.mask, y.shape).ravel(), 0, -1)
        return [*moves, Move(filler, y, TableLink((), y.shape, table, None))]
    return moves + [_block(filler, y, put=b.ranges, axes=[None] * len(put)) for b in rest.blocks]


def _window(starts: Sequence[Value], sizes: Sequence[int], x: Value, static: Static) -> list[range]:
    firsts = [
        int(np.clip(static(start), 0, n - size))
        for start, size, n in zip(starts, sizes, x.shape, strict=True)
    ]
    return [range(first, first + size) for first, size in zip(firsts, sizes, strict=True)]


def _dynamic_slice(node: Node, static: Static) -> list[Move] | None:
    (x, *starts), (y,) = node.inputs, node.outputs
    if any(static(start) is None for start in starts):
        return None
    return [_block(x, y, take=_window(starts, y.shape, x, static))]


def _around(x: Value, y: Value, window: Sequence[range]) -> list[Move]:
    rest = ~Elements.of(y.shape, [NDSlice(*window)])
    if rest.irregular is not None:
        return [Move(x, y, MaskLink(x.shape, y.shape, rest))]
    return [_block(x, y, take=block.ranges, put=block.ranges) for block in rest.blocks]


def _dynamic_update_slice(node: Node, static: Static) -> list[Move] | None:
    (x, update, *starts), (y,) = node.inputs, node.outputs
    if any(static(start) is None for start in starts):
        return None
    window = _window(starts, update.shape, x, static)
    return [*_around(x, y, window), _block(update, y, put=window)]


def _select(node: Node, static: Static) -> list[Move] | None:
    (which, *cases), (y,) = node.inputs, node.outputs
    if (choice := static(which)) is None:
        return None
    chosen = [Elements.where(y.shape, choice == i) for i in range(len(cases))]
    pairs = zip(cases, chosen, strict=True)
    return [Move(x, y, MaskLink(y.shape, y.shape, where)) for x, where in pairs if where]


def _indices(node: Node, static: Static) -> np.ndarray | None:
    indices = static(node.inputs[1])
    return None if indices is None else np.broadcast_to(indices, node.inputs[1].shape)


def _one_window(
    x: Value, start: np.ndarray, indexed: Sequence[int], sizes: Sequence[int]
) -> list[range] | None:
    first = dict(zip(indexed, start.tolist(), strict=True))
    window = [range(first.get(a, 0), first.get(a, 0) + size) for a, size in enumerate(sizes)]
    fits = all(span.start >= 0 and span.stop <= n for span, n in zip(window, x.shape, strict=True))
    return window if fits else None


def _one_axis(
    x: Value, part: Value, indices: np.ndarray, indexed: Sequence[int], window_axes: Sequence[int]
) -> bool:
    """Whether `part` is `take(x, indices, axis)` for one axis, with every index in bounds."""
    if indices.ndim != 2 or len(indexed) != 1 or not indices.size:
        return False
    (axis,) = indexed
    return (
        list(window_axes) == [other for other in range(len(x.shape)) if other != axis]
        and part.shape == (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
        and 0 <= indices.min() <= indices.max() < x.shape[axis]
    )


def _gather(node: Node, static: Static) -> list[Move] | None:
    (x, _), (y,), numbers = node.inputs, node.outputs, node.params["dimension_numbers"]
    if (indices := _indices(node, static)) is None:
        return None
    indexed, collapsed = numbers.start_index_map, numbers.collapsed_slice_dims
    if indices.ndim == 1 and (take := _one_window(x, indices, indexed, node.params["slice_sizes"])):
        return [_block(x, y, take=take, axes=[a for a in range(len(take)) if a not in collapsed])]
    if tuple(collapsed) == tuple(indexed) and _one_axis(
        x, y, indices, indexed, numbers.offset_dims
    ):
        return [Move(x, y, along_axis(x.shape, y.shape, indices[:, 0].astype(int), indexed[0]))]
    moves = _tabulate(node, static, [0])
    # An index out of bounds gives a filler that no link describes.
    return moves if moves and moves[0].link.reach.is_whole else None


def _scatter(node: Node, static: Static) -> list[Move] | None:
    (x, _, update), (y,), numbers = node.inputs, node.outputs, node.params["dimension_numbers"]
    if (indices := _indices(node, static)) is None:
        return None
    rows = indices.reshape(-1, indices.shape[-1]) if indices.size else indices
    indexed, inserted = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
    if indices.ndim == 1:
        lengths = iter(enumerate(update.shape))
        layout = [(None, 1) if a in inserted else next(lengths) for a in range(len(x.shape))]
        if put := _one_window(x, indices, indexed, [size for _, size in layout]):
            return [*_around(x, y, put), _block(update, y, put=put, axes=[a for a, _ in layout])]
    elif not numbers.operand_batching_dims and len(np.unique(rows, axis=0)) < len(rows):
        return None  # Which of two updates to one place wins is up to the compiler.
    window_axes = numbers.update_window_dims
    if tuple(inserted) == tuple(indexed) and _one_axis(x, update, indices, indexed, window_axes):
        (axis,) = indexed
        table = np.full(x.shape[axis], -1)
        table[indices[:, 0]] = np.arange(len(indices))
        kept = np.expand_dims(table < 0, tuple(window_axes))
        return [
            Move(x, y, MaskLink(x.shape, y.shape, Elements.where(x.shape, kept))),
            Move(update, y, along_axis(update.shape, y.shape, table, axis)),
        ]
    return _tabulate(node, static, [0, 2])


def _tabulate(node: Node, static: Static, data: Sequence[int]) -> list[Move]:
    """Find where elements go by running the primitive on their positions."""
    (y,) = node.outputs
    sources = [node.inputs[i] for i in data]
    firsts = list(itertools.accumulate((x.size for x in sources), initial=0))
    args = [
        np.arange(x.size, dtype=np.int32).reshape(x.shape) + firsts[data.index(i)]
        if i in data
        else np.broadcast_to(static(x), x.shape)
        for i, x in enumerate(node.inputs)
    ]
    params = {**node.params, "fill_value": -1} if node.name == "gather" else node.params
    with jax.ensure_compile_time_eval():
        (origin,) = Node(node.primitive, params, [], [], node.location).apply(args)
    moves = []
    for x, first in zip(sources, firsts, strict=False):
        table = np.asarray(origin).ravel() - first
        table[(table < 0) | (table >= x.size)] = -1
        moves.append(Move(x, y, TableLink(x.shape, y.shape, table, None)))
    return moves


_RULES: dict[str, Callable[[Node, Static], list[Move] | None]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _rev,
    "scatter": _scatter,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "tile": lambda node, static: _tabulate(node, static, [0]),
    "transpose": _transpose,
    "unstack": _unstack,
}
