"""Laws of many-to-one functions: folds, extremes and bins."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn

from gemsbok._jaxpr.graph import Value
from gemsbok._jaxpr.types import is_float
from gemsbok.ppl._density.law import Env, Law, Point, Region, joint_measure
from gemsbok.ppl._density.rounding import own_rounding
from gemsbok.ppl._density.scores import Score, Span, either, log_sum, real, signed, stacked
from gemsbok.ppl._support import Measure


class Folded(Law):
    """The absolute value."""

    how = "both signs added"

    def __init__(self, region: Region, base: Law) -> None:
        super().__init__(region, base)
        self.base, self.cell_ndims = base, base.cell_ndims
        self.measure, self.is_whole = base.measure, base.is_whole
        self.bounds = 0.0, max(map(abs, base.bounds))

    @property
    def has_mass(self) -> bool:  # type: ignore[override]
        return self.base.has_mass

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        y = signed(ys[0])
        above, below = (self.base.score(env, [x], slack) for x in (y, -y))
        below = below.only((y > slack) | (below.dims > 0))  # a mass at zero counts once
        return either(stacked([above, below])).only(y >= -slack)

    def mass(self, env: Env, span: Span) -> Any:
        sides = span & Span(low=0), span.mirrored & Span(high=0, has_high=False)
        return log_sum([self.base.mass(env, side) for side in sides])


class Extreme(Law):
    """The largest or smallest of independent elements: of several laws, or along axes of one."""

    def __init__(
        self, region: Region, parts: Sequence[Law], axes: Sequence[int], sign: int
    ) -> None:
        super().__init__(region, *parts)
        self.axes, self.sign = tuple(axes), sign
        self.cell_ndims, self.measure, self.has_mass = len(self.shape), joint_measure(parts), True
        self.is_whole = all(part.is_whole for part in parts) or not is_float(self.outputs[0])
        pick = max if sign > 0 else min
        self.bounds = pick(p.bounds[0] for p in parts), pick(p.bounds[1] for p in parts)
        is_censoring = any(not part.draws for part in parts)
        self.how = "censored" if is_censoring else "largest of" if sign > 0 else "smallest of"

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
        bounds = [part for part in self.parts if isinstance(part, Point)]
        if len(self.parts) == 2 and len(bounds) == 1:
            return self._censored(env, self._spread(y), slack, *bounds)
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
        return either(Score(logp, dims))

    def _censored(self, env: Env, y: Any, slack: Any, bound: Point) -> Score:
        """The same for one law and a bound, with one tail where the general case takes two."""
        (base,) = (part for part in self.parts if part is not bound)
        edge = signed(env[bound.outputs[0]])
        censored = Span(high=edge) if self.sign > 0 else Span(low=edge)
        if base.measure is not Measure.CONTINUOUS:  # its own atom may be at the bound
            censored = censored.loosened(env.tolerance(bound.outputs[0]))
        is_at, free = bound.score(env, [y], slack).logp == 0, base.score(env, [y], slack)
        logp = jnp.where(is_at, base.mass(env, censored), free.only(~censored.contains(y)).logp)
        is_mixed = self.measure is Measure.MIXED
        return Score(logp, jnp.where(is_at, 0, free.dims) if is_mixed else free.dims)

    def mass(self, env: Env, span: Span) -> Any:
        span = span if self.sign > 0 else span.mirrored
        within = self._masses(env, span._replace(low=None))
        if span.low is None:
            return within.sum(0)
        short = self._masses(env, Span(high=span.low, has_high=jnp.logical_not(span.has_low)))
        return log_sum(self._masses(env, span) + _others(short, within))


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
    is_whole = True

    def __init__(
        self,
        region: Region,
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
    is_whole = True

    def __init__(self, region: Region, noise: Law, logits: Value, axis: int) -> None:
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
