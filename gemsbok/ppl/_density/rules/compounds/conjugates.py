"""The law of data whose hidden rate, precision or chances have a conjugate prior."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._errors import NoDensityError
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules import mixtures
from gemsbok.ppl._density.rules.compounds import families as f
from gemsbok.ppl._density.rules.compounds.children import Child, Evidence, Hidden, child_of
from gemsbok.ppl._density.rules.compounds.members import Compound, Member, member_of
from gemsbok.ppl._density.rules.compounds.routes import Groups
from gemsbok.ppl._density.rules.many_to_one.switches import Switched
from gemsbok.ppl._density.scores import Score, joined
from gemsbok.ppl._density.spans import Span
from gemsbok.ppl._density.unbroadcast import unbroadcast
from gemsbok.ppl._tfp.parameters import default_float


class Conjugate(Compound):
    """Data given a hidden draw h, which is integrated out.

    Bayes' rule gives p(y) = p(y | h) p(h) / p(h | y) for any h. The first factor is the law that
    the other rules find once h is known, and conjugacy puts the last in the family of the second.
    So one formula serves every pair, however the elements of h are shared, in linear time. It is
    taken at the posterior mean, where no factor is far out in a tail and so little cancels.
    """

    def __init__(self, subgraph: Subgraph, hidden: Hidden, children: Sequence[Child]) -> None:
        super().__init__(subgraph, hidden.law, *(child.law for child in children))
        self.hidden, self.children, (first, *others) = hidden, children, children
        self.how = ", ".join(dict.fromkeys(f"{c.pair.name} integrated out" for c in children))
        self.is_shared = bool(others) or not first.is_one_to_one
        self.cell_ndims = _own_ndims(children) if self.is_shared else first.law.cell_ndims
        self.support = LawSupport.union([child.law for child in children], is_elementwise=False)
        if not self.is_shared:
            self.support = first.law.support
            if first.pair.result:
                self.member = Member(first.pair.result, self._marginal, first.member.offset)
        has_values = self.is_elementwise and self.support.values is not None
        self.has_mass = self.member is not None or has_values

    def _prior(self, env: Env) -> f.Prior:
        return cast(f.Prior, self.hidden.member.parameters(env))

    def _marginal(self, env: Env) -> f.Family:
        (child,), prior = self.children, self._prior(env)
        prior = prior.only_where(prior.is_valid)
        prior = type(prior)(*child.turned(jax.tree.leaves(prior.mapped(child.groups(env).spread))))
        assert child.pair.marginal is not None
        return child.pair.marginal(prior, child.unit_parameters(env))

    def mass(self, env: Env, span: Span) -> Array:
        if self.member is None:
            return super().mass(env, span)
        return jnp.broadcast_to(self.member.mass(env, span), self.shape)

    def _split(self, given: Observation) -> list[tuple[Child, Observation]]:
        slack = given.slack if len(given.ys) == 1 else 0.0
        parts = [
            Observation([y], [seen], slack) for y, seen in zip(given.ys, given.seen, strict=True)
        ]
        pairs = list(zip(self.children, parts, strict=True))
        if not all(child.allows(part) for child, part in pairs):
            raise self.gap_refusal()
        return pairs

    def _updated(self, env: Env, given: Observation) -> tuple[f.Prior, f.Prior, list[Evidence]]:
        prior = posterior = self._prior(env)
        found = [child.evidence(env, part) for child, part in self._split(given)]
        for statistics, _, groups in found:
            posterior = posterior.updated(tuple(map(groups.pooled, statistics)))
        return prior, posterior, found

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_with_gaps(env, Observation.of(ys, slack=slack))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        return unbroadcast(lambda: self._scored(env.with_(), given))

    def _scored(self, env: Env, given: Observation) -> Score:
        prior, posterior, found = self._updated(env, given)
        own_width = partial(jnp.asarray, dtype=self.hidden.value.dtype)
        centre = lax.stop_gradient(posterior.mapped(own_width).centre).astype(default_float())
        known, scores = self.hidden.at(env, centre), []
        for (child, part), evidence in zip(self._split(given), found, strict=True):
            score = child.law.score_seen(known, part).spread(child.law.cells)
            scores.append(score.unless(~evidence.is_usable & (score.logp > -np.inf)))
        ratio = prior.log_density(centre) - posterior.log_density(centre)
        ratio = jnp.where(prior.is_valid, ratio, np.nan)
        score = joined(scores, self.cell_ndims).plus(self._by_cell(ratio, found[0].groups))
        if not self.is_shared or len(scores) > 1:
            return score
        return replace(score, terms=scores[0].logp + _ratios_in_turn(prior, centre, found[0]))

    def _by_cell(self, array: Array, groups: Groups) -> Array:
        """The sum over each cell, of an array with an entry for each hidden event."""
        if not self.cell_ndims:
            return array.sum()
        if self.hidden.has_classes:
            array = groups.spread(jnp.broadcast_to(array[..., None], groups.hidden))[..., 0]
        else:
            array = groups.spread(array)
        return array.sum(tuple(range(self.cell_ndims, array.ndim)))

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        first, second, *keys = jax.random.split(key, 2 + len(self.children))
        _, posterior, found = self._updated(env, given)
        x, parts = posterior.draw(first), self._split(given)
        # A hidden element that no seen entry bears on is left for the program to draw.
        uses = sum(
            evidence.groups.pooled(1.0 * spread(part.any_seen(child.law.cell_ndims), child.shape))
            for (child, part), evidence in zip(parts, found, strict=True)
        )
        is_used = jnp.any(uses, -1) if self.hidden.has_classes else jnp.asarray(uses) > 0
        drawn = Observation([self.hidden.drawn(x)], [is_used])
        known = self.hidden.at(env, x)
        founds = [c.law.recover(known, k, part) for (c, part), k in zip(parts, keys, strict=True)]
        return merged(self.hidden.law.recover(env, second, drawn), *founds)


def _ratios_in_turn(prior: f.Prior, centre: Array, evidence: Evidence) -> Array:
    """Each element's share of log p(h) - log p(h | y), if the data update the prior in order."""
    statistics, _, groups = evidence
    start, centre = prior.mapped(groups.spread), groups.spread(centre)
    after = tuple(map(groups.running, statistics))
    before = tuple(
        jnp.maximum(total - own, 0) for total, own in zip(after, statistics, strict=True)
    )
    return start.updated(before).log_density(centre) - start.updated(after).log_density(centre)


