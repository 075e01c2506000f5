"""The supports of the distributions that are made of others.

A wrapper's parts check their own values. Its support says the rest: the measure, where the point
masses are, and in which elements a value has a density.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok.ppl._tfp import bijector_parts as _steps
from gemsbok.ppl._tfp.load import tfb
from gemsbok.ppl._tfp.log_arithmetic import log, log_complement
from gemsbok.ppl._tfp.support import Measure, Support, whole
from gemsbok.ppl._tfp.support_table import (
    closest,
    event_ndims,
    is_structure,
    lineage,
    parameter,
    reached,
    register,
    sampled,
    support_of,
)

# `Support.counted` or `Support.snapped`
Question = Callable[[Support, Any], Any]
# Puts a question about a wrapper's value to its parts, and joins their answers.
Relay = Callable[[Question, Any], Any]


def wraps(d: Any, *names: str) -> bool:
    """Whether a distribution is of one of those classes of TFP's."""
    return not set(names).isdisjoint(lineage(type(d)))


def in_full(d: Any, value: Any) -> Any:
    """A value, with all the axes of the distribution's batch and event."""
    if is_structure(d):
        return value
    own = tuple(d.batch_shape + d.event_shape)
    return jnp.broadcast_to(value, np.broadcast_shapes(jnp.shape(value), own))


def per_event(d: Any, marks: Any) -> Any:
    """How many elements of each event are marked."""
    return marks.sum(tuple(range(-event_ndims(d), 0)))


def over_events(d: Any, array: Any) -> Any:
    """An array with one number for each event, made to broadcast against their elements."""
    xp = np if isinstance(array, np.ndarray) else jnp
    return xp.expand_dims(array, tuple(range(-event_ndims(d), 0)))


def repeated_axes(d: Any) -> tuple[int, ...]:
    """The axes of a value that Sample adds, counted from the end."""
    return tuple(range(-event_ndims(d), -event_ndims(d.distribution)))


def _relayed(support: Support, parts: Sequence[Support], relay: Relay) -> Support:
    """The support, with what only its parts can say about a value."""
    is_even = all(part.is_plain for part in parts) or support.measure is Measure.DISCRETE
    is_named = support.shape not in (None, "image", "other")
    return replace(
        support,
        free_at=None if is_even or is_named else lambda x: relay(Support.counted, x),
        nearest=(lambda x: relay(Support.snapped, x))
        if any(part.has_atoms for part in parts) and not support.is_integer
        else None,
    )


def _measure(parts: Sequence[Support]) -> Measure:
    measures = {
        Measure.MIXED if part.has_atoms and part.measure is Measure.CONTINUOUS else part.measure
        for part in parts
    }
    return measures.pop() if len(measures) == 1 else Measure.MIXED


def _outline(support: Support) -> Support:
    """What holds for every element, whatever the traced parameters are. It keeps no tracer."""
    bounds = support.low, support.high
    is_fixed = all(not isinstance(b, jax.core.Tracer) and np.ndim(b) == 0 for b in bounds)
    low, high = (np.asarray(b).item() if is_fixed else None for b in bounds)
    shape = support.shape
    if shape is None and not is_fixed:
        shape = "other" if support.has_atoms else "image"
    if support.ignored is not None:
        return Support(_measure([support]), shape="other")
    flags = support.is_open, support.is_integer
    return Support(support.measure, low, high, *flags, shape=shape, free=support.free)


def _outlines(find: Callable[[Any], Sequence[Any]]) -> list[Support]:
    """The outlines of the distributions that `find(key)` gives, at any value that it may draw."""
    found: list[Support] = []
    jax.eval_shape(
        lambda key: found.extend(_outline(support_of(d)) for d in find(key)),
        jax.eval_shape(jax.random.key, 0),
    )
    return found


