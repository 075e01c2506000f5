"""Laws of one-to-one functions of draws, by the change of variables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import MOVES
from gemsbok._errors import NoDensityError, NonInvertibleError
from gemsbok._jaxpr import Node, Value, ancestors, is_inexact
from gemsbok.inverse._internal import Solution, solve
from gemsbok.ppl._density.atoms import irregular_nodes
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.gaps import entries_behind
from gemsbok.ppl._density.law import Constant, Law, LawSupport, RandomNode, Subgraph, names, typed
from gemsbok.ppl._density.observation import Mask, Observation, spread
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack, own_rounding, rounding
from gemsbok.ppl._density.scores import Score, certain, joined
from gemsbok.ppl._density.spans import real
from gemsbok.ppl._tfp.support import Measure

_SURVIVAL = " For censored times, return minimum(time, limit), and time < limit if you like."
_HINTS = {
    **dict.fromkeys(["min", "max"], _SURVIVAL),
    **dict.fromkeys(["lt", "le", "gt", "ge"], _SURVIVAL + " For classes, use jnp.digitize."),
}


class Solved(Law):
    """Any one-to-one function of any laws, whose parameters may depend on one another.

    The inverse planner finds the draws, which are its *unknowns*, from the outputs. Each law then
    scores its own, given the others, and the log-determinant of the inverse is added.
    """

    def __init__(self, subgraph: Subgraph, *, may_be_fixed: bool = False) -> None:
        fixed = [v for v in subgraph.outputs if not subgraph.is_random(v)]
        super().__init__(subgraph, *subgraph.laws, *(Constant(subgraph.context, v) for v in fixed))
        if fixed and not may_be_fixed:
            raise NoDensityError(
                f"Output {subgraph.outputs.index(fixed[0])} of the program depends on no "
                "draw from its key, so it has no density. Return only what is random, and draw "
                "with that key: neither NumPy's draws nor another key's count."
            )
        self.laws = subgraph.laws
        self.unknowns = [value for law in self.laws for value in law.outputs]
        self.observed = [i for i, value in enumerate(self.outputs) if subgraph.is_random(value)]
        # A draw's parameters don't count: the nodes before them are only ever run forward.
        between = ancestors(self.outputs, {*self.unknowns, *self.inputs})
        self.only_moves = all(node.name in MOVES for node in between)
        self.how = "" if self.only_moves else "inverted"
        self.cell_ndims = independent_ndims(subgraph)
        union = LawSupport.union(self.parts, is_elementwise=self.is_elementwise)
        is_integer = self.only_moves and union.is_integer
        self.support = LawSupport(union.measure, is_integer=is_integer, free=union.free)
        types = [value.aval for value in self.outputs]
        probe = subgraph.context.probe
        self.shares_jacobian = probe(self.inputs, lambda *x: self._solve(*x).spread, types)
        self.is_rounded = any(law.has_atoms for law in self.laws) and not self.only_moves
        for law in [] if self.only_moves else self.laws:
            is_uneven = law.support.free is not True or law.support.measure is not union.measure
            if law.support.free is None or (self.shares_jacobian and (is_uneven or law.is_mixed)):
                raise NoDensityError(
                    f"{names([law])} lies on a surface or mixes point masses with a density, and "
                    f"what `{between[0].name}` at {between[0].location} makes of it has no "
                    "agreed density. Return the draw itself, or transform its elements one by one."
                )

        if irregular := irregular_nodes(subgraph):
            self._refuse_to_undo(irregular)

    def _refuse_to_undo(self, irregular: dict[Node, list[Value]]) -> None:
        """Refuse unless the draws can be found with those nodes run only forward."""
        types = [value.aval for value in self.outputs]
        try:
            self.subgraph.context.probe(self.inputs, partial(self._solve, blocked=irregular), types)
        except NoDensityError:
            node = next(iter(irregular))
            with_atoms = [law for law in self.laws if law.has_atoms]
            raise NoDensityError(
                f"`{node.name}` at {node.location} is applied to a value with point masses, from "
                f"{names(with_atoms)}, and can't be undone exactly at each of them. Return the "
                "draw itself too, or make it a named site."
            ) from None

    def _solve(
        self, env: Env, ys: Sequence[Array], blocked: dict[Node, list[Value]] | None = None
    ) -> Solution:
        outputs, given = [self.outputs[i] for i in self.observed], [ys[i] for i in self.observed]
        if len(set(outputs)) == len(outputs) and set(outputs) == set(self.unknowns):
            by_value = dict(zip(outputs, given, strict=True))
            return Solution([by_value[v] for v in self.unknowns], None, None, False)  # type: ignore[arg-type]

        def function(xs: list[Array]) -> list[Array]:
            inner = env.with_(self.unknowns, xs)
            for node, inputs in (blocked or {}).items():
                args = [_one_way(inner[v]) if v in inputs else inner[v] for v in node.inputs]
                inner.assign(node.outputs, node.apply(args))
            return [inner[value] for value in outputs]

        owners = [law for law in self.laws for _ in law.outputs]
        ranges = [None if law.has_atoms else law.support.bounds for law in owners]
        avals = [value.aval for value in self.unknowns]
        try:
            return solve(function, avals, typed(given, outputs), per_element=True, ranges=ranges)
        except NonInvertibleError as error:
            lost = [owners[i] for i in error.unresolved]
            raise planner_refusal(error, lost, self.subgraph) from None

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.reveal(env, ys, slack)[0]

    def _tolerance(self, env: Env, ys: Sequence[Array]) -> Array:
        """How far rounding may have moved any output of a cell, as all may feed the inverse."""
        pairs = [(ys[i], self.outputs[i]) for i in self.observed if is_inexact(self.outputs[i])]
        each = [4 * (rounding(1 + abs(real(y))) + env.tolerance(value)) for y, value in pairs]
        return reduce(jnp.maximum, map(self._most_in_cell, each), jnp.zeros(()))

    def _most_in_cell(self, array: Slack) -> Array:
        return jnp.max(array, tuple(range(self.cell_ndims, jnp.ndim(array))), initial=0)

    def _over(self, value: Value, by_cell: Array) -> Array:
        """Something of each cell, for each element of a value."""
        cells = jnp.broadcast_to(by_cell, value.shape[: self.cell_ndims])
        return lax.broadcast_in_dim(cells, value.shape, range(self.cell_ndims))

    def _masks_of_unknowns(self, given: Observation) -> list[Mask]:
        """Which entries of the draws the seen outputs determine. No other may bear on those."""
        if given.keeps_whole(self.cell_ndims):
            return [given.seen[0]] * len(self.unknowns)
        masks = {self.outputs[i]: given.seen[i] for i in self.observed}
        if any(isinstance(mask, jax.Array) for mask in masks.values()):
            are_apart = all(m is None or self.subgraph.readers[v] == 1 for v, m in masks.items())
            if are_apart and set(masks) == set(self.unknowns):
                return [masks[value] for value in self.unknowns]
            raise self.gap_refusal()
        seen = {value: np.asarray(spread(mask, value.shape)) for value, mask in masks.items()}
        behind = entries_behind(self.subgraph, seen)
        # The function is one-to-one, so as many outputs as there are entries behind them fix those.
        surplus = sum(behind[v].sum() for v in self.unknowns) - sum(map(np.sum, seen.values()))
        if surplus or self.shares_jacobian:
            raise self.gap_refusal()
        return [behind[value] for value in self.unknowns]

    def _solved(self, env: Env, given: Observation) -> "_Solved":
        masks, ys = self._masks_of_unknowns(given), given.filled(self.support.filler)
        solution = self._solve(env, ys)
        reach = self._most_in_cell(given.slack)
        if self.is_rounded:
            solved = env.with_(self.unknowns, typed(solution.unknowns, self.unknowns))
            reach += self._tolerance(solved, ys)
        parts, filled = [], []
        for law, own in self._slices():
            xs = solution.unknowns[own]
            slack: Slack = 0.0
            if law.has_atoms and len(xs) == 1 and is_inexact(xs[0]):
                slack = self._over(law.outputs[0], reach)
                if self.is_rounded:
                    slope = jnp.exp(lax.stop_gradient(solution.log_det[own][0]))
                    slack = slack * slope + own_rounding(xs[0])
            parts.append(Observation.of(xs, masks[own], slack))
            filled += parts[-1].filled(law.support.filler)
        return _Solved(solution, parts, env.with_(self.unknowns, typed(filled, self.unknowns)))

    def _slices(self) -> Iterator[tuple[Law, slice]]:
        """Each law, with the places of its outputs among the unknowns."""
        start = 0
        for law in self.laws:
            yield law, slice(start, start := start + len(law.outputs))

    def reveal(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> tuple[Score, Env]:
        return self._scored(env, Observation.of(ys, slack=slack))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        return self._scored(env, given)[0]

    def _scored(self, env: Env, given: Observation) -> tuple[Score, Env]:
        (solution, parts, env), scores = self._solved(env, given), []
        for (law, own), part in zip(self._slices(), parts, strict=True):
            score = law.score_seen(_before(law, env), part)
            if solution.log_det is not None:
                terms = replace(part, ys=solution.log_det[own]).filled(0)
                inside = replace(part, ys=solution.inside[own]).filled(True)
                score = with_jacobian(score, law, None if self.only_moves else terms, inside, part)
            scores.append(score)
        points = iter(self.parts[len(self.laws) :])
        for index, (y, value) in enumerate(zip(given.ys, self.outputs, strict=True)):
            seen = given.seen[index]
            if index not in self.observed:
                scores.append(next(points).score_seen(env, Observation([y], [seen])))
            elif solution.log_det is not None and y.dtype != value.dtype:
                # The cast to the output's type may have changed the value.
                scores.append(Score(certain(y == y.astype(value.dtype)), 0).kept(seen))
        score = self._in_output_order(joined(scores, self.cell_ndims))
        if self.is_rounded:
            # Traced parameters may leave the function not one-to-one, which the planner marks.
            marks = [self._most_in_cell(jnp.isnan(x).astype(int)) for x in solution.log_det]
            score = score.unless(reduce(jnp.add, marks) > 0)
        return score, env

    def _in_output_order(self, score: Score) -> Score:
        """The score with its terms' axes as the output has them, as after a vmap of a scan."""
        if score.terms is None or len(self.unknowns) != 1 or len(self.outputs) != 1:
            return score
        steps, axes = self.subgraph.steps, range(score.terms.ndim)
        places = [follow(steps, {self.unknowns[0]: a}).get(self.outputs[0], -1) for a in axes]
        if set(places) != set(axes):
            return score
        return replace(score, terms=jnp.moveaxis(score.terms, axes, cast(list[int], places)))

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        _, parts, env = self._solved(env, given)
        each = zip(self.laws, jax.random.split(key, len(self.laws)), parts, strict=True)
        return merged(*(law.recover(_before(law, env), own, part) for law, own, part in each))


