"""Find the elementwise function of a single unknown array that a node's result is."""

import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array

from gemsbok._analysis.elements.index_maps import BlockLink
from gemsbok._analysis.nodes import is_real_float
from gemsbok._analysis.primitives.table import batch_axes, is_elementwise
from gemsbok._analysis.static_info import StaticInfo
from gemsbok._jaxpr import Node, Value

# For each axis of a value: the result's axis that it runs along, -1 for an axis that is summed
# over, or None if its length is 1.
Axes = tuple[int | None, ...]
Operands = list[tuple[Value, Axes]]


@dataclass(eq=False)
class Expression:
    """A node of a group's tree: the "unknown", the "operand" at `index`, or an operation."""

    name: str = "unknown"
    args: list["Expression"] = field(default_factory=list)
    node: Node | None = None
    index: int = 0
    # The length of each argument along the extra axis.
    lengths: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Group:
    """Nodes that together are an elementwise function, `root`, of one `unknown` array.

    The `operands` are the known arrays that it reads, `rank` is the result's, and `size` counts the
    nodes. A sum over components, as in a mixture's CDF, counts as elementwise.
    """

    root: Expression
    unknown: Value
    unknown_axes: Axes
    operands: Operands
    rank: int
    size: int
    # Whether all arrays have the result's own axes, so that part of it can be solved alone.
    aligned: bool

    def arrange(self, array: Array | np.ndarray, axes: Axes) -> Any:
        """Lay an operand out so that it broadcasts against the result."""
        if self.aligned or not array.shape:
            return array
        used = sorted((label, i) for i, label in enumerate(axes) if label is not None)
        lengths = {label: array.shape[i] for label, i in used}
        order = [i for _, i in used] + [i for i, label in enumerate(axes) if label is None]
        first = -1 if -1 in lengths else 0
        return array.transpose(order).reshape([lengths.get(a, 1) for a in range(first, self.rank)])

    def restore(self, array: Array | np.ndarray) -> Any:
        """Lay an array shaped like the result out like the unknown."""
        if self.aligned or not getattr(array, "shape", ()):
            return array
        array = array.reshape((1,) * (self.rank - array.ndim) + array.shape)
        order = [label for label in self.unknown_axes if label is not None]
        lengths = [1 if label is None else array.shape[label] for label in self.unknown_axes]
        order += [a for a in range(self.rank) if a not in order]
        return array.transpose(order).reshape(lengths)


def _labelled(value: Value, labels: Iterable[int | None]) -> Axes:
    return tuple(None if n == 1 else label for n, label in zip(value.shape, labels, strict=False))


def find_group(
    y: Value,
    facts: StaticInfo,
    order: Mapping[Node, int],
    is_known: Callable[[Value, bool], bool],
    goal: Value | None = None,
) -> Group | None:
    """Walk back to the nearest value that every unknown path passes through, or on to `goal`.

    `is_known(value, aligned)` says which values count as operands.
    """
    own = _labelled(y, range(len(y.shape)))
    root = Expression()
    frontier, heap = {y: (root, own)}, [(0, 0, y)]
    operands: dict[tuple[Value, Axes], Expression] = {}
    size, aligned = 0, True

    def child(x: Value, axes: Axes) -> Expression | None:
        if is_known(x, x.shape == y.shape and axes == own):
            return operands.setdefault((x, axes), Expression("operand", index=len(operands)))
        if x not in frontier:
            frontier[x] = Expression(), axes
            heapq.heappush(heap, (-order[x.node] if x.node else 1, id(x), x))
        return frontier[x][0] if frontier[x][1] == axes else None

    while heap:
        value = heapq.heappop(heap)[2]
        expression, axes = frontier.pop(value)
        complete = sorted(a for a in axes if a is not None) == [a for a in own if a is not None]
        if not frontier and complete and is_real_float(value) and (value is goal if goal else size):
            return Group(root, value, axes, list(operands), len(own), size, aligned)
        if (node := value.node) is None or (parts := _parts(node, value, axes, facts)) is None:
            return None
        name, sources = parts
        args = [child(*source) for source in sources]
        if None in args:
            return None
        size += 1
        aligned &= is_elementwise(node) or (name == "copy" and sources[0][1] == own)
        expression.name, expression.node, expression.args = name, node, list(filter(None, args))
        expression.lengths = [x.shape[own.index(-1)] if -1 in own else 1 for x, own in sources]
        if name == "sum" and len(args) == 2:
            expression.args = [Expression("mul", expression.args, node)]
    return None


def _parts(node: Node, value: Value, axes: Axes, facts: StaticInfo) -> tuple[str, Operands] | None:
    """A node as an operation of the tree, with the axes of its arguments. None if it mixes."""
    if is_elementwise(node):
        return node.name, [(x, _labelled(x, axes)) for x in node.inputs]
    along = node.params.get("dimension", node.params.get("axis"))
    if node.name in ("concatenate", "cumsum", "stack") and axes[along] == -1:
        rest = [a for a in axes if a != -1] if node.name == "stack" else axes
        forwards = not node.params.get("reverse")
        return (node.name, [(x, _labelled(x, rest)) for x in node.inputs]) if forwards else None
    if (moves := facts.moves(node)) is not None:
        moves = [move for move in moves if move.target is value]
        if len(moves) != 1 or not isinstance(link := moves[0].link, BlockLink):
            return None
        x = moves[0].source
        passed = [link.passes(a) if n > 1 else None for a, n in enumerate(x.shape)]
        is_cut = any(b is None and n > 1 for b, n in zip(passed, x.shape, strict=True))
        if is_cut or not link.reach.is_whole:
            return None
        return "copy", [(x, tuple(None if b is None else axes[b] for b in passed))]
    is_reduction = node.name in ("argmax", "reduce_sum")
    if -1 in axes or not (is_reduction or node.name == "dot_general"):
        return None
    kept = [batch_axes(node, slot) for slot in range(len(node.inputs))]
    if len(node.inputs[0].shape) - len(kept[0]) != 1:
        return None
    return "argmax" if node.name == "argmax" else "sum", [
        (x, _labelled(x, [axes[own[a]] if a in own else -1 for a in range(len(x.shape))]))
        for x, own in zip(node.inputs, kept, strict=True)
    ]
