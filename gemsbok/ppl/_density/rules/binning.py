"""Which values each operation that rounds or compares maps to a given whole number."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._jaxpr import Node, Value, is_inexact, is_same_jit
from gemsbok.ppl._density.law import Env, Law, Subgraph
from gemsbok.ppl._density.rules.extremes import Binned
from gemsbok.ppl._density.scores import Span, infinity_like, real, signed

FLIPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def sides(comparison: str, bound: Any, holds: Any) -> list[Span]:
    """Where `x <comparison> bound` holds, or where it doesn't."""
    endless = infinity_like(bound)
    if comparison in ("eq", "ne"):
        equal = holds == (comparison == "eq")
        below = Span(jnp.where(equal, bound, -endless), bound, True, equal)
        return [below, Span(jnp.where(equal, endless, bound), None, False)]
    is_below = holds == (comparison in ("lt", "le"))
    is_closed = holds == (comparison in ("le", "ge"))
    ends = jnp.where(is_below, -endless, bound), jnp.where(is_below, bound, endless)
    return [Span(*ends, is_closed, is_closed)]


def compared(region: Subgraph, base: Law, comparison: str, bound: Value | None) -> Law:
    def spans(env: Env, y: Any) -> Sequence[Span]:
        return sides(comparison, 0.0 if bound is None else signed(env[bound]), y == 1)

    return Binned(region, base, "thresholded", spans, (0, 1), rises=False)


def rounded(region: Subgraph, base: Law, node: Node) -> Law:
    low, high = base.bounds
    bounds = (
        low if math.isinf(low) else math.floor(low),
        high if math.isinf(high) else math.ceil(high),
    )
    if node.name == "sign":
        return Binned(region, base, "thresholded", lambda _, y: [_sign(y)], (-1, 1))
    span = _ROUNDINGS.get(node.name) or functools.partial(_cast, node.outputs[0].dtype)
    if node.name == "round" and node.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        span = lambda y: Span(y - 0.5, y + 0.5, y > 0, y < 0)  # noqa: E731
    if node.name == "convert_element_type":
        limits = jnp.iinfo(node.outputs[0].dtype)
        bounds = tuple(float(np.clip(end, limits.min, limits.max)) for end in bounds)  # type: ignore[assignment]
    return Binned(region, base, "rounded", lambda _, y: [span(y)], bounds)


def _sign(y: Any) -> Span:
    return Span(jnp.where(y < 0, -np.inf, 0.0), jnp.where(y > 0, np.inf, 0.0), y == 0, y == 0)


def _cast(dtype: Any, y: Any) -> Span:
    """A cast drops the fraction, and saturates."""
    limits = jnp.iinfo(dtype)
    low = jnp.where(y <= float(limits.min), -np.inf, y - (y <= 0))
    return Span(low, jnp.where(y >= float(limits.max), np.inf, y + (y >= 0)), y > 0, y < 0)


_ROUNDINGS: dict[str, Callable[[Any], Span]] = {
    "floor": lambda y: Span(y, y + 1, True, False),
    "ceil": lambda y: Span(y - 1, y, False, True),
    "round": lambda y: Span(y - 0.5, y + 0.5, y % 2 == 0, y % 2 == 0),
}


def search_side(node: Node) -> str | None:
    """The side, if the node is searchsorted in one table or in one for each leading index."""
    if node.name != "jit" or node.params["name"] != "searchsorted" or len(node.inputs) != 2:
        return None
    table, sought = (len(value.shape) for value in node.inputs)
    for side in ("left", "right"):
        function: Any = functools.partial(jnp.searchsorted, side=side)
        for _ in range(table - 1):
            function = jax.vmap(function)
        for _ in range(sought - table + 2):
            if is_same_jit(function, node.params["jaxpr"]):
                return side
            function = jax.vmap(function, (None, 0))
    return None


def searched(region: Subgraph, base: Law, table: Value, side: str) -> Law:
    def spans(env: Env, y: Any) -> Sequence[Span]:
        edges = real(env[table])
        is_sorted = (jnp.diff(edges) >= 0).all(-1, keepdims=True)
        is_exact = is_inexact(table) or jnp.abs(edges) < 2 / jnp.finfo(edges.dtype).eps
        edges = jnp.where(is_sorted & is_exact, edges, np.nan)
        widths = [(0, 0)] * (edges.ndim - 1) + [(1, 1)]
        edges = jnp.pad(edges, widths, constant_values=(-np.inf, np.inf))
        edges = jnp.expand_dims(edges, range(edges.ndim - 1, len(base.shape)))
        index = jnp.clip(jnp.broadcast_to(y, base.shape), 0, table.shape[-1]).astype(int)[..., None]
        low, high = (jnp.take_along_axis(edges, index + step, -1)[..., 0] for step in (0, 1))
        return [Span(low, high, side == "right", side == "left")]

    return Binned(region, base, "binned", spans, (0, table.shape[-1]))
