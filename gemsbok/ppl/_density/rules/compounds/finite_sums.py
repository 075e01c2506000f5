"""The law of a sum of bounded whole numbers, such as unlike coins or dice."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Subgraph
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.recovery import Found
from gemsbok.ppl._density.rounding import Slack, rounding
from gemsbok.ppl._density.rules.compounds.summands import Summand, recover_summands
from gemsbok.ppl._density.scores import Score, for_each
from gemsbok.ppl._density.spans import real
from gemsbok.ppl._tfp.log_arithmetic import log_sum
from gemsbok.ppl._tfp.support import Measure

MOST_STEPS = 2**23  # of one element's convolution, which 2,047 coins come up to
_MOST_SLICES = 8


def is_bounded_integer(law: Law) -> bool:
    return law.support.is_integer and max(map(abs, law.support.bounds)) < 2**24


def value_count(law: Law) -> int:
    low, high = law.support.bounds
    return math.floor(high) - math.ceil(low) + 1


def sum_count(summands: Sequence[Summand]) -> int:
    """How many values the sum can take."""
    return 1 + sum(each.count * (value_count(each.law) - 1) for each in summands)


def convolution_steps(summands: Sequence[Summand]) -> int:
    widest = max(value_count(each.law) for each in summands)
    return sum(each.count for each in summands) * widest * sum_count(summands)


class FiniteSum(Law):
    """The masses of the running total, updated one term at a time.

    That takes time quadratic in the number of terms. It is done on a log scale, so a far tail is as
    exact as the middle. Each term, and the total, is counted from its least value.
    """

    how = "masses convolved"
    has_mass = True

    def __init__(self, subgraph: Subgraph, summands: Sequence[Summand]) -> None:
        super().__init__(subgraph, *(summand.law for summand in summands))
        self.summands, self.cell_ndims, self.cost = summands, len(self.shape), sum_count(summands)
        self.lows = [math.ceil(law.support.bounds[0]) for law in self.parts]
        self.low = sum(low * each.count for low, each in zip(self.lows, summands, strict=True))
        self.values = values = self.low + np.arange(sum_count(summands))
        self.support = LawSupport(Measure.DISCRETE, (values[0], values[-1]), True, values)

    def _tables(self, env: Env) -> Array:
        """The log-masses, by term, then by value, then by element of the sum."""
        widest, tables = max(map(value_count, self.parts)), []
        for summand, low in zip(self.summands, self.lows, strict=True):
            law, count = summand.law, value_count(summand.law)

            def masses(value: Array, law: Law = law) -> Score:
                return law.score(env.with_(), [jnp.broadcast_to(value, law.shape)]).spread(
                    law.shape
                )

            values = (low + np.arange(count)).astype(law.outputs[0].dtype)
            table = jax.vmap(summand.stacked, out_axes=1)(for_each(masses, values).logp)
            padding = [(0, 0), (0, widest - count), *[(0, 0)] * len(self.shape)]
            tables.append(jnp.pad(table, padding, constant_values=-np.inf))
        return jnp.concatenate(tables)

    def _totals(self, tables: Array) -> tuple[Array, Array]:
        """The log-masses of the whole sum, and of the running total before each term."""
        width, widest = len(self.values), tables.shape[1]

        def add(totals: Array, table: Array) -> tuple[Array, Array]:
            padded = jnp.concatenate([jnp.full_like(table[1:], -np.inf), totals])
            starts = widest - 1 - np.arange(widest)
            if widest <= _MOST_SLICES:  # which fuse, and have a cheaper gradient than a gather
                before = jnp.stack([padded[start : start + width] for start in starts])
            else:
                before = padded[jnp.asarray(starts)[:, None] + jnp.arange(width)]
            return log_sum(before + table[:, None]), totals

        nothing = jnp.full((width, *self.shape), -np.inf, tables.dtype).at[0].set(0)
        return lax.scan(add, nothing, tables)

    def _place(self, y: Array) -> Array:
        place = jnp.clip(jnp.round(real(y)) - self.low, 0, len(self.values) - 1)
        return jnp.broadcast_to(place, self.shape).astype(int)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        (totals, _), place, y = self._totals(self._tables(env)), self._place(ys[0]), real(ys[0])
        is_value = jnp.abs(y - (place + self.low)) <= jnp.minimum(slack + rounding(y), 0.25)
        return Score(jnp.take_along_axis(totals, place[None], 0)[0], 0).only(is_value)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        (first, second), tables = jax.random.split(key), self._tables(env)
        values = jnp.arange(tables.shape[1]).reshape(-1, *[1] * len(self.shape))

        def take_last(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            before, table, key = step
            ways = jnp.take_along_axis(before, jnp.maximum(total - values, 0), 0) + table
            term = jax.random.categorical(key, jnp.where(values <= total, ways, -np.inf), 0)
            return total - term, term

        steps = self._totals(tables)[1], tables, jax.random.split(first, len(tables))
        _, terms = lax.scan(take_last, self._place(given.ys[0]), steps, reverse=True)
        lows = np.repeat(self.lows, [summand.count for summand in self.summands])
        terms += lows.reshape(-1, *[1] * len(self.shape))
        return recover_summands(self.summands, env, second, given, terms)
