"""Laws of many-to-one functions: folds, extremes and bins."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

from gemsbok._jaxpr import Value, is_inexact
from gemsbok.ppl._density.law import (
    MOST_TERMS,
    Constant,
    Env,
    Law,
    Subgraph,
    joint_measure,
    names,
    too_many,
)
from gemsbok.ppl._density.rounding import own_rounding
from gemsbok.ppl._density.scores import (
    Score,
    Span,
    for_each,
    infinity_like,
    log_sum,
    marginalise,
    real,
    signed,
)
from gemsbok.ppl._tfp.support import Measure


class Folded(Law):
    """The absolute value."""

    how = "both signs added"

    def __init__(self, region: Subgraph, base: Law) -> None:
        super().__init__(region, base)
        self.base, self.cell_ndims = base, base.cell_ndims
        self.measure, self.is_integer = base.measure, base.is_integer
        self.bounds = 0.0, max(map(abs, base.bounds))
        self.cost = 2 * base.cost
        if self.cost > MOST_TERMS:
            what = f"Adding up both signs at each fold of {names([base])}"
            raise too_many(what, self.cost, MOST_TERMS, "Fold it fewer times.")

    @cached_property
    def has_mass(self) -> bool:  # type: ignore[override]
        return self.base.has_mass

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        y = signed(ys[0])

        def with_sign(sign: Any) -> Score:
            score = self.base.score(env.with_(), [sign * y], slack)
            return score.only((sign > 0) | (y > slack) | (score.dims > 0))  # zero counts once

        return marginalise(for_each(with_sign, np.array([1, -1], y.dtype))).only(y >= -slack)

    def mass(self, env: Env, span: Span) -> Any:
        span = span & Span(low=0)
        if span.high is None:
            span = span._replace(high=infinity_like(span.low))
        sides = span, span.mirrored & Span(high=0, has_high=False)
        both = (jnp.stack(jnp.broadcast_arrays(*pair)) for pair in zip(*sides, strict=True))
        return log_sum(jax.vmap(lambda side: self.base.mass(env.with_(), side))(Span(*both)))


class Extreme(Law):
    """The largest or smallest of independent elements: of several laws, or along axes of one."""

    def __init__(
        self, region: Subgraph, parts: Sequence[Law], axes: Sequence[int], sign: int
    ) -> None:
        super().__init__(region, *parts)
        self.axes, self.sign = tuple(axes), sign
        self.cell_ndims, self.measure, self.has_mass = len(self.shape), joint_measure(parts), True
        self.is_integer = all(part.is_integer for part in parts) or not is_inexact(self.outputs[0])
        pick = max if sign > 0 else min
        self.bounds = pick(p.bounds[0] for p in parts), pick(p.bounds[1] for p in parts)
        self.how = "largest of" if sign > 0 else "smallest of"

    def _spread(self, array: Any) -> Any:
        shape = self.parts[0].shape if self.axes else self.shape
        return jnp.broadcast_to(
            jnp.expand_dims(jnp.broadcast_to(array, self.shape), self.axes), shape
        )

    def _lined_up(self, arrays: Sequence[Any]) -> Any:
        """One row for each contender."""
        if not self.axes:
            return jnp.stack([jnp.broadcast_to(x, self.shape) for x in arrays])
        array = jnp.broadcast_to(arrays[0], self.parts[0].shape)
        return jnp.moveaxis(array, self.axes, range(len(self.axes))).reshape(-1, *self.shape)

    def _masses(self, env: Env, span: Span) -> Any:
        """Of a span that is given as if the extreme were the largest."""
        span = (span if self.sign > 0 else span.mirrored).mapped(self._spread)
        return self._lined_up([part.mass(env, span) for part in self.parts])

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        # The first contender to reach the value: those before fall short, and none passes it.
        y = signed(ys[0])
        scores = [part.score(env, [self._spread(y)], self._spread(slack)) for part in self.parts]
        reach = 0.0 if self.measure is Measure.CONTINUOUS else slack + own_rounding(y)
        short, within = (
            self._masses(env, Span(high=self.sign * y, has_high=closed).loosened(reach))
            for closed in (False, True)
        )
        logp = self._lined_up([score.logp for score in scores]) + _others(short, within)
        dims = scores[0].dims
        if self.measure is Measure.MIXED:
            each = [score.dims for score in scores]
            # Whole numbers stay compact, or every device would hold a constant as long as the data.
            is_fixed = not self.axes and all(isinstance(count, int) for count in each)
            column = (-1, *[1] * len(self.shape))
            dims = np.reshape(each, column) if is_fixed else self._lined_up(each)
            # A density can't tie, even with a mass that is too small for a float.
            untied = self._lined_up([score.logp for score in scores]) + _others(short, short)
            logp = jnp.where(dims > 0, untied, logp)
        return marginalise(Score(logp, dims))

    def mass(self, env: Env, span: Span) -> Any:
        span = span if self.sign > 0 else span.mirrored
        within = self._masses(env, span._replace(low=None))
        if span.low is None:
            return within.sum(0)
        short = self._masses(env, Span(high=span.low, has_high=jnp.logical_not(span.has_low)))
        return log_sum(self._masses(env, span) + _others(short, within))


class Censored(Extreme):
    """The larger or smaller of a law and a bound. It takes one tail where `Extreme` takes two."""

    def __init__(self, region: Subgraph, base: Law, bound: Constant, sign: int) -> None:
        super().__init__(region, [base, bound], (), sign)
        self.base, self.bound, self.how = base, bound, "censored"

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        y, (edge,) = self._spread(signed(ys[0])), self.bound.outputs
        censored = Span(high=signed(env[edge])) if self.sign > 0 else Span(low=signed(env[edge]))
        if self.base.measure is not Measure.CONTINUOUS:  # its own atom may be at the bound
            censored = censored.loosened(env.tolerance(edge))
        is_at, free = self.bound.score(env, [y], slack).logp == 0, self.base.score(env, [y], slack)
        logp = jnp.where(
            is_at, self.base.mass(env, censored), free.only(~censored.contains(y)).logp
        )
        is_mixed = self.measure is Measure.MIXED
        return Score(logp, jnp.where(is_at, 0, free.dims) if is_mixed else free.dims)

    def mass(self, env: Env, span: Span) -> Any:
        # A span that holds the bound takes in all that was censored, and one short of it nothing.
        edge = self.sign * signed(env[self.bound.outputs[0]])
        span = span if self.sign > 0 else span.mirrored
        is_reached, is_inside = span._replace(low=None).contains(edge), span.contains(edge)
        if span.low is not None:
            span = span._replace(low=jnp.where(is_inside, -infinity_like(span.low), span.low))
        mass = self.base.mass(env, span if self.sign > 0 else span.mirrored)
        return jnp.where(is_reached, mass, -np.inf)


def _others(before: Any, after: Any) -> Any:
    """For each row, the sum of `before` over earlier rows and of `after` over later ones."""
    if len(before) == 2:
        return jnp.stack([after[1], before[0]])
    zero = jnp.zeros_like(before[:1])
    earlier = jnp.concatenate([zero, jnp.cumsum(before[:-1], 0)])
    return earlier + jnp.concatenate([jnp.cumsum(after[:0:-1], 0)[::-1], zero])


class Binned(Law):
    """Whole numbers, each standing for some spans of a law's values.

    `values` lists them if they are few. Otherwise they rise with the spans, one span each.
    """

    measure = Measure.DISCRETE
    has_mass = True
    is_integer = True

    def __init__(
        self,
        region: Subgraph,
        base: Law,
        how: str,
        spans: Callable[[Env, Any], Sequence[Span]],
        bounds: tuple[float, float],
        *,
        rises: bool = True,
    ) -> None:
        super().__init__(region, base)
        self.base, self.how, self.spans, self.rises = base, how, spans, rises
        self.cell_ndims, self.bounds = base.cell_ndims, bounds
        if bounds[1] - bounds[0] < 2**12:
            self.values = np.arange(math.floor(bounds[0]), math.ceil(bounds[1]) + 1)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        y = jnp.round(real(ys[0]))
        possible = (
            (jnp.abs(real(ys[0]) - y) <= slack) & (y >= self.bounds[0]) & (y <= self.bounds[1])
        )
        masses = [self.base.mass(env, span) for span in self.spans(env, y)]
        return Score(masses[0] if len(masses) == 1 else log_sum(masses), 0).only(possible)

    def mass(self, env: Env, span: Span) -> Any:
        if not self.rises:
            return super().mass(env, span)
        first, last = span.whole_ends()
        ends = Span()
        if first is not None:
            (start,) = self.spans(env, jnp.clip(first, *self.bounds))
            low = jnp.where(
                first > self.bounds[1],
                np.inf,
                jnp.where(first < self.bounds[0], -np.inf, start.low),
            )
            ends = ends._replace(low=low, has_low=start.has_low)
        if last is not None:
            (stop,) = self.spans(env, jnp.clip(last, *self.bounds))
            high = jnp.where(
                last < self.bounds[0], -np.inf, jnp.where(last > self.bounds[1], np.inf, stop.high)
            )
            ends = ends._replace(high=high, has_high=stop.has_high)
        return self.base.mass(env, ends)


class Softmax(Law):
    """The argmax of logits plus standard Gumbel noise, which is how JAX draws a category."""

    how = "categorical"
    measure = Measure.DISCRETE
    has_mass = True
    is_integer = True

    def __init__(self, region: Subgraph, noise: Law, logits: Value, axis: int) -> None:
        super().__init__(region)
        self.noise, self.logits, self.axis = noise, logits, axis
        self.cell_ndims, self.values = len(self.shape), np.arange(logits.shape[axis])
        self.bounds = 0, logits.shape[axis] - 1

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        zeros = jnp.zeros(self.noise.shape, self.noise.outputs[0].dtype)
        logits = env.with_(self.noise.outputs, [zeros])[self.logits]
        index = jnp.clip(jnp.round(real(ys[0])), *self.bounds)
        chosen = jnp.expand_dims(index.astype(int), self.axis)
        logp = jnp.take_along_axis(nn.log_softmax(logits, self.axis), chosen, self.axis)
        return Score(logp.squeeze(self.axis), 0).only(jnp.abs(real(ys[0]) - index) <= slack)
