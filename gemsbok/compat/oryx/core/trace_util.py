"""Trace a function of pytrees."""

from collections.abc import Callable
from typing import Any

import jax

from gemsbok._jaxpr import PyTree

__all__ = ["get_shaped_aval", "stage", "trees"]


def get_shaped_aval(x: object) -> Any:
    """The type of an array, or of anything with a shape and a dtype."""
    return jax.make_jaxpr(lambda leaf: leaf)(x).in_avals[0]


def stage(f: Callable[..., PyTree], dynamic: bool = True) -> Callable[..., Any]:
    """Make `f` return `(jaxpr, (in_tree, out_tree))`. Keyword arguments aren't traced.

    Operations on constants are in the jaxpr, whatever `dynamic` is.
    """

    def staged(*args: PyTree, **kwargs: object) -> Any:
        jaxpr, out = jax.make_jaxpr(lambda *xs: f(*xs, **kwargs), return_shape=True)(*args)
        return jaxpr, (jax.tree.structure(args), jax.tree.structure(out))

    return staged


def trees(f: Callable[..., PyTree]) -> Callable[..., Any]:
    """Make `f` return the structures of its arguments and its result."""
    return lambda *args, **kwargs: stage(f)(*args, **kwargs)[1]
