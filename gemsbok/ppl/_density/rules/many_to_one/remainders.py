"""`//` and `%` of a count or of a continuous draw, by a known positive period."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Node, Value, evaluate, is_inexact, match, reference
from gemsbok.ppl._density.derive import Deriver, Rule, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Subgraph, names
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.paths import is_summable
from gemsbok.ppl._density.recovery import Found
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.many_to_one.binning import Binned
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span, real
from gemsbok.ppl._tfp.log_arithmetic import log_sum

T = TypeVar("T")

_FUNCTIONS = {"remainder": jnp.remainder, "floor_divide": jnp.floor_divide}
_BLOCK = 16  # turns that are added up at once
_MOST_BLOCKS = 64
_SEARCH_STEPS = 21  # the turns that matter are looked for within 2**20 of zero
_MOST_LISTED = 256
_FINEST = 2**10  # a period that is a whole number of these parts has exact multiples


class Division(NamedTuple):
    """A call of `jnp.remainder` or `jnp.floor_divide`, whose body is `graph`."""

    node: Node
    graph: Graph
    divisor: Value

    @classmethod
    def of(cls, node: Node) -> "Division | None":
        """The node as a division, if its body is that of the function that it is named after."""
        name = node.params.get("name") if node.name == "jit" else None
        if name not in _FUNCTIONS or len(node.inputs) != 2 or len(node.outputs) != 1:
            return None
        graph, dtype = Graph.of(node.params["jaxpr"]).pruned(), node.outputs[0].dtype
        found = match(_pattern(name, dtype, jax.config.jax_enable_x64), graph.outputs[0])
        if found is None or found[1] in graph.downstream(graph.inputs[:1]):
            return None
        cast = found[0].node
        is_widened = cast is not None and cast.name == "convert_element_type"
        is_widened = is_widened and jnp.promote_types(graph.inputs[0].dtype, dtype) == dtype
        dividend = cast.inputs[0] if cast is not None and is_widened else found[0]
        return cls(node, graph, found[1]) if dividend is graph.inputs[0] else None

    def period(self, env: Env) -> Array:
        return evaluate([self.divisor], {self.graph.inputs[1]: env[self.node.inputs[1]]})[0]


@functools.cache
def _pattern(name: str, dtype: np.dtype, x64: bool) -> Graph:
    return reference(_FUNCTIONS[name], *[jax.ShapeDtypeStruct((2,), dtype)] * 2)


Period = Callable[[Env], Array]


def _checked(period: Array, base: Law) -> tuple[Array, Array]:
    """The period as floats, and where it is usable. Rounding mustn't move an atom across a turn."""
    period = real(period)
    is_usable = (period > 0) & jnp.isfinite(period)
    if base.has_atoms:
        is_usable &= period * _FINEST % 1 == 0
    return jnp.where(is_usable, period, 1), is_usable


def _is_exact(x: Array, base: Law) -> Array | bool:
    """Whether floats near x are fine enough to tell the base's atoms apart."""
    return jnp.abs(x) < 1 / jnp.finfo(x.dtype).eps if base.has_atoms else True


class Quotient(Binned):
    """The number of whole periods in a value."""

    def __init__(self, subgraph: Subgraph, base: Law, period: Period) -> None:
        def spans(env: Env, y: Array) -> list[Span]:
            size = _checked(period(env), base)[0]
            return [Span(y * size, (y + 1) * size, True, False)]

        (low, high), self.period = base.support.bounds, period
        least, most = subgraph.context.info.range(subgraph.last_node.inputs[1])
        if least > 0 and most < math.inf:
            low, high = min(low / least, low / most), max(high / least, high / most)
        else:
            low, high = 0.0 if low >= 0 else -math.inf, math.inf
        super().__init__(subgraph, base, "rounded", spans, (np.floor(low), np.floor(high)))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        period, is_usable = _checked(self.period(env), self.base)
        is_exact = _is_exact(jnp.where(jnp.isinf(ys[0]), 0, ys[0]) * period, self.base)
        return super().score(env, ys, slack).unless(~(is_usable & is_exact))

    def mass(self, env: Env, span: Span) -> Array:
        return jnp.where(_checked(self.period(env), self.base)[1], super().mass(env, span), np.nan)


