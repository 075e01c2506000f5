"""Rewrite a jaxpr as the flat, regular graph that the planner works on."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis.elements.movement import writes_once
from gemsbok._analysis.nodes import MARKER, InlinedNode
from gemsbok._analysis.primitives.curves import LIBRARY
from gemsbok._analysis.primitives.intervals import Interval
from gemsbok._analysis.primitives.table import is_elementwise
from gemsbok._analysis.static_info import StaticInfo
from gemsbok._errors import NonInvertibleError
from gemsbok._jaxpr import (
    Graph,
    Location,
    Node,
    Scan,
    Traced,
    Value,
    ancestors,
    bodies,
    discharged,
    fold_elementwise,
    unroll,
)

Seed = Callable[[StaticInfo, Sequence[Value]], None]

_UPDATES = {"scatter-add": (0, lax.add), "scatter-sub": (0, lax.sub), "scatter-mul": (1, lax.mul)}


@dataclass(eq=False)
class NormalisedGraph:
    """A graph, with the values that depend on inputs that aren't given."""

    graph: Graph
    varying: set[Value]
    facts: StaticInfo = field(default_factory=StaticInfo)


def normalise(
    jaxpr: ClosedJaxpr,
    varying: Collection[int],
    seed: Seed | None = None,
    caller: Location | None = None,
    spell_out: Collection[int] = (),
) -> NormalisedGraph:
    """Flatten a jaxpr, so that each rule has few spellings of an operation to deal with.

    Calls are inlined, library functions such as `logaddexp` become one node, broadcasts become
    nodes of their own, and repeated work is shared. `varying` has the positions of the inputs that
    aren't given, and `seed` states what is known of the inputs. `spell_out` holds the ids of the
    scans, conds and custom rules to replace by their bodies.
    """
    graph = Graph([Value(aval) for aval in jaxpr.in_avals])
    program = NormalisedGraph(graph, {graph.inputs[i] for i in varying})
    if seed is not None:
        seed(program.facts, graph.inputs)
    graph.outputs = _Builder(program, spell_out).call(jaxpr, graph.inputs, caller)
    needed = set(ancestors(graph.outputs, through=sources_of))
    graph.nodes = [node for node in graph.nodes if node in needed]
    return program


def sources_of(node: Node) -> list[Value]:
    return node.inputs + node.results if isinstance(node, InlinedNode) else node.inputs


