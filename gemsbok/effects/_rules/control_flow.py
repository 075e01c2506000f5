"""Carry a handler through calls, loops and branches, as the same Python would."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gemsbok._analysis import fission_scans
from gemsbok._jaxpr import (
    Location,
    Scan,
    Traced,
    While,
    call_body,
    cancel_reshapes,
    closed,
    select,
    trace,
    widen,
    zeros_of,
)
from gemsbok.effects._core import writes as _writes
from gemsbok.effects._core.frame import RULES, ByName, Frame, HandledEqn, Result, Scope
from gemsbok.effects._core.handler import SlotLayout, Written
from gemsbok.effects._core.summary import ARM, ARMS, Use
from gemsbok.effects._counters import Counting


def named_jit(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A jit whose name stays in the jaxpr."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = name
    return jax.jit(call)


def _call(step: HandledEqn) -> Result:
    body = call_body(step.primitive, step.params)
    assert body is not None
    return step.scope.run(body, step.args, step.state, step.reads)


def _jit(step: HandledEqn) -> Result:
    if step.params["name"] == ARMS:
        return named_jit(ARMS, lambda: _lanewise_arms(step))()
    if step.params["name"].startswith("gemsbok_") and step.params["name"] in RULES:
        return RULES[step.params["name"]](step)
    args = _constrain(step.args, step.params["in_shardings"])
    result = _call(step._replace(args=args))
    return result._replace(out=_constrain(result.out, step.params["out_shardings"]))


def _constrain(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(value: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding):
            return value
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
            return jax.sharding.reshard(value, sharding)
        return lax.with_sharding_constraint(value, sharding)

    return list(map(constrain, values, shardings))


def _checkpoint(step: HandledEqn) -> Result:
    prevent_cse = step.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    # In a backward pass, the barrier is what keeps XLA from storing the values after all.
    barrier = step.params["differentiated"] and prevent_cse
    args = lax.optimization_barrier(step.args) if barrier else step.args
    return jax.checkpoint(
        lambda *inputs: _call(step._replace(args=inputs)),
        prevent_cse=prevent_cse,
        policy=step.params["policy"],
    )(*args)


def _scan(step: HandledEqn) -> Result:
    scan = Scan.of(step.params)
    consts, init, xs = scan.split_inputs(step.args)
    uses = step.scope.summary(scan.body).uses
    fixed = ByName((k, v) for k, v in step.reads.items() if uses[k].layout is SlotLayout.LAST)
    sliced = ByName(
        (name, jax.tree.map(partial(_by_step, uses[name], scan.length), value))
        for name, value in step.reads.items()
        if name not in fixed
    )

    def one_step(state: Any, carry: Any, x: Any, reads: Any) -> Result:
        return step.scope.run(scan.body, [*consts, *carry, *x], state, {**fixed, **reads})

    blank = [*map(zeros_of, scan.split_inputs(scan.body.in_avals)[2])], jax.tree.map(_row, sliced)
    traced, state = settle_state(one_step, step.state, init, *blank)
    last = _unwritten(
        traced, [k for k in uses if uses[k].layout is SlotLayout.LAST], state, init, *blank
    )

    def loop_step(loop: Any, inputs: Any) -> tuple[Any, Any]:
        (state, carry, last), (x, reads) = loop, inputs
        out, state, writes = traced(state, carry, x, for_single(lambda r: r[None], reads))
        carry, ys = scan.split_outputs(out)
        rows = ByName((name, writes[name]) for name in writes if name not in last)
        loop = _like((state, carry, _overwrite(last, writes, uses)), loop)
        return loop, (ys, for_single(lambda r: r[0], rows))

    # A name that is appended to once a step crosses the loop's edge without that axis.
    single = {k for k, use in uses.items() if use.layout is SlotLayout.APPEND and use.count == 1}

    def for_single(function: Callable[[Any], Any], named: Any) -> Any:
        return ByName(
            (k, jax.tree.map(function, v) if k in single else v) for k, v in named.items()
        )

    init = list(map(widen, init, scan.split_outputs(traced.out_types.out)[0]))
    columns = xs, for_single(lambda r: r[:, 0], sliced)
    body = cancel_reshapes(loop_step) if single else loop_step
    whole = partial(scan.loop, body, (state, init, last), columns)
    is_cut = step.scope.handler.cuts_recurrences and sliced
    (state, carry, last), (ys, rows) = fission_scans(whole) if is_cut else whole()
    stacked = ByName((k, w if k in single else _stacked(w, uses[k])) for k, w in rows.items())
    return Result([*carry, *ys], state, ByName(last | stacked))


def _by_step(use: Use, length: int, value: Any) -> Any:
    if use.layout is SlotLayout.APPEND:
        return value.reshape(length, use.count, *value.shape[1:])
    return jnp.moveaxis(value, use.scan_axis, 0)


def _row(rows: Any) -> Any:
    return rows[0] if len(rows) else jnp.zeros_like(rows, shape=rows.shape[1:])


def _stacked(written: Written, use: Use) -> Written:
    if use.layout is SlotLayout.APPEND:
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), written)
    if written.ran is not None:
        written = _writes.masked(written, use.scan_axis + 1)
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, use.scan_axis), written)


def _while(step: HandledEqn) -> Result:
    loop, scope = While.of(step.params), step.scope.diverging()
    test_consts, body_consts, init = loop.split_inputs(step.args)
    uses = step.summary.uses

    def test(frame: Frame, carry: Any) -> Any:
        (going,) = frame.run(loop.test, [*test_consts, *carry])
        return scope.handler.keeps_looping(going, frame.state)

    def one_step(state: Any, going: Any, carry: Any) -> Result:
        frame = Frame(scope, state, step.reads)
        new = frame.run(loop.body, [*body_consts, *carry])
        if jnp.ndim(going):  # vmap has made this loop run until its last lane ends
            new = list(map(partial(select, going), new, carry))
        return Result([test(frame, new), *new], frame.state, frame.writes)

    entry = Frame(scope, step.state, step.reads)
    going = test(entry, init)
    traced, state = settle_state(one_step, entry.state, going, init)
    last = _unwritten(traced, list(uses), state, going, init)
    last = _like(_overwrite(last, entry.writes, uses), last)

    def loop_step(loop: Any) -> Any:
        state, (going, *carry), last = loop
        out, state, writes = traced(state, going, carry)
        return _like((state, out, _overwrite(last, writes, uses)), loop)

    start = state, list(map(widen, [going, *init], traced.out_types.out)), last
    state, (_, *carry), last = lax.while_loop(lambda loop: jnp.any(loop[1][0]), loop_step, start)
    return Result(carry, state, last)


def settle_state(one_step: Callable[..., Result], state: Any, *args: Any) -> tuple[Traced, Any]:
    """Trace a loop's step, with the state widened to a type that the step keeps."""
    while True:
        traced = trace(one_step, state, *args)
        _check_state(traced.out_types.state, state, "a loop")
        wider = jax.tree.map(widen, state, traced.out_types.state)
        before, after = ([_strong(x) for x in jax.tree.leaves(s)] for s in (state, wider))
        if before == after:
            return traced, wider
        state = wider


