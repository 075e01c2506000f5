"""`//` and `%` of counts and of continuous draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats
from scipy.stats import norm, poisson

from gemsbok import ppl
from tests.ppl.density.closed_forms import (
    assert_density,
    assert_density_and_slope,
    assert_recovered,
    assert_refused,
)
from tests.ppl.density.test_recover import named

X, N, TURNS = np.array([0.3, 1.2, 0.0]), np.array([1, 2, 0]), np.arange(-3000, 3000)[:, None]


def normals(key, p):
    return p * random.normal(key, (3,))


EXACT = {
    "wrapped_normal": (
        lambda a, b, p: (1 + normals(a, 0.4)) % p,
        X,
        lambda p: np.log(norm.pdf(X + p * TURNS, 1, 0.4).sum(0)),
    ),
    "wrapped_exponential": (
        lambda a, b, p: 10 * p * random.exponential(a, (3,)) % 2.0,
        X + 0.1,
        lambda p: stats.truncexpon.logpdf(X + 0.1, 0.2 / p, 0, 10 * p),
    ),
    "bins": (
        lambda a, b, p: normals(a, 2.0) // p,
        N - 1.0,
        lambda p: np.log(norm.cdf(N * p / 2) - norm.cdf((N - 1) * p / 2)),
    ),
    "halved_count": (
        lambda a, b, p: (random.poisson(a, p, (3,)) - 3) // 2,
        N - 1,
        lambda p: np.log(poisson.pmf(2 * N + 1, p) + poisson.pmf(2 * N + 2, p)),
    ),
    "parity": (
        lambda a, b, p: random.geometric(a, 1 / p) % 2 == 0,
        True,
        lambda p: np.log((p - 1) / (2 * p - 1)),
    ),
    "large_counts_in_lanes": (
        lambda a, b, p: jax.vmap(lambda k, m: random.poisson(k, 500 * p) % m)(
            random.split(a, 3), 100 + N
        ),
        N,
        lambda p: np.log(poisson.pmf(N + (100 + N) * TURNS, 500 * p).sum(0)),
    ),
    "bounded": (
        lambda a, b, p: lax.rem(random.uniform(a, (3,), maxval=3.0), 2.0),
        X,
        lambda p: np.log([2 / 3, 1 / 3, 2 / 3]),
    ),
    "wrapped_then_compared": (
        lambda a, b, p: p * random.exponential(a) % 1.0 < 0.25,
        True,
        lambda p: np.log(np.expm1(-0.25 / p) / np.expm1(-1 / p)),
    ),
    "past_the_period": (lambda a, b, p: 3 * random.uniform(a, (3,)) % 1.0, X, lambda p: -np.inf),
    "too_many_turns": (lambda a, b, p: p * random.cauchy(a) % 1.0, 0.3, lambda p: np.nan),
    "negative_period": (lambda a, b, p: normals(a, 1.0) // -p, 1.0 * N, lambda p: np.nan),
}


@pytest.mark.parametrize("name", EXACT)
def test_density(name):
    check = assert_density_and_slope if name in ("wrapped_normal", "bins") else assert_density
    check(*EXACT[name])


def test_recovery():
    assert_recovered(lambda a, b: named("x", random.exponential(a, (2,))) % 1.5, [1, 0])


def test_a_function_is_not_known_by_its_name():
    @jax.jit
    def remainder(x, period):
        return x / period

    got = ppl.log_prob(lambda key: remainder(random.normal(key), 2.0))(0.3)
    np.testing.assert_allclose(got, norm.logpdf(0.3, 0, 0.5))


REFUSED = {
    "rounded_atoms": (lambda a, b: 0.1 * random.poisson(a, 3.0) % 0.3, "binary fraction"),
    "negative_period": (lambda a, b: random.normal(a) % -1.0, "positive divisor"),
    "sign_kept": (lambda a, b: jnp.fmod(random.normal(a), 1.0), "random.normal"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    assert_refused(*REFUSED[name])
