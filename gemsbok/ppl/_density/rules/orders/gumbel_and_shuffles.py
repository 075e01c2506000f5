"""How JAX draws categories: by the largest of logits plus Gumbel noise, or by a shuffle."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.derive import Deriver, Rule, named
from gemsbok.ppl._density.draws.samplers import sampler_name
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Subgraph
from gemsbok.ppl._density.observation import Mask, Observation, spread
from gemsbok.ppl._density.recovery import Found, Known
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import real
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.log_arithmetic import log_sum
from gemsbok.ppl._tfp.support import Measure


class _OfLogits(Law):
    """A choice among logits, to which a subgraph's first step adds standard Gumbel noise."""

    @property
    def _noise(self) -> Value:
        return self.subgraph.laws[0].outputs[0]

    def _logits(self, env: Env) -> Array:
        noise = self._noise
        without_noise = env.with_([noise], [jnp.zeros(noise.shape, noise.dtype)])
        return without_noise[self.subgraph.last_node.inputs[0]]

    def _noise_given(self, env: Env, key: Array, order: Array, axis: int, seen: Mask) -> Found:
        """The noise, given the places of the largest noisy logits along an axis, in order.

        Each of those is the largest of the ones that are left, which is a Gumbel draw again, held
        below the one before it. All the rest are held below the last.
        """
        logits = jnp.moveaxis(self._logits(env), axis, -1)
        fresh = jax.random.gumbel(key, logits.shape, logits.dtype)
        noisy, ceiling = logits, jnp.full((*logits.shape[:-1], 1), np.inf, logits.dtype)

        def below(ceiling: Array, x: Array) -> Array:
            return -jnp.logaddexp(-ceiling, -x)

        def next_largest(state: tuple[Array, ...], place: Array) -> tuple[tuple[Array, ...], None]:
            noisy, ceiling, is_left = state
            total = jax.nn.logsumexp(jnp.where(is_left, logits, -np.inf), -1, keepdims=True)
            ceiling = below(ceiling, total + jnp.take_along_axis(fresh, place[..., None], -1))
            is_it = jnp.arange(logits.shape[-1]) == place[..., None]
            return (jnp.where(is_it, ceiling, noisy), ceiling, is_left & ~is_it), None

        start: tuple[Array, ...] = noisy, ceiling, jnp.ones(logits.shape, bool)
        (noisy, ceiling, is_left), _ = lax.scan(next_largest, start, jnp.moveaxis(order, -1, 0))
        noisy = jnp.where(is_left, below(ceiling, logits + fresh), noisy)
        noise = jnp.where(logits == -np.inf, fresh, noisy - logits)
        flags = jnp.broadcast_to(spread(seen, logits.shape[:-1])[..., None], logits.shape)
        return {self._noise: Known(*(self._as_drawn(x, axis) for x in (noise, flags)))}

    def _as_drawn(self, array: Array, axis: int) -> Array:
        """An array with the logits' axis last, in the layout that the noise was drawn in."""
        array = jnp.moveaxis(array, -1, axis)
        for step in reversed(self.subgraph.steps[1:-1]):
            if isinstance(step, Node) and step.name == "transpose":
                array = array.transpose(np.argsort(step.params["permutation"]))
        return array


class Softmax(_OfLogits):
    """The place of the largest noisy logit, which is a categorical draw."""

    how = "categorical"
    has_mass = True

    def __init__(self, subgraph: Subgraph, axis: int) -> None:
        super().__init__(subgraph)
        self.axis, self.cell_ndims = axis, len(self.shape)
        count = subgraph.last_node.inputs[0].shape[axis]
        self.support = LawSupport(Measure.DISCRETE, (0, count - 1), True, np.arange(count))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        index = jnp.clip(jnp.round(real(ys[0])), *self.support.bounds)
        chosen = jnp.expand_dims(index.astype(int), self.axis)
        each = jax.nn.log_softmax(self._logits(env), self.axis)
        logp = jnp.take_along_axis(each, chosen, self.axis)
        return Score(logp.squeeze(self.axis), 0).only(jnp.abs(real(ys[0]) - index) <= slack)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        index = jnp.round(real(given.ys[0])).astype(int)
        return self._noise_given(env, key, index[..., None], self.axis, given.seen[0])


