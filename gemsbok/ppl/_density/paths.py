"""Questions about the steps that lie between some values of a subgraph and others."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.law import ModelNode, RandomNode, Subgraph


def between(
    subgraph: Subgraph, starts: Collection[Value], ends: Sequence[Value]
) -> list[ModelNode]:
    """The steps that the ends need, once the starts are known."""
    needed, steps = set(ends).difference(starts), []
    for step in reversed(subgraph.steps):
        if not needed.isdisjoint(step.outputs):
            steps.append(step)
            needed.update(value for value in step.inputs if value not in starts)
    return steps[::-1]


def determine(subgraph: Subgraph, starts: Collection[Value], ends: Sequence[Value]) -> bool:
    """Whether the ends depend on draws only through the starts."""
    return not any(isinstance(step, RandomNode) for step in between(subgraph, starts, ends))


def is_summable(subgraph: Subgraph) -> bool:
    """Whether every draw is finite, so that summing them out needs no other rule."""
    return all(law.support.values is not None for law in subgraph.laws)


def keeps_axes(
    subgraph: Subgraph, starts: Sequence[Value], ends: Sequence[Value], ndims: int
) -> bool:
    """Whether each index along the first axes of the starts reaches only that index of the ends."""
    if len({value.shape[:ndims] for value in [*starts, *ends]}) > 1:
        return False
    steps = between(subgraph, starts, ends)
    axes = [axis for axis in range(ndims) if ends[0].shape[axis] > 1]
    return all(arrives(follow(steps, dict.fromkeys(starts, axis)), ends, axis) for axis in axes)


def static_given(
    subgraph: Subgraph, known: Mapping[Value, np.ndarray], ends: Sequence[Value]
) -> list[np.ndarray] | None:
    """The ends where some random values hold these numbers, if nothing traced bears on them."""
    copies = {
        value: Value(value.aval, np.array(x, value.dtype, ndmin=len(value.shape)))
        for value, x in known.items()
    }
    for step in between(subgraph, known, ends):
        if not isinstance(step, Node):
            return None
        copy = step.copy(copies.get(value, value) for value in step.inputs)
        copies.update(zip(step.outputs, copy.outputs, strict=True))
    found = [subgraph.context.info.static(copies[end]) for end in ends]
    return None if any(x is None for x in found) else found
