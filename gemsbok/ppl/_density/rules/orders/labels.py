"""A value that is returned with labels, which tell how some comparisons of its draws came out.

In `minimum(time, limit), time < limit`, the flag is a *label*: it takes one value for each of a few
*ways* in which the draws can lie. The joint density of the two is that of the first output, with
every way left out that gives another label. This file has what all such laws share, and the rule
for comparisons with known bounds. `first_event` and `selection` have rules for other comparisons.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import JOINS, REARRANGEMENTS
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Value, is_inexact
from gemsbok.ppl._density.conditions import FLIPPED, Test, compared, spans_of
from gemsbok.ppl._density.derive import Deriver, Rule, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.observation import Mask, Observation, spread
from gemsbok.ppl._density.paths import between, determine, keeps_axes, static_given
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack, own_rounding
from gemsbok.ppl._density.rules.elementwise import Mapped
from gemsbok.ppl._density.rules.many_to_one.binning import Binned
from gemsbok.ppl._density.rules.many_to_one.piecewise import Piecewise, Restricted, scales_with
from gemsbok.ppl._density.rules.mixtures import Chosen
from gemsbok.ppl._density.rules.orders.extremes import Extreme
from gemsbok.ppl._density.scores import Score, marginalise, stacked
from gemsbok.ppl._density.spans import Span
from gemsbok.ppl._tfp.support import Measure

_ORDERS = {*FLIPPED, "argmin", "argmax"}  # these tell how numbers lie, and not how large they are
_MOST_COMPARED = 16  # ways whose labels are compared before the program runs
_MOST_TESTS = 3


class Labels:
    """The label outputs of a subgraph, which depend on its draws only through its `sources`."""

    def __init__(self, subgraph: Subgraph, values: Sequence[Value]) -> None:
        self.subgraph, self.values = subgraph, values
        sized, steps = _sized(subgraph), subgraph.behind(values).steps
        answers = [step.outputs[0] for step in steps if _is_source(step, sized)]
        read = {*values, *(v for step in between(subgraph, answers, values) for v in step.inputs)}
        self.sources = [value for value in answers if value in read]

    def static(self, answers: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The labels where each source has that answer, if they are known beforehand."""
        return static_given(
            self.subgraph, dict(zip(self.sources, answers, strict=True)), self.values
        )


