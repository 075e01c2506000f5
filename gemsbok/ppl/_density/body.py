"""Turn a traced program into a region of draws and nodes, and find its law."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import SELECTIONS, is_elementwise
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Location, Node, Value, is_key, is_plain_call
from gemsbok.effects._internal import effect_p
from gemsbok.ppl._density.derive import as_one_draw, derive
from gemsbok.ppl._density.draws.find_draws import draws_in
from gemsbok.ppl._density.draws.invalid_arguments import law_of_draw
from gemsbok.ppl._density.law import Context, Law, ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.rules import table as rules
from gemsbok.ppl._density.rules.rearranged import Picked
from gemsbok.ppl._sites.draws import Draw

_MOST_PIECES = 32

# How a scan or a cond that draws becomes steps, by name. `control` fills it.
CONTROL: dict[str, Callable[["Body", Node], list[ModelNode]]] = {}


@dataclass(eq=False)
class Body:
    """One jaxpr's graph, sorted into keys, draws and what depends on them."""

    graph: Graph
    context: Context
    keyed: set[Value]  # keys that come from the program's own, and numbers made from their bits
    loosely: bool  # also take draws apart, which is slower to score
    steps: list[ModelNode]

    @classmethod
    def of(
        cls,
        jaxpr: ClosedJaxpr,
        keyed: Collection[int],
        loosely: bool,
        outer: tuple[Context, Sequence[Value | None]] | None = None,
        caller: Location | None = None,
    ) -> "Body":
        graph = _simplified(Graph.of(jaxpr, _is_opened, caller)).pruned()
        context = Context(open=graph.downstream(graph.inputs))
        for value, source in zip(graph.inputs, outer[1] if outer else (), strict=False):
            if outer and source is not None and not is_key(source):
                context.facts.inherit(value, outer[0].facts, source)
                context.discrete.update([value] if source in outer[0].discrete else [])
        body = cls(graph, context, {graph.inputs[i] for i in keyed}, loosely, [])
        for node in graph.nodes:
            body.steps += body._steps_for(node)
        return body

    def _steps_for(self, node: Node) -> list[ModelNode]:
        if node.name in CONTROL and (steps := CONTROL[node.name](self, node)):
            return steps
        if self.keyed.isdisjoint(node.inputs):
            return [node]
        if is_draw(node) and self.keyed.isdisjoint(node.params["call"].split(node.inputs)[0][1:]):
            return [RandomNode(law_of_draw(self.context, node), node.location)]
        self.keyed.update(node.outputs)
        return []

    def region(self, outputs: Sequence[Value], kept: Sequence[Value] = ()) -> Subgraph:
        whole = Subgraph(self.context, self.steps, []).behind(outputs, kept)
        for value in [*whole.inputs, *kept]:
            if value in self.keyed:
                raise self.unknown_sampler(value)
        region = whole.among(whole.steps, outputs)
        region.kept = [value for value in kept if region.is_random(value)]
        return _taken_apart(region) if self.loosely else region

    def law(self, *, may_be_fixed: bool = False) -> Law:
        return derive(self.region(self.graph.outputs), may_be_fixed=may_be_fixed)

    def unknown_sampler(self, value: Value) -> NoDensityError:
        node = value.node
        while node and (
            earlier := [v for v in node.inputs if v in self.keyed and v.node and not is_key(v)]
        ):
            node = earlier[0].node
        if node is None or is_key(value):
            return NoDensityError("The program returns a random key, which has no density.")
        name = node.params["name"].lstrip("_") if node.name == "jit" else node.name
        advice = "Use one of jax.random's samplers, or ppl.random_variable on a distribution"
        if name == "while":
            advice = "Draw in a lax.scan of fixed length"
        return NoDensityError(
            f"`{name}` at {node.location} makes a draw whose distribution isn't known. {advice}: "
            "a distribution's own sample method leaves only random bits behind."
        )


def is_draw(node: Node) -> bool:
    return node.primitive is effect_p and isinstance(node.params["call"].operation, Draw)


