"""Rules that follow one axis of an operand to the result, for the table of primitives.

Each is called as `rule(node, operand, axis)`. It returns the axis of the result for which index i
is all that index i of the operand's axis reaches, or None if the primitive mixes, moves or drops
the indices along that axis.
"""

import math
from collections.abc import Callable, Sequence

from gemsbok._analysis.nodes import dot_labels
from gemsbok._jaxpr import Node

AxisRule = Callable[[Node, int, int], int | None]


def mixed(node: Node, operand: int, axis: int) -> None:
    """No axis is known to stay apart, which is always a safe answer."""


def in_place(node: Node, operand: int, axis: int) -> int | None:
    """Every axis that keeps its length stays where it is."""
    shape, result = node.inputs[operand].shape, node.outputs[0].shape
    return axis if len(shape) == len(result) and shape[axis] == result[axis] else None


def _named(node: Node, param: str) -> Sequence[int]:
    axes = node.params[param]
    return axes if isinstance(axes, Sequence) else [axes]


def except_along(param: str) -> AxisRule:
    """The primitive works along the axes that a parameter names, and leaves the others alone."""
    return lambda node, operand, axis: None if axis in _named(node, param) else axis


def removing(param: str) -> AxisRule:
    """The result lacks the axes that a parameter names."""
    return lambda node, operand, axis: _without(_named(node, param), axis)


def _without(removed: Sequence[int], axis: int) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def broadcast(node: Node, operand: int, axis: int) -> int | None:
    new = node.params["broadcast_dimensions"][axis]
    return new if node.outputs[0].shape[new] == node.inputs[operand].shape[axis] else None


def reshape(node: Node, operand: int, axis: int) -> int | None:
    if node.params["dimensions"] is not None:
        return None
    shape, result = node.inputs[operand].shape, node.outputs[0].shape
    wanted = math.prod(shape[:axis]), shape[axis]
    return next((i for i, n in enumerate(result) if (math.prod(result[:i]), n) == wanted), None)


def transpose(node: Node, operand: int, axis: int) -> int:
    return node.params["permutation"].index(axis)


def stack(node: Node, operand: int, axis: int) -> int:
    return axis + (axis >= node.params["axis"])


def pad(node: Node, operand: int, axis: int) -> int | None:
    return None if any(node.params["padding_config"][axis]) else axis


def of_matrices(node: Node, operand: int, axis: int) -> int | None:
    """All axes but the last two count separate matrices."""
    return axis if axis < len(node.inputs[operand].shape) - 2 else None


def fft(node: Node, operand: int, axis: int) -> int | None:
    return axis if axis < len(node.inputs[0].shape) - len(node.params["fft_lengths"]) else None


def dot(node: Node, operand: int, axis: int) -> int | None:
    *operands, result = dot_labels(node)
    return result.index(label) if (label := operands[operand][axis]) in result else None


def convolution(node: Node, operand: int, axis: int) -> int | None:
    """The image's batch axis stays apart, and so does an axis along which the kernel is a point."""
    params, (x, kernel), (y,) = node.params, node.inputs, node.outputs
    of_x, of_kernel, of_y = params["dimension_numbers"]
    if operand == 1 or (role := of_x.index(axis)) == 1:
        return None
    if role == 0:
        return of_y[0] if params["batch_group_count"] == 1 else None
    stride, dilation = params["window_strides"][role - 2], params["lhs_dilation"][role - 2]
    is_point = stride == dilation == kernel.shape[of_kernel[role]] == 1
    is_padded = any(params["padding"][role - 2]) or x.shape[axis] != y.shape[of_y[role]]
    return of_y[role] if is_point and not is_padded else None


def gather(node: Node, operand: int, axis: int) -> int | None:
    numbers, table = node.params["dimension_numbers"], node.inputs[0].shape
    by_index = [i for i in range(len(node.outputs[0].shape)) if i not in numbers.offset_dims]
    if operand == 1:
        return by_index[axis] if axis < len(by_index) else None
    if axis in numbers.operand_batching_dims:
        paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return by_index[paired]
    kept = _without((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims), axis)
    is_cut = node.params["slice_sizes"][axis] != table[axis]
    return None if kept is None or is_cut else numbers.offset_dims[kept]


def update_slice(node: Node, operand: int, axis: int) -> int | None:
    """An axis stays apart if the update covers all of it."""
    return axis if node.inputs[0].shape[axis] == node.inputs[1].shape[axis] else None


def scatter(node: Node, operand: int, axis: int) -> int | None:
    """An axis stays apart if it is a batch axis, or if every update covers all of it."""
    numbers, (target, _, updates) = node.params["dimension_numbers"], node.inputs
    pairs = numbers.scatter_indices_batching_dims, numbers.operand_batching_dims
    of_indices = dict(zip(*pairs, strict=True))
    by_index = [i for i in range(len(updates.shape)) if i not in numbers.update_window_dims]
    of_updates = {by_index[own]: new for own, new in of_indices.items()}
    unwindowed = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windowed = [i for i in range(len(target.shape)) if i not in unwindowed]
    for own, new in zip(numbers.update_window_dims, windowed, strict=True):
        if updates.shape[own] == target.shape[new]:
            of_updates[own] = new
    return ({new: new for new in of_updates.values()}, of_indices, of_updates)[operand].get(axis)
