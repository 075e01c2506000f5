"""The law of an elementwise one-to-one function of a law that has atoms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import (
    COMPARISONS,
    Monotonicity,
    is_affine,
    normalise,
    output_range,
)
from gemsbok._errors import NoDensityError, NonInvertibleError
from gemsbok._jaxpr import Graph, Node, Value, evaluate, is_inexact
from gemsbok.inverse._internal import Solution
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, names
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.recovery import Found, pick
from gemsbok.ppl._density.rounding import Slack, own_rounding, with_and_without_rewrites
from gemsbok.ppl._density.rules.elementwise import Elementwise, Mapped, SpanEnd
from gemsbok.ppl._density.scores import Score, marginalise
from gemsbok.ppl._density.spans import Flag, Span, is_infinite, real, sides, signed

Unary = Callable[[Array], Array]

_BISECTIONS = 24
# A count is taken to stay below this, when asking whether arithmetic on it may wrap around.
_LARGE_COUNT = 2.0**12
_ENDLESS = 2.0**31 - 1  # a bound this far out only says where a cast to an integer saturates


class _Guess(NamedTuple):
    """Where an atom that maps to some value must be: within `slack` of `point`."""

    point: Array
    slack: Array
    is_found: Array
    solution: Solution

    @property
    def is_regular(self) -> Array:
        """Whether the inverse and its slope are finite there, so that a density can be, too."""
        return self.solution.inside[0] & jnp.isfinite(self.solution.log_det[0])


class _Way(NamedTuple):
    """One point of the base that may map to a value, with its share of that value's score."""

    score: Score
    point: Array
    slack: Slack