def _own_ndims(children: Sequence[Child]) -> int:
    """How many leading axes of the outputs run with axes of the hidden draw."""
    if not all(child.link.route.is_direct for child in children):
        return 0

    def is_own(axis: int) -> bool:
        found = {(child.link.route.axes[axis], child.shape[axis]) for child in children}
        return len(found) == 1 and any(own is not None or length == 1 for own, length in found)

    return len(list(takewhile(is_own, range(min(child.law.cell_ndims for child in children)))))


def _opened(subgraph: Subgraph) -> Subgraph:
    """The subgraph without the folds that hide a prior: a masked gamma, or an earlier pair."""
    steps: list[ModelNode] = []
    for step in subgraph.steps:
        law = step.law if isinstance(step, RandomNode) else None
        steps += _opened(law.subgraph).steps if isinstance(law, Conjugate | Switched) else [step]
    return replace(subgraph, steps=steps)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    # Mixtures belong to no family, and trying pairs within pairs would take factorial time.
    useless = CONJUGATE, mixtures.SUMMED_OUT, mixtures.SUMMED_OUT_LATER
    simpler, opened = Deriver([r for r in deriver.rules if r not in useless]), _opened(subgraph)
    if len(opened.laws) < 2 or any(value.size == 0 for value in subgraph.outputs):
        return None
    for law in opened.laws:
        if law.has_atoms or law.is_normal or any(map(opened.is_random, law.inputs)):
            continue
        member, rest = member_of(law), opened.given(law)
        if member is None or not issubclass(member.family, f.Prior):
            continue
        if not (all(map(rest.is_random, rest.outputs)) and rest.are_independent(rest.outputs)):
            continue
        hidden = Hidden(law, member)
        try:
            children = [child_of(opened, hidden, simpler.law_of(rest, y)) for y in rest.outputs]
        except NoDensityError:
            continue
        if all(children):
            return Conjugate(subgraph, hidden, cast(list[Child], children))
    return None


CONJUGATE = Rule(_find)