class Ways:
    """The ways in which the draws can lie. `answers` has each source's answer in each of them.

    A law that is made of ways asks here which ones are allowed, and so adds up to less than one.
    """

    def __init__(self, labels: Labels, answers: Sequence[np.ndarray]) -> None:
        self.labels, self.answers, self.count = labels, answers, len(answers[0])
        self._allowed, self._is_only_one = Value(None), Value(None)

    @cached_property
    def static_labels(self) -> list[list[np.ndarray]] | None:
        if self.count > _MOST_COMPARED:
            return None
        each = [self.labels.static(answers) for answers in zip(*self.answers, strict=True)]
        return None if None in each else each  # type: ignore[return-value]

    @cached_property
    def _have_own_labels(self) -> bool:
        def differ(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
            return any(not np.isclose(a, b).any() for a, b in zip(first, second, strict=True))

        each = self.static_labels
        return each is not None and all(itertools.starmap(differ, itertools.combinations(each, 2)))

    def given(self, env: Env, seen: Observation, ndims: int) -> Env:
        """An env that knows, for each cell with that many axes, which ways give those labels."""
        sources = self.labels.sources

        def gives_them(*answers: Array) -> Array:
            filled = (jnp.full(v.shape, x, v.dtype) for v, x in zip(sources, answers, strict=True))
            known, matches = env.with_(sources, filled), []
            for value, y, mask in zip(self.labels.values, seen.ys, seen.seen, strict=True):
                label = known[value]
                is_it = abs(y - label) <= own_rounding(label) if is_inexact(label) else y == label
                is_it = is_it if mask is None else is_it | ~spread(mask, value.shape)
                matches.append(is_it.all(tuple(range(ndims, len(value.shape)))))
            return reduce(jnp.logical_and, matches)

        allowed = jax.vmap(gives_them)(*map(jnp.asarray, self.answers))
        is_only_one = self._have_own_labels and seen.is_whole
        return env.with_([self._allowed, self._is_only_one], [allowed, is_only_one])  # type: ignore[list-item]

    def allowed(self, env: Env) -> Array:
        return env[self._allowed]

    def added_up(self, env: Env, ways: Score | Sequence[Score]) -> Score:
        """The sum over the ways that are allowed. Where that is one at most, it is only picked."""
        allowed = self.allowed(env)
        if isinstance(ways, Score) or not env[self._is_only_one]:
            return marginalise((ways if isinstance(ways, Score) else stacked(ways)).only(allowed))

        def picked(rows: Sequence[Array | int], otherwise: float) -> Array:
            result = jnp.asarray(otherwise)
            for is_allowed, row in zip(allowed, rows, strict=True):
                result = jnp.where(is_allowed, row, result)
            return result

        dims = [way.dims for way in ways]
        is_even = all(isinstance(each, int) and each == dims[0] for each in dims)
        logp = picked([way.logp for way in ways], -np.inf)
        return Score(logp, dims[0] if is_even else picked(dims, 0))


class Totalled(Law):
    """A law made of ways whose chances are known, so that a label may be seen without its value."""

    @abstractmethod
    def total(self, env: Env) -> Array:
        """For each element, the log-probability of the ways that are allowed."""

    @abstractmethod
    def recover_unseen(self, env: Env, key: Array, where: Mask) -> Found:
        """The draws behind the elements in a mask, given only which ways are allowed."""


class Labelled(Law):
    """One value and its labels.

    `base` is a law that is made of the ways, and `rest` is the law of the value, which is a
    function of that one. Both leave out the ways that aren't allowed.
    """

    def __init__(self, subgraph: Subgraph, base: Law, rest: Law, ways: Ways) -> None:
        super().__init__(subgraph, rest)
        self.base = base
        self.rest, self.ways, self.cell_ndims = rest, ways, rest.cell_ndims
        self.places = [self.outputs.index(v) for v in [*rest.outputs, *ways.labels.values]]
        known = [
            x for labels in ways.static_labels or [[np.array([-np.inf, np.inf])]] for x in labels
        ]
        ends = [*rest.support.bounds, *(float(end(x)) for x in known for end in (np.min, np.max))]
        if rest.support.measure is Measure.DISCRETE:
            self.support = LawSupport(Measure.DISCRETE, (min(ends), max(ends)))
        else:
            self.support = LawSupport(Measure.MIXED, (min(ends), max(ends)), free=None)

    def _apart(self, env: Env, given: Observation) -> tuple[Env, Observation, Mask]:
        """An env that knows the labels, the value, and any cells where only labels were seen."""
        y, *labels = (given.ys[place] for place in self.places)
        seen, *masks = (given.seen[place] for place in self.places)
        of_labels, alone = Observation(labels, masks), None
        if seen is not None and any(mask is not seen for mask in masks):
            alone = spread(of_labels.any_seen(self.cell_ndims), self.cells) & ~spread(
                seen, self.cells
            )
            if isinstance(alone, np.ndarray | np.bool_) and not alone.any():
                alone = None
            elif not isinstance(self.base, Totalled):
                raise self.gap_refusal()
        env = self.ways.given(env, of_labels, self.cell_ndims)
        return env, Observation([y], [seen], given.slack), alone

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_seen(env, Observation.of(ys, slack=slack))

    def score_seen(self, env: Env, given: Observation) -> Score:
        env, value, alone = self._apart(env, given)
        score = self.rest.score_seen(env, value)
        if alone is not None and isinstance(self.base, Totalled):
            return score.plus(jnp.where(alone, self.base.total(env), 0))
        return score

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        (env, value, alone), (first, second) = self._apart(env, given), jax.random.split(key)
        found = self.rest.recover(
            env, first, replace(value, ys=value.filled(self.rest.support.filler))
        )
        if alone is not None and isinstance(self.base, Totalled):
            return merged(found, self.base.recover_unseen(env, second, alone))
        return found


# Given a subgraph, the output that isn't a label, and the labels, this yields candidates: the law
# of a value behind that output, and the ways that the law is made of.
Finder = Callable[[Subgraph, Value, Labels, Deriver], Iterator[tuple[Law, Ways]]]


def labelled(finder: Finder) -> Rule:
    """The rule that makes one draw of a value and its labels, and then derives what is left."""

    def find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
        if len(ends := _ends(subgraph)) < 2:
            return None
        subgraph = unfolded(subgraph)
        for value, labels in _groups(subgraph, ends):
            own = [end for end in ends if end is value or end in labels]
            private = _private(subgraph, own)
            if private and (law := _first_that_fits(finder, private, value, labels, deriver)):
                if own == subgraph.outputs and not subgraph.kept:
                    return law
                before = subgraph.behind(law.inputs).steps
                after = [step for step in subgraph.steps if step not in [*before, *private.steps]]
                steps = [*before, RandomNode(law, private.steps[-1].location), *after]
                return deriver.derive(replace(subgraph, steps=steps))
        return None

    return Rule(find, reveals_draws=True)


def _first_that_fits(
    finder: Finder, subgraph: Subgraph, value: Value, outputs: Sequence[Value], deriver: Deriver
) -> Law | None:
    labels, refusals = Labels(subgraph, outputs), []
    for base, ways in finder(subgraph, value, labels, deriver):
        are_aligned = all(source.shape == base.shape for source in labels.sources)
        are_aligned = are_aligned and keeps_axes(subgraph, labels.sources, outputs, len(base.shape))
        if not (are_aligned and determine(subgraph, base.outputs, [value])):
            continue
        after = between(subgraph, base.outputs, [value])
        draw = RandomNode(base, subgraph.producers[base.outputs[0]].location)
        try:
            rest = deriver.law_of(Subgraph(subgraph.context, [draw, *after], [value]), value)
        except NoDensityError as refusal:
            refusals.append(refusal)
            continue
        if scales_with(base, rest) and not _tells_its_labels(rest):
            return Labelled(subgraph, base, rest, ways)
    if refusals:
        raise refusals[0]
    return None


def _tells_its_labels(law: Law) -> bool:
    """As in `x, x > 0`, which is refused like any other output that the others fix."""
    while isinstance(law, Mapped):
        law = law.base
    return isinstance(law, _Sides)


def unfolded(subgraph: Subgraph) -> Subgraph:
    """The subgraph, with the steps of each comparison or choice that was folded too soon.

    In `u + v > 0`, if nothing else reads v, the comparison has become a draw whose parameter is u.
    An extreme is always unfolded, since comparing it with one of its parts tells which it was.
    """

    def steps_of(step: ModelNode) -> list[ModelNode]:
        law = step.law if isinstance(step, RandomNode) else None
        is_folded = isinstance(law, Binned | Chosen | Extreme | Piecewise) and law.subgraph.steps
        if law is None or not is_folded:
            return [step]
        is_too_soon = isinstance(law, Extreme) or any(map(subgraph.is_random, law.inputs))
        return law.subgraph.steps if is_too_soon else [step]

    steps = [each for step in subgraph.steps for each in steps_of(step)]
    return subgraph if steps == subgraph.steps else unfolded(replace(subgraph, steps=steps))


def _ends(subgraph: Subgraph) -> list[Value]:
    """The outputs, as they were before they were stacked or reshaped."""

    def before_moves(value: Value) -> list[Value]:
        step = subgraph.producers.get(value)
        if not isinstance(step, Node) or step.name not in JOINS | REARRANGEMENTS:
            return [value]
        if step.name == "squeeze":  # which ends an indexing
            return [value]
        return [end for each in step.inputs for end in before_moves(each)]

    ends = (end for output in subgraph.outputs for end in before_moves(output))
    return list(filter(subgraph.is_random, dict.fromkeys(ends)))


def _is_source(step: ModelNode, sized: Collection[Value]) -> bool:
    return step.name in _ORDERS and any(value in sized for value in step.inputs)


def _sized(subgraph: Subgraph) -> dict[Value, set[Law]]:
    """The values that aren't labels, each with the draws that reach it through no comparison."""
    draws: dict[Value, set[Law]] = {}
    for step in subgraph.steps:
        if isinstance(step, RandomNode):
            draws.update((value, {step.law}) for value in step.outputs)
        elif step.name not in _ORDERS and (each := [draws[v] for v in step.inputs if v in draws]):
            draws.update(dict.fromkeys(step.outputs, set.union(*each)))
    return draws


def _groups(subgraph: Subgraph, ends: Sequence[Value]) -> Iterator[tuple[Value, list[Value]]]:
    """Each end with its labels, which share a draw with it and with no other end."""
    sized = _sized(subgraph)
    drawn = [value for law in subgraph.laws for value in law.outputs]

    def compared_draws(label: Value) -> set[Law]:
        read = (value for step in between(subgraph, drawn, [label]) for value in step.inputs)
        return set().union(*(sized[value] for value in read if value in sized))

    labels = {end: compared_draws(end) for end in ends if end not in sized}
    values = [end for end in ends if end in sized] if labels else []
    for value in reversed(values):
        own = sized[value].difference(*(sized[other] for other in values if other is not value))
        if found := [label for label, draws in labels.items() if draws & own]:
            yield value, found


def _private(subgraph: Subgraph, ends: Sequence[Value]) -> Subgraph | None:
    """The steps that reach the rest of the subgraph only through those ends, if they make them."""
    others = set(between(subgraph, ends, [*subgraph.outputs, *subgraph.kept]))
    private = subgraph.among((s for s in subgraph.behind(ends).steps if s not in others), ends)
    is_circular = any(map(subgraph.behind(private.inputs).is_random, ends))
    return private if all(map(private.is_random, ends)) and not is_circular else None


class _Sides(Restricted, Totalled):
    """A law, on the sides of some bounds that the labels allow."""

    how = "on the side that its label tells"

    def total(self, env: Env) -> Array:
        return self.mass(env, Span())

    def recover_unseen(self, env: Env, key: Array, where: Mask) -> Found:
        first, second = jax.random.split(key)
        x = self.base.draw_within(env, first, self.spans(env))
        return self.base.recover(env, second, Observation([x], [where]))


def _sides_of_bounds(
    subgraph: Subgraph, value: Value, labels: Labels, deriver: Deriver
) -> Iterator[tuple[Law, Ways]]:
    """Labels that compare one value with known bounds, as in `floor(x), x < limit`."""
    x = compared(subgraph, labels.sources[0]) if 0 < len(labels.sources) <= _MOST_TESTS else None
    tests = [test for flag in labels.sources if x and (test := Test.of(subgraph, flag, x))]
    if x is None or len(tests) < len(labels.sources) or not determine(subgraph, [x], [value]):
        return
    answers = list(itertools.product((False, True), repeat=len(tests)))
    ways = Ways(labels, list(np.transpose(answers)))
    base = with_mass(deriver.law_of(subgraph, x), subgraph.producers[labels.sources[0]])  # type: ignore[arg-type]
    outcomes = [list(zip(tests, each, strict=True)) for each in answers]
    yield _Sides(base, partial(_allowed_spans, ways, outcomes), base.support.bounds), ways


def _allowed_spans(ways: Ways, outcomes: Sequence[list[tuple[Test, bool]]], env: Env) -> list[Span]:
    pairs = zip(outcomes, ways.allowed(env), strict=True)
    return [span.only(is_allowed) for each, is_allowed in pairs for span in spans_of(env, each)]


SIDE_TOLD = labelled(_sides_of_bounds)
