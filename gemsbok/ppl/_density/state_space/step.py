"""Join the scans of a function of noise, and the work before and after them, into one step.

Work outside a scan is done on whole series, but treats each step alone. So the same operation, on
a time axis of length 1, does that work for one step.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import is_affine
from gemsbok._jaxpr import Function, Graph, Node, Value, is_plain_call, run
from gemsbok.ppl._density.state_space.timeline import (
    NoisyScan,
    Timeline,
    Window,
    joints,
    links_in_time,
)


class NoStep(Exception):
    """The function isn't a linear recursion along this timeline."""


class State(NamedTuple):
    """One array of the hidden state: before the first step, and before and after any step."""

    start: Value
    before: Value
    after: Value


class Row(NamedTuple):
    """A step's part of a value that doesn't depend on the noise."""

    own: Value
    whole: Value
    window: Window


def opening(graph: Graph, noise: Iterable[Value]) -> Callable[[Node], bool]:
    """Which calls to inline in a growing graph. Those on parameters keep their own derivatives."""
    return lambda node: is_plain_call(node) or not graph.downstream(noise).isdisjoint(node.inputs)


class Step:
    """One step of a state-space model, as a graph that is affine in the states and the noise.

    Attributes:
        graph: The nodes that compute each state's start, followed by those of a step. They read
            what is the same at every step straight from the timeline's graph.
        states: The noisy carries, the running sums, and whatever is drawn once and read by a step.
        start_noise: The noise that is drawn once.
        noise: For each array of noise that has an entry at each step, a step's part.
        rows: The other inputs that change from step to step.
        parts: For each noisy value that has a window, a step's part.
    """

    def __init__(self, timeline: Timeline, noise: Sequence[Value], wanted: Sequence[Value]) -> None:
        self.timeline, windows = timeline, timeline.windows
        self.start_noise = [value for value in noise if value not in windows]
        self.noise = {v: _part_of(v, windows[v]) for v in noise if v in windows}
        self.parts, self.states, self.rows = dict(self.noise), list[State](), list[Row]()
        self.graph = Graph([*self.start_noise, *self.noise.values()])
        self._held, self._directions = dict[Value, Value](), set[bool]()
        whole = timeline.graph
        finals = set[Value]()
        for node in (node for node in whole.nodes if not timeline.noisy.isdisjoint(node.inputs)):
            if not finals.isdisjoint(node.inputs):
                raise NoStep
            if windows.keys().isdisjoint([*node.inputs, *node.outputs]):
                self.graph.nodes.append(node)
            elif node in timeline.scans:
                self._add_scan(timeline.scans[node])
                finals.update(timeline.scans[node].finals)
            else:
                self._add(node)
        ends = [value for state in self.states for value in (state.start, state.after)]
        self.graph.outputs = [*ends, *(self.parts.get(value, value) for value in wanted)]
        self.graph = self.graph.pruned()
        is_real = all(jnp.issubdtype(v.dtype, jnp.floating) for v in self.graph.inputs)
        if not (is_real and finals.isdisjoint(wanted) and is_affine(self.graph, self.graph.inputs)):
            raise NoStep
        if len(self._directions) != 1:
            raise NoStep
        (self.reverse,) = self._directions

    def _splice(self, jaxpr: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        return self.graph.splice(jaxpr, inputs, opening(self.graph, self.graph.inputs))

    def _call(self, function: Callable[..., Any], *inputs: Value) -> list[Value]:
        return self._splice(jax.make_jaxpr(function)(*(value.aval for value in inputs)), inputs)

    def _new_state(self, like: Value) -> Value:
        self.graph.inputs.append(before := Value(like.aval))
        return before

    def _constant(self, value: Value) -> Value:
        """What a step reads for a value that is the same at every step."""
        if value in self.timeline.windows:
            raise NoStep
        if value in self.timeline.noisy and value not in self._held:
            self._held[value] = before = self._new_state(value)
            self.states.append(State(value, before, before))
        return self._held.get(value, value)

    def _row(self, value: Value, window: Window) -> Value:
        """What a step reads for a value that has an entry at each step."""
        if value not in self.timeline.noisy:
            self.rows.append(Row(_part_of(value, window), value, window))
            return self.rows[-1].own
        if self.timeline.windows.get(value) != window:
            raise NoStep
        return self.parts[value]

    def _at_each_step(self, function: Callable[[np.ndarray], np.ndarray]) -> Value:
        """A scalar that is a function of the step's number."""
        table = Value.constant(function(np.arange(self.timeline.length)))
        return self._call(jnp.squeeze, self._row(table, Window(0)))[0]

    def _add_state(self, state: State, first: int, length: int, reverse: bool) -> None:
        """Add a state that changes during some of the steps, and waits during the others."""
        if length < self.timeline.length:
            is_on = self._at_each_step(lambda t: (first <= t) & (t < first + length))
            state = state._replace(after=self._call(jnp.where, is_on, state.after, state.before)[0])
        self.states.append(state)
        self._directions.add(reverse)

    def _add(self, node: Node) -> None:
        if (window := self.timeline.windows.get(node.outputs[0])) is None:
            raise NoStep
        inputs, axes = [], []
        for place, value in enumerate(node.inputs):
            links = (link for link in links_in_time(node, place) if link.target_axis == window.axis)
            link = next(links, None)
            own = link and Window(link.source_axis, window.first + link.shift)
            inputs.append(self._row(value, own) if own else self._constant(value))
            axes.append(own and own.axis)
        if node.name == "cumsum" and node.params["axis"] == window.axis:
            before = self._new_state(inputs[0])
            results = self._call(lax.add, before, inputs[0])
            state = State(Value.constant(np.zeros(before.shape, before.dtype)), before, *results)
            length = node.outputs[0].shape[window.axis]
            self._add_state(state, window.first, length, node.params["reverse"])
        elif node.name == "concatenate" and node.params["dimension"] == window.axis:
            later = window.first + np.array(joints(node)[1:])
            piece = self._at_each_step(
                lambda t: np.searchsorted(later, t, "right").astype(np.int32)
            )
            results = self._call(lax.select_n, piece, *inputs)
        elif any(axis is not None for axis in axes) or node.name == "broadcast_in_dim":
            own_node = node.copy(inputs)
            own_node.params = _for_one_step(node, axes[0], window.axis)
            try:
                results = self._call(lambda *xs: own_node.apply(xs), *inputs)
            except (TypeError, ValueError):  # an operand runs with time, and no rule says so
                raise NoStep from None
        else:
            raise NoStep
        if any(
            y.shape != _part_of(v, window).shape for y, v in zip(results, node.outputs, strict=True)
        ):
            raise NoStep
        self.parts.update(zip(node.outputs, results, strict=True))

    def _add_scan(self, noisy: NoisyScan) -> None:
        node, scan = noisy.node, noisy.scan
        windows = self.timeline.windows
        if not noisy.ys or (window := windows.get(noisy.ys[0])) is None or window.axis != 0:
            raise NoStep

        def row(value: Value) -> Value:
            return self._call(partial(jnp.squeeze, axis=0), self._row(value, window))[0]

        consts, starts, xs = scan.split_inputs(node.inputs)
        if not windows.keys().isdisjoint(starts):
            raise NoStep
        # An index is clamped, so it finds a step's entry in an array that holds no other.
        consts = [
            self._row(value, window._replace(axis=noisy.indexed[place]))
            if place in noisy.indexed
            else self._constant(value)
            for place, value in enumerate(consts)
        ]
        carry = [
            self._new_state(start) if is_state else row(_carry_at_each_step(noisy, place))
            for place, (start, is_state) in enumerate(zip(starts, noisy.is_state, strict=True))
        ]
        afters, ys = scan.split_outputs(self._call(noisy.body, *consts, *carry, *map(row, xs)))
        for state in compress(map(State, starts, carry, afters), noisy.is_state):
            self._add_state(state, window.first, scan.length, scan.reverse)
        for whole, y in zip(scan.split_outputs(node.outputs)[1], ys, strict=True):
            if whole in noisy.ys:
                (self.parts[whole],) = self._call(lambda y: y[None], y)


def _part_of(value: Value, window: Window) -> Value:
    return Value(value.aval.update(shape=_with(value.shape, window.axis, 1)))


def _with(numbers: Sequence[int], place: int, number: int) -> tuple[int, ...]:
    return (*numbers[:place], number, *numbers[place + 1 :])


def _for_one_step(node: Node, operand_axis: int | None, axis: int) -> dict[str, Any]:
    """A node's parameters, where the time axis of its first operand and its result has length 1."""
    params = dict(node.params)
    for name in {"shape", "new_sizes", "limit_indices"}.intersection(params):
        params[name] = _with(params[name], axis, 1)
    if node.name == "slice":
        params["start_indices"] = _with(params["start_indices"], axis, 0)
    if "slice_sizes" in params and operand_axis is not None:
        params["slice_sizes"] = _with(params["slice_sizes"], operand_axis, 1)
    return params


def _carry_at_each_step(noisy: NoisyScan, place: int) -> Value:
    """A carry that no noise reaches, such as a counter, as it is before each step."""
    node, scan = noisy.node, noisy.scan

    def path(*args: Array) -> Array:
        consts, start, xs = scan.split_inputs(args)

        def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], Array]:
            return scan.split_outputs(run(scan.body, *consts, *carry, *row))[0], carry[place]

        return scan.loop(step, start, xs)[1]

    own = scan.split_inputs(noisy.body.inputs)[1][place]
    rows = Value(own.aval.update(shape=(scan.length, *own.shape)))
    Node(Function("carry", path), {}, node.inputs, [rows], node.location)
    return rows
