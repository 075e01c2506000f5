"""Carry a handler through calls that have their own derivative or batching rule.

The call's value, the state and the writes come from its body. Its derivative in its arguments
comes from the user's rule, which runs under the same handler. Any other derivative, that of a
write or in a read, is the body's.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gemsbok._jaxpr import (
    KEPT,
    Location,
    bind,
    call_body,
    is_inexact,
    solver_body,
    trace,
    vary_only,
)
from gemsbok.effects._core.frame import RULES, HandledEqn, Result
from gemsbok.effects._core.interpreter import HandlerRun
from gemsbok.effects._core.operation import Operation


class _CustomCall:
    """A call whose body has been handled, as functions of (env, args) that hold no tracers."""

    def __init__(self, step: HandledEqn) -> None:
        self.primitive, self.params, self.scope = step.primitive, step.params, step.scope
        self.first, self.replaces, self.location = (
            step.summary.first,
            step.summary.replaces,
            Location.here(),
        )

        def handled(state: Any, reads: Any, args: Any) -> Result:
            solver = solver_body(step.primitive, step.params, args)
            body, inputs = solver or (call_body(step.primitive, step.params), args)
            assert body is not None
            return step.scope.run(body, inputs, state, reads)

        self.traced = trace(handled, step.state, step.reads, list(step.args))
        self.env = self.traced.captured, step.state, step.reads

    def whole(self, env: Any, args: Any) -> Result:
        return self.traced(*env[1:], args, captured=env[0])

    def part(self, select: Callable[[Result], Any], env: Any, args: Any) -> Any:
        return self.traced.part(select, *env[1:], args, captured=env[0])

    def original(self, args: Sequence[Any]) -> list[Any]:
        return bind(self.primitive, args, self.params)

    def under_handler(self, env: Any, function: Callable[[], Any]) -> Any:
        """Run a rule as its function ran, and drop what it writes: the body's writes stand."""
        return HandlerRun(self.scope.handler, env[1], env[2], self.scope).call(function)

    @property
    def reaches_outer_handlers(self) -> bool:
        return KEPT in self.traced.jaxpr.effects

    def refuse(self, verb: str, reason: str) -> NoReturn:
        raise NotImplementedError(
            f"{self.primitive.name} at {self.location} can't be {verb} under this handler: it "
            f"holds {self.first}, {reason}. Move that out of the function, or apply the "
            "handler outside the transformation."
        )


