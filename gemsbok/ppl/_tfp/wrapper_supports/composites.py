"""The supports of wrappers whose value is put together from several draws.

First come those that repeat, mask or rearrange a batch of independent draws. Then come chains and
joint distributions, whose parts may depend on earlier draws.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import never, xp
from gemsbok._jaxpr import PyTree
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.support import Measure, Support, concrete
from gemsbok.ppl._tfp.support_table import closest, event_ndims, is_structure, parameter, support_of
from gemsbok.ppl._tfp.wrapper_supports import assemble
from gemsbok.ppl._tfp.wrapper_supports.assemble import Question, assembled, outline
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, over_events, repeated_axes, wraps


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
        array = xp.broadcast_to(concrete(array), tuple(inner.batch_shape + inner.event_shape))
        return xp.expand_dims(array, axes)

    def relay(question: Question, x: Array) -> Array:
        return jnp.moveaxis(question(base, jnp.moveaxis(in_full(d, x), axes, front)), front, axes)

    example = base.example and (lambda: spread(base.point()))
    box = replace(base.mapped(spread), condition=None, example=example)
    support = assemble.relayed(box, [base], relay)
    return support if base.free_at else replace(support, free_at=None)


def _masked(d: Distribution) -> Support:
    base, mask = support_of(d.distribution), parameter(d, "validity_mask")
    ignored = over_events(d, ~concrete(mask))
    if never(ignored):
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

    return assemble.rebatched(d, base, relay)


def _concatenated(d: Distribution) -> Support:
    parts = [support_of(part) for part in d.distributions]

    def relay(question: Question, x: Array) -> Array:
        sample_ndims, pieces = d._split_sample(in_full(d, x))
        answers = [question(part, piece) for part, piece in zip(parts, pieces, strict=True)]
        return jnp.concatenate(answers, int(sample_ndims + d.parameters["axis"]))

    return assembled(d, list(map(outline, parts)), relay, keeps_events=True)


def _hidden_markov(d: Distribution) -> Support:
    emissions = d.observation_distribution
    base, ndims = support_of(emissions), event_ndims(emissions)
    if base.measure is Measure.MIXED and not _shares_its_atom(emissions):
        raise NotImplementedError(
            "The states of a HiddenMarkovModel may have point masses in different places, and TFP "
            "would add a mass to a density. Write it as a simulator with a scan."
        )

    def relay(question: Question, x: Array) -> Array:
        # The step axis goes where the emissions have it, or in front.
        x, step = in_full(d, x), -1 - ndims
        place = step if d._time_varying_observation_distribution else 0
        x = jnp.moveaxis(x, step, place)
        answers = question(base, in_full(emissions, jnp.expand_dims(x, step)))
        is_marks = question is Support.counted
        answer = answers.all(step) if is_marks else closest(answers, x, step, ndims)
        return jnp.moveaxis(answer, place, step)

    support = assemble.rebatched(d, base, relay)
    if d.mask is None:
        return support
    return replace(support, ignored=over_events(emissions, concrete(parameter(d, "mask"))))


def _shares_its_atom(d: Distribution) -> bool:
    while wraps(d, "Independent", "Sample", "BatchBroadcast"):
        d = d.distribution
    is_inflated = wraps(d, "Inflated") and np.ndim(d.inflated_loc) == 0
    return is_inflated and support_of(d.distribution).is_plain


def _markov_chain(d: Distribution) -> Support:
    prior = d.initial_state_prior

    def parts(key: Array) -> list[Any]:
        steps = jnp.zeros((), jnp.int32) + 0 * jax.random.bits(key, dtype=jnp.uint8)
        return [prior, d.transition_fn(steps, prior.sample(seed=key))]

    def relay(question: Question, x: Array) -> Array:
        axes = jax.tree.map(int, d._step_axes())
        x = jax.tree.map(lambda x, axis: jnp.moveaxis(x, axis, 0), in_full(d, x), axes)
        first, after = jax.tree.map(lambda x: x[0], x), jax.tree.map(lambda x: x[1:], x)
        before = jax.tree.map(lambda x: x[:-1], x)
        moves = d.transition_fn(jnp.arange(len(jax.tree.leaves(after)[0])), before)
        start, rest = question(support_of(prior), first), question(support_of(moves), after)
        answers = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start, rest)
        return jax.tree.map(lambda x, axis: jnp.moveaxis(x, 0, axis), answers, axes)

    return assembled(d, assemble.outlines_of(parts), relay, keeps_events=not is_structure(d))


def _autoregressive(d: Distribution) -> Support:
    def parts(key: Array) -> list[Distribution]:
        return [d.distribution_fn(d.distribution0.sample(seed=key))]

    def relay(question: Question, x: Array) -> Array:
        return question(support_of(d.distribution_fn(x)), x)

    return assembled(d, assemble.outlines_of(parts), relay, keeps_events=True)


def _joint(d: Distribution) -> Support:
    def run(function: Callable[[Any, Any], Any], value: Array) -> list[Any]:
        return list(d._map_measure_over_dists(function, value))

    def relay(question: Question, x: Array) -> Array:
        return d._model_unflatten(run(lambda part, x: question(support_of(part), x), x))

    def parts(key: Array) -> list[Any]:
        found: list[Any] = []
        # Every parameter is then traced, if any draw bears on it.
        run(lambda part, x: found.append(part), d.sample(seed=key))
        return found

    return assembled(d, assemble.outlines_of(parts), relay, keeps_events=False)


def _blockwise(d: Distribution) -> Support:
    is_listed = has_listed_blocks(d)
    parts = [support_of(part) for part in (d.distributions if is_listed else [d._distribution])]

    def relay(question: Question, x: Array) -> Array:
        blocks = split_blocks(d, x)
        answers = jax.tree.leaves(list(map(question, parts, blocks if is_listed else [blocks])))
        return jnp.concatenate([answer.reshape(*x.shape[:-1], -1) for answer in answers], -1)

    return assembled(d, list(map(outline, parts)), relay, keeps_events=False)


def has_listed_blocks(d: Distribution) -> bool:
    """Whether a Blockwise was given independent parts, and not a joint distribution."""
    is_list = isinstance(d.distributions, list | tuple)
    return is_list and all(hasattr(p, "log_prob") and not is_structure(p) for p in d.distributions)


def split_blocks(d: Distribution, x: Array) -> PyTree:
    """The values of a Blockwise's parts. TFP would also cast them, and so round a fraction."""
    if not has_listed_blocks(d):
        return d._split_and_reshape_event(x)
    shapes = [tuple(part.event_shape) for part in d.distributions]
    blocks = jnp.split(x, np.cumsum([math.prod(shape) for shape in shapes])[:-1], -1)
    return [b.reshape(x.shape[:-1] + shape) for b, shape in zip(blocks, shapes, strict=True)]


RULES = {
    "Autoregressive": _autoregressive,
    "BatchBroadcast": lambda d: support_of(d.distribution),
    "BatchConcat": _concatenated,
    "BatchReshape": _reshaped,
    "Blockwise": _blockwise,
    "HiddenMarkovModel": _hidden_markov,
    "Independent": _regrouped,
    "JointDistribution": _joint,
    "MarkovChain": _markov_chain,
    "Masked": _masked,
    "Sample": _repeated,
}
