"""Score a distribution's value a part at a time, looking through Independent and Sample."""

import jax.numpy as jnp
from jax import Array

from gemsbok._jaxpr import select
from gemsbok.ppl._tfp.distributions import log_prob
from gemsbok.ppl._tfp.load import Distribution, tfd
from gemsbok.ppl._tfp.support_table import support_of


def joint_rank(d: Distribution) -> int:
    """How many of a value's last axes can't be scored apart."""
    return joint_rank(d.distribution) if _is_product(d) else len(d.event_shape)


def finest_terms(d: Distribution, value: Array, keep: Array | None = None) -> Array:
    """One term for each independent part. Where `keep`, of the same shape, is false it is zero."""
    if isinstance(d, tfd.Sample):
        first = value.ndim - len(d.event_shape)
        axes = tuple(range(first, value.ndim - len(d.distribution.event_shape)))
        front = tuple(range(len(axes)))
        moved = None if keep is None else jnp.moveaxis(keep, axes, front)
        terms = finest_terms(d.distribution, jnp.moveaxis(value, axes, front), moved)
        return jnp.moveaxis(terms, front, axes)
    if _is_product(d):
        return finest_terms(d.distribution, value, keep)
    if keep is None:
        return log_prob(d, value)
    point = jnp.broadcast_to(support_of(d).point(), value.shape).astype(value.dtype)
    return jnp.where(keep, log_prob(d, select(keep, value, point)), 0)


def _is_product(d: Distribution) -> bool:
    return isinstance(d, tfd.Independent | tfd.Sample)
