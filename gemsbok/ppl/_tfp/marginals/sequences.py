"""Series with a hidden state, in which a missing step only moves the state on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import xp
from gemsbok.ppl._tfp.corrections.wrappers import FilteredStates, filtered_states
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.marginals.table import (
    Marginals,
    NoMarginalError,
    Seen,
    completed,
    fresh_like,
    log_prob_of_seen,
)
from gemsbok.ppl._tfp.support_table import event_ndims
from gemsbok.ppl._tfp.wrapper_supports.axes import over_events


def _against_states(d: Distribution, array: Seen) -> Array:
    """A series, laid out to broadcast against the emissions, whose last batch axis is the state."""
    if not d._time_varying_observation_distribution:
        array = xp.moveaxis(array, -event_ndims(d), 0)
    return xp.expand_dims(array, -event_ndims(d))


def _steps_first(d: Distribution, array: Array, step_axis: int) -> Array:
    return jnp.moveaxis(array, step_axis, 0) if d._time_varying_observation_distribution else array


def _filtered(d: Distribution, x: Array, seen: Seen) -> FilteredStates:
    given = _against_states(d, x), _against_states(d, seen)
    terms = log_prob_of_seen(d.observation_distribution, *given)
    return filtered_states(d, _steps_first(d, terms, -2))


def _hidden_markov_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    return _filtered(d, x, seen).log_prob


def _hidden_markov_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    """Sample the path backwards, and then each emission's gaps given its state."""
    (beliefs, final, moves), emissions = _filtered(d, x, seen), d.observation_distribution
    keys = jax.random.split(key, len(beliefs) + 2)

    def step(later: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        belief, move, key = now
        is_next = later[..., None, None] == jnp.arange(belief.shape[-1])
        state = jax.random.categorical(key, belief + jnp.where(is_next, move, 0).sum(-1))
        return state, state

    last = jax.random.categorical(keys[-1], final)
    _, earlier = lax.scan(step, last, (beliefs, moves, keys[1:-1]), reverse=True)
    path, ndims = jnp.concatenate([earlier, last[None]]), event_ndims(d)
    each = completed(emissions, _against_states(d, x), _against_states(d, seen), keys[0])
    which = over_events(emissions, path[..., None])
    drawn = jnp.take_along_axis(_steps_first(d, each, -1 - ndims), which, -ndims).squeeze(-ndims)
    return jnp.moveaxis(drawn, 0, -ndims)


def _missing_steps(seen: Seen) -> Seen:
    """TFP's Kalman filter can leave out a step, but not a part of one."""
    is_whole = isinstance(seen, np.ndarray) and (seen == seen[..., :1]).all()
    if not (is_whole or seen.shape[-1] == 1):
        raise NoMarginalError
    return ~seen[..., 0]


def _state_space_log_prob(d: Distribution, x: Array, seen: Seen) -> Array:
    if d.mask is not None:
        raise NoMarginalError
    return d.log_prob(x, mask=jnp.asarray(_missing_steps(seen)))


def _state_space_draw(d: Distribution, x: Array, seen: Seen, key: Array) -> Array:
    """A fresh series, moved by the smoothed mean of what it misses the data by."""
    mask, fresh = jnp.asarray(_missing_steps(seen)), fresh_like(d, x, key)

    def smoothed(series: Array) -> Array:
        return d.latents_to_observations(*d.posterior_marginals(series, mask=mask))[0]

    return fresh + smoothed(x) - smoothed(fresh)


RULES = {
    "HiddenMarkovModel": Marginals(_hidden_markov_log_prob, _hidden_markov_draw),
    "LinearGaussianStateSpaceModel": Marginals(_state_space_log_prob, _state_space_draw),
}