def _strong(value: Any) -> Any:
    return jax.typeof(value).update(weak_type=False)


def _check_state(new: Any, old: Any, where: str) -> None:
    if isinstance(old, Counting):
        old, new = old.state, new.state
    before, after = (jax.tree.map(lambda x: list(_shape(x)), s) for s in (old, new))
    if str(before) != str(after):
        raise TypeError(
            f"The handler's state changes shape in {where} at {Location.here()}, from {before} "
            f"to {after}. Inside JAX's control flow it must keep its structure and shapes."
        )


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _like(values: Any, examples: Any) -> Any:
    return jax.tree.map(lambda x, example: widen(x, jax.typeof(example)), values, examples)


def _unwritten(traced: Traced, names: Sequence[Hashable], *args: Any) -> ByName[Hashable, Written]:
    """What those names hold if the traced body never runs. Only their fallbacks are computed."""
    types = traced.out_types.writes
    names = [name for name in names if name in types]
    fallbacks = traced.part(lambda result: [result.writes[name].fallback for name in names], *args)
    return ByName(
        (name, _writes.absent(types[name], fallback))
        for name, fallback in zip(names, fallbacks, strict=True)
    )


def _overwrite(last: Any, writes: Any, uses: dict[Hashable, Use]) -> ByName[Hashable, Written]:
    merged = ByName(last)
    for name in last.keys() & writes.keys():
        written = _writes.then(last[name], writes[name], uses[name], uses[name])
        merged[name] = _writes.padded(written, last[name], SlotLayout.LAST)
    return merged


