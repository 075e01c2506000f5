"""The primitive that carries every effect, and its rules under JAX's transformations."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gemsbok._jaxpr import (
    KEPT,
    drop_when_a_library_asks,
    echo_when_known,
    is_in_custom_derivative,
    vary_only,
)
from gemsbok.effects._core.call import Derivative, EffectCall, Lanes
from gemsbok.effects._core.operation import FlatFunction, Operation, active_handlers

effect_p = Primitive("gemsbok_effect")
effect_p.multiple_results = True

# True while a JVP rule binds its primal, which partial evaluation then splits off but not out.
_splitting: ContextVar[bool] = ContextVar("splitting", default=False)


def perform(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    """Use an effect: the nearest handler of its kind gives the results."""
    # Where JAX calls a rule in place of its function, the jaxpr keeps no sign of it.
    is_inside = active_handlers().replaces(operation) and is_in_custom_derivative()
    return bind_call(EffectCall(operation, (), in_custom_derivative=is_inside), operands)


def bind_call(call: EffectCall, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Bind a call, with some fields changed, for the handlers that enclose it now."""
    operation = changes.get("operation", call.operation)
    call = replace(
        call,
        in_types=tuple(map(jax.typeof, operands)),
        watched=active_handlers().watches(operation),
        **changes,
    )
    return effect_p.bind(*operands, call=call)


def _run_default(*operands: Any, call: EffectCall) -> list[Any]:
    if call.derivative is not None:
        raise NotImplementedError(
            f"A derivative through {call.operation} is used after the handler that replaced its "
            "value has returned. Take the derivative outside: jax.vjp of the handled function."
        )
    if call.is_performed and call.watched and active_handlers().watches(call.operation):
        raise NotImplementedError(
            f"{call.operation} runs where its handler can't see it: in a callback, under "
            "jax.ensure_compile_time_eval, or in a function with a custom derivative that "
            "can't be traced. Move it out of there."
        )
    return [jnp.asarray(out) for out in call.default(*operands)]


def _abstract_eval(*avals: Any, call: EffectCall) -> tuple[Sequence[Any], set[Any]]:
    kept = {KEPT} if call.watched and call.derivative is None else set()
    if call.is_performed and call.operation.is_identity:
        return avals[: len(call.operation.out_types)], kept
    return call.out_types, kept


def _batch(axis: Any, operands: Any, dims: Any, *, call: EffectCall) -> tuple[list[Any], list[Any]]:
    if call.echo_of is not None:
        return bind_call(call, operands), []
    operation = call.operation
    if operation.shared and all(dim is None for dim in dims):
        idle = (*call.idle, len(call.lanes) + len(call.idle))
        return bind_call(call, operands, idle=idle, loops_crossed=0), [None] * len(call.out_types)
    own_dims = call.split(dims)[0]
    batched_in = [dim is not None for dim in own_dims]
    num_out = len(call.out_types)
    replaceable = call.is_performed and (
        operation.is_fresh or active_handlers().replaces(operation)
    )
    if call.is_performed and operation.is_identity:
        # Results that stay the operands keep their batching, so that out_axes=None still works.
        if replaceable:
            batched_in[:num_out] = [True] * num_out
        batched_out = batched_in[:num_out]
    else:
        batched_out = [replaceable or any(batched_in)] * num_out
    operands = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if batched else x
        for x, dim, batched in zip(operands, dims, [*batched_in, True], strict=False)
    ]
    lanes = Lanes(
        axis.size,
        tuple(batched_in),
        tuple(batched_out),
        axis.name,
        axis.explicit_mesh_axis,
        call.loops_crossed,
    )
    settled = call.settled or not all(batched_out)
    out = bind_call(call, operands, lanes=(lanes, *call.lanes), loops_crossed=0, settled=settled)
    return out, [0 if batched else None for batched in batched_out]


