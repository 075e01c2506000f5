"""Prior and posterior prediction."""

import numpy as np
import pytest

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer.models import KEY, NOISE, PRIOR_SD, assert_moments, line, line_data, line_posterior

X, Y = line_data()


def test_prior_prediction():
    draws = infer.predict(line, KEY, [0.0, 2.0], num_samples=4000)
    assert set(draws) == {"beta", "at_ten", "y"}
    assert_moments(draws["y"], 0, np.sqrt(PRIOR_SD**2 * np.array([1, 5]) + NOISE**2))


@pytest.mark.parametrize("x", [X, np.array([-5.0, 20.0])])
def test_posterior_prediction_draws_the_observed_site_anew(line_fit, x):
    draws = infer.predict(line, KEY, x, posterior=line_fit)
    mean, covariance = line_posterior(X, Y)
    design = np.c_[np.ones(len(x)), x]
    assert draws["y"].shape == (4, 1000, len(x))
    assert_moments(draws["y"], design @ mean, np.sqrt(np.diag(design @ covariance @ design.T) + 4))
    np.testing.assert_allclose(draws["at_ten"], line_fit.samples["at_ten"])


@ppl.seed
def groups(count):
    mu = ppl.sample("mu", tfd.Normal(0, 1))
    ppl.sample("y", tfd.Normal(ppl.sample("effect", tfd.Normal(mu, np.ones(count))), 1))


def test_new_groups_must_be_asked_for():
    problem = infer.unconstrain(groups, KEY, 2, observed={"y": [0, 0]})
    posterior = problem.to_posterior(np.full((1, 2000, 3), 5.0))
    with pytest.raises(ValueError, match=r"'effect'.*redraw=\['effect'\]"):
        infer.predict(groups, KEY, 3, posterior=posterior)
    draws = infer.predict(groups, KEY, 3, posterior=posterior, redraw="effect", names="y")
    assert set(draws) == {"y"}
    assert_moments(draws["y"], 5, 2**0.5)
    with pytest.raises(ValueError, match="no draws for the site 'effect_raw'"):
        infer.predict(ppl.noncenter(groups, "effect"), KEY, 2, posterior=posterior)


def test_a_posterior_given_as_an_argument_is_refused(line_fit):
    with pytest.raises(TypeError, match="posterior=posterior"):
        infer.predict(line, KEY, line_fit, X)