def _cond(step: HandledEqn) -> Result:
    index, *args = step.args
    scope = step.scope.diverging()
    branches = step.params["branches"]
    arms = [trace(partial(scope.run, arm), args, step.state, step.reads) for arm in branches]
    for arm in arms:
        _check_state(arm.out_types.state, arms[0].out_types.state, "one branch")
    unwritten = [
        _unwritten(arm, list(step.summary.uses), args, step.state, step.reads) for arm in arms
    ]
    blanks = _blanks(unwritten, branches, scope)

    def complete(arm: Traced, *args: Any) -> Result:
        result = arm(args, step.state, step.reads)
        return result._replace(writes=_filled(result.writes, blanks, step))

    complete_arms = [trace(partial(complete, arm), *args) for arm in arms]

    def take(arm: Traced, *args: Any) -> Result:
        return jax.tree.map(widen, arm(*args), *(other.out_types for other in complete_arms))

    return lax.switch(index, [partial(take, arm) for arm in complete_arms], *args)


def _lanewise_arms(step: HandledEqn) -> Result:
    """A cond that vmap has turned into all its arms, each with its own live lanes."""
    arms: list[tuple[ClosedJaxpr, Any]] = []

    class Arms(Frame):
        def equation(self, eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
            if eqn.params.get("name") != ARM:
                return super().equation(eqn, args)
            body = closed(eqn.params["jaxpr"])
            result = named_jit(ARM, lambda: step.scope.run(body, args, self.state, step.reads))()
            self.state = result.state
            arms.append((body, result.writes))
            return result.out

    frame = Arms(step.scope, step.state, step.reads)
    out = frame.run(step.params["jaxpr"], step.args)
    unwritten = [
        ByName(
            (k, _writes.absent(jax.tree.map(jax.typeof, w), w.fallback)) for k, w in each.items()
        )
        for _, each in arms
    ]
    blanks = _blanks(unwritten, [body for body, _ in arms], step.scope)
    overlaid = {name: replace(step.summary.uses[name], layout=SlotLayout.LAST) for name in blanks}
    writes = blanks
    for _, each in arms:
        writes = _overwrite(writes, _filled(each, blanks, step), overlaid)
    return Result(out, frame.state, writes)


def _blanks(unwritten: list[Any], arms: Sequence[ClosedJaxpr], scope: Scope) -> Any:
    """For each name that some arm writes, a write that didn't happen and fits every arm's."""
    candidates: ByName[Hashable, list[tuple[Written, Use]]] = ByName()
    for writes, arm in zip(unwritten, arms, strict=True):
        for name, written in writes.items():
            candidates.setdefault(name, []).append((written, scope.summary(arm).uses[name]))
    return ByName((name, _writes.blank_for(each)) for name, each in candidates.items())


def _filled(writes: Any, blanks: Any, step: HandledEqn) -> ByName[Hashable, Written]:
    uses = step.summary.uses
    return ByName((k, _writes.padded(writes.get(k), blanks[k], uses[k].layout)) for k in blanks)


RULES.update(dict.fromkeys(["call", "closed_call", "eval_jaxpr"], _call))
RULES.update({"jit": _jit, "remat2": _checkpoint, "scan": _scan, "while": _while, "cond": _cond})
