"""The table of primitives, and the questions that it answers, of one node or of a whole graph.

A primitive with no entry is opaque: it can be run forward, and nothing else is assumed of it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from operator import add
from typing import Any, Literal

import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from gemsbok._analysis.nodes import MARKER, has_tangent, is_real_float
from gemsbok._analysis.numerics import xp
from gemsbok._analysis.primitives import axis_rules as axes
from gemsbok._analysis.primitives import intervals
from gemsbok._analysis.primitives.curves import ABS, MONOTONE, POSITIVE, UNIT, Curve, power
from gemsbok._analysis.primitives.intervals import BoundsRule, increasing
from gemsbok._jaxpr import Function, Graph, LinearSolve, Node, Scan, Value, carry_fixpoint

# How a primitive moves data, where each element of its result is a copy of an operand's:
#   copy           the result is the operand, and the operation can be left out
#   barrier        the same, but leaving it out changes derivatives or compilation
#   rearrangement  one operand, one-to-one if the size is kept
#   selection      the first operand is a table, and the others say which elements to take
#   join           the operands are put side by side
#   other          any other way, such as writing one operand into another
Movement = Literal["copy", "barrier", "rearrangement", "selection", "join", "other"]
CurveOfNode = Callable[[Node], Curve | None]


@dataclass(frozen=True, kw_only=True)
class PrimitiveInfo:
    """All that the analyses know of one primitive. Each default claims nothing."""

    # Whether element i of the result depends only on element i of each (broadcast) operand.
    elementwise: bool = False
    # For each operand in which it is strictly monotone, its curve, or a function that makes one.
    curves: Mapping[int, Curve | CurveOfNode] = field(default_factory=dict)
    # Groups of operands. It is linear in each group together, while all others are held fixed.
    linear: tuple[slice, ...] = ()
    # How it moves data, if that is all it does. The operands that it moves are those in `linear`.
    moves: Movement | None = None
    # Which axis of the result an axis of an operand becomes. See `axis_rules.py`.
    axis: axes.AxisRule = axes.mixed
    # Whether it has a point where its slope is zero or infinite, or where its formula changes.
    singular: bool = False
    # Its rounding error: none, half a unit in the last place, that of a sum, or a few units.
    rounding: Literal["none", "arithmetic", "sum", "function"] = "function"
    # The same operation in NumPy, since JAX would compile it anew for each constant.
    on_constants: Callable[..., ArrayLike] | None = None
    # Bounds on its result, from those of its operands. A unary curve needs no such rule.
    bounds: BoundsRule | None = None
    # "kept": an element is zero if it is in all operands, or in all of one group in `linear`.
    zeros: Literal["kept", "never", "unknown"] = "unknown"


_ALL, _FIRST, _REST = (slice(None),), (slice(1),), (slice(1, None),)
_EITHER = (*_FIRST, *_REST)  # a product is linear in each factor, but not in both at once
_TARGET_AND_UPDATES = (slice(0, 3, 2),)

_elementwise = partial(PrimitiveInfo, elementwise=True, axis=axes.in_place)
_arithmetic = partial(_elementwise, rounding="arithmetic", zeros="kept")
_piecewise = partial(_elementwise, singular=True)
_exact = partial(_elementwise, rounding="none", zeros="kept")
_sum = partial(PrimitiveInfo, linear=_ALL, rounding="sum")
_reduction = partial(PrimitiveInfo, axis=axes.removing("axes"))
_move = partial(PrimitiveInfo, linear=_FIRST, rounding="none")
_COPY = _move(moves="copy", linear=_ALL, axis=axes.in_place)


def _each(names: str, info: PrimitiveInfo) -> dict[str, PrimitiveInfo]:
    return dict.fromkeys(names.split(), info)


def _monotone(names: str, **facts: Any) -> dict[str, PrimitiveInfo]:
    return {name: replace(_MONOTONE[name], **facts) for name in names.split()}


def _integer_power(node: Node) -> Curve | None:
    return power(node.params["y"]) if node.params["y"] else None


COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
CUMULATIVE = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
REDUCTIONS = {f"reduce_{kind}" for kind in ("and", "max", "min", "or", "prod", "sum")}

_MONOTONE = {
    name: _elementwise(curves=curves, singular=any(c.is_singular for c in curves.values()))
    for name, curves in MONOTONE.items()
}
TABLE: dict[str, PrimitiveInfo] = {
    # Elementwise and strictly monotone. All are in `curves.py`, and of some we know more.
    **_MONOTONE,
    **_monotone("cosh exp exp2 logistic", zeros="never"),
    **_monotone("sqrt square tanh", zeros="kept"),
    **_monotone("hypot squareplus", bounds=lambda *_: POSITIVE),
    **_monotone("igamma igammac regularized_incomplete_beta", bounds=lambda *_: UNIT),
    **_monotone("logaddexp", bounds=increasing(np.logaddexp)),
    **_monotone("pow", bounds=intervals.raised),
    "abs": _exact(curves={0: ABS}, singular=True),
    "integer_pow": _piecewise(curves={0: _integer_power}),
    # Elementwise and linear.
    **_each("add add_any", _arithmetic(linear=_ALL, on_constants=xp.add, bounds=increasing(add))),
    **_each("complex conj imag real", _elementwise(linear=_ALL)),
    "convert_element_type": _arithmetic(linear=_ALL, bounds=lambda _, x: x),
    "div": _arithmetic(linear=_FIRST, on_constants=xp.divide, bounds=intervals.divide),
    "mul": _arithmetic(linear=_EITHER, on_constants=xp.multiply, bounds=intervals.multiply),
    "neg": _exact(linear=_ALL, on_constants=xp.negative, bounds=lambda _, x: intervals.negated(x)),
    "select_n": _exact(linear=_REST, moves="other", bounds=intervals.hull),
    "sub": _arithmetic(linear=_ALL, on_constants=xp.subtract, bounds=intervals.subtract),
    # Elementwise, and neither.
    "and": _elementwise(on_constants=xp.logical_and),
    "ceil": _elementwise(bounds=increasing(np.ceil)),
    "clamp": _elementwise(bounds=increasing(lambda low, x, high: min(max(low, x), high))),
    "floor": _elementwise(bounds=increasing(np.floor)),
    "eq": _piecewise(on_constants=xp.equal),
    "ge": _piecewise(on_constants=xp.greater_equal),
    "gt": _piecewise(on_constants=xp.greater),
    "is_finite": _elementwise(on_constants=xp.isfinite),
    "le": _piecewise(on_constants=xp.less_equal),
    "lt": _piecewise(on_constants=xp.less),
    "max": _piecewise(rounding="none", on_constants=xp.maximum, bounds=increasing(max)),
    "min": _piecewise(rounding="none", on_constants=xp.minimum, bounds=increasing(min)),
    "ne": _piecewise(on_constants=xp.not_equal),
    "not": _elementwise(on_constants=xp.logical_not),
    "or": _elementwise(on_constants=xp.logical_or),
    "sign": _piecewise(on_constants=xp.sign, bounds=increasing(np.sign)),
    "xor": _elementwise(on_constants=xp.logical_xor),
    **_each("atan2pi bessel_i0e bessel_i1e lgamma polygamma polynomial zeta", _elementwise()),
    **_each("fma fmuladd nextafter reduce_precision rem round", _elementwise()),
    **_each("shift_left shift_right_arithmetic shift_right_logical", _elementwise()),
    # Moving data.
    **_each("copy device_put name random_clone stage", _COPY),
    **_each("pvary reshard sharding_constraint", _COPY),
    "optimization_barrier": _move(moves="barrier", linear=_ALL),
    "stop_gradient": _move(moves="barrier", linear=_ALL, axis=axes.in_place),
    "broadcast_in_dim": _move(moves="rearrangement", axis=axes.broadcast),
    "reshape": _move(moves="rearrangement", axis=axes.reshape),
    "rev": _move(moves="rearrangement", axis=axes.except_along("dimensions")),
    "squeeze": _move(moves="rearrangement", axis=axes.removing("dimensions")),
    "transpose": _move(moves="rearrangement", axis=axes.transpose),
    **_each("dynamic_slice slice", _move(moves="selection", axis=axes.in_place)),
    "gather": _move(moves="selection", axis=axes.gather),
    "split": _move(moves="selection", axis=axes.except_along("axis")),
    "unstack": _move(moves="selection", axis=axes.removing("axis")),
    "concatenate": _move(moves="join", linear=_ALL, axis=axes.except_along("dimension")),
    "stack": _move(moves="join", linear=_ALL, axis=axes.stack),
    "dynamic_update_slice": _move(moves="other", linear=(slice(2),), axis=axes.update_slice),
    "pad": _move(moves="other", linear=_ALL, axis=axes.pad),
    "scatter": _move(moves="other", linear=_TARGET_AND_UPDATES, axis=axes.scatter),
    "tile": _move(moves="other"),
    # Linear, and mixing elements.
    "conv_general_dilated": PrimitiveInfo(linear=_EITHER, axis=axes.convolution),
    "cumsum": _sum(axis=axes.except_along("axis"), bounds=intervals.running_sum),
    "dot_general": PrimitiveInfo(linear=_EITHER, axis=axes.dot, rounding="sum"),
    "fft": PrimitiveInfo(linear=_ALL, axis=axes.fft),
    "reduce_sum": _sum(axis=axes.removing("axes"), bounds=intervals.total),
    "reduce_window_sum": PrimitiveInfo(linear=_ALL),
    **_each(
        "scatter-add scatter-sub", PrimitiveInfo(linear=_TARGET_AND_UPDATES, axis=axes.scatter)
    ),
    "triangular_solve": PrimitiveInfo(linear=_REST, axis=axes.of_matrices),
    MARKER: PrimitiveInfo(linear=_ALL),  # it passes on the results of a function with a rule
    # Nonlinear, but along some axes only.
    **_each("cumlogsumexp cummax cummin", PrimitiveInfo(axis=axes.except_along("axis"))),
    "cumprod": PrimitiveInfo(axis=axes.except_along("axis"), bounds=intervals.product),
    **_each("argmax argmin reduce_and reduce_or reduce_xor", _reduction()),
    **_each("reduce_max reduce_min", _reduction(bounds=lambda _, x: x)),
    "reduce_prod": _reduction(bounds=intervals.product),
    "cholesky": PrimitiveInfo(axis=axes.of_matrices),
    "sort": PrimitiveInfo(axis=axes.except_along("dimension")),
}

_OPAQUE, _ONLY_ELEMENTWISE = PrimitiveInfo(), _elementwise()
# Entries made by `register_inverse`. They go by identity, as a user's primitives may share a name.
_REGISTERED: dict[Primitive | Function, PrimitiveInfo] = {}


def _moving(*kinds: Movement) -> set[str]:
    return {name for name, info in TABLE.items() if info.moves in kinds}


COPIES, IDENTITIES = _moving("copy"), _moving("copy", "barrier")
REARRANGEMENTS = _moving("copy", "rearrangement")
SELECTIONS, JOINS = _moving("selection"), _moving("join")
MOVES = REARRANGEMENTS | SELECTIONS | JOINS


def register_curves(primitive: Primitive, curves: Mapping[int, CurveOfNode]) -> None:
    """Enter a primitive as elementwise and monotone in these operands. No curves undo that."""
    if curves:
        built_in = TABLE.get(primitive.name, _OPAQUE)
        entry = built_in if built_in.elementwise else _ONLY_ELEMENTWISE
        _REGISTERED[primitive] = replace(entry, curves={**entry.curves, **curves}, singular=True)
    else:
        _REGISTERED.pop(primitive, None)


def primitive_info(node: Node) -> PrimitiveInfo:
    """The entry for a node's primitive."""
    if (info := _REGISTERED.get(node.primitive) or TABLE.get(node.name)) is not None:
        return info
    if node.name == "bitcast_convert_type" and node.inputs[0].shape == node.outputs[0].shape:
        return _ONLY_ELEMENTWISE
    return _ONLY_ELEMENTWISE if isinstance(node.primitive, Function) else _OPAQUE


