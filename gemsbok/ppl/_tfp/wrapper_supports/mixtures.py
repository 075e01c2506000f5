"""The supports of mixtures, and the weights and terms of their components."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import always, xp
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.log_arithmetic import log, log_complement
from gemsbok.ppl._tfp.support import Measure, Support, concrete, integer_range
from gemsbok.ppl._tfp.support_table import closest, event_ndims, parameter, sampled, support_of
from gemsbok.ppl._tfp.wrapper_supports.assemble import Question, joint_measure, relayed
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, over_events, per_event, wraps


def _hull(supports: list[Support], d: Distribution) -> Support:
    """A box around several supports. Their own log_probs rule out the gaps."""
    first, measure = supports[0], joint_measure(supports)
    if measure is Measure.MIXED or any(s.shape or s.ignored is not None for s in supports):
        if all(support.is_plain for support in supports):
            return sampled(d, measure, "image")
        if all(support.shape == first.shape not in (None, "other") for support in supports):
            return replace(sampled(d, measure, first.shape), free=first.free)
        is_uneven = len({support.shape for support in supports}) > 1
        return sampled(d, Measure.MIXED if is_uneven and measure is Measure.CONTINUOUS else measure)

    def extreme(bounds: list[Any], pick: Callable[..., Array]) -> Array | None:
        is_bounded = all(bound is not None for bound in bounds)
        return functools.reduce(pick, map(concrete, bounds)) if is_bounded else None

    low = extreme([support.low for support in supports], xp.minimum)
    high = extreme([support.high for support in supports], xp.maximum)
    is_open, is_integer = all(s.is_open for s in supports), all(s.is_integer for s in supports)
    return Support(measure, low, high, is_open, is_integer, example=first.point)


def _one_of(d: Distribution, support: Support, parts: Sequence[Support]) -> Support:
    """A mixture's support, with the point masses of all its components."""
    ndims = event_ndims(d)

    def relay(question: Question, x: Array) -> Array:
        x = in_full(d, x)
        answers = ask_components(d, question, x)
        if question is Support.snapped:  # a component with no point masses hands back the value
            is_same = (answers == x) & ask_components(d, Support.counted, answers, each=True)
            candidates = jnp.moveaxis(jnp.where(is_same, np.nan, answers), 0, -1 - ndims)
            found = closest(candidates, x, -1 - ndims, ndims)
            return jnp.where(jnp.isnan(found), x, found)
        is_possible = (component_terms(d, x) > -np.inf) & (component_weights(d, x)[0] > 0)
        dims = jnp.where(is_possible, per_event(d, answers), math.prod(d.event_shape) + 1)
        return jnp.take_along_axis(answers, over_events(d, dims.argmin(0))[None], 0)[0]

    return relayed(support, parts, relay)


def ask_components(d: Distribution, question: Question, x: Array, *, each: bool = False) -> Array:
    """The answers of a mixture's components, along a first axis. With `each`, x has that axis."""
    if wraps(d, "MixtureSameFamily"):
        axis, base = -1 - event_ndims(d), support_of(d.components_distribution)
        x = jnp.moveaxis(x, 0, axis) if each else jnp.expand_dims(x, axis)
        return jnp.moveaxis(question(base, in_full(d.components_distribution, x)), axis, 0)
    parts = enumerate(d.components)
    return jnp.stack([question(support_of(part), x[i] if each else x) for i, part in parts])


def component_terms(d: Distribution, x: Array) -> Array:
    """The log-density of a value under each of a mixture's components, along a first axis."""
    if wraps(d, "MixtureSameFamily"):
        terms = d.components_distribution.log_prob(jnp.expand_dims(x, -1 - event_ndims(d)))
        return jnp.moveaxis(terms, -1, 0)
    return jnp.stack(jnp.broadcast_arrays(*(part.log_prob(x) for part in d.components)))


def component_weights(d: Distribution, x: Array) -> tuple[Array, Array | None]:
    """A mixture's weights, laid out like `component_terms`. Their logs too, if given as logits."""
    choice = d.mixture_distribution if wraps(d, "MixtureSameFamily") else d.cat

    def laid_out(array: Array) -> Array:
        missing = max(x.ndim - event_ndims(d), len(d.batch_shape)) + 1 - array.ndim
        return jnp.moveaxis(jnp.expand_dims(array, tuple(range(missing))), -1, 0)

    if isinstance(probs := choice.parameters.get("probs"), jax.Array):
        return laid_out(probs / probs.sum(-1, keepdims=True)), None
    logs = laid_out(jax.nn.log_softmax(choice.logits_parameter()))
    return jnp.exp(logs), logs


def _mixture(d: Distribution) -> Support:
    parts = [support_of(part) for part in d.components]
    return _one_of(d, _hull(parts, d), parts)


def _same_family(d: Distribution) -> Support:
    parts = d.components_distribution
    base, axis = support_of(parts), -1 - event_ndims(parts)
    shape = tuple(parts.batch_shape + parts.event_shape)

    def component(index: int) -> Support:
        def take(array: Array) -> Array:
            return xp.take(xp.broadcast_to(concrete(array), shape), index, axis)

        return replace(base.mapped(take), example=lambda: take(base.point()))

    is_uniform = all(bound is None or np.ndim(bound) == 0 for bound in (base.low, base.high))
    hull = _hull([component(i) for i in range(1 if is_uniform else shape[axis])], d)
    return _one_of(d, hull, [base])


def inflation(d: Distribution) -> tuple[Array, Array]:
    """The log-probabilities of an Inflated distribution's own point, and of the rest."""
    if d.inflated_loc_probs is None:
        odds = 2 * d.inflated_loc_logits  # TFP gives the rest the opposite logit
        return jax.nn.log_sigmoid(odds), jax.nn.log_sigmoid(-odds)
    return log(d.inflated_loc_probs), log_complement(d.inflated_loc_probs)


def _inflated(d: Distribution) -> Support:
    base, loc = support_of(d.distribution), parameter(d, "inflated_loc")
    is_integer = always(concrete(loc) % 1 == 0)
    if is_integer and base.is_integer and base.shape is None and base.ignored is None:
        return replace(integer_range(None), example=base.point)

    def nearest(x: Array) -> Array:
        own = base.snapped(x) if base.has_atoms else np.inf
        return jnp.where(jnp.abs(own - x) < jnp.abs(loc - x), own, loc)

    def free_at(x: Array) -> Array:
        return base.counted(x) & ~d._almost_inflated_loc(x)

    support = Support(Measure.DISCRETE, example=base.point, shape="other", nearest=nearest)
    if base.measure is Measure.DISCRETE:
        return support
    return replace(support, measure=Measure.MIXED, free_at=free_at)


RULES = {"Inflated": _inflated, "Mixture": _mixture, "MixtureSameFamily": _same_family}
