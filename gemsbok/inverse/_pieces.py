"""Cut an elementwise function into smooth pieces, and check that together they are one-to-one.

Where the operands are static this is a proof made while planning. Where they are traced the same
arithmetic runs with the program, and `valid` says for which elements it came out right.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr.graph import Node
from gemsbok.inverse import _terms as terms
from gemsbok.inverse._curves import EXP, LOG, POWER, Curve, curve_of, power
from gemsbok.inverse._expressions import Expression
from gemsbok.inverse._nodes import COMPARISONS, is_float
from gemsbok.inverse._numbers import always, both, either, interior, is_static, never, pick, xp
from gemsbok.inverse._terms import FAR, ONE, ZERO, Bend, Term, scaled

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


@dataclass(frozen=True)
class Branch:
    """The function on one piece, and the interval that it maps the piece onto."""

    piece: Piece
    term: Term
    rising: Any
    least: Any
    most: Any
    slack: Any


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
        self.operands, self.rank, self.closed, self.refine = operands, rank, start.has_low, refine
        self.variable, self.rounding = terms.Variable(), 8 * float(jnp.finfo(dtype).eps)
        self.valid: Any = np.True_
        self.defined: Any = np.True_
        self.faults: list[str] = []
        self.branches: list[Branch] = []
        self.used = start.alive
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
        return first.most <= second.least + first.slack + second.slack

    def admit(self, piece: Piece, term: Any) -> None:
        if not isinstance(term, Term):
            # NaN marks inputs outside the function's domain.
            return self.require(piece.alive, xp.isnan(term), "flat")
        self.require(piece.alive, self.is_monotone(term, piece), "turns")
        first, last = (terms.frozen(term.limit(end)) for end in (piece.low, piece.high))
        least, most = xp.minimum(first, last), xp.maximum(first, last)
        self.require(piece.alive, least < most, "flat")
        sizes = [pick(xp.isfinite(v), abs(v), ZERO) for v in (first, last, piece.low, piece.high)]
        slack = self.rounding * pick(xp.isfinite(first), sizes[0] + sizes[2], ZERO)
        slack = xp.maximum(
            slack, self.rounding * pick(xp.isfinite(last), sizes[1] + sizes[3], ZERO)
        )
        self.branches.append(Branch(piece, term, last > first, least, most, slack))

    def is_monotone(self, term: Term, piece: Piece) -> Any:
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
        least, most = term.bounds(piece.low, piece.high).value
        for holds, side in ((least >= 0, True), (most <= 0, False)):
            if always(either(dead, holds)):
                yield piece, side
                return
        monotone = either(either(least >= 0, most <= 0), self.is_monotone(term, piece))
        if never(monotone) or np.ndim(least) > self.rank:
            raise Unsupported(node)
        self.require(piece.alive, monotone, "turns")
        first, last = term.limit(piece.low), term.limit(piece.high)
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

    def positive(self, piece: Piece, term: Any, node: Node | None) -> Iterator[Piece]:
        for part, side in self.split(piece, term, bool(self.closed), node):
            if side:
                yield part
            else:
                self.defined = both(self.defined, xp.logical_not(part.alive))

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
        if name == "copy":
            yield piece, first
        elif name == "convert_element_type":
            yield piece, _cast(node, first)
        elif name == "sum":
            layout = expression.index, -self.rank - 1
            yield piece, terms.Total(first, *layout) if unknown else terms.total(first, *layout)
        elif name in ("add", "add_any", "sub"):
            yield piece, terms.add(first, scaled(last, -ONE) if name == "sub" else last)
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
            yield piece, np.bool_((name != "eq") != (first is last and name != "is_finite"))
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
                yield part, Bend(EXP, terms.multiply(log, last))
        else:
            raise Unsupported(node)

    def extreme(self, piece: Piece, name: str, first: Any, second: Any, node: Node) -> Cases:
        for part, side in self.split(piece, terms.add(first, scaled(second, -ONE)), True, node):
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
                bent = Bend(curve, base if side else scaled(base, -ONE), others)
                yield part, scaled(bent, -ONE) if curve.beyond == "odd" and not side else bent
        elif curve.beyond == "folds":
            least, most = base.bounds(piece.low, piece.high).value
            if always(least >= low) and always(most <= high):
                yield piece, Bend(curve, base, others)
            elif node.name in ("sin", "cos"):
                yield piece, terms.Wave(base, math.pi / 2 if node.name == "cos" else 0.0)
            else:
                raise Unsupported(node)
        else:
            parts = [piece]
            for sign, end in ((ONE, low), (-ONE, high)):
                if math.isfinite(end):
                    gap = scaled(base, sign, -sign * end)
                    parts = [new for part in parts for new in self.positive(part, gap, node)]
            yield from ((part, Bend(curve, base, others)) for part in parts)

    def each(self, flag: Any) -> Any:
        """Whether a flag holds for every component of a sum."""
        return xp.all(flag, axis=0) if np.ndim(flag) > self.rank else flag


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