def _assembled(d: Any, outlines: Sequence[Support], relay: Relay, *, keeps_events: bool) -> Support:
    """For a value that is put together from the values of several parts.

    `keeps_events` says that each part's event is still on the last axes.
    """
    first, measure = outlines[0], _measure(outlines)
    kinds = {(s.low, s.high, s.is_open, s.is_integer, s.shape, s.measure) for s in outlines}
    if len(kinds) == 1 and first.shape is None and measure is Measure.CONTINUOUS:
        support = sampled(d, measure, "image") if is_structure(d) else first
    elif all(each.is_plain for each in outlines):
        support = sampled(d, measure, "image")
    elif len(kinds) == 1 and keeps_events and measure is Measure.CONTINUOUS:
        support = replace(sampled(d, measure, first.shape), free=first.free)
    else:
        support = sampled(d, measure)
    return _relayed(support, outlines, relay)


def _transformed(d: Any) -> Support:
    inner, bijector = d.distribution, d.bijector
    base = support_of(inner)
    first = _steps.steps_of(bijector)[:1]
    if base.static_bounds()[0] < 0 and first and _steps.folds(first[0]):
        raise folding_error(bijector)
    if base.has_atoms:
        return _transformed_atoms(d, base)
    if is_structure(d) or is_structure(inner):
        sizes = (sum(shape.num_elements() for shape in _event_shapes(x)) for x in (d, inner))
        is_plain = base.is_plain and len(set(sizes)) == 1
        return sampled(d, base.measure, "image" if is_plain else "other")

    def example() -> Any:
        return bijector.forward(in_full(inner, base.point()).astype(inner.dtype))

    def free_at(y: Any) -> Any:
        # The base's dimension is kept. Which elements are marked for it makes no difference.
        count = per_event(inner, base.counted(_steps.inverse(bijector, y)))
        return np.arange(size).reshape(tuple(d.event_shape)) < over_events(d, count)

    size = d.event_shape.num_elements()
    if (base.is_plain and size == inner.event_shape.num_elements()) or fills_its_space(d, base):
        return reached(d, bijector, Support(example=example, shape="image"))
    return reached(d, bijector, Support(example=example, shape="other", free_at=free_at))


def fills_its_space(d: Any, base: Support) -> bool:
    """Whether a bijector takes a surface to just as many elements as it has dimensions."""
    if base.free is None or is_structure(d):
        return False
    free = np.broadcast_to(base.free, tuple(d.distribution.event_shape))
    return bool(free.sum() == d.event_shape.num_elements())


def _event_shapes(d: Any) -> list[Any]:
    return jax.tree.leaves(d.event_shape, is_leaf=lambda x: hasattr(x, "rank"))


def folding_error(bijector: Any) -> NotImplementedError:
    return NotImplementedError(
        f"{bijector.name} isn't one-to-one on negative numbers, where TFP would miss their "
        "mass. Write it as a simulator, whose density is derived."
    )


def _transformed_atoms(d: Any, base: Support) -> Support:
    measure = _measure([base])
    if measure is Measure.MIXED and not _steps.keeps_elements_apart(d.bijector):
        raise NotImplementedError(
            f"{d.bijector.name} blends elements of {d.distribution.name} that have point masses "
            "with elements that have a density, and the result has no agreed density. Transform "
            "the elements one by one."
        )

    def free_at(y: Any) -> Any:
        x, _ = preimage(d, base, y)
        return _steps.moved_like(d.bijector, x, base.counted(x))

    return replace(
        sampled(d, measure),
        nearest=lambda y: _steps.forward(d.bijector, _nearest_preimage(d, base, y)[1]),
        free_at=free_at if measure is Measure.MIXED else None,
    )


def _nearest_preimage(d: Any, base: Support, y: Any) -> tuple[Any, Any]:
    x = _steps.inverse(d.bijector, y)
    return x, jax.tree.map(lambda near, x: near.astype(x.dtype), base.snapped(x), x)


