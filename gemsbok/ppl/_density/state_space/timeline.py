"""Find the axis along which time runs, in each value of a function of noise.

Time starts at a scan with a noisy carry, or at a cumulative sum. It spreads, forwards and
backwards, through every operation that keeps that axis apart. A noisy value that it never reaches,
such as a random start, is drawn once for the whole series.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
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
        # The constants of which step t reads only row t, as in `noise[t]`.
        self.by_row = [i for i in compress(range(len(consts)), consts) if self._is_read_by_row(i)]
        read = [*(node.inputs[i] for i in self.by_row), *scan.split_inputs(node.inputs)[2]]
        self.stacks = [*(value for value in read if value in noisy), *self.ys]

    def _is_read_by_row(self, place: int) -> bool:
        scan, table, outside, inside = (
            self.scan,
            self.body.inputs[place],
            StaticInfo(),
            StaticInfo(),
        )
        if table.shape[:1] != (scan.length,) or table in self.body.outputs:
            return False
        for own, x in scan.split_inputs(list(zip(self.body.inputs, self.node.inputs, strict=True)))[
            2
        ]:
            if outside.is_static(x):
                rows = lambda x=x: jnp.broadcast_to(outside.static(x), x.shape)  # noqa: E731
                inside.assume_steps(own, scan.length, rows)

        def takes_row(node: Node) -> bool:
            if node.name != "dynamic_slice" or node.params["slice_sizes"][0] != 1:
                return False
            index = inside.at_each_step(node.inputs[1])
            return index is not None and index.tolist() == list(range(scan.length))

        return all(takes_row(node) for node in self.body.nodes if table in node.inputs)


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
                links += (Link(scan.stacks[0], 0, value, 0) for value in scan.stacks)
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
