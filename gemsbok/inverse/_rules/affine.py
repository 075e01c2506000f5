"""How the operations that can be linear connect the elements and axes of their operands."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from gemsbok import _analysis
from gemsbok._analysis import MARKER, Elements, MaskLink, is_elementwise, linear_operands
from gemsbok._jaxpr import Node, Value
from gemsbok.inverse._planning.plan import Parts, merged
from gemsbok.inverse._planning.state import PlannerState

# Without static links these can't be used: one of two writes to a place may win, and the others
# are then too large to tabulate.
_NEED_LINKS = ("reshape", "scatter", "tile")


class AffineDependence(NamedTuple):
    """The unknown elements that a node is linear in, and the operands that set its coefficients."""

    needs: Parts
    coefficients: list[Value]


def linear_in(state: PlannerState, node: Node, wanted: Parts) -> AffineDependence | None:
    """What the `wanted` elements of a node's results are an affine function of, if they are."""
    if node.name == MARKER or node in state.singular:
        return None
    moves = state.facts.moves(node)
    if moves is not None:
        uses = [(x, link.preimage(wanted[y])) for x, y, link in moves if y in wanted]
    elif node.name == "custom_linear_solve":
        uses = [(x, Elements.whole(x.shape)) for x in node.inputs]
    elif linear_operands(node) and node.name not in _NEED_LINKS and not _rounds(node):
        (part,) = wanted.values()
        uses = [(x, _reached(state, node, i, part)) for i, x in enumerate(node.inputs)]
    else:
        return None
    uses = [
        (x, part - state.known(x) if x in state.varying else Elements.none(x.shape))
        for x, part in uses
    ]
    unknown = [i for i, (_, part) in enumerate(uses) if part]
    coefficients = []
    if moves is None:
        groups = [group for group in linear_operands(node) if set(unknown) <= set(group)]
        if not groups:
            return None
        linear = groups[0] if len(groups) == 1 else ()
        coefficients = [x for i, x in enumerate(node.inputs) if i not in linear]
    return AffineDependence(merged(uses[i] for i in unknown), coefficients)


def apply_squared(node: Node, term: AffineDependence, args: Sequence[Array]) -> list[Array]:
    """Run a linear node with each of its coefficients squared, so that nothing cancels."""
    if node.name == "neg":
        return list(args)
    if node.name == "sub":
        return [args[0] + args[1]]
    if len(linear_operands(node)) > 1 or node.name == "div":
        pairs = zip(node.inputs, args, strict=True)
        args = [(abs(a) ** 2).astype(a.dtype) if x in term.coefficients else a for x, a in pairs]
    return node.apply(args)


def _rounds(node: Node) -> bool:
    """Whether a node works on types too coarse for a linear solve."""
    kinds = {np.dtype(value.dtype).kind for value in (node.inputs[0], *node.outputs)}
    if node.name == "convert_element_type":
        return not kinds <= {"f", "c"} or node.outputs[0].dtype.itemsize < 4
    return np.dtype(node.outputs[0].dtype).kind not in "fc"


def _reached(state: PlannerState, node: Node, slot: int, part: Elements) -> Elements:
    """The elements of one operand that a part of the result may depend on."""
    x = node.inputs[slot]
    if x not in state.varying or (is_elementwise(node) and x.shape == part.shape):
        return part
    if node.name == "reduce_sum":
        return Elements.where(x.shape, np.expand_dims(part.mask, node.params["axes"]))
    if node.name == "dot_general":
        labels = _analysis.dot_labels(node)
        nonzero = ~state.facts.zeros(node.inputs[1 - slot]).mask
        filler = np.ones((1,) * len(x.shape), bool)
        operands = part.mask, labels[2], nonzero, labels[1 - slot], filler, labels[slot]
        return Elements.where(x.shape, np.einsum(*operands, labels[slot]))
    return Elements.whole(x.shape)


class Passage(NamedTuple):
    """For each axis of `source` that a node treats as a batch, that axis of `target`."""

    source: Value
    target: Value
    axes: dict[int, int]
    # The target axes along which the coefficients may change.
    uneven: set[int]


def passages(state: PlannerState, node: Node, term: AffineDependence) -> Iterator[Passage]:
    """The axes along which a linear node falls apart into separate, smaller systems."""
    if (moves := state.facts.moves(node)) is not None:
        for x, y, link in moves:
            axes = {a: b for a in range(len(x.shape)) if (b := link.passes(a)) is not None}
            lengths = link.chosen.mask.shape if isinstance(link, MaskLink) else ()
            yield Passage(x, y, axes, {a for a, n in enumerate(lengths) if n > 1})
        return
    uneven: set[int] = set()
    if is_elementwise(node):
        for coefficient in term.coefficients:
            static = state.facts.static(coefficient)
            lengths = coefficient.shape if static is None else static.shape
            uneven |= {a for a, n in enumerate(lengths) if n > 1}
    elif node.name == "dot_general":
        uneven = set(range(len(node.params["dimension_numbers"][1][0])))
    # For any other node with coefficients, it isn't known along which axes they change.
    is_known = is_elementwise(node) or node.name in ("dot_general", "conv_general_dilated")
    for slot, x in enumerate(node.inputs):
        axes = _analysis.batch_axes(node, slot) if is_known or not term.coefficients else {}
        yield Passage(x, node.outputs[0], axes, set(uneven))
