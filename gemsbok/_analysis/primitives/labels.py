"""Follow labels through operations that only move data."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gemsbok._jaxpr import Node

COPIES = {
    "copy",
    "device_put",
    "name",
    "pvary",
    "random_clone",
    "reshard",
    "sharding_constraint",
    "stage",
}
# One-to-one when they keep the size.
REARRANGEMENTS = COPIES | {"broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"}
# Their first input is a table, and the others say which elements to take.
SELECTIONS = {"dynamic_slice", "gather", "slice", "split", "unstack"}
JOINS = {"concatenate", "stack"}
MOVES = REARRANGEMENTS | SELECTIONS | JOINS


def move(node: Node, arrays: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    """Apply a move to NumPy arrays. The common ones skip JAX, which would compile each."""
    params, x, shape = node.params, arrays[0], node.outputs[0].shape
    match node.name:
        case name if name in COPIES:
            return [x]
        case "squeeze":
            return [x.reshape(shape)]
        case "reshape" if params["dimensions"] is None:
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
