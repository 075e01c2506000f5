"""Add up rows by group, and hand each row something of its group's."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok.ppl._density.normals.indices import ByRow, pick


def by_row(factors: Array, array: Array) -> Array:
    """A vector or a matrix, with each row times its factor, or all times one."""
    return array * (factors[:, None] if factors.ndim and array.ndim == 2 else factors)


def group_sums(z: ByRow, x: ByRow, groups: ByRow, count: int) -> Array:
    """For each group, the sum of z x over its rows. A factor that all rows share is taken out."""
    z, x = jnp.asarray(z), jnp.asarray(x)
    if z.ndim == 0:
        return (
            z * x * _sizes(groups, count).astype(x.dtype)
            if x.ndim == 0
            else z * _added(x, groups, count)
        )
    return x * _added(z, groups, count) if x.ndim == 0 else _added(by_row(z, x), groups, count)


def _added(x: Array, groups: ByRow, count: int) -> Array:
    sums = jnp.zeros((count, *x.shape[1:]), x.dtype).at[jnp.broadcast_to(groups, len(x))]
    return sums.add(x, mode="promise_in_bounds", wrap_negative_indices=False)


def _sizes(groups: ByRow, count: int) -> ByRow:
    if isinstance(groups, np.ndarray):
        return np.bincount(groups, minlength=count)
    return _added(jnp.ones(len(groups), np.int32), groups, count)


def from_groups(z: Array, weights: ByRow, groups: ByRow) -> Array:
    """For each row, z times the weight of its group."""
    return pick(z * weights, groups) if z.ndim == 0 else by_row(z, pick(weights, groups))
