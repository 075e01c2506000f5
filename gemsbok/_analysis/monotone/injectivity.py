"""Check that the pieces of an elementwise function are together one-to-one, and invert them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._analysis.intervals import Interval
from gemsbok._analysis.limits import MOST_PIECES
from gemsbok._analysis.monotone import symbolic as terms
from gemsbok._analysis.monotone.extract import Group
from gemsbok._analysis.monotone.split_interval import Piece, TooManyPieces, Unsupported
from gemsbok._analysis.monotone.symbolic import ZERO, Expr, Line, Variable
from gemsbok._analysis.monotone.to_symbolic import Expansion
from gemsbok._analysis.numerics import (
    always,
    interior,
    is_number,
    is_static,
    like,
    logical_and,
    logical_or,
    never,
    pick,
    xp,
)
from gemsbok.inverse._execution.run import InverseResult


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

    def admit(self, piece: Piece, term: Any) -> None:
        if not isinstance(term, Expr):
            # NaN marks inputs outside the function's domain.
            self.defined = logical_and(self.defined, xp.logical_not(piece.alive))
            return self.require(piece.alive, xp.isnan(term), "flat")
        self.require(piece.alive, self.is_monotone(term, piece), "turns")
        first, last = (terms.frozen(term.limit(end)) for end in (piece.low, piece.high))
        rising = last > first
        self.require(piece.alive, logical_or(rising, last < first), "flat")
        ends = self.end(first, piece.low, piece.has_low), self.end(last, piece.high, piece.has_high)
        least, most = (
            End(*(pick(rising, *pair) for pair in zip(*order, strict=True)))
            for order in (ends, ends[::-1])
        )
        self.branches.append(Branch(piece, term, rising, least, most))

    def end(self, value: Any, x: Any, closed: Any) -> End:
        size = sum(pick(xp.isfinite(v), abs(v), ZERO) for v in (value, x))
        return End(value, self.rounding * size, closed)


def analyse(
    group: Group,
    operands: Sequence[Any],
    bounds: Interval,
    used: Any = np.True_,
    *,
    closed: bool,
    trial: bool = False,
) -> Injectivity:
    start = Piece(
        np.float64(bounds[0]), np.float64(bounds[1]), np.bool_(closed), np.bool_(closed), used
    )
    refine = is_static(*operands) and not trial
    try:
        return Injectivity(group, operands, start, refine)
    except RecursionError:
        raise Unsupported(None) from None


def _between(least: End, most: End, y: Any) -> Any:
    holds: Any = np.True_
    for end, sign, outside, inside in (
        (least, -1, xp.less, xp.greater),
        (most, 1, xp.greater, xp.less),
    ):
        if not is_number(end.value, sign * np.inf):
            # The forward pass may have rounded a closed end's result to just outside.
            loose = never(end.closed) or ~outside(y, like(end.value + sign * end.slack, y))
            strict = always(end.closed) or inside(y, like(end.value, y))
            holds = logical_and(holds, pick(end.closed, loose, strict))
    return holds


def _hull(branches: list[Branch]) -> tuple[End, End] | None:
    """The ends of the whole image, if the branches' images are known to leave no gap."""
    if not all(always(b.piece.alive) and is_static(*b.least, *b.most) for b in branches):
        return None
    ranked = sorted(branches, key=lambda branch: np.min(branch.least.value))
    for below, above in itertools.pairwise(ranked):
        most, least = below.most, above.least
        meet = (
            abs(least.value - most.value) <= least.slack * least.closed + most.slack * most.closed
        )
        if not np.all(meet & (least.closed | most.closed)):
            return None
    return ranked[0].least, ranked[-1].most


def invert(analysis: Injectivity, y: Any, safe: bool) -> InverseResult:
    x = term = None
    inside: Any = np.False_
    with np.errstate(all="ignore"):
        for branch in analysis.branches:
            piece, own = branch.piece, y
            holds = logical_and(piece.alive, _between(branch.least, branch.most, y))
            line = branch.term.base if isinstance(branch.term, Line) else branch.term
            if not isinstance(line, Variable):
                stand_in = branch.term.at(interior(piece.low, piece.high), edge=True)
                stand_in = pick(xp.isfinite(stand_in), stand_in, 0.5)
                for bound, beyond in (
                    (branch.least.value, xp.less),
                    (branch.most.value, xp.greater),
                ):
                    if not always(xp.isinf(bound)):
                        own = jnp.where(beyond(own, like(bound, y)), like(bound, y), own)
                own = pick(holds, own, lax.stop_gradient(jnp.asarray(stand_in, y.dtype)))
            found, log_slope = branch.term.invert(
                jnp.broadcast_to(own, y.shape), piece.low, piece.high
            )
            log_slope = like(log_slope, y)
            if x is None:
                x, term = found, -log_slope
            else:
                x, term = pick(holds, found, x), pick(holds, -log_slope, term)
            inside = logical_or(inside, holds)
    if x is None:
        return InverseResult(y, valid=jnp.zeros((), bool))
    valid = analysis.valid
    with np.errstate(all="ignore"):
        inside = inside if (hull := _hull(analysis.branches)) is None else _between(*hull, y)
    if safe and not always(inside):
        # Outside the range is no answer where the function isn't one-to-one.
        inside = logical_or(inside, logical_or(xp.logical_not(valid), jnp.isnan(y)))
    return InverseResult(x, term, inside, valid)
