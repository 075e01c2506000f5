"""The two sides of a conjugate pair in a program: a hidden draw, and each law that reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._jaxpr import Value, select
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.rules.compounds import families as f
from gemsbok.ppl._density.rules.compounds.links import Dependence, Form, Link
from gemsbok.ppl._density.rules.compounds.members import Member, as_normal_vectors, member_of
from gemsbok.ppl._density.rules.compounds.pairs import PAIRS, Pair
from gemsbok.ppl._density.rules.compounds.routes import Groups


class Evidence(NamedTuple):
    statistics: f.Statistics  # for each element of the linked parameter
    is_usable: Array
    groups: Groups


@dataclass(frozen=True)
class Hidden:
    """A draw from a family of priors."""

    law: Law
    member: Member

    @property
    def value(self) -> Value:
        return self.law.outputs[0]

    @property
    def has_classes(self) -> bool:
        return self.member.family is f.Dirichlet

    def drawn(self, x: Array) -> Array:
        """The draw, from its family's value."""
        x = self.member.transform(x) if self.member.transform else x
        return x.astype(self.value.dtype)

    def at(self, env: Env, x: Array) -> Env:
        return env.with_([self.value], [self.drawn(x)])

    def dependence(self, env: Env, data: Member) -> Dependence:
        bounds = 0, np.inf if self.member.family is f.Gamma else 1
        return Dependence.of(lambda x: data.parameters(self.at(env, x)), self.value, bounds)


@dataclass(frozen=True)
class Child:
    """One output's law given the hidden draw, and how the two are paired."""

    law: Law
    member: Member
    hidden: Hidden
    pair: Pair
    link: Link

    @property
    def _place(self) -> int:
        return self.member.family.parameter_names().index(self.pair.parameter)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the linked parameter."""
        return (*self.law.cells, *self.hidden.value.shape[-1:][: self.hidden.has_classes])

    @property
    def is_one_to_one(self) -> bool:
        return self.link.route.is_one_to_one(self.shape)

    def groups(self, env: Env) -> Groups:
        if self.link.route.is_direct:  # which needs no index
            return Groups(self.link.route, self.hidden.value.shape, self.shape, env.__getitem__)
        return self.hidden.dependence(env, self.member).groups(self._place)

    def unit_parameters(self, env: Env) -> f.Family:
        return self.member.parameters(self.hidden.at(env, jnp.ones(self.hidden.value.shape)))

    def turned(self, pair: Sequence[Array]) -> f.Statistics:
        """Successes and failures change places where the chance is one less the hidden draw."""
        return tuple(pair[::-1] if self.link.form is Form.COMPLEMENT else pair)

    def allows(self, given: Observation) -> bool:
        """Whether the pair stays conjugate with those gaps."""
        return given.keeps_whole(self.law.cell_ndims)

    def statistics(self, env: Env, given: Observation) -> f.Statistics:
        (y,) = given.filled(self.law.support.filler)
        y = self.member.variate(jnp.broadcast_to(y, self.law.shape), given.slack)
        assert self.pair.statistics is not None
        return self.pair.statistics(self.unit_parameters(env), jnp.where(jnp.isfinite(y), y, 0))

    def evidence(self, env: Env, given: Observation) -> Evidence:
        each, seen = self.statistics(env, given), given.any_seen(self.law.cell_ndims)
        # An impossible value or an invalid parameter must not spoil the posterior for the others.
        is_usable = reduce(jnp.logical_and, [jnp.isfinite(x) & (x >= 0) for x in each])
        each = tuple(jnp.where(is_usable, x, 0) for x in each)
        if seen is not None:
            each = tuple(select(seen, x, 0) for x in each)
            is_usable = select(seen, is_usable, True)
        is_usable = is_usable.all(-1) if self.hidden.has_classes else is_usable
        return Evidence(self.turned(each), is_usable, self.groups(env))


class NormalVectors(Child):
    """Correlated normals, where each cell's covariance is divided by one hidden precision.

    The squared distance from the mean is read off the law's own score, so any law will do.
    """

    def allows(self, given: Observation) -> bool:
        return True

    def statistics(self, env: Env, given: Observation) -> f.Statistics:
        # At a typical precision, the distance isn't lost beside the rest of the score.
        prior = cast(f.Gamma, self.hidden.member.parameters(env))
        typical = lax.stop_gradient((prior.shape + 1) / prior.rate)
        known = self.hidden.at(env, typical)
        mean = cast(f.NormalVector, self.member.parameters(known)).loc
        at_mean, at_value = (
            self.law.score_seen(known, replace(given, ys=[y])).spread(self.law.cells)
            for y in (mean, *given.ys)
        )
        distance = jnp.maximum(at_mean.logp - at_value.logp, 0) / self.groups(env).spread(typical)
        return jnp.full_like(distance, at_mean.dims / 2), distance


def child_of(subgraph: Subgraph, hidden: Hidden, law: Law) -> Child | None:
    """How a law depends on a hidden draw, if the two are a pair in the table."""
    member = member_of(law) or as_normal_vectors(law)
    if member is None or member.transform:
        return None
    kinds = hidden.member.family, member.family
    if (pair := next((pair for pair in PAIRS if (pair.prior, pair.data) == kinds), None)) is None:
        return None
    traced = subgraph.context.probe(subgraph.inputs, lambda env: hidden.dependence(env, member))
    names = member.family.parameter_names()
    link = traced.link(names.index(pair.parameter))
    others = [place for place, name in enumerate(names) if name not in (pair.parameter, "rest")]
    if link is None or not pair.accepts(link) or any(map(traced.reaches, others)):
        return None
    if hidden.has_classes and link.route.class_axis != law.cell_ndims:
        return None
    kind = NormalVectors if member.family is f.NormalVector else Child
    return kind(law, member, hidden, pair, link)
