"""The one rule for operations that only move data, such as slices, reshapes and concatenations.

The analysis describes each by *links*, which map the positions of an operand to those of a result.
Known elements go along a link forward, and pending ones go along it backward.
"""

import jax.numpy as jnp
from jax import Array

from gemsbok._analysis import InlinedNode, Link, Move, NDSlice
from gemsbok._jaxpr import Node, Value
from gemsbok.inverse._execution.partial_arrays import ElementRegion, Store
from gemsbok.inverse._execution.run import ElementInfo, Execution, InverseResult
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules.forward import evaluate_part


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
        info = ElementInfo(
            *(_carry(store, y, back, region.frame) for store in (run.log_dets, run.flags))
        )
        run.record(x, region, InverseResult(array), info)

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
    if not partial and (
        link.reach.size + state.known(y).size < y.size or not link.footprint <= state.known(x)
    ):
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
