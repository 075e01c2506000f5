"""Undo `x = solve(A, b)` by multiplying: `b = A @ x`."""

from collections.abc import Sequence

from jax import Array

from gemsbok._jaxpr import LinearSolve, Node
from gemsbok._jaxpr import run as run_jaxpr
from gemsbok.inverse._execution.run import Execution, ExecutionMode, InverseResult
from gemsbok.inverse._planning.plan import Problem
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules.subplans import inheriting, subplan


def undo_linear_solve(state: PlannerState, node: Node, partial: bool) -> None:
    """Run the solve's own matrix product, and take the log-det from the plan that undoes it.

    JAX stops the gradients of the factors inside a solve, so those can't be used.
    """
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
        terms: Sequence[Array | None] = [None] * len(bs)
        if run.mode.log_det:
            out = plan.run(
                ExecutionMode(run.mode.log_det, False, run.mode.dtype),
                dict(enumerate(consts)),
                products,
            )
            run.add_log_det(None if out.total is None else -out.total)
            terms = [None if info.log_det is None else -info.log_det for info in out.infos]
        for b, y, product, term in zip(bs, ys, products, terms, strict=True):
            run.record_full(b, InverseResult(product, term), run.info(y))

    state.add(
        node,
        "multiply by the matrix",
        action,
        writes=bs,
        consumes=ys,
        reads=solve.consts,
        spreads=plan.spreads,
    )
