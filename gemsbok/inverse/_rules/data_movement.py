"""The rules for operations that only move data, such as slices, reshapes and concatenations.

The analysis describes each by *links*, which map the positions of an operand to those of a result.
Known elements go along a link forward, and pending ones go along it backward. Indices that are
traced give no links, and `undo_permutation` takes those.
"""

import jax.numpy as jnp
from jax import Array, lax

from gemsbok._analysis import InlinedNode, Link, Move, NDSlice, outgrows_a_table
from gemsbok._jaxpr import Node, Value, typed_like
from gemsbok.inverse._execution.partial_arrays import ElementRegion, Store
from gemsbok.inverse._execution.run import ElementInfo, Execution, InverseResult
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules.forward import evaluate_part

_Mode = lax.GatherScatterMode


def backward(state: PlannerState, node: Node, move: Move, partial: bool) -> None:
    x, y, link = move
    if y not in state.pending or state.is_known(x):
        return
    if not partial and not link.reach <= state.pending[y]:
        return
    usable = state.pending[y] & (link.image(~state.known(x)) if state.known(x) else link.reach)
    if not usable:
        return
    back = link.back(usable)

    def action(run: Execution, region: ElementRegion) -> None:
        array = back.fetch(lambda frame: run.block(y, frame), region.frame)
        info = (_carry(store, y, back, region.frame) for store in (run.log_dets, run.flags))
        run.record(x, region, InverseResult(array), ElementInfo(*info))

    for part in back.image(usable).parts():
        used = [(y, back.preimage(part))]
        text = f"recover {part} of an operand of shape {x.shape}"
        state.add(node, text, action, writes=[(x, part)], consumes=used, kind=("back", back))


def _carry(store: Store, y: Value, link: Link, frame: NDSlice) -> Array | None:
    """Move one field of the elements' info along with them."""
    if y not in store:
        return None

    def read(block: NDSlice) -> Array:
        array = store.read(y, block)
        return jnp.full(block.shape, store.filler) if array is None else array

    return link.fetch(read, frame)


def forward(state: PlannerState, node: Node, move: Move, partial: bool) -> None:
    x, y, link = move
    if state.is_known(y) or not state.known(x):
        return
    completes = link.reach.size + state.known(y).size >= y.size
    if not (partial or (completes and link.footprint <= state.known(x))):
        return
    new = link.image(state.known(x)) - state.known(y)
    if isinstance(node, InlinedNode) and node.name not in ("scan", "cond"):
        untouched = state.solved.isdisjoint(node.outputs)
        # Only the call itself has the custom derivative; its body would give the plain one.
        if untouched and node.body is not None:
            return evaluate_part(state, node, {y: new})

    def action(run: Execution, region: ElementRegion) -> None:
        run.write(y, region, link.fetch(lambda frame: run.block(x, frame), region.frame))

    for part in new.parts():
        reads = [(x, link.preimage(part))]
        state.add(node, "compute", action, writes=[(y, part)], reads=reads, kind=("copy", link))


def undo_permutation(state: PlannerState, node: Node, partial: bool) -> None:
    """Undo a gather or a scatter whose indices are only known at run time. NaN if one repeats."""
    (y,), slot = node.outputs, 2 if node.name == "scatter" else 0
    x, index = node.inputs[slot], node.inputs[1]
    others = [other for i, other in enumerate(node.inputs) if i != slot]
    if not state.can_undo([y], [x], others):
        return
    if outgrows_a_table(node) and state.facts.is_static(index):
        return
    if x.size != y.size or state.facts.is_static(index):
        return state.fail(node, "its indices don't pick each element exactly once")
    # Each of the two undoes the other, and their dimension numbers correspond field by field.
    fields, mode = tuple(node.params["dimension_numbers"]), node.params["mode"]
    numbers = lax.ScatterDimensionNumbers(*fields)
    clips = mode == _Mode.CLIP or (mode == _Mode.PROMISE_IN_BOUNDS and node.name == "gather")
    mode = _Mode.CLIP if clips else _Mode.FILL_OR_DROP
    indexed, picked = (x, y) if node.name == "gather" else (y, x)

    def action(run: Execution) -> None:
        indices = run.read(index)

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

    state.add(node, "undo the permutation", action, writes=[x], consumes=[y], reads=[index])
