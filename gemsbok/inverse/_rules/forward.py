"""Steps that run an operation forward, on whatever part of its result is determined."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok import _analysis
from gemsbok._analysis import MARKER, BlockLink, Elements, cut, is_elementwise
from gemsbok._jaxpr import Node, Value, vary, varying_axes
from gemsbok.inverse._execution.partial_arrays import ElementRegion
from gemsbok.inverse._execution.run import Execution
from gemsbok.inverse._planning.state import PlannerState


def forward(state: PlannerState, node: Node, partial: bool) -> None:
    if node.name == MARKER or all(map(state.is_known, node.outputs)):
        return
    moves = state.facts.moves(node) if node.name in ("gather", "scatter") else None
    if moves and all(isinstance(move.link, BlockLink) for move in moves):
        return  # Its links do the same with slices.
    ready = all(map(state.is_known, node.inputs))
    if is_elementwise(node) and state.facts.moves(node) is None:
        if ready or partial:
            _elementwise(state, node)
    elif ready:
        evaluate_part(state, node, {y: ~state.known(y) for y in node.outputs})
    elif partial and (tainted := _tainted(state, node)) is not None:
        (y,) = node.outputs
        evaluate_part(state, node, {y: Elements.where(y.shape, ~tainted) - state.known(y)})


def evaluate_part(state: PlannerState, node: Node, parts: dict[Value, Elements]) -> None:
    """Run the whole operation, and keep the elements that no unknown one reaches."""
    parts = {y: part for y, part in parts.items() if part}

    def action(run: Execution, *regions: ElementRegion) -> None:
        arrays = node.apply([run.read(x) for x in node.inputs])
        results = dict(zip(node.outputs, arrays, strict=True))
        for y, region in zip(parts, regions, strict=True):
            run.write(y, region, cut(results[y], region.frame))

    if parts:
        kind = ("evaluate", node, *parts)
        state.add(node, "compute", action, writes=list(parts.items()), reads=node.inputs, kind=kind)


def _elementwise(state: PlannerState, node: Node) -> None:
    (y,) = node.outputs
    varying = [x for x in node.inputs if x in state.varying]

    def action(run: Execution, region: ElementRegion) -> None:
        args = [run.read(x, region) for x in node.inputs]
        if node.name == "select_n" or region.pattern is not None:
            args = list(jnp.broadcast_arrays(*args))
        run.write(y, region, node.apply(vary(args, varying_axes(y.aval)))[0])

    ready = functools.reduce(operator.and_, map(state.known, varying)) - state.known(y)
    for part in ready.parts():
        reads = [(x, part) if x in varying else x for x in node.inputs]
        state.add(node, "compute", action, writes=[(y, part)], reads=reads, kind=("compute", node))


def _tainted(state: PlannerState, node: Node) -> np.ndarray | None:
    """A mask of the result's elements that depend on unknown ones. None if there's no telling."""
    x = node.inputs[0]
    if node.name in _analysis.REDUCTIONS | {"argmax", "argmin"} and state.known(x):
        return (~state.known(x).mask).any(tuple(node.params["axes"]))
    if node.name in _analysis.CUMULATIVE and state.known(x):
        axis = node.params["axis"]
        flip = (lambda mask: np.flip(mask, axis)) if node.params["reverse"] else np.asarray
        return flip(np.logical_or.accumulate(flip(~state.known(x).mask), axis))
    if node.name not in ("dot_general", "conv_general_dilated"):
        return None
    left, right = node.inputs
    tainted = np.zeros((), bool)
    for side, (own, other) in enumerate(((left, right), (right, left))):
        if not state.is_known(own):
            zeros = state.facts.zeros(other)
            if not zeros and not state.known(own):
                return None
            if other not in state.nonzero:
                state.nonzero[other] = (~zeros.mask).astype(np.float32)
            masks = [(~state.known(own).mask).astype(np.float32), state.nonzero[other]]
            tainted = tainted | (_apply_to_masks(node, masks[::-1] if side else masks) > 0.5)
    return tainted


def _apply_to_masks(node: Node, masks: Sequence[np.ndarray]) -> np.ndarray:
    """A product or a convolution of masks, whose constant axes may have length 1."""
    if node.name == "dot_general":
        left, right, result = _analysis.dot_labels(node)
        return np.einsum(masks[0], left, masks[1], right, result, optimize=True)
    pairs = zip(masks, node.inputs, strict=True)
    args = [np.broadcast_to(mask, x.shape).astype(x.dtype) for mask, x in pairs]
    with jax.core.eval_context():
        return np.asarray(node.apply(args)[0])
