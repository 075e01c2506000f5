"""Densities of the distributions that are made of others."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._tfp import transformed
from gemsbok.ppl._tfp.corrections import tails
from gemsbok.ppl._tfp.load import Distribution, constructor_arguments
from gemsbok.ppl._tfp.log_arithmetic import log, log_sum
from gemsbok.ppl._tfp.support import Measure, Support
from gemsbok.ppl._tfp.support_table import event_ndims, support_of
from gemsbok.ppl._tfp.wrapper_supports import mixtures
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, over_events, per_event, wraps
from gemsbok.ppl._tfp.wrapper_supports.composites import has_listed_blocks, split_blocks


def _mixture(d: Distribution, value: Array) -> Array:
    return weighted_sum(d, value, mixtures.component_terms(d, value))


def weighted_sum(d: Distribution, value: Array, terms: Array) -> Array:
    """A mixture's log-density, from those of its components along a first axis."""
    weights, log_weights = mixtures.component_weights(d, value)
    if terms.ndim < weights.ndim:  # only the weights have the first axes of the batch
        terms = jnp.expand_dims(terms, tuple(range(1, 1 + weights.ndim - terms.ndim)))
    if support_of(d).measure is Measure.MIXED:
        # Beside a mass, a density is nothing.
        dims = per_event(d, mixtures.ask_components(d, Support.counted, in_full(d, value)))
        is_possible = (terms > -np.inf) & (weights > 0)
        fewest = jnp.where(is_possible, dims, dims.max(0)).min(0)
        terms = jnp.where(dims > fewest, -np.inf, terms)
    if log_weights is not None:
        return log_sum(log_weights + terms)
    # The weights stay out of the logs, so that one of zero has its true gradient.
    top = lax.stop_gradient(jnp.where(weights > 0, terms, -np.inf).max(0))
    shift = jnp.where(jnp.isfinite(top), top, 0)
    excess = terms - shift
    excess = jnp.where((weights == 0) & (excess > 60), 60, excess)
    return log(jnp.sum(weights * jnp.exp(excess), 0)) + shift


def _inflated(d: Distribution, value: Array) -> Array:
    """TFP takes any wrapper for continuous, and drops its mass at the point."""
    inner, is_there = d.distribution, d._almost_inflated_loc(value)
    base = support_of(inner)
    is_outweighed = is_there & base.counted(value)
    if base.measure is not Measure.DISCRETE:  # its density there may be infinite
        value = jnp.where(is_outweighed, jnp.asarray(base.point(), value.dtype), value)
    own, rest = mixtures.inflation(d)
    terms = jnp.where(is_outweighed, -np.inf, inner.log_prob(value))
    if d.inflated_loc_probs is None:
        return log_sum([jnp.where(is_there, own, -np.inf), rest + terms])
    chance = d.inflated_loc_probs
    both = chance + (1 - chance) * jnp.exp(jnp.where(is_there, terms, 0))
    there = jnp.where(both == 0, terms, log(both))
    return jnp.where(is_there, there, rest + terms)


def _hidden_markov(d: Distribution, value: Array, mask: Array | None = None) -> Array:
    """The forward algorithm. TFP's sums give a NaN gradient where a state can't be reached."""
    emissions = d.observation_distribution
    if (mask := d._get_mask(mask)) is not None:
        point = jnp.asarray(support_of(emissions).point(), value.dtype)
        one = point[(0,) * max(point.ndim - event_ndims(emissions), 0)]
        value = jnp.where(over_events(emissions, mask), one, value)
    return filtered_states(d, d._observation_log_probs(value, mask)).log_prob


class FilteredStates(NamedTuple):
    """The log-density of each state together with the data so far."""

    earlier: Array  # for each step but the last
    last: Array
    moves: Array  # the log-probabilities of the transitions out of each earlier step

    @property
    def log_prob(self) -> Array:
        return log_sum(jnp.moveaxis(self.last, -1, 0))


def filtered_states(d: Distribution, seen: Array) -> FilteredStates:
    """From the log-densities of the emissions: steps, then the batch, then the states."""
    count = int(d.transition_distribution.batch_shape[-1])

    def for_each_state(choice: Distribution) -> Array:
        states = jnp.arange(count).reshape(count, *[1] * len(choice.batch_shape))
        return jnp.moveaxis(choice.log_prob(states), 0, -1)

    moves = for_each_state(d.transition_distribution)
    varies = d._time_varying_transition_distribution

    def step(before: Array, now: PyTree) -> tuple[Array, Array]:
        ways = before[..., None] + (now[1] if varies else moves)
        return log_sum(jnp.moveaxis(ways, -2, 0)) + now[0], before

    first = for_each_state(d.initial_distribution) + seen[0]
    shape = np.broadcast_shapes(first.shape, (*d.batch_shape, count))
    each = seen[1:], jnp.moveaxis(moves, -3, 0) if varies else None
    first = jnp.broadcast_to(first, shape).astype(jnp.result_type(first, moves))
    last, earlier = lax.scan(step, first, each)
    by_step = jnp.broadcast_to(moves, (len(earlier), *moves.shape)) if each[1] is None else each[1]
    return FilteredStates(earlier, last, by_step)


def shielded(d: Distribution, keep: Array) -> Distribution:
    """The distribution, with no gradient to the parameters of the batch members that aren't kept.

    Those parameters may be NaN or infinite, and zero times their gradient would be NaN.
    """
    if not hasattr(d, "tfp_class"):
        return d
    try:
        properties = d.parameter_properties()
    except NotImplementedError:
        return d
    arguments, changes = constructor_arguments(d), {}
    for name, value in arguments.items():
        if name not in properties or properties[name].specifies_shape:
            continue
        is_traced = isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)
        is_part = hasattr(value, "log_prob") and not wraps(d, "BatchReshape")
        ndims = properties[name].instance_event_ndims(d) if is_traced or is_part else None
        if ndims is not None:
            marks = jnp.expand_dims(keep, tuple(range(-int(ndims), 0)))
            if is_part:
                changes[name] = shielded(value, marks)
            else:
                changes[name] = jnp.where(marks, value, lax.stop_gradient(value))
    is_same = all(value is arguments[name] for name, value in changes.items())
    return d if is_same else type(d)(**arguments | changes)


def _masked(d: Distribution, value: Array) -> Array:
    """The value's masked entries were replaced with the check of the support."""
    keep = jnp.asarray(d.validity_mask)
    return jnp.where(keep, shielded(d.distribution, keep).log_prob(value), 0)


def _blockwise(d: Distribution, value: Array) -> Array | None:
    if not has_listed_blocks(d):
        return None
    blocks = zip(d.distributions, split_blocks(d, value), strict=True)
    return functools.reduce(jnp.add, [part.log_prob(block) for part, block in blocks])


def _quantized(d: Distribution, value: Array) -> Array:
    if not tails.has_tails(d):
        raise NotImplementedError(
            f"QuantizedDistribution needs the CDF of {d.distribution.name}, and none is known to "
            "be right. Use another distribution inside it."
        )
    return tails.log_between(d, value - 1, value)


DENSITIES: dict[str, Callable[..., Array | None]] = {
    "Blockwise": _blockwise,
    "HiddenMarkovModel": _hidden_markov,
    "Inflated": _inflated,
    "Masked": _masked,
    "Mixture": _mixture,
    "MixtureSameFamily": _mixture,
    "QuantizedDistribution": _quantized,
    "TransformedDistribution": transformed.log_prob,
    "ZeroInflatedNegativeBinomial": _inflated,
}