class MappedAtoms(Mapped):
    """A function of a law that has atoms, which are points with mass.

    The planner's inverse is right almost everywhere, and an atom may sit just where it isn't: where
    the slope is zero or infinite, or where a comparison changes its answer, as in
    `where(n == 0, 1, n)`. It also rounds. So the inverse only says where to look. What decides is
    whether the function itself takes an atom to the value.
    """

    def __init__(self, subgraph: Subgraph, base: Law, function: Elementwise) -> None:
        self.on_integers = base.support.is_integer or not is_inexact(base.outputs[0])
        super().__init__(subgraph, base, function)

    def _inspect(self, env: Env, y: Array) -> None:
        super()._inspect(env, y)
        graph, varying = self._graph(env)
        nodes = [node for node in graph.nodes if not varying.isdisjoint(node.inputs)]
        self.is_affine = is_affine(graph, graph.inputs)
        self.comparisons = {node.name for node in filter(_compares, nodes)}
        if self.comparisons & {"eq", "ne", "sign"}:
            self.has_mass = False  # it may be monotone but for one point, which has mass
        if self.on_integers and all(node.name in ("convert_element_type", "neg") for node in nodes):
            self.support = replace(self.support, is_integer=True)
        self.reveals_base = not self._breakpoints(env)
        self.may_wrap = self._may_wrap(env)
        if self.may_wrap and (self.base.support.values is not None or not self.base.has_mass):
            raise NoDensityError(
                f"Arithmetic on {names([self.base])} may leave the range of "
                f"{self.outputs[0].dtype}, and wrap around. Use a wider signed type, or floats."
            )

    @property
    def _domain(self) -> tuple[float, float]:
        """Rounding may put an atom just outside its bounds. Zero keeps its sign."""
        low, high = self.base.support.bounds
        return low - 1e-3 * abs(low), high + 1e-3 * abs(high)

    def _graph(self, env: Env) -> tuple[Graph, set[Value]]:
        program = normalise(jax.make_jaxpr(self._bound_to(env))(self.type), [0])
        return program.graph, program.varying

    def _may_wrap(self, env: Env) -> bool:
        if is_inexact(self.outputs[0]):
            return False
        limits = jnp.iinfo(self.outputs[0].dtype)
        low, high = self.base.support.bounds
        least = min(high, 0) - _LARGE_COUNT if low <= -_ENDLESS else low
        most = max(low, 0) + _LARGE_COUNT if high >= _ENDLESS else high
        low, high = output_range(self._bound_to(env), self.type, (least, most))
        return -math.inf < low < limits.min or limits.max < high < math.inf

    def _wraps(self, env: Env) -> Flag:
        """Whether the draws for which the integers would wrap around have a mass that matters."""
        if not self.may_wrap:
            return False
        limits, function, found = jnp.iinfo(self.outputs[0].dtype), self._bound_to(env), []
        for limit, direction in ((limits.min, -1), (limits.max, 1)):
            end = self._solve(env, float(limit))
            (point,) = end.unknowns
            is_above = direction * (function(point + 1) - function(point)) > 0
            (past,) = sides("gt", point + jnp.where(is_above, 1e-3, -1e-3), is_above)
            found.append(end.inside[0] & (self.base.mass(env, past) > np.log(1e-9)))
        return found[0] | found[1]

    def _breakpoints(self, env: Env) -> list[Array]:
        """For each comparison inside the function, the point where its two sides are equal."""
        if not self.comparisons:
            return []
        graph, varying = self._graph(env)
        nodes = [n for n in graph.nodes if _compares(n) and not varying.isdisjoint(n.inputs)]

        def gap(node: Node, x: Array) -> Array:
            first, *second = map(real, evaluate(node.inputs, {graph.inputs[0]: x}))
            return first - second[0] if second else first

        points = []
        for node in nodes:
            try:
                solution = self._solve_for(partial(gap, node), 0.0)
            except NonInvertibleError:
                raise NoDensityError(
                    f"`{node.name}` at {node.location} compares a function of "
                    f"{names([self.base])}, which has point masses, and the points where its "
                    "answer changes can't be listed. Compare the draw itself with a bound."
                ) from None
            points.append(lax.stop_gradient(solution.unknowns[0]))
        return points

    def _landmarks(self) -> list[Array]:
        """The points where an atom is most likely to meet a slope that is zero or infinite."""
        low, high = self.base.support.bounds
        points = {x for x in (low, high, 0.0) if math.isfinite(x) and low <= x <= high}
        return [jnp.full(self.shape, point, self.type.dtype) for point in sorted(points)]

    def _maps_to(self, env: Env, x: Array, y: Array, slack: Slack) -> Array:
        """Whether the function takes x to y, but for rounding."""
        image, tolerance = self._image(env, x)
        if not is_inexact(image):
            return image == y
        return (image == y) | (jnp.abs(image - real(y)) <= slack + tolerance)

    def _guess(self, env: Env, y: Array, slack: Slack) -> _Guess:
        y = jnp.broadcast_to(real(y), self.shape)
        solution = self._solve(env, y)
        point, log_slope = solution.unknowns[0], lax.stop_gradient(solution.log_det[0])
        is_found = solution.inside[0] & jnp.isfinite(log_slope)
        reach = slack + self._image(env, point)[1]
        # The inverse rounds as much as the function did.
        width = 2 * reach * jnp.exp(jnp.where(is_found, log_slope, 0))
        for landmark in self._landmarks():
            is_there = ~is_found & self._maps_to(env, landmark, y, slack)
            point, width = jnp.where(is_there, landmark, point), jnp.where(is_there, 0, width)
            is_found |= is_there
        if not self.is_affine:
            near, near_width, is_near = self._guess_from_both_sides(env, y, reach)
            point, width = jnp.where(is_found, point, near), jnp.where(is_found, width, near_width)
            is_found |= is_near
        return _Guess(point, lax.stop_gradient(width + own_rounding(point)), is_found, solution)

    def _guess_from_both_sides(
        self, env: Env, y: Array, reach: Slack
    ) -> tuple[Array, Array, Array]:
        """Where the slope at a value is singular, the inverse still works just beside it."""
        reach = jnp.maximum(reach + own_rounding(y), jnp.finfo(y.dtype).tiny ** 0.5)

        def beside(value: Array) -> tuple[Array, Array, Array]:
            solution = self._solve(env.with_(), value)
            width = 4 * reach * jnp.exp(solution.log_det[0])
            return solution.unknowns[0], width, solution.inside[0] & jnp.isfinite(width)

        both_sides = jax.vmap(beside)(jnp.stack([y - reach, y + reach]))
        (below, above), (first, second), inside = lax.stop_gradient(both_sides)
        point = jnp.where(inside.all(0), (below + above) / 2, jnp.where(inside[0], below, above))
        width = jnp.where(inside[0], first, second)
        return point, jnp.where(inside.all(0), jnp.abs(above - below), width), inside.any(0)

    def _nearest_integer(self, env: Env, point: Array, y: Array) -> Array:
        """The integer that comes closest to mapping to y, given a float near it."""
        if is_inexact(self.base.outputs[0]):
            return jnp.round(lax.stop_gradient(point))
        nearest = jnp.round(lax.stop_gradient(point)).astype(int)
        if self.is_affine and not is_inexact(self.outputs[0]) and not is_inexact(y):
            # Floats skip large integers, so the rest of the way is found in integers.
            function = self._bound_to(env)
            image = function(nearest)
            step = function(nearest + 1) - image
            nearest += (y - image) // jnp.where(step == 0, 1, step)
        return nearest

    def _ways(self, env: Env, y: Array, slack: Slack, guess: _Guess) -> list[_Way]:
        """The points that may map to y. The last is the one that the inverse found."""
        special = self._breakpoints(env)
        special += self._landmarks() if special else []
        ways_at = self._ways_of_integers if self.on_integers else self._ways_of_reals
        return ways_at(env, y, slack, guess, special)

    def _score_and_base(self, env: Env, y: Array, slack: Slack) -> tuple[Score, Array]:
        y = signed(y)
        guess = self._guess(env, y, slack)
        ways = self._ways(env, y, slack, guess)
        x = ways[-1].point
        # Where the planner gives NaN, traced parameters leave the function not one-to-one.
        is_singular = jnp.isnan(guess.solution.unknowns[0]) & jnp.isfinite(real(y))
        # A function that levels off, as tanh does, takes all large values to one float.
        levels_off = not self.is_affine and is_inexact(self.outputs[0])
        for bound in filter(math.isinf, self.base.support.bounds if levels_off else ()):
            far = jnp.full_like(x, math.copysign(2**30, bound))
            is_singular |= (self._bound_to(env)(far) == y) & jnp.isfinite(y)
        return marginalise([way.score for way in ways]).unless(is_singular | self._wraps(env)), x

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        y, (first, second) = signed(given.ys[0]), jax.random.split(key)
        *others, (_, x, slack) = ways = self._ways(
            env, y, given.slack, self._guess(env, y, given.slack)
        )
        index = pick(first, [way.score.spread(self.shape) for way in ways]) if others else 0
        for place, way in enumerate(others):
            x = jnp.where(index == place, way.point, x)
            slack = jnp.where(index == place, way.slack, slack)
        return self.base.recover(env, second, given.instead(x, slack))

    def _ways_of_integers(
        self, env: Env, y: Array, slack: Slack, guess: _Guess, special: list[Array]
    ) -> list[_Way]:
        nearest = self._nearest_integer(env, guess.point, y)
        points = [jnp.round(point).astype(nearest.dtype) for point in special]
        ways = []
        for place, point in enumerate([*points, nearest]):
            counts = self._maps_to(env, point, y, slack) & _is_none_of(point, points[:place])
            ways.append(_Way(self.base.score(env, [point]).only(counts), point, 0.0))
        if not is_inexact(self.outputs[0]):
            return ways
        # Floats may be too coarse to tell this integer from the next.
        function, is_lost = self._bound_to(env), jnp.zeros(self.shape, bool)
        for other in (nearest - 1, nearest + 1):
            is_rival = Span(*self.base.support.bounds).contains(other) & _is_none_of(other, points)
            is_lost |= is_rival & (jnp.abs(function(other) - y) <= jnp.abs(function(nearest) - y))
        last = ways[-1].score.unless(is_lost & guess.is_found & counts)
        return [*ways[:-1], _Way(last, nearest, 0.0)]

    def _ways_of_reals(
        self, env: Env, y: Array, slack: Slack, guess: _Guess, special: list[Array]
    ) -> list[_Way]:
        ways = []
        for place, point in enumerate(special):
            reach = own_rounding(point)
            there = self.base.score(env, [point], reach)
            is_new = _is_none_of(point, special[:place], reach) & (there.dims == 0)
            ways.append(
                _Way(there.only(self._maps_to(env, point, y, slack) & is_new), point, reach)
            )
        inner = self.base.score(env, [guess.point], guess.slack)
        is_atom, is_regular = jnp.asarray(inner.dims) == 0, guess.is_regular
        log_slope = jnp.where(is_regular & ~is_atom, guess.solution.log_det[0], 0)
        is_apart = _is_none_of(guess.point, special, guess.slack)
        is_possible = jnp.where(is_atom, guess.is_found & is_apart, is_regular)
        x = guess.point
        for landmark in self._landmarks():
            x = jnp.where(is_atom & (jnp.abs(x - landmark) <= guess.slack), landmark, x)
        return [*ways, _Way(inner.plus(log_slope).only(is_possible), x, guess.slack)]

    def mass(self, env: Env, span: Span) -> Array:
        return jnp.where(self._wraps(env), np.nan, super().mass(env, span))

    def _end_before(
        self, env: Env, shape: Monotonicity, end: Array, is_closed: Flag, side: int
    ) -> SpanEnd:
        """An atom at the end is inside if the program's own floats put it inside."""
        is_finite = ~is_infinite(end) & ~jnp.isnan(end)
        target = jnp.where(is_finite, end, 0)
        guess, function = self._guess(env, target, 0.0), self._bound_to(env)
        sign = jnp.where(shape.increasing, 1, -1)

        def is_within(image: Array) -> Array:
            return (image < end if side > 0 else image > end) | (is_closed & (image == end))

        if self.on_integers:
            nearest = self._nearest_integer(env, guess.point, target)
            compiled, as_written = map(is_within, with_and_without_rewrites(function, nearest))
            point, is_closed = sign.astype(nearest.dtype) * nearest, compiled
            is_finite &= compiled == as_written  # or else the program has two laws
        else:
            reach = jnp.maximum(guess.slack, jnp.finfo(guess.point.dtype).tiny ** 0.5)
            outward = (side * sign).astype(guess.point.dtype) * reach
            last = _last_within(function, is_within, lax.stop_gradient(guess.point), outward)
            moving = guess.point - lax.stop_gradient(guess.point)  # zero, with the end's gradient
            point, is_closed = sign.astype(last.dtype) * (last + moving), True
        return SpanEnd(point, is_closed, guess.is_found & is_finite).or_beyond(end, shape)


def _compares(node: Node) -> bool:
    is_nan_test = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    return (node.name in COMPARISONS and not is_nan_test) or node.name == "sign"


def _is_none_of(point: Array, others: Sequence[Array], slack: Slack = 0) -> Array:
    return reduce(jnp.logical_and, (abs(point - x) > slack for x in others), jnp.asarray(True))


def _last_within(function: Unary, is_within: Unary, start: Array, outward: Array) -> Array:
    """Bisect, within `outward` of the start, for the last float that a function keeps in a span."""

    def halve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inner, middle, outer = state
        image = function(middle)
        # Past the edge of the function's domain, the side alone decides.
        is_inward = (middle - start) * jnp.sign(outward) < 0
        holds = jnp.where(jnp.isnan(image), is_inward, is_within(image))
        inner, outer = jnp.where(holds, middle, inner), jnp.where(holds, outer, middle)
        return inner, inner + (outer - inner) / 2, outer

    outward = outward + jnp.sign(outward) * jnp.spacing(jnp.abs(start))
    return lax.fori_loop(0, _BISECTIONS, halve, (start - outward, start, start + outward))[0]
