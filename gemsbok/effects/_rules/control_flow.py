"""Carry a handler through calls, loops and branches, as the same Python would."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gemsbok import _jaxpr
from gemsbok._analysis import fission_scans
from gemsbok._jaxpr import Location, PyTree, Scan, Traced, While, select
from gemsbok.effects._core import writes as _writes
from gemsbok.effects._core.frame import ByName, Frame, HandledEqn, Reads, Result, Rule, Writes
from gemsbok.effects._core.handler import SlotLayout, Written
from gemsbok.effects._core.operation import Arrays
from gemsbok.effects._core.summary import ARM, ARMS, Use
from gemsbok.effects._counters import Counting

# The rules that were given to `named_jit`. A jaxpr keeps nothing of a jit but its name and body.
_JIT_RULES: dict[str, Rule] = {}


def named_jit(
    name: str, function: Callable[..., PyTree], rule: Rule | None = None
) -> Callable[..., Any]:
    """A jit whose name stays in the jaxpr. A `rule` carries handlers through jits of that name."""
    if rule is not None:
        _JIT_RULES.setdefault(name, rule)

    def call(*args: PyTree) -> Any:
        return function(*args)

    call.__name__ = name
    return jax.jit(call)


def call_rule(eqn: HandledEqn) -> Result:
    """Run the body of a plain call in its place."""
    body = _jaxpr.call_body(eqn.primitive, eqn.params)
    assert body is not None
    return eqn.run(body, eqn.args)


def jit_rule(eqn: HandledEqn) -> Result:
    """Run the body in place of the jit, and keep the shardings that it asked for."""
    if eqn.params["name"] == ARMS:
        return named_jit(ARMS, lambda: _lanewise_arms(eqn))()
    if rule := _JIT_RULES.get(eqn.params["name"]):
        return rule(eqn)
    args = _constrain(eqn.args, eqn.params["in_shardings"])
    result = call_rule(replace(eqn, args=args))
    return result._replace(out=_constrain(result.out, eqn.params["out_shardings"]))


def _constrain(values: Arrays, shardings: Sequence[object]) -> list[Array]:
    def constrain(value: Array, sharding: object) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding):
            return value
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
            return jax.sharding.reshard(value, sharding)
        return lax.with_sharding_constraint(value, sharding)

    return list(map(constrain, values, shardings))


def checkpoint_rule(eqn: HandledEqn) -> Result:
    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    # In a backward pass, the barrier is what keeps XLA from storing the values after all.
    barrier = eqn.params["differentiated"] and prevent_cse
    args = lax.optimization_barrier(eqn.args) if barrier else eqn.args
    checkpoint = partial(jax.checkpoint, prevent_cse=prevent_cse, policy=eqn.params["policy"])
    return checkpoint(lambda *inputs: call_rule(replace(eqn, args=inputs)))(*args)


def scan_rule(eqn: HandledEqn) -> Result:
    """Build a scan whose step is the handled body.

    The handler's state joins the carry. A name with a value for each step is read as one more of
    the `xs`, and written as one more of the `ys`. A name with the LAST layout reads the same value
    in every step, and its latest write rides in the carry.
    """
    scan = Scan.of(eqn.params)
    consts, init, xs = scan.split_inputs(eqn.args)
    uses = eqn.context.summary(scan.body).uses
    fixed = ByName((k, v) for k, v in eqn.reads.items() if uses[k].layout is SlotLayout.LAST)
    sliced = ByName(
        (name, jax.tree.map(partial(_by_step, uses[name], scan.length), value))
        for name, value in eqn.reads.items()
        if name not in fixed
    )

    def one_step(state: PyTree, carry: Arrays, x: Arrays, reads: Reads) -> Result:
        return eqn.context.run(scan.body, [*consts, *carry, *x], state, {**fixed, **reads})

    x_types = scan.split_inputs(scan.body.in_avals)[2]
    blank = [*map(_jaxpr.zeros_of, x_types)], jax.tree.map(_row, sliced)
    traced, state = settle_state(one_step, eqn.state, init, *blank)
    overwritten = [name for name, use in uses.items() if use.layout is SlotLayout.LAST]
    last = _unwritten(traced, overwritten, state, init, *blank)

    def loop_step(loop: PyTree, inputs: PyTree) -> tuple[Any, Any]:
        (state, carry, last), (x, reads) = loop, inputs
        out, state, writes = traced(state, carry, x, for_single(lambda r: r[None], reads))
        carry, ys = scan.split_outputs(out)
        rows = ByName((name, writes[name]) for name in writes if name not in last)
        loop = widened_like((state, carry, _overwrite(last, writes, uses)), loop)
        return loop, (ys, for_single(lambda r: r[0], rows))

    # A name that gets one row in each step enters and leaves the step without an axis of size 1,
    # which would cost a reshape and a stored copy under grad.
    single = {k for k, use in uses.items() if use.layout is SlotLayout.APPEND and use.count == 1}

    def for_single(function: Callable[[Array], PyTree], named: PyTree) -> Any:
        mapped = {name: jax.tree.map(function, named[name]) for name in named if name in single}
        return ByName(named | mapped)

    init = list(map(_jaxpr.widen, init, scan.split_outputs(traced.out_types.out)[0]))
    columns = xs, for_single(lambda r: r[:, 0], sliced)
    body = _jaxpr.cancel_reshapes(loop_step) if single else loop_step
    run_loop = partial(scan.loop, body, (state, init, last), columns)
    is_cut = eqn.context.handler.cuts_recurrences and sliced
    (state, carry, last), (ys, rows) = fission_scans(run_loop) if is_cut else run_loop()
    stacked = ByName((k, w if k in single else _stacked(w, uses[k])) for k, w in rows.items())
    return Result([*carry, *ys], state, ByName(last | stacked))


def _by_step(use: Use, length: int, value: Array) -> Array:
    """A name's given value, with an axis in front for the scan to run over."""
    if use.layout is SlotLayout.APPEND:
        return value.reshape(length, use.count, *value.shape[1:])
    return jnp.moveaxis(value, use.scan_axis, 0)


