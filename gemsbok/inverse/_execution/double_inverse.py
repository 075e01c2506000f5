"""Make the inverse of an inverse as cheap as the original function.

An autoregressive map takes one pass forward, but a loop to invert. A flow that samples with that
inverse needs it inverted again for its density. The planner can't go back through the loop, and
needn't: the loop's results carry a custom rule, which is the original forward pass.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from gemsbok._analysis import is_real_float
from gemsbok._jaxpr import PyTree, Value
from gemsbok.inverse._custom.primitive import InverseRule, Recovered, Request
from gemsbok.inverse._custom.registry import guarded
from gemsbok.inverse._custom.traced_call import TracedCall, needs_rule
from gemsbok.inverse._execution.run import ElementInfo, Execution, ExecutionMode
from gemsbok.inverse._planning.plan import Found, Plan, PlanResult, fresh


def run_undoably(
    plan: Plan, mode: ExecutionMode, given: Mapping[int, Array], ys: Found
) -> PlanResult:
    """`plan.run`, with a rule attached to the results if the plan has a loop over elements."""
    graph, problem = plan.program.graph, plan.problem
    xs = [graph.inputs[i] for i in problem.unknown]
    outputs = [graph.outputs[i] for i in problem.observed]
    arrays = [y for y, _ in ys]
    if (
        any((mode.log_det, mode.safe, problem.ignored, problem.wanted, plan.settings.rebuilding))
        # On a principal branch, the forward pass also takes values that the inverse never gives.
        or plan.settings.principal
        or not any(step.account for step in plan.steps)
        or not all(map(is_real_float, xs + outputs))
        or not needs_rule(plan, arrays)
    ):
        return plan.run(mode, given, ys)
    call = TracedCall(plan, lambda ys: plan.run(mode, given, fresh(ys)).unknowns, (arrays,))

    def flat(arrays: list[Array], args: PyTree) -> list[Array]:
        env = {graph.inputs[i]: array for i, array in given.items()}
        return _forward(plan, mode, env | dict(zip(xs, arrays, strict=True)), outputs)

    part, backward, first = call.rule(flat, call.out_avals), call.forward, call.first
    shares = [y.size / sum(y.size for y in outputs) for y in outputs]

    def undo(request: Request, results: list[Array], operands: list[Array]) -> Recovered:
        def with_terms(arrays: list[Array]) -> Recovered:
            *found, total = part(arrays, operands)
            return Recovered(found, [total * s for s in shares] if request.mode.log_det else None)

        again = functools.partial(backward.at, operands, first)
        return guarded(with_terms, again, results, request.mode)

    unknowns = call.finish(InverseRule("inverse", len(xs), first.__eq__, undo))
    return PlanResult(unknowns, [ElementInfo()] * len(xs), None, [])


def _forward(
    plan: Plan, mode: ExecutionMode, env: dict[Value, Array], outputs: list[Value]
) -> list[Array]:
    """The outputs, and then the log-det of the forward pass."""
    # With nothing varying, each step reads values computed forward, and adds only its term.
    run = Execution(replace(plan.program, varying=set()), replace(mode, log_det="total"), env)
    run.add_log_det(0.0)
    for step in plan.steps:
        if step.consumes:
            (step.account or step.run)(run)
    return [*(jnp.asarray(run.read(y)) for y in outputs), -jnp.asarray(run.total)]
