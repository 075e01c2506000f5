"""Whether an elementwise function is monotone over a range, as a CDF needs to know."""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from gemsbok._analysis.monotone.extract import find_group
from gemsbok._analysis.monotone.injectivity import analyse
from gemsbok._analysis.monotone.split_interval import Unsupported
from gemsbok._analysis.normalise import NormalisedGraph, normalise, range_seed, snapshot
from gemsbok._analysis.numerics import is_static, logical_and, logical_or, pick, xp
from gemsbok._analysis.primitives.curves import REALS
from gemsbok._analysis.primitives.intervals import Interval
from gemsbok._jaxpr import evaluate, own_settings

Fn = Callable[[Any], Any]
Aval = ShapedArray | jax.ShapeDtypeStruct


class Monotonicity(NamedTuple):
    """Each field broadcasts to the function's shape, and is traced if a parameter that it needs is.

    `valid` is false for the elements where traced parameters leave the function not monotone.
    The function may jump, so it needn't take every value between `low` and `high`.
    """

    increasing: Any
    low: Any
    high: Any
    valid: Any


@own_settings()
def monotonicity(f: Fn, aval: Aval, bounds: Interval = REALS) -> Monotonicity | None:
    """None unless `f` is elementwise, and defined and strictly monotone between static bounds."""
    program = _graph_of(f, aval, bounds)
    (x,), (y,), facts = program.graph.inputs, program.graph.outputs, program.facts
    order = {node: i for i, node in enumerate(program.graph.nodes)}
    group = find_group(y, facts, order, lambda value, _: value not in program.varying, goal=x)
    if group is None or x.shape != y.shape:
        return None
    if any(a not in (i, None) for i, a in enumerate(group.unknown_axes)):
        return None
    env: dict[Any, Any] = {}
    operands = []
    for value, axes in group.operands:
        static = facts.static(value)
        array = jnp.asarray(evaluate([value], env)[0]) if static is None else static * np.float64(1)
        operands.append(group.arrange(array, axes))
    try:
        analysis = analyse(group, operands, bounds, closed=True)
    except Unsupported:
        return None
    valid, branches = logical_and(analysis.valid, analysis.defined), analysis.branches
    for first, second in itertools.permutations(branches, 2):
        in_order = pick(first.rising, analysis.below(first, second), analysis.below(second, first))
        alive = logical_and(first.piece.alive, second.piece.alive)
        relevant = logical_and(alive, first.piece.high <= second.piece.low)
        agree = logical_and(first.rising == second.rising, in_order)
        valid = logical_and(valid, logical_or(xp.logical_not(relevant), agree))
    if not branches or (is_static(valid) and not np.all(valid)):
        return None
    rising = reduce(logical_or, (logical_and(b.piece.alive, b.rising) for b in branches))
    low = reduce(xp.minimum, (pick(b.piece.alive, b.least.value, np.inf) for b in branches))
    high = reduce(xp.maximum, (pick(b.piece.alive, b.most.value, -np.inf) for b in branches))
    return Monotonicity(rising, low, high, valid)


@own_settings()
def output_range(f: Fn, aval: Aval, bounds: Interval = REALS) -> Interval:
    """Static bounds, not always the tightest, on every element that any function `f` returns."""
    program = _graph_of(f, aval, bounds)
    return program.facts.range(*program.graph.outputs)


def _graph_of(f: Fn, aval: Aval, bounds: Interval) -> NormalisedGraph:
    jaxpr, _ = snapshot(f, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return normalise(jaxpr, [0], range_seed([bounds]))
