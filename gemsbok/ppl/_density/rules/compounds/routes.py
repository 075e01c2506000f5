"""Which element of a hidden draw each element of another value comes from."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import REARRANGEMENTS, batch_axes, moved_operands
from gemsbok._jaxpr import Node, Value

Read = Callable[[Value], Array]


class Route(NamedTuple):
    """A value is laid out as `origin` is, but for transposing and broadcasting.

    The origin is the hidden draw, or the result of the last move that did more, such as a gather.
    Two values with equal routes take each of their elements from the same hidden one.
    """

    origin: Value
    axes: tuple[int | None, ...]  # for each axis of the value, the origin's that runs with it
    # If the origin is a move: the route of each of its operands that is moved.
    sources: tuple["Route", ...] = ()
    # If the hidden draw's last axis is still whole and in order, where it is now.
    class_axis: int | None = None

    @classmethod
    def start(cls, origin: Value) -> "Route":
        axes = tuple(None if length == 1 else axis for axis, length in enumerate(origin.shape))
        return cls(origin, axes, (), axes[-1] if axes else None)

    @property
    def is_direct(self) -> bool:
        return not self.sources

    def widened(self, ndim: int) -> "Route":
        """The route of an elementwise result, whose operand may be a scalar."""
        return self if self.axes else self._replace(axes=(None,) * ndim)

    def kept_by(self, node: Node, place: int) -> "Route | None":
        """The route of a node's result, if the node leaves alone the axes that matter."""
        kept, shape = _kept_axes(node, place), node.outputs[0].shape
        if any(own is not None and axis not in kept for axis, own in enumerate(self.axes)):
            return None
        axes = {new: self.axes[old] for old, new in kept.items()}
        class_axis = None if self.class_axis is None else kept.get(self.class_axis)
        return self._replace(axes=tuple(map(axes.get, range(len(shape)))), class_axis=class_axis)

    @classmethod
    def after(cls, node: Node, output: Value, routes: list["Route"]) -> "Route":
        """The route of the result of a move, from those of the operands that it moves."""
        places = moved_operands(node)
        if len(routes) == 1 and len(node.outputs) == 1 and (kept := routes[0].kept_by(node, 0)):
            return kept
        arrived = {
            None if route.class_axis is None else _kept_axes(node, place).get(route.class_axis)
            for place, route in zip(places, routes, strict=True)
        }
        class_axis = arrived.pop() if len(arrived) == 1 else None
        return cls.start(output)._replace(sources=tuple(routes), class_axis=class_axis)

    def is_one_to_one(self, shape: tuple[int, ...]) -> bool:
        """Whether each hidden element reaches just one element of a value of that shape."""
        if np.prod(shape) != self.origin.size:
            return False
        if self.is_direct:
            return True
        node = self.origin.node
        assert node is not None
        is_rearranged = node.name in REARRANGEMENTS and node.inputs[0].size == self.origin.size
        return is_rearranged and self.sources[0].is_one_to_one(node.inputs[0].shape)

    def laid_out(self, array: Array) -> Array:
        """An array of the origin's shape, made to broadcast against the value."""
        order = [axis for axis in self.axes if axis is not None]
        units = [axis for axis in range(array.ndim) if axis not in order]
        shape = [1 if axis is None else array.shape[axis] for axis in self.axes]
        return array.transpose(*order, *units).reshape(shape)

    def labels(self, read: Read) -> Array:
        """For each element, the flat index of the hidden one. `read` gives a move's indices."""
        if self.is_direct:
            return self.laid_out(jnp.arange(self.origin.size).reshape(self.origin.shape))
        node = self.origin.node
        assert node is not None
        sources = dict(zip(moved_operands(node), self.sources, strict=True))
        args = [
            jnp.broadcast_to(sources[i].labels(read), value.shape) if i in sources else read(value)
            for i, value in enumerate(node.inputs)
        ]
        place = node.outputs.index(self.origin)
        if "fill_value" in node.params:  # then the value itself is the filler, and no link
            node = node.copy(node.inputs)
            node.params = {**node.params, "fill_value": 0}
        return self.laid_out(node.apply(args)[place])


def _kept_axes(node: Node, place: int) -> dict[int, int]:
    old, new = node.inputs[place].shape, node.outputs[0].shape
    return {axis: to for axis, to in batch_axes(node, place).items() if old[axis] == new[to]}


class Groups:
    """The elements of a parameter, grouped by the hidden element that they come from."""

    def __init__(
        self, route: Route, hidden: tuple[int, ...], shape: tuple[int, ...], read: Read
    ) -> None:
        self.route, self.hidden, self.shape, self._read = route, hidden, shape, read
        self.shared = tuple(axis for axis, own in enumerate(route.axes) if own is None)

    @cached_property
    def labels(self) -> Array:
        return self.route.labels(self._read)

    def spread(self, array: Array) -> Array:
        """An array of the hidden draw's shape, made to broadcast against the parameter."""
        return self.route.laid_out(array) if self.route.is_direct else array.ravel()[self.labels]

    def pooled(self, array: Array) -> Array:
        """The sum over each group, in the hidden draw's shape."""
        sums = jnp.broadcast_to(array, self.shape).sum(self.shared, keepdims=True)
        if self.route.is_direct:
            like = jax.ShapeDtypeStruct(self.hidden, sums.dtype)
            return jax.linear_transpose(self.route.laid_out, like)(sums)[0]
        size = int(np.prod(self.hidden))
        return jax.ops.segment_sum(sums.ravel(), self.labels.ravel(), size).reshape(self.hidden)

    def running(self, array: Array) -> Array:
        """For each element, the sum over its group so far, itself included."""
        array = jnp.broadcast_to(array, self.shape)
        if not self.route.is_direct:
            return _running_by_label(array, jnp.broadcast_to(self.labels, self.shape))
        front = range(len(self.shared))
        moved = jnp.moveaxis(array, self.shared, front)
        sums = jnp.cumsum(moved.reshape(-1, *moved.shape[len(front) :]), 0)
        return jnp.moveaxis(sums.reshape(moved.shape), front, self.shared)


@jax.jit
def _running_by_label(array: Array, labels: Array) -> Array:
    def added(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(left[1] == right[1], left[0], 0) + right[0], right[1]

    order = jnp.argsort(labels.ravel(), stable=True)
    sums, _ = lax.associative_scan(added, (array.ravel()[order], labels.ravel()[order]))
    return jnp.zeros_like(sums).at[order].set(sums).reshape(array.shape)
