"""Give the refs outside a discharged function the values that it left in them."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr.dependence import used_inputs
from gemsbok._jaxpr.equations import run, with_consts
from gemsbok._jaxpr.refs.discharge import Discharged
from gemsbok._jaxpr.types import PyTree, is_inexact


def write_refs(
    pure: Discharged,
    last_values: Sequence[jax.Array],
    values: Sequence[jax.Array],
    args: Sequence[jax.Array],
) -> None:
    """Write to the refs the `last_values` that `pure(values, args)` gave inside a custom_vjp.

    A custom_vjp gives each of its results a derivative, and JAX refuses to write such a value to
    a ref that has none. So a value keeps its derivative only if the jaxpr would have given it one.
    """
    targets, inputs = [*pure.refs, *args], [*pure.jaxpr.consts, *values, *args]
    first = len(pure.jaxpr.out_avals) - len(pure.writes)
    for output, (place, value) in enumerate(zip(pure.writes, last_values, strict=True), first):
        sources = _differentiable_in(pure.jaxpr, output, inputs)
        targets[place][...] = _moving_with(value, sources)


def _differentiable_in(jaxpr: ClosedJaxpr, output: int, inputs: Sequence[jax.Array]) -> list[Any]:
    """The tracers, among a jaxpr's constants and arguments, whose tangents reach an output."""
    places = [i for i, x in enumerate(inputs) if isinstance(x, jax.core.Tracer) and is_inexact(x)]
    if not (places and is_inexact(jaxpr.out_avals[output])):
        return []

    def result(*moving: jax.Array) -> Any:
        given, count = dict(zip(places, moving, strict=True)), len(jaxpr.consts)
        full = [given.get(i, x) for i, x in enumerate(inputs)]
        return run(with_consts(jaxpr, full[:count]), *full[count:])[output]

    point = [inputs[i] for i in places]
    tangent = jax.make_jaxpr(lambda *tangents: jax.linearize(result, *point)[1](*tangents))(*point)
    return list(itertools.compress(point, used_inputs(tangent, [True])))


@jax.custom_jvp
def _moving_with(value: jax.Array, sources: list[jax.Array]) -> jax.Array:
    """The value, with a tangent only if one of the sources has one."""
    return value


@partial(_moving_with.defjvp, symbolic_zeros=True)
def _(primals: PyTree, tangents: PyTree) -> Any:
    if all(type(tangent) is SymbolicZero for tangent in tangents[1]):
        return lax.stop_gradient(primals[0]), SymbolicZero(jax.typeof(primals[0]).to_tangent_aval())
    return _moving_with(*primals), tangents[0]
