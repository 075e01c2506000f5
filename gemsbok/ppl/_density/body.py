"""Turn a traced program into a graph of draws, and of nodes that depend on them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress, repeat
from typing import cast

import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import MOVES, SELECTIONS, is_elementwise
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import (
    Graph,
    Location,
    Node,
    Value,
    ancestors,
    is_key,
    is_plain_call,
    lookup,
    narrowed,
)
from gemsbok.effects._internal import effect_p
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.draws.find_draws import draws_in
from gemsbok.ppl._density.env import Context
from gemsbok.ppl._density.law import ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.recovery import Found
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.rules.distribution import is_draw
from gemsbok.ppl._density.rules.invalid_arguments import law_of_draw
from gemsbok.ppl._density.rules.many_to_one.remainders import Division
from gemsbok.ppl._density.rules.rearranged import Picked

_MOST_PIECES = 32

# For a loop or a cond, by name: the steps that stand for it, or none if it draws nothing.
ControlFlowRules = Mapping[str, Callable[["Body", Node], list[ModelNode]]]
# Gives the results of a loop or a cond, from a way to read earlier values and what was recovered.
Rerun = Callable[[Callable[[Value], Array], Found], Sequence[Array]]
# Adds a jaxpr to a graph, applied to some values, and gives its results.
Splice = Callable[[ClosedJaxpr, Sequence[Value]], list[Value]]


@dataclass(eq=False)
class Body:
    """One jaxpr's graph, sorted into keys, draws and what depends on them.

    `steps` holds the graph's nodes without those that only handle keys, and with a `RandomNode`
    for each draw, and for each loop or cond that draws.

    A program may also return values that are to be recovered, and not scored. Laws mustn't see
    those, so `graph` leaves out whatever only they need. `whole` has everything, on the same
    values, and `rerun` runs that once a law has recovered its draws.
    """

    graph: Graph
    context: Context
    keyed: set[Value]  # keys that come from the program's own, and numbers made from their bits
    control_flow: ControlFlowRules
    split_draws: bool  # also take draws apart, which is slower to score
    steps: list[ModelNode] = field(default_factory=list)
    whole: Graph = field(default_factory=lambda: Graph([]))
    is_wanted: Sequence[bool] | None = None  # which outputs `graph` computes, if not all
    inner_bodies: list["Body"] = field(default_factory=list)
    reruns: dict[Node, Rerun] = field(default_factory=dict)  # of its scans and conds that draw

    @classmethod
    def of(
        cls,
        jaxpr: ClosedJaxpr,
        keyed: Collection[int],
        control_flow: ControlFlowRules,
        split_draws: bool,
        is_wanted: Sequence[bool] | None = None,
    ) -> "Body":
        """The body of a whole program. `keyed` has the places of the keys among its inputs."""
        outside = cls(Graph([]), Context(), set(), control_flow, split_draws)
        return outside.inner(jaxpr, keyed, is_wanted=is_wanted)

    def inner(
        self,
        jaxpr: ClosedJaxpr,
        keyed: Collection[int],
        operands: Sequence[Value] = (),
        caller: Location | None = None,
        is_wanted: Sequence[bool] | None = None,
    ) -> "Body":
        """The body of one of this one's nodes. Its first inputs stand for the operands."""
        whole = _simplified(Graph.of(jaxpr, _is_opened, caller)).pruned()
        graph, originals = (whole, {}) if is_wanted is None else narrowed(whole, is_wanted)
        context = Context(open=graph.downstream(graph.inputs))
        for value, source in zip(graph.inputs, operands, strict=False):
            if not is_key(source):
                context.info.inherit(value, self.context.info, source)
                context.discrete.update([value] if source in self.context.discrete else [])
        keys = {graph.inputs[i] for i in keyed}
        body = Body(graph, context, keys, self.control_flow, self.split_draws)
        body.whole, body.is_wanted = whole, is_wanted
        for node in graph.nodes:
            body.steps += body._steps_for(node, originals.get(node, node))
        self.inner_bodies.append(body)
        return body

    def with_graph(self, graph: Graph, keyed: set[Value]) -> "Body":
        """A body whose graph reads this one's values, and so shares what is known of them."""
        body = Body(graph, self.context, keyed, self.control_flow, self.split_draws, whole=graph)
        for node in graph.nodes:
            body.steps += body._steps_for(node, node)
        return body

    @property
    def outputs(self) -> list[Value]:
        """The outputs that are wanted."""
        return list(compress(self.graph.outputs, self.is_wanted or repeat(True)))

    @cached_property
    def values(self) -> set[Value]:
        """All that it computes, inside its scans and conds too."""
        own = {value for node in self.whole.nodes for value in node.outputs}
        return own.union(*(body.values for body in self.inner_bodies))

    def rerun(self, args: Sequence[Array], found: Found) -> list[Array]:
        """All the outputs, from all the inputs, with what was recovered in place of new draws."""
        env = dict(zip(self.whole.inputs, args, strict=True))
        read = partial(lookup, env)
        for node in self.whole.nodes:
            known = [found.get(value) for value in node.outputs]
            if all(each is not None and each.where is None for each in known):
                results: Sequence[Array | None] = [None] * len(known)
            elif node in self.reruns:
                results = self.reruns[node](read, found)
            else:
                results = node.apply(list(map(read, node.inputs)))
            for value, own, result in zip(node.outputs, known, results, strict=True):
                env[value] = cast(Array, result) if own is None else own.over(result)
        return list(map(read, self.whole.outputs))

    @cached_property
    def readers(self) -> Counter[Value]:
        """How many nodes and outputs read each value."""
        read = (value for node in self.graph.nodes for value in set(node.inputs))
        return Counter([*read, *self.outputs])

    def _steps_for(self, node: Node, original: Node) -> list[ModelNode]:
        rule = self.control_flow.get(node.name)
        if rule is not None and (steps := rule(self, original)):
            return steps
        if self.keyed.isdisjoint(node.inputs):
            return [node]
        if is_draw(node) and self.keyed.isdisjoint(node.params["call"].split(node.inputs)[0][1:]):
            return [RandomNode(law_of_draw(self.context, node), node.location)]
        self.keyed.update(node.outputs)
        return []

    def subgraph(self, outputs: Sequence[Value], kept: Sequence[Value] = ()) -> Subgraph:
        """The draws behind some values, and the nodes between."""
        whole = Subgraph(self.context, self.steps, []).behind(outputs, kept)
        for value in [*whole.inputs, *kept]:
            if value in self.keyed:
                raise self.unknown_sampler(value)
        subgraph = whole.among(whole.steps, outputs)
        subgraph.kept = [value for value in kept if subgraph.is_random(value)]
        return _taken_apart(subgraph) if self.split_draws else subgraph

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
            advice = "Draw with one of jax.random's samplers, until the draw meets a bound"
        return NoDensityError(
            f"`{name}` at {node.location} makes a draw whose distribution isn't known. {advice}: "
            "a distribution's own sample method leaves only random bits behind."
        )


