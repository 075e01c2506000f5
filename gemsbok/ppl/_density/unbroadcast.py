"""Compute on broadcast arrays at the size that they had before.

A value that is summed out is the same in every cell. So `means[z]` is one lookup and `log(sd[z])`
one logarithm, where XLA would gather for each cell, and scatter for the gradient.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import REDUCTIONS, is_elementwise
from gemsbok._jaxpr import Graph, Node, Value, is_on_mesh, lookup, trace

T = TypeVar("T")


def unbroadcast(function: Callable[[], T]) -> T:
    """The result of a function. Inside, an axis along which nothing varies has length 1."""
    traced = trace(function)
    graph, env = Graph.of(traced.jaxpr), dict[Value, Array]()
    if any(is_on_mesh(value.aval) for node in graph.nodes for value in node.outputs):
        return traced()
    for node in graph.pruned().nodes:
        arrays = [lookup(env, value) for value in node.inputs]
        env.update(zip(node.outputs, _apply(node, arrays), strict=True))
    return traced.out_tree.unflatten([_widened(lookup(env, v), v.shape) for v in graph.outputs])


def _widened(array: Array, shape: Sequence[int]) -> Array:
    return array if np.shape(array) == tuple(shape) else jnp.broadcast_to(array, shape)


def _apply(node: Node, arrays: list[Array]) -> list[Array]:
    params, ndim = node.params, len(node.outputs[0].shape)
    if node.name == "broadcast_in_dim" and node.outputs[0].size:
        kept = params["broadcast_dimensions"]
        lengths = dict(zip(kept, np.shape(arrays[0]), strict=True))
        return [lax.broadcast_in_dim(arrays[0], [lengths.get(i, 1) for i in range(ndim)], kept)]
    if node.name in ("reshape", "squeeze") and (shape := _with_unit_axes(node, arrays[0])):
        return [jnp.reshape(arrays[0], shape)]
    if (is_elementwise(node) and node.body is None) or node.name == "stop_gradient":
        shape = np.broadcast_shapes(*map(np.shape, arrays))
        operands = zip(arrays, node.inputs, strict=True)
        return node.apply([_widened(x, shape) if value.shape else x for x, value in operands])
    shapes = [list(value.shape) for value in node.inputs]
    if node.name in REDUCTIONS:
        held = enumerate(np.shape(arrays[0]))
        shapes[0] = [shapes[0][axis] if axis in params["axes"] else n for axis, n in held]
    if node.name == "gather":
        numbers, (table, indices) = params["dimension_numbers"], map(np.shape, arrays)
        shapes[1][:-1] = indices[:-1]
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        for own, other in pairs:
            shapes[0][own] = shapes[1][other] = (
                table[own] if indices[other] == 1 else indices[other]
            )
    return node.apply(list(map(_widened, arrays, shapes)))


def _with_unit_axes(node: Node, array: Array) -> tuple[int, ...] | None:
    """The array's new shape, if the node only adds and removes axes of length 1."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if node.params.get("dimensions") and node.name == "reshape":
        return None
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None
    lengths = (own for own, n in zip(np.shape(array), old, strict=True) if n != 1)
    return tuple(1 if n == 1 else next(lengths) for n in new)
