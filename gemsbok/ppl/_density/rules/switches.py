"""Laws that are multiplied by a switch: a factor that is zero by design."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.atoms import may_be_zero
from gemsbok.ppl._density.law import Constant, Env, Law, Subgraph
from gemsbok.ppl._density.rules.elementwise import mapped
from gemsbok.ppl._density.rules.mixtures import Chosen


class _Gated(Chosen):
    """A law times a factor that may be zero."""

    how = "point mass at zero"

    def __init__(self, region: Subgraph, gate: Value, scaled: Law) -> None:
        zero = Value.constant(np.broadcast_to(np.zeros((), scaled.outputs[0].dtype), scaled.shape))
        super().__init__(
            region, [Constant(region.context, zero), scaled], lambda env: env[gate] != 0
        )
        self.gate, self.is_normal = gate, scaled.parts[0].is_normal


def gated(region: Subgraph, node: Node, u: Value, gate: Value, base: Law) -> Law | None:
    if not may_be_zero(gate, region.context):
        return None

    def times_gate(env: Env, x: Any) -> Any:
        return x * jnp.where(env[gate] == 0, 1, env[gate]).astype(x.dtype)

    return _Gated(region, gate, mapped(region, base, times_gate))


def gated_sum(region: Subgraph, node: Node) -> Law | None:
    """z * a + (1 - z) * b, which is a choice as long as one factor is zero."""
    parts = [getattr(region.producers[value], "law", None) for value in node.inputs]
    first, second = parts
    if len(region.steps) != 3:  # the factors are random too
        return None
    if node.name != "add" or not (isinstance(first, _Gated) and isinstance(second, _Gated)):
        return None
    is_same_shape = first.shape == second.shape == region.outputs[0].shape
    if (first.is_normal and second.is_normal) or not is_same_shape:
        return None

    def index(env: Env) -> Any:
        return jnp.where(env[second.gate] == 0, 0, jnp.where(env[first.gate] == 0, 1, 2))

    return Chosen(region, [first, second], index)