def preimage(d: Any, base: Support, y: Any) -> tuple[Any, Any]:
    """The base's value behind a transformed one, and which elements of `y` it gives again.

    The inverse rounds, and may miss a point mass. So the nearest one is sent forward, and is taken
    if it gives `y`, as far as two compilations of the forward map agree.
    """
    x, near = _nearest_preimage(d, base, y)
    fixed = jax.lax.stop_gradient(_steps.floats(near))
    sizes = jax.tree.map(jnp.abs, fixed)
    again, reach = jax.jvp(lambda x: _steps.floats(_steps.forward(d.bijector, x)), [fixed], [sizes])

    def is_close(y: Any, again: Any, reach: Any) -> Any:
        size = jnp.abs(again) + jnp.abs(jnp.nan_to_num(reach, posinf=0, neginf=0))
        slack = 4 * jnp.finfo(again.dtype).eps * size
        return (y == again) | (jnp.isfinite(again) & (jnp.abs(y - again) <= slack))

    fits = jax.lax.stop_gradient(jax.tree.map(is_close, y, again, reach))
    if base.measure is Measure.DISCRETE:
        return near, fits
    from_y = tfb.Invert(d.bijector)
    return jax.tree.map(jnp.where, _steps.moved_like(from_y, y, fits), near, x), fits


def _regrouped(d: Any) -> Support:
    """Independent: the same values, with more axes in an event."""
    base = support_of(d.distribution)
    if (condition := base.condition) is None:
        return base
    axes = tuple(range(event_ndims(d.distribution) - event_ndims(d), 0))
    return replace(base, condition=lambda x: condition(x).all(axes))


def _repeated(d: Any) -> Support:
    """Sample: new axes between the batch's and the event's."""
    inner = d.distribution
    base, axes = support_of(inner), repeated_axes(d)
    front = tuple(range(len(axes)))

    def spread(array: Any) -> Any:
        xp = jnp if isinstance(array, jax.core.Tracer) else np
        array = xp.broadcast_to(array, tuple(inner.batch_shape + inner.event_shape))
        return xp.expand_dims(array, axes)

    def relay(question: Question, x: Any) -> Any:
        return jnp.moveaxis(question(base, jnp.moveaxis(in_full(d, x), axes, front)), front, axes)

    example = base.example and (lambda: spread(base.point()))
    support = _relayed(replace(base.mapped(spread), condition=None, example=example), [base], relay)
    return support if base.free_at else replace(support, free_at=None)


def _masked(d: Any) -> Support:
    base, mask = support_of(d.distribution), parameter(d, "validity_mask")
    ignored = over_events(d, ~(mask if isinstance(mask, jax.core.Tracer) else np.asarray(mask)))
    if not isinstance(ignored, jax.core.Tracer) and not np.any(ignored):
        return base
    return replace(base, ignored=ignored if base.ignored is None else ignored | base.ignored)


def _hull(supports: list[Support], d: Any) -> Support:
    """A box around several supports. Their own log_probs rule out the gaps."""
    first, measure = supports[0], _measure(supports)
    if measure is Measure.MIXED or any(s.shape or s.ignored is not None for s in supports):
        if all(support.is_plain for support in supports):
            return sampled(d, measure, "image")
        if all(support.shape == first.shape not in (None, "other") for support in supports):
            return replace(sampled(d, measure, first.shape), free=first.free)
        is_uneven = len({support.shape for support in supports}) > 1
        return sampled(d, Measure.MIXED if is_uneven and measure is Measure.CONTINUOUS else measure)

    def extreme(bounds: list[Any], pick: Any) -> Any:
        if any(bound is None for bound in bounds):
            return None
        xp = jnp if any(isinstance(bound, jax.core.Tracer) for bound in bounds) else np
        return getattr(xp, pick)(xp.stack(xp.broadcast_arrays(*bounds)), axis=0)

    return Support(
        measure,
        extreme([support.low for support in supports], "min"),
        extreme([support.high for support in supports], "max"),
        is_open=all(support.is_open for support in supports),
        is_integer=all(support.is_integer for support in supports),
        example=first.point,
    )


