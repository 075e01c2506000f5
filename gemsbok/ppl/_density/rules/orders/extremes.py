"""The largest or smallest of independent values, and censoring at a bound."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gemsbok.ppl._density.derive import Deriver, Rule, named, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Constant, Law, LawSupport, Subgraph
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.recovery import Found, merged, pick
from gemsbok.ppl._density.rounding import Slack, own_rounding
from gemsbok.ppl._density.scores import Score, marginalise
from gemsbok.ppl._density.spans import Flag, Span, infinity_like, signed
from gemsbok.ppl._tfp.log_arithmetic import log_sum

_SIGNS = {"max": 1, "reduce_max": 1, "reduce_or": 1, "min": -1, "reduce_min": -1, "reduce_and": -1}


class Extreme(Law):
    """The largest (sign 1) or smallest (-1) of several laws, or of one law along some axes.

    The value y comes from the first *contender* that reaches it. So its density is a sum over the
    contenders: this one is y, those before it fall short, and those after it don't pass y.
    """

    has_mass = True

    def __init__(
        self, subgraph: Subgraph, parts: Sequence[Law], axes: Sequence[int], sign: int
    ) -> None:
        super().__init__(subgraph, *parts)
        self.axes, self.sign, self.cell_ndims = tuple(axes), sign, len(self.shape)
        self.how, pick = ("largest of", max) if sign > 0 else ("smallest of", min)
        lows, highs = zip(*(part.support.bounds for part in parts), strict=True)
        self.support = replace(LawSupport.union(parts), bounds=(pick(lows), pick(highs)))

    def _spread(self, array: ArrayLike) -> Array:
        """An array of the result's shape, for each contender."""
        expanded = jnp.expand_dims(jnp.broadcast_to(array, self.shape), self.axes)
        return jnp.broadcast_to(expanded, self.parts[0].shape if self.axes else self.shape)

    def _lined_up(self, arrays: Sequence[ArrayLike]) -> Array:
        """One row for each contender, from one array for each part."""
        if not self.axes:
            return jnp.stack([jnp.broadcast_to(x, self.shape) for x in arrays])
        array = jnp.broadcast_to(arrays[0], self.parts[0].shape)
        return jnp.moveaxis(array, self.axes, range(len(self.axes))).reshape(-1, *self.shape)

    def _upright(self, span: Span) -> Span:
        """The code below is for the largest, and sees the smallest in a mirror."""
        return span if self.sign > 0 else span.mirrored

    def _masses(self, env: Env, span: Span) -> Array:
        span = self._upright(span).mapped(self._spread)
        return self._lined_up([part.mass(env, span) for part in self.parts])

    def _up_to(self, env: Env, part: Law, y: Array, slack: Slack | None, has_y: Flag) -> Span:
        """The values of a part that don't pass y. With a slack, an atom near y is at it."""
        span = Span(high=self.sign * y, has_high=has_y)
        if slack is not None and part.has_atoms:
            bounds = (each.outputs[0] for each in self.parts if isinstance(each, Constant))
            span = span.loosened(sum(map(env.tolerance, bounds), slack + own_rounding(y)))
        return self._upright(span)

    def _masses_up_to(self, env: Env, y: Array, slack: Slack | None, has_y: bool) -> Array:
        y, slack = self._spread(y), None if slack is None else self._spread(slack)
        masses = [part.mass(env, self._up_to(env, part, y, slack, has_y)) for part in self.parts]
        return self._lined_up(masses)

    def _beaten_by_a_density(self, env: Env, y: Array, short: Array, within: Array) -> Array:
        # A density can't tie, even with a mass that is too small for a float.
        return log_others(short, short)

    def _by_winner(self, env: Env, y: Array, slack: Slack) -> Score:
        """For each contender, the score of its being the first to reach y."""
        scores = [part.score(env, [self._spread(y)], self._spread(slack)) for part in self.parts]
        short, within = (self._masses_up_to(env, y, slack, has) for has in (False, True))
        own, each = self._lined_up([score.logp for score in scores]), [s.dims for s in scores]
        if not self.is_mixed:
            return Score(own + log_others(short, within), each[0])
        # Fixed counts stay small, or every device would hold a constant as long as the data.
        is_fixed = not self.axes and all(isinstance(count, int) for count in each)
        dims = jnp.array(each).reshape(-1, *[1] * y.ndim) if is_fixed else self._lined_up(each)
        of_density = self._beaten_by_a_density(env, y, short, within)
        return Score(own + jnp.where(dims > 0, of_density, log_others(short, within)), dims)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return marginalise(self._by_winner(env, signed(ys[0]), slack))

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        y, keys = signed(given.ys[0]), iter(jax.random.split(key, 1 + 2 * len(self.parts)))
        winner = self._spread(pick(next(keys), self._by_winner(env, y, given.slack)))
        y, slack, (seen,) = self._spread(y), self._spread(given.slack), given.seen
        seen = None if seen is None else self._spread(spread(seen, self.shape))
        founds = []
        for part, place in zip(self.parts, self._places(), strict=True):
            if isinstance(part, Constant):
                continue
            short = self._up_to(env, part, y, slack, winner < place)
            x = jnp.where(place == winner, y, part.draw_within(env, next(keys), [short]))
            founds.append(part.recover(env, next(keys), Observation([x], [seen], slack)))
        return merged(*founds)

    def _places(self) -> list[np.ndarray]:
        """For each part, the row that `_lined_up` gives each of its elements."""
        if not self.axes:
            return list(np.arange(len(self.parts)))
        sizes = [self.parts[0].shape[axis] for axis in self.axes]
        rows = np.arange(np.prod(sizes)).reshape(*sizes, *[1] * len(self.shape))
        return [np.moveaxis(rows, range(len(self.axes)), self.axes)]

    def mass(self, env: Env, span: Span) -> Array:
        span = self._upright(span)
        within = self._masses(env, span._replace(low=None))
        if span.low is None:
            return within.sum(0)
        short = self._masses(env, Span(high=span.low, has_high=jnp.logical_not(span.has_low)))
        return log_sum(self._masses(env, span) + log_others(short, within))


