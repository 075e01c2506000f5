"""Find the axis along which time runs, in each value of a function of noise.

Time starts at a scan with a noisy carry, or at a cumulative sum. It spreads, forwards and
backwards, through every operation that keeps that axis apart. A noisy value that it never reaches,
such as a random start, is drawn once for the whole series.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._analysis import StaticInfo, batch_axes
from gemsbok._jaxpr import Graph, Node, Scan, Value, carry_fixpoint


class Window(NamedTuple):
    """Index 0 along this axis of a value belongs to the step `first`."""

    axis: int
    first: int = 0


class Link(NamedTuple):
    """Index i along an axis of one value runs with index `i + shift` along an axis of another."""

    source: Value
    source_axis: int
    target: Value
    target_axis: int
    shift: int = 0


class Links:
    """Links that can be followed both ways."""

    def __init__(self, links: Iterable[Link]) -> None:
        self._next = defaultdict[tuple[Value, int], list[tuple[Value, int, int]]](list)
        for source, source_axis, target, target_axis, shift in links:
            self._next[source, source_axis].append((target, target_axis, shift))
            self._next[target, target_axis].append((source, source_axis, -shift))

    def spread(self, start: Value, axis: int) -> dict[Value, Window] | None:
        """All that runs with an axis, or None if some value does so in two ways."""
        found, pending = {start: Window(axis)}, [start]
        while pending:
            own = found[value := pending.pop()]
            for other, other_axis, shift in self._next[value, own.axis]:
                window = Window(other_axis, own.first - shift)
                if other not in found:
                    pending.append(other)
                if found.setdefault(other, window) != window:
                    return None
        return found


def plain_links(node: Node, place: int) -> Iterator[Link]:
    """The axes of an operand that a node keeps apart."""
    for axis, new in batch_axes(node, place).items():
        yield from (Link(node.inputs[place], axis, output, new) for output in node.outputs)


def links_in_time(node: Node, place: int) -> Iterator[Link]:
    """`plain_links`, and the axis along which a node sums, cuts or joins consecutive entries."""
    yield from plain_links(node, place)
    value, result, params = node.inputs[place], node.outputs[0], node.params
    if node.name == "cumsum":
        yield Link(value, params["axis"], result, params["axis"])
    elif node.name == "slice" and set(params["strides"] or [1]) == {1}:
        for axis, start in enumerate(params["start_indices"]):
            if 1 < result.shape[axis] < value.shape[axis]:
                yield Link(value, axis, result, axis, -start)
    elif node.name == "concatenate" and value.shape[axis := params["dimension"]] > 1:
        yield Link(value, axis, result, axis, joints(node)[place])


def joints(node: Node) -> list[int]:
    """Where each operand of a concatenation starts in its result."""
    lengths = (value.shape[node.params["dimension"]] for value in node.inputs[:-1])
    return list(accumulate(lengths, initial=0))


class NoisyScan:
    """A scan, and which of its values depend on the noise."""

    def __init__(self, node: Node, noisy: Collection[Value]) -> None:
        self.node, self.scan = node, (scan := Scan.of(node.params))
        self.body = body = Graph.of(scan.body, caller=node.location)
        consts, carry, xs = scan.split_inputs([value in noisy for value in node.inputs])

        def reached(carry: list[bool]) -> list[bool]:
            inside = body.downstream(compress(body.inputs, [*consts, *carry, *xs]))
            return [value in inside for value in body.outputs]

        self.is_state = carry_fixpoint(lambda own: scan.split_outputs(reached(own))[0], carry)
        finals, ys = scan.split_outputs(node.outputs)
        self.finals = list(compress(finals, self.is_state))
        self.ys = list(compress(ys, scan.split_outputs(reached(self.is_state))[1]))
        tables = compress(range(len(consts)), consts)
        # The noisy constants of which step t reads only entry t along some axis, as in `noise[t]`.
        self.indexed = {i: axis for i in tables if (axis := self._indexed_axis(i)) is not None}
        rows = [*compress(scan.split_inputs(node.inputs)[2], xs), *self.ys]
        self.time_axes = [(value, 0) for value in rows]
        self.time_axes += [(node.inputs[place], axis) for place, axis in self.indexed.items()]

    def _indexed_axis(self, place: int) -> int | None:
        scan, table = self.scan, self.body.inputs[place]
        outside, inside = StaticInfo(), StaticInfo()
        pairs = list(zip(self.body.inputs, self.node.inputs, strict=True))
        for own, x in scan.split_inputs(pairs)[2]:
            if outside.is_static(x):
                inside.assume_steps(own, scan.length, partial(_static_rows, outside, x))

        def reads_own_entry(node: Node, axis: int) -> bool:
            starts = _starts(node, axis, inside)
            is_step = starts is not None and np.array_equal(starts, np.arange(scan.length))
            return is_step and node.params["slice_sizes"][axis] == 1

        readers = [node for node in self.body.nodes if table in node.inputs]
        for axis, length in enumerate(table.shape if table not in self.body.outputs else ()):
            if length == scan.length and all(reads_own_entry(node, axis) for node in readers):
                return axis
        return None


def _static_rows(info: StaticInfo, value: Value) -> Array:
    return jnp.broadcast_to(info.static(value), value.shape)


def _starts(node: Node, axis: int, info: StaticInfo) -> np.ndarray | None:
    """Where a slice starts along an axis at each step, if that is known and would be clamped."""
    if node.name == "dynamic_slice":
        return info.at_each_step(node.inputs[1 + axis])
    if node.name != "gather" or node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return None
    axes, starts = (
        node.params["dimension_numbers"].start_index_map,
        info.at_each_step(node.inputs[1]),
    )
    return None if starts is None or axis not in axes else starts[..., axes.index(axis)]


@dataclass(frozen=True)
class Timeline:
    """A function of noise, with a window for each noisy value that has an entry at each step."""

    graph: Graph
    noisy: set[Value]
    scans: dict[Node, NoisyScan]
    windows: Mapping[Value, Window]
    length: int

    @classmethod
    def candidates(cls, graph: Graph, noise: Iterable[Value]) -> Iterator["Timeline"]:
        """The timeline of each scan or cumulative sum, the longest first."""
        noisy, scans, links, starts = set(noise), {}, list[Link](), []
        for node in graph.nodes:
            if noisy.isdisjoint(node.inputs):
                continue
            if node.name == "scan":
                scans[node] = scan = NoisyScan(node, noisy)
                noisy.update(scan.finals, scan.ys)
                links += (Link(*scan.time_axes[0], *each) for each in scan.time_axes)
                starts += [(y, 0) for y in scan.ys[:1] if scan.finals]
                continue
            noisy.update(node.outputs)
            for place, value in enumerate(node.inputs):
                links += links_in_time(node, place) if value in noisy else ()
            starts += [(node.outputs[0], node.params["axis"])] if node.name == "cumsum" else []
        both_ways, tried = Links(links), set[tuple[Value, int]]()
        for start, axis in sorted(starts, key=lambda pair: -pair[0].shape[pair[1]]):
            is_new = (start, axis) not in tried and start.shape[axis] > 1
            if is_new and (found := both_ways.spread(start, axis)):
                tried.update((value, window.axis) for value, window in found.items())
                least = min(window.first for window in found.values())
                windows = {v: Window(own, first - least) for v, (own, first) in found.items()}
                length = max(first + v.shape[own] for v, (own, first) in windows.items())
                yield cls(graph, noisy, scans, windows, length)

    def as_steps(self, array: ArrayLike, window: Window, mode: str = "constant") -> Array:
        """An array for each step, in which the window's axis has length 1. `mode` is for `pad`."""
        rows = jnp.expand_dims(jnp.moveaxis(jnp.asarray(array), window.axis, 0), window.axis + 1)
        if len(rows) == self.length:
            return rows
        ends = window.first, self.length - window.first - len(rows)
        return jnp.pad(rows, [ends, *[(0, 0)] * (rows.ndim - 1)], mode)

    def from_steps(self, rows: Array, value: Value) -> Array:
        """Undo `as_steps`."""
        axis, first = self.windows[value]
        return jnp.moveaxis(rows[first : first + value.shape[axis]].squeeze(axis + 1), 0, axis)
