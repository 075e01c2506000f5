"""Derived densities, against SciPy and closed forms."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import distributions as tfd
from tests.checks import assert_trees_close, line_of
from tests.ppl.density import simulators
from tests.ppl.density.simulators import DENSITIES, REFUSED, hmm


def as_arrays(value):
    return tuple(map(np.asarray, value)) if isinstance(value, tuple) else np.asarray(value)


@pytest.mark.parametrize("name", DENSITIES)
def test_density(name):
    program, value, expected = DENSITIES[name]
    assert_trees_close(jax.jit(ppl.log_prob(program))(as_arrays(value)), expected, 1e-7)


@pytest.fixture(scope="module")
def unused_densities():
    """The table with new arrays. JAX remembers the width in which it first read a NumPy array."""
    return runpy.run_path(simulators.__file__)["DENSITIES"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # the table holds float64 arrays
@pytest.mark.parametrize("name", DENSITIES)
def test_density_in_float32(name, unused_densities):
    program, value, expected = unused_densities[name]
    with jax.enable_x64(False):
        got = jax.jit(ppl.log_prob(program))(as_arrays(value))
    assert got.dtype == np.float32
    assert_trees_close(got, expected, 1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    program, word = REFUSED[name]
    value = jax.tree.map(
        lambda t: jnp.ones(t.shape, t.dtype), jax.eval_shape(program, random.key(0))
    )
    with pytest.raises(NoDensityError, match=word) as refusal:
        ppl.log_prob(program)(value)
    assert "simulators.py:" in str(refusal.value) or name == "constant_output"


def test_refusal_gives_the_line_of_the_hidden_draw():
    def program(key):
        first, second = random.split(key)
        scale = random.gamma(first, 2.0)
        return scale * random.normal(second)

    with pytest.raises(NoDensityError) as refusal:
        ppl.log_prob(program)(0.3)
    assert line_of(program, 2) in str(refusal.value)


def test_a_choice_that_may_return_one_element_twice_is_refused():
    def program(key, keep):
        x = random.normal(key, (2,))
        return jnp.where(keep, x, x[::-1])

    value = np.array([0.1, 0.2])
    assert_trees_close(ppl.log_prob(program)(value, False), stats.norm.logpdf(value).sum())
    with pytest.raises(NoDensityError):
        ppl.log_prob(program)(value, np.array([True, False]))


def two_keys(function):
    return lambda key, a: function(*random.split(key), a)


WITH_A_PARAMETER = {
    "outside_the_image": (lambda k, a: jnp.exp(a * random.normal(k, (2,))), [-1.0, 2.0]),
    "outside_the_support": (lambda k, a: random.gamma(k, a, (2,)), [-1.0, 2.0]),
    "clipped": (lambda k, a: jnp.clip(a * random.normal(k, (3,)), -1, 50), [-1.0, 0.3, 50.0]),
    "censored_gamma": (lambda k, a: jnp.minimum(random.gamma(k, a, (2,)), 3), [3.0, 0.3]),
    "rounded": (lambda k, a: jnp.round(jnp.exp(a * random.normal(k, (2,)))), [0.0, 4.0]),
    "threshold": (lambda k, a: random.uniform(k, (2,)) < a / 2, [True, False]),
    "folded": (lambda k, a: jnp.abs(random.exponential(k, (2,)) - a), [0.5, 9.0]),
    "hurdle": (
        two_keys(lambda z, x, a: random.bernoulli(z, a / 2, (2,)) * random.lognormal(x, a, (2,))),
        [0.0, 2.0],
    ),
    "multinomial": (
        lambda k, a: random.multinomial(k, 5, jnp.array([1, a, 2]) / (3 + a)),
        [1, 2, 2],
    ),
    "binomial": (lambda k, a: random.binomial(k, 10, a / 2, (2,)), [3, 10]),
    "inflated_beta": (
        two_keys(lambda z, x, a: random.bernoulli(z, a / 2, (2,)) * random.beta(x, a / 2, 2, (2,))),
        [0.0, 0.3],
    ),
    "inflated_rate": (
        two_keys(lambda z, x, a: random.poisson(x, a * random.bernoulli(z, 0.5, (2,)))),
        [0, 3],
    ),
    "hmm": (lambda k, a: a * hmm(k), [0.4, -0.9, 1.6, 0.1]),
}


@pytest.mark.parametrize("name", WITH_A_PARAMETER)
def test_gradient_is_finite_and_right(name):
    program, value = WITH_A_PARAMETER[name]
    density = jax.jit(jax.value_and_grad(lambda a: ppl.log_prob(program)(np.array(value), a)))
    logp, gradient = density(1.3)
    assert np.isfinite(gradient)
    if name.startswith("outside"):
        assert logp == -np.inf
    else:
        by_differences = (density(1.3 + 1e-6)[0] - density(1.3 - 1e-6)[0]) / 2e-6
        assert_trees_close(gradient, by_differences, 1e-5)


def test_under_vmap_and_with_keywords():
    density = ppl.log_prob(lambda key, *, scale: jnp.maximum(scale * random.normal(key), 0))
    actual = jax.vmap(lambda y: density(y, scale=2))(jnp.array([0.0, 1.0]))
    assert_trees_close(actual, np.array([np.log(0.5), stats.norm.logpdf(1, 0, 2)]))


def test_covariance_with_traced_parameters():
    def density(program):
        return jax.jit(lambda scale: ppl.log_prob(two_keys(program))(np.ones(2), scale))(2.0)

    actual = density(lambda a, b, scale: scale * random.normal(a) + random.normal(b, (2,)))
    assert_trees_close(actual, stats.multivariate_normal(cov=4 + np.eye(2)).logpdf(np.ones(2)))
    with pytest.raises(NoDensityError):
        density(lambda a, b, scale: jnp.full((2, 3), scale) @ random.normal(a, (3,)))


def test_nan_is_not_scored_as_impossible():
    assert np.isnan(ppl.log_prob(lambda key: jnp.exp(random.normal(key)))(np.nan))


def test_value_of_another_shape_or_structure_is_refused():
    density = ppl.log_prob(lambda key: {"x": random.normal(key, (3,))})
    with pytest.raises(ValueError, match=r"\(\).*\(3,\)"):
        density({"x": 0.0})
    with pytest.raises(ValueError, match="structure"):
        density({"y": np.zeros(3)})


def chain(key, n, emit=lambda z, key: z + random.normal(key)):
    def step(z, key):
        pick, noise = random.split(key)
        z = random.bernoulli(pick, jnp.where(z, 0.9, 0.2))
        return z, emit(z, noise)

    return jax.lax.scan(step, False, random.split(key, n))[1]


def coins(key, n):
    return random.bernoulli(key, 0.3, (n,))


def classes(key, n):
    return random.categorical(key, jnp.zeros(3), shape=(n,))


LEVELS = jnp.array([1.0, 2.0, 3.0])
OF_ANY_SIZE = {
    "shift": two_keys(lambda z, x, n: 3.0 * coins(z, n) + random.normal(x, (n,))),
    "index": two_keys(lambda z, x, n: LEVELS[classes(z, n)] * random.normal(x, (n,))),
    "parameter": two_keys(lambda z, x, n: 1.0 * random.poisson(x, LEVELS[classes(z, n)])),
    "rows": two_keys(lambda z, x, n: jnp.eye(3)[classes(z, n)] + random.normal(x, (n, 3))),
    "tfp_rows": two_keys(
        lambda z, x, n: ppl.rv(tfd.MultivariateNormalDiag(jnp.eye(3)[classes(z, n)]))(x)
    ),
    "one_hot": two_keys(
        lambda z, x, n: jax.nn.one_hot(classes(z, n), 3) @ LEVELS + random.normal(x, (n,))
    ),
    "picked": two_keys(
        lambda z, x, n: random.gamma(x, LEVELS, (n, 3))[jnp.arange(n), classes(z, n)]
    ),
    "along_axis": two_keys(
        lambda z, x, n: jnp.take_along_axis(
            random.gamma(x, LEVELS, (n, 3)), classes(z, n)[:, None], 1
        )
    ),
    "where": two_keys(lambda z, x, n: jnp.where(coins(z, n), 0, random.gamma(x, 2.0, (n,)))),
    "product": two_keys(lambda z, x, n: (1 - coins(z, n)) * random.gamma(x, 2.0, (n,))),
    "censored": two_keys(lambda z, x, n: jnp.clip(coins(z, n) + random.normal(x, (n,)), 0, 1)),
    "lanes": lambda key, n: jax.vmap(
        lambda k: jax.lax.cond(
            random.bernoulli((k := random.split(k))[0]), random.normal, random.laplace, k[1]
        )
    )(random.split(key, n)),
    "chain": chain,
    "chains": lambda key, n: jax.vmap(lambda k: chain(k, 40))(random.split(key, n)),
    "path": two_keys(lambda z, x, n: chain(z, n, lambda z, _: z) + random.normal(x, (n,))),
}


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_summing_out_is_linear_in_the_size(name):
    def equations_and_largest_array(n):
        value = jax.eval_shape(lambda: OF_ANY_SIZE[name](random.key(0), n))
        jaxpr = jax.make_jaxpr(lambda y: ppl.log_prob(OF_ANY_SIZE[name])(y, n))(value)
        return len(jaxpr.eqns), max(v.aval.size for eqn in jaxpr.eqns for v in eqn.outvars)

    (few, small), (many, large) = map(equations_and_largest_array, (2000, 4000))
    assert many == few
    assert large <= 2 * small