class _Solved(NamedTuple):
    """What the inverse found."""

    solution: Solution
    parts: list[Observation]  # of each law's outputs
    env: Env  # which knows them


def _before(law: Law, env: Env) -> Env:
    """A law made of steps runs them, and mustn't find their results given already."""
    return env.without(law.outputs) if law.subgraph.steps else env


def _one_way(x: Array) -> Array:
    """Something of x's type that depends on x, and that the planner can't undo."""
    return lax.floor(x) if is_inexact(x) else x & x


def with_jacobian(
    score: Score,
    law: Law,
    log_dets: Sequence[Array] | None,
    inside: Sequence[Array],
    given: Observation | None = None,
) -> Score:
    """The change of variables: the score of x becomes that of y, by adding log |dx/dy|."""
    free = law.support.free
    if isinstance(free, np.ndarray) and given and not given.keeps_whole(law.cell_ndims):
        # On a simplex with an entry missing, every entry that was seen is free.
        free = free | ~spread(given.seen[0], law.shape).all(-1, keepdims=True)

    def summed(ndims: int, logp: Array) -> Array:
        for index, possible in enumerate(inside):
            axes = tuple(range(ndims, jnp.ndim(possible)))
            if log_dets is not None and law.support.measure is not Measure.DISCRETE:
                term = jnp.sum(log_dets[index], axes, where=None if free is True else free)
                logp += jnp.where(score.dims > 0, term, 0) if law.is_mixed else term
            logp = jnp.where(jnp.all(possible, axes), logp, -np.inf)
        return logp

    terms = None
    if score.terms is not None and not law.is_mixed:
        is_aligned = all(x.shape[: score.terms.ndim] == score.terms.shape for x in inside)
        terms = summed(score.terms.ndim, score.terms) if is_aligned else None
    return Score(summed(law.cell_ndims, score.logp), score.dims, terms)


