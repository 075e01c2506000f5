"""The density of each row of a design, given the rows before it.

This solves the least squares problem of `elimination.py`, but takes in one row at a time. Givens
rotations fold the row into a triangular factor for its group. What is left of it then no longer
depends on that level's effects, and goes on to the next level. What is left at the end is the
row's error of prediction, in units of its standard deviation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok.ppl._density.normals.design import Design

# Rows times the square of the columns. Outside a jit this work is done even if nothing reads it.
_MOST_WORK = 2**30


def terms_by_row(design: Design, r: Array) -> Array | None:
    """The log-density of each row, less constants, or None if the columns are too many.

    Each row's own noise must have the scale 1.
    """
    if design.rows * design.width**2 > max(_MOST_WORK, design.rows * 32**2):
        return None
    design = design.without_crossed()
    groups = [jnp.asarray(level.groups) for level in design.levels]
    widths = [len(level.columns) for level in design.levels]
    if design.dense.size:
        groups, widths = [*groups, jnp.zeros(r.shape, np.int32)], [*widths, design.dense.shape[1]]
    return _terms(design.matrix(r), groups, tuple(widths))


# The checkpoint keeps a gradient that doesn't need the terms from saving every step of them.
@partial(jax.jit, static_argnums=2)
@partial(jax.checkpoint, static_argnums=2)
def _terms(matrix: Array, groupings: list[Array], widths: tuple[int, ...]) -> Array:
    log_scales = jnp.zeros_like(matrix[:, 0])
    for groups, width in zip(groupings, widths, strict=True):
        order = jnp.argsort(groups, stable=True)
        is_first = jnp.diff(groups[order], prepend=-1) != 0
        left, widened = _without_effects(matrix[order], is_first, width)
        matrix = jnp.zeros_like(left).at[order].set(left, unique_indices=True)
        log_scales = log_scales.at[order].add(widened, unique_indices=True)
    return -0.5 * matrix[:, 0] ** 2 - log_scales


def _without_effects(matrix: Array, is_first: Array, width: int) -> tuple[Array, Array]:
    """Rows that are sorted by group, with the effects of their first columns integrated out.

    Also returns the logarithm of the factor by which those effects widen each row's prediction.
    """
    prior = jnp.zeros_like(matrix[0]) + jnp.eye(width, matrix.shape[1], dtype=matrix.dtype)

    def rotate(row: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        known, column = inputs
        length = jnp.hypot(known[column], row[column])
        cos, sin = known[column] / length, row[column] / length
        return cos * row - sin * known, (cos * known + sin * row, -jnp.log(cos))

    def take_in(factor: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        row, starts_group = inputs
        factor = jnp.where(starts_group, prior, factor)
        row, rotated = lax.scan(rotate, row, (factor, jnp.arange(width)))
        factor, widened = rotated
        return factor, (row[width:], widened.sum())

    return lax.scan(take_in, prior, (matrix, is_first))[1]
