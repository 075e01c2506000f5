"""A function to integrate, with the places where its formula changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from gemsbok._analysis import StaticInfo
from gemsbok._jaxpr import Graph, Node, Value, all_eqns, bodies, hoist_tracers, is_inexact

_COMPARISONS = {"ge", "gt", "le", "lt"}
_STEPS = {"ceil", "floor", "round", "sign"}


class Logs(NamedTuple):
    """The logarithms of an integrand's two factors. The prior has an integral of one."""

    prior: Array
    likelihood: Array


class Switch(NamedTuple):
    """An array in the integrand that jumps as a smooth one, its level, passes some point."""

    state: Array
    level: Array


@dataclass(frozen=True, eq=False)
class Integrand:
    """Many functions of one number each: entry k of the result depends only on entry k of t.

    It is traced once, and is static. Each method takes the tracers that it closed over as `params`.
    Its *switches* are its comparisons and roundings. Only at those can it jump, as it does at the
    edge of a support.
    """

    graph: Graph
    switch_graph: Graph
    has_inner_switches: bool  # a loop or a branch tests a support, and its switches can't be seen

    @classmethod
    def of(cls, function: Callable[[Array], Logs], t: Array) -> tuple["Integrand", list[Array]]:
        graph, params = hoist_tracers(lambda t: list(function(t)), t)
        # A function with a custom derivative stays closed: its branches only guard its rounding.
        opened = Graph.of(jax.make_jaxpr(graph)(t, *params)).pruned()
        varying, info = opened.downstream(opened.inputs[:1]), StaticInfo()
        switches = [node for node in opened.nodes if _is_switch(node, varying, info)]
        outputs = [v for node in switches for v in (*node.outputs, node.inputs[0], node.inputs[-1])]
        nested = (node for node in opened.nodes if node.name in ("cond", "scan", "while"))
        has_inner = any(
            _may_rule_out(node) for node in nested if not varying.isdisjoint(node.inputs)
        )
        return cls(graph, Graph(opened.inputs, opened.nodes, outputs).pruned(), has_inner), params

    def __call__(self, t: Array, params: Sequence[Array]) -> Logs:
        return Logs(*(x.astype(t.dtype) for x in self.graph(t, *params)))

    def switches(self, t: Array, params: Sequence[Array]) -> list[Switch]:
        arrays, values = self.switch_graph(t, *params), self.switch_graph.outputs
        found = []
        for i in range(0, len(arrays), 3):
            state, left, right = arrays[i : i + 3]
            level = left if values[i + 1] is values[i + 2] else left - right
            found.append(Switch(state, jnp.broadcast_to(level, state.shape)))
        return found

    def shift(self, t: Array, reach: Array, params: Sequence[Array]) -> tuple[Array, Array]:
        """Follow a jump that lies within a short reach of t, and say whether there is one.

        The first result is zero, with the derivative of the jump's place in the params. The level
        of the switch stays the same at the jump, so that is -(d level / d params) / (d level / dt).
        """
        fixed, step = lax.stop_gradient(list(params)), 2 * reach

        def levels(t: Array) -> list[Array]:
            return [each.level for each in self.switches(t, fixed)]

        linear = jax.linearize(levels, t)[1]
        sides = jax.vmap(lambda t: self.switches(t, fixed))(jnp.stack([t - reach, t + reach]))
        counts, shifts = [], []
        for here, side, change in zip(self.switches(t, params), sides, linear(step), strict=True):
            # A level that jumps itself only passes on an earlier switch.
            is_smooth = abs(side.level[1] - side.level[0] - change) < abs(change) / 2
            flips = (side.state[0] != side.state[1]) & is_smooth
            fall = jnp.where(flips, lax.stop_gradient(here.level) - here.level, 0)
            counts.append(jnp.where(flips, 1 / change, 0))
            shifts.append(fall * counts[-1] ** 2)
        # Pulled back to t, an entry is multiplied by its slope and added to its own integral's.
        pull_back = jax.linear_transpose(linear, t)
        count, total = (pull_back(entries)[0] * step for entries in (counts, shifts))
        is_found = count > 0.5
        return jnp.where(is_found, total, 0) * step / jnp.where(is_found, count, 1), is_found


def _may_rule_out(node: Node) -> bool:
    """Whether a node's bodies hold minus infinity, the score of an impossible value."""
    atoms = (x for body in bodies(node.params) for eqn in all_eqns(body) for x in eqn.invars)
    return any(isinstance(x, Literal) and np.any(np.asarray(x.val) == -np.inf) for x in atoms)


def _is_switch(node: Node, varying: set[Value], info: StaticInfo) -> bool:
    if varying.isdisjoint(node.inputs) or not all(map(is_inexact, node.inputs)):
        return False
    bounds = (info.static(value) for value in node.inputs if info.is_static(value))
    if any(isinstance(bound, np.ndarray) and np.isinf(bound).all() for bound in bounds):
        return False
    is_truncation = node.name == "convert_element_type" and not is_inexact(node.outputs[0])
    return node.name in _COMPARISONS | _STEPS or is_truncation