def _one_of(d: Any, support: Support, parts: Sequence[Support]) -> Support:
    """A mixture's support, with the point masses of all its components."""
    ndims = event_ndims(d)

    def relay(question: Question, x: Any) -> Any:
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

    return _relayed(support, parts, relay)


def ask_components(d: Any, question: Question, x: Any, *, each: bool = False) -> Any:
    """The answers of a mixture's components, along a first axis. With `each`, x has that axis."""
    if wraps(d, "MixtureSameFamily"):
        axis, base = -1 - event_ndims(d), support_of(d.components_distribution)
        x = jnp.moveaxis(x, 0, axis) if each else jnp.expand_dims(x, axis)
        return jnp.moveaxis(question(base, in_full(d.components_distribution, x)), axis, 0)
    parts = enumerate(d.components)
    return jnp.stack([question(support_of(part), x[i] if each else x) for i, part in parts])


def component_terms(d: Any, x: Any) -> Any:
    """The log-density of a value under each of a mixture's components, along a first axis."""
    if wraps(d, "MixtureSameFamily"):
        terms = d.components_distribution.log_prob(jnp.expand_dims(x, -1 - event_ndims(d)))
        return jnp.moveaxis(terms, -1, 0)
    return jnp.stack(jnp.broadcast_arrays(*(part.log_prob(x) for part in d.components)))


def component_weights(d: Any, x: Any) -> tuple[Any, Any]:
    """A mixture's weights, laid out like `component_terms`. Their logs too, if given as logits."""
    choice = d.mixture_distribution if wraps(d, "MixtureSameFamily") else d.cat

    def laid_out(array: Any) -> Any:
        missing = max(x.ndim - event_ndims(d), len(d.batch_shape)) + 1 - array.ndim
        return jnp.moveaxis(jnp.expand_dims(array, tuple(range(missing))), -1, 0)

    if isinstance(probs := choice.parameters.get("probs"), jax.Array):
        return laid_out(probs / probs.sum(-1, keepdims=True)), None
    logs = laid_out(jax.nn.log_softmax(choice.logits_parameter()))
    return jnp.exp(logs), logs


def _mixture(d: Any) -> Support:
    parts = [support_of(part) for part in d.components]
    return _one_of(d, _hull(parts, d), parts)


def _same_family(d: Any) -> Support:
    parts = d.components_distribution
    base, axis = support_of(parts), -1 - event_ndims(parts)
    shape = tuple(parts.batch_shape + parts.event_shape)

    def component(index: int) -> Support:
        def take(array: Any) -> Any:
            xp = jnp if isinstance(array, jax.core.Tracer) else np
            return xp.take(xp.broadcast_to(array, shape), index, axis)

        return replace(base.mapped(take), example=lambda: take(base.point()))

    is_uniform = all(bound is None or np.ndim(bound) == 0 for bound in (base.low, base.high))
    hull = _hull([component(i) for i in range(1 if is_uniform else shape[axis])], d)
    return _one_of(d, hull, [base])


def inflation(d: Any) -> tuple[Any, Any]:
    """The log-probabilities of an Inflated distribution's own point, and of the rest."""
    if d.inflated_loc_probs is None:
        odds = 2 * d.inflated_loc_logits  # TFP gives the rest the opposite logit
        return jax.nn.log_sigmoid(odds), jax.nn.log_sigmoid(-odds)
    return log(d.inflated_loc_probs), log_complement(d.inflated_loc_probs)


