"""Undo a gather or a scatter whose indices are only known at run time. NaN if one repeats."""

import jax.numpy as jnp
from jax import Array, lax

from gemsbok._analysis import outgrows_a_table
from gemsbok._jaxpr import Node, typed_like
from gemsbok.inverse._execution.run import Execution, InverseResult
from gemsbok.inverse._planning.state import PlannerState

_Mode = lax.GatherScatterMode


def undo_permutation(state: PlannerState, node: Node, partial: bool) -> None:
    (y,), slot = node.outputs, 2 if node.name == "scatter" else 0
    x = node.inputs[slot]
    others = [other for i, other in enumerate(node.inputs) if i != slot]
    if not (state.is_pending(y) and state.is_unknown(x) and all(map(state.is_known, others))):
        return
    if outgrows_a_table(node) and state.facts.is_static(node.inputs[1]):
        return
    if x.size != y.size or state.facts.is_static(node.inputs[1]):
        return state.fail(node, "its indices don't pick each element exactly once")
    # Each of the two undoes the other, and their dimension numbers correspond field by field.
    fields, mode = tuple(node.params["dimension_numbers"]), node.params["mode"]
    numbers = lax.ScatterDimensionNumbers(*fields)
    clips = mode == _Mode.CLIP or (mode == _Mode.PROMISE_IN_BOUNDS and node.name == "gather")
    mode = _Mode.CLIP if clips else _Mode.FILL_OR_DROP
    indexed, picked = (x, y) if node.name == "gather" else (y, x)

    def action(run: Execution) -> None:
        indices = run.read(node.inputs[1])

        def scatter(array: Array) -> Array:
            blank = typed_like(jnp.zeros(indexed.shape, array.dtype), indexed.aval)
            return lax.scatter(blank, indices, array, numbers, mode=mode)

        def gather(array: Array) -> Array:
            window = (picked.shape[axis] for axis in numbers.update_window_dims)
            points = *numbers.inserted_window_dims, *numbers.operand_batching_dims
            sizes = [1 if axis in points else next(window) for axis in range(array.ndim)]
            return lax.gather(array, indices, lax.GatherDimensionNumbers(*fields), sizes, mode=mode)

        restore = scatter if node.name == "gather" else gather
        reached = scatter(typed_like(jnp.ones(picked.shape, bool), picked.aval))
        undone = InverseResult(restore(run.read(y)), valid=jnp.all(reached))
        run.record_full(x, undone, run.info(y).map(restore))

    state.add(
        node, "undo the permutation", action, writes=[x], consumes=[y], reads=[node.inputs[1]]
    )
