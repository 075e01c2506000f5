"""Invert a scan as a scan, a cond as a cond, and a counted while loop as a loop."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr.equations import Scan
from gemsbok._jaxpr.graph import Graph, Node, Value, evaluate
from gemsbok._jaxpr.graph_parts import While, vary, varying_axes
from gemsbok.inverse._board import Blame, Board, Stuck
from gemsbok.inverse._elements import Elements
from gemsbok.inverse._facts import Facts
from gemsbok.inverse._meshes import beside
from gemsbok.inverse._plan import Plan, Problem, Step, whole
from gemsbok.inverse._prepare import Seed
from gemsbok.inverse._round_trip import run_undoably
from gemsbok.inverse._run import Marks, Run, Undone


class ScanPlan(NamedTuple):
    """The carries that are solved for, those that are replayed, and the inputs that are known."""

    body: Plan
    carries: list[int]
    replayed: list[int]
    known: list[int]


def state_of(board: Board, node: Node) -> tuple[list[int], list[int]] | None:
    """The unknown inputs and the pending outputs, the first time that they are all whole."""
    unknown = [i for i, x in enumerate(node.inputs) if not board.has(x)]
    offered = [i for i, y in enumerate(node.outputs) if y in board.pending]
    if not all(board.offers(node.outputs[i]) for i in offered):
        return None
    if not board.settings.rebuilding:
        targets = [node.inputs[i] for i in unknown]
        if not all(map(board.lacks, targets)) or len(set(targets)) < len(targets):
            return None
    return (
        (unknown, offered) if unknown and board.first_try(node, *unknown, None, *offered) else None
    )


def subplan(
    board: Board, node: Node, body: ClosedJaxpr, problem: Problem, seed: Seed
) -> Plan | None:
    try:
        return board.subplan(body, problem, board.settings, seed, node.location)
    except Stuck as stuck:
        blame = stuck.blame
        board.blames[node] = Blame(blame.node or node, blame.why, blame.remedy, blame.surplus)
        return None


def add_step(
    board: Board, node: Node, text: str, action: Any, plans: list[Plan], slots: Sequence[int]
) -> None:
    """`action(run)` gives the inputs at `slots` and their marks."""
    used = whole([node.outputs[i] for i in plans[0].problem.observed])
    parts = {node.inputs[i]: ~board.known(node.inputs[i]) for i in slots}
    known = whole([x for x in node.inputs if board.has(x)])

    def settle(run: Run) -> None:
        results = dict(zip((node.inputs[i] for i in slots), action(run), strict=True))
        for x, (array, marks) in results.items():
            if parts[x]:
                run.settle_whole(x, Undone(array), marks)

    writes = [(x, part) for x, part in parts.items() if part]
    board.add(Step(node, text, settle, writes, known + used, used, inner=[p.steps for p in plans]))


def observed(run: Run, values: Sequence[Value]) -> list[tuple[Any, Marks]]:
    return [(run.read(y), run.full_marks(run.marks(y), y.shape)) for y in values]


def _no_total(run: Run, y: Value) -> Any:
    zero = jnp.zeros((), run.mode.dtype)
    return beside(zero, run.read(y)) if run.mode.log_det == "total" else None


def _axes(node: Node) -> frozenset[Any]:
    return varying_axes(value.aval for value in node.outputs)


def _steady(f: Any, node: Node) -> Any:
    """Inside a shard_map, give results one type in every step and branch."""
    return lambda *args: vary(f(*args), _axes(node))


def _plus(total: Any, term: Any) -> Any:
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


def inheriting(board: Board, sources: Sequence[Value]) -> Seed:
    """Pass on to a body's first inputs all that is known of these values."""

    def seed(inner: Facts, inputs: Sequence[Value]) -> None:
        for value, source in zip(inputs, sources, strict=False):
            inner.inherit(value, board.facts, source)

    return seed


def _scan_seed(facts: Facts, node: Node, replayed: list[int]) -> Seed:
    """Pass on to a scan's body what holds at every step, and what is static at each."""
    scan = Scan.of(node.params)
    first, last = scan.num_consts, scan.num_consts + scan.num_carry
    traced = [i for i, x in enumerate(node.inputs) if not facts.is_static(x)]
    clocks = (
        set(replayed).intersection(autonomous(Graph.of(scan.body), first, scan.num_carry, traced))
        if replayed
        else set()
    )

    def static(i: int) -> Any:
        number = facts.static(node.inputs[i])
        return (
            np.broadcast_to(number, node.inputs[i].shape)
            if isinstance(number, np.ndarray)
            else number
        )

    def clock(i: int) -> Any:
        inputs = {j: static(j) for j in range(len(node.inputs)) if j not in traced}
        return replay(scan, sorted(clocks), inputs)[first + i]

    def seed(inner: Facts, inputs: Sequence[Value]) -> None:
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


