"""Linear-Gaussian series, against the normal distribution that a dense Jacobian gives."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import ppl
from tests.ppl.density.state_spaces import SERIES

P, STEP = 0.7, 1e-5
KEY = random.key(0)


class Dense:
    """A series as `mean + jacobian @ noise`, where each key stands for a stretch of the noise."""

    def __init__(self, series):
        sizes = {}

        def listed(key, shape):
            note = lambda data: sizes.__setitem__(tuple(data.tolist()), math.prod(shape))
            jax.debug.callback(note, random.key_data(key))
            return jnp.zeros(shape)

        out = jax.jit(partial(series, listed))(KEY, P)
        jax.effects_barrier()
        keys, starts = np.array(list(sizes), np.uint32), np.cumsum([0, *sizes.values()])

        def run(noise, p):
            def normal(key, shape):
                start = jnp.asarray(starts)[(random.key_data(key) == keys).all(1).argmax()]
                return lax.dynamic_slice(noise, [start], [math.prod(shape)]).reshape(shape)

            return ravel_pytree(ppl.trace(partial(series, normal))(KEY, p))[0]

        points = np.eye(starts[-1] + 1, starts[-1], -1)
        self.run = partial(jax.jit(jax.vmap(run, (0, None))), points)
        flat, self.unravel = ravel_pytree(out)
        self.size, rng = len(flat), np.random.default_rng(0)
        mean, cov = self.moments(P)
        self.y = rng.multivariate_normal(mean[: self.size], cov[: self.size, : self.size])
        self.seen = np.flatnonzero(rng.random(self.size) < 0.7)[:-3]

    def moments(self, p):
        """Of the result, followed by the named values."""
        mean, *columns = np.asarray(self.run(p))
        return mean, (columns - mean).T @ (columns - mean)

    def log_density(self, p, seen):
        mean, cov = self.moments(p)
        factor = np.linalg.cholesky(cov[np.ix_(seen, seen)])
        z = np.linalg.solve(factor, self.y[seen] - mean[seen])
        return stats.norm.logpdf(z).sum() - np.log(np.diag(factor)).sum()

    def given(self, seen):
        mean, cov = self.moments(P)
        gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen]).T
        return mean + gain @ (self.y[seen] - mean[seen]), cov - gain @ cov[seen]

    def with_gaps(self):
        y = np.full(self.size, np.nan)
        y[self.seen] = self.y[self.seen]
        return jax.tree.map(np.ma.masked_invalid, jax.device_get(self.unravel(y)))


@cache
def dense(name):
    return Dense(SERIES[name])


def simulator(name):
    return partial(SERIES[name], random.normal)


def assert_right_density(program, exact, y, seen):
    density = jax.jit(jax.value_and_grad(lambda p: ppl.log_prob(program)(y, p)))
    above, at, below = (exact.log_density(P + step, seen) for step in (STEP, 0, -STEP))
    assert_allclose(density(P), [at, (above - below) / (2 * STEP)], rtol=1e-5, atol=1e-5)


def assert_drawn_from(draws, mean, cov):
    count, sd = len(draws), np.sqrt(np.abs(np.diag(cov)))
    np.testing.assert_array_less(abs(draws.mean(0) - mean), 5 * sd / count**0.5 + 1e-7)
    error = 6 * np.outer(sd, sd) * (2 / count) ** 0.5 + 1e-7
    np.testing.assert_array_less(abs(np.cov(draws.T) - cov), error)


@pytest.mark.parametrize("name", SERIES)
def test_density_and_gradient(name):
    exact = dense(name)
    assert_right_density(simulator(name), exact, exact.unravel(exact.y), np.arange(exact.size))


@pytest.mark.parametrize("name", SERIES)
def test_gaps_are_left_out(name):
    exact = dense(name)
    assert_right_density(simulator(name), exact, exact.with_gaps(), exact.seen)


@pytest.mark.parametrize("name", SERIES)
def test_paths_gaps_and_forecasts_are_drawn_given_the_data(name):
    exact = dense(name)
    program = lambda key: ppl.deterministic("_result", simulator(name)(key, P))
    y = exact.with_gaps()
    draw = lambda key: ravel_pytree(ppl.recover(program)(key, y))[0]
    draws = jax.jit(jax.vmap(draw))(random.split(KEY, 2000))
    assert_drawn_from(np.asarray(draws), *exact.given(exact.seen))
