"""Each of jax.random's samplers is scored as it really draws, whatever its arguments."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl._density.draws.samplers import JIT_NAMES
from tests.generators.check_density import judge
from tests.generators.simulation import Draws, as_rows

COUNT = 20_000
KEY = random.key(0)


def uniform(key, low, high, shape):
    return random.uniform(key, shape, minval=low, maxval=high)


def randint(dtype=int):
    return lambda key, low, stop, shape: random.randint(key, shape, low, stop, dtype)


def narrow(sampler, dtype):
    return lambda key, *arguments, shape: sampler(key, *arguments, shape, dtype)


def choice(key, p, shape):
    return random.choice(key, 3, shape, p=p)


def by_svd(key, cov, shape):
    return random.multivariate_normal(key, jnp.zeros(2), cov, shape, method="svd")


def verdicts(sampler, arguments, *, traced):
    """The oracle's judgements on JAX's own draws, among which an atom is a value that repeats.

    There is one for each of `traced`, which says whether the density's arguments go through a jit.
    """
    arguments = copy.deepcopy(arguments)  # JAX mistakes an array that it saw in another precision
    results = jax.jit(lambda key: sampler(key, *arguments, shape=(COUNT,)))(KEY)
    values = as_rows(results)
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_discrete = len(counts) < COUNT / 10
    moves = ~(is_discrete | (counts[places].reshape(values.shape) > 20))
    types = jax.ShapeDtypeStruct(results.shape[1:], results.dtype)
    log_prob = ppl.log_prob(lambda key, *arguments: sampler(key, *arguments, shape=()))

    def score(values, *given):
        return jax.vmap(lambda value: log_prob(value, *(given or arguments)))(values)

    draws = Draws(values, moves, np.zeros(COUNT, bool), types)
    return [
        judge(draws, lambda values, given=arguments * is_traced: jax.jit(score)(values, *given))
        for is_traced in traced
    ]


ORDINARY = {
    "ball": (lambda key, p, shape: random.ball(key, 2, p, shape), 1.5),
    "bernoulli": (random.bernoulli, 0.3),
    "beta": (random.beta, 2.0, 3.0),
    "binomial": (random.binomial, 5, 0.4),
    "cauchy": (random.cauchy,),
    "chisquare": (random.chisquare, 3.0),
    "dirichlet": (
        lambda key, a, shape: random.dirichlet(key, a, shape)[..., :2],
        np.arange(2.0, 5),
    ),
    "double_sided_maxwell": (random.double_sided_maxwell, 0.5, 2.0),
    "exponential": (random.exponential,),
    "f": (random.f, 4.0, 9.0),
    "gamma": (random.gamma, 2.5),
    "generalized_normal": (random.generalized_normal, 1.5),
    "geometric": (random.geometric, 0.3),
    "gumbel": (random.gumbel,),
    "laplace": (random.laplace,),
    "loggamma": (random.loggamma, 0.7),
    "logistic": (random.logistic,),
    "lognormal": (random.lognormal, 0.5),
    "maxwell": (random.maxwell,),
    "multivariate_normal": (by_svd, np.array([[2.0, 0.6], [0.6, 1.0]])),
    "normal": (random.normal,),
    "pareto": (random.pareto, 3.0),
    "poisson": (random.poisson, 12.5),
    "rademacher": (random.rademacher,),
    "randint": (randint(), -2, 5),
    "rayleigh": (random.rayleigh, 1.5),
    "t": (random.t, 4.0),
    "triangular": (random.triangular, -1.0, 0.5, 1.0),
    "truncated_normal": (random.truncated_normal, -0.5, 2.0),
    "uniform": (uniform, -1, 2),
    "wald": (random.wald, 1.5),
    "weibull_min": (random.weibull_min, 2.0, 1.5),
}
REINTERPRETED = {
    "fractional_bounds": (randint(), 0.5, 4.5),
    "negative_fractional_bounds": (randint(), -2.5, -0.5),
    "reversed_bounds": (randint(), 3, 1),
    "bound_below_the_dtype": (randint("uint32"), -2, 3),
    "bound_above_the_dtype": (randint("int8"), 125, 300),
    "fractional_trials": (random.binomial, 4.7, 0.4),
    "certain_trials": (random.binomial, 4, 1.0),
    "chance_above_one": (random.bernoulli, 1.5),
    "rate_of_zero": (random.poisson, 0.0),
    "certain_success": (random.geometric, 1.0),
    "weights_that_are_no_probabilities": (choice, np.array([1.0, 2.0, 5.0])),
    "mirrored_scale": (random.double_sided_maxwell, 0.5, -2.0),
}
STRAYING = {
    "reversed_interval": (uniform, 3.0, 1.0),
    "empty_interval": (uniform, 1.0, 1.0),
    "reversed_truncation": (random.truncated_normal, 2.0, 1.0),
    "mode_outside": (random.triangular, 0.0, 2.0, 1.0),
    "negative_rate": (random.poisson, -1.0),
    "rate_beyond_the_dtype": (narrow(random.poisson, "int8"), 120.0),
    "chance_above_one": (random.geometric, 1.5),
    "chance_of_zero": (narrow(random.geometric, "int32"), 0.0),
    "negative_chance": (random.geometric, -0.5),
    "wait_beyond_the_dtype": (narrow(random.geometric, "int8"), 0.01),
    "coarse_chance": (random.bernoulli, np.asarray(0.001, jnp.bfloat16)),
    "unsigned_signs": (narrow(random.rademacher, "uint8"),),
    "negative_scale": (random.rayleigh, -1.0),
    "negative_concentration": (random.weibull_min, 1.0, -2.0),
    "negative_exponent": (random.pareto, -2.0),
    "negative_shape": (random.gamma, -0.3),
    "negative_power": (random.generalized_normal, -3.0),
}


def test_every_sampler_is_tried():
    assert {name.lstrip("_") for name in JIT_NAMES} - set(ORDINARY) == {"shuffle"}


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("name", ORDINARY)
def test_a_sampler_matches_its_own_draws(name, x64):
    sampler, *arguments = ORDINARY[name]
    with jax.enable_x64(x64):
        assert verdicts(sampler, arguments, traced=[x64]) == [("right", "")]


@pytest.mark.slow
@pytest.mark.parametrize("name", REINTERPRETED)
def test_arguments_are_read_as_jax_reads_them(name):
    sampler, *arguments = REINTERPRETED[name]
    with jax.enable_x64(False):
        assert verdicts(sampler, arguments, traced=[False, True]) == [("right", "")] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", STRAYING)
def test_draws_from_some_other_law_are_refused_or_nan(name):
    sampler, *arguments = STRAYING[name]
    program = lambda key, *arguments: sampler(key, *arguments, shape=(50,))  # noqa: E731
    value = jax.jit(lambda key: program(key, *arguments))(KEY)
    with pytest.raises(NoDensityError, match=r"test_samplers\.py.*doesn't draw from"):
        ppl.log_prob(program)(value, *arguments)
    if arguments:
        assert np.isnan(jax.jit(ppl.log_prob(program))(value, *arguments))


def test_an_asymmetric_covariance_has_no_density_under_svd():
    log_prob = ppl.log_prob(lambda key, cov: by_svd(key, cov, ()))
    assert np.isnan(jax.jit(log_prob)(np.zeros(2), np.array([[2.0, 1.0], [0.0, 1.0]])))


def test_only_the_lane_that_strays_is_nan():
    def program(key, tops):
        def lane(key, top):
            return jnp.floor(uniform(key, 0.5, top, (3,)))

        return jax.vmap(lane)(random.split(key), tops)

    log_prob, value = jax.jit(ppl.log_prob(program)), np.array([[0.0] * 3, [1.0] * 3])
    assert_allclose(log_prob(value, np.array([1.5, 2.5])), 6 * np.log(0.5))
    assert np.isnan(log_prob(value, np.array([0.0, 2.5])))
    assert log_prob(value, np.array([1.5, 0.0])) == -np.inf


def test_a_drawn_argument_strays_only_if_it_can():
    def pair(first):
        def program(key):
            keys = random.split(key)
            return (x := first(keys[0])), random.rayleigh(keys[1], x)

        return ppl.log_prob(program)

    assert pair(random.exponential)((-0.5, -1.0)) == -np.inf
    assert np.isnan(pair(random.normal)((-0.5, -1.0)))
    expected = stats.norm.logpdf(0.5) + stats.rayleigh.logpdf(1, scale=0.5)
    assert_allclose(pair(random.normal)((0.5, 1.0)), expected)


@pytest.mark.parametrize("name", sorted({*JIT_NAMES, "_orthogonal"}))
def test_a_users_jit_is_opened_whatever_its_name(name):
    def shifted(key, shift):
        return shift + random.normal(key)

    shifted.__name__ = name
    shifts = np.array([0.5, 1.0])

    def program(key):
        first, rest = random.split(key)
        lanes = jax.vmap(jax.jit(shifted))(random.split(rest), shifts)
        return jax.jit(shifted)(first, jnp.asarray(2.0).astype("float32")), lanes

    got = ppl.log_prob(program)((0.0, np.zeros(2)))
    assert_allclose(got, stats.norm.logpdf([2, *shifts]).sum())
