"""Find the entries of a subgraph's draws that its seen outputs depend on."""

from collections.abc import Mapping

import numpy as np

from gemsbok._analysis import CUMULATIVE, move, moved_operands
from gemsbok._jaxpr import Node, Scan, Value
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.law import ModelNode, Subgraph
from gemsbok.ppl._density.observation import spread


def entries_behind(subgraph: Subgraph, seen: Mapping[Value, np.ndarray]) -> dict[Value, np.ndarray]:
    """For each random value, a flag for each entry that may bear on an entry that was seen."""
    behind = {value: np.zeros(value.shape, bool) for value in subgraph.producers} | dict(seen)
    for step in reversed(subgraph.steps):
        for output in (value for value in step.outputs if behind[value].any()):
            for source in filter(subgraph.is_random, dict.fromkeys(step.inputs)):
                reached = _pulled_back(subgraph, step, source, output, behind[output])
                behind[source] = behind[source] | reached
    return behind


def _pulled_back(
    subgraph: Subgraph, step: ModelNode, source: Value, output: Value, flags: np.ndarray
) -> np.ndarray:
    """The entries of a step's input that may reach the flagged entries of an output."""
    if isinstance(step, Node):
        if step.name in CUMULATIVE:
            axis = step.params["axis"]
            order = (slice(None),) * axis + (
                slice(None, None, 1 if step.params["reverse"] else -1),
            )
            return np.logical_or.accumulate(flags[order], axis)[order]
        moved, info = moved_operands(step), subgraph.context.info
        indices = [value for place, value in enumerate(step.inputs) if place not in moved]
        if moved and source not in indices and all(map(info.is_static, indices)):
            labels = 1 + np.arange(source.size, dtype=np.int32).reshape(source.shape)
            operands = [
                (labels if value is source else np.zeros(value.shape, np.int32))
                if place in moved
                else np.broadcast_to(info.static(value), value.shape)  # type: ignore[arg-type]
                for place, value in enumerate(step.inputs)
            ]
            return np.isin(labels, move(step, operands)[step.outputs.index(output)][flags])
    # Otherwise all entries reach each other, but for the axes that the step keeps apart.
    apart = {
        axis: new
        for axis, length in enumerate(source.shape)
        if (new := follow([step], {source: axis}).get(output)) is not None
        and output.shape[new] == length
    }
    lined_up = np.moveaxis(flags, list(apart.values()), range(len(apart)))
    slices = lined_up.any(tuple(range(len(apart), flags.ndim)))
    others = tuple(axis for axis in range(len(source.shape)) if axis not in apart)
    reached = np.broadcast_to(np.expand_dims(slices, others), source.shape)
    if isinstance(step, Node) and step.name == "scan":
        return reached & np.asarray(
            spread(_steps_behind(step, source, output, flags), source.shape)
        )
    return reached


def _steps_behind(node: Node, source: Value, output: Value, flags: np.ndarray) -> np.ndarray | None:
    """A row of a scan's xs reaches only the rows of its ys from that step on."""
    scan = Scan.of(node.params)
    consts, carry, _ = scan.split_inputs(node.inputs)
    if source in [*consts, *carry] or output not in scan.split_outputs(node.outputs)[1]:
        return None
    order, steps = 1 if scan.reverse else -1, flags.any(tuple(range(1, flags.ndim)))
    return np.logical_or.accumulate(steps[::order])[::order]
