"""Functions that give x and -x the same result: abs, even powers and cosh."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import Node
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, check_size, names
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.recovery import Found, pick
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.elementwise_chains import mapped, on_reals
from gemsbok.ppl._density.scores import Score, for_each, marginalise
from gemsbok.ppl._density.spans import Span, infinity_like, signed
from gemsbok.ppl._tfp.log_arithmetic import log_sum


class Folded(Law):
    """The absolute value of an elementwise law. Each value has the density of both its signs."""

    how = "both signs added"

    def __init__(self, subgraph: Subgraph, base: Law) -> None:
        super().__init__(subgraph, base)
        self.base, self.cell_ndims, self.cost = base, base.cell_ndims, 2 * base.cost
        bounds = 0.0, max(map(abs, base.support.bounds))
        self.support = replace(base.support, bounds=bounds, values=None)
        what = f"Adding up both signs at each fold of {names([base])}"
        check_size(what, self.cost, "Fold it fewer times.")

    @cached_property
    def has_mass(self) -> bool:
        return self.base.has_mass

    def _with_each_sign(self, env: Env, y: Array, slack: Slack) -> Score:
        def with_sign(sign: Array) -> Score:
            score = self.base.score(env.with_(), [sign * y], slack)
            return score.only((sign > 0) | (y > slack) | (score.dims > 0))  # zero counts once

        return for_each(with_sign, np.array([1, -1], y.dtype))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        y = signed(ys[0])
        return marginalise(self._with_each_sign(env, y, slack)).only(y >= -slack)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        y, (first, second) = signed(given.ys[0]), jax.random.split(key)
        is_negative = pick(first, self._with_each_sign(env, y, given.slack)) == 1
        x = jnp.where(is_negative, -y, y)
        return self.base.recover(env, second, given.instead(x, given.slack))

    def mass(self, env: Env, span: Span) -> Array:
        span = span & Span(0, infinity_like(0 if span.low is None else span.low))
        below = span.mirrored & Span(high=0, has_high=False)
        both = jax.tree.map(lambda *pair: jnp.stack(jnp.broadcast_arrays(*pair)), span, below)
        return log_sum(jax.vmap(lambda side: self.base.mass(env.with_(), side))(both))


def _is_even(node: Node, subgraph: Subgraph) -> bool:
    match node.name:
        case "pow":
            exponent = subgraph.context.info.static(node.inputs[1])
            return exponent is not None and bool(np.all(exponent % 2 == 0))
        case "integer_pow":
            return node.params["y"] % 2 == 0
        case "mul":
            return node.inputs[0] is node.inputs[1]
    return node.name in ("abs", "cosh", "square")


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node, x = subgraph.last_node, subgraph.operand
    if x is None or not (base := deriver.law_of(subgraph, x)).is_elementwise:
        return None
    if node.name == "abs":
        return Folded(subgraph, base)
    # On the absolute value, the function is one-to-one.
    return mapped(subgraph, Folded(subgraph.behind([x]), base), on_reals(x, [node]))


FOLDED = Rule(_find, ends_in=_is_even, is_lossy=True)
