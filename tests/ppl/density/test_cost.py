"""What is derived does no more work than the same by hand. These read code, and time nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats

from gemsbok import ppl
from gemsbok.ppl import distributions as tfd

Y = np.random.default_rng(0).normal(size=50)
WEIGHTS = np.array([0.5, -0.2, 0.1])


def autoregression(weights, draw, xs):
    def step(past, x):
        now = draw(past @ weights, x)
        return jnp.append(now, past[:-1]), now

    return lax.scan(step, jnp.asarray(Y[2::-1]), xs, length=47)[1]


def by_sites(weights, y):
    def model():
        autoregression(weights, lambda mean, _: ppl.sample("y", tfd.Normal(mean, 2)), None)

    return ppl.joint_log_prob(ppl.seed(model))({"y": y})


def by_draws_inside(weights, y):
    def draw(mean, key):
        return mean + 2 * random.normal(key)

    return ppl.log_prob(lambda key: autoregression(weights, draw, random.split(key, 47)))(y)


def by_noise_outside(weights, y):
    return ppl.log_prob(
        lambda key: autoregression(weights, jnp.add, 2 * random.normal(key, (47,)))
    )(y)


@pytest.mark.parametrize("density", [by_sites, by_draws_inside, by_noise_outside])
def test_an_observed_autoregression_is_scored_without_a_loop(density):
    compiled = jax.jit(jax.value_and_grad(density)).lower(WEIGHTS, Y[3:]).compile()
    assert " while(" not in compiled.as_text()
    past = np.stack([Y[2:-1], Y[1:-2], Y[:-3]], 1)
    value, gradient = compiled(WEIGHTS, Y[3:])
    np.testing.assert_allclose(value, stats.norm.logpdf(Y[3:], past @ WEIGHTS, 2).sum())
    np.testing.assert_allclose(gradient, (Y[3:] - past @ WEIGHTS) @ past / 4)


def test_a_mixture_looks_its_parameters_up_once_for_all_points():
    def density(means):
        def simulate(key):
            pick, noise = random.split(key)
            z = random.categorical(pick, jnp.zeros(3), shape=Y.shape)
            return means[z] + random.normal(noise, Y.shape)

        return ppl.log_prob(simulate)(Y)

    text = jax.jit(jax.value_and_grad(density)).lower(WEIGHTS).as_text()
    lookups = [line for line in text.splitlines() if "stablehlo.gather" in line]
    assert lookups and not any("x50x" in line for line in lookups)
    expected = special.logsumexp(stats.norm.logpdf(Y[:, None], WEIGHTS), 1, b=1 / 3).sum()
    np.testing.assert_allclose(density(jnp.asarray(WEIGHTS)), expected)


def test_sites_of_one_family_share_their_traced_density():
    scales = np.arange(1.0, 6)

    @ppl.seed
    def model():
        for index, scale in enumerate(scales):
            ppl.sample(f"x{index}", tfd.Laplace(0, scale))

    density, values = ppl.joint_log_prob(model), {f"x{index}": 1.0 for index in range(5)}
    calls = [
        e for e in jax.make_jaxpr(density)(values).eqns if "log_prob" in e.params.get("name", "")
    ]
    assert (len(calls), len({id(e.params["jaxpr"]) for e in calls})) == (5, 1)
    np.testing.assert_allclose(density(values), stats.laplace.logpdf(1, 0, scales).sum())


def test_a_normal_far_from_zero_keeps_its_digits():
    x, loc, scale = np.float32([1e6 + 0.25, 1e6, 0.3])
    found = tfd.Normal(loc, scale).log_prob(x)
    np.testing.assert_allclose(found, stats.norm.logpdf(0.25, 0, 0.3), rtol=1e-5)
