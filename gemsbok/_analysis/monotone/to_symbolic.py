"""Cut the unknown's interval into pieces, and expand an expression into a smooth term on each.

Where the operands are static this is a proof made while planning. Where they are traced the same
arithmetic runs with the program, and `valid` says for which elements it came out right.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gemsbok._analysis import numerics
from gemsbok._analysis.limits import MOST_SLOPE_BOUNDS
from gemsbok._analysis.monotone import symbolic
from gemsbok._analysis.monotone.extract import Expression
from gemsbok._analysis.monotone.symbolic import FAR, ONE, ZERO, ApplyCurve, Expr, Term, scaled
from gemsbok._analysis.nodes import is_real_float
from gemsbok._analysis.numerics import always, logical_and, logical_or, never, pick, xp
from gemsbok._analysis.primitives.curves import EXP, LOG, POWER, Curve, power
from gemsbok._analysis.primitives.table import COMPARISONS, constant_rule, curve_of
from gemsbok._jaxpr import Node

_MAGNITUDES = np.concatenate([np.geomspace(1e-6, 0.1, 30), np.geomspace(0.1, 100, 500)[1:-1]])
_MAGNITUDES = np.concatenate([_MAGNITUDES, np.geomspace(100, FAR, 500)])
_GRID = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])


class Unsupported(Exception):
    """The analysis can't see through this node."""

    def __init__(self, node: Node | None) -> None:
        self.node = node


class TooManyPieces(Unsupported):
    """The function has more than `MOST_PIECES`."""


@dataclass(frozen=True)
class Piece:
    """An interval of the unknown, for the elements that are `alive`.

    Each field is an array, since each element of the unknown has its own interval. `has_low` and
    `has_high` say whether the ends belong to it, and `memo` holds what was already expanded on it.
    """

    low: Any
    high: Any
    has_low: Any
    has_high: Any
    alive: Any = np.True_
    memo: dict[Expression, Any] = field(default_factory=dict)

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.low, self.high


Cases = Iterator[tuple[Piece, Any]]