def is_elementwise(node: Node) -> bool:
    return primitive_info(node).elementwise


def curve_of(node: Node, operand: int) -> Curve | None:
    """How a node's result depends on one operand, if it does so monotonically."""
    curve = primitive_info(node).curves.get(operand)
    return curve(node) if callable(curve) else curve


def bounds_rule(node: Node) -> BoundsRule | None:
    """The rule that bounds a node's result. Integers wrap around, so their arithmetic has none."""
    if not all(hasattr(y.aval, "dtype") and is_real_float(y) for y in node.outputs):
        return None
    if any(has_tangent(x) and not is_real_float(x) for x in node.inputs):  # complex
        return None
    rule = primitive_info(node).bounds
    if rule is None and len(node.inputs) == 1 and (curve := curve_of(node, 0)) is not None:
        return lambda _, x: intervals.through(curve, x)
    return rule


def linear_operands(node: Node) -> list[range]:
    """The groups of operands in which a node is linear, while its other operands are held fixed.

    That is `[range(0, 2)]` for `add`, `[range(0, 1), range(1, 2)]` for `mul` and `[]` for `exp`.
    """
    operands = range(len(node.inputs))
    if not any(map(has_tangent, node.outputs)):
        return []  # A cast to integers rounds, and their arithmetic wraps around.
    if node.name == "custom_linear_solve":
        return [operands[-len(LinearSolve.of(node).right_sides) :]]
    return [operands[group] for group in primitive_info(node).linear]


