"""A table that would be too large is refused from its shape, before it is made."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random

from gemsbok import NoDensityError, ppl


def shared_noise(key):
    common, own = random.split(key)
    return random.normal(common) + random.normal(own, (5000,))


def many_states(key):
    def step(state, key):
        move, noise = random.split(key)
        state = random.categorical(move, jnp.eye(513)[state])
        return state, state + random.normal(noise)

    return lax.scan(step, 0, random.split(key, 50))[1]


@pytest.mark.parametrize(
    ("program", "limit"), [(shared_noise, "16,777,216"), (many_states, "262,144")]
)
def test_refusal_states_the_limit(program, limit):
    with pytest.raises(NoDensityError, match=f"limit is {limit}"):
        jax.eval_shape(ppl.log_prob(program), jax.eval_shape(program, random.key(0)))
