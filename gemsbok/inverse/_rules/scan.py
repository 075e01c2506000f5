"""Invert a scan as a scan, by one plan for its body.

If only `xs` is unknown, the new scan runs in the same direction. Each step knows its carry,
recovers `x` from `y`, and computes the next carry. If the first carry is unknown, the new scan runs
in reverse from the last one. Carries that depend on no unknown, such as a counter, are then
replayed forward.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import Elements, Seed, StaticInfo
from gemsbok._jaxpr import Graph, Node, PyTree, Scan, Value, evaluate, vary
from gemsbok.inverse._execution.double_inverse import run_undoably
from gemsbok.inverse._execution.run import Execution
from gemsbok.inverse._planning.plan import Found, Problem, ScanPlan
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules.subplans import (
    add_step,
    autonomous,
    body_rule,
    mesh_axes,
    no_total,
    observed,
    plus,
    steady,
    strides_of,
    subplan,
)


def _scan_seed(facts: StaticInfo, node: Node, replayed: list[int]) -> Seed:
    """Pass on to a scan's body what holds at every step, and what is static at each."""
    scan = Scan.of(node.params)
    first, last = scan.num_consts, scan.num_consts + scan.num_carry
    traced = [i for i, x in enumerate(node.inputs) if not facts.is_static(x)]
    unaffected = autonomous(Graph.of(scan.body), first, scan.num_carry, traced) if replayed else []
    clocks = set(replayed).intersection(unaffected)

    def static(i: int) -> Any:
        number, shape = facts.static(node.inputs[i]), node.inputs[i].shape
        return np.broadcast_to(number, shape) if isinstance(number, np.ndarray) else number

    def clock(i: int) -> Array:
        inputs = {j: static(j) for j in range(len(node.inputs)) if j not in traced}
        return _replay(scan, sorted(clocks), inputs)[first + i]

    def seed(inner: StaticInfo, inputs: Sequence[Value]) -> None:
        for i, (value, source) in enumerate(zip(inputs, node.inputs, strict=True)):
            if i < first:
                inner.inherit(value, facts, source)
            elif i - first in clocks:
                inner.assume_steps(value, scan.length, functools.partial(clock, i - first))
            elif i >= last:
                zeros = facts.zeros(source)
                always = Elements.where(value.shape, zeros.mask.all(0)) if zeros else None
                inner.assume(value, facts.range(source), always)
                if i not in traced:
                    inner.assume_steps(value, scan.length, functools.partial(static, i))

    return seed


def _replay(scan: Scan, carries: Sequence[int], inputs: dict[int, Array]) -> dict[int, Array]:
    """The value at each step of autonomous carries, by input position, from the known inputs."""
    body, first = Graph.of(scan.body), scan.num_consts
    if (strides := strides_of(body, first, carries)) is not None:
        steps = np.arange(scan.length)[:: -1 if scan.reverse else 1]
        starts = [jnp.asarray(inputs[first + i]) for i in carries]
        return {
            first + i: start + (stride * steps).astype(start.dtype)
            for i, start, stride in zip(carries, starts, strides, strict=True)
        }
    consts = {body.inputs[i]: array for i, array in inputs.items() if i < first}
    xs = {i: array for i, array in inputs.items() if i >= first + scan.num_carry}

    def step(carry: dict[int, Array], x: dict[int, Array]) -> tuple[PyTree, PyTree]:
        env = consts | {body.inputs[i]: array for i, array in (carry | x).items()}
        new = evaluate([body.outputs[i - first] for i in carry], env)
        return dict(zip(carry, new, strict=True)), carry

    return scan.loop(step, {first + i: inputs[first + i] for i in carries}, xs)[1]


def known_inputs(
    run: Execution, node: Node, loop: ScanPlan
) -> tuple[dict[int, Array], dict[int, Array]]:
    """The body's known inputs by position: those that all steps share, and the stacked ones."""
    scan, inputs = Scan.of(node.params), {i: run.read(node.inputs[i]) for i in loop.known}
    consts = {i: array for i, array in inputs.items() if i < scan.num_consts}
    stacked = {i: array for i, array in inputs.items() if i >= scan.num_consts + scan.num_carry}
    return consts, stacked | (_replay(scan, loop.replayed, inputs) if loop.replayed else {})


@body_rule
def undo_scan(state: PlannerState, node: Node, unknown: list[int], offered: list[int]) -> None:
    scan = Scan.of(node.params)
    first, count = scan.num_consts, scan.num_carry
    if unknown[0] < first:
        return state.fail(node, "its body closes over unknown values", "Pass them as xs or carry.")
    xs = [i for i in unknown if i >= first + count]
    ys = [i for i in offered if i >= count]
    backwards = len(xs) < len(unknown)
    if backwards:
        replayed = autonomous(Graph.of(scan.body), first, count, unknown)
        free = set(range(count)).difference(replayed)
        if not state.settings.rebuilding:
            free &= {i - first for i in unknown}
        carries = sorted(free.intersection(offered))
        ignored = [first + i for i in range(count) if i not in (*replayed, *carries)]
        problem = Problem([*(first + i for i in carries), *xs], [*carries, *ys], ignored)
        if not carries:
            return state.fail(node, "its last carry isn't among the outputs", "Return it too.")
    else:
        replayed, carries, problem = [], [], Problem(xs, ys, wanted=range(count))
    plan = subplan(state, node, scan.body, problem, _scan_seed(state.facts, node, replayed))
    if plan is None:
        return
    known = [i for i, x in enumerate(node.inputs) if state.is_known(x)]
    loop = ScanPlan(plan, carries, replayed, known)

    def action(run: Execution) -> Found:
        consts, stacked = known_inputs(run, node, loop)
        evolving = [] if backwards else [run.read(x) for x in node.inputs[first : first + count]]

        def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            (solved, evolving, total), (given, rows) = carry, x
            given = consts | given | dict(enumerate(evolving, first))
            out = run_undoably(plan, run.mode, given, *zip(*solved, *rows, strict=True))
            solved, rows = out.found[: len(carries)], out.found[len(carries) :]
            return (solved, out.wanted, plus(total, out.total)), rows

        total = no_total(run, node.outputs[problem.observed[0]])
        start = observed(run, [node.outputs[i] for i in carries]), evolving, total
        per_step = stacked, observed(run, [node.outputs[i] for i in ys])
        (solved, _, total), found = scan.loop(
            steady(step, node), vary(start, mesh_axes(node)), per_step, backwards=backwards
        )
        run.add_log_det(total)
        return solved + found

    text = "scan in reverse from the last carry" if backwards else "scan over the outputs"
    text += f", {scan.length} steps of"
    add_step(state, node, text, action, [plan], problem.unknown).scan = loop