def flattened(build: Callable[[Splice], list[Value]], inputs: list[Value], at: Location) -> Graph:
    """One graph, as the rules expect it, of the jaxprs that `build` applies to values."""
    graph = Graph(inputs)
    graph.outputs = build(partial(graph.splice, inline=_is_opened, caller=at))
    return _simplified(graph)


def _is_opened(node: Node) -> bool:
    """Whether a call is replaced by its body. One that a rule knows as a whole isn't."""
    if node.primitive is effect_p:
        return not is_draw(node)
    if is_plain_call(node):
        name = node.params.get("name", "")
        takes_key = name.startswith("_") and any(map(is_key, node.inputs[:1]))
        if Division.of(node) is not None:
            return not any(is_key(v) for each in ancestors(node.inputs[:1]) for v in each.inputs)
        return name != "searchsorted" and not (takes_key and draws_in(node.params))
    # relu and its like have a custom derivative, and are censoring all the same.
    assert node.body is not None
    inner = Graph.of(node.body, lambda _: True).pruned()
    reads = [value for each in inner.nodes for value in set(each.inputs)]
    all_random = Subgraph(Context(), [], [])
    all_random.producers = dict.fromkeys(reads, node)
    is_lossy = any(Deriver(RULES).loses_information(each, all_random) for each in inner.nodes)
    return is_lossy and len(reads) == len(set(reads))


def _taken_apart(subgraph: Subgraph) -> Subgraph:
    """Make each piece of a draw that is only ever sliced a draw of its own."""
    for table in dict.fromkeys(
        step.inputs[0] for step in subgraph.steps if step.name in SELECTIONS
    ):
        if isinstance(maker := subgraph.producers.get(table), Node):
            subgraph = Deriver(RULES).fold(subgraph, maker)
    steps, context, info = list(subgraph.steps), subgraph.context, subgraph.context.info
    for source in subgraph.steps:
        if not (isinstance(source, RandomNode) and source.law.is_elementwise):
            continue
        (table,) = source.outputs
        readers = [s for s in subgraph.steps if isinstance(s, Node) and table in s.inputs]
        is_sliced = len(readers) == subgraph.readers[table] and all(
            step.name in SELECTIONS and all(map(info.is_static, step.inputs[1:]))
            for step in readers
        )
        pieces = [(step, v) for step in readers for v in step.outputs if subgraph.readers[v]]
        if not is_sliced or len(pieces) > _MOST_PIECES:
            continue
        laws = [Picked(Subgraph(context, [source, step], [v]), source.law) for step, v in pieces]
        places = np.concatenate([law.places(info.static).ravel() for law in laws])
        if len(np.unique(places)) == len(places):
            at = steps.index(source)
            steps[at : at + 1] = [RandomNode(law, source.location) for law in laws]
            steps = [step for step in steps if step not in readers]
    return replace(subgraph, steps=steps)


def _simplified(graph: Graph) -> Graph:
    """Without repeated work or selects that only guard gradients, and with clamp as max and min."""
    same: dict[Value, Value] = {}
    computed: dict[Hashable, Value] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [same.get(value, value) for value in node.inputs]
        if _may_be_shared(node):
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


def _may_be_shared(node: Node) -> bool:
    """Whether a repeat of the node is dropped, so that rules see `x[0]` twice as one value."""
    is_move = node.name in MOVES and len(node.outputs) == 1 and not is_key(node.outputs[0])
    is_move = is_move and any(value.node is not None for value in node.inputs)
    return node.body is None and (is_move or is_elementwise(node))


def _what_it_computes(node: Node) -> Hashable:
    def operand(value: Value) -> Hashable:
        is_number = isinstance(value.const, int | float | np.ndarray | np.generic)
        is_literal = is_number and not value.shape
        return (value.dtype, np.asarray(value.const).tobytes()) if is_literal else value

    return node.primitive, *map(operand, node.inputs), *map(repr, node.params.items())


def _as_select(node: Node, x: Value, flag: Value) -> Node | None:
    """x * (x > c) is a choice between x and zero."""
    maker = flag.node
    test = maker.inputs[0].node if maker and maker.name == "convert_element_type" else None
    is_comparison = test is not None and test.name in ("lt", "le", "gt", "ge")
    if test and is_comparison and x in test.inputs and x.shape == flag.shape:
        zero = Value.constant(np.broadcast_to(np.zeros((), x.dtype), x.shape))
        return Node(lax.select_n_p, {}, [test.outputs[0], zero, x], node.outputs, node.location)
    return None
