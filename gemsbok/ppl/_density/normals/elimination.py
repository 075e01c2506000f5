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
from jax import Array
from jax.scipy.linalg import cho_solve

from gemsbok._jaxpr import select
from gemsbok.ppl._density.normals.design import Column, Design, Level
from gemsbok.ppl._density.normals.indices import ByRow, pick

# A sum of more terms than this, taken one by one in float32, is worth correcting.
_LONGEST_ROUGH_SUM = 1024


class Stacked(NamedTuple):
    """A column, or a matrix of several: its rows of data, and the prior rows met so far."""

    data: Array
    prior: Array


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
    steps = _steps(design)
    log_dets = [step.log_dets for step in steps]

    def left_of(column: Array) -> Stacked:
        return reduce(lambda x, step: step.remove(x), steps, Stacked(column, jnp.zeros(0, r.dtype)))

    left, crossed = left_of(r), jnp.zeros(0, r.dtype)
    if design.crossed:
        count = len(design.crossed_places)
        factor = _crossed_factor(design, steps)
        sums = (_sums(z, left.data, places, count) for places, z in design.crossed)
        crossed = cho_solve((factor, True), reduce(add, sums))
        left = left_of(r - reduce(add, (z * pick(crossed, at) for at, z in design.crossed)))
        log_dets.append(2 * jnp.log(jnp.diag(factor)))
    effects = jnp.concatenate([-left.prior, crossed])
    return Fit(left.data, effects, jnp.concatenate(log_dets))


class _GroupStep:
    """A column with an effect for each group, from which all earlier columns have been removed."""

    def __init__(self, column: Stacked, level: Level, prior_groups: ByRow) -> None:
        self.column, self.level, self.prior_groups = column, level, prior_groups
        self.precision = 1 + self._products(column)
        self.log_dets = jnp.log(self.precision)

    def _products(self, other: Stacked) -> Array:
        (data, prior), (groups, count, _) = self.column, self.level
        products = _sums(data, other.data, groups, count)
        if len(prior):
            products += _sums(prior, other.prior, self.prior_groups, count)
        return products

    def _less(self, other: Stacked, weights: Array) -> Stacked:
        data = other.data + _spread(self.column.data, -weights, self.level.groups)
        return Stacked(data, other.prior - _spread(self.column.prior, weights, self.prior_groups))

    def remove(self, other: Stacked) -> Stacked:
        """What is left of other columns, which gain this one's prior rows."""
        weights = _by_row(1 / self.precision, self._products(other))
        other = self._less(other, weights)
        is_rough = len(other.data) > _LONGEST_ROUGH_SUM * self.level.count
        if is_rough and weights.dtype == np.float32:
            correction = _by_row(1 / self.precision, self._products(other) - weights)
            other, weights = self._less(other, correction), weights + correction
        return Stacked(other.data, jnp.concatenate([other.prior, -weights]))

    def overlap(self, crossed: Sequence[Column], count: int) -> Array:
        """The products of each group's column, at length 1, with each crossed effect's."""
        groups, size = self.level.groups * np.int32(count), self.level.count * count
        sums = reduce(add, (_sums(self.column.data, z, groups + at, size) for at, z in crossed))
        return sums.reshape(-1, count) / jnp.sqrt(self.precision)[:, None]


class _DenseStep:
    """The dense columns, once the nested ones have been removed from them."""

    def __init__(self, columns: Stacked) -> None:
        rows, count = columns.data.shape
        basis, factor = jnp.linalg.qr(
            jnp.concatenate([*columns, jnp.eye(count, dtype=columns.data.dtype)])
        )
        self.data, self.prior = basis[:rows], basis[rows:]
        self.log_dets = 2 * jnp.log(jnp.abs(jnp.diag(factor)))

    def remove(self, other: Stacked) -> Stacked:
        left = Stacked(other.data, jnp.pad(other.prior, (0, self.data.shape[1])))
        for _ in range(2):  # the second pass corrects the rounding in sums over all the rows
            weights = left.data @ self.data + left.prior @ self.prior
            left = Stacked(left.data - self.data @ weights, left.prior - self.prior @ weights)
        return left

    def overlap(self, crossed: Sequence[Column], count: int) -> Array:
        return reduce(add, (_sums(z, self.data, places, count) for places, z in crossed)).T


