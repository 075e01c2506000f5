"""Functions with an inverse of the user's, given by rules in Oryx's form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import gemsbok.inverse as native
from gemsbok._errors import NonInvertibleError
from gemsbok._jaxpr import PyTree
from gemsbok.compat._partial_rule import partial_rule
from gemsbok.inverse._internal import autodiff_terms, name_of, traced_call

__all__ = ["CustomInverse", "NonInvertibleError", "custom_inverse"]

Function = Callable[..., Any]


class CustomInverse:
    """A function whose inverse is derived from its body, until it is given a rule."""

    def __init__(self, func: Function) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func = func
        self._apply: Function = lambda f, *args: f(*args)

    def __call__(self, *args: PyTree, **kwargs: object) -> Any:
        f = functools.wraps(self.func, updated=())(functools.partial(self.func, **kwargs))
        return self._apply(f, *args) if args else f()

    def def_inverse_unary(
        self, f_inv: Function | None = None, f_ildj: Function | None = None
    ) -> None:
        """Give `f_inv(y)`, `f_ildj(y)` or both. One left out is derived.

        `f_ildj` returns one term for each element. Fewer could be totals or stand for each
        element, so the log-det is then derived too.
        """
        self._apply = functools.partial(_call_unary, f_inv, f_ildj)

    def def_inverse_and_ildj(self, f_ildj: Function) -> None:
        """Give `f_ildj(invals, outvals, out_ildjs) -> (new_invals, new_ildjs)`.

        An unknown input is None. The rule leaves None, or raises `NonInvertibleError`, where it
        can't recover one. `out_ildjs` holds zeros: other steps' terms are added afterwards.
        """

        def apply(f: Function, *args: PyTree) -> Any:
            call = traced_call(self, f, args, {})
            return f(*args) if call is None else call.finish(partial_rule(f_ildj, call, name_of(f)))

        self._apply = apply


def custom_inverse(f: Function) -> CustomInverse:
    """Let a function be given an inverse, by `def_inverse_unary` or `def_inverse_and_ildj`."""
    return CustomInverse(f)


def _call_unary(
    f_inv: Function | None, f_ildj: Function | None, f: Function, x: PyTree, *rest: PyTree
) -> Any:
    def terms(y: PyTree, *rest: PyTree) -> Any:
        assert f_ildj is not None
        given = f_ildj(y, *rest)
        if _size(given) >= _size(x) or _size(x) != _size(y):
            return given
        types = jax.eval_shape(lambda: x)
        back = f_inv or (lambda y, *rest: native.inverse(lambda x: f(x, *rest), types)(y))
        ys, structure = jax.tree.flatten(y)

        def recover(ys: list[Array]) -> list[Array]:
            return jax.tree.leaves(back(jax.tree.unflatten(structure, ys), *rest))

        return autodiff_terms(recover, ys, jax.tree.leaves(types), name_of(f))

    marked = native.custom_inverse(f)
    if f_inv or f_ildj:
        marked.def_inverse_unary(f_inv, terms if f_ildj else None)
    return marked(x, *rest)


def _size(tree: PyTree) -> int:
    return sum(map(jnp.size, jax.tree.leaves(tree)))
