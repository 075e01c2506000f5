"""The law of a hidden count of which each item is kept with some chance."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from gemsbok._jaxpr import Node
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Subgraph
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rules.compounds import families as f
from gemsbok.ppl._density.rules.compounds.links import Dependence
from gemsbok.ppl._density.rules.compounds.members import InFamily, Member, member_of
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.support import Measure


class _Thinning(NamedTuple):
    """A family's rule. Both functions get its parameters, and those of the binomial that thins."""

    kept: Callable[[Any, f.Binomial], f.Family]
    draw_lost: Callable[[Any, f.Binomial, Array, Array], Array]  # given the number kept, and a key


def _kept_trials(count: f.Binomial, coin: f.Binomial) -> f.Binomial:
    rest = count.rest + count.chance * coin.rest
    return f.Binomial(count.trials, count.chance * coin.chance, rest)


def _lost_trials(count: f.Binomial, coin: f.Binomial, kept: Array, key: Array) -> Array:
    lost = count.chance * coin.rest
    chance = jnp.where(lost > 0, lost / (lost + count.rest), 0)
    return random.binomial(key, count.trials - kept, chance, dtype=kept.dtype)


def _lost_clustered(count: f.NegativeBinomial, coin: f.Binomial, kept: Array, key: Array) -> Array:
    """The count is Poisson with a gamma rate, of which the number kept is evidence."""
    first, second = random.split(key)
    rate = f.Gamma(count.shape + kept, 1 + count.odds * coin.chance).draw(first)
    return random.poisson(second, rate * count.odds * coin.rest)


_CLUSTERED = _Thinning(
    lambda count, coin: f.NegativeBinomial.of_odds(count.shape, count.odds * coin.chance),
    _lost_clustered,
)
_THINNINGS: dict[type[f.Family], _Thinning] = {
    f.Binomial: _Thinning(_kept_trials, _lost_trials),
    f.Geometric: _CLUSTERED,
    f.NegativeBinomial: _CLUSTERED,
    f.Poisson: _Thinning(
        lambda count, coin: f.Poisson(count.rate * coin.chance),
        lambda count, coin, kept, key: random.poisson(key, count.rate * coin.rest),
    ),
}


class Thinned(InFamily):
    """A binomial draw whose number of trials is a hidden count, which keeps the count's family."""

    how = "count thinned"

    def __init__(self, subgraph: Subgraph, count: Law, own: Member, coin: Member) -> None:
        super().__init__(subgraph, count, subgraph.laws[-1])
        self.count, self.own, self.coin, self.cell_ndims = count, own, coin, len(self.shape)
        self.rule, most = _THINNINGS[own.family], count.support.bounds[1]
        values = np.arange(most + 1) if count.support.values is not None else None
        self.support = LawSupport(Measure.DISCRETE, (0, most), True, values)
        family = f.NegativeBinomial if own.family is f.Geometric else own.family
        self.member = Member(family, self._parameters)

    def _coin_given(self, env: Env, count: Array) -> f.Binomial:
        (value,) = self.count.outputs
        known = env.with_([value], [count.astype(value.dtype)])
        return cast(f.Binomial, self.coin.parameters(known))

    def dependence(self, env: Env) -> Dependence:
        return Dependence.of(
            lambda x: self._coin_given(env, x), self.count.outputs[0], is_count=True
        )

    def _both(self, env: Env) -> tuple[f.Family, f.Binomial]:
        groups = self.dependence(env).groups(0)
        count = self.own.parameters(env).mapped(groups.spread)
        return count, self._coin_given(env, jnp.ones(self.count.shape))

    def _parameters(self, env: Env) -> f.Family:
        count, coin = self._both(env)
        return self.rule.kept(count, coin).only_where(count.is_valid & coin.is_valid)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        first, second, third = random.split(key, 3)
        kept, groups = self.seen_variate(given), self.dependence(env).groups(0)
        (kept,) = given.instead(kept).filled(0)
        total = groups.pooled(kept + self.rule.draw_lost(*self._both(env), kept, first))
        is_seen = groups.pooled(jnp.asarray(spread(given.seen[0], self.shape), kept.dtype)) > 0
        total = total.astype(self.count.outputs[0].dtype)
        drawn = Observation([total], [None if given.is_whole else is_seen])
        thinner = self.parts[1].recover(env.with_(self.count.outputs, [total]), third, given)
        return merged(self.count.recover(env, second, drawn), thinner)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    if len(subgraph.laws) != 2:
        return None
    thinner = subgraph.laws[1]
    if not isinstance(thinner, Drawn) or thinner.family is not tfd.Binomial:
        return None
    if thinner.outputs != subgraph.outputs:
        return None
    shifts = [x for x in subgraph.steps if isinstance(x, Node) and x.name in ("add", "sub")]
    if shifts and (member := member_of(subgraph.laws[0])) and member.offset:  # `geometric - 1`
        subgraph = deriver.fold(subgraph, shifts[-1])
    count = subgraph.laws[0]
    own, coin = member_of(count), member_of(thinner)
    if own is None or coin is None or own.family not in _THINNINGS or own.offset:
        return None
    law = Thinned(subgraph, count, own, coin)
    traced = subgraph.context.probe(subgraph.inputs, law.dependence)
    link = traced.link(0)
    is_own_count = link is not None and link.is_copy and link.route.is_one_to_one(law.shape)
    return law if is_own_count and not traced.reaches(1) else None


THINNED = Rule(_find)
