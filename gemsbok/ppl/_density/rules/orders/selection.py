"""A normal value that is kept or not by the sign of a correlated one, as in Heckman's model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import is_affine
from gemsbok._jaxpr import Graph, Node, Value, is_inexact, primal
from gemsbok.ppl import distributions
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.derive import Deriver, Rule, named
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Constant, Law, RandomNode, Subgraph
from gemsbok.ppl._density.observation import Mask, Observation, both, spread
from gemsbok.ppl._density.paths import between, determine
from gemsbok.ppl._density.recovery import Found, draw_within, merged, pick
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.elementwise_chains import last_chain
from gemsbok.ppl._density.rules.many_to_one.piecewise import scales_with
from gemsbok.ppl._density.rules.mixtures import OneOf
from gemsbok.ppl._density.rules.orders.labels import Labels, Totalled, Ways, labelled, unfolded
from gemsbok.ppl._density.scores import Score, marginalise, stacked
from gemsbok.ppl._density.spans import Span, log_mass
from gemsbok.ppl._tfp.load import tfd

Noises = list[Array]


class _Regression(NamedTuple):
    """For each element, the law of y, and the regression of the margin on y."""

    y: tfd.Distribution
    margin: tfd.Distribution
    slope: Array
    residual_scale: Array

    def margin_given(self, y: Array) -> tfd.Distribution:
        mean = self.margin.loc + self.slope * (y - self.y.loc)
        return distributions.Normal(mean, self.residual_scale)


class Selected(Law):
    """A normal y, less its mass where a correlated normal, the *margin*, is outside a span.

    Its density is that of y, times the chance of the span given y. It adds up to less than one.
    Both are affine in the noise of the subgraph's draws, and no noise reaches two elements, so
    their covariances take a few passes through the program, and no matrix.
    """

    how = "selected by a correlated normal"

    def __init__(self, subgraph: Subgraph, span: Span) -> None:
        super().__init__(subgraph, *subgraph.laws)
        self.outputs, self.span = subgraph.outputs[:1], span
        self.cell_ndims, self.noise_shapes = len(self.shape), list[tuple[int, ...]]()
        graph = subgraph.context.probe(self.inputs, self._trace)
        self.axes = [self._axes_of(part) for part in self.parts]
        self.is_valid = None not in self.axes and is_affine(graph, graph.inputs)

    def _trace(self, env: Env) -> Graph:
        def record(shape: tuple[int, ...]) -> Array:
            self.noise_shapes.append(shape)
            return jnp.zeros(shape, self.outputs[0].dtype)

        for part in self.parts:
            env = env.with_(part.outputs, part.from_noise(env, record))
        traced = jax.make_jaxpr(lambda noises: self._pair(env, noises))(self._zeros())
        return Graph.of(traced, lambda _: True).pruned()

    def _axes_of(self, part: Law) -> dict[int, int] | None:
        """For each long axis of y, the cell axis of a draw that runs with it. None if it mixes."""
        axes = {}
        for axis in range(part.cell_ndims):
            found = follow(self.subgraph.steps, dict.fromkeys(part.outputs, axis))
            first, *others = {found[v] for v in self.subgraph.outputs if v in found} or {None}
            if first is not None and not others and 1 < part.shape[axis] == self.shape[first]:
                axes[first] = axis
        return axes if len(axes) == sum(length > 1 for length in self.shape) else None

    def _zeros(self) -> Noises:
        return [jnp.zeros(shape, self.outputs[0].dtype) for shape in self.noise_shapes]

    def _with_draws(self, env: Env, noises: Noises) -> Env:
        supply = iter(noises)
        for part in self.parts:
            env = env.with_(part.outputs, part.from_noise(env, lambda _: next(supply)))
        return env

    def _pair(self, env: Env, noises: Noises) -> list[Array]:
        """The value and the margin. Parameters keep the derivatives that the user gave them."""
        given = env.without(list(self.subgraph.producers))
        given = given.with_(self.inputs, [given[value] for value in self.inputs])

        def of_noise(noises: Noises) -> list[Array]:
            drawn = self._with_draws(given.with_(), noises)
            return [drawn[value] for value in self.subgraph.outputs]

        return primal(of_noise)(noises)

    def _regression(self, env: Env) -> _Regression:
        (y, margin), linear = jax.linearize(lambda x: self._pair(env, x), self._zeros())
        transposed = jax.linear_transpose(linear, self._zeros())

        def covariances(of_y: Array, of_margin: Array) -> list[Array]:
            """Those of y and of the margin, with a weighted sum of the two."""
            return linear(*transposed([of_y, of_margin]))

        one, zero = jnp.ones_like(y), jnp.zeros_like(y)
        (variance, covariance), (_, own) = covariances(one, zero), covariances(zero, one)
        slope = covariance / variance
        # Taken from the residual's own coefficients, this keeps its digits at a high correlation.
        with_y, with_margin = covariances(-slope, one)
        left = jnp.maximum(with_margin - slope * with_y, jnp.finfo(y.dtype).eps ** 2 * own)
        normals = (distributions.Normal(m, jnp.sqrt(v)) for m, v in ((y, variance), (margin, own)))
        return _Regression(next(normals), next(normals), slope, jnp.sqrt(left))

    def total(self, env: Env) -> Array:
        """The log-probability that the margin lies in the span."""
        return log_mass(self._regression(env).margin, self.span)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        fit, is_finite = self._regression(env), jnp.isfinite(ys[0])
        y = jnp.where(is_finite, ys[0], 0).astype(self.outputs[0].dtype)
        logp = fit.y.log_prob(y) + log_mass(fit.margin_given(y), self.span)
        return Score(logp, 1).only(is_finite)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        return self.recover_given(env, key, given.ys[0], given.seen[0])

    def recover_given(self, env: Env, key: Array, y: Array | None, seen: Mask) -> Found:
        """Draw the margin, and then the noise by Matheron's rule. Without y, it is left free."""
        fit, dtype = self._regression(env), self.outputs[0].dtype
        keys = iter(jax.random.split(key, 1 + len(self.noise_shapes) + len(self.parts)))
        law = fit.margin if y is None else fit.margin_given(y)
        margin = draw_within(lambda s: log_mass(law, s), self.outputs[0], next(keys), [self.span])
        fresh = [jax.random.normal(next(keys), shape, dtype) for shape in self.noise_shapes]
        (own_y, own_margin), pull_back = jax.vjp(lambda x: self._pair(env, x), fresh)
        if y is None:
            moves = [jnp.zeros_like(own_y), (margin - own_margin) / law.scale**2]
        else:  # y and the residual are independent, so each is moved on its own
            residual = (margin - own_margin - fit.slope * (y - own_y)) / law.scale**2
            moves = [(y - own_y) / fit.y.scale**2 - fit.slope * residual, residual]
        (shifts,) = pull_back([x.astype(dtype) for x in Observation(moves, [seen] * 2).filled(0)])
        drawn, founds = self._with_draws(env, list(map(jnp.add, fresh, shifts))), []
        for part, axes in zip(self.parts, self.axes, strict=True):
            xs = [drawn[value] for value in part.outputs]
            own = Observation(xs, [self._behind(seen, part, axes or {})] * len(xs))
            founds.append(part.recover(drawn.without(part.outputs), next(keys), own))
        return merged(*founds)

    def _behind(self, seen: Mask, part: Law, axes: dict[int, int]) -> Mask:
        """The mask of a draw's cells that bear on the elements that were seen."""
        if seen is None:
            return None
        flags = jnp.squeeze(spread(seen, self.shape))
        places = [axes[axis] for axis in sorted(axes)]
        return lax.broadcast_in_dim(flags.transpose(np.argsort(places)), part.cells, sorted(places))