class IntervalSplitter:
    """Splits pieces, and records in `valid` the conditions that the splits relied on."""

    def __init__(self, rank: int, refine: bool) -> None:
        """`refine` allows a slower, finer proof."""
        self.rank, self.refine = rank, refine
        self.valid: Any = np.True_
        self.faults: list[str] = []

    def require(self, where: ArrayLike, condition: ArrayLike, fault: str) -> None:
        holds = logical_or(xp.logical_not(where), condition)
        if numerics.is_static(holds) and not np.all(holds):
            self.faults.append(fault)
        self.valid = logical_and(self.valid, holds)

    def is_monotone(self, term: Expr, piece: Piece) -> Any:
        if term.is_chain:
            return np.True_
        least, most = map(symbolic.frozen, term.bounds(*piece.ends).slope)
        sloped = logical_or(least != 0, most != 0)
        monotone = logical_and(logical_or(least >= 0, most <= 0), sloped)
        if (
            always(monotone)
            or not self.refine
            or np.size(monotone) * len(_GRID) > MOST_SLOPE_BOUNDS
        ):
            return monotone
        # Bounds over short intervals are tighter, since less is lost to a variable used twice.
        grid = np.clip(_GRID.reshape(-1, *[1] * (self.rank + 1)), *piece.ends)
        least, most = term.bounds(grid[:-1], grid[1:]).slope
        empty = grid[:-1] == grid[1:]
        one_way = ((least >= 0) | empty).all((0, 1)) | ((most <= 0) | empty).all((0, 1))
        return monotone | (one_way & sloped)

    def split(self, piece: Piece, term: Term, ties: bool | None, node: Node | None) -> Cases:
        """The parts of a piece on which a term is positive (True) and negative (False).

        The point at which it is zero goes to the side `ties`.
        """
        if not isinstance(term, Expr):
            positive = (term >= 0) if ties else (term > 0)
            yield from self.choose(piece, [(xp.logical_not(positive), False), (positive, True)])
            return
        dead = xp.logical_not(piece.alive)
        first, last = term.limit(piece.low), term.limit(piece.high)
        ends = symbolic.ordered(first, last) if term.is_chain else term.bounds(*piece.ends).value
        least, most = ends
        for holds, side in ((least >= 0, True), (most <= 0, False)):
            if always(logical_or(dead, holds)):
                yield piece, side
                return
        monotone = self.is_monotone(term, piece)
        if not always(monotone):
            monotone = logical_or(logical_or(least >= 0, most <= 0), monotone)
        if never(monotone) or np.ndim(least) > self.rank:
            raise Unsupported(node)
        self.require(piece.alive, monotone, "turns")
        rising, crosses = last > first, xp.sign(first) * xp.sign(last) < 0
        level = pick(crosses, ZERO, term.at(numerics.interior(*piece.ends), edge=True))
        root = term.invert(level, *piece.ends)[0] + 0.0
        all_positive = xp.minimum(first, last) >= 0
        elsewhere = pick(all_positive == rising, piece.low, piece.high)
        root = symbolic.frozen(pick(crosses, xp.clip(root, *piece.ends), elsewhere))
        for side in (False, True):
            after, keeps = rising == side, np.bool_(ties == side)
            low, high = pick(after, root, piece.low), pick(after, piece.high, root)
            has_low = pick(logical_and(crosses, after), keeps, piece.has_low)
            has_high = pick(logical_and(crosses, xp.logical_not(after)), keeps, piece.has_high)
            if not never(alive := logical_and(piece.alive, low < high)):
                yield Piece(low, high, has_low, has_high, alive, dict(piece.memo)), side

    def choose(self, piece: Piece, options: Sequence[tuple[Any, Any]]) -> Cases:
        for where, result in options:
            if np.ndim(where) > self.rank:
                raise Unsupported(None)
            if not never(alive := logical_and(piece.alive, where)):
                yield replace(piece, alive=alive, memo=dict(piece.memo)), result


NAN = np.float64(np.nan)


