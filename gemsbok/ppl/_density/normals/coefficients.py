"""Find the elements of noise that each row of an affine function reads, and their coefficients.

This is a Jacobian with a few entries in each row. It is found as in reverse-mode differentiation,
but for all rows at once, and with each row's place in a value kept apart from the other rows'.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._analysis import dot_labels, is_real_float
from gemsbok._jaxpr import Graph, Node, Value
from gemsbok.ppl._density.normals.indices import ByRow, Index, Rows, Untraceable, raveled
from gemsbok.ppl._density.rounding import rounding

MOST_READS = 32  # of one array by one row. Noise that is read more widely has dense columns.
_ELEMENTWISE = {"add", "add_any", "convert_element_type", "div", "mul", "neg", "select_n", "sub"}


@dataclass(frozen=True)
class Read:
    """Each row has a term `coefficient * array[index]`."""

    index: Index
    coefficient: ByRow
    may_count: np.ndarray  # false for the rows whose coefficient is known to be zero

    def times(self, factor: ByRow) -> "Read":
        is_static = isinstance(factor, np.ndarray | np.generic)
        may_count = self.may_count & (factor != 0) if is_static else self.may_count
        return Read(self.index, self.coefficient * factor, may_count)

    def plus(self, other: "Read") -> "Read":
        """The sum of two reads of the same elements. What is left when they cancel is no noise."""
        total = self.coefficient + other.coefficient
        size = jnp.abs(self.coefficient) + jnp.abs(other.coefficient)
        is_rounding = jnp.abs(total) <= rounding(size)
        total -= jnp.where(is_rounding, lax.stop_gradient(total), 0)
        return Read(self.index, total, self.may_count | other.may_count)


def reads_of_noise(
    graph: Graph, rows: Rows, dtype: np.dtype
) -> tuple[dict[Value, list[Read]], list[Value]]:
    """The reads of each input of an affine graph, and the inputs for which they weren't found.

    The rows are the elements of the graph's outputs, one output after another.
    """
    behind = {noise: frozenset([noise]) for noise in graph.inputs}
    for node in graph.nodes:
        if noises := frozenset[Value]().union(*(behind.get(x, ()) for x in node.inputs)):
            behind.update(dict.fromkeys(node.outputs, noises))
    reads: dict[Value, dict[Hashable, Read]] = {value: {} for value in behind}
    dense: set[Value] = set()

    def add(value: Value, read: Read) -> None:
        if not read.index.key.digits and (read.index.table < 0).any():
            read = replace(read, may_count=read.may_count & (read.index.table >= 0))
        if value in behind and read.may_count.any():
            earlier = reads[value].get(read.index.name)
            reads[value][read.index.name] = read if earlier is None else earlier.plus(read)
            if len(reads[value]) > MOST_READS:
                dense.update(behind[value])

    for value, first in zip(graph.outputs, firsts(graph.outputs), strict=False):
        table = np.full(rows.count, -1)
        table[first : first + value.size] = np.arange(value.size)
        add(value, Read(Index(rows.key, table), np.ones((), dtype), np.asarray(True)))
    for node in reversed(graph.nodes):
        for value in node.outputs:
            if value not in behind or behind[value] <= dense:
                continue
            noisy, width = [x in behind for x in node.inputs], sum(x.size for x in behind[value])
            try:
                for read in reads[value].values():
                    for operand, earlier in _pulled_back(rows, value, read, noisy, width):
                        add(
                            operand, replace(earlier, coefficient=earlier.coefficient.astype(dtype))
                        )
            except Untraceable:
                dense.update(behind[value])
    found = {noise: list(reads[noise].values()) for noise in graph.inputs if noise not in dense}
    return found, [noise for noise in graph.inputs if noise in dense]


def firsts(values: Sequence[Value]) -> list[int]:
    """Where each value's elements start if all are put in a row, and then where the last ends."""
    return list(itertools.accumulate((value.size for value in values), initial=0))


def _pulled_back(
    rows: Rows, value: Value, read: Read, noisy: Sequence[bool], width: int
) -> Iterator[tuple[Value, Read]]:
    """What a read of a node's result reads of its operands. `width` counts the noise behind it."""
    node = value.node
    assert node is not None
    if not (is_real_float(value) and all(x.size for x in node.inputs)):
        raise Untraceable
    if node.name == "gather":
        index, is_inside = rows.gathered(node, read.index)
        yield node.inputs[0], replace(read.times(is_inside), index=index)
    elif node.name in ("dot_general", "reduce_sum"):
        yield from _summands(rows, node, read, noisy.index(True), width)
    elif rows.only_moves(node):
        yield from ((x, replace(read, index=index)) for x, index in rows.moved(value, read.index))
    elif node.name in _ELEMENTWISE:
        indices = [rows.broadcast(x, value, read.index) for x in node.inputs]
        for place in itertools.compress(range(len(noisy)), noisy):
            slope = _slope(rows, node, place, indices)
            yield node.inputs[place], replace(read.times(slope), index=indices[place])
    else:
        raise Untraceable


def _slope(rows: Rows, node: Node, place: int, indices: Sequence[Index]) -> ByRow:
    """For each row, the slope of an elementwise node in one operand."""

    def operand(other: int) -> ByRow:
        return rows.read(node.inputs[other], indices[other])

    match node.name, place:
        case "mul", _:
            return operand(1 - place)
        case "div", _:
            with np.errstate(divide="ignore"):
                return 1 / operand(1)
        case "select_n", _:
            return operand(0) == place - 1
        case ("neg", _) | ("sub", 1):
            return np.asarray(-1, np.int8)
    return np.asarray(1, np.int8)


def _summands(
    rows: Rows, node: Node, read: Read, place: int, width: int
) -> Iterator[tuple[Value, Read]]:
    """A read of one operand for each term of a sum, or of a dot product."""
    operand = node.inputs[place]
    if node.name == "dot_general":
        *labels, kept = dot_labels(node)
    else:
        labels = [list(range(len(operand.shape)))]
        kept = [axis for axis in labels[0] if axis not in node.params["axes"]]
    lengths = {a: n for a, n in zip(labels[place], operand.shape, strict=True) if a not in kept}
    count = math.prod(lengths.values())
    if count > MOST_READS or count >= width:
        raise Untraceable
    at = dict(zip(kept, read.index.coordinates(node.outputs[0].shape), strict=True))
    for summed in np.ndindex(*lengths.values()):
        point = at | dict(zip(lengths, summed, strict=True))
        indices = [
            read.index.instead(raveled([point[axis] for axis in axes], x.shape))
            for x, axes in zip(node.inputs, labels, strict=True)
        ]
        term = replace(read, index=indices[place])
        if node.name == "dot_general":
            term = term.times(rows.read(node.inputs[1 - place], indices[1 - place]))
        yield operand, term
