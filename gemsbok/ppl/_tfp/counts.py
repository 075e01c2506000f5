"""Densities of counts and of their rates and chances, in forms that float32 can bear.

The usual formulas are small differences of log-gammas as large as the counts and concentrations.
These are built from Poisson masses that are measured from their peaks, so no term is that large.
"""

import jax.numpy as jnp
from jax import Array, lax

from gemsbok.ppl._tfp.corrections.families import log_peak, log_poisson
from gemsbok.ppl._tfp.log_arithmetic import log


def log_negative_binomial(count: Array, shape: Array, odds: Array) -> Array:
    """The mass of a Poisson count whose rate is `odds` times a standard gamma of that shape."""
    log_rest, total = -jnp.log1p(odds), count + shape
    log_share = log(odds) + log_rest
    rest, log_total = total / (1 + odds), jnp.log(total)
    ours = log_poisson(count, rest * odds, log_total + log_share)
    theirs = log_poisson(shape, rest, log_total + log_rest)
    terms = ours + theirs - log_peak(total) - jnp.log1p(count / shape)
    # A zero has a short exact form, which also has the true gradient at odds of zero.
    return jnp.where(count == 0, shape * log_rest, terms)


def log_dirichlet_multinomial(counts: Array, concentration: Array) -> Array:
    """The mass of counts along the last axis. A class whose concentration is zero must be empty.

    They are independent negative binomial counts given their total, whatever the odds are.
    """
    total, weight, is_absent = counts.sum(-1), concentration.sum(-1), concentration == 0
    odds = lax.stop_gradient(total / weight)
    each = log_negative_binomial(counts, jnp.where(is_absent, 1, concentration), odds[..., None])
    return jnp.where(is_absent, 0, each).sum(-1) - log_negative_binomial(total, weight, odds)


def log_gamma(x: Array, shape: Array, rate: Array) -> Array:
    """The gamma density at a positive number."""
    return log_poisson(shape, rate * x, jnp.log(rate) + jnp.log(x)) + jnp.log(shape) - jnp.log(x)


def log_beta(x: Array, a: Array, b: Array) -> Array:
    """The beta density inside the unit interval, as two gammas given their sum."""
    total = a + b
    return log_gamma(x, a, total) + log_gamma(1 - x, b, total) - log_peak(total) - jnp.log(total)


def log_dirichlet(x: Array, concentration: Array) -> Array:
    """The Dirichlet density at positive shares, as gammas given their sum."""
    total = concentration.sum(-1)
    return log_gamma(x, concentration, total[..., None]).sum(-1) - log_peak(total) - jnp.log(total)
