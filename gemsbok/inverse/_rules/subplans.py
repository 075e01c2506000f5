"""What the rules for primitives with a body share: planning the body, and running its plan."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import MOST_RETRIES, Seed, StaticInfo
from gemsbok._jaxpr import Graph, Node, PyTree, Value, beside, carry_fixpoint, vary, varying_axes
from gemsbok.inverse._execution.run import Execution, InverseResult
from gemsbok.inverse._planning.plan import Found, Plan, PlanSettings, PlanStep, Problem
from gemsbok.inverse._planning.state import PlannerState, PlanningError


def body_rule(
    rule: Callable[[PlannerState, Node, list[int], list[int]], None],
) -> Callable[[PlannerState, Node, bool], None]:
    """Call `rule(state, node, unknown, offered)` once for each state in which it could succeed.

    It gets the positions of the inputs that aren't known and of the outputs that are pending.
    Planning a body is costly, so it waits until the steps on full arrays have all been taken.
    """

    def when_ready(state: PlannerState, node: Node, partial: bool) -> None:
        unknown = [i for i, x in enumerate(node.inputs) if not state.is_known(x)]
        offered = [i for i, y in enumerate(node.outputs) if y in state.pending]
        if not (partial and unknown and all(state.is_pending(node.outputs[i]) for i in offered)):
            return
        targets = [node.inputs[i] for i in unknown]
        are_free = all(map(state.is_unknown, targets)) and len(set(targets)) == len(targets)
        if (are_free or state.settings.rebuilding) and state.first_try(
            node, *unknown, None, *offered
        ):
            rule(state, node, unknown, offered)

    return when_ready


def subplan(
    state: PlannerState,
    node: Node,
    body: ClosedJaxpr,
    problem: Problem,
    seed: Seed,
    settings: PlanSettings | None = None,
) -> Plan | None:
    """Plan a node's body. If there is no plan, the reason is noted as the node's failure."""
    # Each level of nesting may try the levels inside it twice, which would take exponential time.
    if len(state.settings.failed_bodies) >= MOST_RETRIES:
        why = f"too many nested loops and branches have no plan, and the limit is {MOST_RETRIES}"
        state.fail(node, why)
        return None
    settings = replace(settings or state.settings, nested=True)
    try:
        return state.subplan(body, problem, settings, seed, node.location)
    except PlanningError as stuck:
        state.settings.failed_bodies.append(node)
        state.failures[node] = replace(stuck.failure, node=stuck.failure.node or node)
        return None


def add_step(
    state: PlannerState,
    node: Node,
    text: str,
    action: Callable[[Execution], Found],
    plans: list[Plan],
    slots: Sequence[int],
) -> PlanStep:
    """Add the step that runs a node's plans. `action(run)` returns the inputs at `slots`."""
    used = [node.outputs[i] for i in plans[0].problem.observed]
    xs = [node.inputs[i] for i in slots]
    writes = {x: ~state.known(x) for x in xs if not state.is_known(x)}

    def record(run: Execution) -> None:
        for x, (array, info) in dict(zip(xs, action(run), strict=True)).items():
            if x in writes:
                run.record_full(x, InverseResult(array), info)

    known = filter(state.is_known, node.inputs)
    step = state.add(node, text, record, writes=writes.items(), consumes=used, reads=known)
    step.inner = [plan.steps for plan in plans]
    return step


def observed(run: Execution, values: Sequence[Value]) -> Found:
    return [(run.read(y), run.full_info(run.info(y), y.shape)) for y in values]


def no_total(run: Execution, y: Value) -> Array | None:
    """The log-det with which a loop starts: zero if a total is asked for, and otherwise None."""
    zero = jnp.zeros((), run.mode.dtype)
    return beside(zero, run.read(y)) if run.mode.log_det == "total" else None


def mesh_axes(node: Node) -> frozenset[Hashable]:
    return varying_axes(*(value.aval for value in node.outputs))


def steady(f: Callable[..., PyTree], node: Node) -> Callable[..., PyTree]:
    """Inside a shard_map, give results one type in every step and branch."""
    return lambda *args: vary(f(*args), mesh_axes(node))


def plus(total: Array | None, term: Array | None) -> Array | None:
    return None if total is None or term is None else total + term


def autonomous(body: Graph, first: int, count: int, unknown: Collection[int]) -> list[int]:
    """The carries, of `count` from input `first` on, that evolve without any unknown input."""

    def step(carry: list[bool]) -> list[bool]:
        sources = [*unknown, *(first + i for i in range(count) if carry[i])]
        reached = body.downstream(body.inputs[i] for i in sources)
        return [output in reached for output in body.outputs[:count]]

    tainted = carry_fixpoint(step, [first + i in unknown for i in range(count)])
    return [i for i in range(count) if not tainted[i]]


def inheriting(state: PlannerState, sources: Sequence[Value]) -> Seed:
    """Pass on to a body's first inputs all that is known of these values."""

    def seed(inner: StaticInfo, inputs: Sequence[Value]) -> None:
        for value, source in zip(inputs, sources, strict=False):
            inner.inherit(value, state.facts, source)

    return seed


def strides_of(body: Graph, first: int, carries: Sequence[int]) -> list[int] | None:
    """How much each of these carries grows by in a step. None unless they are all counters."""
    strides = []
    for before, node in ((body.inputs[first + i], body.outputs[i].node) for i in carries):
        if node is None or node.name != "add" or node.inputs[0] is not before or before.shape:
            return None
        step = StaticInfo().static(node.inputs[1])
        if step is None or not jnp.issubdtype(step.dtype, jnp.integer):
            return None
        strides.append(int(step))
    return strides
