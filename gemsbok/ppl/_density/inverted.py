"""Laws of one-to-one functions of draws, by the change of variables."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._errors import NoDensityError, NonInvertibleError
from gemsbok._jaxpr.graph import Node
from gemsbok._jaxpr.moves import MOVES
from gemsbok._jaxpr.types import is_float
from gemsbok.inverse._monotony import monotony, output_range
from gemsbok.inverse._solve import Solution, solve
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.law import Env, Law, Point, Region, joint_measure, names, typed
from gemsbok.ppl._density.scores import Score, Span, joined, real, rounding
from gemsbok.ppl._support import Measure

_SURVIVAL = " For censored times, return minimum(time, limit) alone: it tells which were censored."
_HINTS = {
    **dict.fromkeys(["min", "max"], _SURVIVAL),
    **dict.fromkeys(["lt", "le", "gt", "ge"], _SURVIVAL + " For classes, use jnp.digitize."),
}


class Mapped(Law):
    """An elementwise one-to-one function of an elementwise law. Integers are taken as reals."""

    how = "inverted elementwise"

    def __init__(self, region: Region, base: Law, function: Callable[[Env, Any], Any]) -> None:
        super().__init__(region, base)
        self.base, self.function = base, function
        self.cell_ndims, self.measure = base.cell_ndims, base.measure
        self.is_whole = not is_float(self.outputs[0])
        dtype = base.outputs[0].dtype if is_float(base.outputs[0]) else jnp.result_type(float)
        self.type = jax.ShapeDtypeStruct(self.shape, dtype)
        region.context.probe(self.inputs, self._inspect, self.type)

    def _inspect(self, env: Env, y: Any) -> None:
        self._solve(env, y)
        self.bounds = output_range(self._bound_to(env), self.type, self.base.bounds)

    @property
    def has_mass(self) -> bool:  # type: ignore[override]
        def is_monotone(env: Env) -> bool:
            return monotony(self._bound_to(env), self.type, self.base.bounds) is not None

        return self.base.has_mass and self.region.context.probe(self.inputs, is_monotone)

    def _bound_to(self, env: Env) -> Callable[[Any], Any]:
        return lambda x: self.function(env.with_(), x)

    def _solve(self, env: Env, y: Any) -> Solution:
        function, y = self._bound_to(env), jnp.broadcast_to(real(y), self.shape)
        ranges = [
            self.base.bounds if self.measure is Measure.CONTINUOUS else _widened(self.base.bounds)
        ]
        try:
            solution = solve(
                lambda xs: [function(*xs)], [self.type], [y], per_element=True, ranges=ranges
            )
        except NonInvertibleError as error:
            raise refusal(error, [self.base], self.region) from None
        if self.measure is Measure.CONTINUOUS:
            return solution
        # A point mass may sit where the slope is 0 or infinite, which the planner leaves out.
        (x,), (log_det,), (inside,) = solution.unknowns, solution.log_det, solution.inside
        for point in {end for end in (*self.base.bounds, 0.0) if math.isfinite(end)}:
            image = lax.stop_gradient(function(jnp.full(self.shape, point, self.type.dtype)))
            is_there = (image == y) & ~(inside & jnp.isfinite(log_det))
            x, log_det = jnp.where(is_there, point, x), jnp.where(is_there, 0, log_det)
            inside |= is_there
        return Solution([x], [log_det], [inside], solution.spread)

    def _slack(self, y: Any, slack: Any, solution: Solution) -> Any:
        if self.measure is Measure.CONTINUOUS:
            return 0.0
        slope = jnp.exp(lax.stop_gradient(solution.log_det[0]))
        moved = (slack + rounding(real(y))) * jnp.where(jnp.isfinite(slope), slope, 1)
        slack = moved + rounding(solution.unknowns[0])
        return jnp.minimum(slack, 0.25) if self.base.is_whole else slack

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        solution = self._solve(env, ys[0])
        inner = self.base.score(env, solution.unknowns, self._slack(ys[0], slack, solution))
        return _with_jacobian(inner, self.base, solution.log_det, solution.inside)

    def mass(self, env: Env, span: Span) -> Any:
        shape = monotony(self._bound_to(env), self.type, self.base.bounds)
        assert shape is not None
        sign = jnp.where(shape.increasing, 1.0, -1.0)

        def before(end: Any, is_closed: Any, side: float) -> Any:
            """The point that maps to one end of the span, times the sign."""
            if end is None:
                return side * np.inf
            is_finite = jnp.isfinite(end)
            solution = self._solve(env, jnp.where(is_finite, end, 0))
            nudge = self._slack(end, 0.0, solution) * jnp.where(is_closed, side, -side)
            beyond = jnp.where(
                end >= shape.high, np.inf, jnp.where(end <= shape.low, -np.inf, np.nan)
            )
            return jnp.where(
                solution.inside[0] & is_finite, sign * solution.unknowns[0] + nudge, beyond
            )

        low, high = before(span.low, span.has_low, -1.0), before(span.high, span.has_high, 1.0)
        rising = Span(low, high, span.has_low, span.has_high)
        increasing = True if self.base.is_symmetric else shape.increasing  # then either will do
        if isinstance(increasing, jax.Array) or np.ptp(np.asarray(increasing, int)):
            pairs = zip(rising, rising.mirrored, strict=True)
            back = Span(*(jnp.where(increasing, *pair) for pair in pairs))
        else:
            rising = rising._replace(
                low=None if span.low is None else low, high=None if span.high is None else high
            )
            back = rising if np.all(increasing) else rising.mirrored
        return jnp.where(shape.valid, self.base.mass(env, back), np.nan)


def _widened(bounds: tuple[float, float]) -> tuple[float, float]:
    """Rounding may put a point mass just outside its bounds. Zero keeps its sign."""
    return bounds[0] - 1e-3 * abs(bounds[0]), bounds[1] + 1e-3 * abs(bounds[1])


class Solved(Law):
    """Any one-to-one function of any laws, whose parameters may depend on one another."""

    def __init__(self, region: Region, *, may_be_fixed: bool = False) -> None:
        fixed = [Point(region.context, v) for v in region.outputs if not region.is_random(v)]
        super().__init__(region, *region.laws, *fixed)
        if fixed and not may_be_fixed:
            raise NoDensityError(
                f"Output {region.outputs.index(fixed[0].outputs[0])} of the program depends on no "
                "draw from its key, so it has no density. Return only what is random, and draw "
                "with that key: neither NumPy's draws nor another key's count."
            )
        self.laws, self.measure = region.laws, joint_measure(self.parts)
        self.unknowns = [value for law in self.laws for value in law.outputs]
        self.observed = [i for i, value in enumerate(self.outputs) if region.is_random(value)]
        nodes = [step for step in region.behind(self.outputs).steps if isinstance(step, Node)]
        between = _without_parameters(nodes, self.outputs)
        self.only_moves = all(node.name in MOVES for node in between)
        self.how = "" if self.only_moves else "inverted"
        self.cell_ndims = _independent_ndims(region)
        self.is_whole = self.only_moves and all(law.is_whole for law in self.parts)
        is_plain = self.measure is not Measure.MIXED and all(law.free is True for law in self.laws)
        self.free = True if is_plain or self.is_elementwise else None
        spread = region.context.probe(self.inputs, self._spreads, [v.aval for v in self.outputs])
        for law in [] if self.only_moves else self.laws:
            is_uneven = law.free is not True or law.measure is not self.measure
            if law.free is None or (spread and (is_uneven or law.measure is Measure.MIXED)):
                raise NoDensityError(
                    f"{names([law])} lies on a surface or mixes point masses with a density, and "
                    f"what `{between[0].name}` at {between[0].location} makes of it has no "
                    "agreed density. Return the draw itself, or transform its elements one by one."
                )

    def _spreads(self, env: Env, ys: Sequence[Any]) -> bool:
        return self._solve(env, ys).spread

    def _solve(self, env: Env, ys: Sequence[Any]) -> Solution:
        outputs, given = ([items[i] for i in self.observed] for items in (self.outputs, ys))
        if len(set(outputs)) == len(outputs) and set(outputs) == set(self.unknowns):
            by_value = dict(zip(outputs, given, strict=True))
            return Solution([by_value[v] for v in self.unknowns], None, None, False)  # type: ignore[arg-type]

        def function(xs: list[Any]) -> list[Any]:
            inner = env.with_(self.unknowns, xs)
            return [inner[value] for value in outputs]

        ranges = [
            law.bounds if law.measure is Measure.CONTINUOUS else None
            for law in self.laws
            for _ in law.outputs
        ]
        avals = [value.aval for value in self.unknowns]
        try:
            return solve(function, avals, typed(given, outputs), per_element=True, ranges=ranges)
        except NonInvertibleError as error:
            owners = [law for law in self.laws for _ in law.outputs]
            raise refusal(error, [owners[i] for i in error.unresolved], self.region) from None  # type: ignore[attr-defined]

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        return self.recover(env, ys)[0]

    def recover(self, env: Env, ys: Sequence[Any]) -> tuple[Score, Env]:
        solution = self._solve(env, ys)
        env = env.with_(self.unknowns, typed(solution.unknowns, self.unknowns))
        scores, start = [], 0
        for law in self.laws:
            own = slice(start, start := start + len(law.outputs))
            xs = solution.unknowns[own]
            slack = 0.0 if self.only_moves else 16 * rounding(jnp.maximum(jnp.abs(real(xs[0])), 1))
            # A law made of steps runs them, and mustn't find their results given already.
            score = law.score(env.without(law.outputs) if law.region.steps else env, xs, slack)
            if solution.log_det is not None:
                terms = None if self.only_moves else solution.log_det[own]
                score = _with_jacobian(score, law, terms, solution.inside[own])
            scores.append(score)
        points = iter(self.parts[len(self.laws) :])
        for index, (y, value) in enumerate(zip(ys, self.outputs, strict=True)):
            if index not in self.observed:
                scores.append(next(points).score(env, [y]))
            elif solution.log_det is not None and y.dtype != value.dtype:
                # The cast to the output's type may have changed the value.
                scores.append(Score(jnp.where(y == y.astype(value.dtype), 0.0, -np.inf), 0))
        return joined(scores, self.cell_ndims), env


def _with_jacobian(
    score: Score, law: Law, log_dets: Sequence[Any] | None, inside: Sequence[Any]
) -> Score:
    """A score of what was recovered, as one of what it was recovered from."""

    def summed(ndims: int, logp: Any) -> Any:
        for index, possible in enumerate(inside):
            axes = tuple(range(ndims, jnp.ndim(possible)))
            if log_dets is not None and law.measure is not Measure.DISCRETE:
                term = (
                    log_dets[index] if law.free is True else jnp.where(law.free, log_dets[index], 0)
                )
                term = jnp.sum(term, axes)
                logp += jnp.where(score.dims > 0, term, 0) if law.measure is Measure.MIXED else term
            logp = jnp.where(jnp.all(possible, axes), logp, -np.inf)
        return logp

    terms = None
    if score.terms is not None and law.measure is not Measure.MIXED:
        is_aligned = all(x.shape[: score.terms.ndim] == score.terms.shape for x in inside)
        terms = summed(score.terms.ndim, score.terms) if is_aligned else None
    return Score(summed(law.cell_ndims, score.logp), score.dims, terms)


def _without_parameters(nodes: list[Node], outputs: Sequence[Any]) -> list[Node]:
    """The nodes that lead to the outputs directly, and not as a draw's parameters."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def _independent_ndims(region: Region) -> int:
    """How many leading axes run side by side from every draw to every output."""
    drawn = [value for law in region.laws for value in law.outputs]
    most = min(
        [law.cell_ndims for law in region.laws] + [len(v.shape) for v in region.outputs], default=0
    )
    for axis in range(most):
        axes = follow(region.steps, dict.fromkeys(drawn, axis))
        is_even = len({value.shape[axis] for value in [*drawn, *region.outputs]}) == 1
        if not (is_even and arrives(axes, [*drawn, *region.outputs], axis)):
            return axis
    return most


def refusal(error: Any, lost: Sequence[Law], region: Region) -> NoDensityError:
    """The planner's refusal, in terms of draws."""
    where = f"`{error.operation}` at {error.location}" if error.operation else None
    size = sum(math.prod(v.shape) for law in region.laws for v in law.outputs)
    if error.surplus or (not lost and size):
        return NoDensityError(
            f"Some outputs are fixed by the others{f', from {where} on' if where else ''}: there "
            f"is less randomness in {names(region.laws)} than in the result. Return only one of "
            "them, or draw with the full shape."
        )
    if where is None:
        return NoDensityError(
            f"The result doesn't reveal {names(lost)}, and only a finite draw or a sum of normals "
            "can be summed out. Return it too, or make it a named site and infer it."
        )
    return NoDensityError(
        f"{where} hides {names(lost)}: the result doesn't determine it, and no rule sums over the "
        "values that it may have had. Return it too, or make it a named site and infer it."
        + _HINTS.get(error.operation, "")
    )
