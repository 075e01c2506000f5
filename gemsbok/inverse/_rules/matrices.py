"""Solve square systems, with their log-determinants, and tell when they are singular."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._analysis import xp
from gemsbok._jaxpr import may_be_sharded
from gemsbok.inverse._execution.run import ElementInfo, InverseResult

# A matrix is in NumPy if it is static.
Matrix = Array | np.ndarray

# Beyond this many rows an SVD takes seconds, and an inverse is far quicker.
_LARGEST_SVD = 256


def is_singular(matrices: np.ndarray, dtype: np.dtype) -> bool:
    """Whether any is singular to the precision of `dtype`, after scaling rows and columns."""
    scaled = np.asarray(matrices, np.float64)
    for axis in (-1, -2):
        size = np.abs(scaled).max(axis, keepdims=True)
        if not (np.isfinite(size) & (size > 0)).all():
            return True
        scaled = scaled / size
    floor = 2 * math.sqrt(scaled.shape[-1]) * float(jnp.finfo(dtype).eps)
    if scaled.shape[-1] <= _LARGEST_SVD:
        values = np.linalg.svd(scaled, compute_uv=False)
        return bool((values[..., -1] <= floor * values[..., 0]).any())
    try:
        with np.errstate(all="ignore"):
            return not (floor * _norm(scaled) * _norm(np.linalg.inv(scaled)) < 1).all()
    except np.linalg.LinAlgError:
        return True


def _norm(matrices: np.ndarray) -> np.ndarray:
    """The largest singular value, by power iteration."""
    vector = np.random.default_rng(0).normal(size=(matrices.shape[-1], 1))
    for _ in range(20):
        vector = matrices @ (vector / np.linalg.norm(vector, axis=-2, keepdims=True))
        matrices = matrices.swapaxes(-1, -2)
    return np.linalg.norm(vector, axis=-2)


def pivots_survive(lu: Matrix) -> Array:
    """Whether every pivot of a packed LU factor is more than the rounding left by cancellation."""
    pivots = abs(xp.diagonal(lu, axis1=-2, axis2=-1))
    cancelled = xp.sum(xp.tril(abs(lu * xp.swapaxes(lu, -1, -2)), -1), axis=-1)
    return xp.all(pivots > float(jnp.finfo(lu.dtype).eps) ** 0.8 * cancelled, axis=-1)


def determinant_survives(solve: Callable[..., Matrix], magnitudes: Matrix) -> Array:
    """Whether the determinant is more than the rounding in the matrix's entries could make it.

    Each entry is uncertain by a rounding of its magnitude: that of the terms whose sum it is. A
    change E moves the log-det by trace(inverse @ E). Near a singular matrix, the inverse is close
    to an outer product, which two solves find. `solve(b, 1)` solves with the transpose.
    """
    n, eps = magnitudes.shape[-1], float(jnp.finfo(magnitudes.dtype).eps)
    probe = np.random.default_rng(0).normal(size=(n, 1)).astype(magnitudes.dtype)
    right = solve(xp.zeros_like(magnitudes[..., :1]) + probe, 0)
    right = right / xp.max(abs(right), axis=-2, keepdims=True)
    left = solve(right, 1) / xp.sum(right * right, axis=-2, keepdims=True)
    spread = xp.sum((left * magnitudes * xp.swapaxes(right, -1, -2)) ** 2, axis=(-2, -1))
    return xp.logical_not(4 * eps * xp.sqrt(n * spread) >= 1)


def cancels(matrix: np.ndarray, magnitudes: np.ndarray, is_triangular: bool) -> bool:
    """Whether a static matrix that looks regular owes that to what cancellation left over."""
    if is_triangular:
        left, sizes = (np.diagonal(a, 0, -2, -1) for a in (matrix, magnitudes))
        return bool((abs(left) <= 4 * float(jnp.finfo(matrix.dtype).eps) * sizes).any())
    exact = matrix.astype(np.float64)

    def solve(b: np.ndarray, transposed: int) -> np.ndarray:
        return np.linalg.solve(exact.swapaxes(-1, -2) if transposed else exact, b)

    return not determinant_survives(solve, magnitudes).all()


def _times(matrix: Matrix, rhs: Array) -> Array:
    return jnp.matmul(matrix, rhs, precision=lax.Precision.HIGHEST)


def _solve(solver: Callable[[Array], Array], matrix: Matrix, rhs: Array) -> Array:
    """A batch is multiplied by the inverse, since a solve would gather it onto one device."""
    n, columns = rhs.shape[-2:]
    if columns <= n and not may_be_sharded(rhs):
        return solver(rhs)
    return _times(solver(jnp.zeros_like(matrix, rhs.dtype) + jnp.eye(n, dtype=rhs.dtype)), rhs)


def solve_dense(
    matrix: Matrix, rhs: Array, *, certain: bool, magnitudes: Array | None = None
) -> InverseResult:
    """For shapes (..., n, n) and (..., n, k). Each element gets an equal share of the log-det.

    Unless it is `certain`, the matrix is checked, against `magnitudes` if its entries are sums.
    """
    if isinstance(matrix, np.ndarray):
        exact = matrix.astype(np.float64)
        term = -np.linalg.slogdet(exact)[1][..., None, None] / exact.shape[-1]
        return InverseResult(_times(np.linalg.inv(exact).astype(rhs.dtype), rhs), term)
    lu, pivots = jax.scipy.linalg.lu_factor(matrix)
    x = _solve(lambda b: jax.scipy.linalg.lu_solve((lu, pivots), b), matrix, rhs)
    log_pivots = jnp.log(jnp.abs(jnp.diagonal(lu, axis1=-2, axis2=-1)))
    valid: ArrayLike = True
    if not certain:
        lu, sizes = lax.stop_gradient((lu, abs(matrix) if magnitudes is None else magnitudes))
        solve = functools.partial(jax.scipy.linalg.lu_solve, (lu, pivots))
        valid = (pivots_survive(lu) & determinant_survives(solve, sizes))[..., None, None]
    return InverseResult(x, -jnp.mean(log_pivots, -1)[..., None, None], valid=valid)


def solve_triangular(matrix: Matrix, rhs: Array, *, lower: bool, certain: bool) -> InverseResult:
    diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1)[..., None]
    solver = functools.partial(lax.linalg.triangular_solve, matrix, left_side=True, lower=lower)
    x = _solve(solver, matrix, rhs)
    valid = certain or jnp.all(diagonal != 0, -2, keepdims=True)
    return InverseResult(x, -jnp.log(jnp.abs(diagonal)), valid=valid)


def mixed(info: ElementInfo) -> ElementInfo:
    """Share the info evenly along the last axis but one."""
    terms, inside = info
    terms = None if terms is None else jnp.mean(terms, -2, keepdims=True)
    return ElementInfo(terms, None if inside is None else jnp.all(inside, -2, keepdims=True))
