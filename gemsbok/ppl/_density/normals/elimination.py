"""Integrate the effects out of a design, at a cost that is linear in its rows.

Divide each row by the scale of its own noise, so that the rows less their mean are r = Z u + e,
with u and e standard normal. Stack an identity matrix under Z and zeros under r: these *prior
rows* say that each effect is near zero. The density of r then needs two things from that least
squares problem: the determinant of Z'Z + I, and what is left of r after fitting it.

Both come from modified Gram-Schmidt, which takes the columns one at a time and removes each from
all that follow. The groups of one level share no row, so one step handles a column for every
group at once. The textbook formula r'r - r'Z (Z'Z + I)^-1 Z'r subtracts large and nearly equal
numbers, and in float32 loses every digit once the effects are much larger than the noise. Here
only the crossed effects go through such a matrix, since their columns would be too many to hold.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from gemsbok.ppl._density.normals.design import Design, Level
from gemsbok.ppl._density.normals.groups import by_row, from_groups, group_sums
from gemsbok.ppl._density.normals.indices import ByRow

# A sum of more terms than this, taken one by one in float32, is worth correcting.
_LONGEST_ROUGH_SUM = 1024


class Fit(NamedTuple):
    """What is left of the rows once the effects are fitted.

    The log-density is minus half the sum of the squares of `residuals` and `effects`, less half the
    sum of `log_dets`, apart from constants.
    """

    residuals: Array  # of each row
    effects: Array  # their most likely values: by level, column and group, then dense, then crossed
    log_dets: Array  # of each effect's precision, in the same order


def fit(design: Design, r: Array) -> Fit:
    """Fit the effects of a design in which each row's own noise has the scale 1."""
    steps, left = _orthogonalised(design, r)
    log_dets, crossed = [step.log_dets for step in steps], jnp.zeros(0, r.dtype)
    if design.crossed:
        crossed, of_crossed = _fit_crossed(design, steps, left)
        left, log_dets = _left_of(r - _rows_of(design, crossed), steps), [*log_dets, of_crossed]
    effects = jnp.concatenate([-left.earlier[design.rows :], -left.own, crossed])
    return Fit(left.data(design), effects, jnp.concatenate([effects[:0], *log_dets]))


class _Left(NamedTuple):
    """What a step leaves of a column, or of a matrix of several."""

    earlier: Array  # in the rows of data, and then in the prior rows of earlier steps
    own: Array  # in the prior rows of its own effects

    @classmethod
    def of(cls, columns: Array) -> "_Left":
        return cls(columns, columns[:0])

    @property
    def whole(self) -> Array:
        return jnp.concatenate(self)

    def data(self, design: Design) -> Array:
        return self.earlier[: design.rows]


class _GroupStep:
    """A column with an effect for each group, from which all earlier columns have been removed."""

    def __init__(self, column: Array, groups: ByRow, squares: Array) -> None:
        self.column, self.groups, self.precision = column, groups, 1 + squares
        self.count, self.log_dets = len(squares), jnp.log(self.precision)

    def _products(self, other: Array) -> Array:
        return group_sums(self.column, other, self.groups, self.count)

    def remove(self, other: Array, products: Array | None = None) -> _Left:
        products = self._products(other) if products is None else products
        own = by_row(-1 / self.precision, products)
        other += from_groups(self.column, own, self.groups)
        if len(other) > _LONGEST_ROUGH_SUM * self.count and other.dtype == np.float32:
            correction = by_row(-1 / self.precision, self._products(other) + own)
            other, own = other + from_groups(self.column, correction, self.groups), own + correction
        return _Left(other, own)

    def overlap(self, design: Design) -> Array:
        """The products of each group's column, at length 1, with each crossed effect's."""
        column, count = self.column, len(design.crossed_places)
        column = column[: design.rows] if column.ndim else column
        firsts, size = self.groups[: design.rows] * np.int32(count), self.count * count
        sums = reduce(add, (group_sums(column, z, firsts + at, size) for at, z in design.crossed))
        return sums.reshape(-1, count) / jnp.sqrt(self.precision)[:, None]


class _DenseStep:
    """The dense columns, once the nested ones have been removed from them."""

    def __init__(self, columns: Array) -> None:
        prior = jnp.eye(columns.shape[1], dtype=columns.dtype)
        basis, factor = jnp.linalg.qr(jnp.concatenate([columns, prior]))
        self.earlier, self.own = basis[: len(columns)], basis[len(columns) :]
        self.log_dets = 2 * jnp.log(jnp.abs(jnp.diag(factor)))

    def remove(self, other: Array) -> _Left:
        own = jnp.zeros_like(other, shape=(len(self.own), *other.shape[1:]))
        # A second pass corrects the rounding in sums over all the rows.
        for _ in range(2 if other.dtype == np.float32 else 1):
            weights = self.earlier.T @ other + self.own.T @ own
            other, own = other - self.earlier @ weights, own - self.own @ weights
        return _Left(other, own)

    def overlap(self, design: Design) -> Array:
        basis, count = self.earlier[: design.rows], len(design.crossed_places)
        return reduce(add, (group_sums(z, basis, at, count) for at, z in design.crossed)).T


