"""Distributions that are made of others, whose marginals follow from those of their parts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import xp
from gemsbok.ppl._tfp import bijector_parts
from gemsbok.ppl._tfp.corrections.wrappers import weighted_sum
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.log_arithmetic import log
from gemsbok.ppl._tfp.marginals.table import (
    Marginals,
    NoMarginalError,
    Seen,
    completed,
    log_prob_of_seen,
)
from gemsbok.ppl._tfp.support import Measure
from gemsbok.ppl._tfp.support_table import event_ndims, support_of
from gemsbok.ppl._tfp.wrapper_supports.axes import over_events, repeated_axes, wraps
from gemsbok.ppl._tfp.wrapper_supports.mixtures import component_weights


def _independent_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    joined = event_ndims(d) - event_ndims(d.distribution)
    return log_prob_of_seen(d.distribution, x, seen).sum(tuple(range(-joined, 0)))


def _inner_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    return completed(d.distribution, x, seen, key)


def _repeats_first(d: Distribution, array: Seen) -> Array:
    axes = repeated_axes(d)
    return xp.moveaxis(array, axes, tuple(range(len(axes))))


def _sample_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    terms = log_prob_of_seen(d.distribution, _repeats_first(d, x), _repeats_first(d, seen))
    return terms.sum(tuple(range(len(repeated_axes(d)))))


def _sample_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    whole = completed(d.distribution, _repeats_first(d, x), _repeats_first(d, seen), key)
    return jnp.moveaxis(whole, range(len(repeated_axes(d))), repeated_axes(d))


def _component_terms(d: Distribution, x: Array, seen: Seen) -> Array:
    if support_of(d).measure is Measure.MIXED:
        raise NoMarginalError
    if not wraps(d, "MixtureSameFamily"):
        return jnp.stack([log_prob_of_seen(part, x, seen) for part in d.components])
    given = (xp.expand_dims(array, -1 - event_ndims(d)) for array in (x, seen))
    return jnp.moveaxis(log_prob_of_seen(d.components_distribution, *given), -1, 0)


def _mixture_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    return weighted_sum(d, x, _component_terms(d, x, seen))


def _mixture_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    (first, second), (weights, logs) = jax.random.split(key), component_weights(d, x)
    shares = _component_terms(d, x, seen) + (log(weights) if logs is None else logs)
    if wraps(d, "MixtureSameFamily"):
        axis = -1 - event_ndims(d)
        x, seen = jnp.expand_dims(x, axis), xp.expand_dims(seen, axis)
        each = jnp.moveaxis(completed(d.components_distribution, x, seen, second), axis, 0)
    else:  # only one of them is kept, so they can share a key
        each = jnp.stack([completed(part, x, seen, second) for part in d.components])
    label = over_events(d, jax.random.categorical(first, shares, 0))
    return jnp.take_along_axis(each, label[None], 0)[0]


def _preimage(d: Distribution, y: Array, seen: Seen) -> tuple[Array, Array]:
    """The base's value under an elementwise bijector, and which entries have one."""
    base, bijector = support_of(d.distribution), d.bijector
    if not (base.is_plain and bijector._is_scalar) or bijector_parts.assumes_a_sign(bijector):
        raise NoMarginalError
    point = jnp.broadcast_to(jnp.asarray(base.point(), y.dtype), y.shape)
    harmless = jax.lax.stop_gradient(bijector_parts.forward(bijector, point))
    back = bijector_parts.inverse(bijector, jax.lax.stop_gradient(y))
    tolerance = np.sqrt(jnp.finfo(y.dtype).eps)
    again = bijector_parts.forward(bijector, back)
    is_reached = jnp.isfinite(back) & jnp.isclose(again, y, rtol=tolerance, atol=tolerance)
    return jnp.where(seen & is_reached, y, harmless), is_reached | ~seen


def _transformed_log_prob(d: Distribution, y: Array, seen: Seen) -> Array:
    (y, fits), axes = _preimage(d, y, seen), tuple(range(-event_ndims(d), 0))
    log_slopes = jnp.where(seen, d.bijector.inverse_log_det_jacobian(jnp.copy(y), 0), 0)
    terms = log_prob_of_seen(d.distribution, bijector_parts.inverse(d.bijector, y), seen)
    return jnp.where(fits.all(axes), terms + log_slopes.sum(axes), -np.inf)


def _transformed_draw(d: Distribution, y: Array, seen: Seen, key: Array) -> Array:
    x = bijector_parts.inverse(d.bijector, _preimage(d, y, seen)[0])
    return bijector_parts.forward(d.bijector, completed(d.distribution, x, seen, key))


_MIXTURE = Marginals(_mixture_log_prob, _mixture_draw)

RULES = {
    "BatchBroadcast": Marginals(lambda d, *x: log_prob_of_seen(d.distribution, *x), _inner_draw),
    "Independent": Marginals(_independent_log_prob, _inner_draw),
    "Mixture": _MIXTURE,
    "MixtureSameFamily": _MIXTURE,
    "Sample": Marginals(_sample_log_prob, _sample_draw),
    "TransformedDistribution": Marginals(_transformed_log_prob, _transformed_draw),
}
