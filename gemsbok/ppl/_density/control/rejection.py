"""Find the law of a `while_loop` that draws until a test passes.

Call one pass through the body a *try*, and what it leaves in the carry its *proposal*. If the
tries are independent and alike, and the test reads only the proposal, the loop returns a proposal
given that it passes. With a bound for a test, that is a truncation. Each of those assumptions is
checked here, and a loop that may break one is refused:

- The proposal and the test of it read nothing that the loop carries, so the tries are alike.
- Each try draws from keys that no other try uses, so they are independent.
- If elements finish one by one, as under vmap, one that has passed is left as it is.
- The start is returned where it passes, unless it is known to fail.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from gemsbok._analysis import is_elementwise
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Node, Value, While, all_eqns, ancestors, evaluate
from gemsbok.effects._internal import effect_p
from gemsbok.ppl._density.body import Body, Splice, flattened
from gemsbok.ppl._density.conditions import constant_flag, implied, original
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.keys import check_tries
from gemsbok.ppl._density.law import ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.paths import between, determine
from gemsbok.ppl._density.recovery import Found, Known
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.rules.orders.accepted import law_given
from gemsbok.ppl._sites.draws import Draw


class _Try:
    """One pass through a loop, as nodes that read the values outside it and a stand-in carry.

    The flags `before`, `after` and `at_start` are the loop's test, on the carry, on what the pass
    makes of it, and on the start. Where a flag equals `retries`, the loop must go on.

    `by_element` reads a test `any(flags)` as one for each flag, whose element may finish early.
    """

    def __init__(self, outer: Body, node: Node, *, by_element: bool) -> None:
        loop, self.node, self.info = While.of(node.params), node, outer.context.info
        for_test, self.consts, self.start = loop.split_inputs(node.inputs)
        self.carry = [Value(aval) for aval in loop.body.in_avals[len(self.consts) :]]

        def build(splice: Splice) -> list[Value]:
            ends = splice(loop.body, [*self.consts, *self.carry])
            states = self.carry, ends, self.start
            return [*(splice(loop.test, [*for_test, *state])[0] for state in states), *ends]

        graph = flattened(build, self.carry, node.location)
        self.own, flags, self.ends = set(graph.nodes), graph.outputs[:3], graph.outputs[3:]
        self.retries = True
        while by_element and (inner := self._inside_any(flags)) is not None:
            flags, self.retries = inner
        self.before, self.after, self.at_start = flags
        self.is_by_element = flags != graph.outputs[:3]
        self._given: dict[tuple[Value, bool], Value] = {}

    def _inside_any(self, flags: Sequence[Value]) -> tuple[list[Value], bool] | None:
        nodes = [flag.node for flag in flags if flag.node is not None and flag.node in self.own]
        name = "reduce_or" if self.retries else "reduce_and"
        if len(nodes) < len(flags) or {node.name for node in nodes} not in ({name}, {"not"}):
            return None
        return [node.inputs[0] for node in nodes], self.retries == (nodes[0].name == name)

    def given(self, value: Value, *, is_retried: bool) -> Value:
        """What a value is, in the elements that are drawn again or in those that have passed.

        Only elementwise nodes are simplified, since any other may read an element of either kind.
        """
        if (value, is_retried) not in self._given:
            self._given[value, is_retried] = self._simplified(value, is_retried)
        return self._given[value, is_retried]

    def _simplified(self, value: Value, is_retried: bool) -> Value:
        node, shape = value.node, self.before.shape
        if node is None or node not in self.own or value.shape[: len(shape)] != shape:
            return value
        settled = partial(implied, self.info, self.before, is_retried == self.retries)
        given = partial(self.given, is_retried=is_retried)
        if node.name == "select_n" and node.inputs[0].dtype == bool:
            if (which := settled(node.inputs[0])) is not None:
                return given(node.inputs[1 + which])
        elif node.name in ("and", "or") and value.dtype == bool:
            for first, second in (node.inputs, node.inputs[::-1]):
                if second.shape == value.shape and settled(first) == (node.name == "and"):
                    return given(second)
        elif (source := original(value)) is not value and source.shape == value.shape:
            return given(source)
        if not is_elementwise(node) or (inputs := list(map(given, node.inputs))) == node.inputs:
            return value
        self.own.add(copy := node.copy(inputs))
        return copy.outputs[0]

    def keeps_what_passed(self, places: Collection[int]) -> bool:
        """Whether an element that has passed keeps those parts of its carry, and passes again."""
        if any(self.given(self.ends[i], is_retried=False) is not self.carry[i] for i in places):
            return False
        after, passes = self.given(self.after, is_retried=False), not self.retries
        if implied(self.info, self.before, passes, after) == passes:
            return True
        # A carried flag may be worked out again from what is kept. It then stays as a try left it.
        nodes = self.nodes([self.after], [self.ends[i] for i in places])
        if any(value in self.carry for node in nodes for value in node.inputs):
            return False
        copies = dict(zip(self.carry, self.start, strict=True))
        for node in self.nodes([after]):
            copy = node.copy(copies.get(value, value) for value in node.inputs)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        of_start = copies.get(after, after)
        return self.start_fails or implied(self.info, self.at_start, passes, of_start) == passes

    @property
    def start_fails(self) -> bool:
        return constant_flag(self.info, self.at_start) == self.retries

    def nodes(self, values: Sequence[Value], given: Collection[Value] = ()) -> list[Node]:
        """The loop's own nodes behind some values."""
        found = ancestors(values, given, lambda node: node.inputs if node in self.own else ())
        return [node for node in found if node in self.own]

    def result(self, place: int, accepted: Value) -> Node:
        """The node that gives one of the loop's results: its start if that passes, or a new one."""
        outputs, at = [self.node.outputs[place]], self.node.location
        if self.start_fails:
            return Node(lax.copy_p, {}, [accepted], outputs, at)
        if self.at_start.shape not in ((), accepted.shape):
            raise self.refusal("may return its start, which has more axes than its test")
        cases = [self.start[place], accepted][:: 1 if self.retries else -1]
        return Node(lax.select_n_p, {}, [self.at_start, *cases], outputs, at)

    def refusal(self, cause: str) -> NoDensityError:
        return NoDensityError(
            f"`while` at {self.node.location} draws, and {cause}. Only a rejection loop is "
            "derived, which draws afresh until its newest draw meets a bound. For anything else, "
            "draw in a lax.scan of fixed length."
        )


