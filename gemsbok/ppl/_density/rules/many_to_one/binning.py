"""Operations that give one integer for a span of values: comparisons, rounding and searches."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import Interval
from gemsbok._jaxpr import Node, Value, is_inexact, is_same_jit
from gemsbok.ppl._density.conditions import FLIPPED, LOGIC, conditions
from gemsbok.ppl._density.derive import Deriver, Rule, named, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Subgraph
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.paths import is_summable
from gemsbok.ppl._density.recovery import Found
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.elementwise_chains import mapped
from gemsbok.ppl._density.scores import Score, total_mass
from gemsbok.ppl._density.spans import End, Span, real, sides, signed
from gemsbok.ppl._tfp.support import Measure

_MOST_LISTED = 2**12


@dataclass(eq=False)
class Binned(Law):
    """Integers, each of which has the mass of some spans of another law.

    `spans(env, y)` gives the spans that map to y. If `rises`, there is just one for each integer,
    and they come in the integers' order.
    """

    subgraph: Subgraph
    base: Law
    how: str = field()
    spans: Callable[[Env, Array], Sequence[Span]]
    bounds: Interval
    rises: bool = True

    def __post_init__(self) -> None:
        super().__init__(self.subgraph, self.base)
        low, high = self.bounds
        is_few = high - low < _MOST_LISTED
        values = np.arange(math.floor(low), math.ceil(high) + 1) if is_few else None
        self.support = LawSupport(Measure.DISCRETE, self.bounds, True, values)
        self.cell_ndims, self.has_mass = self.base.cell_ndims, True

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        y = jnp.round(real(ys[0]))
        possible = (jnp.abs(real(ys[0]) - y) <= slack) & Span(*self.bounds).contains(y)
        masses = [self.base.mass(env, span) for span in self.spans(env, y)]
        return Score(total_mass(masses), 0).only(possible)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        first, second = jax.random.split(key)
        x = self.base.draw_within(env, first, self.spans(env, jnp.round(real(given.ys[0]))))
        return self.base.recover(env, second, given.instead(x))

    def mass(self, env: Env, span: Span) -> Array:
        if not self.rises:
            return super().mass(env, span)
        (least, most), (first, last), ends = self.bounds, span.integer_ends(), Span()

        def unless_beyond(y: Array, end: End) -> Array:
            return jnp.where(y > most, np.inf, jnp.where(y < least, -np.inf, jnp.asarray(end)))

        if first is not None:
            (start,) = self.spans(env, jnp.clip(first, least, most))
            ends = ends._replace(low=unless_beyond(first, start.low), has_low=start.has_low)
        if last is not None:
            (stop,) = self.spans(env, jnp.clip(last, least, most))
            ends = ends._replace(high=unless_beyond(last, stop.high), has_high=stop.has_high)
        return self.base.mass(env, ends)


def _thresholded(subgraph: Subgraph, base: Law, comparison: str, bound: Value | None) -> Law:
    def spans(env: Env, y: Array) -> Sequence[Span]:
        return sides(comparison, 0.0 if bound is None else signed(env[bound]), y == 1)

    base = with_mass(base, subgraph.last_node)
    return Binned(subgraph, base, "thresholded", spans, (0, 1), rises=False)


def _compared(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node, x = subgraph.last_node, subgraph.operand
    first, second = node.inputs
    if first is second:
        return None
    if x is not None:
        comparison, bound = (node.name, second) if x is first else (FLIPPED[node.name], first)
        return _thresholded(subgraph, deriver.law_of(subgraph, x), comparison, bound)
    if not (all(map(subgraph.is_random, node.inputs)) and is_inexact(first)):
        return None
    # Two random values compare as their difference does with zero.
    gap = Value(first.aval.update(shape=node.outputs[0].shape))
    steps = [*subgraph.steps[:-1], Node(lax.sub_p, {}, node.inputs, [gap], node.location)]
    base = deriver.law_of(Subgraph(subgraph.context, steps, [gap]), gap)
    return _thresholded(subgraph, base, node.name, None)


def _combined(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    """Several comparisons of one value, as in `(x > low) & (x < high)`."""
    condition = next(conditions(subgraph, subgraph.outputs[0]), None)
    if condition is None or is_summable(subgraph):
        return None

    def spans(env: Env, y: Array) -> Sequence[Span]:
        return [
            span.only(y == holds) for holds in (False, True) for span in condition.spans(holds, env)
        ]

    base = with_mass(deriver.law_of(subgraph, condition.x), subgraph.last_node)
    return Binned(subgraph, base, "thresholded", spans, (0, 1), rises=False)


def _combines_flags(node: Node, subgraph: Subgraph) -> bool:
    return node.name in LOGIC and node.outputs[0].dtype == bool


def _rounds(node: Node, subgraph: Subgraph) -> bool:
    if node.name == "convert_element_type":
        (before,), (after,) = node.inputs, node.outputs
        return not is_inexact(after) and (is_inexact(before) or after.dtype == bool != before.dtype)
    return node.name in (*_ROUNDINGS, "sign")


def _rounded(subgraph: Subgraph, deriver: Deriver) -> Law:
    node, dtype = subgraph.last_node, subgraph.outputs[0].dtype
    base = deriver.law_of(subgraph, node.inputs[0])
    if dtype == np.bool_:
        return _thresholded(subgraph, base, "ne", None)
    if node.name == "sign":
        base = with_mass(base, node)
        return Binned(subgraph, base, "thresholded", lambda _, y: [_sign(y)], (-1, 1))
    if base.support.is_integer and base.is_elementwise:
        unchanged = mapped(subgraph, base, lambda _, x: x)
        unchanged.how, unchanged.support = "", base.support
        return unchanged
    low, high = np.floor(base.support.bounds[0]), np.ceil(base.support.bounds[1])
    span = _ROUNDINGS.get(node.name) or partial(_cast, dtype)
    if node.name == "round" and node.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        span = lambda y: Span(y - 0.5, y + 0.5, y > 0, y < 0)  # noqa: E731
    if node.name == "convert_element_type":
        low, high = np.clip([low, high], float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))
    bounds = float(low), float(high)
    return Binned(subgraph, with_mass(base, node), "rounded", lambda _, y: [span(y)], bounds)


def _sign(y: Array) -> Span:
    return Span(jnp.where(y < 0, -np.inf, 0.0), jnp.where(y > 0, np.inf, 0.0), y == 0, y == 0)


def _cast(dtype: np.dtype, y: Array) -> Span:
    """A cast drops the fraction, and saturates."""
    limits = jnp.iinfo(dtype)
    low = jnp.where(y <= float(limits.min), -np.inf, y - (y <= 0))
    return Span(low, jnp.where(y >= float(limits.max), np.inf, y + (y >= 0)), y > 0, y < 0)


_ROUNDINGS: dict[str, Callable[[Array], Span]] = {
    "floor": lambda y: Span(y, y + 1, True, False),
    "ceil": lambda y: Span(y - 1, y, False, True),
    "round": lambda y: Span(y - 0.5, y + 0.5, y % 2 == 0, y % 2 == 0),
}


def _search_side(node: Node) -> str | None:
    """The side, if the node is searchsorted in one table or in one for each leading index."""
    if node.name != "jit" or node.params["name"] != "searchsorted" or len(node.inputs) != 2:
        return None
    table, sought = (len(value.shape) for value in node.inputs)
    for side in ("left", "right"):
        function: Callable[..., Array] = functools.partial(jnp.searchsorted, side=side)
        for _ in range(table - 1):
            function = jax.vmap(function)
        for _ in range(sought - table + 2):
            if is_same_jit(function, node.params["jaxpr"]):
                return side
            function = jax.vmap(function, (None, 0))
    return None


def _searched(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node = subgraph.last_node
    if (side := _search_side(node)) is None or subgraph.operand is not node.inputs[1]:
        return None
    table, base = node.inputs[0], with_mass(deriver.law_of(subgraph, node.inputs[1]), node)

    def spans(env: Env, y: Array) -> Sequence[Span]:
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

    return _Searched(subgraph, base, "binned", spans, (0, table.shape[-1]))


class _Searched(Binned):
    """The search is a loop, which hides that each element is looked up by itself."""

    def axis_of(self, value: Value, axis: int) -> int | None:
        is_table = value is self.subgraph.last_node.inputs[0]
        return None if is_table else self.parts[0].axis_of(value, axis)


COMPARED = Rule(_compared, ends_in=named(*FLIPPED), is_lossy=True)
COMBINED = Rule(_combined, ends_in=_combines_flags, is_lossy=True)
ROUNDED = Rule(_rounded, ends_in=_rounds, is_lossy=True)
SEARCHED = Rule(_searched, lambda node, _: node.params.get("name") == "searchsorted", is_lossy=True)