def replay(scan: Scan, carries: Sequence[int], inputs: dict[int, Any]) -> dict[int, Any]:
    """The value at each step of autonomous carries, by input position, from the known inputs."""
    body, first = Graph.of(scan.body), scan.num_consts
    strides = [_stride(body.inputs[first + i], body.outputs[i]) for i in carries]
    if None not in strides:
        steps = np.arange(scan.length)[:: -1 if scan.reverse else 1]
        starts = [jnp.asarray(inputs[first + i]) for i in carries]
        return {
            first + i: start + (stride * steps).astype(start.dtype)
            for i, start, stride in zip(carries, starts, strides, strict=True)
        }
    consts = {body.inputs[i]: array for i, array in inputs.items() if i < first}
    xs = {i: array for i, array in inputs.items() if i >= first + scan.num_carry}

    def step(carry: dict[int, Any], x: dict[int, Any]) -> tuple[Any, Any]:
        env = consts | {body.inputs[i]: array for i, array in (carry | x).items()}
        new = evaluate([body.outputs[i - first] for i in carry], env)
        return dict(zip(carry, new, strict=True)), carry

    return scan.loop(step, {first + i: inputs[first + i] for i in carries}, xs)[1]


def _stride(before: Value, after: Value) -> Any:
    """How much a counter grows by. None if the carry isn't one."""
    node = after.node
    if node is None or node.name != "add" or node.inputs[0] is not before or before.shape:
        return None
    step = Facts().static(node.inputs[1])
    return int(step) if step is not None and jnp.issubdtype(step.dtype, jnp.integer) else None


def _scan(board: Board, node: Node, partial: bool) -> None:
    if not partial or (state := state_of(board, node)) is None:
        return
    (unknown, offered), scan = state, Scan.of(node.params)
    first, count = scan.num_consts, scan.num_carry
    if unknown[0] < first:
        return board.blame(node, "its body closes over unknown values", "Pass them as xs or carry.")
    xs = [i for i in unknown if i >= first + count]
    ys = [i for i in offered if i >= count]
    backwards = len(xs) < len(unknown)
    if backwards:
        replayed = autonomous(Graph.of(scan.body), first, count, unknown)
        free = set(range(count)).difference(replayed)
        if not board.settings.rebuilding:
            free &= {i - first for i in unknown}
        carries = sorted(free.intersection(offered))
        ignored = [first + i for i in range(count) if i not in (*replayed, *carries)]
        problem = Problem([*(first + i for i in carries), *xs], [*carries, *ys], ignored)
        if not carries:
            return board.blame(node, "its last carry isn't among the outputs", "Return it too.")
    else:
        replayed, carries, problem = [], [], Problem(xs, ys, wanted=range(count))
    plan = subplan(board, node, scan.body, problem, _scan_seed(board.facts, node, replayed))
    if plan is None:
        return
    known = [i for i, x in enumerate(node.inputs) if board.has(x)]

    def action(run: Run) -> list[tuple[Any, Marks]]:
        inputs = {i: run.read(node.inputs[i]) for i in known}
        consts = {i: array for i, array in inputs.items() if i < first}
        stacked = {i: array for i, array in inputs.items() if i >= first + count}
        stacked |= replay(scan, replayed, inputs) if replayed else {}
        evolving = [] if backwards else [inputs[first + i] for i in range(count)]

        def step(carry: Any, x: Any) -> tuple[Any, Any]:
            (solved, evolving, total), (given, rows) = carry, x
            given = consts | given | dict(enumerate(evolving, first))
            out = run_undoably(plan, run.mode, given, *zip(*solved, *rows, strict=True))
            found = list(zip(out.unknowns, out.marks, strict=True))
            return (found[: len(carries)], out.wanted, _plus(total, out.total)), found[
                len(carries) :
            ]

        total = _no_total(run, node.outputs[problem.observed[0]])
        start = observed(run, [node.outputs[i] for i in carries]), evolving, total
        per_step = stacked, observed(run, [node.outputs[i] for i in ys])
        (solved, _, total), found = scan.loop(
            _steady(step, node), vary(start, _axes(node)), per_step, backwards=backwards
        )
        run.book(total)
        return solved + found

    text = "scan in reverse from the last carry" if backwards else "scan over the outputs"
    add_step(board, node, f"{text}, {scan.length} steps of", action, [plan], problem.unknown)
    board.steps[-1].detail = ScanPlan(plan, carries, replayed, known)


