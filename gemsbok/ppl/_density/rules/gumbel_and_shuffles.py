"""Laws of draws without replacement."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr import Value
from gemsbok.ppl._density.law import Env, Law, Subgraph
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._density.scores import Score, log_sum
from gemsbok.ppl._tfp.support import Measure


class _WithoutReplacement(Law):
    how = "drawn without replacement"
    measure = Measure.DISCRETE

    def __init__(self, region: Subgraph) -> None:
        super().__init__(region)
        self.cell_ndims = len(self.shape) - 1


def _seen_before(y: Any, items: Any) -> Any:
    """For each place in y and each item, how often an earlier place holds that item."""
    holds = (y[..., None] == items).astype(int)
    return jnp.cumsum(holds, -2) - holds


class FirstShuffled(_WithoutReplacement):
    """Some places of a shuffle. Which ones doesn't matter, as every order is as likely."""

    def __init__(self, region: Subgraph, shuffle: Drawn) -> None:
        super().__init__(region)
        self.shuffle = shuffle

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        def one_lane(distribution: Any, y: Any) -> Any:
            items = distribution.known_support.point()
            left = (y[:, None] == items).sum(-1) - jnp.diagonal(_seen_before(y, y))
            return jnp.log(jnp.maximum(left, 0) / (len(items) - np.arange(len(y)))).sum()

        return Score(self.shuffle.per_lane(env, one_lane, ys[0]), 0)


class Ranked(_WithoutReplacement):
    """The places of the largest of logits plus Gumbel noise: each is a category among the rest."""

    is_integer = True

    def __init__(self, region: Subgraph, noise: Law, logits: Value) -> None:
        super().__init__(region)
        self.noise, self.logits = noise, logits

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        zeros = jnp.zeros(self.noise.shape, self.noise.outputs[0].dtype)
        logits, places = (
            env.with_(self.noise.outputs, [zeros])[self.logits],
            np.arange(self.logits.shape[-1]),
        )
        left = jnp.where(_seen_before(ys[0], places) > 0, -np.inf, logits[..., None, :])
        chosen = log_sum(jnp.moveaxis(jnp.where(ys[0][..., None] == places, left, -np.inf), -1, 0))
        total = log_sum(jnp.moveaxis(left, -1, 0))
        return Score((chosen - jnp.where(chosen == -np.inf, 0, total)).sum(-1), 0)