class _Turns(NamedTuple):
    """The turns to add up: `blocks` blocks of them, which begin at `first` for each element."""

    period: Array
    is_usable: Array
    first: Array
    blocks: Array | int
    outside: Array | float  # the log of a bound on the mass in all other turns

    def fold(self, step: Callable[[T, Array, Array], T], start: T) -> T:
        """Call `step(state, block, starts)` on each block, with the starts of its turns."""

        def on_block(state: T, block: Array) -> T:
            turns = _BLOCK * block + jnp.arange(_BLOCK).reshape(-1, *[1] * self.first.ndim)
            return step(state, block, (self.first + turns).astype(self.period.dtype) * self.period)

        @jax.checkpoint
        def if_needed(state: T, block: Array) -> tuple[T, None]:
            return lax.cond(
                block < self.blocks, on_block, lambda state, _: state, state, block
            ), None

        if isinstance(self.blocks, int) and self.blocks == 1:
            return on_block(start, jnp.asarray(0))
        count = self.blocks if isinstance(self.blocks, int) else _MOST_BLOCKS
        return lax.scan(if_needed, start, jnp.arange(count))[0]


class Wrapped(Law):
    """A value less its whole periods. Its density is the sum of the base's over all *turns*.

    An unbounded base has endless turns. Those that hold all but a sliver of its mass are added
    up, and the score is NaN unless the mass in the others is lost in the sum's rounding.
    """

    how = "turns added"

    def __init__(self, subgraph: Subgraph, base: Law, period: Period) -> None:
        super().__init__(subgraph, base)
        self.base, self.period, self.cell_ndims = base, period, base.cell_ndims
        node, (low, high) = subgraph.last_node, base.support.bounds
        least, most = subgraph.context.info.range(node.inputs[1])
        self.fixed: tuple[int, int] | None = None  # the first turn, and how many blocks
        if least == most and (high - low) / least < _BLOCK * _MOST_BLOCKS - 2:
            first = math.floor(low / least)
            self.fixed = first, (math.floor(high / least) - first) // _BLOCK + 1
        else:
            with_mass(base, node)
        self.has_mass, self.cost = base.has_mass, _BLOCK * base.cost
        is_whole = not is_inexact(node.outputs[0]) or (least == most and least % 1 == 0)
        is_integer = base.support.is_integer and is_whole
        values = np.arange(int(most)) if is_integer and 0 < most <= _MOST_LISTED else None
        bounds = 0.0, max(most - is_integer, 0.0)
        self.support = LawSupport(base.support.measure, bounds, is_integer, values)

    def _turns(self, env: Env) -> _Turns:
        period, is_usable = _checked(self.period(env), self.base)
        period = period.astype(jnp.result_type(self.outputs[0].dtype, period.dtype))
        if self.fixed is not None:
            start, count = self.fixed
            return _Turns(period, is_usable, jnp.full(self.shape, start), count, -np.inf)

        def tails(below: Array, above: Array) -> list[Array]:
            low, high = (turn.astype(period.dtype) * period for turn in (below, above))
            spans = Span(high=low, has_high=False), Span(low=high)
            return [lax.stop_gradient(self.base.mass(env.with_(), span)) for span in spans]

        def narrow(step: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            stride, (low, high) = 2 ** (_SEARCH_STEPS - 1 - step), ends
            below, above = (tail < sliver for tail in tails(low + stride, high - stride))
            return jnp.where(below, low + stride, low), jnp.where(above, high - stride, high)

        sliver = 1.5 * np.log(float(jnp.finfo(period.dtype).eps))
        far = jnp.full(self.shape, 2 ** (_SEARCH_STEPS - 1))
        low, high = lax.fori_loop(0, _SEARCH_STEPS, narrow, (-far, far))
        blocks = jnp.clip((jnp.max(high - low, initial=0) + 3) // _BLOCK + 1, 1, _MOST_BLOCKS)
        first = (low + high - _BLOCK * blocks) // 2
        # In a falling tail, the density in one turn is at most the mean density in the one before.
        outside = log_sum(tails(first + 1, first + _BLOCK * blocks - 1))
        return _Turns(period, is_usable, first, blocks, outside)

    def _total(self, turns: _Turns, term: Callable[[Array], Array], unit: Array | float) -> Array:
        """The sum of `term(start)` over the turns, or NaN. `unit` makes a mass of a term."""

        def add(total: Array, _: Array, starts: Array) -> Array:
            terms = jax.vmap(lambda start: jnp.broadcast_to(term(start), self.shape))(starts)
            return log_sum([total, log_sum(terms).astype(total.dtype)])

        total = turns.fold(add, jnp.full(self.shape, -np.inf, turns.period.dtype))
        log_eps = np.log(float(jnp.finfo(total.dtype).eps))
        allowed = jnp.where(total == -np.inf, 1.5 * log_eps + 1, total + jnp.log(unit) + log_eps)
        last = jnp.maximum(abs(turns.first), abs(turns.first + _BLOCK * turns.blocks))
        is_known = turns.is_usable & _is_exact(last.astype(total.dtype) * turns.period, self.base)
        return jnp.where(is_known & (turns.outside <= allowed), total, np.nan)

    def _inside(self, y: Array, turns: _Turns, slack: Slack) -> tuple[Array, Array]:
        """The value, or a harmless one where it is impossible, and where it is possible."""
        y = jnp.broadcast_to(y, self.shape).astype(turns.period.dtype)
        if not self.has_atoms:  # a value just below zero wraps to the period itself
            is_possible = (y >= 0) & (y <= turns.period)
            return jnp.where(is_possible, y, turns.period / 2), is_possible
        atom = jnp.round(y * _FINEST) / _FINEST
        is_possible = (abs(y - atom) <= slack) & (atom >= 0) & (atom < turns.period)
        return jnp.where(is_possible, atom, 0), is_possible

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        turns = self._turns(env)
        y, is_possible = self._inside(ys[0], turns, slack)
        unit = 1.0 if self.has_atoms else turns.period
        logp = self._total(
            turns, lambda start: self.base.score(env.with_(), [y + start]).logp, unit
        )
        return Score(logp, 0 if self.has_atoms else 1).only(is_possible | ~turns.is_usable)

    def mass(self, env: Env, span: Span) -> Array:
        if self.support.values is not None:
            return super().mass(env, span)
        turns = self._turns(env)
        span = span & Span(jnp.zeros_like(turns.period), turns.period, True, False)

        def term(start: Array) -> Array:
            low, high = (start + jnp.asarray(end) for end in span[:2])
            return self.base.mass(env.with_(), span._replace(low=low, high=high))

        return self._total(turns, term, 1.0)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        """Pick a turn by its share, as the one with the largest score plus Gumbel noise."""
        turns, (first, second) = self._turns(env), jax.random.split(key)
        y, _ = self._inside(given.ys[0], turns, given.slack)

        def best(state: tuple[Array, Array], block: Array, starts: Array) -> tuple[Array, Array]:
            scores = jax.vmap(lambda x: self.base.score(env.with_(), [x]).logp)(y + starts)
            noise = jax.random.gumbel(jax.random.fold_in(first, block), starts.shape, y.dtype)
            noisy = scores.astype(y.dtype) + noise
            x = y + jnp.take_along_axis(starts, noisy.argmax(0)[None], 0)[0]
            return jnp.maximum(state[0], noisy.max(0)), jnp.where(
                noisy.max(0) > state[0], x, state[1]
            )

        _, x = turns.fold(best, (jnp.full_like(y, -np.inf), y))
        return self.base.recover(env, second, given.instead(x))


def _divides(node: Node, subgraph: Subgraph) -> bool:
    return node.name == "rem" or (node.name == "jit" and node.params["name"] in _FUNCTIONS)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node, division = subgraph.last_node, Division.of(subgraph.last_node)
    if (division is None and node.name != "rem") or subgraph.operand is not node.inputs[0]:
        return None
    x, divisor = node.inputs
    if subgraph.is_random(divisor) or x.shape != node.outputs[0].shape or is_summable(subgraph):
        return None
    base, known = deriver.law_of(subgraph, x), subgraph.context.info.static(divisor)
    # `rem` keeps the sign of its operand, and so is `%` only where that isn't negative.
    if not base.is_elementwise or (division is None and base.support.bounds[0] < 0):
        return None
    is_quotient = node.params.get("name") == "floor_divide"
    is_uneven = known is not None and base.has_atoms and np.any(known * float(_FINEST) % 1)
    has_odd_atoms = base.has_atoms and not base.support.is_integer and not is_quotient
    if is_uneven or has_odd_atoms or (known is not None and not np.all(known > 0)):
        raise NoDensityError(
            f"`{node.params.get('name', node.name)}` at {node.location} divides {names([base])}. "
            "That is derived for a positive divisor, and for a continuous draw or a count, whose "
            "divisor must be a whole number or a binary fraction. Return the value before it."
        )
    period: Period = division.period if division else lambda env: env[divisor]
    if is_quotient:
        return Quotient(subgraph, with_mass(base, node), period)
    return Wrapped(subgraph, base, period)


DIVIDED = Rule(_find, ends_in=_divides, is_lossy=True)
