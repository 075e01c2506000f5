"""Laws that are multiplied by a switch, which is a factor that is zero by design."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.atoms import is_switched
from gemsbok.ppl._density.derive import Deriver, Rule, named
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Constant, Law, Subgraph
from gemsbok.ppl._density.rules.elementwise_chains import mapped
from gemsbok.ppl._density.rules.mixtures import Chosen


class Switched(Chosen):
    """A law times a switch: an atom at zero where that is off, and the scaled law elsewhere."""

    how = "point mass at zero"

    def __init__(self, subgraph: Subgraph, switch: Value, base: Law) -> None:
        def scale(env: Env, x: Array) -> Array:
            return x * jnp.where(env[switch] == 0, 1, env[switch]).astype(x.dtype)

        (output,) = subgraph.outputs
        zero = Value.constant(np.broadcast_to(np.zeros((), output.dtype), output.shape))
        parts = [Constant(subgraph.context, zero), mapped(subgraph, base, scale)]
        super().__init__(subgraph, parts, lambda env: env[switch] != 0)
        self.switch, self.is_normal = switch, base.is_normal


def _switched(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    others = [value for value in subgraph.last_node.inputs if not subgraph.is_random(value)]
    if (x := subgraph.operand) is None or not others:
        return None
    base = deriver.law_of(subgraph, x)
    return Switched(subgraph, others[0], base) if base.is_elementwise else None


def _switched_sum(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    """z * a + (1 - z) * b, which is a choice as long as one factor is zero."""
    laws = [law for law in subgraph.laws if isinstance(law, Switched)]
    if len(laws) != 2 or len(subgraph.steps) != 3:  # with more steps, the factors are random too
        return None
    first, second = laws
    is_sum = {*first.outputs, *second.outputs} == set(subgraph.last_node.inputs)
    is_same_shape = first.shape == second.shape == subgraph.outputs[0].shape
    if (first.is_normal and second.is_normal) or not (is_sum and is_same_shape):
        return None

    def index(env: Env) -> Array:
        return jnp.where(env[second.switch] == 0, 0, jnp.where(env[first.switch] == 0, 1, 2))

    return Chosen(subgraph, laws, index)


def _has_switch(node: Node, subgraph: Subgraph) -> bool:
    return is_switched(node, subgraph.producers, subgraph.context)


SWITCHED = Rule(_switched, ends_in=_has_switch, is_lossy=True)
SWITCHED_SUM = Rule(_switched_sum, ends_in=named("add"))