class Ranked(_OfLogits):
    """The places of the largest few, in order. Each is a categorical draw among the rest."""

    how = "drawn without replacement"
    support = LawSupport(Measure.DISCRETE, is_integer=True)

    def __init__(self, subgraph: Subgraph) -> None:
        super().__init__(subgraph)
        self.cell_ndims = len(self.shape) - 1

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        logits = self._logits(env)
        places = jnp.arange(logits.shape[-1])
        left = jnp.where(_seen_before(ys[0], places) > 0, -np.inf, logits[..., None, :])
        chosen = log_sum(jnp.moveaxis(jnp.where(ys[0][..., None] == places, left, -np.inf), -1, 0))
        total = log_sum(jnp.moveaxis(left, -1, 0))
        return Score((chosen - jnp.where(chosen == -np.inf, 0, total)).sum(-1), 0)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        return self._noise_given(env, key, given.ys[0].astype(int), -1, self.seen_cells(given))


class FirstShuffled(Law):
    """Some places of a shuffle. Which ones doesn't matter, as every order is as likely."""

    how = Ranked.how
    support = LawSupport(Measure.DISCRETE)

    def __init__(self, subgraph: Subgraph, shuffle: Drawn) -> None:
        super().__init__(subgraph)
        self.shuffle, self.cell_ndims = shuffle, len(self.shape) - 1

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        def one_lane(distribution: tfd.Distribution, y: Array) -> Array:
            items = distribution.known_support.point()
            left = (y[:, None] == items).sum(-1) - jnp.diagonal(_seen_before(y, y))
            return jnp.log(jnp.maximum(left, 0) / (len(items) - np.arange(len(y)))).sum()

        return Score(self.shuffle.per_lane(env, one_lane, ys[0]), 0)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        (shuffled,), node = self.shuffle.outputs, self.subgraph.last_node
        strides = node.params["strides"] or [1]
        taken = np.arange(node.params["start_indices"][-1], node.params["limit_indices"][-1])
        taken = taken[:: strides[-1]]
        places = np.argsort([*taken, *np.setdiff1d(np.arange(shuffled.shape[-1]), taken)])

        def one_lane(distribution: tfd.Distribution, y: Array, ranks: Array) -> Array:
            items = jnp.asarray(distribution.known_support.point())
            # Of equal items, the first ones count as the ones that were seen.
            is_used = jnp.diagonal(_seen_before(items, items)) < (items[:, None] == y).sum(-1)
            rest = items[jnp.argsort(jnp.where(is_used, 2.0, ranks))][: len(items) - len(y)]
            return jnp.concatenate([y.astype(items.dtype), rest])[places].astype(shuffled.dtype)

        ranks = jax.random.uniform(key, shuffled.shape)
        whole = self.shuffle.per_lane(env, one_lane, given.ys[0], ranks)
        return {shuffled: Known(whole, self.seen_cells(given))}


def _seen_before(y: Array, items: Array) -> Array:
    """For each place in y and each item, how often an earlier place holds that item."""
    holds = (y[..., None] == items).astype(int)
    return jnp.cumsum(holds, -2) - holds


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node, noise = subgraph.last_node, subgraph.laws[0]
    is_shift = all(
        step.name in ("add", "transpose") and sum(map(subgraph.is_random, step.inputs)) == 1
        for step in subgraph.steps[1:-1]
    )
    is_gumbel = isinstance(noise, Drawn) and sampler_name(noise.operation) == "gumbel"
    if not (is_shift and is_gumbel and noise.outputs[0].size == node.inputs[0].size):
        return None
    if node.name == "argmax":
        return Softmax(subgraph, *node.params["axes"])
    is_last = node.params.get("axis", -1) in (-1, len(node.inputs[0].shape) - 1)
    return Ranked(subgraph) if is_last and subgraph.outputs == node.outputs[1:] else None


GUMBEL_MAX = Rule(_find, ends_in=named("argmax", "top_k"), is_lossy=True)
