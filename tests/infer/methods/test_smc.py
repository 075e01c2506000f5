"""Tempered SMC against closed forms."""

import numpy as np
import pytest
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer import models
from tests.infer.models import KEY, assert_moments, line, line_data, line_posterior

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("error::gemsbok.infer.InferenceWarning")


def test_moments_and_evidence_of_a_regression():
    x, y = line_data()
    posterior = infer.smc(line, KEY, x, observed={"y": y}, progress=False)
    mean, covariance = line_posterior(x, y)
    assert_moments(posterior.samples["beta"], mean, np.sqrt(np.diag(covariance)))
    assert abs(posterior.log_evidence - models.line_evidence(x, y)) < 0.15
    assert 0 < posterior.info["log_evidence_error"] < 0.15


def test_evidence_where_the_data_rule_out_part_of_the_prior():
    @ppl.seed
    def model():
        ppl.sample("y", tfd.Uniform(0, ppl.sample("top", tfd.Pareto(2, 1)) * np.ones(6)))

    y = np.ma.array([0.3, 1.5, 0.9, 0.2, 1.1, 9], mask=[0, 0, 0, 0, 0, 1])
    posterior = infer.smc(model, KEY, observed={"y": y}, progress=False)
    exact = stats.pareto(7, scale=1.5)
    assert_moments(posterior.samples["top"], exact.mean(), exact.std(), 0.15)
    assert abs(posterior.log_evidence - np.log(2 / 7 / 1.5**7)) < 0.1