class _Builder:
    """Copies nodes into the normalised graph one at a time, rewriting them on the way."""

    def __init__(self, program: NormalisedGraph, spell_out: Collection[int]) -> None:
        self.program, self.spell_out = program, spell_out
        # Rules compare values by identity, so equal constants and repeated work are shared.
        self.shared: dict[Hashable, Any] = {}
        self.custom_depth = 0

    def call(self, jaxpr: ClosedJaxpr, args: Sequence[Value], at: Location | None) -> list[Value]:
        graph = Graph.of(jaxpr, caller=at)
        # Tracing the library functions to match them is slow, so wait for a sign of one.
        names = {node.name for node in graph.nodes}
        if names & {"select_n", "custom_jvp_call"} or names >= {"square", "sqrt"}:
            fold_elementwise(graph, LIBRARY)
        env = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            inputs = [env.get(x) or self.constant(x) for x in node.inputs]
            env.update(zip(node.outputs, self.add(node.copy(inputs)), strict=True))
        return [env.get(y) or self.constant(y) for y in graph.outputs]

    def trace(self, f: Callable[..., Any], args: Sequence[Value], at: Location) -> list[Value]:
        return self.call(jax.make_jaxpr(f)(*(x.aval for x in args)), args, at)

    def constant(self, value: Value) -> Value:
        key: Hashable = id(value.const)
        if not value.shape and self.program.facts.is_static(value):
            number = self.program.facts.static(value)
            key = number.tobytes() if isinstance(number, np.ndarray) else key
        return self.shared.setdefault((key, value.aval), value)

    def add(self, node: Node) -> list[Value]:
        if node.name == MARKER and id(node.eqn) in self.spell_out:
            return node.inputs[: len(node.outputs)]
        if node.name == "stop_gradient" and self.custom_depth:
            # A custom derivative makes up for it, but the inverse doesn't use that derivative.
            return node.inputs
        varies = not self.program.varying.isdisjoint(node.inputs)
        if varies and is_elementwise(node):
            if node.name == "mul" and node.inputs[0] is node.inputs[1]:
                return self.trace(jnp.square, node.inputs[:1], node.location)
            node.inputs = [self.stretch(x, node) for x in node.inputs]
        key = _identity(node)
        if key in self.shared:
            return self.shared[key]
        results = self.simpler(node) if varies else None
        if results is None and node.body is not None:
            self.custom_depth += node.name.startswith("custom_")
            results = self.call(node.body, node.inputs, node.call_site)
            self.custom_depth -= node.name.startswith("custom_")
        if results is not None:
            parts = node.primitive, node.params, node.inputs, node.outputs, node.location
            node = InlinedNode(*parts, node.eqn, results)
        self.program.graph.nodes.append(node)
        if varies:
            self.program.varying.update(node.outputs)
        self.shared[key] = node.outputs
        return node.outputs

    def stretch(self, x: Value, node: Node) -> Value:
        """Make the broadcast of a varying operand a node of its own."""
        (y,) = node.outputs
        if x.shape == y.shape or x not in self.program.varying:
            return x
        return self.trace(lambda v: jnp.broadcast_to(v, y.shape), [x], node.location)[0]

    def simpler(self, node: Node) -> list[Value] | None:
        """The node's results, spelt out in operations that have rules."""
        if node.name == "select_n" and len({_unstopped(x) for x in node.inputs[1:]}) == 1:
            return [_unstopped(node.inputs[1])]  # As vmap leaves around the operands of a cond.
        if node.name in _UPDATES:
            return self.update(node)
        if node.name in ("fma", "fmuladd"):
            return self.trace(lambda a, b, c: a * b + c, node.inputs, node.location)
        if id(node.eqn) in self.spell_out:
            return self.unroll(node) if node.name == "scan" else self.select(node)
        return None

    def update(self, node: Node) -> list[Value] | None:
        """x.at[i].add(u) is x + zeros.at[i].add(u), and that is a `set` if no place repeats."""
        neutral, combine = _UPDATES[node.name]
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        once = writes_once(node, self.program.facts.static)
        if not once and not self.program.varying.isdisjoint(node.inputs[1:]):
            if node.name != "scatter-sub":
                return None
            add = functools.partial(lax.scatter_add, dimension_numbers=numbers, mode=mode)
            return self.trace(lambda x, i, u: add(x, i, -u), node.inputs, node.location)
        repeating = lax.scatter_mul if node.name == "scatter-mul" else lax.scatter_add
        scatter = lax.scatter if once else repeating
        unique = once or node.params["unique_indices"]

        def updated(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
            blank = jnp.full_like(x, neutral)
            placed = scatter(blank, indices, updates, numbers, unique_indices=unique, mode=mode)
            return combine(x, placed)

        return self.trace(updated, node.inputs, node.location)

    def unroll(self, node: Node) -> list[Value]:
        return unroll(
            Scan.of(node.params),
            node.inputs,
            lambda body, args: self.call(body, args, node.location),
            lambda x: self.trace(list, [x], node.location),
            lambda ys: self.trace(lambda *rows: jnp.stack(rows), ys, node.location)[0],
        )

    def select(self, node: Node) -> list[Value]:
        index, *args = node.inputs
        arms = [self.call(branch, args, node.location) for branch in node.params["branches"]]
        cases = zip(*arms, strict=True)
        return [self.trace(lax.select_n, [index, *case], node.location)[0] for case in cases]


def _unstopped(value: Value) -> Value:
    return value.node.inputs[0] if value.node and value.node.name == "stop_gradient" else value


def _identity(node: Node) -> Hashable:
    """Equal for two nodes only if they must give equal results."""
    if node.name == MARKER or any(True for _ in bodies(node.params)):
        return node
    key = node.primitive, tuple(node.inputs), tuple(node.params.items())
    try:
        hash(key)
    except TypeError:
        return node
    return node if node.eqn is not None and node.eqn.effects else key


Ranges = Sequence[Interval | None] | None


def snapshot(f: Callable[..., Any], *args: object) -> tuple[ClosedJaxpr, Any]:
    """The function as it is now, with no ref and no shared array, and its results' types."""
    # A new function each time: JAX would otherwise reuse a trace with stale closed-over values.
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: f(*xs), return_shape=True)(*args)
    return Traced(discharged(jaxpr, NonInvertibleError), None).detached().jaxpr, shapes


def range_seed(ranges: Ranges) -> Seed:
    """A seed that states bounds on the graph's first inputs."""

    def seed(facts: StaticInfo, inputs: Sequence[Value]) -> None:
        for value, bounds in zip(inputs, ranges or (), strict=False):
            if bounds is not None:
                facts.assume(value, (float(bounds[0]), float(bounds[1])))

    return seed
