"""A simulator's continuous draws as sites of their own, against the same models written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import distributions as tfd
from gemsbok.ppl._internal import OpenedRun, Opener, with_latent_draws

KEY, norm = random.key(0), stats.norm
RNG = np.random.default_rng(0)
Y, Z, COUNTS = RNG.normal(size=5), RNG.normal(size=5), np.array([3, 0, 1, 6, 2])


def as_site(simulator):
    """A model with a scale p, and the simulator of a key and p as its site y."""

    @ppl.seed
    def model():
        p = ppl.sample("p", tfd.Exponential(1))
        return ppl.sample("y", lambda key: simulator(key, p))

    return model


def series(step, start=0.0, length=5):
    """A simulator from `step(state, two keys, p)`."""

    def simulator(key, p):
        keys = random.split(key, (length, 2))
        return lax.scan(lambda state, keys: step(state, *keys, p), start, keys)[1]

    return simulator


def volatility(h, a, b, p):
    h = ppl.deterministic("h", 0.8 * h + p * random.normal(a))
    return h, jnp.exp(h / 2) * random.normal(b)


def centred(h, a, b, p):
    h = ppl.rv(tfd.Normal(0.8 * h, p))(a)
    return h, ppl.rv(tfd.Poisson(jnp.exp(h)))(b)


def fed(last, a, b, p):
    h = ppl.rv(tfd.Normal(0.3 * last, p))(a)
    count = random.poisson(b, jnp.exp(jnp.sin(h)))
    return 1.0 * count, count


def fed_by_quantile(last, a, b, p):
    h = ppl.rv(tfd.Weibull(2, p + last))(a)
    count = random.poisson(b, jnp.sqrt(h))
    return 1.0 * count, count


def noise_first(key, p):
    a, b = random.split(key)
    noise = random.normal(a, (5,))
    return noise * jnp.exp(p * random.normal(b, (5,)).cumsum())


def partly_normal(key, p):
    a, b, c = random.split(key, 3)
    return random.normal(a) + p * random.normal(b, (5,)) + random.laplace(c, (5,)) ** 3


def censored(h, a, b, p):
    h, y = volatility(h, a, b, p)
    return h, jnp.maximum(y, 0)


def in_a_branch(key, p):
    a, b = random.split(key)
    rate = lax.cond(p > 0.5, lambda: jnp.exp(random.normal(a, (5,))), lambda: jnp.ones(5))
    return random.poisson(b, rate)


def from_a_table(key, p):
    def step(h, noise):
        h = 0.8 * h + noise[1]
        return h, jnp.exp(h / 2) * noise[0]

    return lax.scan(step, 0.0, random.normal(key, (5, 2)) * jnp.stack([1, p]))[1]


def states(p, noise=Z):
    return p * np.tril(0.8 ** np.subtract.outer(*[np.arange(5.0)] * 2)) @ noise


def before(x):
    return np.append(0, x[:-1])


def tobit(y, scale):
    return np.where(y > 0, norm.logpdf(y, 0, scale), np.log(0.5))


# name: (simulator, y, the terms of the log-density of Z and y, given p)
CASES = {
    "volatility": (
        series(volatility),
        Y,
        lambda p: norm.logpdf(Z) + norm.logpdf(Y, 0, np.exp(states(p) / 2)),
    ),
    "from_a_table": (
        from_a_table,
        Y,
        lambda p: norm.logpdf(Z) + norm.logpdf(Y, 0, np.exp(states(p) / 2)),
    ),
    "centred": (
        series(centred),
        1.0 * COUNTS,
        lambda p: norm.logpdf(Z, 0.8 * before(Z), p) + stats.poisson.logpmf(COUNTS, np.exp(Z)),
    ),
    "fed": (
        series(fed),
        COUNTS,
        lambda p: (
            norm.logpdf(Z)
            + stats.poisson.logpmf(COUNTS, np.exp(np.sin(0.3 * before(COUNTS) + p * Z)))
        ),
    ),
    "fed_by_quantile": (
        series(fed_by_quantile),
        COUNTS,
        lambda p: (
            norm.logpdf(Z)
            + stats.poisson.logpmf(
                COUNTS, stats.weibull_min.ppf(norm.cdf(Z), 2, 0, p + before(COUNTS)) ** 0.5
            )
        ),
    ),
    "noise_first": (
        noise_first,
        Y,
        lambda p: norm.logpdf(Z) + norm.logpdf(Y, 0, np.exp(p * Z.cumsum())),
    ),
    "partly_normal": (
        partly_normal,
        Y,
        lambda p: (
            stats.laplace.logpdf(Z).sum()
            + stats.multivariate_normal.logpdf(Y, Z**3, 1 + p**2 * np.eye(5))
        ),
    ),
    "censored": (
        series(censored),
        np.maximum(Y, 0),
        lambda p: norm.logpdf(Z) + tobit(Y, np.exp(states(p) / 2)),
    ),
    "in_a_branch": (
        in_a_branch,
        COUNTS,
        lambda p: norm.logpdf(Z) + stats.poisson.logpmf(COUNTS, np.exp(Z)),
    ),
}


def shapes(model):
    drawn = jax.eval_shape(ppl.joint_sample(model), KEY)
    return jax.tree.map(lambda x: x.shape, drawn)


@pytest.mark.parametrize("name", CASES)
def test_the_joint_density_is_that_of_the_model_by_hand(name):
    simulator, y, terms = CASES[name]
    model = with_latent_draws(as_site(simulator))
    density = jax.jit(lambda p: ppl.joint_log_prob(model)({"p": p, "y_draw_0": Z, "y": y}))
    assert_allclose(density(0.7), np.sum(terms(0.7)) - 0.7, rtol=1e-7)


def test_simulation_keeps_its_distribution():
    model, keys = as_site(series(fed)), random.split(KEY, (2, 4000))
    old, new = map(lambda f, k: jax.jit(jax.vmap(f))(k), [model, with_latent_draws(model)], keys)
    for statistic in (lambda y: y[:, -1], lambda y: abs(y[:, -1]) - abs(y[:, -2])):
        assert stats.ks_2samp(statistic(old), statistic(new)).pvalue > 1e-3


def test_latents_have_the_axes_of_the_loops_around_them():
    def two_series(key, p):
        return jax.vmap(series(volatility), (0, None))(random.split(key), p)

    @ppl.seed
    def model():
        def step(p, _):
            return p, ppl.sample("y", lambda key: two_series(key, p))

        jax.vmap(lambda p: lax.scan(step, p, length=4))(jnp.array([0.5, 0.7, 0.9]))

    y, z = np.random.default_rng(1).normal(size=(2, 3, 4, 2, 5))
    h = np.apply_along_axis(lambda noise: states(1, noise), -1, z)
    scales = np.exp(np.array([0.5, 0.7, 0.9])[:, None, None, None] * h / 2)
    got = jax.jit(ppl.joint_log_prob(with_latent_draws(model)))({"y": y, "y_draw_0": z})
    assert_allclose(got, np.sum(norm.logpdf(z) + norm.logpdf(y, 0, scales)))


def test_both_arms_of_a_branch_have_their_latents():
    def simulator(key, p):
        a, b = random.split(key)
        z = lax.cond(p > 0.5, lambda: random.normal(a, (5,)), lambda: random.laplace(a, (5,)))
        return random.poisson(b, jnp.exp(z))

    values = {"p": 0.7, "y_draw_0": Y, "y_draw_1": Z, "y": COUNTS}
    got = jax.jit(ppl.joint_log_prob(with_latent_draws(as_site(simulator))))(values)
    terms = stats.laplace.logpdf(Y) + norm.logpdf(Z) + stats.poisson.logpmf(COUNTS, np.exp(Z))
    assert_allclose(got, terms.sum() - 0.7)


def test_a_masked_site_in_a_scope_keeps_its_mask():
    keep = np.array([True, False, True, True, False])
    model = with_latent_draws(ppl.nest(ppl.mask(as_site(noise_first), {"y": keep}), scope="inner"))
    got = jax.jit(ppl.joint_log_prob(model))({"inner": {"p": 0.7, "y_draw_0": Z, "y": Y}})
    seen = norm.logpdf(Y, 0, np.exp(0.7 * Z.cumsum()))[keep]
    assert_allclose(got, norm.logpdf(Z).sum() + seen.sum() - 0.7)


def test_names_avoid_clashes_and_those_inside_stay():
    @ppl.seed
    def model():
        y = ppl.sample("y", lambda key: series(volatility)(key, 0.7))
        ppl.sample("y_draw_0", tfd.Normal(0, 1))
        return y

    changed = with_latent_draws(model)
    assert shapes(changed) == {"y": (5,), "y_draw_0": (), "y_draw__0": (5,)}
    run = OpenedRun(Opener())
    run.call(lambda: changed(KEY))
    drawn = {site.name: arrays[0] for site, arrays in run.named().items()}
    assert_allclose(drawn["h"], states(0.7, drawn["y_draw__0"]))


def test_a_site_with_a_density_or_outside_the_paths_is_left_alone():
    plain = as_site(lambda key, p: p * random.normal(key))
    assert with_latent_draws(plain)(KEY) == plain(KEY)
    assert set(shapes(with_latent_draws(as_site(series(volatility)), [("p",)]))) == {"p", "y"}


@pytest.mark.parametrize(
    "combine",
    [
        lambda z, key: jnp.maximum(jnp.exp(z), z + random.normal(key, (2,))),
        lambda z, key: jnp.sin(z) + random.poisson(key, 2.0, (2,)),
        lambda z, key: jnp.sin(z) + (z > 0) * random.normal(key, (2,)),
    ],
)
def test_a_draw_that_moves_an_atom_is_no_latent(combine):
    def simulator(key, p):
        first, second = random.split(key)
        return combine(random.normal(first), second)

    model = with_latent_draws(as_site(simulator))
    assert set(shapes(model)) == {"p", "y"}
    with pytest.raises(NoDensityError):
        ppl.joint_log_prob(model)({"p": 1.0, "y": np.ones(2)})


def test_a_reused_key_is_still_refused():
    def simulator(key, p):
        return random.poisson(key, jnp.exp(random.normal(key)))

    with pytest.raises(NoDensityError, match="key"):
        ppl.joint_log_prob(with_latent_draws(as_site(simulator)))({"p": 1.0, "y": 2})


def test_describe_shows_the_latents_and_the_rest():
    (_, row) = ppl.describe(as_site(series(centred))).rows
    line = centred.__code__.co_firstlineno + 1
    assert row.derivation.startswith(f"latent in a fit: Normal at test_latents.py:{line}; then")
    assert "step by step" in row.derivation
