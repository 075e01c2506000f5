"""A normal value that is seen or not, by the sign of a correlated one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy.stats import norm

from gemsbok import ppl
from tests.ppl.density.closed_forms import (
    assert_density,
    assert_density_and_slope,
    assert_recovered,
    assert_refused,
    of_one_key,
)
from tests.ppl.density.test_recover import named

W, Y, RHO = np.array([0.2, -0.4, 1.0]), np.array([1.2, 0.0, 2.5]), 0.6
SEEN, OTHER = Y != 0, np.sqrt(1 - RHO**2)


def on_a_side(y, p, sign=1):
    """The density of p + 2 u, and the chance that W + v has a sign, with u and v correlated."""
    return norm.logpdf(y, p, 2) + norm.logcdf(sign * (W + RHO * (y - p) / 2) / OTHER)


def heckman(p):
    return np.where(SEEN, on_a_side(Y, p), norm.logcdf(-W))


def outcome_first(a, b, p, w=W):
    u = named("u", random.normal(a, w.shape))
    return p + 2 * u, w + RHO * u + OTHER * named("e", random.normal(b, w.shape))


def selection_first(a, b, p):
    v = random.normal(a, (3,))
    return p + 2 * (RHO * v + OTHER * random.normal(b, (3,))), W + v


def together(a, b, p):
    cov = jnp.array([[4, 2 * RHO], [2 * RHO, 1]])
    noise = random.multivariate_normal(a, jnp.zeros(2), cov, (3,))
    return p + noise[:, 0], W + noise[:, 1]


def by_row(a, b, p):
    def row(key, w):
        u, e = random.normal(key, (2,))
        return p + 2 * u, w + RHO * u + OTHER * e

    return jax.vmap(row)(random.split(a, 3), W)


@pytest.mark.parametrize("pair", [outcome_first, selection_first, together, by_row])
def test_with_its_flag(pair):
    def program(a, b, p):
        y, margin = pair(a, b, p)
        return margin > 0, jnp.where(margin > 0, y, 0.0)

    check = assert_density_and_slope if pair is outcome_first else assert_density
    check(program, (SEEN, Y), heckman)


# name: (the result from the outcome and the margin, its value, its log-density)
SPELLINGS = {
    "product": (lambda y, s: (s >= 0) * y, Y, heckman),
    "negated": (lambda y, s: jnp.where(~(s > 0), 0.0, y), Y, heckman),
    "wage": (
        lambda y, s: (jnp.where(s < 0, 0.0, jnp.exp(y)), (s < 0).astype(int)),
        (SEEN * np.exp(Y), 1 * ~SEEN),
        lambda p: heckman(p) - Y,
    ),
    "missing_unless_selected": (
        lambda y, s: (y, s > 0),
        (np.ma.array(Y, mask=~SEEN), SEEN),
        heckman,
    ),
    "always_seen": (lambda y, s: (y, s > 0), (Y, SEEN), lambda p: on_a_side(Y, p, 2 * SEEN - 1)),
    "two_regimes": (
        lambda y, s: jnp.where(s > 0, y, 1 - y),
        Y,
        lambda p: np.logaddexp(on_a_side(Y, p), on_a_side(1 - Y, p, -1)),
    ),
    "flag_that_disagrees": (
        lambda y, s: (s > 0, jnp.where(s > 0, y, 0.0)),
        (np.zeros(3, bool), Y),
        lambda p: -np.inf,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    result, value, exact = SPELLINGS[name]
    assert_density(lambda a, b, p: result(*selection_first(a, b, p)), value, exact)


def selected(a, b, p=1.0, w=W):
    y, margin = outcome_first(a, b, p, w)
    return jnp.where(margin > 0, y, 0.0)


def test_recovery():
    assert_recovered(selected, [1, 0, 1])


def test_many_rows_take_linear_memory():
    zeros = np.zeros(100_000)
    compiled = jax.jit(ppl.log_prob(of_one_key(selected))).lower(zeros, 1.0, zeros).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * 1000


def chosen(y, margin):
    return jnp.where(margin > 0, y, 0.0)


REFUSED = {
    "another_rows_noise": lambda u, e: chosen(u, u[::-1] + e),
    "shared_noise": lambda u, e: chosen(u, u + e[0]),
    "not_affine": lambda u, e: chosen(u, u**3 + e),
    "then_censored": lambda u, e: jnp.minimum(chosen(u, u + e), 1.0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    def program(a, b):
        return REFUSED[name](random.normal(a, (3,)), random.normal(b, (3,)))

    assert_refused(program, "random.normal")
