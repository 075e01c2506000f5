"""Cut an elementwise function into smooth pieces, and check that together they are one-to-one.

Where the operands are static this is a proof made while planning. Where they are traced the same
arithmetic runs with the program, and `valid` says for which elements it came out right.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr.graph import Node
from gemsbok.inverse import _terms as terms
from gemsbok.inverse._curves import EXP, LOG, POWER, Curve, curve_of, power
from gemsbok.inverse._expressions import Expression
from gemsbok.inverse._nodes import COMPARISONS, is_float
from gemsbok.inverse._numbers import (
    always,
    both,
    either,
    interior,
    is_static,
    never,
    ordered,
    pick,
    xp,
)
from gemsbok.inverse._terms import FAR, ONE, ZERO, Bend, Term, scaled

NAN = np.float64(np.nan)
_MOST_PIECES = 64
_MOST_SAMPLES = 4_000_000
_MAGNITUDES = np.concatenate([np.geomspace(1e-6, 0.1, 30), np.geomspace(0.1, 100, 500)[1:-1]])
_MAGNITUDES = np.concatenate([_MAGNITUDES, np.geomspace(100, FAR, 500)])
_GRID = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])

_ON_CONSTANTS = {
    "abs": xp.abs,
    "and": xp.logical_and,
    "div": xp.divide,
    "eq": xp.equal,
    "ge": xp.greater_equal,
    "gt": xp.greater,
    "is_finite": xp.isfinite,
    "le": xp.less_equal,
    "lt": xp.less,
    "max": xp.maximum,
    "min": xp.minimum,
    "ne": xp.not_equal,
    "not": xp.logical_not,
    "or": xp.logical_or,
    "pow": xp.power,
    "sign": xp.sign,
    "xor": xp.logical_xor,
}


class Unsupported(Exception):
    """The analysis can't see through this node."""

    def __init__(self, node: Node | None) -> None:
        self.node = node


@dataclass(frozen=True)
class Piece:
    """An interval of the unknown, for the elements that are `alive`."""

    low: Any
    high: Any
    has_low: Any
    has_high: Any
    alive: Any = np.True_
    memo: dict[Expression, Any] = field(default_factory=dict)


class End(NamedTuple):
    """An end of a branch's image, and by how much rounding may miss it."""

    value: Any
    slack: Any
    closed: Any


@dataclass(frozen=True)
class Branch:
    """The function on one piece, and the interval that it maps the piece onto."""

    piece: Piece
    term: Term
    rising: Any
    least: End
    most: End


Cases = Iterator[tuple[Piece, Any]]