def steps_for_while(outer: Body, node: Node) -> list[ModelNode]:
    """A draw from the law of a try that passes, and the nodes that give the loop's results."""
    loop = While.of(node.params)
    calls = (eqn.params["call"] for eqn in all_eqns(loop.body) if eqn.primitive is effect_p)
    has_draw = any(isinstance(call.operation, Draw) for call in calls)
    if not has_draw or outer.keyed.isdisjoint(node.inputs):
        return []
    starts = loop.split_inputs(node.inputs)[2]
    keys = [i for i, start in enumerate(starts) if start in outer.keyed]
    if not any(outer.readers[v] for i, v in enumerate(node.outputs) if i not in keys):
        return []
    by_element = _Try(outer, node, by_element=True)
    try:
        return _steps(outer, by_element, keys)
    except NoDensityError as refusal:
        if not by_element.is_by_element:
            raise
        try:  # the loop may draw all its elements again, whenever one of them fails
            return _steps(outer, _Try(outer, node, by_element=False), keys)
        except NoDensityError:
            raise refusal from None


def _steps(outer: Body, one: _Try, keys: Sequence[int]) -> list[ModelNode]:
    node, context = one.node, outer.context
    *proposals, flag = (one.given(value, is_retried=True) for value in [*one.ends, one.after])
    counters = [i for i, end in enumerate(proposals) if _is_counter(one, one.carry[i], end)]
    read = {*outer.whole.outputs, *(value for each in outer.whole.nodes for value in each.inputs)}
    # The number of tries is independent of the one that passes, so a counter may be named.
    free = [*keys, *(i for i in counters if not outer.readers[node.outputs[i]])]
    places = [i for i, value in enumerate(node.outputs) if value in read and i not in free]
    results = [proposals[i] for i in places]
    if one.before.shape and not one.keeps_what_passed(places):
        raise one.refusal("may change an element that has passed its test, or mix the elements")

    keyed, carried = (
        outer.keyed.intersection(one.consts),
        {one.carry[i]: proposals[i] for i in keys},
    )
    nodes = one.nodes([*results, flag, *carried.values()])
    graph = Graph([*one.carry, *dict.fromkeys(one.consts)], nodes, [*results, flag])
    context.open.update(
        Graph([], one.nodes([*graph.outputs, one.at_start])).downstream([*context.open, *one.carry])
    )
    body = outer.with_graph(graph, {*keyed, *carried})
    tried = body.subgraph(graph.outputs)
    behind = {*tried.inputs, *(v for each in one.nodes(tried.inputs) for v in each.inputs)}
    if not behind.isdisjoint(one.carry):
        raise one.refusal("its test or its result depends on earlier tries, or on their number")
    if not all(map(tried.is_random, tried.outputs)):
        raise one.refusal("its test or one of its results depends on no draw inside it")
    counts = [one.carry[i] for i in counters]
    check_tries(node, graph, carried, keyed, counts, lambda operation: isinstance(operation, Draw))

    if (values := _accepted_values(tried, results, flag)) is None:
        raise one.refusal("its test reads a draw that it doesn't return")
    try:
        law = law_given(tried, values, flag, not one.retries, Deriver(RULES))
    except NoDensityError as refusal:
        cause = str(refusal).rstrip(".")
        raise one.refusal(f"the law of a try that passes isn't known ({cause})") from None
    ends = [one.result(place, proposals[place]) for place in places]
    after = one.nodes([value for end in ends for value in end.inputs], values)
    outer.keyed.update(node.outputs[i] for i in keys)
    outer.inner_bodies.append(body)
    needs_running = any(node.outputs[i] in read for i in free)
    outer.reruns[node] = partial(
        _rerun, one, values, {i: proposals[i] for i in places}, needs_running
    )
    steps: list[ModelNode] = [*one.nodes(law.inputs), RandomNode(law, node.location), *after, *ends]
    return list(dict.fromkeys(steps))


