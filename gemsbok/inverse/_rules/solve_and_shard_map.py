"""Invert a linear solve by its matrix product, and a shard_map shard by shard."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gemsbok._jaxpr import LinearSolve, Node, ShardMap, Value, vary, varying_axes
from gemsbok._jaxpr import run as run_jaxpr
from gemsbok.inverse._execution.run import ElementInfo, Execution, ExecutionMode, InverseResult
from gemsbok.inverse._planning.plan import PlanStep, Problem, in_full
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules.subplans import add_step, inheriting, observed, subplan, untried_slots


def _linear_solve(state: PlannerState, node: Node, partial: bool) -> None:
    """The factors in a solve are cut off from gradients, so only the product can be used."""
    solve = LinearSolve.of(node)
    bs, ys, first = solve.right_sides, node.outputs[: len(solve.right_sides)], len(solve.consts)
    if not (
        all(map(state.is_pending, ys))
        and all(map(state.is_unknown, bs))
        and all(map(state.is_known, solve.consts))
    ):
        return
    if len(set(bs)) < len(bs) or not state.first_try(node):
        return
    problem = Problem(range(first, first + len(bs)), range(len(bs)))
    plan = subplan(state, node, solve.product, problem, inheriting(state, solve.consts))
    if plan is None:
        state.singular.add(node)
        return

    def action(run: Execution) -> None:
        consts = [run.read(x) for x in solve.consts]
        products = run_jaxpr(solve.product, *consts, *map(run.read, ys))
        terms: Sequence[Any] = [None] * len(bs)
        if run.mode.log_det:
            out = plan.run(
                ExecutionMode(run.mode.log_det, False, run.mode.dtype),
                dict(enumerate(consts)),
                products,
            )
            run.add_log_det(None if out.total is None else -out.total)
            terms = [None if marks.terms is None else -marks.terms for marks in out.infos]
        for b, y, product, term in zip(bs, ys, products, terms, strict=True):
            run.record_full(b, InverseResult(product, term), run.info(y))

    state.add(
        PlanStep(
            node=node,
            text="multiply by the matrix",
            action=action,
            writes=in_full(bs),
            reads=in_full([*ys, *solve.consts]),
            consumes=in_full(ys),
            spreads=plan.spreads,
        )
    )


def _split_axes(spec: Any) -> set[Any]:
    return {
        axis for entry in spec if entry for axis in (entry if isinstance(entry, tuple) else [entry])
    }


def _shard_map(state: PlannerState, node: Node, partial: bool) -> None:
    if not partial or (slots := untried_slots(state, node)) is None:
        return
    (unknown, offered), mapped = slots, ShardMap.of(node)
    known = [i for i in range(len(node.inputs)) if i not in unknown]
    x_specs, y_specs = [mapped.in_specs[i] for i in unknown], [mapped.out_specs[i] for i in offered]
    axes = _split_axes(x_specs[0]) & mapped.axes
    if any(_split_axes(spec) & mapped.axes != axes for spec in x_specs + y_specs):
        return state.fail(node, "its unknowns and results aren't all split over the same mesh axes")
    plans = []

    def seed(inner: Any, inputs: Sequence[Value]) -> None:
        for value, source in zip(inputs, node.inputs, strict=True):
            if value.shape == source.shape:
                inner.inherit(value, state.facts, source)
            else:
                inner.assume(value, state.facts.range(source))

    # The body's types only make sense inside a shard_map, so it is planned inside one.
    def plan_body() -> None:
        plans.append(subplan(state, node, mapped.body, Problem(unknown, offered), seed))

    jax.eval_shape(mapped.wrap(plan_body, (), None))
    if (plan := plans[0]) is None:
        return

    def action(run: Execution) -> list[tuple[Any, ElementInfo]]:
        def shard(given: dict[int, Any], ys: list[Any]) -> tuple[list[Any], Any]:
            out = plan.run(run.mode, given, *zip(*ys, strict=True))
            found = vary(
                list(zip(out.unknowns, out.infos, strict=True)),
                varying_axes(*(mapped.body.in_avals[i] for i in unknown)),
            )
            total = out.total
            if total is not None and axes:
                total = jax.lax.psum(
                    vary(jnp.asarray(total), frozenset(axes if mapped.checked else ())),
                    tuple(axes),
                )
            return found, total

        specs = ({i: mapped.in_specs[i] for i in known}, y_specs), (x_specs, jax.P())
        given = {i: run.read(node.inputs[i]) for i in known}
        found, total = mapped.wrap(shard, *specs)(
            given, observed(run, [node.outputs[i] for i in offered])
        )
        run.add_log_det(total)
        return found

    add_step(state, node, "undo each shard by", action, [plan], unknown)


RULES = {"custom_linear_solve": _linear_solve, "shard_map": _shard_map}
