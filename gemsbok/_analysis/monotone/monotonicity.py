"""Check that a function's pieces are together one-to-one, or even monotone, as a CDF needs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike

from gemsbok._analysis.limits import MOST_PIECES
from gemsbok._analysis.monotone import symbolic
from gemsbok._analysis.monotone.extract import Group, find_group
from gemsbok._analysis.monotone.symbolic import ZERO, Expr
from gemsbok._analysis.monotone.to_symbolic import Expansion, Piece, TooManyPieces, Unsupported
from gemsbok._analysis.normalise import NormalisedGraph, normalise, range_seed, snapshot
from gemsbok._analysis.numerics import Numbers, is_static, logical_and, logical_or, pick, xp
from gemsbok._analysis.primitives.curves import REALS
from gemsbok._analysis.primitives.intervals import Interval
from gemsbok._jaxpr import evaluate, own_settings


class End(NamedTuple):
    """An end of a branch's image, and by how much rounding may miss it."""

    value: Any
    slack: Any
    closed: Any


@dataclass(frozen=True)
class Branch:
    """The function on one piece, and the interval that it maps the piece onto."""

    piece: Piece
    term: Expr
    rising: Any
    least: End
    most: End


class Injectivity(Expansion):
    """The finished analysis of one function. `analyse` makes it.

    `branches` has the function's smooth pieces. `valid` says for which elements each of them is
    monotone and no two share a result, and `faults` names what is already known to fail. `defined`
    says for which elements the function gives NaN nowhere on the interval.
    """

    def __init__(self, group: Group, operands: Sequence[Any], start: Piece, refine: bool) -> None:
        super().__init__(operands, start, group.rank, refine)
        self.rounding = 8 * float(jnp.finfo(group.unknown.dtype).eps)
        self.defined: Any = np.True_
        self.branches: list[Branch] = []
        with np.errstate(all="ignore"):
            for count, (piece, term) in enumerate(self.expand(group.root, start)):
                if count == MOST_PIECES:
                    raise TooManyPieces(group.root.node)
                self.admit(piece, term)
            for first, second in itertools.combinations(self.branches, 2):
                apart = logical_or(self.below(first, second), self.below(second, first))
                self.require(logical_and(first.piece.alive, second.piece.alive), apart, "overlap")
        if not self.branches:
            self.require(start.alive, np.False_, "flat")

    def below(self, first: Branch, second: Branch) -> Any:
        return first.most.value <= second.least.value + (first.most.slack + second.least.slack)

    def admit(self, piece: Piece, term: Expr | Numbers) -> None:
        if not isinstance(term, Expr):
            # NaN marks inputs outside the function's domain.
            self.defined = logical_and(self.defined, xp.logical_not(piece.alive))
            return self.require(piece.alive, xp.isnan(term), "flat")
        self.require(piece.alive, self.is_monotone(term, piece), "turns")
        first, last = (symbolic.frozen(term.limit(end)) for end in (piece.low, piece.high))
        rising = last > first
        self.require(piece.alive, logical_or(rising, last < first), "flat")
        ends = self.end(first, piece.low, piece.has_low), self.end(last, piece.high, piece.has_high)
        least, most = (End(*map(partial(pick, rising), a, b)) for a, b in (ends, ends[::-1]))
        self.branches.append(Branch(piece, term, rising, least, most))

    def end(self, value: Numbers, x: Numbers, closed: ArrayLike) -> End:
        size = sum(pick(xp.isfinite(v), xp.abs(v), ZERO) for v in (value, x))
        return End(value, self.rounding * size, closed)


def analyse(
    group: Group,
    operands: Sequence[Any],
    bounds: Interval,
    used: ArrayLike = np.True_,
    *,
    closed: bool,
    trial: bool = False,
) -> Injectivity:
    """Analyse a function between bounds, which are included if `closed`, for the `used` elements.

    A `trial` has made-up numbers for traced operands, and uses only the proofs that can be traced.
    Raises `Unsupported` if the function holds an operation that can't be analysed.
    """
    low, high = map(np.float64, bounds)
    start = Piece(low, high, np.bool_(closed), np.bool_(closed), used)
    refine = is_static(*operands) and not trial
    try:
        return Injectivity(group, operands, start, refine)
    except RecursionError:
        raise Unsupported(None) from None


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
