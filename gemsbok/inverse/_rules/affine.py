"""How the operations that can be linear connect the elements and axes of their operands."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemsbok._analysis import MARKER, Elements, MaskLink, dot_labels, is_elementwise
from gemsbok._jaxpr import LinearSolve, Node, Value
from gemsbok.inverse._planning.state import PlannerState

_ADDITIVE = {
    *("add", "add_any", "sub", "neg", "convert_element_type", "reduce_sum", "cumsum"),
    *("reduce_window_sum", "fft", "real", "imag", "complex", "conj"),
}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# Linear in the operands at these positions, given the others.
_PARTLY = {
    "div": (0,),
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "gather": (0,),
    "scatter-add": (0, 2),
    "select_n": (1, 2),
    "triangular_solve": (1,),
}


class AffineDependence(NamedTuple):
    """The unknown elements that a node is linear in, and the operands that set its coefficients."""

    needs: dict[Value, Elements]
    coefficients: list[Value]


def linear_in(
    state: PlannerState, node: Node, wanted: Mapping[Value, Elements]
) -> AffineDependence | None:
    """What the `wanted` elements of a node's results are an affine function of, if they are."""
    if node.name == MARKER or node in state.singular:
        return None
    moves = state.facts.moves(node)
    if moves is not None:
        uses = [(x, link.preimage(wanted[y])) for x, y, link in moves if y in wanted]
    elif node.name == "custom_linear_solve":
        uses = [(x, Elements.whole(x.shape)) for x in node.inputs]
    elif node.name in _ADDITIVE | _PRODUCTS | _PARTLY.keys() and not _rounds(node):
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
    if moves is None and node.name not in _ADDITIVE:
        linear: Sequence[int] = _PARTLY.get(node.name, unknown[:1])
        if node.name == "custom_linear_solve":
            linear = range(len(node.inputs))[-len(LinearSolve.of(node).right_sides) :]
        if not set(unknown) <= set(linear):
            return None
        coefficients = [x for i, x in enumerate(node.inputs) if i not in linear]
    needs: dict[Value, Elements] = {}
    for x, part in (uses[i] for i in unknown):
        needs[x] = needs[x] | part if x in needs else part
    return AffineDependence(needs, coefficients)


def apply_squared(node: Node, term: AffineDependence, args: Sequence[Any]) -> list[Any]:
    """Run a linear node with each of its coefficients squared, so that nothing cancels."""
    if node.name == "neg":
        return list(args)
    if node.name == "sub":
        return [args[0] + args[1]]
    if node.name in _PRODUCTS or node.name == "div":
        pairs = zip(node.inputs, args, strict=True)
        args = [(abs(a) ** 2).astype(a.dtype) if x in term.coefficients else a for x, a in pairs]
    return node.apply(args)


def _rounds(node: Node) -> bool:
    kinds = {np.dtype(value.dtype).kind for value in (node.inputs[0], *node.outputs)}
    if node.name == "convert_element_type":
        return not kinds <= {"f", "c"} or node.outputs[0].dtype.itemsize < 4
    return np.dtype(node.outputs[0].dtype).kind not in "fc"


def _reached(state: PlannerState, node: Node, slot: int, part: Elements) -> Elements:
    x = node.inputs[slot]
    if x not in state.varying or (is_elementwise(node) and x.shape == part.shape):
        return part
    if node.name == "reduce_sum":
        return Elements.where(x.shape, np.expand_dims(part.mask, node.params["axes"]))
    if node.name == "dot_general":
        labels = dot_labels(node)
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
    if (moves := state.facts.moves(node)) is not None:
        for x, y, link in moves:
            axes = {a: b for a in range(len(x.shape)) if (b := link.passes(a)) is not None}
            lengths = link.chosen.mask.shape if isinstance(link, MaskLink) else ()
            yield Passage(x, y, axes, {a for a, n in enumerate(lengths) if n > 1})
        return
    y = node.outputs[0]
    for slot, x in enumerate(node.inputs):
        axes, uneven = {}, set()
        same = {a: a for a in range(len(x.shape))}
        if is_elementwise(node):
            axes = same
            for coefficient in term.coefficients:
                static = state.facts.static(coefficient)
                lengths = coefficient.shape if static is None else static.shape
                uneven |= {a for a, n in enumerate(lengths) if n > 1}
        elif node.name == "cumsum":
            axes = {a: a for a in same if a != node.params["axis"]}
        elif node.name == "fft":
            axes = {a: a for a in range(len(x.shape) - len(node.params["fft_lengths"]))}
        elif node.name == "reduce_sum":
            axes = {a: b for b, a in enumerate(a for a in same if a not in node.params["axes"])}
        elif node.name == "dot_general":
            labels = dot_labels(node)
            axes = {a: labels[2].index(n) for a, n in enumerate(labels[slot]) if n in labels[2]}
            uneven = set(range(len(node.params["dimension_numbers"][1][0])))
        elif node.name == "conv_general_dilated" and slot == 0:
            axes = _convolution_batch(node)
        yield Passage(x, y, axes, uneven)


def _convolution_batch(node: Node) -> dict[int, int]:
    params, (x, kernel), (y,) = node.params, node.inputs, node.outputs
    of_x, of_kernel, of_y = params["dimension_numbers"]
    axes = {of_x[0]: of_y[0]} if params["batch_group_count"] == 1 else {}
    for i, (a, k, b) in enumerate(zip(of_x[2:], of_kernel[2:], of_y[2:], strict=True)):
        plain = params["window_strides"][i] == params["lhs_dilation"][i] == kernel.shape[k] == 1
        if plain and tuple(params["padding"][i]) == (0, 0) and x.shape[a] == y.shape[b]:
            axes[a] = b
    return axes
