"""Interval arithmetic: bounds on a node's result, from bounds on its operands.

The table of primitives names these rules. Each is called as `rule(node, *bounds_of_operands)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gemsbok._analysis.numerics import Numbers, Pair, is_number, is_static, logical_or, pick, xp
from gemsbok._analysis.primitives.curves import INF, REALS, Curve, power
from gemsbok._jaxpr import Node

Interval = tuple[float, float]
BoundsRule = Callable[..., Interval]


def product_bounds(first: Pair, second: Pair) -> Pair:
    """Bounds on a product. An infinite bound is never reached, so zero times it is zero."""
    left, right = ([pair[0]] if pair[0] is pair[1] else pair for pair in (first, second))
    products = [_bound_product(p, q) for p in left for q in right]
    return functools.reduce(xp.minimum, products), functools.reduce(xp.maximum, products)


def _bound_product(p: Numbers, q: Numbers) -> Any:
    if is_number(p, 0) or is_number(q, 0):
        return np.float64(0)
    if is_number(p, 1) or is_number(q, 1):
        return q if is_number(p, 1) else p
    if any(is_static(v) and np.all(np.isfinite(v) & (v != 0)) for v in (p, q)):
        return p * q
    return pick(logical_or(p == 0, q == 0), 0.0, p * q)


def through(curve: Curve, x: Interval) -> Interval:
    low, high = x
    if low < curve.domain[0] or high > curve.domain[1]:
        if curve.beyond == "folds":
            return curve.image_for()
        if curve.beyond == "odd":
            return negated(through(curve, negated(x))) if high <= 0 else REALS
        if curve.beyond == "even":
            low, high = max(low, -high, 0.0), max(-low, high)
    ends = curve.forward(np.clip([low, high], *curve.domain) + 0.0)
    return ends.min(), ends.max()


def negated(x: Interval) -> Interval:
    return -x[1], -x[0]


def increasing(f: Callable[..., float]) -> BoundsRule:
    return lambda node, *xs: (f(*(x[0] for x in xs)), f(*(x[1] for x in xs)))


def raised(node: Node, base: Interval, exponent: Interval) -> Interval:
    if exponent[0] == exponent[1] != 0:
        return through(power(exponent[0]), base)
    if base[0] < 0:
        return REALS
    low, high = np.exp(product_bounds(tuple(np.log(base)), exponent))
    return low, high


def total(node: Node, x: Interval) -> Interval:
    count = node.inputs[0].size // max(node.outputs[0].size, 1)
    return product_bounds(x, (count, count))


def product(node: Node, x: Interval) -> Interval:
    return REALS if x[0] < 0 else (0.0, 1.0 if x[1] <= 1 else INF)


def hull(node: Node, which: Interval, *cases: Interval) -> Interval:
    return min(case[0] for case in cases), max(case[1] for case in cases)


def subtract(node: Node, a: Interval, b: Interval) -> Interval:
    return a[0] - b[1], a[1] - b[0]


def multiply(node: Node, a: Interval, b: Interval) -> Interval:
    return product_bounds(a, b)


def divide(node: Node, a: Interval, b: Interval) -> Interval:
    return product_bounds(a, through(power(-1), b))


def running_sum(node: Node, x: Interval) -> Interval:
    return product_bounds(x, (1, node.inputs[0].shape[node.params["axis"]]))
