"""Normal and Student t vectors, whose marginals keep the rows of the scale that were seen.

A missing entry is replaced by a standard normal one of its own, at zero. Every event then has the
same size, whatever its gaps are.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from gemsbok.ppl._tfp.corrections.families import LOG_ROOT_TWO_PI
from gemsbok.ppl._tfp.distributions import adopt
from gemsbok.ppl._tfp.load import Distribution, tfp
from gemsbok.ppl._tfp.marginals.table import (
    Marginals,
    Seen,
    completed,
    fresh_like,
    log_prob_of_seen,
)


class _SeenBlock(NamedTuple):
    """The Cholesky factor of the covariance of the seen entries, where the whole is F F'."""

    scale: Array  # F
    factor: Array
    seen: Seen

    @classmethod
    def of(cls, d: Distribution, seen: Seen) -> "_SeenBlock":
        scale = d.scale.to_dense()
        if not isinstance(seen, np.ndarray) or math.prod(scale.shape[:-2]) > 1:
            return cls(scale, _factor(scale, seen), seen)
        # Rows with the same gaps share one factorisation.
        scale, rows = scale.reshape(scale.shape[-2:]), seen.reshape(-1, seen.shape[-1])
        patterns, which = np.unique(rows, axis=0, return_inverse=True)
        factors = _factor(scale, patterns)
        factor = factors[0] if len(patterns) == 1 else factors[which.reshape(seen.shape[:-1])]
        return cls(scale, factor, seen)

    @property
    def log_det(self) -> Array:
        return jnp.log(jnp.abs(jnp.linalg.diagonal(self.factor))).sum(-1)

    def whitened(self, residual: Array) -> Array:
        return self._solved(jnp.where(self.seen, residual, 0), "N")

    def regressed(self, residual: Array) -> Array:
        """The mean of all the residuals, given the seen ones."""
        weights = jnp.where(self.seen, self._solved(self.whitened(residual), "T"), 0)
        return _times(self.scale, _times(self.scale.mT, weights))

    def _solved(self, rows: Array, trans: str) -> Array:
        if self.factor.ndim > 2:
            return solve_triangular(self.factor, rows[..., None], trans, lower=True)[..., 0]
        columns = rows.reshape(-1, rows.shape[-1]).T
        return solve_triangular(self.factor, columns, trans, lower=True).T.reshape(rows.shape)


def _factor(scale: Array, seen: Seen) -> Array:
    kept = jnp.where(seen[..., None], scale, 0)
    own = jnp.where(seen[..., None], 0, jnp.eye(seen.shape[-1], dtype=scale.dtype))
    if scale.dtype == jnp.float64:
        return jnp.linalg.cholesky(kept @ kept.mT + own)
    # Forming the covariance halves the digits, which a narrower float can't spare.
    return jnp.linalg.qr(jnp.concatenate(jnp.broadcast_arrays(kept, own), -1).mT, mode="r").mT


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrix, vector)


def _centred(d: Distribution, x: Array) -> Array:
    return x if d.loc is None else x - d.loc


def _count(seen: Seen, x: Array) -> Array:
    return jnp.asarray(seen.sum(-1), x.dtype)


def _normal_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    if hasattr(d.scale, "diag"):
        scale = jnp.where(seen, d.scale.diag, 1)
        z, log_det = jnp.where(seen, _centred(d, x), 0) / scale, jnp.log(jnp.abs(scale)).sum(-1)
    else:
        block = _SeenBlock.of(d, seen)
        z, log_det = block.whitened(_centred(d, x)), block.log_det
    return -0.5 * jnp.sum(z**2, -1) - log_det - _count(seen, x) * LOG_ROOT_TWO_PI


def _normal_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    """By Matheron's rule: a fresh draw, moved by the regression on what it misses the data by."""
    fresh = fresh_like(d, x, key)
    if hasattr(d.scale, "diag"):
        return fresh
    return fresh + _SeenBlock.of(d, seen).regressed(x - fresh)


def _t_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    block, half = _SeenBlock.of(d, seen), _count(seen, x) / 2
    distance = jnp.sum(block.whitened(_centred(d, x)) ** 2, -1)
    constant = tfp.math.log_gamma_difference(half, d.df / 2) + half * jnp.log(d.df * np.pi)
    return -(d.df / 2 + half) * jnp.log1p(distance / d.df) - block.log_det - constant


def _t_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    """Draw the precision that the entries share, given the seen ones. Then they are normal."""
    block, residual, (first, second) = _SeenBlock.of(d, seen), _centred(d, x), jax.random.split(key)
    distance = jnp.sum(block.whitened(residual) ** 2, -1)
    squares = jax.random.chisquare(first, d.df + _count(seen, x), distance.shape, x.dtype)
    noise = _times(block.scale, jax.random.normal(second, x.shape, x.dtype))
    fresh = noise * jnp.sqrt((d.df + distance) / squares)[..., None]
    return d.loc + fresh + block.regressed(residual - fresh)


def _low_rank_solve(d: Distribution, residual: Array, seen: Seen) -> tuple[Array, Array]:
    """By Woodbury's identity, the seen block's inverse times a residual, and half its log-det."""
    diagonal = jnp.where(seen, d.cov_diag_factor, 1)
    loadings = jnp.where(seen[..., None], d.cov_perturb_factor, 0)
    weighted = loadings / diagonal[..., None]
    inner = jnp.linalg.cholesky(
        jnp.eye(loadings.shape[-1], dtype=residual.dtype) + loadings.mT @ weighted
    )
    factors = jax.scipy.linalg.cho_solve((inner, True), _times(weighted.mT, residual)[..., None])
    log_det = jnp.log(diagonal).sum(-1) / 2 + jnp.log(jnp.linalg.diagonal(inner)).sum(-1)
    return (residual - _times(loadings, factors[..., 0])) / diagonal, log_det


def _low_rank_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    residual = jnp.where(seen, _centred(d, x), 0)
    weights, log_det = _low_rank_solve(d, residual, seen)
    return -0.5 * jnp.sum(residual * weights, -1) - log_det - _count(seen, x) * LOG_ROOT_TWO_PI


def _low_rank_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    fresh, loadings = fresh_like(d, x, key), d.cov_perturb_factor
    weights, _ = _low_rank_solve(d, jnp.where(seen, x - fresh, 0), seen)
    return fresh + _times(loadings, _times(loadings.mT, weights))


_PROCESS = Marginals(
    lambda d, *given: log_prob_of_seen(adopt(d.get_marginal_distribution()), *given),
    lambda d, *given: completed(adopt(d.get_marginal_distribution()), *given),
)

RULES = {
    "GaussianProcess": _PROCESS,
    "MultivariateNormalDiagPlusLowRankCovariance": Marginals(_low_rank_log_prob, _low_rank_draw),
    "MultivariateNormalLinearOperator": Marginals(_normal_log_prob, _normal_draw),
    "MultivariateStudentTLinearOperator": Marginals(_t_log_prob, _t_draw),
    "StudentTProcess": _PROCESS,
}