def _is_counter(one: _Try, carried: Value, end: Value) -> bool:
    """Whether an integer in the carry goes up by a constant in each try."""
    if end.node is None or end.node.name != "add" or not jnp.issubdtype(end.dtype, jnp.integer):
        return False
    steps = [one.info.static(v) for v in end.node.inputs if original(v) is not carried]
    return len(steps) == 1 and steps[0] is not None and bool((steps[0] > 0).all())


def _accepted_values(tried: Subgraph, results: Sequence[Value], flag: Value) -> list[Value] | None:
    """The values that the test reads and the results come from: one if possible, or else those."""
    for value in reversed(tried.producers):
        if determine(tried, [value], tried.outputs):
            after = between(tried, [value], results)
            is_plain = all(isinstance(step, Node) and is_elementwise(step) for step in after)
            if is_plain and all(result.shape == value.shape for result in results):
                return [value]
    return list(dict.fromkeys(results)) if determine(tried, results, [flag]) else None


def _rerun(
    one: _Try,
    values: Sequence[Value],
    results: Mapping[int, Value],
    needs_running: bool,
    read: Callable[[Value], Array],
    found: Found,
) -> list[Array]:
    """The loop's results, with the try that passed in place of a new one where that is known."""
    inputs = {value: read(value) for value in one.node.inputs}
    known = {value: found[value] for value in values if value in found}
    is_all_known = known and all(each.where is None for each in known.values())
    outputs = [inputs[start] for start in one.start]
    if needs_running or not is_all_known:
        outputs = one.node.apply([inputs[value] for value in one.node.inputs])
    for place, result in results.items() if known else ():
        (array,) = evaluate([result], inputs | {v: each.array for v, each in known.items()})
        outputs[place] = Known(array, known.get(result, known[values[0]]).where).over(
            outputs[place]
        )
    return outputs
