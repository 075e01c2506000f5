"""The supports of wrappers that repeat, mask or rearrange a batch of independent draws."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.support import Support
from gemsbok.ppl._tfp.support_table import event_ndims, parameter, support_of
from gemsbok.ppl._tfp.wrapper_supports.assemble import (
    Question,
    assembled,
    outline,
    rebatched,
    relayed,
)
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, over_events, repeated_axes


def _regrouped(d: Distribution) -> Support:
    """Independent: the same values, with more axes in an event."""
    base = support_of(d.distribution)
    if (condition := base.condition) is None:
        return base
    axes = tuple(range(event_ndims(d.distribution) - event_ndims(d), 0))
    return replace(base, condition=lambda x: condition(x).all(axes))


def _repeated(d: Distribution) -> Support:
    """Sample: new axes between the batch's and the event's."""
    inner = d.distribution
    base, axes = support_of(inner), repeated_axes(d)
    front = tuple(range(len(axes)))

    def spread(array: Array) -> Array:
        xp = jnp if isinstance(array, jax.core.Tracer) else np
        array = xp.broadcast_to(array, tuple(inner.batch_shape + inner.event_shape))
        return xp.expand_dims(array, axes)

    def relay(question: Question, x: Array) -> Array:
        return jnp.moveaxis(question(base, jnp.moveaxis(in_full(d, x), axes, front)), front, axes)

    example = base.example and (lambda: spread(base.point()))
    support = relayed(replace(base.mapped(spread), condition=None, example=example), [base], relay)
    return support if base.free_at else replace(support, free_at=None)


def _masked(d: Distribution) -> Support:
    base, mask = support_of(d.distribution), parameter(d, "validity_mask")
    ignored = over_events(d, ~(mask if isinstance(mask, jax.core.Tracer) else np.asarray(mask)))
    if not isinstance(ignored, jax.core.Tracer) and not np.any(ignored):
        return base
    return replace(base, ignored=ignored if base.ignored is None else ignored | base.ignored)


def _reshaped(d: Distribution) -> Support:
    inner = d.distribution
    base = support_of(inner)

    def relay(question: Question, x: Array) -> Array:
        x = in_full(d, x)
        front = x.shape[: x.ndim - len(d.batch_shape + d.event_shape)]
        answer = question(base, x.reshape(*front, *inner.batch_shape, *inner.event_shape))
        return answer.reshape(x.shape)

    return rebatched(d, base, relay)


def _concatenated(d: Distribution) -> Support:
    parts = [support_of(part) for part in d.distributions]

    def relay(question: Question, x: Array) -> Array:
        sample_ndims, pieces = d._split_sample(in_full(d, x))
        answers = [question(part, piece) for part, piece in zip(parts, pieces, strict=True)]
        return jnp.concatenate(answers, int(sample_ndims + d.parameters["axis"]))

    return assembled(d, list(map(outline, parts)), relay, keeps_events=True)


RULES = {
    "BatchBroadcast": lambda d: support_of(d.distribution),
    "BatchConcat": _concatenated,
    "BatchReshape": _reshaped,
    "Independent": _regrouped,
    "Masked": _masked,
    "Sample": _repeated,
}
