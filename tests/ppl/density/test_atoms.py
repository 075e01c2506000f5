"""Point masses and rounding. Expected masses come from running each function on every count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl

RATE = 2.0
COUNTS = np.arange(25)
MASSES = stats.poisson.pmf(COUNTS, RATE)
DATE = 20240101  # float32 can't hold it


@pytest.fixture(autouse=True, params=[False, True], ids=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param):
        yield


def count(key, shape=()):
    return random.poisson(key, RATE, shape)


def densities(program, values, *args):
    def one(value, *args):
        return jnp.exp(ppl.log_prob(program)(value, *args))

    return np.asarray(jax.jit(jax.vmap(one, (0, *[None] * len(args))))(values, *args))


OF_A_COUNT = {
    "recoded_onto_another": lambda n: jnp.where(1.0 * n == 0, 1.0, n),
    "recoded_between": lambda n: jnp.where(1.0 * n != 2, n, 2.5),
    "recoded_by_a_function": lambda n: jnp.where(2.0 * n == 4, 7.0, 1.0 * n),
    "recoded_by_a_sum": lambda n: n + 3.0 * (1.0 * n == 1),
    "recoded_then_compared": lambda n: jnp.where(1.0 * n == 0, 5.0, 1.0 * n) > 2,
    "pieces_that_touch": lambda n: jnp.where(2.0 * n <= 2, 1.0 * n, n + 0.5),
    "shifted_and_back": lambda n: (100 + 0.1 * n) - 100,
    "root_shifted_and_back": lambda n: (jnp.sqrt(n) + 100) - 100,
    "flat_at_an_atom": lambda n: (n - 2.0) ** 3,
    "logarithm": lambda n: jnp.log(n),
    "softplus": lambda n: jax.nn.softplus(n - 2.0),
    "tenths_compared": lambda n: 0.1 * n > 0.3,
    "root_compared": lambda n: jnp.sqrt(n) > 0,
    "tenths_chosen": lambda n: jnp.where(0.1 * n > 0.3, 0.1 * n, -1.0),
    "shifted_and_chosen": lambda n: jnp.where((x := (100 + 0.1 * n) - 100) > 0.35, x, 0.55),
    "censored_tenths_compared": lambda n: 0.1 * jnp.maximum(1.0 * n, 0.5) > 0.3,
    "tenths_censored": lambda n: jnp.maximum(0.1 * n, 0.3),
    "date": lambda n: DATE + n,
    "days_before": lambda n: DATE - 3 * n,
    "date_compared": lambda n: DATE + n > DATE + 2,
    "date_censored": lambda n: jnp.minimum(DATE + n, DATE + 3),
    "date_folded": lambda n: jnp.abs(DATE + n - (DATE + 2)),
    "date_recoded": lambda n: jnp.where(DATE + n == DATE + 1, 0, DATE + n),
    "date_in_an_array": lambda n: (DATE + n)[None, None],
    "large_steps": lambda n: 10_000_019 * n + 7,
    "small_type": lambda n: n.astype(jnp.int8),
}


@pytest.mark.parametrize("name", OF_A_COUNT)
def test_masses_of_a_function_of_a_count(name):
    after = OF_A_COUNT[name]
    images = np.asarray(jax.jit(jax.vmap(after))(COUNTS))
    flat = images.reshape(len(COUNTS))
    is_float = np.issubdtype(flat.dtype, np.floating)
    unseen = [] if flat.dtype == bool else [flat[1] + 0.03, 2.0] if is_float else flat[:2] - 1
    values = np.concatenate([flat[:8], np.asarray(unseen, flat.dtype)])
    same = np.isclose(values[:, None], flat, 1e-6, 0) if is_float else values[:, None] == flat
    got = densities(lambda key: after(count(key)), values.reshape(-1, *images.shape[1:]))
    assert_allclose(got, same @ MASSES, rtol=2e-4)


@pytest.mark.parametrize(
    "after", [lambda n: 1e17 + n, lambda n: jnp.tanh(8.0 * n), lambda n: (n - 3).astype(jnp.uint8)]
)
def test_counts_that_arithmetic_confuses_score_nan(after):
    assert np.isnan(densities(lambda key: after(count(key)), after(jnp.array([4]))))


def test_a_tie_that_the_compiler_decides_is_counted_once_or_refused():
    def program(key):
        x = (100 + 0.1 * count(key)) - 100
        return jnp.where(x > 0.3, x, -1.0)

    total = densities(program, jnp.array([-1.0, 0.3])).sum()
    assert np.isnan(total) or np.isclose(total, MASSES[:4].sum())


def test_a_censoring_bound_that_is_then_recoded_keeps_no_mass():
    def program(key):
        x = jnp.maximum(random.normal(key), 0.3)
        return jnp.where(x > 0.3, x, -1.0)

    assert_allclose(densities(program, jnp.array([-1.0, 0.3])), [stats.norm.cdf(0.3), 0], 1e-5)


def test_few_values_that_wrap_around_are_summed():
    def program(key):
        return (100 * random.randint(key, (), 0, 4)).astype(jnp.int8)

    assert_allclose(densities(program, np.int8([100, -56, 44, 1])), [0.25, 0.25, 0.25, 0])


def test_large_neighbours_among_few_values_stay_apart():
    values = jnp.array([4e6, 4e6 + 1, 4e6 + 2])
    assert_allclose(
        densities(lambda k: 4e6 + random.bernoulli(k, 0.3), values), [0.7, 0.3, 0], 1e-5
    )


OF_A_CENSORED_NORMAL = {
    "small_change_of_a_large_number": lambda x, c: jnp.log(1 + 0.01 * x),
    "shifted_and_back": lambda x, c: (x + 1000) - 1000,
    "steep_at_the_bound": lambda x, c: jnp.sqrt(x - c),
    "flat_at_the_bound": lambda x, c: 5 + (x - c) ** 3,
    "recoded": lambda x, c: jnp.where(x == c, -4.0, x),
    "recoded_by_a_function": lambda x, c: jnp.where(2 * x == 2 * c, -4.0, x),
}


@pytest.mark.parametrize("name", OF_A_CENSORED_NORMAL)
def test_a_bound_keeps_its_mass(name):
    after, bound, x = OF_A_CENSORED_NORMAL[name], jnp.asarray(0.3), jnp.asarray(1.25)

    def program(key, c):
        return after(jnp.maximum(random.normal(key), c), c)

    got = densities(program, after(jnp.stack([bound, x]), bound), bound)
    slope = jax.grad(after)(x, bound)
    assert_allclose(got, [stats.norm.cdf(0.3), stats.norm.pdf(1.25) / slope], rtol=1e-3)


WITH_A_NORMAL = {
    "beside": lambda n, z: ((100 + 0.1 * n) - 100, z),
    "root_beside": lambda n, z: (jnp.sqrt(n), z + n),
    "after": lambda n, z: (z + 500, z + 0.1 * n),
    "root_after": lambda n, z: (z, z + jnp.sqrt(n)),
    "in_a_vector": lambda n, z: jnp.stack([jnp.sqrt(n), z]),
    "decides_a_shift": lambda n, z: (n + 1, jnp.where(1.0 * n == 0, z, z + 2)),
    "date": lambda n, z: (DATE + n, z - n),
}


@pytest.mark.parametrize("name", WITH_A_NORMAL)
def test_a_count_beside_a_density(name):
    def program(key):
        first, second = random.split(key)
        return WITH_A_NORMAL[name](count(first), random.normal(second))

    values = jax.vmap(WITH_A_NORMAL[name], (0, None))(jnp.arange(4), jnp.asarray(0.7))
    assert_allclose(densities(program, values), MASSES[:4] * stats.norm.pdf(0.7), rtol=1e-3)


PATHS = {
    "tenths": lambda n: 300 + jnp.cumsum(0.1 * n),
    "roots": lambda n: jnp.cumsum(jnp.sqrt(n)),
    "dates": lambda n: DATE + jnp.cumsum(n),
    "reversed_dates": lambda n: (DATE + n)[::-1],
    "scan": lambda n: lax.scan(lambda x, n: (x + 0.1 * n,) * 2, jnp.asarray(300.0), n)[1],
}


@pytest.mark.parametrize("name", PATHS)
def test_a_path_of_counts(name):
    steps = np.array([[3, 0, 1], [0, 2, 7]])
    got = densities(lambda key: PATHS[name](count(key, (3,))), jax.vmap(PATHS[name])(steps))
    assert_allclose(got, MASSES[steps].prod(1), rtol=1e-4)


def test_a_count_that_switches_another_draw_off():
    def program(key):
        first, second = random.split(key)
        level = 1.0 * count(first)
        return level, level * random.bernoulli(second, 0.3)

    got = densities(program, (jnp.array([0.0, 2, 2, 2]), jnp.array([0.0, 0, 2, 1])))
    assert_allclose(got, [MASSES[0], 0.7 * MASSES[2], 0.3 * MASSES[2], 0], rtol=1e-5)


def test_a_traced_factor_of_zero_gives_nan():
    for after in (lambda x: x, jnp.cumsum):
        program = lambda key, scale: after(scale * count(key, (2,)))  # noqa: B023, E731
        assert np.isnan(densities(program, jnp.zeros((1, 2)), 0.0))


def test_a_branch_on_a_returned_draw():
    def program(key):
        first, second = random.split(key)
        z, n = random.normal(first), random.randint(second, (), 0, 6)
        return z, lax.cond(z > 1, lambda: n // 2, lambda: n % 2)

    got = densities(program, (jnp.array([0.0, 2.0]), jnp.array([1, 1])))
    assert_allclose(got, stats.norm.pdf([0, 2]) * [1 / 2, 1 / 3], rtol=1e-5)


def test_constants_among_the_parts_of_a_mixture():
    def program(key):
        first, second, third = random.split(key, 3)
        parts = jnp.array([random.normal(first), 0.5, count(second), 2.0])
        return parts[random.randint(third, (), 0, 4)]

    expected = [1, MASSES[2] + 1, MASSES[1], stats.norm.pdf(0.2)]
    assert_allclose(densities(program, jnp.array([0.5, 2, 1, 0.2])), np.divide(expected, 4), 1e-5)


def test_a_comparison_that_cannot_be_solved_is_refused():
    def program(key):
        n = 1.0 * count(key)
        return jnp.where(jnp.abs(n - 3) == 1, n + 0.5, n)

    with pytest.raises(NoDensityError, match=r"test_atoms\.py"):
        ppl.log_prob(program)(2.5)


IGNORING = {
    "switch": lambda x, on: on * x,
    "where": lambda x, on: jnp.where(on, x, 0.0),
    "index": lambda x, on: jnp.stack([0.0, x])[on.astype(int)],
}


@pytest.mark.parametrize("name", IGNORING)
def test_a_piece_that_may_ignore_its_draw_has_only_the_mass_of_its_side(name):
    def program(key):
        first, second = random.split(key)
        z = random.normal(first)
        return jnp.where(z < 1, IGNORING[name](z, random.bernoulli(second, 0.4)), 5.0)

    expected = [0.6 * stats.norm.cdf(1), 0.4 * stats.norm.pdf(0.5), stats.norm.sf(1)]
    assert_allclose(densities(program, jnp.array([0, 0.5, 5])), expected, rtol=1e-5)


def test_a_cond_whose_arms_are_written_out_is_refused_cleanly():
    def program(key):
        first, second, third = random.split(key, 3)
        z, n = random.laplace(first) + random.normal(second), random.randint(third, (), 2, 6)
        return z, lax.cond(z > 0, lambda: n // 2, lambda: n % 2)

    with pytest.raises(NoDensityError, match="laplace"):
        ppl.log_prob(program)((0.5, 1))


@pytest.mark.parametrize("atom", [0.0, 1.5])
def test_an_atom_does_not_hide_a_part_that_has_collapsed_onto_it(atom):
    def program(key, scale):
        first, second = random.split(key)
        return jnp.where(random.bernoulli(first), atom + scale * random.exponential(second), atom)

    assert_allclose(densities(program, jnp.array([atom]), 2.0), 0.5, rtol=1e-5)
    assert np.isnan(densities(program, jnp.array([atom]), 0.0))


def test_arithmetic_after_a_cast_to_integers_is_not_taken_to_wrap():
    got = densities(lambda key: random.normal(key).astype(int) + 1, jnp.array([1, 2]))
    assert_allclose(got, np.diff(stats.norm.cdf([-1, 1, 2])), rtol=1e-5)


def test_nested_pieces_with_traced_constants_keep_their_atoms():
    def program(key, first, second):
        x = random.normal(key)
        x = jnp.where(x > 1, x, -1.0)
        return jnp.where(x > first, x, second)

    got = densities(program, jnp.array([0.5, 2]), 0.0, 0.5)
    assert_allclose(got, [stats.norm.cdf(1), stats.norm.pdf(2)], rtol=1e-5)


def test_flags_inside_a_function_of_a_count_stay_flags():
    def program(key):
        first, second = random.split(key)
        x = count(first) - 1.0
        switched = x * random.bernoulli(second, 0.7)
        return x + 1.0 * ((switched > -0.5) & (switched < 2.0))

    with pytest.raises(NoDensityError, match="poisson"):
        ppl.log_prob(program)(1.0)
