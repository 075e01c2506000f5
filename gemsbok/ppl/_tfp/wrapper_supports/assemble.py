"""Put a wrapper's support together from the supports of its parts.

Two things about a support depend on the value: which elements have a density (`Support.counted`),
and where the nearest point masses are (`Support.snapped`). Either is a `Question`. A wrapper can't
answer one itself, so it supplies a `Relay`, which cuts the value up, asks each part, and joins the
answers. One relay serves both questions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.support import Measure, Support
from gemsbok.ppl._tfp.support_table import is_structure, sampled, support_of

# `Support.counted` or `Support.snapped`
Question = Callable[[Support, PyTree], PyTree]
# Puts a question about a wrapper's value to its parts, and joins their answers.
Relay = Callable[[Question, PyTree], PyTree]


def relayed(support: Support, parts: Sequence[Support], relay: Relay) -> Support:
    """The support, with the questions that only its parts can answer relayed to them."""
    is_even = all(part.is_plain for part in parts) or support.measure is Measure.DISCRETE
    is_named = support.shape not in (None, "image", "other")
    may_snap = any(part.has_atoms for part in parts) and not support.is_integer
    free_at = None if is_even or is_named else partial(relay, Support.counted)
    nearest = partial(relay, Support.snapped) if may_snap else None
    return replace(support, free_at=free_at, nearest=nearest)


def joint_measure(parts: Sequence[Support]) -> Measure:
    is_mixed = any(part.has_atoms and part.measure is Measure.CONTINUOUS for part in parts)
    measures = {part.measure for part in parts}
    return measures.pop() if len(measures) == 1 and not is_mixed else Measure.MIXED


def outline(support: Support) -> Support:
    """What holds for every element, whatever the traced parameters are. It keeps no tracer."""
    bounds = support.low, support.high
    is_fixed = all(not isinstance(b, jax.core.Tracer) and np.ndim(b) == 0 for b in bounds)
    low, high = (np.asarray(b).item() if is_fixed else None for b in bounds)
    shape = support.shape
    if shape is None and not is_fixed:
        shape = "other" if support.has_atoms else "image"
    if support.ignored is not None:
        return Support(joint_measure([support]), shape="other")
    flags = support.is_open, support.is_integer
    return Support(support.measure, low, high, *flags, shape=shape, free=support.free)


def outlines_of(find: Callable[[Any], Sequence[Any]]) -> list[Support]:
    """The outlines of the distributions that `find(key)` gives, at any value that it may draw."""
    found: list[Support] = []
    key_type = jax.eval_shape(jax.random.key, 0)
    jax.eval_shape(lambda key: found.extend(outline(support_of(d)) for d in find(key)), key_type)
    return found


def assembled(d: Distribution, parts: list[Support], relay: Relay, keeps_events: bool) -> Support:
    """For a value that is put together from the values of several parts.

    `parts` are their outlines. `keeps_events` says that each one's event is still on the last axes.
    """
    first, measure = parts[0], joint_measure(parts)
    kinds = {(s.low, s.high, s.is_open, s.is_integer, s.shape, s.measure) for s in parts}
    if len(kinds) == 1 and first.shape is None and measure is Measure.CONTINUOUS:
        support = sampled(d, measure, "image") if is_structure(d) else first
    elif all(each.is_plain for each in parts):
        support = sampled(d, measure, "image")
    elif len(kinds) == 1 and keeps_events and measure is Measure.CONTINUOUS:
        support = replace(sampled(d, measure, first.shape), free=first.free)
    else:
        support = sampled(d, measure)
    return relayed(support, parts, relay)


def rebatched(d: Distribution, base: Support, relay: Relay) -> Support:
    """For a distribution that scores its values by one part, whose batch it rearranges."""
    is_fixed = all(np.ndim(bound) == 0 for bound in (base.low, base.high))
    if base.shape is None and is_fixed and base.ignored is None:
        return relayed(replace(base, example=None), [base], relay)
    return assembled(d, [outline(base)], relay, keeps_events=True)