def _cond(board: Board, node: Node, partial: bool) -> None:
    if not partial or (state := state_of(board, node)) is None:
        return
    unknown, offered = state
    if unknown[0] == 0:
        return board.blame(node, "which branch ran can't be told from the outputs")

    seed = inheriting(board, node.inputs[1:])
    branches, problem = node.params["branches"], Problem([i - 1 for i in unknown], offered)
    if (index := board.facts.static(node.inputs[0])) is not None:
        branches = [branches[int(np.clip(index, 0, len(branches) - 1))]]
    plans = []
    for branch in branches:
        if (plan := subplan(board, node, branch, problem, seed)) is None:
            return
        plans.append(plan)

    def action(run: Run) -> list[tuple[Any, Marks]]:
        known = {i - 1: run.read(x) for i, x in enumerate(node.inputs) if i not in unknown}
        index, ys = known.pop(-1), observed(run, [node.outputs[i] for i in offered])
        arms = [_steady(functools.partial(plan.run, run.mode), node) for plan in plans]
        out = lax.switch(index, arms, known, *zip(*ys, strict=True))
        run.book(out.total)
        return list(zip(out.unknowns, out.marks, strict=True))

    add_step(board, node, "undo the branch that ran, one of", action, plans, unknown)


def _while(board: Board, node: Node, partial: bool) -> None:
    """Count the steps by running the known part of the loop, then go back as many."""
    if not partial or (state := state_of(board, node)) is None:
        return
    (unknown, offered), loop = state, While.of(node)
    offset, first, count = (
        len(node.inputs) - len(loop.carry),
        len(loop.body_consts),
        len(loop.carry),
    )
    body, test = Graph.of(loop.body), Graph.of(loop.test)
    carries = [i - offset for i in unknown]
    clocks = autonomous(body, first, count, [first + i for i in carries])
    test_carry = test.inputs[len(loop.test_consts) :]
    hidden = test.downstream(x for i, x in enumerate(test_carry) if i not in clocks)
    if carries[0] < 0 or test.outputs[0] in hidden or test.outputs[0].shape:
        remedy = "Use jax.lax.scan or jax.lax.fori_loop, with the unknowns in the carry."
        return board.blame(node, "its number of steps can't be told from the outputs", remedy)
    if not set(carries) <= set(offered):
        return board.blame(node, "its last carry isn't among the outputs", "Return it too.")

    seed = inheriting(board, loop.body_consts)
    ignored = [first + i for i in range(count) if i not in (*clocks, *carries)]
    problem = Problem([first + i for i in carries], carries, ignored)
    if (plan := subplan(board, node, loop.body, problem, seed)) is None:
        return
    strides = [_stride(body.inputs[first + i], body.outputs[i]) for i in clocks]

    def action(run: Run) -> list[tuple[Any, Marks]]:
        consts = dict(enumerate(map(run.read, loop.body_consts)))
        limits = dict(zip(test.inputs, map(run.read, loop.test_consts), strict=False))
        start = [jnp.asarray(run.read(loop.carry[i])) for i in clocks]

        def tick(now: list[Any]) -> list[Any]:
            given = consts | {first + i: value for i, value in zip(clocks, now, strict=True)}
            env = {body.inputs[i]: value for i, value in given.items()}
            return evaluate([body.outputs[i] for i in clocks], env)

        def running(state: Any) -> Any:
            now = {test_carry[i]: value for i, value in zip(clocks, state[1], strict=True)}
            return evaluate(test.outputs, limits | now)[0]

        steps, _ = lax.while_loop(running, lambda s: (s[0] + 1, tick(s[1])), (0, start))

        def step(i: Any, carry: Any) -> Any:
            t = steps - 1 - i
            if None in strides:
                now = lax.fori_loop(0, t, lambda _, now: tick(now), start)
            else:
                now = [x + (t * d).astype(x.dtype) for x, d in zip(start, strides, strict=True)]
            given = consts | {first + i: value for i, value in zip(clocks, now, strict=True)}
            out = plan.run(run.mode, given, *zip(*carry[0], strict=True))
            return list(zip(out.unknowns, out.marks, strict=True)), _plus(carry[1], out.total)

        ends = [node.outputs[i] for i in carries]
        last = observed(run, ends), _no_total(run, ends[0])
        solved, total = lax.fori_loop(0, steps, _steady(step, node), vary(last, _axes(node)))
        run.book(total)
        return solved

    add_step(board, node, "count the steps, then undo each by", action, [plan], unknown)


RULES = {"cond": _cond, "scan": _scan, "while": _while}
