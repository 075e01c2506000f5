"""Order statistics."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats
from scipy.stats import norm

from gemsbok import ppl
from gemsbok.ppl import distributions as tfd
from gemsbok.ppl._density.program import Density, trace_program
from tests.ppl.density.closed_forms import (
    assert_density,
    assert_density_and_slope,
    assert_recovered,
    assert_refused,
)
from tests.ppl.density.test_recover import named

X, N, SCALES = np.array([0.3, 1.2, 2.0]), np.array([1, 0, 0.5]), np.array([[1.0], [2.0]])


def draws(key, p, shape=(5,)):
    return p + random.normal(key, shape)


def of_rank(rank, x, p):
    """Of five. The probability below an order statistic has a beta distribution."""
    return stats.beta.logpdf(norm.cdf(x, p), rank + 1, 5 - rank) + norm.logpdf(x, p)


def lowest_and_highest(p):
    return np.log(20) + norm.logpdf(X[::2], p).sum() + 3 * np.log(np.diff(norm.cdf(X[::2], p)))


EXACT = {
    "descending_columns": (
        lambda a, b, p: jnp.sort(SCALES.T * draws(a, p, (3, 2)), 0, descending=True),
        X[::-1, None] * SCALES.T,
        lambda p: 2 * np.log(6) + 2 * norm.logpdf(X, p).sum() - 3 * np.log(2),
    ),
    "median": (lambda a, b, p: jnp.sort(draws(a, p, (3, 5)))[:, 2], X, lambda p: of_rank(2, X, p)),
    "top_two": (
        lambda a, b, p: lax.top_k(draws(a, p), 2)[0],
        X[:0:-1],
        lambda p: np.log(20) + norm.logpdf(X[1:], p).sum() + 3 * norm.logcdf(X[1], p),
    ),
    "ends_by_a_mask": (
        lambda a, b, p: jnp.sort(draws(a, p)),
        np.ma.array([0.3, 0, 0, 0, 2.0], mask=[0, 1, 1, 1, 0]),
        lowest_and_highest,
    ),
    "ends": (lambda a, b, p: jnp.sort(draws(a, p))[jnp.array([0, -1])], X[::2], lowest_and_highest),
    "one_element": (lambda a, b, p: jnp.sort(draws(a, p))[-2], 1.2, lambda p: of_rank(3, 1.2, p)),
    "rows_of_a_distribution": (
        lambda a, b, p: jax.vmap(lambda k, s: jnp.sort(ppl.rv(tfd.Gamma(jnp.full(3, p), s))(k)))(
            random.split(a), SCALES[:, 0]
        ),
        np.stack([X, X]),
        lambda p: 2 * np.log(6) + stats.gamma.logpdf(X, p, 0, 1 / SCALES).sum(),
    ),
    "spacings": (
        lambda a, b, p: jnp.diff(jnp.sort(p * random.exponential(a, (3,))), prepend=0.0),
        X,
        lambda p: stats.expon.logpdf(X, 0, p / np.array([3, 2, 1])),
    ),
    "mixture": (
        lambda a, b, p: jnp.sort(draws(a, p * random.bernoulli(b, 0.5, (3,)), (3,))),
        X,
        lambda p: np.log(6) + np.log((norm.pdf(X) + norm.pdf(X, p)) / 2).sum(),
    ),
    "unlike": (
        lambda a, b, p: jnp.sort(draws(a, p * N, (3,))),
        X,
        lambda p: np.log(sum(norm.pdf(x, p * N).prod() for x in itertools.permutations(X))),
    ),
    "out_of_order": (lambda a, b, p: jnp.sort(draws(a, p, (3,))), X[::-1], lambda p: -np.inf),
}


@pytest.mark.parametrize("name", EXACT)
def test_density(name):
    check = (
        assert_density_and_slope
        if name in ("descending_columns", "ends_by_a_mask")
        else assert_density
    )
    check(*EXACT[name])


def test_each_term_is_given_the_ones_before():
    """The gaps between sorted exponential draws are independent and exponential."""
    jaxpr = trace_program(lambda key: jnp.sort(random.exponential(key, (3,)))).jaxpr
    terms = jax.jit(lambda x: Density.of(jaxpr).score([x]).terms)(X)
    assert_allclose(terms, stats.expon.logpdf(np.diff(X, prepend=0), 0, 1 / np.array([3, 2, 1])))


def test_recovery():
    assert_recovered(lambda a, b: lax.top_k(named("x", draws(a, 0.5, (4,))), 3)[0], [1, 0, 1])


def test_recovery_of_unlike_draws():
    assert_recovered(lambda a, b: jnp.sort(named("x", draws(a, N[:, None], (3, 2))), 0))


REFUSED = {
    "unlike_means": lambda a, b: jnp.sort(draws(a, np.arange(7) // 6, (7,))),
    "unlike_shapes": lambda a, b: jnp.sort(random.gamma(a, np.arange(1.0, 8))),
    "unlike_families": lambda a, b: lax.top_k(jnp.stack([random.normal(a), random.gumbel(b)]), 1)[
        0
    ],
    "counts": lambda a, b: jnp.sort(random.poisson(a, 2.0, (3,))),
    "dependent": lambda a, b: jnp.sort(draws(a, random.normal(b))),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    assert_refused(REFUSED[name], "independent draws of one continuous law")
