"""Laws of one-to-one functions of draws, by the change of variables."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._analysis import MOVES
from gemsbok._errors import NoDensityError, NonInvertibleError
from gemsbok._jaxpr import Node, Value, is_inexact
from gemsbok.inverse._internal import Solution, solve
from gemsbok.ppl._density.atoms import has_atoms, irregular_nodes
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.law import Constant, Env, Law, Subgraph, joint_measure, names, typed
from gemsbok.ppl._density.rounding import own_rounding
from gemsbok.ppl._density.scores import Score, joined, real, rounding
from gemsbok.ppl._tfp.support import Measure

_SURVIVAL = " For censored times, return minimum(time, limit) alone: it tells which were censored."
_HINTS = {
    **dict.fromkeys(["min", "max"], _SURVIVAL),
    **dict.fromkeys(["lt", "le", "gt", "ge"], _SURVIVAL + " For classes, use jnp.digitize."),
}


class Solved(Law):
    """Any one-to-one function of any laws, whose parameters may depend on one another."""

    def __init__(self, region: Subgraph, *, may_be_fixed: bool = False) -> None:
        fixed = [Constant(region.context, v) for v in region.outputs if not region.is_random(v)]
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
        self.cell_ndims = independent_ndims(region)
        self.is_integer = self.only_moves and all(law.is_integer for law in self.parts)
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

        if irregular := irregular_nodes(region):
            self._refuse_to_undo(irregular)

    def _refuse_to_undo(self, irregular: dict[Node, list[Value]]) -> None:
        """Refuse unless the draws can be found with those nodes run only forward."""
        types = [value.aval for value in self.outputs]
        try:
            self.region.context.probe(self.inputs, partial(self._solve, blocked=irregular), types)
        except NoDensityError:
            node = next(iter(irregular))
            with_atoms = [law for law in self.laws if law.measure is not Measure.CONTINUOUS]
            raise NoDensityError(
                f"`{node.name}` at {node.location} is applied to a value with point masses, from "
                f"{names(with_atoms)}, and can't be undone exactly at each of them. Return the "
                "draw itself too, or make it a named site."
            ) from None

    def _spreads(self, env: Env, ys: Sequence[Any]) -> bool:
        return self._solve(env, ys).spread

    def _solve(
        self, env: Env, ys: Sequence[Any], blocked: dict[Node, list[Value]] | None = None
    ) -> Solution:
        outputs, given = ([items[i] for i in self.observed] for items in (self.outputs, ys))
        if len(set(outputs)) == len(outputs) and set(outputs) == set(self.unknowns):
            by_value = dict(zip(outputs, given, strict=True))
            return Solution([by_value[v] for v in self.unknowns], None, None, False)  # type: ignore[arg-type]

        def function(xs: list[Any]) -> list[Any]:
            inner = env.with_(self.unknowns, xs)
            for node, inputs in (blocked or {}).items():
                args = [_one_way(inner[v]) if v in inputs else inner[v] for v in node.inputs]
                inner.assign(node.outputs, node.apply(args))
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
            raise refusal(error, [owners[i] for i in error.unresolved], self.region) from None

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        return self._recover(env, ys, slack)[0]

    def recover(self, env: Env, ys: Sequence[Any]) -> tuple[Score, Env]:
        return self._recover(env, ys, 0.0)

    def _tolerance(self, env: Env, ys: Sequence[Any]) -> Any:
        """How far rounding may have moved any output of a cell, as all may feed the inverse."""
        floats = [i for i in self.observed if is_inexact(self.outputs[i])]
        each = [
            4 * (rounding(1 + abs(real(ys[i]))) + env.tolerance(self.outputs[i])) for i in floats
        ]
        return reduce(jnp.maximum, map(self._most_in_cell, each), 0.0)

    def _most_in_cell(self, array: Any) -> Any:
        return jnp.max(array, tuple(range(self.cell_ndims, jnp.ndim(array))), initial=0)

    def _over(self, value: Value, by_cell: Any) -> Any:
        """Something of each cell, for each element of a value."""
        cells = jnp.broadcast_to(by_cell, value.shape[: self.cell_ndims])
        return lax.broadcast_in_dim(cells, value.shape, range(self.cell_ndims))

    def _recover(self, env: Env, ys: Sequence[Any], slack: Any) -> tuple[Score, Env]:
        solution = self._solve(env, ys)
        env = env.with_(self.unknowns, typed(solution.unknowns, self.unknowns))
        is_rounded = has_atoms(self.region) and not self.only_moves
        reach = self._most_in_cell(slack) + (self._tolerance(env, ys) if is_rounded else 0.0)
        scores, start = [], 0
        for law in self.laws:
            own = slice(start, start := start + len(law.outputs))
            xs, own_slack = solution.unknowns[own], 0.0
            if law.measure is not Measure.CONTINUOUS and len(xs) == 1 and is_inexact(xs[0]):
                own_slack = self._over(law.outputs[0], reach)
                if is_rounded:
                    slope = jnp.exp(lax.stop_gradient(solution.log_det[own][0]))
                    own_slack = own_slack * slope + own_rounding(xs[0])
            # A law made of steps runs them, and mustn't find their results given already.
            score = law.score(env.without(law.outputs) if law.region.steps else env, xs, own_slack)
            if solution.log_det is not None:
                terms = None if self.only_moves else solution.log_det[own]
                score = with_jacobian(score, law, terms, solution.inside[own])
            scores.append(score)
        points = iter(self.parts[len(self.laws) :])
        for index, (y, value) in enumerate(zip(ys, self.outputs, strict=True)):
            if index not in self.observed:
                scores.append(next(points).score(env, [y]))
            elif solution.log_det is not None and y.dtype != value.dtype:
                # The cast to the output's type may have changed the value.
                scores.append(Score(jnp.where(y == y.astype(value.dtype), 0.0, -np.inf), 0))
        score = joined(scores, self.cell_ndims)
        if is_rounded:
            # Traced parameters may leave the function not one-to-one, which the planner marks.
            marks = [self._most_in_cell(jnp.isnan(x).astype(int)) for x in solution.log_det]
            score = Score(jnp.where(reduce(jnp.add, marks) > 0, np.nan, score.logp), score.dims)
        return score, env


def _one_way(x: Any) -> Any:
    """Something of x's type that depends on x, and that the planner can't undo."""
    return lax.floor(x) if is_inexact(x) else x & x


def with_jacobian(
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


def independent_ndims(region: Subgraph) -> int:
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


def refusal(error: Any, lost: Sequence[Law], region: Subgraph) -> NoDensityError:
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
