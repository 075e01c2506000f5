"""Cut the unknown's interval into pieces, where a term changes sign or a condition differs.

Where the operands are static this is a proof made while planning. Where they are traced the same
arithmetic runs with the program, and `valid` says for which elements it came out right.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from gemsbok._analysis import numerics
from gemsbok._analysis.limits import MOST_SLOPE_BOUNDS
from gemsbok._analysis.monotone import symbolic
from gemsbok._analysis.monotone.extract import Expression
from gemsbok._analysis.monotone.symbolic import FAR, ZERO, Expr, Term, ordered
from gemsbok._analysis.numerics import always, logical_and, logical_or, never, pick, xp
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
        least, most = ordered(first, last) if term.is_chain else term.bounds(*piece.ends).value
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
