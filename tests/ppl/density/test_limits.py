"""A table that would be too large is refused from its shape, before it is made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl


def shared_noise(key):
    return jnp.convolve(random.normal(key, (5001,)), jnp.array([1.0, 0.5]), "valid")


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


def nested(step, depth):
    def program(key):
        x = random.normal(key)
        for _ in range(depth):
            x = step(x)
        return x

    return program


def test_deeply_nested_folds_are_refused():
    with pytest.raises(NoDensityError, match="limit is 16,384"):
        jax.eval_shape(ppl.log_prob(nested(lambda x: jnp.abs(x - 1), 20)), 0.5)


def test_nested_pieces_that_overlap_have_a_limit(monkeypatch):
    monkeypatch.setattr(
        "gemsbok.ppl._density.rules.distribution._MOST_USES", 6
    )  # the real one takes seconds
    with pytest.raises(NoDensityError, match="more than 6 times"):
        jax.eval_shape(ppl.log_prob(nested(lambda x: jnp.where(x > 0, x - 1, x + 1), 3)), 0.5)


def test_nested_folds_are_added_up():
    points = [0.3]
    for _ in range(8):
        points = [1 + sign * x for x in points if x > 0 for sign in (1, -1)]
    got = jax.jit(ppl.log_prob(nested(lambda x: jnp.abs(x - 1), 8)))(0.3)
    assert_allclose(got, np.log(stats.norm.pdf(points).sum()))


def test_nested_bounds_take_one_tail_each():
    program = nested(lambda x: jnp.clip(1.1 * x, -1, 1), 3)
    assert_allclose(jax.jit(ppl.log_prob(program))(1.0), stats.norm.logsf(1.1**-3))


def test_nested_pieces_that_are_one_to_one_are_inverted():
    got = jax.jit(ppl.log_prob(nested(lambda x: jnp.where(x > 0, x, 0.9 * x), 20)))(-0.1)
    assert_allclose(got, stats.norm.logpdf(-0.1, 0, 0.9**20))