def independent_ndims(subgraph: Subgraph) -> int:
    """How many leading axes run side by side from every draw to every output."""
    drawn = [value for law in subgraph.laws for value in law.outputs]
    ranks = [len(value.shape) for value in subgraph.outputs]
    most = min([*ranks, *(law.cell_ndims for law in subgraph.laws)], default=0)
    for axis in range(most):
        axes = follow(subgraph.steps, dict.fromkeys(drawn, axis))
        is_even = len({value.shape[axis] for value in [*drawn, *subgraph.outputs]}) == 1
        if not (is_even and arrives(axes, [*drawn, *subgraph.outputs], axis)):
            return axis
    return most


def planner_refusal(
    error: NonInvertibleError, lost: Sequence[Law], subgraph: Subgraph
) -> NoDensityError:
    """The planner's refusal, in terms of draws."""
    where = f"`{error.operation}` at {error.location}" if error.operation else None
    size = sum(math.prod(v.shape) for law in subgraph.laws for v in law.outputs)
    if error.surplus or (not lost and size):
        return NoDensityError(
            f"Some outputs are fixed by the others{f', from {where} on' if where else ''}: there "
            f"is less randomness in {names(subgraph.laws)} than in the result. Return only one of "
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
        + _HINTS.get(error.operation or "", "")
    )


def _find(subgraph: Subgraph, deriver: Deriver) -> Law:
    # What the planner can't undo exactly at an atom is left to the rules for one draw.
    casts = [
        step
        for step in subgraph.steps
        if isinstance(step, Node)
        and step.name == "convert_element_type"
        and isinstance(subgraph.producers.get(step.inputs[0]), RandomNode)
        and is_inexact(step.outputs[0])
        and not is_inexact(step.inputs[0])
    ]
    for node in [*reversed(irregular_nodes(subgraph)), *casts]:
        subgraph = deriver.fold(subgraph, node) if node in subgraph.steps else subgraph
    return Solved(subgraph, may_be_fixed=deriver.may_be_fixed)


INVERTED = Rule(_find, reveals_draws=True)
