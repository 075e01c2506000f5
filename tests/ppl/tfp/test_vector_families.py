"""Walk the families of vectors and matrices: their draws must follow their density.

If they do, the derivative of the log-density by a parameter has a mean of zero over the draws.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

from gemsbok.ppl import distributions as d

P, TRIL = np.array([0.2, 0.3, 0.5]), np.array([[1.0, 0.0], [0.5, 2.0]])

# By name: the distribution, as a function of a parameter near 2.
FAMILIES = {
    "CholeskyLKJ": lambda a: d.CholeskyLKJ(3, a),
    "Dirichlet": lambda a: d.Dirichlet(a * P),
    "DirichletMultinomial": lambda a: d.DirichletMultinomial(5, a * P),
    "ExpRelaxedOneHotCategorical": lambda a: d.ExpRelaxedOneHotCategorical(a, probs=P),
    "LKJ": lambda a: d.LKJ(3, a),
    "Multinomial": lambda a: d.Multinomial(5, probs=P**a),
    "MultivariateNormalTriL": lambda a: d.MultivariateNormalTriL([0, 1], a * TRIL),
    "OneHotCategorical": lambda a: d.OneHotCategorical(probs=P**a),
    "PlackettLuce": lambda a: d.PlackettLuce(P**a),
    "PowerSpherical": lambda a: d.PowerSpherical([-0.6, 0, 0.8], a),
    "RelaxedOneHotCategorical": lambda a: d.RelaxedOneHotCategorical(a, probs=P),
    "VonMisesFisher": lambda a: d.VonMisesFisher([-0.6, 0, 0.8], a),
    "WishartTriL": lambda a: d.WishartTriL(a + 1, a * TRIL),
    "WishartTriL factor": lambda a: d.WishartTriL(a + 1, a * TRIL, input_output_cholesky=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_draws_follow_the_density(name):
    @jax.jit
    def slopes(key, a):
        draws = FAMILIES[name](a).sample(4000, seed=key)
        return jax.jvp(lambda a: FAMILIES[name](a).log_prob(draws), [a], [jnp.ones_like(a)])

    with jax.enable_x64(False):
        terms, found = map(np.asarray, slopes(random.key(0), 2.0))
    assert np.isfinite(terms).all()
    assert abs(found.mean()) < 4 * found.std() / np.sqrt(len(found))
