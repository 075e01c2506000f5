"""Judge a recovered value that rounding has moved, by sending a candidate forward again.

Undoing `100 + 0.1 * n` gives n with an error of the size of 100's last digit, which n itself says
nothing about. The forward pass shows both that error, and whether n + 1 would give the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._jaxpr import Node, Value, vary, varying_axes
from gemsbok.inverse._execution.run import InverseResult
from gemsbok.inverse._planning.state import PlannerState

# Each check repeats the chain, so its length is bounded to keep the inverse linear in size.
_LONGEST = 8

# The least and the greatest number of an integer type.
Limits = tuple[int, int]


@dataclass(frozen=True)
class Chain:
    """The elementwise nodes that were undone to reach a value, each with the slot it went back to.

    `reads` holds the last node's result, and then the other operands of each node in turn.
    """

    links: list[tuple[Node, int]]
    reads: list[Value]

    @classmethod
    def after(cls, state: PlannerState, value: Value) -> "Chain":
        links: list[tuple[Node, int]] = []
        operands: list[Value] = []
        # A rebuilt activation must not keep later ones alive.
        while value in state.undone and len(links) < _LONGEST and not state.settings.rebuilding:
            node, slot = state.undone[value]
            links.append((node, slot))
            operands += other_operands(node, slot)
            (value,) = node.outputs
        return cls(links, [value, *operands])

    def values(self, start: Array, reads: Sequence[Array]) -> list[Array]:
        """`start`, and what each node makes of it."""
        values, operands = [lax.stop_gradient(start)], iter(lax.stop_gradient(reads[1:]))
        for node, slot in self.links:
            args = [values[-1] if i == slot else next(operands) for i in range(len(node.inputs))]
            values += node.apply(vary(args, varying_axes(node.outputs[0].aval)))
        return values

    def gives(self, start: Array, reads: Sequence[Array]) -> Array:
        """Where `start` leads to the result that was given, but for its last digit or two."""
        result, given = self.values(start, reads)[-1], reads[0]
        return jnp.abs(result - given) <= 2 * _eps(given) * jnp.abs(given)

    def nearest_integer(self, y: Array, reads: Sequence[Array], limits: Limits) -> InverseResult:
        """The integer within limits that `y` is. It is valid if no neighbour gives its result."""
        y = lax.stop_gradient(y)
        nearest, (low, high) = jnp.round(y), map(float, limits)
        here = self.values(nearest, reads)
        below = self.values(jnp.where(nearest > low, nearest - 1, jnp.nan), reads)
        above = self.values(jnp.where(nearest < high, nearest + 1, jnp.nan), reads)
        # Each value's rounding, as a share of the step to its nearer neighbour.
        blurs = []
        for value, before, after in zip(here, below, above, strict=True):
            step = jnp.fmin(jnp.abs(value - before), jnp.abs(after - value))
            blur = jnp.nan_to_num(_eps(value) * jnp.abs(value) / step)
            blurs.append(jnp.where(step == 0, jnp.inf, blur))
        blur = sum(blurs[1:], blurs[0])
        # Compilers round a run of operations in different ways, so that needs room to spare.
        is_apart = jnp.isfinite(blur)
        for own in blurs[1:] if len(self.links) > 1 else []:
            is_apart &= own < 1
        valid = (blur < 0.25) | (is_apart & (here[-1] == reads[0]))
        slack = jnp.maximum(least_slack(y), 2 * blur)
        inside = (jnp.abs(y - nearest) <= slack) & (nearest >= low) & (nearest <= high)
        return InverseResult(jnp.where(inside, nearest, 0), inside=inside, valid=valid | ~inside)


def with_residual(y: Array, limits: Limits) -> InverseResult:
    """The integer nearest to `y`, with its distance from `y` in place of a log-det."""
    y = lax.stop_gradient(y)
    nearest, (low, high) = jnp.round(y), map(float, limits)
    inside = (nearest >= low) & (nearest <= high)
    residual = jnp.where(inside, abs(y - nearest), 0)
    return InverseResult(jnp.where(inside, nearest, 0), residual, inside)


def other_operands(node: Node, slot: int) -> list[Value]:
    return node.inputs[:slot] + node.inputs[slot + 1 :]


def least_slack(y: Array) -> Array:
    """How far from an integer `y` may always be, since the caller's rounding isn't ours."""
    return jnp.minimum(32 * _eps(y) * (1 + jnp.abs(y)), 0.05)


def limits_of(dtype: np.dtype) -> Limits:
    return (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _eps(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)
