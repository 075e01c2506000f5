"""Inverses and log-determinants, with Oryx's signatures and defaults."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

import gemsbok.inverse as native
from gemsbok._jaxpr import PyTree
from gemsbok.compat._absent import explain_missing

__all__ = ["ildj", "inverse", "inverse_and_ildj", "register_binary", "register_elementwise"]

Function = Callable[..., Any]


def inverse(f: Function, *trace_args: PyTree, reduce_ildj: bool = True) -> Function:
    """The function from `f`'s result to its arguments, on the principal branch of any fold.

    The result may come in any structure that has its leaves. Keyword arguments go to `f`.
    """
    return _lenient(native.inverse, f, trace_args)


def ildj(f: Function, *trace_args: PyTree, reduce_ildj: bool = True) -> Function:
    """The log-determinant of that inverse's Jacobian, or its terms if not `reduce_ildj`."""
    return _lenient(native.ildj, f, trace_args, reduce_ildj=reduce_ildj)


def inverse_and_ildj(f: Function, *trace_args: PyTree, reduce_ildj: bool = True) -> Function:
    """`inverse` and `ildj` together."""
    return _lenient(native.inverse_and_ildj, f, trace_args, reduce_ildj=reduce_ildj)


def _lenient(transform: Function, f: Function, examples: PyTree, **options: object) -> Function:
    def inverted(*ys: PyTree, **kwargs: object) -> Any:
        given: Any = jax.tree.structure(ys[0] if len(ys) == 1 else ys)

        def forward(*xs: PyTree) -> Any:
            out = f(*xs, **kwargs)
            leaves = jax.tree.leaves(out)
            return given.unflatten(leaves) if len(leaves) == given.num_leaves else out

        # Its signature says whether one tuple stands for several arguments.
        forward.__wrapped__ = functools.partial(f, **kwargs)  # type: ignore[attr-defined]
        return transform(forward, *examples, branch="principal", **options)(*ys)

    return inverted


def register_elementwise(prim: Primitive) -> Callable[[Function], None]:
    """`register_elementwise(prim)(f)` makes `f(y, **params)` the primitive's inverse."""

    def register(f: Function) -> None:
        def rule(y: PyTree, **params: object) -> tuple[Any, Any]:
            (y,) = jax.tree.leaves(y)  # a FlatPrimitive's one result is in a list
            x, slope = jax.jvp(functools.partial(f, **params), (y,), (jnp.ones_like(y),))
            return x, jnp.log(jnp.abs(slope))

        native.register_inverse(prim, rule)

    return register


def register_binary(prim: Primitive) -> Callable[[Function, Function], None]:
    """`register_binary(prim)(f_left, f_right)` gives rules for a known left or right operand.

    Each takes `(known, y, y_ildj)`, and returns the other operand and its log-det terms.
    """

    def rule(f: Function, y: PyTree, known: PyTree, **params: object) -> tuple[Any, Any]:
        (y,) = jax.tree.leaves(y)
        return f(known, y, jnp.zeros(jnp.shape(y), jnp.result_type(y, float)))

    def register(f_left: Function, f_right: Function) -> None:
        native.register_inverse(prim, functools.partial(rule, f_left), operand=1)
        native.register_inverse(prim, functools.partial(rule, f_right), operand=0)

    return register


__getattr__ = explain_missing(__name__, "InverseAndILDJ", "ildj_registry")