def log_others(before: Array, after: Array) -> Array:
    """For each row, the sum of `before` over earlier rows and of `after` over later ones."""
    if len(before) == 2:
        return jnp.stack([after[1], before[0]])
    zero = jnp.zeros_like(before[:1])
    earlier = jnp.concatenate([zero, jnp.cumsum(before[:-1], 0)])
    return earlier + jnp.concatenate([jnp.cumsum(after[:0:-1], 0)[::-1], zero])


class Censored(Extreme):
    """The larger or smaller of a law and a bound. It takes one tail where `Extreme` takes two."""

    def __init__(self, subgraph: Subgraph, base: Law, bound: Law, sign: int) -> None:
        super().__init__(subgraph, [base, bound], (), sign)
        self.base, self.bound, self.how = base, bound, "censored"

    def _censored(self, env: Env) -> Span:
        (edge,) = self.bound.outputs
        span = Span(high=signed(env[edge])) if self.sign > 0 else Span(low=signed(env[edge]))
        # An atom may be at the bound.
        return span.loosened(env.tolerance(edge)) if self.base.has_atoms else span

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        y, (first, second) = self._spread(signed(given.ys[0])), jax.random.split(key)
        is_at = self.bound.score(env, [y], given.slack).logp == 0
        x = jnp.where(is_at, self.base.draw_within(env, first, [self._censored(env)]), y)
        return self.base.recover(env, second, given.instead(x, jnp.where(is_at, 0, given.slack)))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        y, censored = self._spread(signed(ys[0])), self._censored(env)
        is_at = self.bound.score(env, [y], slack).logp == 0
        free = self.base.score(env, [y], slack).only(~censored.contains(y))
        logp = jnp.where(is_at, self.base.mass(env, censored), free.logp)
        return Score(logp, jnp.where(is_at, 0, free.dims) if self.is_mixed else free.dims)

    def mass(self, env: Env, span: Span) -> Array:
        # A span that holds the bound takes in all that was censored, and one short of it nothing.
        edge, span = self.sign * signed(env[self.bound.outputs[0]]), self._upright(span)
        is_reached, is_inside = span._replace(low=None).contains(edge), span.contains(edge)
        if span.low is not None:
            span = span._replace(low=jnp.where(is_inside, -infinity_like(span.low), span.low))
        return jnp.where(is_reached, self.base.mass(env, self._upright(span)), -np.inf)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node = subgraph.last_node
    random = [value for value in node.inputs if subgraph.is_random(value)]
    is_broadcast = len(node.inputs) == 2 and any(v.shape != node.outputs[0].shape for v in random)
    if is_broadcast or not subgraph.are_independent(node.inputs):
        return None
    parts = [with_mass(deriver.law_of(subgraph, value), node) for value in random]
    if bounds := [Constant(subgraph.context, v) for v in node.inputs if v not in random]:
        return Censored(subgraph, parts[0], bounds[0], _SIGNS[node.name])
    return Extreme(subgraph, parts, node.params.get("axes", ()), _SIGNS[node.name])


EXTREME = Rule(_find, ends_in=named(*_SIGNS), is_lossy=True)
