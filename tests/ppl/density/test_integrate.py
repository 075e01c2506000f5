"""Quadrature, against closed forms and sums over fine grids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import distributions as tfd

KEY, norm = random.key(0), stats.norm
GRID = np.linspace(-10, 10, 40001)
GROUPS, COUNTS = np.array([2, 0, 2, 1, 0, 2]), np.array([4, 0, 7, 1, 1, 3])


def with_keys(f, count=2):
    return lambda key, *args: f(*random.split(key, count), *args)


def over_a_normal(log_likelihood):
    return special.logsumexp(norm.logpdf(GRID) + log_likelihood(GRID)) + np.log(GRID[1] - GRID[0])


def shared_rate(counts, p):
    return over_a_normal(lambda z: sum(stats.poisson.logpmf(n, np.exp(p * z)) for n in counts))


def slope(f, p, step=1e-5):
    return (f(p + step) - f(p - step)) / (2 * step)


def rates(a, b, p, shape=()):
    return random.poisson(b, jnp.exp(p * ppl.deterministic("z", random.normal(a, shape))))


def two_gammas(y, p):
    def smooth(z):
        return np.exp(-z - (y - z) / p) / special.gamma(0.5) / special.gamma(0.7) / p**0.7

    return np.log(integrate.quad(smooth, 0, y, weight="alg", wvar=(-0.5, -0.3))[0])


def stepped(a, b, p):
    z = random.normal(a)
    return jnp.where(z > p, z, -z * z) + random.normal(b)


def stepped_density(y, p):
    below = integrate.quad(lambda z: norm.pdf(z) * norm.pdf(y, -z * z), -10, p)[0]
    return np.log(below + integrate.quad(lambda z: norm.pdf(z) * norm.pdf(y, z), p, 10)[0])


# name: (a program of two keys and p, values, the log-density of a value given p)
SCALARS = {
    "sharp": (rates, [0, 400, 20000], lambda y, p: shared_rate([y], p)),
    "two_modes": (
        lambda a, b, p: (p * random.normal(a) - 0.3) ** 2 + 0.01 * random.logistic(b),
        [0.0, 2.0],
        lambda y, p: over_a_normal(lambda z: stats.logistic.logpdf(y, (p * z - 0.3) ** 2, 0.01)),
    ),
    "narrow_support": (
        lambda a, b, p: random.logistic(a) ** 3 + 1e-4 * p * random.uniform(b),
        [0.4, -30.0],
        lambda y, p: np.log(
            -np.diff(special.expit(np.cbrt([y, y - 1e-4 * p])))[0] / (1e-4 * p),
        ),
    ),
    "infinite_at_both_edges": (
        lambda a, b, p: random.gamma(a, 0.5) + p * random.gamma(b, 0.7),
        [3.0],
        two_gammas,
    ),
    "jump_that_moves": (stepped, [1.0], stepped_density),
}


@pytest.mark.parametrize("name", ["sharp", "two_modes", "narrow_support"])
def test_mass_between_the_first_nodes_is_found(name):
    program, ys, exact = SCALARS[name]
    density = jax.vmap(ppl.log_prob(ppl.integrate(with_keys(program))), (0, None))
    assert_allclose(jax.jit(density)(np.array(ys), 1.3), [exact(y, 1.3) for y in ys], 0, 1e-6)


@pytest.mark.parametrize("name", ["infinite_at_both_edges", "jump_that_moves"])
def test_the_gradient_follows_a_jump(name):
    program, (y,), exact = SCALARS[name]
    density = ppl.log_prob(ppl.integrate(with_keys(program)))
    got = jax.jit(jax.value_and_grad(density, 1))(y, 1.3)
    assert_allclose(got, [exact(y, 1.3), slope(lambda p: exact(y, p), 1.3)], 0, 1e-5)


def test_float32_meets_its_own_tolerance():
    with jax.enable_x64(False):
        density = ppl.log_prob(ppl.integrate(with_keys(rates)))
        got = jax.jit(jax.value_and_grad(lambda p: density(np.array([0, 400]), p, (2,))))(1.7)

    def exact(p):
        return shared_rate([0], p) + shared_rate([400], p)

    assert_allclose(got, [exact(1.7), slope(exact, 1.7)], atol=2e-3)


def by_group(a, b, p, groups):
    z = random.normal(a, (4,))  # the last group has no rows
    return random.poisson(b, jnp.exp(0.5 * p * z[groups] + 0.5 * p * z[groups]))


def by_column(a, b, p, _):
    return random.poisson(b, jnp.exp(p * random.normal(a, (3,))), (2, 3)).ravel()


@pytest.mark.parametrize(
    ("program", "groups", "is_traced"),
    [(by_group, GROUPS, True), (by_column, np.arange(6) % 3, False)],
)
def test_each_group_is_an_integral_and_gaps_are_left_out(program, groups, is_traced):
    y = np.ma.array(COUNTS, mask=[0, 0, 1, 1, 0, 0])
    density = ppl.log_prob(ppl.integrate(with_keys(program)))
    got = jax.jit(lambda traced: density(y, 0.8, traced if is_traced else groups))(groups)
    assert_allclose(got, sum(shared_rate(y[groups == g].compressed(), 0.8) for g in range(3)))


def test_crossed_effects_are_refused_or_nan():
    def crossed(a, b, first, second):
        z = random.normal(a, (3,))
        return random.poisson(b, jnp.exp(z[first] - z[second]))

    density = ppl.log_prob(ppl.integrate(with_keys(crossed)))
    with pytest.raises(NoDensityError, match=r"one hidden scalar for each.*as latents"):
        density(COUNTS, GROUPS, GROUPS[::-1] // 2)
    assert np.isnan(jax.jit(density)(COUNTS, GROUPS, GROUPS[::-1] // 2))


def test_what_misses_the_tolerance_is_nan():
    program = with_keys(lambda a, b: jnp.sin(300 * random.normal(a)) + 1e-3 * random.normal(b))
    assert np.isnan(jax.jit(ppl.log_prob(ppl.integrate(program)))(0.2))


def test_a_second_derivative_is_right_or_nan():
    smooth = ppl.log_prob(ppl.integrate(with_keys(rates)))
    exact = slope(lambda p: slope(lambda q: shared_rate([5], q), p, 1e-3), 1.3, 1e-3)
    assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(smooth, 1), 1))(5, 1.3), exact, rtol=1e-4)
    kinked = with_keys(lambda a, b, p: jnp.sinh(p * random.normal(a)) + random.laplace(b))
    density = ppl.log_prob(ppl.integrate(kinked))
    assert np.isnan(jax.jit(jax.jacfwd(jax.jacfwd(density, 1), 1))(0.5, 1.3))


def test_the_scalar_is_recovered():
    counts, program = np.repeat([0, 400], 2000), ppl.integrate(with_keys(rates))
    z = jax.jit(lambda: ppl.recover(program)(KEY, counts, 1.7, counts.shape))()["z"]
    for count in (0, 400):
        weights = np.cumsum(norm.pdf(GRID) * stats.poisson.pmf(count, np.exp(1.7 * GRID)))
        shares = np.interp(z[counts == count], GRID + 2.5e-4, weights / weights[-1])
        assert stats.kstest(shares, "uniform").pvalue > 1e-3


def in_a_site(p):
    ppl.sample("y", ppl.integrate(lambda key: with_keys(rates)(key, p)))


def in_a_plain_site(p):
    ppl.sample("y", lambda key: with_keys(rates)(key, p))


def unnamed(key, p):
    a, b = random.split(key)
    ppl.rv(tfd.Poisson(jnp.exp(p * random.normal(a))), "y")(b)


def test_it_reaches_the_sites_and_the_unnamed_draws_of_a_model():
    for model in (ppl.seed(in_a_site), ppl.integrate(ppl.seed(in_a_plain_site))):
        assert derivation(model, 0.8).endswith("integrated by quadrature, to 1e-06")
    got = jax.jit(ppl.joint_log_prob(ppl.integrate(unnamed)))({"y": 3}, 0.8)
    assert_allclose(got, shared_rate([3], 0.8))


def test_each_step_of_a_series_is_integrated():
    def series(key):
        def step(last, key):
            return (with_keys(rates)(key, 1 / (1 + last)),) * 2

        return lax.scan(step, 0, random.split(key, 3))[1]

    got = jax.jit(ppl.log_prob(ppl.integrate(series)))(np.array([2, 1, 4]))
    assert_allclose(got, shared_rate([2], 1) + shared_rate([1], 1 / 3) + shared_rate([4], 1 / 2))


def test_a_narrow_support_inside_a_loop_is_not_called_impossible():
    def series(a, b):
        z = random.normal(a)
        return lax.map(lambda key: jnp.sin(z) + 1e-6 * random.uniform(key), random.split(b, 2))

    assert np.isnan(jax.jit(ppl.log_prob(ppl.integrate(with_keys(series))))(np.array([0.3, 0.3])))


def derivation(program, *args):
    return ppl.describe(program, *args).rows[0].derivation


def test_it_simulates_as_before_and_prefers_exact_rules():
    program = with_keys(rates)
    assert_allclose(ppl.integrate(program)(KEY, 1.0, (9,)), program(KEY, 1.0, (9,)))
    assert "normal integrated by quadrature, to 0.001" in derivation(
        ppl.integrate(program, 1e-3), 1.0
    )
    exact = with_keys(lambda a, b: random.normal(a) + random.normal(b))
    assert derivation(ppl.integrate(exact)) == derivation(exact)


def test_only_the_draws_inside_it_are_approximated():
    def outside(a, b):
        z = random.normal(a)
        return ppl.integrate(lambda key: random.poisson(key, jnp.exp(z)))(b)

    assert "ppl.integrate" in derivation(with_keys(outside)).partition("refused")[2]


def test_an_atom_that_moves_with_the_scalar_is_refused():
    def sometimes_exact(a, b, c):
        z = random.normal(a)
        return jnp.sin(z) + random.bernoulli(c, 0.5) * random.normal(b)

    with pytest.raises(NoDensityError, match="no point mass that moves"):
        ppl.log_prob(ppl.integrate(with_keys(sometimes_exact, 3)))(0.3)


def test_a_refusal_names_only_what_would_work():
    def walk(a, b):
        return random.poisson(b, jnp.exp(random.normal(a, (3,)).cumsum()))

    assert "Or wrap the program in ppl.integrate" in derivation(with_keys(rates), 1.0)
    with pytest.raises(NoDensityError, match=r"given the random.normal draw.*as latents") as error:
        ppl.log_prob(with_keys(walk))(COUNTS[:3])
    assert "ppl.integrate" not in str(error.value)


@pytest.mark.parametrize("tolerance", [0, 1.5, np.nan, "small"])
def test_a_bad_tolerance_is_an_error(tolerance):
    with pytest.raises(ValueError, match="between 0 and 1"):
        ppl.integrate(rates, tolerance)
