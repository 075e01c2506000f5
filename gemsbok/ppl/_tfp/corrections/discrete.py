"""Masses of discrete families, with true gradients at a probability of 0 or 1 and a rate of 0."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from gemsbok.ppl._tfp.corrections.continuous import LOG_ROOT_TWO_PI
from gemsbok.ppl._tfp.load import Distribution, tfp
from gemsbok.ppl._tfp.log_arithmetic import log, log_complement, times_log
from gemsbok.ppl._tfp.support_table import parameter


def is_given(d: Distribution, name: str) -> bool:
    return d.parameters.get(name) is not None


def log_chances(d: Distribution) -> tuple[Array, Array]:
    """The log-probabilities of a success and of a failure."""
    if is_given(d, "probs"):
        probs = parameter(d, "probs")
        return log(probs), log_complement(probs)
    return jax.nn.log_sigmoid(d.logits), jax.nn.log_sigmoid(-d.logits)


def log_shares(d: Distribution) -> Array:
    """The log-probabilities of the classes, normalised as when they are sampled."""
    if is_given(d, "probs"):
        probs = parameter(d, "probs")
        return log(probs) - jnp.log(probs.sum(-1, keepdims=True))
    return jax.nn.log_softmax(d.logits)


def _bernoulli(d: Distribution, value: Array) -> Array | None:
    return jnp.where(value != 0, *log_chances(d)) if is_given(d, "probs") else None


def _categorical(d: Distribution, value: Array) -> Array | None:
    if not is_given(d, "probs"):
        return None
    logs = log_shares(d)
    return jnp.where(value[..., None] == jnp.arange(logs.shape[-1]), logs, 0).sum(-1)


def _one_hot(d: Distribution, value: Array) -> Array:
    return jnp.where(value != 0, log_shares(d), 0).sum(-1)


def _geometric(d: Distribution, value: Array) -> Array:
    success, failure = log_chances(d)
    return times_log(value, failure) + success


def _is_single_precision(value: Array) -> bool:
    return bool(jnp.finfo(value.dtype).bits < 64)


def _log_peak(count: Array) -> Array:
    """The log-probability of a count under the Poisson with that mean, by Stirling's series."""
    is_small = count < 4
    small, z = jnp.where(is_small, count, 1), jnp.where(is_small, count + 4, count)
    series = (1 / 12 + (-1 / 360 + 1 / (1260 * z * z)) / (z * z)) / z
    rising = (small + 1) * (small + 2) * (small + 3) * (small + 4)
    # For a small count the series is taken four places on, and brought back.
    back = jnp.log(jnp.where(small > 0, small, 1) ** small * rising) + 4 - z * jnp.log(z)
    return jnp.where(is_small, back, 0) - 0.5 * jnp.log(z) - LOG_ROOT_TWO_PI - series


def _log_poisson(count: Array, rate: Array, log_rate: Array) -> Array:
    """The usual formula is a small difference of terms as large as the count, which float32 loses.

    This one measures from the peak, so its terms are only as large as `count - rate`.
    """
    gap, positive = rate - count, jnp.where(count > 0, count, 1)
    is_near = jnp.abs(gap) < count / 2
    near = jnp.log1p(jnp.where(is_near, gap, 0) / positive)
    log_ratio = jnp.where(is_near, near, log_rate - jnp.log(positive))
    return times_log(count, log_ratio) - gap + jnp.where(count == 0, 0, _log_peak(count))


def _poisson(d: Distribution, value: Array) -> Array:
    if is_given(d, "rate"):
        rate = parameter(d, "rate")
        log_rate = log(rate)
    else:
        rate, log_rate = jnp.exp(d.log_rate), d.log_rate
    if _is_single_precision(value):
        return _log_poisson(value, rate, log_rate)
    return times_log(value, log_rate) - rate - gammaln(value + 1)


def _share_of(total: Array, count: Array, log_share: Array, share: Array) -> Array:
    """Counts with a fixed total are independent Poisson counts, given that total."""
    return _log_poisson(count, total * share, log(total) + log_share)


def _binomial(d: Distribution, value: Array) -> Array:
    total, (success, failure) = d.total_count, log_chances(d)
    rest = total - value
    if not _is_single_precision(value):
        ways = -tfp.math.lbeta(1 + value, 1 + rest) - jnp.log1p(total)
        return ways + times_log(value, success) + times_log(rest, failure)
    if is_given(d, "probs"):
        p, q = parameter(d, "probs"), 1 - parameter(d, "probs")
    else:
        p, q = jax.nn.sigmoid(d.logits), jax.nn.sigmoid(-d.logits)
    both = _share_of(total, value, success, p) + _share_of(total, rest, failure, q)
    return both - jnp.where(total == 0, 0, _log_peak(total))


def _multinomial(d: Distribution, value: Array) -> Array:
    total, logs = d.total_count, log_shares(d)
    if not _is_single_precision(value):
        return gammaln(total + 1) + jnp.sum(times_log(value, logs) - gammaln(value + 1), -1)
    probs = parameter(d, "probs") if is_given(d, "probs") else jax.nn.softmax(d.logits)
    each = _share_of(total[..., None], value, logs, probs / probs.sum(-1, keepdims=True))
    return each.sum(-1) - jnp.where(total == 0, 0, _log_peak(total))


def _negative_binomial(d: Distribution, value: Array) -> Array:
    failures, (success, failure) = d.total_count, log_chances(d)
    ways = -tfp.math.lbeta(1 + value, failures) - jnp.log(failures + value)
    return ways + times_log(value, success) + times_log(failures, failure)


def _finite(d: Distribution, value: Array) -> Array:
    outcomes = parameter(d, "outcomes")
    after = jnp.minimum(jnp.searchsorted(outcomes, value), len(outcomes) - 1)
    before = jnp.maximum(after - 1, 0)
    is_after = d._is_equal_or_close(value, outcomes[after])
    is_before = d._is_equal_or_close(value, outcomes[before]) & (value != outcomes[after])
    place = jnp.where(is_before, before, after)
    terms = jnp.where(place[..., None] == jnp.arange(len(outcomes)), log_shares(d), 0).sum(-1)
    return jnp.where(is_before | is_after, terms, -np.inf)


DENSITIES: dict[str, Callable[[Distribution, Array], Array | None]] = {
    "Bernoulli": _bernoulli,
    "Binomial": _binomial,
    "Categorical": _categorical,
    "FiniteDiscrete": _finite,
    "Geometric": _geometric,
    "Multinomial": _multinomial,
    "NegativeBinomial": _negative_binomial,
    "OneHotCategorical": _one_hot,
    "Poisson": _poisson,
}
