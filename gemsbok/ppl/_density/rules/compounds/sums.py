"""The law of a sum of independent draws that stays in their family."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from gemsbok._errors import NoDensityError
from gemsbok.ppl._density.derive import Deriver, Rule, named
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, RandomNode, Subgraph, check_size, names
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.recovery import Found
from gemsbok.ppl._density.rules.compounds import families as f
from gemsbok.ppl._density.rules.compounds import finite_sums
from gemsbok.ppl._density.rules.compounds.finite_sums import FiniteSum, is_bounded_integer
from gemsbok.ppl._density.rules.compounds.members import InFamily, Member, member_of
from gemsbok.ppl._density.rules.compounds.sameness import are_all_equal
from gemsbok.ppl._density.rules.compounds.summands import (
    RandomTerms,
    Summand,
    recover_summands,
    terms_of,
)
from gemsbok.ppl._density.rules.elementwise_chains import mapped
from gemsbok.ppl._tfp.support import Measure

_FEW_WAYS = 64  # joint values of finite draws, which are as well listed as added up


class _Closure(NamedTuple):
    """How a family is closed under sums. Its first parameter adds up, and any others must agree."""

    name: str
    # Draws the terms given their sum, from a key, the sum and each term's first parameter.
    split: Callable[[Array, Array, Array], Array]
    common: str = ""  # what the other parameters are called


def _dealt(key: Array, total: Array, weights: Array) -> Array:
    dealt = random.multinomial(key, total, jnp.moveaxis(weights, 0, -1), dtype=weights.dtype)
    return jnp.moveaxis(dealt, -1, 0)


def _shares(key: Array, shapes: Array) -> Array:
    return jax.nn.softmax(random.loggamma(key, shapes, dtype=shapes.dtype), 0)


def _clustered(key: Array, total: Array, shapes: Array) -> Array:
    first, second = random.split(key)
    return _dealt(second, total, _shares(first, shapes))


def _without_replacement(key: Array, total: Array, trials: Array) -> Array:
    """How many of each term's trials are among `total` that are picked from all of them.

    A random half of the trials in doubt is put ahead of the rest. If all those fit, they are
    picked, and otherwise the rest are dropped. So the number of rounds is logarithmic.
    """
    State = tuple[Array, Array, Array]

    def halve(state: State) -> State:
        key, picked, in_doubt = state
        key, own = random.split(key)
        ahead = random.binomial(own, in_doubt, 0.5, dtype=trials.dtype)
        all_fit = (picked + ahead).sum(0) <= total
        return key, picked + all_fit * ahead, jnp.where(all_fit, in_doubt - ahead, ahead)

    def is_open(state: State) -> Array:
        return jnp.any((state[1].sum(0) < total) & (state[2].sum(0) >= 1) & is_sound)

    is_sound = jnp.isfinite(trials).all(0) & (total == jnp.round(total))
    return lax.while_loop(is_open, halve, (key, jnp.zeros_like(trials), jnp.floor(trials)))[1]


_CLOSURES: dict[type[f.Family], _Closure] = {
    f.Binomial: _Closure("binomials", _without_replacement, "chances"),
    f.Gamma: _Closure("gammas", lambda key, total, shapes: total * _shares(key, shapes), "rates"),
    f.NegativeBinomial: _Closure("negative binomials", _clustered, "chances"),
    f.Poisson: _Closure("Poisson counts", _dealt),
}


class ClosedSum(InFamily):
    """A sum of draws from one family. Where parameters that must agree don't, it scores NaN.

    `are_equal` says whether they agree, if that can be told before the program runs.
    """

    def __init__(
        self, subgraph: Subgraph, summands: Sequence[Summand], members: Sequence[Member]
    ) -> None:
        super().__init__(subgraph, *(summand.law for summand in summands))
        self.terms, self.cell_ndims = list(zip(summands, members, strict=True)), len(self.shape)
        self.family = _closed_family(members[0])
        self.closure, offset = (
            _CLOSURES[self.family],
            sum(s.count * m.offset for s, m in self.terms),
        )
        self.how, self.member = f"{self.closure.name} added", Member(self.family, self._sum, offset)
        most = sum(summand.count * summand.law.support.bounds[1] for summand in summands)
        values = np.arange(offset, most + 1) if most - offset < 2**20 else None
        self.support = LawSupport(Measure.DISCRETE, (offset, most), True, values)
        if self.family is f.Gamma:
            self.support = LawSupport(bounds=(0, math.inf))
        places = range(1, len(self.family.parameter_names()))
        answers = {are_all_equal(subgraph, partial(self._column, i), summands) for i in places}
        self.are_equal = False if False in answers else None if None in answers else True

    def _column(self, place: int, env: Env) -> list[Array]:
        return [arrays[place] for arrays in self._each(env)]

    def _each(self, env: Env) -> list[list[Array]]:
        return [jax.tree.leaves(member.parameters(env)) for _, member in self.terms]

    def _sum(self, env: Env) -> f.Family:
        each, summands = self._each(env), [summand for summand, _ in self.terms]

        def total(arrays: Sequence[Array]) -> Array:
            first, *others = (x.sum(s.axes) for x, s in zip(arrays, summands, strict=True))
            return sum(others, first)

        sizes, *columns = zip(*each, strict=True)
        size, faults, common = total(sizes), [~self.family(*own).is_valid for own in each], []
        for column in columns:
            first = lax.index_in_dim(summands[0].stacked(column[0]), 0, keepdims=False)
            if not self.are_equal:
                # To first order only this weighted mean matters, which makes each gradient right.
                gaps = [
                    x - jnp.expand_dims(first, s.axes)
                    for x, s in zip(column, summands, strict=True)
                ]
                tolerance = 4 * jnp.finfo(first.dtype).eps
                each_term = zip(faults, gaps, column, strict=True)
                faults = [fault | (abs(gap) > tolerance * x) for fault, gap, x in each_term]
                first += total(list(map(jnp.multiply, sizes, gaps))) / jnp.where(size > 0, size, 1)
            common.append(first)
        return self.family.of(size, *common).only_where(total(faults) == 0)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        (first, second), summands = random.split(key), [summand for summand, _ in self.terms]
        each = zip(summands, self._each(env), strict=True)
        sizes = jnp.concatenate([summand.stacked(arrays[0]) for summand, arrays in each])
        terms = self.closure.split(first, self.seen_variate(given), sizes)
        offsets = np.repeat([m.offset for _, m in self.terms], [s.count for s in summands])
        terms += offsets.reshape(-1, *[1] * len(self.shape))
        return recover_summands(summands, env, second, given, terms)


def _closed_family(member: Member) -> type[f.Family]:
    return f.NegativeBinomial if member.family is f.Geometric else member.family


def _summands(subgraph: Subgraph, terms: RandomTerms, deriver: Deriver) -> list[Summand] | None:
    """The laws of a sum's terms, if all their elements are independent."""
    (output,) = subgraph.outputs
    if terms[0][0] is output or not subgraph.are_independent([value for value, _ in terms]):
        return None
    for value, axes in terms:
        left = tuple(length for axis, length in enumerate(value.shape) if axis not in axes)
        if left != output.shape or not value.size:
            return None
    with suppress(NoDensityError):  # another rule has more to say
        summands = [Summand(deriver.law_of(subgraph, value), axes) for value, axes in terms]
        return summands if all(summand.law.is_elementwise for summand in summands) else None
    return None


