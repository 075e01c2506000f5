"""Point estimates and the Laplace approximation."""

import numpy as np
import pytest

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer import models
from tests.infer.models import COUNTS, KEY, assert_moments, counts, line, line_data, line_posterior

pytestmark = pytest.mark.filterwarnings("error::gemsbok.infer.InferenceWarning")
X, Y = line_data()


def test_the_mode_is_in_the_models_own_units():
    posterior = infer.map_estimate(counts, KEY, observed={"k": COUNTS})
    np.testing.assert_allclose(posterior.samples["rate"], [[(1 + COUNTS.sum()) / 6]], rtol=1e-6)
    assert list(posterior.summary().columns) == ["estimate"]


def test_maximum_likelihood_ignores_the_prior():
    posterior = infer.mle(line, KEY, X, observed={"y": Y})
    np.testing.assert_allclose(
        posterior.samples["beta"][0, 0], np.polyfit(X, Y, 1)[::-1], rtol=1e-6
    )


def test_laplace_around_maximum_likelihood_gives_standard_errors():
    posterior = infer.laplace(line, KEY, X, observed={"y": Y}, prior=False)
    mean, covariance = line_posterior(X, Y, prior_sd=np.inf)
    assert_moments(posterior.samples["beta"], mean, np.sqrt(np.diag(covariance)), 0.05)


def test_laplace_is_exact_for_a_normal_posterior():
    posterior = infer.laplace(line, KEY, X, observed={"y": Y})
    mean, covariance = line_posterior(X, Y)
    assert_moments(posterior.samples["beta"], mean, np.sqrt(np.diag(covariance)), 0.05)
    np.testing.assert_allclose(posterior.log_evidence, models.line_evidence(X, Y), rtol=1e-8)


def test_a_likelihood_without_a_peak_is_not_passed_off_as_one():
    with pytest.warns(infer.InferenceWarning, match="'beta'"):
        infer.mle(line, KEY, np.ones(30), observed={"y": Y})
    with pytest.raises(ValueError, match="no peak along the site 'beta'"):
        infer.laplace(line, KEY, np.ones(30), observed={"y": Y}, prior=False)


def test_separated_classes_have_no_maximum():
    @ppl.seed
    def model(x):
        ppl.sample("y", tfd.Bernoulli(ppl.sample("slope", tfd.Normal(0, 1)) * x))

    with pytest.warns(infer.InferenceWarning, match="'slope'"):
        infer.mle(model, KEY, [-2.0, -1.0, 1.0], observed={"y": [False, False, True]})
