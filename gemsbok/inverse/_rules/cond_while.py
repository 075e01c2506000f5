"""Invert a cond as a cond, and a counted while loop as a loop."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._jaxpr import Graph, Node, PyTree, While, evaluate, vary
from gemsbok.inverse._execution.run import Execution
from gemsbok.inverse._planning.plan import Found, Problem
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules.subplans import (
    add_step,
    autonomous,
    body_rule,
    inheriting,
    mesh_axes,
    no_total,
    observed,
    plus,
    steady,
    strides_of,
    subplan,
)


@body_rule
def undo_cond(state: PlannerState, node: Node, unknown: list[int], offered: list[int]) -> None:
    if unknown[0] == 0:
        return state.fail(node, "which branch ran can't be told from the outputs")

    seed = inheriting(state, node.inputs[1:])
    branches, problem = node.params["branches"], Problem([i - 1 for i in unknown], offered)
    if (index := state.facts.static(node.inputs[0])) is not None:
        branches = [branches[int(np.clip(index, 0, len(branches) - 1))]]
    plans = []
    for branch in branches:
        if (plan := subplan(state, node, branch, problem, seed)) is None:
            return
        plans.append(plan)

    def action(run: Execution) -> Found:
        known = {i - 1: run.read(x) for i, x in enumerate(node.inputs) if i not in unknown}
        index, ys = known.pop(-1), observed(run, [node.outputs[i] for i in offered])
        arms = [steady(functools.partial(plan.run, run.mode), node) for plan in plans]
        out = lax.switch(index, arms, known, *zip(*ys, strict=True))
        run.add_log_det(out.total)
        return out.found

    add_step(state, node, "undo the branch that ran, one of", action, plans, unknown)


@body_rule
def undo_while(state: PlannerState, node: Node, unknown: list[int], offered: list[int]) -> None:
    """Count the steps by running the known part of the loop, then go back as many."""
    loop = While.of(node.params)
    test_consts, body_consts, init = loop.split_inputs(node.inputs)
    offset, first, count = len(node.inputs) - len(init), len(body_consts), len(init)
    body, test = Graph.of(loop.body), Graph.of(loop.test)
    carries = [i - offset for i in unknown]
    clocks = autonomous(body, first, count, [first + i for i in carries])
    test_carry = test.inputs[len(test_consts) :]
    hidden = test.downstream(x for i, x in enumerate(test_carry) if i not in clocks)
    if carries[0] < 0 or test.outputs[0] in hidden or test.outputs[0].shape:
        remedy = "Use jax.lax.scan or jax.lax.fori_loop, with the unknowns in the carry."
        return state.fail(node, "its number of steps can't be told from the outputs", remedy)
    if not set(carries) <= set(offered):
        return state.fail(node, "its last carry isn't among the outputs", "Return it too.")

    seed = inheriting(state, body_consts)
    ignored = [first + i for i in range(count) if i not in (*clocks, *carries)]
    problem = Problem([first + i for i in carries], carries, ignored)
    if (plan := subplan(state, node, loop.body, problem, seed)) is None:
        return
    strides = strides_of(body, first, clocks)

    def action(run: Execution) -> Found:
        consts = dict(enumerate(map(run.read, body_consts)))
        limits = dict(zip(test.inputs, map(run.read, test_consts), strict=False))
        start = [jnp.asarray(run.read(init[i])) for i in clocks]

        def tick(now: list[Array]) -> list[Array]:
            given = consts | {first + i: value for i, value in zip(clocks, now, strict=True)}
            env = {body.inputs[i]: value for i, value in given.items()}
            return evaluate([body.outputs[i] for i in clocks], env)

        def running(counted: tuple[ArrayLike, list[Array]]) -> Array:
            now = {test_carry[i]: value for i, value in zip(clocks, counted[1], strict=True)}
            return evaluate(test.outputs, limits | now)[0]

        steps, _ = lax.while_loop(running, lambda s: (s[0] + 1, tick(s[1])), (0, start))

        def step(i: Array, carry: PyTree) -> PyTree:
            t = steps - 1 - i
            if strides is None:
                now = lax.fori_loop(0, t, lambda _, now: tick(now), start)
            else:
                now = [x + (t * d).astype(x.dtype) for x, d in zip(start, strides, strict=True)]
            given = consts | {first + i: value for i, value in zip(clocks, now, strict=True)}
            out = plan.run(run.mode, given, *zip(*carry[0], strict=True))
            return out.found, plus(carry[1], out.total)

        ends = [node.outputs[i] for i in carries]
        last = observed(run, ends), no_total(run, ends[0])
        solved, total = lax.fori_loop(0, steps, steady(step, node), vary(last, mesh_axes(node)))
        run.add_log_det(total)
        return solved

    add_step(state, node, "count the steps, then undo each by", action, [plan], unknown)