class Analysis:
    def __init__(
        self,
        root: Expression,
        operands: Sequence[Any],
        start: Piece,
        rank: int,
        dtype: Any,
        refine: bool,
    ) -> None:
        """A domain includes its ends if `start` does. `refine` allows a slower, finer proof."""
        self.operands, self.rank, self.start, self.refine = operands, rank, start, refine
        self.variable: Any = terms.Variable()
        self.rounding = 8 * float(jnp.finfo(dtype).eps)
        self.valid: Any = np.True_
        self.defined: Any = np.True_
        self.faults: list[str] = []
        self.branches: list[Branch] = []
        with np.errstate(all="ignore"):
            for count, (piece, term) in enumerate(self.expand(root, start)):
                if count == _MOST_PIECES:
                    raise Unsupported(root.node)
                self.admit(piece, term)
            for first, second in itertools.combinations(self.branches, 2):
                apart = either(self.below(first, second), self.below(second, first))
                self.require(both(first.piece.alive, second.piece.alive), apart, "overlap")
        if not self.branches:
            self.require(start.alive, np.False_, "flat")

    def require(self, where: Any, condition: Any, fault: str) -> None:
        holds = either(xp.logical_not(where), condition)
        if is_static(holds) and not np.all(holds):
            self.faults.append(fault)
        self.valid = both(self.valid, holds)

    def below(self, first: Branch, second: Branch) -> Any:
        return first.most.value <= second.least.value + (first.most.slack + second.least.slack)

    def admit(self, piece: Piece, term: Any) -> None:
        if not isinstance(term, Term):
            # NaN marks inputs outside the function's domain.
            self.defined = both(self.defined, xp.logical_not(piece.alive))
            return self.require(piece.alive, xp.isnan(term), "flat")
        self.require(piece.alive, self.is_monotone(term, piece), "turns")
        first, last = (terms.frozen(term.limit(end)) for end in (piece.low, piece.high))
        rising = last > first
        self.require(piece.alive, either(rising, last < first), "flat")
        ends = self.end(first, piece.low, piece.has_low), self.end(last, piece.high, piece.has_high)
        least, most = (
            End(*(pick(rising, *pair) for pair in zip(*order, strict=True)))
            for order in (ends, ends[::-1])
        )
        self.branches.append(Branch(piece, term, rising, least, most))

    def end(self, value: Any, x: Any, closed: Any) -> End:
        size = sum(pick(xp.isfinite(v), abs(v), ZERO) for v in (value, x))
        return End(value, self.rounding * size, closed)

    def is_monotone(self, term: Term, piece: Piece) -> Any:
        if term.is_chain:
            return np.True_
        least, most = map(terms.frozen, term.bounds(piece.low, piece.high).slope)
        monotone = either(least >= 0, most <= 0)
        if always(monotone) or not self.refine:
            return monotone
        if np.size(monotone) * len(_GRID) > _MOST_SAMPLES:
            return monotone
        # Bounds over short intervals are tighter, since less is lost to a variable used twice.
        grid = np.clip(_GRID.reshape(-1, *[1] * (self.rank + 1)), piece.low, piece.high)
        least, most = term.bounds(grid[:-1], grid[1:]).slope
        empty = grid[:-1] == grid[1:]
        return monotone | ((least >= 0) | empty).all((0, 1)) | ((most <= 0) | empty).all((0, 1))

    def split(self, piece: Piece, term: Any, ties: Any, node: Node | None) -> Cases:
        """The parts of a piece on which a term is positive (True) and negative (False).

        The point at which it is zero goes to the side `ties`.
        """
        if not isinstance(term, Term):
            positive = (term >= 0) if ties else (term > 0)
            yield from self.choose(piece, [(xp.logical_not(positive), False), (positive, True)])
            return
        dead = xp.logical_not(piece.alive)
        first, last = term.limit(piece.low), term.limit(piece.high)
        least, most = (
            ordered(first, last) if term.is_chain else term.bounds(piece.low, piece.high).value
        )
        for holds, side in ((least >= 0, True), (most <= 0, False)):
            if always(either(dead, holds)):
                yield piece, side
                return
        monotone = self.is_monotone(term, piece)
        monotone = monotone if always(monotone) else either(either(least >= 0, most <= 0), monotone)
        if never(monotone) or np.ndim(least) > self.rank:
            raise Unsupported(node)
        self.require(piece.alive, monotone, "turns")
        rising, crosses = last > first, xp.sign(first) * xp.sign(last) < 0
        level = pick(crosses, ZERO, term.at(interior(piece.low, piece.high), edge=True))
        root = term.invert(level, piece.low, piece.high)[0] + 0.0
        all_positive = xp.minimum(first, last) >= 0
        elsewhere = pick(all_positive == rising, piece.low, piece.high)
        root = terms.frozen(pick(crosses, xp.clip(root, piece.low, piece.high), elsewhere))
        for side in (False, True):
            after, keeps = rising == side, np.bool_(ties == side)
            low, high = pick(after, root, piece.low), pick(after, piece.high, root)
            has_low = pick(both(crosses, after), keeps, piece.has_low)
            has_high = pick(both(crosses, xp.logical_not(after)), keeps, piece.has_high)
            if not never(alive := both(piece.alive, low < high)):
                yield Piece(low, high, has_low, has_high, alive, dict(piece.memo)), side

    def choose(self, piece: Piece, options: Sequence[tuple[Any, Any]]) -> Cases:
        for where, result in options:
            if np.ndim(where) > self.rank:
                raise Unsupported(None)
            if not never(alive := both(piece.alive, where)):
                yield replace(piece, alive=alive, memo=dict(piece.memo)), result

    def hides_nan(self, root: Expression) -> bool:
        """Whether the function turns a NaN into a number. This uses the analysis up."""
        self.variable = NAN
        try:
            with np.errstate(all="ignore"):
                return not all(
                    _is_nan(result) for _, result in self.expand(root, replace(self.start, memo={}))
                )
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
        unknown = [i for i, arg in enumerate(args) if isinstance(arg, Term)]
        if name not in ("argmax", "concatenate", "stack") and any(map(_is_nan, args)):
            yield piece, np.bool_(name == "ne") if node.outputs[0].dtype == np.bool_ else NAN
        elif name == "copy":
            yield piece, first
        elif name == "convert_element_type":
            yield piece, _cast(node, first)
        elif name == "sum":
            layout = expression.lengths[0], -self.rank - 1
            yield piece, terms.Total(first, *layout) if unknown else terms.total(first, *layout)
        elif name in ("add", "add_any", "sub"):
            yield piece, terms.add(first, scaled(last, -ONE) if name == "sub" else last)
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
            if len(unknown) == 2 and (factor := terms.common_factor(first, last)):
                for part, square in self.bend(piece, power(2), factor[0], (), node):
                    yield part, scaled(square, factor[1])
            else:
                yield piece, terms.multiply(first, last)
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
            gap = first if name == "is_finite" else terms.add(first, scaled(last, -ONE))
            equal = np.False_ if isinstance(gap, Term) else gap == 0
            equal = np.True_ if first is last and name != "is_finite" else equal
            yield piece, equal if name == "eq" else xp.logical_not(equal)
        elif name in COMPARISONS:
            above, below = (first, last) if name[0] == "g" else (last, first)
            gap = terms.add(above, scaled(below, -ONE))
            for part, side in self.split(piece, gap, name[1] == "e", node):
                yield part, np.bool_(side)
        elif name in ("abs", "sign"):
            for part, side in self.split(piece, first, True, node):
                sign = ONE if side else -ONE
                yield part, scaled(first, sign) if name == "abs" else sign
        elif len(unknown) == 1 and (curve := curve_of(node, unknown[0])) is not None:
            others = tuple(arg for i, arg in enumerate(args) if i != unknown[0])
            yield from self.bend(piece, curve, args[unknown[0]], others, node)
        elif name == "logaddexp":
            yield piece, terms.LogAdd(first, last)
        elif name == "pow":
            for part, log in self.bend(piece, LOG, first, (), node):
                yield part, Bend(terms.multiply(log, last), EXP)
        else:
            raise Unsupported(node)

    def tabulate(self, expression: Expression, args: list[Any]) -> Any:
        """Operations along a list of conditions, as jnp.select and jnp.piecewise make."""
        shapes = [np.shape(arg)[max(np.ndim(arg) - self.rank, 0) :] for arg in args]
        shape = np.broadcast_shapes((1,) * self.rank, *shapes)
        rows = [
            xp.broadcast_to(a, (n, *shape)) for a, n in zip(args, expression.lengths, strict=True)
        ]
        if expression.name in ("concatenate", "stack"):
            return (np if is_static(*rows) else jnp).concatenate(rows)
        return getattr(xp, expression.name)(rows[0], axis=0) * ONE

    def extreme(self, piece: Piece, name: str, first: Any, second: Any, node: Node) -> Cases:
        for part, side in self.split(
            piece, terms.add(first, scaled(second, -ONE)), name == "min", node
        ):
            yield part, first if side == (name == "max") else second

    def divide(self, piece: Piece, top: Any, bottom: Any, node: Node) -> Cases:
        if not isinstance(bottom, Term):
            yield piece, scaled(top, 1 / bottom)
            return
        for part, side in self.split(piece, bottom, None, node):
            sign = ONE if side else -ONE
            yield part, terms.divide(scaled(top, sign), scaled(bottom, sign))

    def bend(self, piece: Piece, curve: Curve, base: Term, others: tuple, node: Node) -> Cases:
        if curve is POWER:
            (p,) = others
            if is_static(p) and np.min(p) == np.max(p) != 0:
                curve, others = power(float(np.min(p))), ()
            else:
                # A whole power is defined for a negative base too, which this curve leaves out.
                least = base.bounds(piece.low, piece.high).value[0]
                self.require(piece.alive, self.each(either(least >= 0, p % 1 != 0)), "turns")
        if curve.valid is not None:
            self.require(piece.alive, self.each(curve.valid(*others)), "flat")
        low, high = curve.domain
        if curve.beyond in ("even", "odd"):
            for part, side in self.split(piece, base, True, node):
                bent = Bend(base if side else scaled(base, -ONE), curve, others)
                yield part, scaled(bent, -ONE) if curve.beyond == "odd" and not side else bent
        elif curve.beyond == "folds":
            least, most = base.bounds(piece.low, piece.high).value
            if always(least >= low) and always(most <= high):
                yield piece, Bend(base, curve, others)
            elif node.name in ("sin", "cos"):
                yield piece, terms.Wave(base, math.pi / 2 if node.name == "cos" else 0.0)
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
            yield from (
                (part, Bend(base, curve, others) if inside else NAN) for part, inside in parts
            )

    def each(self, flag: Any) -> Any:
        """Whether a flag holds for every component of a sum."""
        return xp.all(flag, axis=0) if np.ndim(flag) > self.rank else flag


def _is_nan(term: Any) -> bool:
    return not isinstance(term, Term) and is_static(term) and bool(np.all(np.isnan(term)))


def _cast(node: Node, arg: Any) -> Any:
    (x,), (y,) = node.inputs, node.outputs
    if not is_float(x) and y.dtype != np.bool_ and not isinstance(arg, Term):
        return arg * ONE
    if not is_float(y) or y.dtype.itemsize < min(4, x.dtype.itemsize):
        raise Unsupported(node)
    return arg


def _constant(node: Node, args: list[Any]) -> Any:
    exact = is_float(node.outputs[0]) or node.outputs[0].dtype == np.bool_
    if node.name in _ON_CONSTANTS and exact:
        return _ON_CONSTANTS[node.name](*args)
    if (curve := curve_of(node, 0)) is None:
        raise Unsupported(node)
    return curve.forward(abs(args[0]) if curve.beyond == "even" else args[0], *args[1:])
