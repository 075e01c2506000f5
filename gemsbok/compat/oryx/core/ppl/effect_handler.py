"""Handlers for JAX's primitives, with rules written for the JAX that Oryx ran on."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import gemsbok.effects as native
from gemsbok._jaxpr import is_array

__all__ = ["make_effect_handler"]

Function = Callable[..., Any]


def make_effect_handler(handlers: Mapping[Any, Function]) -> Callable[[Function], Function]:
    """A transformation that runs rules in place of primitives: `(state, *args) -> (out, state)`.

    A rule has that form too, and needn't accept a parameter whose value is None.
    """
    native.make_effect_handler(handlers)  # which checks them
    handle = native.make_effect_handler({key: _tolerant(rule) for key, rule in handlers.items()})

    def transform(f: Function) -> Function:
        # Arithmetic on Python's numbers would bind no primitive.
        return handle(lambda *args, **kwargs: f(*jax.tree.map(_as_array, args), **kwargs))

    return transform


def _as_array(leaf: object) -> Any:
    return jnp.asarray(leaf) if is_array(leaf) else leaf


def _tolerant(rule: Function) -> Function:
    """Primitives gain optional parameters, such as the `accuracy` of exp, that old rules lack."""
    accepted = inspect.signature(rule).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return rule
    return lambda *args, **params: rule(
        *args, **{name: x for name, x in params.items() if name in accepted or x is not None}
    )
