"""A second fit reuses what was traced for the first, and never anything that has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.infer._model.log_density import Target
from gemsbok.infer._model.model import Model
from gemsbok.ppl import distributions as tfd


def model_with(likelihood):
    return ppl.seed(lambda x: ppl.sample("y", likelihood(x * ppl.sample("m", tfd.Normal(0, 1)))))


def test_new_data_reuses_the_traced_gradient():
    def gradient(x, y):
        program = model_with(lambda mean: lambda key: mean + random.normal(key))
        return Target(Model(program, (np.float64(x),), {"y": y})).gradient

    first, second = gradient(1, 0.0), gradient(2, 3.0)
    assert first.code is second.code
    np.testing.assert_allclose(second.run(np.ones(1))[1], [-1 + 2 * (3 - 2)])


class Shifted:
    shift = 0.0
    batch_shape = event_shape = tfd.Normal(0, 1).event_shape
    dtype = np.float64

    def __init__(self, mean):
        self.mean = mean

    def sample(self, seed):
        return self.mean + self.shift + random.normal(seed)

    def log_prob(self, y):
        return jax.scipy.stats.norm.logpdf(y, self.mean + self.shift)

    def experimental_default_event_space_bijector(self):
        return ppl.bijectors.Identity()


def in_class(c):
    Shifted.shift = c
    return Shifted


@pytest.mark.parametrize(
    "shifted",
    [
        lambda c: lambda mean: tfd.Normal(mean + c, 1),
        lambda c: lambda mean: lambda key: mean + jnp.sum(np.full(2, c / 2)) + random.normal(key),
        lambda c: (
            lambda mean: tfd.TransformedDistribution(tfd.Normal(mean, 1), ppl.bijectors.Shift(c))
        ),
        in_class,
    ],
)
def test_a_changed_constant_is_seen(shifted):
    for c in (1.0, 2.0):
        problem = infer.unconstrain(model_with(shifted(c)), random.key(0), 1, observed={"y": 5})
        expected = stats.norm.logpdf([0.5, 5 - c - 0.5]).sum()
        np.testing.assert_allclose(problem.log_density(np.array([0.5])), expected)


def test_a_changed_derivative_rule_is_seen():
    for slope in (1.0, 3.0):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, dx, slope=slope: (x[0], slope * dx[0]))
        program = model_with(lambda mean, same=same: tfd.Normal(same(mean), 1))
        gradient = Target(Model(program, (1,), {"y": 2.0})).gradient
        np.testing.assert_allclose(gradient.run(np.zeros(1))[1], [2 * slope])
