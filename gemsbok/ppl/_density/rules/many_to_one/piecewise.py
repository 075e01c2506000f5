"""A `where` on a draw's own size, as in `where(x > 0, x, 0.5)`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import Interval
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Value, is_inexact
from gemsbok.ppl._density.conditions import conditions
from gemsbok.ppl._density.derive import Deriver, Rule, named, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, RandomNode, Subgraph
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.paths import between, is_summable, keeps_axes
from gemsbok.ppl._density.recovery import Found, Known, merged, pick
from gemsbok.ppl._density.rounding import Slack, own_rounding
from gemsbok.ppl._density.rules.elementwise import Mapped
from gemsbok.ppl._density.rules.elementwise_chains import ELEMENTWISE
from gemsbok.ppl._density.rules.many_to_one.binning import Binned
from gemsbok.ppl._density.rules.many_to_one.folds import Folded
from gemsbok.ppl._density.rules.mixtures import OneOf
from gemsbok.ppl._density.rules.orders.extremes import Censored
from gemsbok.ppl._density.scores import Score, marginalise, total_mass
from gemsbok.ppl._density.spans import Span, signed, stacked_spans

# Pieces of pieces multiply, so beyond this depth a function goes to the planner if it can. That is
# the last resort, since traced parameters may then turn out to leave it not one-to-one.
_MOST_NESTED = 4
_WIDENINGS = 1, 2**4, 2**8, 2**12, 2**16


class Restricted(Law):
    """A law, less its mass outside some spans.

    Unless `is_normalised`, it adds up to less than one, which saves finding that mass.
    """

    is_normalised = False

    def __init__(self, base: Law, spans: Callable[[Env], list[Span]], bounds: Interval) -> None:
        super().__init__(base.subgraph, base)
        self.inputs, self.draws, self.base, self.spans = base.inputs, base.draws, base, spans
        self.cell_ndims, self.has_mass = base.cell_ndims, base.has_mass
        self.support = replace(base.support, bounds=bounds, values=None)
        # Among what `recover` finds, this marks the elements that it was asked about.
        self.asked = Value(base.outputs[0].aval)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        return self.base.recover(env, key, given) | {self.asked: Known(given.ys[0], given.seen[0])}

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        y, spans = signed(ys[0]), self.spans(env)
        unrestricted = self.base.score(env, ys, slack)
        score = unrestricted.plus(-self.log_normaliser(env))
        y = jnp.round(y) if self.support.is_integer else y
        is_inside = reduce(jnp.logical_or, (span.contains(y) for span in spans))
        if self.support.is_integer or not self.has_atoms or not is_inexact(y):
            return score.only(is_inside)
        is_found, is_atom_inside = self._locate_atom(env, y, slack, unrestricted.logp)
        return score.only(jnp.where(is_found & (score.dims == 0), is_atom_inside, is_inside))

    def _locate_atom(self, env: Env, y: Array, slack: Slack, logp: Array) -> tuple[Array, Array]:
        """Whether an atom of that mass lies near y, and whether the spans hold it.

        The base takes a value for an atom if only rounding parts them, and an end may lie between.
        How much the base rounds isn't known here, so ever wider windows are tried.
        """

        def holds_it(factor: Array, span: Span) -> Array:
            window = Span(y, y).loosened(slack + factor * own_rounding(y))
            mass = self.base.mass(env.with_(), window & span)
            return jnp.broadcast_to(mass > logp - np.log(2), self.shape)

        spans = stacked_spans([Span(-np.inf, np.inf), *self.spans(env)], self.shape, y.dtype)
        factors = jnp.array(_WIDENINGS, y.dtype)
        held = jax.vmap(jax.vmap(holds_it, (None, 0)), (0, None))(factors, spans)
        is_found, is_inside = held[:, 0], held[:, 1:].any(1)
        narrowest = jnp.argmax(is_found, 0)[None]
        return is_found.any(0), jnp.take_along_axis(is_inside, narrowest, 0)[0]

    def mass(self, env: Env, span: Span) -> Array:
        return self.mass_before(env, span) - self.log_normaliser(env)

    def mass_before(self, env: Env, span: Span) -> Array:
        return total_mass([self.base.mass(env, span & own) for own in self.spans(env)])

    def log_normaliser(self, env: Env) -> Slack:
        if not self.is_normalised:
            return 0.0
        total = self.mass_before(env, Span())
        return jnp.where(total == -np.inf, 0, total)

    def axis_of(self, value: Value, axis: int) -> int | None:
        return self.base.axis_of(value, axis)


class Piecewise(OneOf):
    """The sum of one piece for each side of the comparison: its case, on that side's draws."""

    how = "pieces added"

    def __init__(
        self, subgraph: Subgraph, pieces: Sequence[Law], sides: Sequence[Restricted]
    ) -> None:
        super().__init__(subgraph, pieces)
        self.sides = sides
        for piece, side in zip(pieces, sides, strict=True):
            side.is_normalised = not scales_with(side, piece)
        self.derivation = list(dict.fromkeys([*sides[0].derivation, *self.derivation]))

    def _weighted(self, env: Env) -> Iterator[tuple[Law, Slack]]:
        for piece, side in zip(self.parts, self.sides, strict=True):
            yield piece, side.mass_before(env, Span()) if side.is_normalised else 0.0

    def _by_side(self, env: Env, ys: Sequence[Array], slack: Slack) -> list[Score]:
        return [law.score(env, ys, slack).plus(weight) for law, weight in self._weighted(env)]

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return marginalise(self._by_side(env, ys, slack))

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        keys, founds = iter(jax.random.split(key, 7)), []
        scores = self._by_side(env, given.ys, given.slack)
        taken = pick(next(keys), [score.spread(self.shape) for score in scores])
        for place, (piece, side) in enumerate(zip(self.parts, self.sides, strict=True)):
            own = given.within(taken == place)
            founds.append(found := piece.recover(env, next(keys), own))
            asked = found.pop(side.asked, None)
            if side.is_normalised:  # where the piece ignores the draw, only its side is known
                x = side.base.draw_within(env, next(keys), side.spans(env))
                left = own.within(~spread(asked.where, side.shape)) if asked else own
                founds.append(side.base.recover(env, next(keys), left.instead(x)))
        return merged(*founds)

    def mass(self, env: Env, span: Span) -> Array:
        return total_mass([law.mass(env, span) + weight for law, weight in self._weighted(env)])