def _in_one_family(subgraph: Subgraph, summands: Sequence[Summand]) -> ClosedSum | None:
    members = [m for summand in summands if (m := member_of(summand.law)) and not m.transform]
    families = set(map(_closed_family, members))
    is_closed = len(members) == len(summands) and len(families) == 1 and families <= set(_CLOSURES)
    return ClosedSum(subgraph, summands, members) if is_closed else None


def _log_ways(subgraph: Subgraph, summands: Sequence[Summand]) -> float:
    """The log of how many joint values the rule for mixtures would list. One term it can invert."""
    logs = []
    for summand in summands:
        values = [law.support.values for law in subgraph.behind(summand.law.outputs).laws]
        each = (math.inf if own is None else math.log(len(own)) for own in values)
        logs.append(summand.count * sum(each))
    inverted = logs.index(math.inf) if math.inf in logs else len(logs) - 1
    return sum(x for i, x in enumerate(logs) if i != inverted or summands[i].count > 1)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    if any(law.support.bounds[0] == -math.inf for law in subgraph.laws if not law.has_atoms):
        return None  # such as the many sums that have a normal in them
    terms, known = terms_of(subgraph, subgraph.outputs[0])
    summands = _summands(subgraph, terms, deriver)
    law = _law_of_sum(subgraph, summands, deriver) if summands else None
    if law is None or not known:
        return law
    return mapped(
        subgraph, law, lambda env, x: sum((jnp.asarray(env[k], x.dtype) for k in known), x)
    )


