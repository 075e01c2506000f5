"""A fit takes a simulator's draws as latents, where no rule integrates them out."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer.models import KEY, assert_moments

Y, POINT = np.array([0.5, -2.0, 1.0]), np.array([0.3, 1.0, -0.5, 0.8])
LOG_VARIANCES = np.array([1.0, 0.4, 1.16])  # at that point


def recurrence(h, noise):
    return (0.9 * h + noise,) * 2


@ppl.seed
def one_simulator(length):
    mean = ppl.sample("mean", tfd.Normal(0, 1))

    def step(h, key):
        move, noise = random.split(key)
        h = ppl.deterministic("h", 0.9 * h + random.normal(move))
        return h, mean + jnp.exp(h / 2) * random.normal(noise)

    ppl.sample("y", lambda key: lax.scan(step, 0.0, random.split(key, length))[1])


@ppl.seed
def named_noise(length):
    mean = ppl.sample("mean", tfd.Normal(0, 1))
    h = lax.scan(recurrence, 0.0, ppl.sample("z", tfd.Normal(jnp.zeros(length), 1)))[1]
    ppl.sample("y", tfd.Normal(mean, jnp.exp(ppl.deterministic("h", h) / 2)))


@ppl.seed
def named_steps(length):
    mean = ppl.sample("mean", tfd.Normal(0, 1))

    def step(h, _):
        h = ppl.deterministic("h", 0.9 * h + ppl.sample("z", tfd.Normal(0, 1)))
        return h, ppl.sample("y", tfd.Normal(mean, jnp.exp(h / 2)))

    lax.scan(step, 0.0, length=length)


def fitted(model):
    problem = infer.unconstrain(model, KEY, 3, observed={"y": Y})
    expected = stats.norm.logpdf(Y, 0.3, np.exp(LOG_VARIANCES / 2))
    assert_allclose(problem.log_density(POINT), expected.sum() + stats.norm.logpdf(POINT).sum())
    return problem.to_posterior(np.tile(POINT, (1, 3000, 1))), expected


def test_the_draws_are_latents_and_the_terms_say_so():
    fit, expected = fitted(one_simulator)
    assert set(fit.samples) == {"mean", "y_draw_0", "h"}
    assert_allclose(fit.samples["h"][0, 0], LOG_VARIANCES)
    with pytest.warns(infer.InferenceWarning, match=r"given the simulator's draws.*y_draw_0"):
        assert_allclose(fit.log_likelihood(1)["y"][0, 0], expected)
    with pytest.raises(NotImplementedError, match="belong to the data that was fitted"):
        infer.log_likelihood(one_simulator, 3, posterior=fit, observed={"y": Y + 1})
    with pytest.raises(NotImplementedError, match="only the data that was fitted"):
        infer.predict(one_simulator, KEY, 4, posterior=fit, observed={"y": Y + 1})
    with pytest.warns(infer.InferenceWarning, match="afresh"):
        infer.predict(one_simulator, KEY, 4, posterior=fit)


@pytest.mark.parametrize("model", [one_simulator, named_noise, named_steps])
def test_a_forecast_goes_on_from_the_fitted_draws(model):
    grow = () if model is one_simulator else "z"
    new = infer.predict(model, KEY, 5, posterior=fitted(model)[0], observed={"y": Y}, grow=grow)
    assert_allclose(new["h"][0, 7, :3], LOG_VARIANCES)
    assert_moments(new["h"][..., 3:], 1.16 * np.array([0.9, 0.81]), [1, 1.81**0.5])
    assert_moments((new["y"][..., 3:] - 0.3) / np.exp(new["h"][..., 3:] / 2), 0, 1)


def test_counts_are_forecast_from_a_latent_series_but_new_counts_are_refused():
    @ppl.seed
    def model(length):
        h = lax.scan(recurrence, 0.0, ppl.sample("z", tfd.Normal(jnp.zeros(length), 0.1)))[1]
        ppl.sample("y", tfd.Poisson(log_rate=h))

    problem = infer.unconstrain(model, KEY, 3, observed={"y": [1, 0, 4]})
    options = {"posterior": problem.to_posterior(np.tile(POINT[1:], (1, 3000, 1))), "grow": "z"}
    new = infer.predict(model, KEY, 4, observed={"y": [1, 0, 4]}, **options)
    assert_allclose(new["y"][..., 3].mean(), np.exp(0.9 * 1.16 + 0.005), atol=0.12)
    with pytest.raises(ValueError, match="can't be drawn exactly"):
        infer.predict(model, KEY, 4, observed={"y": [1, 0, 4, 9]}, **options)


def test_a_mode_says_that_it_is_over_the_draws():
    with pytest.warns(infer.InferenceWarning, match=r"y_draw_0.*maximised over"):
        fit = infer.mle(one_simulator, KEY, 3, observed={"y": Y})
    mean, h, z = (fit.samples[name][0, 0] for name in ("mean", "h", "y_draw_0"))
    terms = stats.norm.logpdf(Y, mean, np.exp(h / 2)) + stats.norm.logpdf(z)
    assert_allclose(fit.stats["lp"], terms.sum())
