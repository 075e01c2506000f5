"""Probabilities of intervals, accurate far into either tail."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import betaln, erf, gammaln, log_ndtr, xlogy

from gemsbok.ppl._density.scores import Span, log_difference
from gemsbok.ppl._families import support_of
from gemsbok.ppl._tfp import tfd, tfp

# The logs of P(X <= x) and of P(X > x)
Tails = tuple[Any, Any]
_TERMS = 60


def has_tails(distribution: Any) -> bool:
    if hasattr(distribution, "log_tails"):
        return distribution.log_tails is not None
    if _family(distribution) in _TAILS:
        return True
    if isinstance(distribution, tfd.TransformedDistribution):
        return has_tails(distribution.distribution) and distribution.bijector._is_scalar
    return _defines(distribution, "_cdf", "_log_cdf")


def log_mass(distribution: Any, span: Span) -> Any:
    """The log-probability that a scalar distribution falls in a span."""
    support = support_of(distribution)
    low, high = span.low, span.high
    if support.is_whole:
        first, high = span.whole_ends()
        low = None if first is None else first - 1

    def tails(x: Any) -> Tails:
        x = jnp.asarray(x, jnp.result_type(distribution.dtype, float))
        least = -np.inf if support.low is None else support.low - support.is_whole
        under, over = x <= least, x >= (np.inf if support.high is None else support.high)
        point = jnp.asarray(support.point(), x.dtype)
        lower, upper = _tails(distribution, jnp.where(under | over, point, x))
        lower = jnp.where(under, -np.inf, jnp.where(over, 0, lower))
        return lower, jnp.where(under, 0, jnp.where(over, -np.inf, upper))

    if low is None or high is None:
        return 0.0 if low is high else tails(high)[0] if low is None else tails(low)[1]
    (to_low, past_low), (to_high, past_high) = tails(low), tails(high)
    in_upper_half = to_low > -np.log(2)
    larger = jnp.where(in_upper_half, past_low, to_high)
    return log_difference(larger, jnp.where(in_upper_half, past_high, to_low))


def _family(distribution: Any) -> str:
    return type(distribution).__name__.lstrip("_")


def _defines(distribution: Any, *methods: str) -> bool:
    cls = type(distribution)
    return any(getattr(cls, m, None) is not getattr(tfd.Distribution, m, None) for m in methods)


def _tails(d: Any, x: Any) -> Tails:
    if hasattr(d, "log_tails"):
        return d.log_tails(x)
    if rule := _TAILS.get(_family(d)):
        return rule(d, x)
    if isinstance(d, tfd.TransformedDistribution):
        lower, upper = _tails(d.distribution, d.bijector.inverse(jnp.copy(x)))
        rising = d.bijector._internal_is_increasing()
        return jnp.where(rising, lower, upper), jnp.where(rising, upper, lower)
    lower, upper = d.log_cdf(x), d.log_survival_function(x)
    if _defines(d, "_survival_function", "_log_survival_function"):
        return lower, upper
    # TFP took this from 1 - cdf. Where rounding is all that is left of it, we don't know.
    return lower, jnp.where(upper < np.log(1e3 * jnp.finfo(x.dtype).eps), np.nan, upper)


def _log(probability: Any) -> Any:
    return jnp.where(
        probability == 0, -np.inf, jnp.log(jnp.where(probability == 0, 1, probability))
    )


def _from_upper(upper: Any) -> Tails:
    return log_difference(0.0, upper), upper


def _gamma(a: Any, x: Any) -> Tails:
    """Where a tail is too small for a float, its expansion gives the log directly."""
    a, x = jnp.broadcast_arrays(jnp.asarray(a, x.dtype), x)
    lower, upper = lax.igamma(a, x), lax.igammac(a, x)
    least = 1e8 * jnp.finfo(x.dtype).tiny
    front = xlogy(a, x) - x - gammaln(a)
    small, large = jnp.where(lower < least, x, 0), jnp.where(upper < least, x, 2 * a + 40)

    def one_term(n: Any, sums: Any) -> Any:
        n = (_TERMS - n).astype(x.dtype)  # both are summed from their far end
        return 1 + sums[0] * small / (a + n), large + 2 * n - 1 - a - n * (n - a) / sums[1]

    series, fraction = lax.fori_loop(0, _TERMS, one_term, (1 + 0 * x, large + 2 * _TERMS + 1 - a))
    return (
        jnp.where(lower < least, front + jnp.log(series / a), _log(jnp.maximum(lower, least))),
        jnp.where(upper < least, front - jnp.log(fraction), _log(jnp.maximum(upper, least))),
    )


def _beta(a: Any, b: Any, x: Any, rest: Any) -> Tails:
    a, b, x, rest = jnp.broadcast_arrays(*(jnp.asarray(v, rest.dtype) for v in (a, b, x, rest)))
    lower, upper = tfp.math.betainc(a, b, x), tfp.math.betainc(b, a, rest)
    return _log_beta(lower, a, b, x), _log_beta(upper, b, a, rest)


def _log_beta(value: Any, a: Any, b: Any, x: Any) -> Any:
    """The log of an incomplete beta function, found anew where its value is too small."""
    is_tiny = (value < 1e8 * jnp.finfo(value.dtype).tiny) & (x > 0)
    x = jnp.where(is_tiny, x, 0.5 * a / (a + b))

    def two_terms(index: Any, tail: Any) -> Any:
        m = (_TERMS - 1 - index).astype(x.dtype)
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / tail)

    fraction = lax.fori_loop(0, _TERMS, two_terms, jnp.ones_like(x))
    direct = a * jnp.log(x) + b * jnp.log1p(-x) - betaln(a, b) - jnp.log(a * fraction)
    return jnp.where(is_tiny, direct, _log(jnp.where(is_tiny, 1, value)))


def _symmetric(lower: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Tails]:
    return lambda d, x: (lower(d, (x - d.loc) / d.scale), lower(d, (d.loc - x) / d.scale))


def _student(d: Any, z: Any) -> Any:
    twice = 2 * tfd.StudentT(d.df, 0 * z, 1 + 0 * z).cdf(z)
    return _log_beta(twice, d.df / 2, 0.5, d.df / (d.df + z * z)) - np.log(2)


def _halved(lower: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Tails]:
    return lambda d, x: _from_upper(np.log(2) + lower(d, (d.loc - x) / d.scale))


def _cauchy(d: Any, z: Any) -> Any:
    return jnp.log(jnp.arctan2(1, -z) / np.pi)


def _gumbel(d: Any, x: Any) -> Tails:
    z = (x - d.loc) / d.scale
    return -jnp.exp(-z), jnp.where(z > 40, -z, log_difference(0.0, -jnp.exp(-jnp.minimum(z, 40))))


def _rate(d: Any, name: str = "rate") -> Any:
    given = getattr(d, name)
    return jnp.exp(getattr(d, f"log_{name}")) if given is None else given


def _truncated(d: Any, x: Any) -> Tails:
    whole = (tfd.Normal if _family(d) == "TruncatedNormal" else tfd.Cauchy)(d.loc, d.scale)
    total = log_mass(whole, Span(d.low, d.high))
    return log_mass(whole, Span(d.low, x)) - total, log_mass(whole, Span(x, d.high)) - total


def _triangular(d: Any, x: Any) -> Tails:
    mirrored = tfd.Triangular(-d.high, -d.low, -d.peak)
    return _log(d.cdf(x)), _log(mirrored.cdf(-x))


_TAILS: dict[str, Callable[[Any, Any], Tails]] = {
    "Beta": lambda d, x: _beta(d.concentration1, d.concentration0, x, 1 - x),
    "Binomial": lambda d, x: _beta(d.total_count - x, x + 1, 1 - (p := d.probs_parameter()), p),
    "Cauchy": _symmetric(_cauchy),
    "Chi": lambda d, x: _gamma(d.df / 2, x * x / 2),
    "Chi2": lambda d, x: _gamma(d.df / 2, x / 2),
    "ExpGamma": lambda d, x: _gamma(d.concentration, jnp.exp(x) * _rate(d)),
    "Exponential": lambda d, x: _from_upper(-d.rate * x),
    "Gamma": lambda d, x: _gamma(d.concentration, x * _rate(d)),
    "Geometric": lambda d, x: _from_upper((x + 1) * jnp.log1p(-d.probs_parameter())),
    "Gumbel": _gumbel,
    "HalfCauchy": _halved(_cauchy),
    "HalfNormal": lambda d, x: (
        jnp.log(erf(x / d.scale / np.sqrt(2))),
        np.log(2) + log_ndtr(-x / d.scale),
    ),
    "HalfStudentT": _halved(_student),
    "InverseGamma": lambda d, x: _gamma(d.concentration, d.scale / x)[::-1],
    "NegativeBinomial": lambda d, x: _beta(d.total_count, x + 1, 1 - (p := d.probs_parameter()), p),
    "Normal": _symmetric(lambda d, z: log_ndtr(z)),
    "Pareto": lambda d, x: _from_upper(d.concentration * jnp.log(d.scale / x)),
    "Poisson": lambda d, x: _gamma(x + 1, d.rate_parameter() + 0 * x)[::-1],
    "StudentT": _symmetric(_student),
    "Triangular": _triangular,
    "TruncatedCauchy": _truncated,
    "TruncatedNormal": _truncated,
    "Uniform": lambda d, x: (_log((x - d.low) / d.range()), _log((d.high - x) / d.range())),
    "Weibull": lambda d, x: _from_upper(-((x / d.scale) ** d.concentration)),
}