def _jvp(primals: Any, tangents: Any, *, call: EffectCall) -> tuple[list[Any], list[Any]]:
    replaceable = active_handlers().replaces(call.operation)
    token = _splitting.set(True)
    try:
        out = bind_call(call, primals, differentiated=True, settled=call.settled or not replaceable)
    finally:
        _splitting.reset(token)
    if call.is_performed and call.operation.is_identity and not replaceable:
        return out, list(tangents[: len(out)])
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    floats = [i for i, x in enumerate(out) if jnp.issubdtype(x.dtype, jnp.inexact)]
    num_primals = len(primals)

    def lift(function: FlatFunction) -> FlatFunction:
        def tangent_map(*operands: Any) -> Sequence[Any]:
            point = operands[:num_primals]
            partial = vary_only(_some_results(call, function, floats), point, moving)
            return jax.jvp(partial, [point[i] for i in moving], list(operands[num_primals:]))[1]

        return tangent_map

    types = [jax.typeof(x).to_tangent_aval() for x in out]
    operands = [*primals, *(tangents[i] for i in moving)]
    results = _derive(call, Derivative(lift, tuple(types[i] for i in floats)), operands)
    by_index = dict(zip(floats, results, strict=True))
    return out, [by_index.get(i, ad.Zero(aval)) for i, aval in enumerate(types)]


def _transpose(cotangents: Any, *operands: Any, call: EffectCall) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    fixed = [i for i in range(len(operands)) if i not in linear]
    types = [operands[i].aval for i in linear]
    moving = [i for i, ct in enumerate(cotangents) if type(ct) is not ad.Zero]
    if not moving:
        return [None] * len(operands)
    num_operands = len(operands)

    def lift(function: FlatFunction) -> FlatFunction:
        def cotangent_map(*inputs: Any) -> Sequence[Any]:
            given = dict(zip(fixed, inputs, strict=False))
            point = [given.get(i) for i in range(num_operands)]
            partial = vary_only(_some_results(call, function, moving), point, linear)
            # A vjp, since the function may be constant, which linear_transpose doesn't accept.
            pullback = jax.vjp(partial, *map(ad.zeros_like_aval, types))[1]
            return pullback(list(inputs[len(fixed) :]))

        return cotangent_map

    inputs = [*(operands[i] for i in fixed), *(cotangents[i] for i in moving)]
    derivative = Derivative(lift, tuple(aval.to_tangent_aval() for aval in types))
    by_index = dict(zip(linear, _derive(call, derivative, inputs), strict=True))
    return [by_index.get(i) for i in range(num_operands)]


def _some_results(
    call: EffectCall, function: FlatFunction, chosen: Sequence[int]
) -> Callable[..., Any]:
    def results(operands: Sequence[Any]) -> list[Any]:
        out = call.evaluate(function, operands)
        return [out[i] for i in chosen]

    return results


def _derive(call: EffectCall, derivative: Derivative, operands: Sequence[Any]) -> Sequence[Any]:
    """Apply a derivative now, or leave it to the handler if that may replace the results."""
    if not derivative.out_types:
        return []
    if call.derivative or active_handlers().replaces(call.operation):
        return bind_call(EffectCall(call.operation, (), derivative=derivative), operands)
    return derivative.lift(call.operation.default)(*operands)


def _mark_move(params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """grad hoists what is loop-invariant out of a scan. An echo lets the handler notice."""
    call = params["call"]
    if not (call.watched and call.is_performed) or _splitting.get():
        return None
    mark = object()
    echo = EffectCall(call.operation, (jax.typeof(False),), watched=True, echo_of=mark)
    return {"call": replace(call, moves=call.moves | {mark})}, {"call": echo}


effect_p.def_impl(_run_default)
effect_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(effect_p, mlir.lower_fun(_run_default))
batching.fancy_primitive_batchers[effect_p] = _batch
ad.primitive_jvps[effect_p] = _jvp
ad.primitive_transposes[effect_p] = _transpose
echo_when_known(effect_p, _mark_move)
drop_when_a_library_asks(effect_p)
