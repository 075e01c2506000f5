"""Find where a primitive that only moves data puts each element, by running it on labels."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from gemsbok._analysis.primitives.table import COPIES
from gemsbok._jaxpr import Node, Value


def numbered(value: Value, first: int = 0) -> np.ndarray:
    """A label for each element, counting from `first`."""
    return np.arange(first, first + value.size, dtype=np.int32).reshape(value.shape)


def move(node: Node, arrays: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Apply a move to NumPy arrays. The common ones skip JAX, which would compile each.

    Pass labels, such as `np.arange`, for the operands that are moved, and the real indices for the
    others. Each element of a result then says which element it is a copy of.
    """
    params, x, shape = node.params, np.asarray(arrays[0]), node.outputs[0].shape
    match node.name:
        case name if name in COPIES:
            return list(map(np.asarray, arrays))
        case "reshape" | "squeeze" if node.name == "squeeze" or params["dimensions"] is None:
            return [x.reshape(shape)]
        case "broadcast_in_dim":
            kept = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            return [np.broadcast_to(x.reshape([kept.get(i, 1) for i in range(len(shape))]), shape)]
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return [x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
        case "dynamic_slice":
            starts = np.clip(np.array(arrays[1:], int), 0, np.subtract(x.shape, shape))
            return [x[tuple(map(slice, starts, starts + shape))]]
        case "unstack":
            return list(map(np.asarray, np.moveaxis(x, params["axis"], 0)))
        case "concatenate":
            return [np.concatenate(arrays, params["dimension"])]
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
    with jax.core.eval_context():
        return list(map(np.asarray, node.apply(arrays)))
