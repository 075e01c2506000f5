"""Sums and differences of probabilities, as logs. A zero never makes a gradient NaN."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def log(probability: Array) -> Array:
    """The logarithm, with a gradient of zero where it is -inf."""
    is_zero = probability == 0
    return jnp.where(is_zero, -np.inf, jnp.log(jnp.where(is_zero, 1, probability)))


def log_complement(probability: Array) -> Array:
    """log(1 - probability), with a gradient of zero where it is -inf."""
    is_one = probability == 1
    return jnp.where(is_one, -np.inf, jnp.log1p(-jnp.where(is_one, 0, probability)))


def times_log(count: Array, logarithm: Array) -> Array:
    """A count times a log-probability. What never happened may be impossible."""
    is_impossible = logarithm == -np.inf
    product = count * jnp.where(is_impossible, 0, logarithm)
    return jnp.where(is_impossible & (count != 0), -np.inf, product)


def log_sum(terms: Array | list[Array], *, may_unroll: bool = True) -> Array:
    """logsumexp over the first axis, which may be all -inf."""
    if isinstance(terms, list):
        terms = jnp.stack(jnp.broadcast_arrays(*terms))
    # XLA fuses a few terms that are written out, as it doesn't across a reduction.
    is_few = may_unroll and 0 < len(terms) <= 4
    fixed = lax.stop_gradient(terms)
    top = functools.reduce(jnp.maximum, fixed) if is_few else fixed.max(0)
    shift = jnp.where(jnp.isfinite(top), top, 0)
    if is_few:
        added = functools.reduce(jnp.add, [jnp.exp(x - shift) for x in terms])
    else:
        added = jnp.exp(terms - shift).sum(0)
    return jnp.where(added == 0, -np.inf, jnp.log(jnp.where(added == 0, 1, added)) + shift)


def log_difference(larger: Array | float, smaller: Array | float) -> Array:
    """log(exp(larger) - exp(smaller)), and -inf if nothing is left."""
    empty = larger <= smaller
    gap = jnp.where(empty, -1.0, smaller - jnp.where(empty, 0, larger))
    near, far = jnp.maximum(gap, -1.0), jnp.minimum(gap, -0.5)
    rest = jnp.where(gap > -0.75, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))
    return jnp.where(empty, -np.inf, jnp.where(empty, 0, larger) + rest)
