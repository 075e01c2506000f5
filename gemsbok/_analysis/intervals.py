"""Interval arithmetic: bounds on a node's result, from bounds on its operands."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from gemsbok._analysis.nodes import is_real_float
from gemsbok._analysis.numerics import product_bounds
from gemsbok._analysis.primitives.curves import INF, POSITIVE, REALS, Curve, power
from gemsbok._analysis.primitives.table import curve_of
from gemsbok._jaxpr import Node

Interval = tuple[float, float]


def has_bounds(node: Node) -> bool:
    # Integers wrap around, so their arithmetic has none.
    if not all(hasattr(y.aval, "dtype") and is_real_float(y) for y in node.outputs):
        return False
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in node.inputs):
        return False
    return node.name in _RULES or (len(node.inputs) == 1 and curve_of(node, 0) is not None)


def bounds_of(node: Node, operands: Sequence[Interval]) -> Interval:
    with np.errstate(all="ignore"):
        if node.name in _RULES:
            low, high = _RULES[node.name](node, *operands)
        else:
            low, high = _through(curve_of(node, 0), *operands)  # type: ignore[arg-type]
    return -INF if math.isnan(low) else float(low), INF if math.isnan(high) else float(high)


def _through(curve: Curve, x: Interval) -> Interval:
    low, high = x
    if low < curve.domain[0] or high > curve.domain[1]:
        if curve.beyond == "folds":
            return curve.image_for()
        if curve.beyond == "odd":
            return _negated(_through(curve, _negated(x))) if high <= 0 else REALS
        if curve.beyond == "even":
            low, high = max(low, -high, 0.0), max(-low, high)
    ends = curve.forward(np.clip([low, high], *curve.domain) + 0.0)
    return ends.min(), ends.max()


def _negated(x: Interval) -> Interval:
    return -x[1], -x[0]


def _add(node: Node, a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def _increasing(f: Callable[..., float]) -> Callable[..., Interval]:
    return lambda node, *xs: (f(*(x[0] for x in xs)), f(*(x[1] for x in xs)))


def _power(node: Node, base: Interval, exponent: Interval) -> Interval:
    if exponent[0] == exponent[1] != 0:
        return _through(power(exponent[0]), base)
    if base[0] < 0:
        return REALS
    low, high = np.exp(product_bounds(tuple(np.log(base)), exponent))
    return low, high


def _sum(node: Node, x: Interval) -> Interval:
    count = node.inputs[0].size // max(node.outputs[0].size, 1)
    return product_bounds(x, (count, count))


def _running_product(node: Node, x: Interval) -> Interval:
    return REALS if x[0] < 0 else (0.0, 1.0 if x[1] <= 1 else INF)


def _hull(node: Node, which: Interval, *cases: Interval) -> Interval:
    return min(case[0] for case in cases), max(case[1] for case in cases)


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _add,
    "add_any": _add,
    "ceil": _increasing(np.ceil),
    "clamp": _increasing(lambda low, x, high: min(max(low, x), high)),
    "convert_element_type": lambda node, x: x,
    "cumprod": _running_product,
    "cumsum": lambda node, x: product_bounds(x, (1, node.inputs[0].shape[node.params["axis"]])),
    "div": lambda node, a, b: product_bounds(a, _through(power(-1), b)),
    "floor": _increasing(np.floor),
    "hypot": lambda node, a, b: POSITIVE,
    "igamma": lambda node, a, x: (0.0, 1.0),
    "igammac": lambda node, a, x: (0.0, 1.0),
    "logaddexp": _increasing(np.logaddexp),
    "max": _increasing(max),
    "min": _increasing(min),
    "mul": lambda node, a, b: product_bounds(a, b),
    "neg": lambda node, x: _negated(x),
    "pow": _power,
    "reduce_max": lambda node, x: x,
    "reduce_min": lambda node, x: x,
    "reduce_prod": _running_product,
    "reduce_sum": _sum,
    "regularized_incomplete_beta": lambda node, a, b, x: (0.0, 1.0),
    "select_n": _hull,
    "sign": _increasing(np.sign),
    "squareplus": lambda node, x, b: POSITIVE,
    "sub": lambda node, a, b: _add(node, a, _negated(b)),
}
