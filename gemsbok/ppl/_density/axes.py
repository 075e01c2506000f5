"""Tell whether element i along an axis reaches only element i of a result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gemsbok._analysis import COPIES, MARKER, is_elementwise
from gemsbok._jaxpr import Graph, Node, Value

# For each value that depends on the start: the axis that runs with it, or None if they mix.
Axes = dict[Value, int | None]


def follow(steps: Iterable[Any], start: Mapping[Value, int | None]) -> Axes:
    """Carry an axis forward through nodes and random steps."""
    axes = dict(start)
    for step in steps:
        found = [
            _through(step, place, axes[value]) if axes[value] is not None else {}
            for place, value in enumerate(step.inputs)
            if value in axes
        ]
        for index, value in enumerate(step.outputs if found else ()):
            # A key of None stands for every output; an operand may also not reach one at all.
            each = {part.get(index, part.get(None)) for part in found} - {-1}
            if each:
                axes[value] = each.pop() if len(each) == 1 else None
    return axes


def arrives(axes: Axes, values: Sequence[Value], axis: int) -> bool:
    """Whether the start reaches these values only along that axis."""
    return all(axes.get(value, axis) == axis for value in values)


def _through(step: Any, place: int, axis: Any) -> dict[int | None, int | None]:
    if not isinstance(step, Node):
        return {None: step.law.axis_of(step.inputs[place], axis)}
    if step.name == MARKER:
        return {place: axis, None: -1}
    if step.body is not None:
        graph = Graph.of(step.body, lambda _: True)
        axes = follow(graph.nodes, {graph.inputs[place]: axis})
        return {index: axes.get(value, -1) for index, value in enumerate(graph.outputs)}
    return {None: _axis_after(step, place, axis)}


def _axis_after(node: Node, place: int, axis: int) -> int | None:
    params, shape, out = node.params, node.inputs[place].shape, node.outputs[0].shape

    def same_length(new: int) -> int | None:
        return new if new < len(out) and out[new] == shape[axis] else None

    def without(removed: Sequence[int]) -> int | None:
        return None if axis in removed else axis - sum(other < axis for other in removed)

    if is_elementwise(node) or node.name in COPIES or node.name == "stop_gradient":
        return same_length(axis) if len(shape) == len(out) else None
    match node.name:
        case "broadcast_in_dim":
            return same_length(params["broadcast_dimensions"][axis])
        case "transpose":
            return params["permutation"].index(axis)
        case "reshape" if params["dimensions"] is None:
            before = math.prod(shape[:axis])
            fits = (
                i for i, n in enumerate(out) if (math.prod(out[:i]), n) == (before, shape[axis])
            )
            return next(fits, None)
        case "squeeze":
            return without(params["dimensions"])
        case "unstack":
            return without([params["axis"]])
        case "stack":
            return axis + (axis >= params["axis"])
        case name if name.startswith(("reduce_", "arg")) and "axes" in params:
            return without(params["axes"])
        case name if name.startswith("cum") or name == "split":
            return None if axis == params["axis"] else axis
        case "concatenate" | "sort":
            return None if axis == params["dimension"] else axis
        case "rev":
            return None if axis in params["dimensions"] else axis
        case "slice" | "dynamic_slice" if place == 0:
            return same_length(axis)
        case "pad" if place == 0:
            return None if any(params["padding_config"][axis]) else axis
        case "cholesky" | "triangular_solve":
            return axis if axis < len(shape) - 2 else None
        case "dot_general":
            return _after_product(node, place, axis)
        case "gather":
            return _after_gather(node, place, axis)
    return None


def _after_product(node: Node, place: int, axis: int) -> int | None:
    summed, batch = node.params["dimension_numbers"]
    if axis in batch[place]:
        return list(batch[place]).index(axis)
    free = [
        (side, other)
        for side in (0, 1)
        for other in range(len(node.inputs[side].shape))
        if other not in (*summed[side], *batch[side])
    ]
    return len(batch[0]) + free.index((place, axis)) if (place, axis) in free else None


def _after_gather(node: Node, place: int, axis: int) -> int | None:
    numbers, table = node.params["dimension_numbers"], node.inputs[0].shape
    by_index = [i for i in range(len(node.outputs[0].shape)) if i not in numbers.offset_dims]
    if place == 1:
        return by_index[axis] if axis < len(by_index) else None
    if axis in numbers.operand_batching_dims:
        return by_index[
            numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        ]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if axis in dropped or node.params["slice_sizes"][axis] != table[axis]:
        return None
    return numbers.offset_dims[axis - sum(other < axis for other in dropped)]