_Step = _GroupStep | _DenseStep


def _left_of(columns: Array, steps: Sequence[_Step]) -> _Left:
    return reduce(lambda left, step: step.remove(left.whole), steps, _Left.of(columns))


def _orthogonalised(design: Design, r: Array) -> tuple[list[_Step], _Left]:
    """A step for each nested column and one for the dense ones, and what they leave of r."""
    nested = [jnp.asarray(z, r.dtype) for level in design.levels for _, z in level.columns]
    if len(nested) == 1 and not design.dense.size:
        # No matrix is needed, so a coefficient that all rows share can stay one number.
        (z,), ((groups, count, _),) = nested, design.levels
        step = _GroupStep(z, groups, group_sums(z, z, groups, count))
        return [step], step.remove(r)
    left, steps = _Left.of(design.matrix(r)), list[_Step]()
    for place, level in enumerate(design.levels):
        of_effects = groups_of_effects(design.levels[: place + 1], level.groups)
        for _ in level.columns:
            matrix = left.whole
            groups = jnp.concatenate([level.groups, of_effects[: len(matrix) - design.rows]])
            products = group_sums(matrix[:, 0], matrix, groups, level.size)
            steps.append(step := _GroupStep(matrix[:, 0], groups, products[:, 0]))
            left = step.remove(matrix[:, 1:], products[:, 1:])
    if design.dense.size:
        steps.append(last := _DenseStep(left.whole[:, :-1]))
        return steps, last.remove(left.whole[:, -1])
    return steps, _Left(left.earlier[:, 0], left.own[:, 0])


def groups_of_effects(levels: Sequence[Level], groups: ByRow) -> Array:
    """The group of each effect, from those of the rows, which must be larger than the levels'."""
    found: list[ByRow] = [np.zeros(0, np.int32)]
    for level in levels:
        own: ByRow = np.arange(level.size, dtype=np.int32)
        if isinstance(level.groups, np.ndarray) and isinstance(groups, np.ndarray):
            own[level.groups] = groups
        elif level.groups is not groups:  # an empty group bears on nothing, and may lie anywhere
            own = jnp.zeros_like(own).at[level.groups].max(groups)
        found += [own] * len(level.columns)
    return jnp.concatenate(found)


def _fit_crossed(design: Design, steps: Sequence[_Step], left: _Left) -> tuple[Array, Array]:
    """The crossed effects and their log-determinants, given what the steps leave of r.

    Their precision is a difference of matrices. That cancels most along the sum of one factor's
    effects, which the other effects can nearly stand in for. So each such sum takes the place of
    one of its effects, which changes no determinant, and its column is worked out row by row.
    """
    count, dtype = len(design.crossed_places), left.own.dtype

    def by_effect(rows: Array) -> Array:
        return reduce(add, (group_sums(z, rows, at, count) for at, z in design.crossed))

    products = (
        group_sums(z, other, places * np.int32(count) + other_places, count**2)
        for places, z in design.crossed
        for other_places, other in design.crossed
    )
    alone = reduce(add, products).reshape(count, count) + jnp.eye(count, dtype=dtype)
    overlaps = [step.overlap(design) for step in steps]
    precision = reduce(lambda matrix, x: matrix - x.T @ x, overlaps, alone)

    members = np.equal.outer(design.factors, np.unique(design.factors)).astype(dtype)
    sums = _left_of(_rows_of(design, members), steps)
    places = jnp.argmax(members * jnp.diag(alone)[:, None], 0)  # not those of empty groups
    corner = members.T @ members + sums.whole.T @ sums.whole
    edge = (members + by_effect(sums.data(design))).at[places].set(corner)
    factor = jnp.linalg.cholesky(precision.at[:, places].set(edge).at[places].set(edge.T))
    targets = by_effect(left.data(design)).at[places].set(left.whole @ sums.whole)
    solved = cho_solve((factor, True), targets)
    effects = solved.at[places].set(0) + members @ solved[places]

    sizes = jnp.diag(alone).at[places].set(jnp.diag(corner))
    is_known = _survives_rounding(*lax.stop_gradient((factor, sizes)), design.rows)
    return jnp.where(is_known, effects, np.nan), 2 * jnp.log(jnp.diag(factor))


def _rows_of(design: Design, crossed: ByRow) -> Array:
    """What some crossed effects add to each row. There may be a column for each set of them."""
    return reduce(add, (from_groups(jnp.asarray(z), crossed, at) for at, z in design.crossed))


def _survives_rounding(factor: Array, sizes: Array, rows: int) -> Array:
    """Whether a log-determinant is near the truth, if the diagonal is rounded as `sizes` are."""
    inverse = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)
    eps = jnp.finfo(factor.dtype).eps
    errors = eps * sizes * (inverse**2).sum(0)
    return (errors.max() < 0.05) & (errors.sum() < 0.01 + 100 * eps * rows)
