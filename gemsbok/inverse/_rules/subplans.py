"""What the rules for primitives with a body share: planning the body, and running its plan."""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import MOST_RETRIES, Seed, StaticInfo
from gemsbok._jaxpr import Graph, Node, Value, beside, vary, varying_axes
from gemsbok.inverse._execution.run import ElementInfo, Execution, InverseResult
from gemsbok.inverse._planning.plan import Plan, PlanSettings, PlanStep, Problem, in_full
from gemsbok.inverse._planning.state import Failure, PlannerState, PlanningError


def untried_slots(state: PlannerState, node: Node) -> tuple[list[int], list[int]] | None:
    """The unknown inputs and the pending outputs, the first time that they are all whole."""
    unknown = [i for i, x in enumerate(node.inputs) if not state.is_known(x)]
    offered = [i for i, y in enumerate(node.outputs) if y in state.pending]
    if not all(state.is_pending(node.outputs[i]) for i in offered):
        return None
    if not state.settings.rebuilding:
        targets = [node.inputs[i] for i in unknown]
        if not all(map(state.is_unknown, targets)) or len(set(targets)) < len(targets):
            return None
    return (
        (unknown, offered) if unknown and state.first_try(node, *unknown, None, *offered) else None
    )


def subplan(
    state: PlannerState,
    node: Node,
    body: ClosedJaxpr,
    problem: Problem,
    seed: Seed,
    settings: PlanSettings | None = None,
) -> Plan | None:
    # Each level of nesting may try the levels inside it twice, which would take exponential time.
    if len(state.settings.failed_bodies) >= MOST_RETRIES:
        why = f"too many nested loops and branches have no plan, and the limit is {MOST_RETRIES}"
        state.fail(node, why)
        return None
    try:
        return state.subplan(body, problem, settings or state.settings, seed, node.location)
    except PlanningError as stuck:
        state.settings.failed_bodies.append(node)
        failure = stuck.failure
        state.failures[node] = Failure(
            failure.node or node, failure.why, failure.remedy, failure.surplus
        )
        return None


def add_step(
    state: PlannerState, node: Node, text: str, action: Any, plans: list[Plan], slots: Sequence[int]
) -> None:
    """`action(run)` gives the inputs at `slots` and their marks."""
    used = in_full([node.outputs[i] for i in plans[0].problem.observed])
    parts = {node.inputs[i]: ~state.known(node.inputs[i]) for i in slots}
    known = in_full([x for x in node.inputs if state.is_known(x)])

    def record(run: Execution) -> None:
        results = dict(zip((node.inputs[i] for i in slots), action(run), strict=True))
        for x, (array, marks) in results.items():
            if parts[x]:
                run.record_full(x, InverseResult(array), marks)

    writes = [(x, part) for x, part in parts.items() if part]
    state.add(
        PlanStep(
            node=node,
            text=text,
            action=record,
            writes=writes,
            reads=known + used,
            consumes=used,
            inner=[p.steps for p in plans],
        )
    )


def observed(run: Execution, values: Sequence[Value]) -> list[tuple[Any, ElementInfo]]:
    return [(run.read(y), run.full_info(run.info(y), y.shape)) for y in values]


def no_total(run: Execution, y: Value) -> Any:
    zero = jnp.zeros((), run.mode.dtype)
    return beside(zero, run.read(y)) if run.mode.log_det == "total" else None


def mesh_axes(node: Node) -> frozenset[Any]:
    return varying_axes(*(value.aval for value in node.outputs))


def steady(f: Any, node: Node) -> Any:
    """Inside a shard_map, give results one type in every step and branch."""
    return lambda *args: vary(f(*args), mesh_axes(node))


def plus(total: Any, term: Any) -> Any:
    return None if total is None else total + term


def autonomous(body: Graph, first: int, count: int, unknown: Collection[int]) -> list[int]:
    """The carries, of `count` from input `first` on, that evolve without any unknown input."""
    tainted = set(unknown)
    while True:
        reached = body.downstream(body.inputs[i] for i in tainted)
        more = {first + i for i in range(count) if body.outputs[i] in reached} - tainted
        if not more:
            return [i for i in range(count) if first + i not in tainted]
        tainted |= more


def inheriting(state: PlannerState, sources: Sequence[Value]) -> Seed:
    """Pass on to a body's first inputs all that is known of these values."""

    def seed(inner: StaticInfo, inputs: Sequence[Value]) -> None:
        for value, source in zip(inputs, sources, strict=False):
            inner.inherit(value, state.facts, source)

    return seed


def stride_of(before: Value, after: Value) -> Any:
    """How much a counter grows by. None if the carry isn't one."""
    node = after.node
    if node is None or node.name != "add" or node.inputs[0] is not before or before.shape:
        return None
    step = StaticInfo().static(node.inputs[1])
    return int(step) if step is not None and jnp.issubdtype(step.dtype, jnp.integer) else None
