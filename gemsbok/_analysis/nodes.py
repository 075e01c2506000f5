"""The kinds of node that several rule families must tell apart."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from gemsbok._jaxpr import Function, Node, Value

MARKER = "gemsbok_inverse_rule"

COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
CUMULATIVE = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
REDUCTIONS = {f"reduce_{kind}" for kind in ("and", "max", "min", "or", "prod", "sum")}
_ELEMENTWISE = COMPARISONS | set(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type cos cosh cospi digamma
    div erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd igamma igammac imag integer_pow
    is_finite lgamma log log1p log2 log2p1 logistic max min mul neg nextafter not one_minus_square
    or polygamma polynomial pow real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    sub tan tanh tanpi xor zeta
    """.split()  # noqa: SIM905
)


@dataclass(eq=False, repr=False)
class InlinedNode(Node):
    """A node whose `results` are also spelt out in simpler nodes.

    The inverse goes back through those. Going forward runs the node itself, which keeps its
    custom derivative, checkpoint or effect.
    """

    results: list[Value] = field(default_factory=list)


def is_elementwise(node: Node) -> bool:
    if node.name == "bitcast_convert_type":
        return node.inputs[0].shape == node.outputs[0].shape
    return node.name in _ELEMENTWISE or isinstance(node.primitive, Function)


def is_real_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def has_tangent(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def title(node: Node) -> str:
    """The operation's name as messages give it."""
    if node.name == MARKER:
        return node.params["rule"].name
    return node.params.get("name", node.name) if node.name.startswith("custom_") else node.name


def dot_labels(node: Node) -> list[list[int]]:
    """An einsum's labels for the axes of a dot_general's two operands and result."""
    summed, batch = node.params["dimension_numbers"]
    left = list(range(len(node.inputs[0].shape)))
    paired = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    right = [paired.get(axis, len(left) + axis) for axis in range(len(node.inputs[1].shape))]
    return [left, right, [*batch[0], *(a for a in left + right if a not in paired.values())]]