def _is_opened(node: Node) -> bool:
    if node.primitive is effect_p:
        return not is_draw(node)
    if is_plain_call(node):
        is_sampler = node.params.get("name", "").startswith("_") and is_key(
            node.inputs[0] if node.inputs else None
        )
        return node.params.get("name") != "searchsorted" and not (
            is_sampler and draws_in(node.params)
        )
    # relu and its like have a custom derivative, and are censoring all the same.
    inner = Graph.of(node.body, lambda _: True).pruned()  # type: ignore[arg-type]
    reads = [value for each in inner.nodes for value in set(each.inputs)]
    is_chain = len(reads) == len(set(reads))
    return is_chain and any(
        rules.loses_information(each, Context(), each.inputs) for each in inner.nodes
    )


def _simplified(graph: Graph) -> Graph:
    """Without repeated work or selects that only guard gradients, and with clamp as max and min."""
    same: dict[Value, Value] = {}
    computed: dict[Hashable, Value] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [same.get(value, value) for value in node.inputs]
        if is_elementwise(node) and node.body is None:
            first = computed.setdefault(_what_it_computes(node), node.outputs[0])
            if first is not node.outputs[0]:
                same[node.outputs[0]] = first
                continue
        if node.name == "select_n" and len(node.inputs) == 3:
            _, first, second = node.inputs
            if first.node and first.node.name == "stop_gradient" and first.node.inputs[0] is second:
                same[node.outputs[0]] = second
                continue
        if node.eqn is not None:  # so that the planner, which traces it anew, has the user's line
            node.eqn = node.eqn.replace(source_info=node.location.nearest.info)
        if node.name == "mul":
            node = _as_select(node, *node.inputs) or _as_select(node, *node.inputs[::-1]) or node
        if node.name == "clamp":
            low, x, high = node.inputs
            raised = Value(x.aval)
            nodes.append(Node(lax.max_p, {}, [x, low], [raised], node.location))
            node = Node(lax.min_p, {}, [raised, high], node.outputs, node.location)
        nodes.append(node)
    return Graph(graph.inputs, nodes, [same.get(value, value) for value in graph.outputs])


def _what_it_computes(node: Node) -> Hashable:
    def operand(value: Value) -> Hashable:
        is_literal = not value.shape and isinstance(
            value.const, int | float | np.ndarray | np.generic
        )
        return (value.dtype, np.asarray(value.const).tobytes()) if is_literal else value

    return node.primitive, *map(operand, node.inputs), *map(repr, node.params.items())


def _as_select(node: Node, x: Value, flag: Value) -> Node | None:
    """x * (x > c) is a choice between x and zero."""
    cast = flag.node
    test = cast.inputs[0].node if cast and cast.name == "convert_element_type" else None
    if (
        test
        and test.name in ("lt", "le", "gt", "ge")
        and x in test.inputs
        and x.shape == flag.shape
    ):
        zero = Value.constant(np.broadcast_to(np.zeros((), x.dtype), x.shape))
        return Node(lax.select_n_p, {}, [test.outputs[0], zero, x], node.outputs, node.location)
    return None


def _taken_apart(region: Subgraph) -> Subgraph:
    """Make each piece of a draw that is only ever sliced a draw of its own."""
    for table in dict.fromkeys(step.inputs[0] for step in region.steps if step.name in SELECTIONS):
        if isinstance(maker := region.producers.get(table), Node):
            region = as_one_draw(region, maker)
    steps = list(region.steps)
    for source in region.steps:
        if not (isinstance(source, RandomNode) and source.law.is_elementwise):
            continue
        (table,) = source.outputs
        readers: list[Any] = [step for step in region.steps if table in step.inputs]
        facts = region.context.facts
        is_sliced = all(
            step.name in SELECTIONS and all(map(facts.is_static, step.inputs[1:]))
            for step in readers
        )
        pieces = [
            (step, value) for step in readers for value in step.outputs if region.readers[value]
        ]
        if not (
            is_sliced and len(readers) == region.readers[table] and len(pieces) <= _MOST_PIECES
        ):
            continue
        laws = [
            Picked(Subgraph(region.context, [source, step], [value]), step, source.law)
            for step, value in pieces
        ]
        places = np.concatenate([law.places(facts.static).ravel() for law in laws])
        if len(np.unique(places)) == len(places):
            at = steps.index(source)
            steps[at : at + 1] = [RandomNode(law, source.location) for law in laws]
            steps = [step for step in steps if step not in readers]
    return Subgraph(region.context, steps, region.outputs, region.kept)
