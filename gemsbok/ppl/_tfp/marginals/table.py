"""The marginal density of the entries of an event that were seen, and a draw of the others."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import own_settings
from gemsbok.ppl._tfp.distributions import checked_class, log_prob, public_class
from gemsbok.ppl._tfp.load import Distribution, tfd, with_static_shapes
from gemsbok.ppl._tfp.support_table import event_ndims, is_structure, lineage, support_of
from gemsbok.ppl._tfp.templates import TracedDistribution
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full

# A flag for each entry of a value. A rule may save work if it is NumPy's, and so known beforehand.
Seen = Array | np.ndarray


class NoMarginalError(Exception):
    """No rule leaves those entries out of that distribution."""


class Marginals(NamedTuple):
    """A family's rule. The value and its flags have all the axes of the batch and the event.

    A missing entry holds zero. `log_prob` gives a term for each event, and `draw` a whole value.
    Neither need take care of an event with nothing seen, nor `draw` of the entries that were.
    """

    log_prob: Callable[[Distribution, Array, Seen], Array]
    draw: Callable[[Distribution, Array, Seen, Array], Array]  # which also takes a key


# By class name. A subclass of TFP's own inherits its parent's rule.
MARGINALS: dict[str, Marginals] = {}


@own_settings()
def log_prob_of_seen(d: Distribution, x: Array, seen: Seen) -> Array:
    """The log-density of each event's seen entries. The others may hold anything."""
    rule, (x, seen) = _rule(d), _laid_out(d, x, seen)
    is_any_seen = seen.any(tuple(range(-event_ndims(d), 0)))
    return jnp.where(is_any_seen, rule.log_prob(d, x, seen), 0)


@own_settings()
def completed(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    """The value, with its missing entries drawn given the seen ones."""
    rule, (x, seen) = _rule(d), _laid_out(d, x, seen)
    return jnp.where(seen, x, rule.draw(d, x, seen, key))


def dimensions_seen(d: Distribution, seen: Seen) -> Array:
    """How many dimensions `log_prob_of_seen` is a density in. On a simplex, the last is fixed."""
    axes = tuple(range(-event_ndims(d), 0))
    most = support_of(d).counted(np.zeros(tuple(d.event_shape))).sum(axes)
    return jnp.minimum(seen.sum(axes), most)


def fresh_like(d: Distribution, x: Array, key: Array) -> Array:
    """An independent draw for each event of a value."""
    batch = x.shape[: x.ndim - event_ndims(d)]
    if batch != tuple(d.batch_shape):
        d = checked_class(tfd.BatchBroadcast)(d, to_shape=batch)
    return with_static_shapes(lambda: d.sample(seed=key))


def _laid_out(d: Distribution, x: Array, seen: Seen) -> tuple[Array, Seen]:
    x = in_full(d, x)
    seen = (np if isinstance(seen, np.ndarray) else jnp).broadcast_to(seen, x.shape)
    is_real = jnp.issubdtype(d.dtype, jnp.floating)
    x = jnp.where(seen, x, jnp.zeros((), x.dtype))
    return x.astype(d.dtype) if is_real else x, seen


def _rule(d: Distribution) -> Marginals:
    if isinstance(d, TracedDistribution) and d.normal is not None:
        return MARGINALS["GaussianProcess"]
    if public_class(d) is None or is_structure(d):  # a user's class may have another density
        raise NoMarginalError
    support = support_of(d)
    if support.free_at is not None or support.ignored is not None:
        raise NoMarginalError
    if event_ndims(d) == 0:
        return _SCALAR
    for name in lineage(type(d)):
        if name in MARGINALS:
            return MARGINALS[name]
    raise NoMarginalError


def _scalar_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    return log_prob(d, jnp.where(seen, x, jnp.asarray(support_of(d).point()).astype(x.dtype)))


_SCALAR = Marginals(_scalar_log_prob, lambda d, x, seen, key: fresh_like(d, x, key))