class _Side(NamedTuple):
    """The law of the result on one side of the comparison, and that of the normals there."""

    piece: Law
    normals: Selected

    @property
    def is_independent(self) -> bool:
        return not scales_with(self.normals, self.piece)


class Selection(OneOf, Totalled):
    """The sum of a piece for each side of a comparison. With `ways`, the labels allow only some."""

    def __init__(self, subgraph: Subgraph, sides: Sequence[_Side], ways: Ways | None) -> None:
        super().__init__(subgraph, [side.piece for side in sides])
        self.sides, self.ways, self.has_mass = sides, ways, False

    def _by_side(self, env: Env, ys: Sequence[Array], slack: Slack) -> list[Score]:
        weights = [side.normals.total(env) if side.is_independent else 0.0 for side in self.sides]
        pairs = zip(self.parts, weights, strict=True)
        return [piece.score(env, ys, slack).plus(weight) for piece, weight in pairs]

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        scores = self._by_side(env, ys, slack)
        return marginalise(scores) if self.ways is None else self.ways.added_up(env, scores)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        keys, founds = iter(jax.random.split(key, 5)), []
        scores = stacked(self._by_side(env, given.ys, given.slack))
        taken = pick(next(keys), scores.only(self.ways.allowed(env)) if self.ways else scores)
        for place, side in enumerate(self.sides):
            own = given.within(taken == place)
            founds.append(side.piece.recover(env, next(keys), own))
            if side.is_independent:
                founds.append(side.normals.recover_given(env, next(keys), None, own.seen[0]))
        return merged(*founds)

    def _chances(self, env: Env) -> Score:
        chances = stacked([Score(side.normals.total(env), 0) for side in self.sides])
        return chances.only(self.ways.allowed(env)) if self.ways else chances

    def total(self, env: Env) -> Array:
        return marginalise(self._chances(env)).logp

    def recover_unseen(self, env: Env, key: Array, where: Mask) -> Found:
        first, *keys = jax.random.split(key, 3)
        taken, founds = pick(first, self._chances(env)), []
        for place, (side, own) in enumerate(zip(self.sides, keys, strict=True)):
            founds.append(side.normals.recover_given(env, own, None, both(where, taken == place)))
        return merged(*founds)


