"""Tell effects what vmap would otherwise forget about the control flow around them.

vmap runs every arm of a cond and steps a while for lanes that have finished, so effects get a
mask of live lanes. It also leaves no sign of whether it stood outside a scan or inside. Bodies
that hold no effect go to JAX's own rules untouched.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from gemsbok import _jaxpr
from gemsbok._jaxpr import PyTree, Scan, VmapAxis, While, is_inexact, select
from gemsbok.effects._core.call import Batched, Dims
from gemsbok.effects._core.frame import HandlerContext
from gemsbok.effects._core.handler import Handler, Request
from gemsbok.effects._core.operation import Arrays, Operation
from gemsbok.effects._core.primitive import bind_call
from gemsbok.effects._core.summary import ARM, ARMS
from gemsbok.effects._rules.control_flow import named_jit
from gemsbok.effects._run import outermost_context

_Rule = Callable[..., Batched]  # the batching rule that ours stands in front of


class _Guard(Handler[Operation]):
    """Gives every call a mask, which is the state: whether this lane is live."""

    is_relay = True

    def sees(self, operation: Operation) -> bool:
        return True

    def forward(self, request: Request[Operation]) -> Arrays:
        call, live, state = request.call, request.live, request.state
        if not call.is_performed:
            return request.pass_on()
        live = jnp.broadcast_to(state, call.lane_shape) if live is None else live & state
        return bind_call(call, [*request.operands, live], masked=True)

    def keeps_looping(self, test: Array, state: PyTree) -> Array:
        return test & state


class _CrossLoop(Handler[Operation]):
    """Counts one more scan between each effect and the vmap that is on its way in."""

    is_relay = True

    def sees(self, operation: Operation) -> bool:
        return operation.counts_loops

    def forward(self, request: Request[Operation]) -> Arrays:
        return request.pass_on(loops_crossed=request.call.loops_crossed + 1)


def _guarded(context: HandlerContext, body: ClosedJaxpr, live: Array, *args: Array) -> list[Array]:
    return list(context.run(body, args, live, {}).out)


def _batch_cond(inner: _Rule, axis: VmapAxis, args: Arrays, dims: Dims, **params: Any) -> Batched:
    """Run every arm in every lane, as JAX does, with each arm's effects masked to its own lanes."""
    context, branches = outermost_context(_Guard()), params["branches"]
    if dims[0] is None or "branches_platforms" in params or not any(map(context.summary, branches)):
        return inner(axis, args, dims, **params)

    def arms(index: Array, *operands: Array) -> list[Array]:
        outs = []
        for number, branch in enumerate(branches):
            live = index == number
            # An arm that is not taken must not put its NaNs into the gradient.
            safe = [select(live, x, lax.stop_gradient(x)) if is_inexact(x) else x for x in operands]
            outs.append(named_jit(ARM, partial(_guarded, context, branch))(live, *safe))
        return [lax.select_n(index, *cases) for cases in zip(*outs, strict=True)]

    return _jaxpr.batch_by_vmap(named_jit(ARMS, arms), axis, args, dims)


def _batch_while(inner: _Rule, axis: VmapAxis, args: Arrays, dims: Dims, **params: Any) -> Batched:
    """Loop until the last lane ends, as JAX does, with the effects of finished lanes masked."""
    context, loop = outermost_context(_Guard()), While.of(params)
    if not (context.summary(loop.test) or context.summary(loop.body)):
        return inner(axis, args, dims, **params)
    batched = jax.make_jaxpr(lambda *inputs: inner(axis, inputs, dims, **params)[0])(*args)
    if While.of(batched.eqns[-1].params).test.out_avals[0].shape == loop.test.out_avals[0].shape:
        return inner(axis, args, dims, **params)  # all lanes end together

    test_consts, body_consts, init = loop.split_inputs(args)
    test_dims, body_dims, init_dims = loop.split_inputs(dims)

    def on_live_lanes(
        body: ClosedJaxpr, consts: Arrays, dims: Dims, live: Array, carry: Arrays
    ) -> Arrays:
        all_dims = [0, *dims, *[0] * len(carry)]
        function = partial(_guarded, context, body)
        return _jaxpr.batch_by_vmap(function, axis, [live, *consts, *carry], all_dims)[0]

    def test(live: Array, carry: Arrays) -> Array:
        return live & on_live_lanes(loop.test, test_consts, test_dims, live, carry)[0]

    def step(state: PyTree) -> Any:
        live, carry = state
        new = on_live_lanes(loop.body, body_consts, body_dims, live, carry)
        carry = list(map(partial(select, live), new, carry))
        return test(live, carry), carry

    lanes, out_dims = _jaxpr.batch_by_vmap(lambda *carry: list(carry), axis, init, init_dims)
    start = test(jnp.ones(axis.size, bool), lanes), lanes
    return lax.while_loop(lambda state: jnp.any(state[0]), step, start)[1], out_dims


def _batch_scan(inner: _Rule, axis: VmapAxis, args: Arrays, dims: Dims, **params: Any) -> Batched:
    """Batch a scan as JAX does, after telling its effects that this vmap stands outside it."""
    context, body = outermost_context(_CrossLoop()), Scan.of(params).body
    if context.summary(body):
        marked = jax.make_jaxpr(lambda *inputs: context.run(body, inputs, None, {}).out)
        params["jaxpr"] = marked(*body.in_avals)
    return inner(axis, args, dims, **params)


_jaxpr.wrap_batching_rule(lax.cond_p, _batch_cond, "effects")
_jaxpr.wrap_batching_rule(lax.while_p, _batch_while, "effects")
_jaxpr.wrap_batching_rule(lax.scan_p, _batch_scan, "effects")