def _jvp_of_moving(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp` of a function of one pytree, in only the leaves whose tangents aren't zero."""
    tree: Any
    point, tree = jax.tree.flatten(primals)
    flat = tree.flatten_up_to(tangents)
    moving = [i for i, t in enumerate(flat) if type(t) is not SymbolicZero and is_inexact(point[i])]
    partial = vary_only(lambda leaves: function(tree.unflatten(leaves)), point, moving)
    return jax.jvp(partial, [point[i] for i in moving], [flat[i] for i in moving])


def _by_jvp_rule(call: _CustomCall, env: Any, args: Any) -> Any:
    def rule(primals: Any, tangents: Any) -> Any:
        env, args = primals
        return call.under_handler(env, lambda: _jvp_of_moving(call.original, args, tangents[1]))

    function = jax.custom_jvp(lambda env, args: list(call.whole(env, args).out))
    function.defjvp(rule, symbolic_zeros=True)
    return function(env, args)


def _by_vjp_rule(call: _CustomCall, env: Any, args: Any) -> Any:
    moving = [i for i, x in enumerate(args) if i >= call.params["num_consts"] and is_inexact(x)]
    num_args = len(args)

    def forward(env: Any, args: Any) -> Any:
        function = vary_only(call.original, args, moving)
        out, pullback = call.under_handler(
            env, lambda: jax.vjp(function, *(args[i] for i in moving))
        )
        return out, (env, pullback)

    def backward(residuals: Any, cotangents: Any) -> Any:
        env, pullback = residuals
        run = HandlerRun(call.scope.handler, env[1], env[2], call.scope)
        by_index = dict(zip(moving, run.call(lambda: pullback(list(cotangents))), strict=True))
        is_changed = map(operator.is_not, jax.tree.leaves(run.state), jax.tree.leaves(env[1]))
        if run.done.seen and not call.scope.handler.is_relay and any(is_changed):
            call.refuse("differentiated", "and its backward rule changes a state already returned")
        return None, [by_index.get(i) for i in range(num_args)]

    function = jax.custom_vjp(lambda env, args: list(call.whole(env, args).out))
    function.defvjp(forward, backward)
    return function(env, args)


def _by_linearity(call: _CustomCall, env: Any, args: Any) -> Any:
    if call.replaces or call.reaches_outer_handlers:
        call.refuse("differentiated", "and its rule assumes the solver's own result")
    return call.original(args)


@jax.custom_jvp
def _add_tangent(value: Any, other: Any) -> Any:
    return value


@_add_tangent.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return _add_tangent(*primals), tangents[0] + tangents[1]


def _is_reversible(step: HandledEqn) -> bool:
    """Whether the call is that of an `invertible` function, traced before its handler began."""
    body = call_body(step.primitive, step.params)
    return body is not None and body.jaxpr.debug_info.func_name == "gemsbok_reversible"


def _custom_derivative(by_rule: Callable[[_CustomCall, Any, Any], Any], step: HandledEqn) -> Result:
    if step.summary.replaces and _is_reversible(step):
        return RULES["closed_call"](step)  # its backward rule would rebuild the old function
    for operation in step.summary.seen if step.summary.replaces else ():
        if isinstance(operation, Operation) and step.scope.handler.takes(operation):
            step.scope.handler.note_custom_derivative(operation)
    call = _CustomCall(step)

    def differentiable(inputs: Any) -> Result:
        env, args = inputs
        out = by_rule(call, lax.stop_gradient(env), args)
        if call.scope.handler.is_relay:
            return Result(out, env[1], call.traced.out_types.writes)
        if call.reaches_outer_handlers:
            call.refuse("differentiated", "and effects for another handler too")
        if call.replaces and any(map(is_inexact, jax.tree.leaves(env))):
            in_env = call.part(lambda result: result.out, env, lax.stop_gradient(args))
            out = [
                _add_tangent(x, y) if is_inexact(x) else x for x, y in zip(out, in_env, strict=True)
            ]
        return Result(out, *call.part(lambda result: result[1:], env, args))

    function = jax.custom_jvp(lambda env, args: call.whole(env, args))
    function.defjvp(partial(_jvp_of_moving, differentiable), symbolic_zeros=True)
    return function(call.env, list(step.args))


def _custom_vmap(step: HandledEqn) -> Result:
    call = _CustomCall(step)
    if call.replaces or call.reaches_outer_handlers:
        # The rule sees whole batches, where the handler's values are for one lane.
        return call.whole(call.env, list(step.args))
    function = jax.custom_batching.custom_vmap(call.whole)

    @function.def_vmap
    def rule(size: int, batched: Any, env: Any, args: Any) -> Any:
        env_axes, arg_axes = jax.tree.map(lambda flag: 0 if flag else None, batched)
        out = jax.vmap(call.original, (arg_axes,), axis_size=size)(args)
        rest = partial(call.part, lambda result: result[1:])
        result = Result(out, *jax.vmap(rest, (env_axes, arg_axes), axis_size=size)(env, args))
        return result, jax.tree.map(lambda _: True, result)

    return function(call.env, list(step.args))


RULES.update(
    custom_jvp_call=partial(_custom_derivative, _by_jvp_rule),
    custom_vjp_call=partial(_custom_derivative, _by_vjp_rule),
    custom_linear_solve=partial(_custom_derivative, _by_linearity),
    linear_call=partial(_custom_derivative, _by_linearity),
    custom_vmap_call=_custom_vmap,
)