def _inflated(d: Any) -> Support:
    base, loc = support_of(d.distribution), parameter(d, "inflated_loc")
    is_integer = not isinstance(loc, jax.core.Tracer) and np.all(np.asarray(loc) % 1 == 0)
    if is_integer and base.is_integer and base.shape is None and base.ignored is None:
        return replace(whole(None), example=base.point)

    def nearest(x: Any) -> Any:
        own = base.snapped(x) if base.has_atoms else np.inf
        return jnp.where(jnp.abs(own - x) < jnp.abs(loc - x), own, loc)

    support = Support(Measure.DISCRETE, example=base.point, shape="other", nearest=nearest)
    if base.measure is Measure.DISCRETE:
        return support
    return replace(
        support,
        measure=Measure.MIXED,
        free_at=lambda x: base.counted(x) & ~d._almost_inflated_loc(x),
    )


def _like(d: Any, base: Support, relay: Relay) -> Support:
    """For a distribution that scores its values by one part, whose batch it rearranges."""
    is_fixed = all(np.ndim(bound) == 0 for bound in (base.low, base.high))
    if base.shape is None and is_fixed and base.ignored is None:
        return _relayed(replace(base, example=None), [base], relay)
    return _assembled(d, [_outline(base)], relay, keeps_events=True)


def _reshaped(d: Any) -> Support:
    inner = d.distribution
    base = support_of(inner)

    def relay(question: Question, x: Any) -> Any:
        x = in_full(d, x)
        front = x.shape[: x.ndim - len(d.batch_shape + d.event_shape)]
        answer = question(base, x.reshape(*front, *inner.batch_shape, *inner.event_shape))
        return answer.reshape(x.shape)

    return _like(d, base, relay)


def _hidden_markov(d: Any) -> Support:
    emissions = d.observation_distribution
    base, ndims = support_of(emissions), event_ndims(emissions)
    if base.measure is Measure.MIXED and not _shares_its_atom(emissions):
        raise NotImplementedError(
            "The states of a HiddenMarkovModel may have point masses in different places, and TFP "
            "would add a mass to a density. Write it as a simulator with a scan."
        )

    def relay(question: Question, x: Any) -> Any:
        # The step axis goes where the emissions have it, or in front.
        x, step = in_full(d, x), -1 - ndims
        place = step if d._time_varying_observation_distribution else 0
        x = jnp.moveaxis(x, step, place)
        answers = question(base, in_full(emissions, jnp.expand_dims(x, step)))
        is_marks = question is Support.counted
        answer = answers.all(step) if is_marks else closest(answers, x, step, ndims)
        return jnp.moveaxis(answer, place, step)

    support = _like(d, base, relay)
    if d.mask is None:
        return support
    mask = parameter(d, "mask")
    mask = mask if isinstance(mask, jax.core.Tracer) else np.asarray(mask)
    return replace(support, ignored=over_events(emissions, mask))


def _shares_its_atom(d: Any) -> bool:
    while wraps(d, "Independent", "Sample", "BatchBroadcast"):
        d = d.distribution
    is_inflated = wraps(d, "Inflated") and np.ndim(d.inflated_loc) == 0
    return is_inflated and support_of(d.distribution).is_plain


def _markov_chain(d: Any) -> Support:
    prior = d.initial_state_prior

    def parts(key: Any) -> list[Any]:
        steps = jnp.zeros((), jnp.int32) + 0 * jax.random.bits(key, dtype=jnp.uint8)
        return [prior, d.transition_fn(steps, prior.sample(seed=key))]

    def relay(question: Question, x: Any) -> Any:
        axes = jax.tree.map(int, d._step_axes())
        x = jax.tree.map(lambda x, axis: jnp.moveaxis(x, axis, 0), in_full(d, x), axes)
        first, before, after = (
            jax.tree.map(lambda x, i=i: x[i], x) for i in (0, slice(-1), slice(1, None))
        )
        moves = d.transition_fn(jnp.arange(len(jax.tree.leaves(after)[0])), before)
        return jax.tree.map(
            lambda start, rest, axis: jnp.moveaxis(jnp.concatenate([start[None], rest]), 0, axis),
            question(support_of(prior), first),
            question(support_of(moves), after),
            axes,
        )

    return _assembled(d, _outlines(parts), relay, keeps_events=not is_structure(d))


