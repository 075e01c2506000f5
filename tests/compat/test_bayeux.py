"""The published bayeux, which imports Oryx to invert its transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests.checks import assert_trees_close

COUNTS = np.array([0, 2, 1])
# A Gamma(1, 1) prior on a Poisson rate. Without the log-det, the mean would be 0.75 and not 1.
POSTERIOR = stats.gamma(1 + COUNTS.sum(), scale=1 / (1 + len(COUNTS)))


@pytest.fixture
def model(installed):
    import bayeux

    def log_density(point):
        return jax.scipy.stats.poisson.logpmf(COUNTS, point["rate"]).sum() - point["rate"]

    return bayeux.Model(log_density, {"rate": 1.0}, lambda free: {"rate": jnp.exp(free["rate"])})


def test_it_samples_a_positive_parameter(model):
    sample = model.mcmc.tfp_hmc
    rates = sample(jax.random.key(0), num_chains=4, num_draws=1000, return_pytree=True)["rate"]
    assert rates.min() > 0
    assert_trees_close((rates.mean(), rates.std()), (POSTERIOR.mean(), POSTERIOR.std()), 0.04)


def test_its_unconstrained_density_has_the_log_det(model):
    density = model.constrained_log_density()
    exact = [POSTERIOR.logpdf(np.exp(u)) + u for u in (0.7, -1.0)]
    assert_trees_close(density({"rate": 0.7}) - density({"rate": -1.0}), exact[0] - exact[1])
