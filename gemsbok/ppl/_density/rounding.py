"""Bound how far rounding may have moved a value that a program computed.

A point mass is recognised by comparing floats, and two runs of one program needn't give the same
float: the compiler may fuse a product with a sum in one of them. The size of a result says little
about its error, since `(100 + x) - 100` is small and has the error of a number near 100. So the
error is carried through the operations, to first order, beside the values.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._analysis import is_elementwise, is_real_float, primitive_info
from gemsbok._jaxpr import Graph, Node, Value, ancestors, evaluate, is_inexact, vary_only

_FUNCTION_ULPS = 4

# How far from an atom a value may lie, and still count as that atom.
Slack = Array | float


def rounding(value: ArrayLike) -> Slack:
    """A few units in the last place of a float."""
    value = jnp.asarray(value)
    return 4 * jnp.finfo(value.dtype).eps * _size(value) if is_inexact(value) else 0.0


def own_rounding(value: ArrayLike) -> Slack:
    """The same, but never so much that neighbouring integers meet."""
    return jnp.minimum(rounding(value), 1e-3) if is_inexact(value) else 0.0


def tolerance_of(
    value: Value,
    read: Callable[[Value], Array],
    given: Container[Value],
    given_errors: Mapping[Value, Array],
) -> Slack:
    """How far another run may be from `read(value)`, if given values have only those errors."""
    errors = dict(given_errors)
    for node in ancestors([value], given, _sources_of_error):
        if len(node.outputs) == 1 and _is_real(node.outputs[0]):
            args = [lax.stop_gradient(jnp.asarray(read(x))) for x in _sources_of_error(node)]
            if (error := _error_after(node, args, read, errors)) is not None:
                errors[node.outputs[0]] = error
    return errors.get(value, 0.0) + own_rounding(read(value))


def with_tolerance(
    function: Callable[..., Array], args: Sequence[Array], errors: Sequence[Array] = ()
) -> tuple[Array, Slack]:
    """A function's result, with no gradient, and its tolerance. The first args have the errors."""
    graph = Graph.of(jax.make_jaxpr(function)(*args))
    env = dict(zip(graph.inputs, map(lax.stop_gradient, args), strict=True))

    def read(value: Value) -> Array:
        return evaluate([value], env)[0]

    (result,), known = graph.outputs, dict(zip(graph.inputs, errors, strict=False))
    return lax.stop_gradient(read(result)), tolerance_of(result, read, graph.inputs, known)


def with_and_without_rewrites(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """A function's result as the compiler gives it, and with each operation done as written.

    Under jit, `(100 + x) - 100` becomes x, unless x is a constant. That may decide a tie.
    """
    x = lax.optimization_barrier(x)
    graph = Graph.of(jax.make_jaxpr(function)(x))
    env = {graph.inputs[0]: x}
    for node in ancestors(graph.outputs, env):
        results = node.apply(evaluate(node.inputs, env))
        env.update(zip(node.outputs, lax.optimization_barrier(results), strict=True))
    return function(x), evaluate(graph.outputs, env)[0]


def _is_real(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and is_real_float(value)


def _sources_of_error(node: Node) -> list[Value]:
    is_followed = is_elementwise(node) or primitive_info(node).rounding != "function"
    return node.inputs if is_followed and any(map(_is_real, node.outputs)) else []


def _size(x: Array) -> Array:
    size = jnp.abs(lax.stop_gradient(x))
    return jnp.where(jnp.isfinite(size), size, 0)


def _error_after(
    node: Node, args: list[Array], read: Callable[[Value], Array], errors: dict[Value, Array]
) -> Array | None:
    """The error of a node's result: its own rounding, and what it inherits. None means exact."""
    result = jnp.asarray(read(node.outputs[0]))
    eps = jnp.finfo(result.dtype).eps
    terms = [
        _inherited(node, args, place, errors[x])
        for place, x in enumerate(_sources_of_error(node))
        if x in errors
    ]
    rounding = primitive_info(node).rounding
    if rounding == "sum":
        size = _size(node.apply([jnp.abs(x) for x in args])[0])
        is_exact = reduce(jnp.logical_and, [_is_integer(x).all() for x in args])
        terms.append(jnp.where(is_exact, 0, _FUNCTION_ULPS * eps * size))
    elif rounding == "arithmetic":  # exact on integers that a float can hold
        is_exact = reduce(jnp.logical_and, map(_is_integer, [*args, result]))
        terms.append(jnp.where(is_exact, 0, eps * _size(result)))
    elif rounding == "function":
        terms.append(_FUNCTION_ULPS * eps * _size(result))
    return reduce(jnp.add, terms).astype(result.dtype) if terms else None


def _is_integer(x: Array) -> Array:
    return x == jnp.round(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.ones(x.shape, bool)


def _inherited(node: Node, args: Sequence[Array], place: int, error: Array) -> Array:
    """What the error of one operand adds to the result's."""
    if node.name in ("add", "add_any", "sub", "neg", "convert_element_type"):
        return jnp.broadcast_to(error, node.outputs[0].shape)
    point = [jnp.abs(x) for x in args] if primitive_info(node).rounding == "sum" else args
    varied = vary_only(lambda xs: node.apply(xs)[0], point, [place])
    try:
        return _size(jax.jvp(varied, (point[place],), (error,))[1])
    except (NotImplementedError, ValueError):  # JAX has no slope in this operand
        return jnp.zeros(node.outputs[0].shape, node.outputs[0].dtype)
