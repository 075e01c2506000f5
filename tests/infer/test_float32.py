"""Every method in the precision that users get by default."""

import warnings

import jax
import numpy as np
import pytest
from scipy import special

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer.models import KEY, METHODS, assert_fits

pytestmark = pytest.mark.filterwarnings("error::gemsbok.infer.InferenceWarning")


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield


RNG = np.random.default_rng(0)
Y, COUNTS = RNG.normal(300, 2, 500), RNG.poisson(40, 500)


@ppl.seed
def conjugate():
    ppl.sample("y", tfd.Sample(tfd.Normal(ppl.sample("m", tfd.Normal(0, 1000)), 2), len(Y)))
    ppl.sample("k", tfd.Sample(tfd.Poisson(ppl.sample("rate", tfd.Exponential(0.1))), len(COUNTS)))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_conjugate_model(method):
    posterior = METHODS[method](conjugate, observed={"y": Y, "k": COUNTS})
    n, total = len(Y), COUNTS.sum()
    assert posterior.samples["m"].dtype == np.float32
    assert_fits(method, posterior.samples["m"], Y.mean(), 2 / n**0.5)
    rate = total / (n if method == "mle" else n + 0.1)
    assert_fits(method, posterior.samples["rate"], rate, total**0.5 / n)
    if posterior.log_evidence is not None:
        normal = -n / 2 * np.log(8 * np.pi) - n * Y.var() / 8 + np.log(2 / n**0.5 / 1000) - 0.045
        gamma = special.gammaln(total + 1) - (total + 1) * np.log(n + 0.1) + np.log(0.1)
        exact = normal + gamma - special.gammaln(COUNTS + 1).sum()
        np.testing.assert_allclose(posterior.log_evidence, exact, atol=0.4)


DATES = 20240101 + np.arange(5)


def trend(function):
    return ppl.seed(lambda x: ppl.sample("m", tfd.Normal(0.5 * function(x), 1)))


def test_integers_that_become_floats_are_warned_of():
    with pytest.warns(infer.InferenceWarning, match=r"become float32 at .*test_float32.py:\d+"):
        infer.predict(trend(lambda x: x), KEY, DATES, num_samples=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        problem = infer.unconstrain(trend(lambda x: x - 20240101), KEY, DATES, observed={})
    np.testing.assert_allclose(
        problem.log_density(np.arange(5) / 2), -2.5 * np.log(2 * np.pi), 1e-6
    )


@pytest.mark.parametrize("hold", [np.asarray, jax.device_put])
@pytest.mark.parametrize("family", [tfd.Poisson, lambda mean: tfd.Normal(mean, 1)])
def test_observed_integers_that_are_rounded_are_warned_of(family, hold):
    @ppl.seed
    def model():
        ppl.sample("y", tfd.Sample(family(2e7 + ppl.sample("m", tfd.Normal(0, 1))), 5))

    with pytest.warns(infer.InferenceWarning, match=r"'y'.*float32 rounds"):
        infer.unconstrain(model, KEY, observed={"y": hold(DATES)})


@pytest.mark.parametrize("overflow", [lambda x: x.sum(), lambda x: x + x, lambda x: x.cumsum()])
def test_a_sum_that_overflows_is_refused(overflow):
    with pytest.raises(ValueError, match="overflows int32"):
        infer.predict(trend(overflow), KEY, np.full(3, 2**30 + 2**20))