def _autoregressive(d: Any) -> Support:
    outlines = _outlines(lambda key: [d.distribution_fn(d.distribution0.sample(seed=key))])

    def relay(question: Question, x: Any) -> Any:
        return question(support_of(d.distribution_fn(x)), x)

    return _assembled(d, outlines, relay, keeps_events=True)


def _joint(d: Any) -> Support:
    def run(function: Callable[[Any, Any], Any], value: Any) -> list[Any]:
        return list(d._map_measure_over_dists(function, value))

    def relay(question: Question, x: Any) -> Any:
        return d._model_unflatten(run(lambda part, x: question(support_of(part), x), x))

    def parts(key: Any) -> list[Any]:
        found: list[Any] = []
        # Every parameter is then traced, if any draw bears on it.
        run(lambda part, x: found.append(part), d.sample(seed=key))
        return found

    return _assembled(d, _outlines(parts), relay, keeps_events=False)


def _blockwise(d: Any) -> Support:
    joint = d._distribution

    def relay(question: Question, x: Any) -> Any:
        answers = question(support_of(joint), split_blocks(d, x))
        flat = [answer.reshape(*x.shape[:-1], -1) for answer in jax.tree.leaves(answers)]
        return jnp.concatenate(flat, -1)

    def ask_parts(question: Question, x: Any) -> Any:
        blocks = zip(d.distributions, split_blocks(d, x), strict=True)
        answers = [question(support_of(part), block) for part, block in blocks]
        return jnp.concatenate([answer.reshape(*x.shape[:-1], -1) for answer in answers], -1)

    if has_listed_blocks(d):
        outlines = [_outline(support_of(part)) for part in d.distributions]
        return _assembled(d, outlines, ask_parts, keeps_events=False)
    return _assembled(d, [_outline(support_of(joint))], relay, keeps_events=False)


def has_listed_blocks(d: Any) -> bool:
    """Whether a Blockwise was given independent parts, and not a joint distribution."""
    is_list = isinstance(d.distributions, list | tuple)
    return is_list and all(hasattr(p, "log_prob") and not is_structure(p) for p in d.distributions)


def split_blocks(d: Any, x: Any) -> Any:
    """The values of a Blockwise's parts. TFP would also cast them, and so round a fraction."""
    if not has_listed_blocks(d):
        return d._split_and_reshape_event(x)
    shapes = [tuple(part.event_shape) for part in d.distributions]
    blocks = jnp.split(x, np.cumsum([math.prod(shape) for shape in shapes])[:-1], -1)
    return [b.reshape(x.shape[:-1] + shape) for b, shape in zip(blocks, shapes, strict=True)]


def _concatenated(d: Any) -> Support:
    parts = [support_of(part) for part in d.distributions]

    def relay(question: Question, x: Any) -> Any:
        sample_ndims, pieces = d._split_sample(in_full(d, x))
        answers = [question(part, piece) for part, piece in zip(parts, pieces, strict=True)]
        return jnp.concatenate(answers, int(sample_ndims + d.parameters["axis"]))

    return _assembled(d, list(map(_outline, parts)), relay, keeps_events=True)


register("Autoregressive", _autoregressive)
register("BatchBroadcast", lambda d: support_of(d.distribution))
register("BatchConcat", _concatenated)
register("BatchReshape", _reshaped)
register("Blockwise", _blockwise)
register("HiddenMarkovModel", _hidden_markov)
register("Independent", _regrouped)
register("Inflated", _inflated)
register("JointDistribution", _joint)
register("MarkovChain", _markov_chain)
register("Masked", _masked)
register("Mixture", _mixture)
register("MixtureSameFamily", _same_family)
register("Sample", _repeated)
register("TransformedDistribution", _transformed)