def _steps(design: Design) -> list[_GroupStep | _DenseStep]:
    """Make the nested and the dense columns orthogonal, in that order."""
    dtype, steps = design.dense.dtype, list[_GroupStep | _DenseStep]()
    nested = [jnp.asarray(z, dtype) for level in design.levels for _, z in level.columns]
    # The first column is kept apart, because it may be one number for all rows.
    later = [jnp.broadcast_to(z, design.rows)[:, None] for z in nested[1:]]
    matrix = jnp.concatenate([*later, design.dense], 1)
    rest = Stacked(matrix, matrix[:0])
    for level, prior_groups in zip(design.levels, _prior_groups(design.levels), strict=True):
        for _ in level.columns:
            if steps:
                column = Stacked(*(part[:, 0] for part in rest))
                rest = Stacked(*(part[:, 1:] for part in rest))
            else:
                column = Stacked(nested[0], jnp.zeros(0, dtype))
            steps.append(step := _GroupStep(column, level, prior_groups[: len(column.prior)]))
            rest = step.remove(rest) if rest.data.size else rest
    return [*steps, _DenseStep(rest)] if rest.data.size else steps


def _prior_groups(levels: Sequence[Level]) -> list[Array]:
    """For each level, the group in it of each effect of that level and of those before it."""
    return [
        groups_of_effects(levels[: place + 1], level.groups) for place, level in enumerate(levels)
    ]


def groups_of_effects(levels: Sequence[Level], groups: ByRow) -> Array:
    """The group of each effect, from those of the rows, which must be larger than the levels'."""
    found = []
    for level in levels:
        own: ByRow = np.arange(level.count, dtype=np.int32)
        if isinstance(level.groups, np.ndarray) and isinstance(groups, np.ndarray):
            own[level.groups] = groups
        elif level.groups is not groups:  # an empty group bears on nothing, and may lie anywhere
            own = jnp.zeros_like(own).at[level.groups].max(groups)
        found += [own] * len(level.columns)
    return jnp.concatenate(found)


def _crossed_factor(design: Design, steps: Sequence[_GroupStep | _DenseStep]) -> Array:
    """A Cholesky factor of the crossed effects' precision, with the others integrated out."""
    count = len(design.crossed_places)
    products = (
        _sums(z, other, places * np.int32(count) + other_places, count**2)
        for places, z in design.crossed
        for other_places, other in design.crossed
    )
    alone = reduce(add, products).reshape(count, count) + jnp.eye(count, dtype=design.dense.dtype)
    overlaps = [step.overlap(design.crossed, count) for step in steps]
    factor = jnp.linalg.cholesky(reduce(lambda matrix, x: matrix - x.T @ x, overlaps, alone))
    # Where the subtraction has left little but rounding, the density isn't known.
    least = 16 * count * jnp.finfo(factor.dtype).eps * jnp.diag(alone)
    is_unknown = jnp.diag(factor) ** 2 < jnp.minimum(least, jnp.diag(alone) / 16)
    return select(is_unknown, np.nan, factor)


def _by_row(factors: Array, array: Array) -> Array:
    return array * (factors[:, None] if factors.ndim and array.ndim == 2 else factors)


def _sums(z: ByRow, x: ByRow, groups: ByRow, count: int) -> Array:
    """For each group, the sum of z x over its rows. A factor that all rows share is taken out."""
    z, x = jnp.asarray(z), jnp.asarray(x)
    if z.ndim == 0:
        return (
            z * x * _sizes(groups, count).astype(x.dtype)
            if x.ndim == 0
            else z * _added(x, groups, count)
        )
    return x * _added(z, groups, count) if x.ndim == 0 else _added(_by_row(z, x), groups, count)


def _added(x: Array, groups: ByRow, count: int) -> Array:
    sums = jnp.zeros((count, *x.shape[1:]), x.dtype).at[jnp.broadcast_to(groups, len(x))]
    return sums.add(x, mode="promise_in_bounds", wrap_negative_indices=False)


def _sizes(groups: ByRow, count: int) -> ByRow:
    if isinstance(groups, np.ndarray):
        return np.bincount(groups, minlength=count)
    return _added(jnp.ones(len(groups), np.int32), groups, count)


def _spread(z: Array, weights: Array, groups: ByRow) -> Array:
    """For each row, z times the weight of its group."""
    return pick(z * weights, groups) if z.ndim == 0 else _by_row(z, pick(weights, groups))