def is_additive(node: Node) -> bool:
    """Whether a node is linear in all operands at once, so its derivative needs none of them."""
    return primitive_info(node).linear == _ALL


def moved_operands(node: Node) -> range:
    """The operands whose elements a node only moves. Its other operands say where to."""
    info = primitive_info(node)
    return range(len(node.inputs))[info.linear[0]] if info.moves else range(0)


def batch_axes(node: Node, operand: int) -> dict[int, int]:
    """The axes of an operand that a node keeps apart, each with the result's axis that it becomes.

    Index i along such an axis reaches only index i of the result. For `x.sum(1)` with three axes,
    this is `{0: 0, 2: 1}`.
    """
    rule, rank = primitive_info(node).axis, len(node.inputs[operand].shape)
    return {axis: new for axis in range(rank) if (new := rule(node, operand, axis)) is not None}


def constant_rule(node: Node) -> Callable[..., ArrayLike] | None:
    """A function that computes the node in NumPy, if the table has one for its type."""
    (y, *_), rule = node.outputs, primitive_info(node).on_constants
    # On integers, division truncates and `and` works bit by bit, unlike the table's functions.
    is_ring_operation = node.name in ("add", "mul", "neg", "sub")
    return rule if rule and (is_ring_operation or is_real_float(y) or y.dtype == np.bool_) else None


