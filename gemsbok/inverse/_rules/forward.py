"""Steps that run an operation forward, on whatever part of its result is determined."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._analysis import (
    CUMULATIVE,
    MARKER,
    REDUCTIONS,
    BlockLink,
    Elements,
    cut,
    is_elementwise,
)
from gemsbok._jaxpr import Node, Value, vary, varying_axes
from gemsbok.inverse._execution.partial_arrays import ElementRegion
from gemsbok.inverse._execution.run import Execution
from gemsbok.inverse._planning.plan import PlanStep, in_full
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
        results = dict(
            zip(node.outputs, node.apply([run.read(x) for x in node.inputs]), strict=True)
        )
        for y, region in zip(parts, regions, strict=True):
            run.write(y, region, cut(results[y], region.frame))

    if parts:
        kind = ("evaluate", node, *parts)
        state.add(
            PlanStep(
                node=node,
                text="compute",
                action=action,
                writes=list(parts.items()),
                reads=in_full(node.inputs),
                regions=tuple(parts.values()),
                kind=kind,
            )
        )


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
        reads = [(x, part if x in varying else Elements.whole(x.shape)) for x in node.inputs]
        state.add(
            PlanStep(
                node=node,
                text="compute",
                action=action,
                writes=[(y, part)],
                reads=reads,
                regions=(part,),
                kind=("compute", node),
            )
        )


def _tainted(state: PlannerState, node: Node) -> Any:
    """A mask of the result's elements that depend on unknown ones. None if there's no telling."""
    x = node.inputs[0]
    if node.name in REDUCTIONS | {"argmax", "argmin"} and state.known(x):
        return (~state.known(x).mask).any(tuple(node.params["axes"]))
    if node.name in CUMULATIVE and state.known(x):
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
            multiply = _mask_product if node.name == "dot_general" else _mask_convolution
            tainted = tainted | (multiply(node, *(masks[::-1] if side else masks)) > 0.5)
    return tainted


def _mask_product(node: Node, *masks: np.ndarray) -> np.ndarray:
    """A dot_general in NumPy, of masks whose constant axes have length 1."""
    contracted, batch = node.params["dimension_numbers"]
    depth = [max(masks[0].shape[a], masks[1].shape[b]) for a, b in zip(*contracted, strict=True)]
    matrices, free_shape = [], []
    for mask, summed, shared in zip(masks, contracted, batch, strict=True):
        free = [axis for axis in range(mask.ndim) if axis not in (*summed, *shared)]
        lengths, outer = [mask.shape[a] for a in free], [mask.shape[a] for a in shared]
        mask = np.broadcast_to(mask.transpose(*shared, *free, *summed), outer + lengths + depth)
        matrices.append(mask.reshape(*outer, math.prod(lengths), math.prod(depth)))
        free_shape += lengths
    product = matrices[0] @ matrices[1].swapaxes(-1, -2)
    return product.reshape((*product.shape[:-2], *free_shape))


def _mask_convolution(node: Node, *masks: np.ndarray) -> np.ndarray:
    args = [
        np.broadcast_to(m, x.shape).astype(x.dtype) for m, x in zip(masks, node.inputs, strict=True)
    ]
    with jax.core.eval_context():
        return np.asarray(node.apply(args)[0])
