"""Solve square systems, with their log-determinants, and tell when they are singular."""

import math
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax

from gemsbok.inverse._numbers import xp
from gemsbok.inverse._run import Marks, Undone


def is_singular(matrices: np.ndarray, dtype: Any) -> bool:
    """Whether any is singular to the precision of `dtype`, after scaling rows and columns."""
    scaled = np.asarray(matrices, np.float64)
    for axis in (-1, -2):
        size = np.abs(scaled).max(axis, keepdims=True)
        if not (np.isfinite(size) & (size > 0)).all():
            return True
        scaled = scaled / size
    values = np.linalg.svd(scaled, compute_uv=False)
    floor = 2 * math.sqrt(scaled.shape[-1]) * float(jnp.finfo(dtype).eps)
    return bool((values[..., -1] <= floor * values[..., 0]).any())


def pivots_survive(lu: Any) -> Any:
    """Whether every pivot of a packed LU factor is more than the rounding left by cancellation."""
    pivots = abs(xp.diagonal(lu, axis1=-2, axis2=-1))
    cancelled = xp.sum(xp.tril(abs(lu * xp.swapaxes(lu, -1, -2)), -1), axis=-1)
    return xp.all(pivots > float(jnp.finfo(lu.dtype).eps) ** 0.8 * cancelled, axis=-1)


def solve_dense(matrix: Any, rhs: Any, *, certain: bool) -> Undone:
    """For shapes (..., n, n) and (..., n, k). Each element gets an equal share of the log-det."""
    lu, pivots = jax.scipy.linalg.lu_factor(matrix)
    x = jax.scipy.linalg.lu_solve((lu, pivots), rhs)
    log_pivots = jnp.log(jnp.abs(jnp.diagonal(lu, axis1=-2, axis2=-1)))
    valid = certain or pivots_survive(lax.stop_gradient(lu))[..., None, None]
    return Undone(x, -jnp.mean(log_pivots, -1)[..., None, None], valid=valid)


def solve_triangular(matrix: Any, rhs: Any, *, lower: bool, certain: bool) -> Undone:
    diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1)[..., None]
    x = lax.linalg.triangular_solve(matrix, rhs, left_side=True, lower=lower)
    valid = certain or jnp.all(diagonal != 0, -2, keepdims=True)
    return Undone(x, -jnp.log(jnp.abs(diagonal)), valid=valid)


def mixed(marks: Marks) -> Marks:
    """Share marks evenly along the last axis but one."""
    terms, inside = marks
    return Marks(
        None if terms is None else jnp.mean(terms, -2, keepdims=True),
        None if inside is None else jnp.all(inside, -2, keepdims=True),
    )