def acts_elementwise(graph: Graph, inputs: Collection[Value]) -> bool:
    """Whether element i of each of these inputs reaches only element i of the graph's results."""
    reached, shapes = graph.downstream(inputs), {x.shape for x in inputs}
    return all(
        (is_elementwise(node) or node.name in COPIES) and {node.outputs[0].shape} == shapes
        for node in graph.pruned().nodes
        if not reached.isdisjoint(node.inputs)
    )


def is_affine(graph: Graph, inputs: Collection[Value]) -> bool:
    """Whether a graph, whose calls are inlined, is affine in all of these inputs together."""
    reached = graph.downstream(inputs)
    return all(
        _is_affine_in(node, operands)
        for node in graph.nodes
        if (operands := {i for i, value in enumerate(node.inputs) if value in reached})
    )


def _is_affine_in(node: Node, operands: set[int]) -> bool:
    if node.name != "scan":
        return any(operands.issubset(group) for group in linear_operands(node))
    scan = Scan.of(node.params)
    body = Graph.of(scan.body, lambda _: True)
    consts, carry, xs = scan.split_inputs([i in operands for i in range(len(node.inputs))])

    def marked(carry: list[bool]) -> list[Value]:
        return list(compress(body.inputs, [*consts, *carry, *xs]))

    def step(carry: list[bool]) -> list[bool]:
        reached = body.downstream(marked(carry))
        return [value in reached for value in scan.split_outputs(body.outputs)[0]]

    return is_affine(body, marked(carry_fixpoint(step, carry)))
