"""Masses of counts whose rate or chances are integrated out, in forms that float32 can bear.

The usual formulas are small differences of log-gammas as large as the counts and concentrations.
These are built from Poisson masses that are measured from their peaks, so no term is that large.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from gemsbok.ppl._tfp.corrections.families import is_single_precision, log_peak, log_poisson
from gemsbok.ppl._tfp.log_arithmetic import log, times_log


def log_negative_binomial(count: Array, shape: Array, odds: Array) -> Array:
    """The mass of a Poisson count whose rate is `odds` times a standard gamma of that shape."""
    log_rest, total = -jnp.log1p(odds), count + shape
    log_share = log(odds) + log_rest
    if not is_single_precision(total):
        ways = _log_rising(shape, count) - gammaln(count + 1)
        return ways + times_log(count, log_share) + shape * log_rest
    rest, log_total = total / (1 + odds), jnp.log(total)
    ours = log_poisson(count, rest * odds, log_total + log_share)
    theirs = log_poisson(shape, rest, log_total + log_rest)
    terms = ours + theirs - log_peak(total) - jnp.log1p(count / shape)
    # A zero has a short exact form, which also has the true gradient at odds of zero.
    return jnp.where(count == 0, shape * log_rest, terms)


def _log_rising(start: Array, count: Array) -> Array:
    """log(Gamma(start + count) / Gamma(start)). For a large start, it is by Stirling's series."""
    is_large = start > 1e4
    large, end = jnp.where(is_large, start, 1), start + count
    series = (end - 0.5) * jnp.log1p(count / large) + count * (jnp.log(large) - 1)
    return jnp.where(is_large, series - count / (12 * large * end), gammaln(end) - gammaln(start))


def log_dirichlet_multinomial(counts: Array, concentration: Array) -> Array:
    """The mass of counts along the last axis. A class whose concentration is zero must be empty.

    They are independent negative binomial counts given their total, whatever the odds are.
    """
    total, weight, is_absent = counts.sum(-1), concentration.sum(-1), concentration == 0
    odds = lax.stop_gradient(total / weight)
    each = log_negative_binomial(counts, jnp.where(is_absent, 1, concentration), odds[..., None])
    return jnp.where(is_absent, 0, each).sum(-1) - log_negative_binomial(total, weight, odds)
