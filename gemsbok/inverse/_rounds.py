"""Turn steps that repeat on one set of elements after another into a single loop.

An autoregressive map is undone an element at a time, by the same operations each time. The loop
runs them on whole arrays, and keeps from each round only the elements that are due.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._jaxpr.graph import Value
from gemsbok._jaxpr.graph_parts import vary, varying_axes
from gemsbok.inverse._elements import Elements
from gemsbok.inverse._ndslice import NDSlice
from gemsbok.inverse._plan import Step, Uses
from gemsbok.inverse._prepare import Program
from gemsbok.inverse._run import Run
from gemsbok.inverse._store import Region, Store

_FEWEST_ROUNDS = 6


class _Due(NamedTuple):
    frame: NDSlice
    pattern: Any


class _WholeStore(Store):
    def write(self, value: Value, region: Region, array: Any) -> None:
        self.replace(value, jnp.where(region.pattern, array, self.read(value, region.frame)))


def roll(steps: list[Step], program: Program) -> list[Step]:
    counts = Counter(step.kind for step in steps if step.kind is not None)
    last = {step.kind: i for i, step in enumerate(steps) if counts[step.kind] >= _FEWEST_ROUNDS}
    rolled, start = [], 0
    while start < len(steps):
        end = i = start
        while i <= end:
            end, i = max(end, last.get(steps[i].kind, i)), i + 1
        span, start = steps[start : end + 1], end + 1
        loop = _loop(span, program) if len(span) > 1 else None
        rolled += span if loop is None else [loop]
    return rolled


def _slots(steps: Sequence[Step]) -> list[Hashable]:
    """The kinds of step, in the order of the fullest round."""
    best, start, seen = range(0), 0, dict[Hashable, int]()
    for i, step in enumerate(steps):
        start, seen[step.kind] = max(start, seen.get(step.kind, -1) + 1), i
        best = max(best, range(start, i + 1), key=len)
    order = [steps[i].kind for i in best]
    for i, step in enumerate(steps):
        if step.kind not in order:
            order.insert(order.index(steps[i - 1].kind) + 1 if i else 0, step.kind)
    return order


def _loop(steps: list[Step], program: Program) -> Step | None:
    models = {step.kind: step for step in steps}
    if None in models or 3 * len(models) > len(steps):
        return None
    slots = {kind: i for i, kind in enumerate(_slots(steps))}
    # For each region of each kind of step, the round in which each element is due.
    due = {
        k: [np.full((1,) * len(r.shape), -1, np.int32) for r in models[k].regions] for k in slots
    }
    rounds, previous = 1, -1
    for step in steps:
        rounds, previous = rounds + (slots[step.kind] <= previous), slots[step.kind]
        pairs = zip(step.regions, due[step.kind], strict=True)
        due[step.kind] = [np.where(region.mask, rounds - 1, table) for region, table in pairs]
    writes, reads, consumes = (
        _union([use for step in steps for use in getattr(step, name)])
        for name in ("writes", "reads", "consumes")
    )
    solved = list({x: None for step in steps if step.consumes for x, _ in step.writes})

    def action(run: Run) -> None:
        values = {x: run.read(x) for x, _ in reads + writes}
        marks = {y: run.full_marks(run.marks(y), y.shape) for y in [*solved, *dict(consumes)]}

        def load(into: Run, arrays: dict[Value, Any], tags: dict[Value, Any]) -> None:
            for x, array in arrays.items():
                into.values.replace(x, array)
            for x, pair in tags.items():
                for store, mark in zip((into.terms, into.flags), pair, strict=True):
                    if mark is not None:
                        store.replace(x, mark)

        def named(state: Any) -> tuple[dict[Value, Any], dict[Value, Any]]:
            arrays = dict(zip(dict(writes), state[0], strict=True))
            return arrays, dict(zip(solved, state[1], strict=True))

        def one_round(state: Any, number: Any) -> tuple[Any, None]:
            inner = Run(program, run.mode, dict(run.given))
            inner.values, inner.terms, inner.flags = map(_WholeStore, (0.5, 0, True))
            inner.total = state[2]
            load(inner, values, marks)
            load(inner, *named(state))
            for kind in slots:
                pairs = zip(models[kind].regions, due[kind], strict=True)
                regions = [_Due(NDSlice.whole(r.shape), table == number) for r, table in pairs]
                models[kind].action(inner, *regions)
            arrays = [inner.read(x) for x, _ in writes]
            return (arrays, [inner.marks(x) for x in solved], inner.total), None

        total = jnp.zeros((), run.mode.dtype) if run.mode.log_det == "total" else None
        start = [values[x] for x, _ in writes], [marks[x] for x in solved], total
        axes = varying_axes(x.aval for x, _ in writes)
        end, _ = lax.scan(one_round, vary(start, axes), jnp.arange(rounds, dtype=jnp.int32))
        load(run, *named(end))
        run.book(end[2])

    body = [models[kind] for kind in slots]
    text = f"loop over the elements, {rounds} rounds of steps like"
    return Step(steps[0].node, text, action, writes, reads, consumes, inner=[body])


def _union(uses: Uses) -> Uses:
    merged: dict[Value, Elements] = {}
    for value, part in uses:
        merged[value] = merged[value] | part if value in merged else part
    return list(merged.items())