def _row(rows: Array) -> Array:
    return rows[0] if len(rows) else jnp.zeros_like(rows, shape=rows.shape[1:])


def _stacked(written: Written, use: Use) -> Written:
    """The steps' writes, with the scan's axis moved to where the name's layout wants it."""
    if use.layout is SlotLayout.APPEND:
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), written)
    if written.ran is not None:
        written = _writes.masked(written, use.scan_axis + 1)
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, use.scan_axis), written)


def while_rule(eqn: HandledEqn) -> Result:
    """Build a while loop that carries the state, the test's result, and each name's last write."""
    loop, context = While.of(eqn.params), eqn.context.diverging()
    test_consts, body_consts, init = loop.split_inputs(eqn.args)
    uses = eqn.summary.uses

    def test(frame: Frame, carry: Arrays) -> Any:
        (going,) = frame.run(loop.test, [*test_consts, *carry])
        return context.handler.keeps_looping(going, frame.state)

    def one_step(state: PyTree, going: Array, carry: Arrays) -> Result:
        frame = Frame(context, state, eqn.reads)
        new = frame.run(loop.body, [*body_consts, *carry])
        if jnp.ndim(going):  # vmap has made this loop run until its last lane ends
            new = list(map(partial(select, going), new, carry))
        return Result([test(frame, new), *new], frame.state, frame.writes)

    entry = Frame(context, eqn.state, eqn.reads)
    going = test(entry, init)
    traced, state = settle_state(one_step, entry.state, going, init)
    last = _unwritten(traced, list(uses), state, going, init)
    last = widened_like(_overwrite(last, entry.writes, uses), last)

    def loop_step(loop: PyTree) -> Any:
        state, (going, *carry), last = loop
        out, state, writes = traced(state, going, carry)
        return widened_like((state, out, _overwrite(last, writes, uses)), loop)

    start = state, list(map(_jaxpr.widen, [going, *init], traced.out_types.out)), last
    state, (_, *carry), last = lax.while_loop(lambda loop: jnp.any(loop[1][0]), loop_step, start)
    return Result(carry, state, last)


def settle_state(step: Callable[..., Result], state: PyTree, *args: PyTree) -> tuple[Traced, Any]:
    """Trace a loop's step, with the state widened to a type that the step keeps."""
    while True:
        traced = _jaxpr.trace(step, state, *args)
        _check_state(traced.out_types.state, state, "a loop")
        wider = jax.tree.map(_jaxpr.widen, state, traced.out_types.state)
        before, after = ([_strong(x) for x in jax.tree.leaves(s)] for s in (state, wider))
        if before == after:
            return traced, wider
        state = wider


def _strong(value: Array) -> jax.core.ShapedArray:
    return jax.typeof(value).update(weak_type=False)


def _check_state(new: PyTree, old: PyTree, where: str) -> None:
    if isinstance(old, Counting):
        old, new = old.state, new.state
    before, after = (jax.tree.map(lambda x: list(getattr(x, "shape", ())), s) for s in (old, new))
    if str(before) != str(after):
        raise TypeError(
            f"The handler's state changes shape in {where} at {Location.here()}, from {before} "
            f"to {after}. Inside JAX's control flow it must keep its structure and shapes."
        )


