"""The axes of a distribution's values: any sample axes, then the batch, then the event."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import xp
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.support_table import event_ndims, is_structure, lineage


def wraps(d: Distribution, *names: str) -> bool:
    """Whether a distribution is of one of those classes of TFP's."""
    return not set(names).isdisjoint(lineage(type(d)))


def in_full(d: Distribution, value: Array) -> Array:
    """A value, with all the axes of the distribution's batch and event."""
    if is_structure(d):
        return value
    own = tuple(d.batch_shape + d.event_shape)
    return jnp.broadcast_to(value, np.broadcast_shapes(jnp.shape(value), own))


def per_event(d: Distribution, marks: Array) -> Array:
    """How many elements of each event are marked."""
    return marks.sum(tuple(range(-event_ndims(d), 0)))


def over_events(d: Distribution, array: Array | np.ndarray) -> Array:
    """An array with one number for each event, made to broadcast against their elements."""
    return xp.expand_dims(array, tuple(range(-event_ndims(d), 0)))


def repeated_axes(d: Distribution) -> tuple[int, ...]:
    """The axes of a value that Sample adds, counted from the end."""
    return tuple(range(-event_ndims(d), -event_ndims(d.distribution)))
