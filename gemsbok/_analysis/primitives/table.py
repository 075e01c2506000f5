"""The table of primitives, and the questions that it answers.

A primitive with no entry is opaque: it can be run forward, and nothing else is assumed of it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from gemsbok._analysis.nodes import MARKER, has_tangent, is_real_float
from gemsbok._analysis.numerics import xp
from gemsbok._analysis.primitives import axis_rules as axes
from gemsbok._analysis.primitives.curves import ABS, MONOTONE, Curve, power
from gemsbok._jaxpr import Function, LinearSolve, Node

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


_ALL, _FIRST, _REST = (slice(None),), (slice(1),), (slice(1, None),)
_EITHER = (*_FIRST, *_REST)  # a product is linear in each factor, but not in both at once
_TARGET_AND_UPDATES = (slice(0, 3, 2),)

_elementwise = partial(PrimitiveInfo, elementwise=True, axis=axes.in_place)
_arithmetic = partial(_elementwise, rounding="arithmetic")
_piecewise = partial(_elementwise, singular=True)
_move = partial(PrimitiveInfo, linear=_FIRST, rounding="none")


def _each(names: str | Collection[str], info: PrimitiveInfo) -> dict[str, PrimitiveInfo]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, info)


def _integer_power(node: Node) -> Curve | None:
    return power(node.params["y"]) if node.params["y"] else None


COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
CUMULATIVE = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
REDUCTIONS = {f"reduce_{kind}" for kind in ("and", "max", "min", "or", "prod", "sum")}

TABLE: dict[str, PrimitiveInfo] = {
    # Elementwise and strictly monotone. Their entries are in `curves.py`.
    **{
        name: _elementwise(curves=curves, singular=any(c.is_singular for c in curves.values()))
        for name, curves in MONOTONE.items()
    },
    "abs": _piecewise(curves={0: ABS}, rounding="none"),
    "integer_pow": _piecewise(curves={0: _integer_power}),
    # Elementwise and linear.
    **_each("add add_any", _arithmetic(linear=_ALL, on_constants=xp.add)),
    **_each("complex conj imag real", _elementwise(linear=_ALL)),
    "convert_element_type": _arithmetic(linear=_ALL),
    "div": _arithmetic(linear=_FIRST, on_constants=xp.divide),
    "mul": _arithmetic(linear=_EITHER, on_constants=xp.multiply),
    "neg": _elementwise(linear=_ALL, rounding="none", on_constants=xp.negative),
    "select_n": _elementwise(linear=_REST, moves="other", rounding="none"),
    "sub": _arithmetic(linear=_ALL, on_constants=xp.subtract),
    # Elementwise, and neither.
    "and": _elementwise(on_constants=xp.logical_and),
    "eq": _piecewise(on_constants=xp.equal),
    "ge": _piecewise(on_constants=xp.greater_equal),
    "gt": _piecewise(on_constants=xp.greater),
    "is_finite": _elementwise(on_constants=xp.isfinite),
    "le": _piecewise(on_constants=xp.less_equal),
    "lt": _piecewise(on_constants=xp.less),
    "max": _piecewise(rounding="none", on_constants=xp.maximum),
    "min": _piecewise(rounding="none", on_constants=xp.minimum),
    "ne": _piecewise(on_constants=xp.not_equal),
    "not": _elementwise(on_constants=xp.logical_not),
    "or": _elementwise(on_constants=xp.logical_or),
    "sign": _piecewise(on_constants=xp.sign),
    "xor": _elementwise(on_constants=xp.logical_xor),
    **_each(
        """
        atan2pi bessel_i0e bessel_i1e ceil clamp floor fma fmuladd lgamma nextafter polygamma
        polynomial reduce_precision rem round shift_left shift_right_arithmetic
        shift_right_logical zeta
        """,
        _elementwise(),
    ),
    # Moving data.
    **_each(
        "copy device_put name pvary random_clone reshard sharding_constraint stage",
        _move(moves="copy", linear=_ALL, axis=axes.in_place),
    ),
    "optimization_barrier": _move(moves="barrier", linear=_ALL),
    "stop_gradient": _move(moves="barrier", linear=_ALL, axis=axes.in_place),
    "broadcast_in_dim": _move(moves="rearrangement", axis=axes.broadcast),
    "reshape": _move(moves="rearrangement", axis=axes.reshape),
    "rev": _move(moves="rearrangement", axis=axes.except_along("dimensions")),
    "squeeze": _move(moves="rearrangement", axis=axes.removing("dimensions")),
    "transpose": _move(
        moves="rearrangement", axis=lambda node, _, axis: node.params["permutation"].index(axis)
    ),
    **_each("dynamic_slice slice", _move(moves="selection", axis=axes.in_place)),
    "gather": _move(moves="selection", axis=axes.gather),
    "split": _move(moves="selection", axis=axes.except_along("axis")),
    "unstack": _move(moves="selection", axis=axes.removing("axis")),
    "concatenate": _move(moves="join", linear=_ALL, axis=axes.except_along("dimension")),
    "stack": _move(
        moves="join", linear=_ALL, axis=lambda node, _, axis: axis + (axis >= node.params["axis"])
    ),
    "dynamic_update_slice": _move(moves="other", linear=(slice(2),)),
    "pad": _move(
        moves="other",
        linear=_ALL,
        axis=lambda node, _, axis: None if any(node.params["padding_config"][axis]) else axis,
    ),
    "scatter": _move(moves="other", linear=_TARGET_AND_UPDATES),
    "tile": _move(moves="other"),
    # Linear, and mixing elements.
    "conv_general_dilated": PrimitiveInfo(linear=_EITHER, axis=axes.convolution),
    "cumsum": PrimitiveInfo(linear=_ALL, axis=axes.except_along("axis"), rounding="sum"),
    "dot_general": PrimitiveInfo(linear=_EITHER, axis=axes.dot, rounding="sum"),
    "fft": PrimitiveInfo(linear=_ALL, axis=axes.fft),
    "reduce_sum": PrimitiveInfo(linear=_ALL, axis=axes.removing("axes"), rounding="sum"),
    "reduce_window_sum": PrimitiveInfo(linear=_ALL),
    **_each("scatter-add scatter-sub", PrimitiveInfo(linear=_TARGET_AND_UPDATES)),
    "triangular_solve": PrimitiveInfo(linear=_REST, axis=axes.of_matrices),
    MARKER: PrimitiveInfo(linear=_ALL),  # it passes on the results of a function with a rule
    # Nonlinear, but along some axes only.
    **_each(CUMULATIVE - {"cumsum"}, PrimitiveInfo(axis=axes.except_along("axis"))),
    **_each(REDUCTIONS - {"reduce_sum"}, PrimitiveInfo(axis=axes.removing("axes"))),
    **_each("argmax argmin reduce_xor", PrimitiveInfo(axis=axes.removing("axes"))),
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