def widened_like(values: PyTree, examples: PyTree) -> PyTree:
    """Each value, in a type that is at least as wide as its example's."""
    return jax.tree.map(lambda x, example: _jaxpr.widen(x, jax.typeof(example)), values, examples)


def _unwritten(traced: Traced, names: Sequence[Hashable], *args: PyTree) -> Writes:
    """What those names hold if the traced body never runs. Only their fallbacks are computed."""
    types = traced.out_types.writes
    names = [name for name in names if name in types]
    fallbacks = traced.part(lambda result: [result.writes[name].fallback for name in names], *args)
    pairs = zip(names, fallbacks, strict=True)
    return ByName((name, _writes.absent(types[name], fallback)) for name, fallback in pairs)


def _overwrite(last: Writes, writes: Writes, uses: dict[Hashable, Use]) -> Writes:
    merged = ByName(last)
    for name in last.keys() & writes.keys():
        written = _writes.then(last[name], writes[name], uses[name], uses[name])
        merged[name] = _writes.padded(written, last[name], SlotLayout.LAST)
    return merged


def cond_rule(eqn: HandledEqn) -> Result:
    """Build a cond of the handled arms, each padded so that all write the same names and types."""
    index, *args = eqn.args
    context = eqn.context.diverging()
    branches = eqn.params["branches"]
    arms = [_jaxpr.trace(partial(context.run, arm), args, eqn.state, eqn.reads) for arm in branches]
    for arm in arms:
        _check_state(arm.out_types.state, arms[0].out_types.state, "one branch")
    names = list(eqn.summary.uses)
    unwritten = [_unwritten(arm, names, args, eqn.state, eqn.reads) for arm in arms]
    blanks = _blanks(unwritten, branches, eqn)

    def complete(arm: Traced, *args: PyTree) -> Result:
        result = arm(args, eqn.state, eqn.reads)
        return result._replace(writes=_filled(result.writes, blanks, eqn))

    complete_arms = [_jaxpr.trace(partial(complete, arm), *args) for arm in arms]

    def take(arm: Traced, *args: PyTree) -> Result:
        return jax.tree.map(_jaxpr.widen, arm(*args), *(other.out_types for other in complete_arms))

    return lax.switch(index, [partial(take, arm) for arm in complete_arms], *args)


def _lanewise_arms(eqn: HandledEqn) -> Result:
    """Run a cond that vmap has turned into all its arms, one after another.

    Each arm has its own live lanes, so their writes are laid over each other.
    """
    arms: list[tuple[ClosedJaxpr, Any]] = []

    class Arms(Frame):
        def equation(self, inner: JaxprEqn, args: Arrays) -> Arrays:
            if inner.params.get("name") != ARM:
                return super().equation(inner, args)
            body = _jaxpr.closed(inner.params["jaxpr"])
            result = named_jit(ARM, lambda: eqn.context.run(body, args, self.state, eqn.reads))()
            self.state = result.state
            arms.append((body, result.writes))
            return result.out

    frame = Arms(eqn.context, eqn.state, eqn.reads)
    out = frame.run(eqn.params["jaxpr"], eqn.args)
    unwritten = [ByName((name, _as_absent(w)) for name, w in each.items()) for _, each in arms]
    blanks = _blanks(unwritten, [body for body, _ in arms], eqn)
    overlaid = {name: replace(eqn.summary.uses[name], layout=SlotLayout.LAST) for name in blanks}
    writes = blanks
    for _, each in arms:
        writes = _overwrite(writes, _filled(each, blanks, eqn), overlaid)
    return Result(out, frame.state, writes)


def _as_absent(written: Written) -> Written:
    return _writes.absent(jax.tree.map(jax.typeof, written), written.fallback)


def _blanks(unwritten: list[Writes], arms: Sequence[ClosedJaxpr], eqn: HandledEqn) -> Writes:
    """For each name that some arm writes, the placeholder that the other arms return for it."""
    candidates: ByName[Hashable, list[tuple[Written, Use]]] = ByName()
    for writes, arm in zip(unwritten, arms, strict=True):
        for name, written in writes.items():
            candidates.setdefault(name, []).append((written, eqn.context.summary(arm).uses[name]))
    return ByName((name, _writes.blank_for(each)) for name, each in candidates.items())


def _filled(writes: Writes, blanks: Writes, eqn: HandledEqn) -> Writes:
    uses = eqn.summary.uses
    return ByName((k, _writes.padded(writes.get(k), blanks[k], uses[k].layout)) for k in blanks)