def _choice(subgraph: Subgraph, result: Value) -> tuple[Value, list[Value]] | None:
    """The flag and the two cases, if a value is `where(flag, a, b)` or `flag * a`."""
    node = subgraph.producers[result]
    if node.name == "select_n" and node.inputs[0].dtype == bool:
        return node.inputs[0], node.inputs[1:]
    for factor, other in (
        zip(node.inputs, node.inputs[::-1], strict=True) if node.name == "mul" else ()
    ):
        cast = subgraph.producers.get(factor)
        if cast and cast.name == "convert_element_type" and cast.inputs[0].dtype == bool:
            zero = np.broadcast_to(np.zeros((), result.dtype), result.shape)
            return cast.inputs[0], [Value.constant(zero), other]
    return None


def _comparison(subgraph: Subgraph, flag: Value) -> tuple[Node, bool] | None:
    """The inequality behind a flag, and whether the flag is its negation."""
    node = subgraph.producers.get(flag)
    if isinstance(node, Node) and node.name == "not":
        found = _comparison(subgraph, node.inputs[0])
        return found and (found[0], not found[1])
    is_inequality = isinstance(node, Node) and node.name in ("lt", "le", "gt", "ge")
    return (node, False) if is_inequality and is_inexact(node.inputs[0]) else None  # type: ignore[return-value, union-attr]


def _selection(
    subgraph: Subgraph, test: Node, cases: Sequence[Value], deriver: Deriver, ways: Ways | None
) -> Law | None:
    """The law of a subgraph's output, which is the first case where the test fails."""
    (result,) = subgraph.outputs
    if any(v.shape != result.shape for v in [*test.outputs, *filter(subgraph.is_random, cases)]):
        return None
    margin = Value(test.inputs[0].aval.update(shape=result.shape))
    gap = Node(
        lax.sub_p,
        {},
        test.inputs[:: 1 if test.name in ("gt", "ge") else -1],
        [margin],
        test.location,
    )
    whole = Subgraph(subgraph.context, [*subgraph.steps, gap], [])
    draws = [set(whole.behind([value]).laws) for value in [margin, *cases]]
    if not all(law.is_normal for law in draws[0]) or not draws[0] & (draws[1] | draws[2]):
        return None
    spans, sides = [Span(high=0.0), Span(low=0.0)], {}
    for place, (case, span) in enumerate(zip(cases, spans, strict=True)):
        if draws[1 + place] & (draws[0] | draws[2 - place]):
            if (side := _correlated_side(whole, case, margin, span, deriver)) is None:
                return None
            sides[place] = side
    for place in {0, 1} - set(sides):
        case, normals = cases[place], Selected(sides[1 - place].normals.subgraph, spans[place])
        is_random = whole.is_random(case)
        piece = deriver.law_of(whole, case) if is_random else Constant(subgraph.context, case)
        if not piece.is_elementwise:
            return None
        sides[place] = _Side(piece, normals)
    return Selection(subgraph, [sides[0], sides[1]], ways)


def _correlated_side(
    whole: Subgraph, case: Value, margin: Value, span: Span, deriver: Deriver
) -> _Side | None:
    """A case that is normal, or an elementwise function of a normal, as a wage is of its log."""
    entry = last_chain(whole.behind([case]))[0]
    if determine(whole, [entry or case], [margin]):
        return None  # it is a function of one draw, which other rules take
    for y in filter(None, dict.fromkeys([case, entry])):
        pair = whole.behind([y, margin])
        are_normal = all(law.is_normal and not law.has_atoms for law in pair.laws)
        if are_normal and y.dtype == margin.dtype and (normals := Selected(pair, span)).is_valid:
            steps = [RandomNode(normals, whole.producers[y].location), *between(whole, [y], [case])]
            side = _Side(deriver.law_of(Subgraph(whole.context, steps, [case]), case), normals)
            return None if side.is_independent else side
    return None


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    subgraph = unfolded(subgraph)
    choice = _choice(subgraph, subgraph.outputs[0])
    if choice is None or (found := _comparison(subgraph, choice[0])) is None:
        return None
    return _selection(subgraph, found[0], choice[1][:: -1 if found[1] else 1], deriver, None)


def _with_its_flag(
    subgraph: Subgraph, value: Value, labels: Labels, deriver: Deriver
) -> Iterator[tuple[Law, Ways]]:
    if len(labels.sources) != 1 or (found := _comparison(subgraph, labels.sources[0])) is None:
        return
    test, ways = found[0], Ways(labels, [np.array([False, True])])
    result, cases = value, [value, value]  # unless there is a choice, it is seen on both sides
    for step in subgraph.behind([value]).steps:
        choice = _choice(subgraph, step.outputs[0])
        if choice and (own := _comparison(subgraph, choice[0])) and own[0] is test:
            result, cases = step.outputs[0], choice[1][:: -1 if own[1] else 1]
    part = subgraph.behind([result, *test.outputs])
    part.outputs = [result]
    if (law := _selection(part, test, cases, deriver, ways)) is not None:
        yield law, ways


SELECTED = Rule(_find, ends_in=named("select_n", "mul"))
SELECTION_TOLD = labelled(_with_its_flag)