def scales_with(side: Law, law: Law) -> bool:
    """Whether a law always has the side's total mass. One that may ignore the draw doesn't."""
    if isinstance(law, Piecewise):
        return scales_with(side, law.sides[0].base)
    is_function = isinstance(law, Binned | Censored | Folded | Mapped | Restricted)
    return law is side or (is_function and scales_with(side, law.parts[0]))


def _depth_of_pieces(law: Law) -> int:
    if isinstance(law, Piecewise):
        return 1 + _depth_of_pieces(law.sides[0])
    return max(map(_depth_of_pieces, law.parts), default=0)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node = subgraph.last_node
    each = conditions(subgraph, node.inputs[0])
    if (condition := next((c for c in each if _is_only_link(subgraph, c.x)), None)) is None:
        return None
    x, at = condition.x, subgraph.producers[node.inputs[0]].location
    inner = subgraph.behind([x])
    if len(inner.laws) < len(subgraph.laws) and is_summable(inner):
        return None  # it is a mixture
    base = deriver.law_of(subgraph, x)
    if condition.has_equality and not base.has_atoms:
        return None  # it never holds, as the planner knows
    if _depth_of_pieces(base) >= _MOST_NESTED:
        with suppress(NoDensityError):
            if (law := ELEMENTWISE.find(subgraph, deriver)) is not None:
                return law
    within, pieces, restricted = with_mass(base, node).support.bounds, [], []
    for holds, case in zip((False, True), node.inputs[1:], strict=True):
        bounds = condition.bounds(holds, subgraph.context.info, within)
        restricted.append(Restricted(base, partial(condition.spans, holds), bounds))
        steps = [RandomNode(restricted[-1], at), *between(subgraph, [x], [case])]
        pieces.append(deriver.law_of(Subgraph(subgraph.context, steps, [case]), case))
    is_elementwise = all(piece.is_elementwise for piece in pieces)
    return Piecewise(subgraph, pieces, restricted) if is_elementwise else None


def _is_only_link(subgraph: Subgraph, x: Value) -> bool:
    """Whether the flag and the cases share no draw but through their own element of x."""
    cases = subgraph.last_node.inputs[1:]
    each = [subgraph.behind([x]).steps, *(between(subgraph, [x], [case]) for case in cases)]
    draws = [step for steps in each for step in steps if isinstance(step, RandomNode)]
    if len(set(draws)) < len(draws) or x.shape != subgraph.outputs[0].shape:
        return False
    return keeps_axes(subgraph, [x], cases, len(x.shape))


PIECEWISE = Rule(_find, ends_in=named("select_n"), is_lossy=True)
