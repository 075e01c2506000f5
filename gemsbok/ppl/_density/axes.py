"""Tell whether element i along an axis reaches only element i of a result.

Where it does, the slices along that axis are separate problems, and each has a density of its own.
The table of primitives answers for one operation, and `follow` chains those answers.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gemsbok._analysis import MARKER, batch_axes
from gemsbok._jaxpr import Graph, Node, Value

# For each value that depends on the start: the axis that runs with it, or None if they mix.
Axes = dict[Value, int | None]


def follow(steps: Iterable[Any], start: Mapping[Value, int | None]) -> Axes:
    """Carry an axis forward through nodes and random steps."""
    axes = dict(start)
    for step in steps:
        found = [
            _through(step, place, axis) if (axis := axes[value]) is not None else {}
            for place, value in enumerate(step.inputs)
            if value in axes
        ]
        for index, value in enumerate(step.outputs if found else ()):
            # A key of None stands for every output; an operand may also not reach one at all.
            each = {part.get(index, part.get(None)) for part in found} - {-1}
            if each:
                axes[value] = each.pop() if len(each) == 1 else None
    return axes


def arrives(axes: Axes, values: Sequence[Value], axis: int) -> bool:
    """Whether the start reaches these values only along that axis."""
    return all(axes.get(value, axis) == axis for value in values)


def _through(step: Any, place: int, axis: int) -> dict[int | None, int | None]:
    """Where an axis of one input goes in each output, by position. -1 is an unreached output."""
    if not isinstance(step, Node):
        return {None: step.law.axis_of(step.inputs[place], axis)}
    if step.name == MARKER:
        return {place: axis, None: -1}
    if step.body is not None:
        graph = Graph.of(step.body, lambda _: True)
        axes = follow(graph.nodes, {graph.inputs[place]: axis})
        return {index: axes.get(value, -1) for index, value in enumerate(graph.outputs)}
    return {None: batch_axes(step, place).get(axis)}
