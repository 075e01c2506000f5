"""Thread a handler's state through the lanes of vmaps and the shards of a shard_map, in order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gemsbok._jaxpr import PyTree, zeros_of
from gemsbok.effects._core.call import Lanes
from gemsbok.effects._core.frame import ByName, Result
from gemsbok.effects._core.handler import HandlerResult, Shards
from gemsbok.effects._core.operation import Arrays
from gemsbok.effects._rules.control_flow import settle_state, widened_like

# (state, operands) -> (results, state), for one lane
Rule = Callable[[PyTree, Arrays], tuple[Arrays, PyTree]]
# The operands, and the mask of live lanes or None.
Inputs = tuple[Arrays, Array | None]
# A rule that has been mapped over some of the lane axes, innermost first.
Mapped = Callable[[PyTree, Inputs], Result]


def in_order(
    rule: Rule,
    what: object,
    lanes: Sequence[Lanes],
    shards: Shards | None,
    state: PyTree,
    inputs: Inputs,
) -> HandlerResult:
    """Apply a rule to each live lane, in the order of a Python loop. Other lanes' results are zero.

    With a state, each vmap becomes a scan over its lanes. Without one, it stays a vmap.
    """
    has_state = bool(jax.tree.leaves(state))
    function: Mapped = partial(_if_live, rule)
    levels = [
        partial(_scan, each.size, each.batched_in) if has_state else partial(_vmap, each)
        for each in lanes
    ]
    if shards and has_state:
        if shards.diverged:
            raise NotImplementedError(
                f"{what} stands in a cond or while inside shard_map, where shards can't share a "
                "handler's state. Use jnp.where or a scan, or apply the handler inside shard_map."
            )
        levels.insert(shards.lanes_outside, partial(_across_shards, shards))
    for level in reversed(levels):
        function = partial(level, function)
    result = function(state, (list(inputs[0]), inputs[1]))
    return HandlerResult(result.out, result.state)


def _if_live(rule: Rule, state: PyTree, inputs: Inputs) -> Result:
    def apply(state: PyTree, operands: Arrays) -> Result:
        return Result(*rule(state, operands), ByName())

    operands, live = inputs
    if live is None:
        return apply(state, operands)
    traced, state = settle_state(apply, state, operands)
    skipped = Result(jax.tree.map(zeros_of, traced.out_types.out), state, ByName())
    return lax.cond(live, lambda: widened_like(traced(state, operands), skipped), lambda: skipped)


def _vmap(lanes: Lanes, function: Mapped, state: PyTree, inputs: Inputs) -> Result:
    in_axes = None, ([0 if batched else None for batched in lanes.batched_in], 0)
    return jax.vmap(function, in_axes, 0, lanes.axis_name, lanes.size)(state, inputs)


def _scan(
    size: int, batched: Sequence[bool], function: Mapped, state: PyTree, inputs: Inputs
) -> Result:
    operands, live = inputs
    rows = [x if flag else None for x, flag in zip(operands, batched, strict=True)], live

    def one_lane(state: PyTree, row: PyTree) -> Result:
        own = [x if r is None else r for r, x in zip(row[0], operands, strict=True)]
        return function(state, (own, row[1]))

    example = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), rows)
    traced, state = settle_state(one_lane, state, example)

    def step(state: PyTree, row: PyTree) -> tuple[Any, Any]:
        result = traced(state, row)
        return widened_like(result.state, state), result.out

    state, out = lax.scan(step, state, rows, size)
    return Result(out, state, ByName())


def _across_shards(shards: Shards, function: Mapped, state: PyTree, inputs: Inputs) -> Result:
    """Every shard runs the rule for all of them, so that all hold the same state."""
    gathered = jax.tree.map(lambda x: lax.all_gather(x, shards.axes), inputs)
    result = _scan(shards.size, [True] * len(inputs[0]), function, state, gathered)
    index = lax.axis_index(shards.axes)
    return result._replace(out=[rows[index] for rows in result.out])