class Expansion(IntervalSplitter):
    """An interpreter that runs an `Expression` on a symbolic unknown.

    Each operation gives an `Expr`, or an array if it doesn't depend on the unknown. One that
    branches, such as `abs` or a comparison, splits the current piece. So the methods are generators
    of pairs: a piece, and the result on it.
    """

    def __init__(self, operands: Sequence[Any], start: Piece, rank: int, refine: bool) -> None:
        """A domain includes its ends if `start` does."""
        super().__init__(rank, refine)
        self.operands, self.start = operands, start
        self.variable: Any = symbolic.Variable()

    def hides_nan(self, root: Expression) -> bool:
        """Whether the function turns a NaN into a number. Call it last: it resets the unknown."""
        self.variable = NAN
        try:
            with np.errstate(all="ignore"):
                cases = self.expand(root, replace(self.start, memo={}))
                return not all(_is_nan(result) for _, result in cases)
        except Unsupported:
            return False

    def expand(self, expression: Expression, piece: Piece) -> Cases:
        """The pieces on which an expression is smooth, each with its term or constant."""
        if expression in piece.memo:
            yield piece, piece.memo[expression]
            return
        for part, result in self.compute(expression, piece):
            part.memo[expression] = result
            yield part, result

    def expand_all(self, expressions: Sequence[Expression], piece: Piece) -> Cases:
        if not expressions:
            yield piece, []
            return
        for part, first in self.expand(expressions[0], piece):
            for smaller, rest in self.expand_all(expressions[1:], part):
                yield smaller, [first, *rest]

    def compute(self, expression: Expression, piece: Piece) -> Cases:
        if expression.name == "unknown":
            yield piece, self.variable
        elif expression.name == "operand":
            yield piece, self.operands[expression.index]
        elif expression.name == "select_n":
            # The case not taken isn't looked at, since it needn't be defined here.
            which, *cases = expression.args
            for part, choice in self.expand(which, piece):
                options = [(choice == i, case) for i, case in enumerate(cases)]
                for smaller, case in self.choose(part, options):
                    yield from self.expand(case, smaller)
        else:
            for part, args in self.expand_all(expression.args, piece):
                yield from self.apply(expression, part, args)

    def apply(self, expression: Expression, piece: Piece, args: list[Any]) -> Cases:
        name, node, first, last = expression.name, expression.node, args[0], args[-1]
        assert node is not None
        unknown = [i for i, arg in enumerate(args) if isinstance(arg, Expr)]
        if name not in ("argmax", "concatenate", "stack") and any(map(_is_nan, args)):
            yield piece, np.bool_(name == "ne") if node.outputs[0].dtype == np.bool_ else NAN
        elif name == "copy":
            yield piece, first
        elif name == "convert_element_type":
            yield piece, _cast(node, first)
        elif name == "sum":
            yield piece, symbolic.sum_over(first, expression.lengths[0], -self.rank - 1, _eps(node))
        elif name in ("add", "add_any", "sub"):
            combine = symbolic.subtract if name == "sub" else symbolic.add
            yield piece, combine(first, last, _eps(node))
        elif name in ("argmax", "concatenate", "cumsum", "stack"):
            if unknown:
                raise Unsupported(node)
            yield piece, self.tabulate(expression, args)
        elif name == "copysign":
            for part, positive in self.split(piece, first, True, node):
                for smaller, keep in self.split(part, last, True, node):
                    yield smaller, scaled(first, ONE if keep == positive else -ONE)
        elif name == "neg":
            yield piece, scaled(first, -ONE)
        elif name == "mul":
            if len(unknown) == 2 and (factor := symbolic.common_factor(first, last)):
                for part, square in self.bend(piece, power(2), factor[0], (), node):
                    yield part, scaled(square, factor[1])
            else:
                yield piece, symbolic.multiply(first, last)
        elif name == "clamp":
            for part, raised in self.extreme(piece, "max", args[1], first, node):
                yield from self.extreme(part, "min", raised, last, node)
        elif not unknown:
            yield piece, _constant(node, args)
        elif name == "div":
            yield from self.divide(piece, first, last, node)
        elif name in ("max", "min"):
            yield from self.extreme(piece, name, first, last, node)
        elif name in ("eq", "ne", "is_finite"):
            # A smooth term that isn't constant takes any one value almost nowhere.
            gap = first if name == "is_finite" else symbolic.subtract(first, last)
            equal = np.False_ if isinstance(gap, Expr) else gap == 0
            equal = np.True_ if first is last and name != "is_finite" else equal
            yield piece, equal if name == "eq" else xp.logical_not(equal)
        elif name in COMPARISONS:
            above, below = (first, last) if name[0] == "g" else (last, first)
            for part, side in self.split(
                piece, symbolic.subtract(above, below), name[1] == "e", node
            ):
                yield part, np.bool_(side)
        elif name in ("abs", "sign"):
            for part, side in self.split(piece, first, True, node):
                sign = ONE if side else -ONE
                yield part, scaled(first, sign) if name == "abs" else sign
        elif len(unknown) == 1 and (curve := curve_of(node, unknown[0])) is not None:
            others = tuple(arg for i, arg in enumerate(args) if i != unknown[0])
            yield from self.bend(piece, curve, args[unknown[0]], others, node)
        elif name == "logaddexp":
            yield piece, symbolic.LogAdd(first, last)
        elif name == "pow":
            for part, log in self.bend(piece, LOG, first, (), node):
                yield part, ApplyCurve(symbolic.multiply(log, last), EXP)
        else:
            raise Unsupported(node)

    def tabulate(self, expression: Expression, args: list[Any]) -> Any:
        """Operations along a list of conditions, as jnp.select and jnp.piecewise make."""
        shapes = [np.shape(arg)[max(np.ndim(arg) - self.rank, 0) :] for arg in args]
        shape = np.broadcast_shapes((1,) * self.rank, *shapes)
        lengths = expression.lengths
        rows = [xp.broadcast_to(a, (n, *shape)) for a, n in zip(args, lengths, strict=True)]
        if expression.name in ("concatenate", "stack"):
            return (np if numerics.is_static(*rows) else jnp).concatenate(rows)
        return getattr(xp, expression.name)(rows[0], axis=0) * ONE

    def extreme(self, piece: Piece, name: str, first: Term, second: Term, node: Node) -> Cases:
        for part, side in self.split(piece, symbolic.subtract(first, second), name == "min", node):
            yield part, first if side == (name == "max") else second

    def divide(self, piece: Piece, top: Term, bottom: Term, node: Node) -> Cases:
        if not isinstance(bottom, Expr):
            yield piece, scaled(top, 1 / bottom)
            return
        for part, side in self.split(piece, bottom, None, node):
            sign = ONE if side else -ONE
            yield part, symbolic.divide(scaled(top, sign), scaled(bottom, sign), _eps(node))

    def bend(self, piece: Piece, curve: Curve, base: Expr, others: tuple, node: Node) -> Cases:
        if curve is POWER:
            (p,) = others
            if numerics.is_static(p) and np.min(p) == np.max(p) != 0:
                curve, others = power(float(np.min(p))), ()
            else:
                # An integer power is defined for a negative base too, which this curve leaves out.
                least = base.bounds(piece.low, piece.high).value[0]
                self.require(piece.alive, self.each(logical_or(least >= 0, p % 1 != 0)), "turns")
        if curve.valid is not None:
            self.require(piece.alive, self.each(curve.valid(*others)), "flat")
        low, high = curve.domain
        if curve.beyond in ("even", "odd"):
            for part, side in self.split(piece, base, True, node):
                bent = ApplyCurve(base if side else scaled(base, -ONE), curve, others)
                yield part, scaled(bent, -ONE) if curve.beyond == "odd" and not side else bent
        elif curve.beyond == "folds":
            least, most = base.bounds(piece.low, piece.high).value
            if always(least >= low) and always(most <= high):
                yield piece, ApplyCurve(base, curve, others)
            elif node.name in ("sin", "cos"):
                yield piece, symbolic.Sinusoid(base, math.pi / 2 if node.name == "cos" else 0.0)
            else:
                raise Unsupported(node)
        else:
            parts = [(piece, True)]
            for sign, end in ((ONE, low), (-ONE, high)):
                if math.isfinite(end):
                    gap, ties = scaled(base, sign, -sign * end), bool(self.start.has_low)
                    parts = [
                        (new, inside and side)
                        for part, inside in parts
                        for new, side in self.split(part, gap, ties, node)
                    ]
            for part, inside in parts:
                yield part, ApplyCurve(base, curve, others) if inside else NAN

    def each(self, flag: ArrayLike) -> Any:
        """Whether a flag holds for every component of a sum."""
        return xp.all(flag, axis=0) if np.ndim(flag) > self.rank else flag


def _eps(node: Node) -> float:
    return float(jnp.finfo(node.outputs[0].dtype).eps) if is_real_float(node.outputs[0]) else 0.0


def _is_nan(term: Term) -> bool:
    return not isinstance(term, Expr) and numerics.is_static(term) and bool(np.all(np.isnan(term)))


def _cast(node: Node, arg: Term) -> Any:
    (x,), (y,) = node.inputs, node.outputs
    if not is_real_float(x) and y.dtype != np.bool_ and not isinstance(arg, Expr):
        return arg * ONE
    if not is_real_float(y) or y.dtype.itemsize < min(4, x.dtype.itemsize):
        raise Unsupported(node)
    return arg


def _constant(node: Node, args: list[Any]) -> Any:
    if (rule := constant_rule(node)) is not None:
        return rule(*args)
    if (curve := curve_of(node, 0)) is None:
        raise Unsupported(node)
    return curve.forward(abs(args[0]) if curve.beyond == "even" else args[0], *args[1:])
