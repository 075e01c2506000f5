"""Run a jaxpr one equation at a time, and rebuild its loops and branches around new bodies.

An interpreter is a function `step(eqn, inputs)` that gives an equation's results. This one
replaces each sine by a cosine, at any depth:

    def step(eqn, inputs):
        if eqn.primitive is lax.sin_p:
            return [jnp.cos(*inputs)]
        return map_bodies(eqn, inputs, lambda body, args: interpret(body, args, step))
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gemsbok._jaxpr.equations import Equation, Scan, While, bind, call_body, context_of

T = TypeVar("T")
Step = Callable[[JaxprEqn, list[Any]], Sequence[Any]]
Lift = Callable[[Any], object]  # gives a constant the form in which a step takes its inputs
RunBody = Callable[[ClosedJaxpr, list[T]], Sequence[T]]


def rebind(eqn: Equation, args: Sequence[object]) -> list[Any]:
    """The step that changes nothing."""
    return bind(eqn.primitive, args, eqn.params)


def walk(
    eqns: Iterable[JaxprEqn],
    env: dict[Var, Any],
    outputs: Sequence[Var | Literal],
    step: Step = rebind,
    constant: Lift = lambda x: x,
) -> list[Any]:
    """Give each equation its inputs in turn, and return the values of the outputs.

    The results are added to `env`. Each literal's value is passed through `constant`.
    """

    def read(atom: Var | Literal) -> object:
        return constant(atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in eqns:
        with context_of(eqn):
            results = step(eqn, [read(atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in outputs]


def interpret(
    body: ClosedJaxpr, args: Sequence[object], step: Step = rebind, constant: Lift = lambda x: x
) -> list[Any]:
    """`walk` through a whole jaxpr. Its constants are passed through `constant` too."""
    jaxpr, values = body.jaxpr, [*map(constant, body.consts), *args]
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    return walk(jaxpr.eqns, env, jaxpr.outvars, step, constant)


def map_bodies(eqn: Equation, args: Sequence[Any], run_body: RunBody[Any]) -> list[Any]:
    """Apply an equation, with `run_body(body, inputs)` in the place of each of its bodies.

    A scan, a while loop or a cond is built anew. A call is inlined, which loses a checkpoint or a
    custom derivative. Any other equation is applied as it is. So is a while loop that has been
    through vmap and has a test for each element, which `lax.while_loop` can't express.
    """
    name = eqn.primitive.name
    if name == "scan":
        scan = Scan.of(eqn.params)
        consts, carry, xs = scan.split_inputs(args)
        carry, ys = scan.loop(
            lambda c, x: scan.split_outputs(run_body(scan.body, [*consts, *c, *x])), carry, xs
        )
        return [*carry, *ys]
    if name == "while" and (loop := While.of(eqn.params)).has_one_test:
        for_test, for_body, carry = loop.split_inputs(args)
        return lax.while_loop(
            lambda c: run_body(loop.test, [*for_test, *c])[0],
            lambda c: list(run_body(loop.body, [*for_body, *c])),
            carry,
        )
    if name == "cond":
        arms = [partial(run_body, arm) for arm in eqn.params["branches"]]
        return list(lax.switch(args[0], arms, list(args[1:])))
    body = call_body(eqn.primitive, eqn.params)
    return rebind(eqn, args) if body is None else list(run_body(body, list(args)))


def unroll(
    scan: Scan,
    args: Sequence[T],
    run_body: RunBody[T],
    rows: Callable[[Any], Sequence[Any]] = lambda array: array,
    stack: Callable[[Sequence[Any]], Any] = jnp.stack,
) -> list[T]:
    """The results of a scan of one step or more, from a Python loop over `run_body(body, inputs)`.

    For values that aren't arrays, `rows` splits one along its first axis, and `stack` joins them.
    """
    consts, carry, xs = scan.split_inputs(args)
    columns, ys = list(map(rows, xs)), {}
    for t in sorted(range(scan.length), reverse=scan.reverse):
        inputs = [*consts, *carry, *(column[t] for column in columns)]
        carry, ys[t] = scan.split_outputs(run_body(scan.body, inputs))
    return [*carry, *map(stack, zip(*(ys[t] for t in range(scan.length)), strict=True))]
