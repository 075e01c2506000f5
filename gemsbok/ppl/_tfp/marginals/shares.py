"""Shares of a whole. The missing classes are merged into one, which has whatever is left."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy

from gemsbok.ppl._tfp.corrections.families import is_given, log_shares
from gemsbok.ppl._tfp.counts import log_dirichlet_multinomial
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.log_arithmetic import log_sum
from gemsbok.ppl._tfp.marginals.table import Marginals, Seen
from gemsbok.ppl._tfp.support_table import parameter, support_of


def _merged(weights: Array, seen: Seen) -> Array:
    """The weights of the seen classes, zero for the others, and then the sum of those."""
    rest = jnp.where(seen, 0, weights).sum(-1, keepdims=True)
    return jnp.concatenate([jnp.where(seen, weights, 0), rest], -1)


def _with_rest(x: Array, total: Array | int) -> Array:
    return jnp.concatenate([x, (total - x.sum(-1))[..., None]], -1)


def _dirichlet_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    is_whole, rest = seen.all(-1), 1 - x.sum(-1)
    fits_with_gaps = (x >= 0).all(-1) & (rest >= -4 * jnp.finfo(x.dtype).eps)
    is_possible = jnp.where(is_whole, support_of(d).contains(x, 1), fits_with_gaps)
    counts = jnp.concatenate([seen, ~is_whole[..., None]], -1) & is_possible[..., None]
    shares = jnp.where(counts, jnp.maximum(_with_rest(x, 1), 0), 1)
    weights = jnp.where(counts, _merged(d.concentration, seen), 1)
    terms = jnp.sum(xlogy(weights - 1, shares) - gammaln(weights), -1)
    return jnp.where(is_possible, terms + gammaln(d.concentration.sum(-1)), -np.inf)


def _missing_shares(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    """How the missing classes split their part, which is independent of the seen ones."""
    logs = jax.random.loggamma(key, d.concentration, x.shape, x.dtype)
    return jax.nn.softmax(logs, where=~seen)


def _dirichlet_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    return jnp.maximum(1 - x.sum(-1, keepdims=True), 0) * _missing_shares(d, x, seen, key)


def _multinomial_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    if is_given(d, "probs"):
        merged = type(d)(d.total_count, probs=_merged(parameter(d, "probs"), seen))
    else:
        rest = log_sum(jnp.moveaxis(jnp.where(seen, -np.inf, d.logits), -1, 0))
        logits = jnp.concatenate([jnp.where(seen, d.logits, -np.inf), rest[..., None]], -1)
        merged = type(d)(d.total_count, logits=logits)
    return merged.log_prob(_with_rest(x, d.total_count))


def _deal_the_rest(d: Distribution, x: Array, shares: Array, key: Array) -> Array:
    return jax.random.multinomial(key, d.total_count - x.sum(-1), shares, dtype=x.dtype)


def _multinomial_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    logs = jnp.broadcast_to(log_shares(d), x.shape)
    return _deal_the_rest(d, x, jax.nn.softmax(logs, where=~seen & (logs > -np.inf)), key)


def _compound_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    counts = _with_rest(x, d.total_count)
    are_counts = jnp.all((counts >= 0) & (counts == jnp.round(counts)), -1)
    is_possible = are_counts & (~seen.all(-1) | (counts[..., -1] == 0))
    counts = jnp.where(is_possible[..., None], counts, 0)
    terms = log_dirichlet_multinomial(counts, _merged(d.concentration, seen))
    return jnp.where(is_possible, terms, -np.inf)


def _compound_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    first, second = jax.random.split(key)
    return _deal_the_rest(d, x, _missing_shares(d, x, seen, first), second)


RULES = {
    "Dirichlet": Marginals(_dirichlet_log_prob, _dirichlet_draw),
    "DirichletMultinomial": Marginals(_compound_log_prob, _compound_draw),
    "Multinomial": Marginals(_multinomial_log_prob, _multinomial_draw),
}
