"""Find the element of a hidden draw that each cell of a result depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import always, is_static, move, moved_operands, xp
from gemsbok._jaxpr import Node, Value, ancestors
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law

_NONE, _SEVERAL = -1, -2  # in place of an element's number


class Tangled(Exception):
    """Some cell depends on several elements of the draw."""


class Owners(NamedTuple):
    """For each entry of an array, the number of the draw's element that it depends on.

    `labels` has length 1 along the axes in which that doesn't change, and is a NumPy array unless
    a traced index has picked the elements.
    """

    labels: Any

    def placed(self, axis_of: Callable[[int], int | None], shape: Sequence[int]) -> "Owners | None":
        """The owners in an array of another shape, if each axis that matters has a place in it."""
        axes = [axis for axis, length in enumerate(self.labels.shape) if length != 1]
        places = [axis_of(axis) for axis in axes]
        lengths = dict(zip(places, (self.labels.shape[axis] for axis in axes), strict=True))
        if len(lengths) < len(axes) or any(p is None or shape[p] != n for p, n in lengths.items()):
            return None
        ordered = self.labels.reshape(list(lengths.values())).transpose(np.argsort(places).tolist())  # type: ignore[arg-type]
        return Owners(ordered.reshape([lengths.get(axis, 1) for axis in range(len(shape))]))

    def meeting(self, other: "Owners") -> "Owners":
        first, second = self.labels, other.labels
        agreed = xp.where((first == second) | (second == _NONE), first, _SEVERAL)
        return Owners(xp.where(first == _NONE, second, agreed))


@dataclass(frozen=True)
class Parts:
    """The cells of a law, grouped by the element of a hidden draw that they depend on.

    Given the draw the cells are independent, so each group is an integral of its own.

    Attributes:
        labels: The group of each cell, as in `Owners`.
        ndims: How many leading axes the draw shares with the cells.
        is_valid: False if traced indices have let a cell depend on several elements.
    """

    labels: Any
    count: int
    cells: tuple[int, ...]
    ndims: int
    is_valid: Array | bool

    @classmethod
    def of(cls, z: Value, rest: Law, env: Env) -> "Parts":
        """`rest` is a law given z. It raises `Tangled` where that is known beforehand."""
        owners = {z: Owners(np.arange(z.size).reshape(z.shape))}
        for node in ancestors(rest.inputs, [z]):
            if any(value in owners for value in node.inputs):
                owners.update(_through(node, owners, rest, env))
        found = [Owners(np.full([1] * rest.cell_ndims, _NONE))]
        for value in (value for value in rest.inputs if value in owners):
            own = owners[value].placed(partial(rest.axis_of, value), rest.cells)
            if own is None:
                raise Tangled
            found.append(own)
        labels = reduce(Owners.meeting, found).labels
        is_valid = ~(labels == _SEVERAL).any()
        if is_static(is_valid) and not is_valid:
            raise Tangled
        # A cell that depends on no element is a constant factor, which any group can take.
        labels = xp.maximum(labels, 0)
        return cls(labels, z.size, rest.cells, _shared_ndims(labels, z.shape, rest.cells), is_valid)

    def total(self, by_cell: Array) -> Array:
        """For each group, the sum over its cells."""
        others = tuple(axis for axis, length in enumerate(self.labels.shape) if length == 1)
        sums, labels = (
            jnp.broadcast_to(by_cell, self.cells).sum(others).ravel(),
            self.labels.ravel(),
        )
        if len(labels) == self.count and always(labels == np.arange(self.count)):
            return sums
        return jax.ops.segment_sum(sums, labels, self.count)


def _shared_ndims(labels: Any, shape: tuple[int, ...], cells: tuple[int, ...]) -> int:
    most = min(len(shape), len(cells)) if is_static(labels) else 0
    for axis in range(most):
        own = np.arange(cells[axis]).reshape([-1] + [1] * (len(cells) - axis - 1))
        if shape[axis] != cells[axis] or (np.unravel_index(labels, shape)[axis] != own).any():
            return axis
    return most


def _through(node: Node, owners: dict[Value, Owners], rest: Law, env: Env) -> dict[Value, Owners]:
    """The owners of a node's outputs."""
    sources, results = [value for value in node.inputs if value in owners], {}
    for output in node.outputs:
        each = []
        for source in sources:
            own = owners[source].placed(partial(_axis_in, node, source, output), output.shape)
            if own is None:
                return _moved(node, owners, rest, env)
            each.append(own)
        results[output] = reduce(Owners.meeting, each)
    return results


def _axis_in(node: Node, source: Value, output: Value, axis: int) -> int | None:
    return follow([node], {source: axis}).get(output)


def _moved(node: Node, owners: dict[Value, Owners], rest: Law, env: Env) -> dict[Value, Owners]:
    """Where a node only moves elements, it can move their labels."""
    places, info = moved_operands(node), rest.subgraph.context.info
    indices = [value for place, value in enumerate(node.inputs) if place not in places]
    holds_labels = node.outputs[0].dtype in (np.float32, np.float64)
    if not (places and holds_labels and owners.keys().isdisjoint(indices)):
        raise Tangled
    # As floats, like the operands. An index that is out of range may then give NaN.
    labels = {
        place: xp.broadcast_to(owners[v].labels if v in owners else _NONE, v.shape).astype(v.dtype)
        for place, v in enumerate(node.inputs)
        if place in places
    }
    if is_static(*labels.values()) and all(map(info.is_static, indices)):
        known = {v: np.broadcast_to(info.static(v), v.shape) for v in indices}  # type: ignore[arg-type]
        moved: Sequence[Any] = move(
            node, [labels[i] if i in labels else known[v] for i, v in enumerate(node.inputs)]
        )
    else:
        moved = node.apply(
            [labels[i] if i in labels else env[v] for i, v in enumerate(node.inputs)]
        )
    numbers = (xp.where(xp.isnan(x), _NONE, x).astype(np.int32) for x in moved)
    return dict(zip(node.outputs, map(Owners, numbers), strict=True))
