"""The law of an elementwise one-to-one function of a continuous law."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._analysis import (
    Monotonicity,
    monotonicity,
    output_range,
)
from gemsbok._errors import NonInvertibleError
from gemsbok._jaxpr import is_inexact
from gemsbok.inverse._internal import Solution, solve
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Subgraph, typed
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.recovery import Found
from gemsbok.ppl._density.rounding import Slack, with_tolerance
from gemsbok.ppl._density.rules.change_of_variables import planner_refusal, with_jacobian
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Flag, Span, infinity_like, is_infinite, real

# An elementwise function of an array. It takes floats in place of integers, for the planner.
Elementwise = Callable[[Env, Array], Array]


class Mapped(Law):
    """A function of a continuous law, by the change of variables: p(y) = p(x) |dx/dy|.

    The inverse planner finds x and the slope. If the function is monotone too, the mass of a span
    is the base's mass between the points that map to its ends.
    """

    how = "inverted elementwise"
    reveals_base = True  # a value tells what the base's was

    def __init__(self, subgraph: Subgraph, base: Law, function: Elementwise) -> None:
        super().__init__(subgraph, base)
        self.base, self.function = base, function
        dtype = base.outputs[0].dtype if is_inexact(base.outputs[0]) else jnp.result_type(float)
        self.cell_ndims, self.type = base.cell_ndims, jax.ShapeDtypeStruct(self.shape, dtype)
        subgraph.context.probe(self.inputs, self._inspect, self.type)

    def _inspect(self, env: Env, y: Array) -> None:
        self._solve(env, y)  # which refuses a function that has no inverse
        bounds = output_range(self._bound_to(env), self.type, self.base.support.bounds)
        measure = self.base.support.measure
        self.support = LawSupport(measure, bounds, is_integer=not is_inexact(self.outputs[0]))

    @cached_property
    def has_mass(self) -> bool:
        probe = self.subgraph.context.probe
        return self.base.has_mass and probe(self.inputs, self._monotonicity) is not None

    def _monotonicity(self, env: Env) -> Monotonicity | None:
        return monotonicity(self._bound_to(env), self.type, self.base.support.bounds)

    @property
    def _domain(self) -> tuple[float, float]:
        return self.base.support.bounds

    def _bound_to(self, env: Env) -> Callable[[Array], Array]:
        return lambda x: self.function(env.with_(), x)

    def _solve(self, env: Env, y: ArrayLike) -> Solution:
        try:
            return self._solve_for(self._bound_to(env), y)
        except NonInvertibleError as error:
            raise planner_refusal(error, [self.base], self.subgraph) from None

    def _solve_for(self, function: Callable[[Array], Array], y: ArrayLike) -> Solution:
        ys, ranges = [jnp.broadcast_to(real(y), self.shape)], [self._domain]
        return solve(lambda xs: [function(*xs)], [self.type], ys, per_element=True, ranges=ranges)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self._score_and_base(env, ys[0], slack)[0]

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        return self.base.recover(env, key, given.instead(self._solve(env, given.ys[0]).unknowns[0]))

    def reveal_base(self, env: Env, ys: Sequence[Array]) -> tuple[Score, Env]:
        """The score, and an env that knows the base's value too, with its rounding."""
        (y,) = ys
        score, x = self._score_and_base(env, y, 0.0)
        known = [*self.base.outputs, *self.outputs]
        after = env.with_(known, typed([x, y], known))
        if self.base.support.is_integer or not is_inexact(known[0]):
            return score, after
        slope = jnp.exp(lax.stop_gradient(self._solve(env, y).log_det[0]))
        error = jnp.where(jnp.isfinite(slope), 2 * slope * self._image(env, x)[1], 0)
        return score, after.with_error(known[0], error.astype(known[0].dtype))

    def _image(self, env: Env, x: Array) -> tuple[Array, Slack]:
        """The function's value, and how far rounding may have put the program's from it."""
        inexact = list(env.errors)

        def function(*args: Array) -> Array:
            return self.function(env.with_(inexact, args[:-1]), args[-1])

        return with_tolerance(function, [*(env[v] for v in inexact), x], [*env.errors.values()])

    def _score_and_base(self, env: Env, y: Array, slack: Slack) -> tuple[Score, Array]:
        solution = self._solve(env, y)
        inner = self.base.score(env, solution.unknowns)
        score = with_jacobian(inner, self.base, solution.log_det, solution.inside)
        return score, solution.unknowns[0]

    def mass(self, env: Env, span: Span) -> Array:
        shape = self._monotonicity(env)
        assert shape is not None
        increasing = True if self.base.is_symmetric else shape.increasing  # then either will do
        is_uneven = isinstance(increasing, jax.Array) or np.ptp(np.asarray(increasing, int)) > 0
        ends = [
            None if end is None else self._end_before(env, shape, jnp.asarray(end), is_closed, side)
            for end, is_closed, side in zip(span[:2], span[2:], (-1, 1), strict=True)
        ]
        if not (given := [end for end in ends if end is not None]):
            return self.base.mass(env, Span())
        endless = infinity_like(given[0].point) if is_uneven else None
        rising = Span(None if endless is None else -endless, endless)
        if low := ends[0]:
            rising = rising._replace(low=low.point, has_low=low.is_closed)
        if high := ends[1]:
            rising = rising._replace(high=high.point, has_high=high.is_closed)
        if is_uneven:
            back = jax.tree.map(partial(jnp.where, increasing), rising, rising.mirrored)
        else:
            back = rising if np.all(increasing) else rising.mirrored
        is_known = reduce(jnp.logical_and, (end.is_known for end in given), shape.valid)
        return jnp.where(is_known, self.base.mass(env, back), np.nan)

    def _end_before(
        self, env: Env, shape: Monotonicity, end: Array, is_closed: Flag, side: int
    ) -> "SpanEnd":
        """What the lower (side -1) or upper (side 1) end of a span was before the function."""
        is_finite = jnp.isfinite(end)
        solution = self._solve(env, jnp.where(is_finite, end, 0))
        point = jnp.where(shape.increasing, 1, -1).astype(self.type.dtype) * solution.unknowns[0]
        return SpanEnd(point, is_closed, solution.inside[0] & is_finite).or_beyond(end, shape)


class SpanEnd(NamedTuple):
    """One end of a span of the base's values, negated where the function decreases."""

    point: Array
    is_closed: Flag
    is_known: Array

    def or_beyond(self, end: Array, shape: Monotonicity) -> "SpanEnd":
        """Where no point maps to an end, it is infinite if the end is past the function's range."""
        is_endless = is_infinite(end)
        above = (end >= shape.high) | (is_endless & (end > 0))
        below = (end <= shape.low) | (is_endless & (end < 0))
        endless = infinity_like(self.point)
        point = jnp.where(self.is_known, self.point, jnp.where(above, endless, -endless))
        return SpanEnd(point, self.is_closed, self.is_known | above | below)
