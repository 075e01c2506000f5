"""Let an inverse that takes a loop be undone by the one forward pass that it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from gemsbok._analysis import is_real_float
from gemsbok._jaxpr import Value
from gemsbok.inverse._custom.primitive import InverseRule, Recovered, Request
from gemsbok.inverse._custom.registry import guarded
from gemsbok.inverse._custom.traced_call import TracedCall, needs_rule, replaced
from gemsbok.inverse._execution.run import ElementInfo, Execution, ExecutionMode
from gemsbok.inverse._planning.plan import Plan, PlanResult


def run_undoably(
    plan: Plan,
    mode: ExecutionMode,
    given: Mapping[int, Any],
    ys: Sequence[Any],
    marks: Sequence[ElementInfo] = (),
) -> PlanResult:
    """`plan.run`, whose results carry a rule if the planner couldn't go back through them."""
    graph, problem = plan.program.graph, plan.problem
    xs = [graph.inputs[i] for i in problem.unknown]
    outputs = [graph.outputs[i] for i in problem.observed]
    if (
        any((mode.log_det, mode.safe, problem.ignored, problem.wanted, plan.settings.rebuilding))
        # On a principal branch, the forward pass also takes values that the inverse never gives.
        or plan.settings.principal
        or not any(step.account for step in plan.steps)
        or not all(map(is_real_float, xs + outputs))
        or not needs_rule(plan, ys)
    ):
        return plan.run(mode, given, ys, marks)
    call = TracedCall(plan, lambda ys: plan.run(mode, given, ys).unknowns, (list(ys),))

    def flat(arrays: list[Any], args: Any) -> list[Any]:
        env = {graph.inputs[i]: array for i, array in given.items()}
        return _forward(plan, mode, env | dict(zip(xs, arrays, strict=True)), outputs)

    part, backward, first = call.rule(flat, call.out_avals), call.forward, call.first
    shares = [y.size / sum(y.size for y in outputs) for y in outputs]

    def undo(request: Request, results: list[Any], operands: list[Any]) -> Recovered:
        def with_terms(arrays: list[Any]) -> Recovered:
            *found, total = part(arrays, operands)
            return Recovered(found, [total * s for s in shares] if request.mode.log_det else None)

        def again(found: list[Any]) -> list[Any]:
            return backward([], replaced(operands, first, found))

        return guarded(with_terms, again, results, request.mode)

    unknowns = call.finish(InverseRule("inverse", len(xs), first.__eq__, undo))
    return PlanResult(unknowns, [ElementInfo()] * len(xs), None, [])


def _forward(
    plan: Plan, mode: ExecutionMode, env: dict[Value, Any], outputs: list[Value]
) -> list[Any]:
    """The outputs, and then the log-det of the forward pass."""
    # With nothing varying, each step reads values computed forward, and adds only its term.
    run = Execution(replace(plan.program, varying=set()), replace(mode, log_det="total"), env)
    run.add_log_det(0.0)
    for step in plan.steps:
        if step.consumes:
            (step.account or step.run)(run)
    return [*(jnp.asarray(run.read(y)) for y in outputs), -run.total]