def _law_of_sum(subgraph: Subgraph, summands: Sequence[Summand], deriver: Deriver) -> Law | None:
    closed = _in_one_family(subgraph, summands)
    if closed and closed.are_equal:
        return closed
    is_finite = all(is_bounded_integer(summand.law) for summand in summands)
    steps = finite_sums.convolution_steps(summands) if is_finite else math.inf
    if _log_ways(subgraph, summands) <= math.log(
        max(min(max(steps, _FEW_WAYS), deriver.budget), 1)
    ):
        return None
    if steps <= finite_sums.MOST_STEPS:
        return FiniteSum(subgraph, summands)
    # Coins whose chances differ by position are hardly meant to be alike.
    are_coins = is_finite and all(finite_sums.value_count(each.law) == 2 for each in summands)
    may_be_closed = closed and closed.are_equal is None and not are_coins
    if is_finite and not may_be_closed and max(each.count for each in summands) > 16:
        advice = "Add up fewer of them, or give them all one chance."
        check_size(f"Adding up {names(subgraph.laws)}", int(steps), advice, finite_sums.MOST_STEPS)
    if closed and closed.are_equal is False:
        node, closure = subgraph.last_node, closed.closure
        raise NoDensityError(
            f"`{node.name}` at {node.location} adds up {names(subgraph.laws)}, which are "
            f"{closure.name} with different {closure.common}, so the sum has no closed form. "
            "Return the terms, or make all but one of them a named site and infer it."
        )
    return closed


def _fold_finite_sum(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    """Make one draw of a sum of finite draws, which then has few values to be summed out."""
    for step in reversed(subgraph.steps):
        if step.name not in ("add", "reduce_sum") or step.outputs == subgraph.outputs:
            continue
        own = subgraph.behind(step.outputs)
        inner = [value for value in own.producers if value is not step.outputs[0]]
        if any(own.readers[value] != subgraph.readers[value] for value in inner):
            continue
        if not _has_many_ways(own) or (law := _find(own, deriver)) is None:
            continue
        subgraph.context.discrete.update(law.outputs)
        draw = RandomNode(law, step.location)
        steps = [draw if each is step else each for each in subgraph.steps]
        return deriver.first_fit(replace(subgraph, steps=steps).behind(subgraph.outputs))
    return None


def _has_many_ways(subgraph: Subgraph) -> bool:
    logs = 0.0
    for law in subgraph.laws:
        if law.support.values is None:
            return False
        logs += math.log(len(law.support.values)) * math.prod(law.cells)
    return logs > math.log(_FEW_WAYS) * subgraph.outputs[0].size


CLOSED_SUM = Rule(_find, ends_in=named("add", "reduce_sum"))
FINITE_SUM_FOLDED = Rule(_fold_finite_sum)
