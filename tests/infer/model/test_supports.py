"""Latents on every kind of support: densities against SciPy, and draws against known moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats

from gemsbok import infer, ppl
from gemsbok.infer._model.transforms import chart_of
from gemsbok.ppl import distributions as tfd
from gemsbok.ppl._tfp.load import tfb
from tests.infer.models import KEY, assert_moments

pytestmark = pytest.mark.slow

SCALE = np.array([[1.5, 0, 0], [0.4, 0.7, 0], [-0.3, 0.2, 1.1]])
BELOW, LOWER = np.tril_indices(3, -1), np.tril_indices(3)


def lkj(matrix, eta=2.0):
    """The density of a 3 by 3 correlation matrix, from Lewandowski, Kurowicka and Joe."""
    log_constant = sum(
        (2 * eta - 2 + k) * k * np.log(2) + k * special.betaln(*[eta + (k - 1) / 2] * 2)
        for k in (1, 2)
    )
    return (eta - 1) * np.linalg.slogdet(matrix)[1] - log_constant


def ordered():
    return tfd.TransformedDistribution(tfd.Sample(tfd.Normal(0, 1), 3), tfb.Ascending())


def mixture():
    return tfd.MixtureSameFamily(tfd.Categorical(probs=[0.3, 0.7]), tfd.Gamma([2, 5], 1))


# Each has a distribution, the coordinates that its density is in, and that density.
CASES = {
    "positive": (lambda: tfd.Gamma(3, 2), jnp.ravel, stats.gamma(3, scale=0.5).logpdf),
    "shifted": (lambda: tfd.Pareto(3, 2), jnp.ravel, stats.pareto(3, scale=2).logpdf),
    "interval": (lambda: tfd.Uniform([-1, 2], 5), jnp.ravel, stats.uniform([-1, 2], [6, 3]).logpdf),
    "some_bounds": (
        lambda: tfd.TruncatedNormal(0, 1, [-np.inf, 0, -1, -np.inf], [1, np.inf, 2, np.inf]),
        jnp.ravel,
        stats.truncnorm([-np.inf, 0, -1, -np.inf], [1, np.inf, 2, np.inf]).logpdf,
    ),
    "mixture": (
        mixture,
        jnp.ravel,
        lambda x: np.log(0.3 * stats.gamma(2).pdf(x) + 0.7 * stats.gamma(5).pdf(x)),
    ),
    "simplex": (
        lambda: tfd.Dirichlet([1, 2, 3]),
        lambda x: x[:-1],
        stats.dirichlet([1, 2, 3]).logpdf,
    ),
    "ordered": (
        ordered,
        jnp.ravel,
        lambda x: stats.norm.logpdf(x[0]) + stats.lognorm(1).logpdf(np.diff(x)).sum(),
    ),
    "repeated_image": (
        lambda: tfd.Sample(tfd.TransformedDistribution(tfd.Normal([0, 1], 1), tfb.Exp()), 3),
        jnp.ravel,
        stats.lognorm(1, scale=np.exp([[0], [1]])).logpdf,
    ),
    "correlation": (lambda: tfd.LKJ(3, 2), lambda x: x[BELOW], lkj),
    "correlation_factor": (
        lambda: tfd.CholeskyLKJ(3, 2),
        lambda x: (x @ x.T)[BELOW],
        lambda x: lkj(x @ x.T),
    ),
    "covariance": (
        lambda: tfd.WishartTriL(5, SCALE),
        lambda x: x[LOWER],
        stats.wishart(5, SCALE @ SCALE.T).logpdf,
    ),
    "covariance_factor": (
        lambda: tfd.WishartTriL(5, SCALE, input_output_cholesky=True),
        lambda x: (x @ x.T)[LOWER],
        lambda x: stats.wishart(5, SCALE @ SCALE.T).logpdf(x @ x.T),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_density_of_the_coordinates(name):
    make, coordinates, log_density = CASES[name]

    def chart():
        d = make()
        return chart_of(d, (*d.batch_shape, *d.event_shape))

    @jax.jit
    def evaluate(u):
        jacobian = jax.jacfwd(lambda u: coordinates(chart().constrain(u)[0]))(u)
        value, density = chart().constrain(u)
        return value, density, jacobian.reshape(u.size, u.size), chart().unconstrain(value)

    u = np.random.default_rng(0).normal(size=jax.eval_shape(lambda: jnp.zeros(chart().shape)).shape)
    value, density, jacobian, back = jax.device_get(evaluate(u))
    expected = np.sum(log_density(value)) + np.linalg.slogdet(jacobian)[1]
    np.testing.assert_allclose(density, expected, rtol=1e-8)
    np.testing.assert_allclose(back, u, rtol=1e-8)


def walk(key):
    return lax.scan(lambda x, k: (x + random.normal(k),) * 2, 0.0, random.split(key, 3))[1]


def two_humps(key):
    pick, noise = random.split(key)
    return jnp.where(random.bernoulli(pick, 0.25), 2.0, 0.0) + random.normal(noise)


@pytest.fixture(scope="module")
def prior_draws():
    @ppl.seed
    def model():
        top = ppl.sample("top", tfd.Beta(4, 4))
        ppl.sample("below", tfd.Uniform(0, top))
        ppl.sample("direction", tfd.SphericalUniform(3))
        lax.scan(lambda *_: (None, ppl.sample("rows", tfd.Dirichlet([2, 3, 5]))), None, length=2)
        lax.cond(top > 0.5, lambda: ppl.sample("sometimes", tfd.Normal(1, 1)), lambda: 0.0)
        ppl.sample("walk", walk)
        ppl.sample("squares", lambda key: jnp.sum(random.normal(key, (2,)) ** 2))
        ppl.sample("humps", two_humps)
        ppl.sample("count", tfd.Poisson(4 * top))

    return infer.nuts(model, KEY, num_samples=2000, progress=False).samples


@pytest.mark.parametrize(
    ("name", "mean", "variance"),
    [
        ("top", 0.5, 1 / 36),
        ("below", 0.25, (0.25 + 1 / 36) / 3 - 0.25**2),
        ("direction", 0, 1 / 3),
        ("rows", stats.dirichlet([2, 3, 5]).mean(), stats.dirichlet([2, 3, 5]).var()),
        ("walk", 0, np.array([1, 2, 3])),
        ("squares", 2, 4),
        ("humps", 0.5, 1 + 4 * 0.25 * 0.75),
        ("count", 2, 2 + 16 / 36),
    ],
)
def test_draws_have_the_priors_moments(prior_draws, name, mean, variance):
    assert_moments(prior_draws[name], mean, np.sqrt(variance))


def test_a_latent_in_a_branch_is_nan_where_it_did_not_run(prior_draws):
    ran = prior_draws["top"] > 0.5
    assert (np.isnan(prior_draws["sometimes"]) == ~ran).all()
    assert_moments(prior_draws["sometimes"][ran][None], 1, 1)


@ppl.seed
def bounded():
    top = ppl.sample("top", tfd.Normal(500, 10))
    ppl.sample("part", tfd.Uniform(0, top))
    ppl.sample("y", tfd.Uniform(0, top * np.ones(2)))


def test_starts_are_tried_until_one_is_finite():
    problem = infer.unconstrain(bounded, KEY, observed={"y": [3, 490]}, init={"part": 100})
    values = problem.constrain(problem.start)
    assert values["top"] > 490
    np.testing.assert_allclose(values["part"], 100)
    assert np.isfinite(problem.log_density(problem.start))


def test_an_init_outside_the_support_is_named():
    with pytest.raises(ValueError, match=r"init for the site 'part'.*outside its support"):
        infer.unconstrain(bounded, KEY, observed={"y": [3, 490]}, init={"part": -1})


def test_a_latent_simulator_starts_from_a_value():
    problem = infer.unconstrain(ppl.rv(walk, "x"), KEY, init={"x": [1, 3, 2]})
    np.testing.assert_allclose(problem.start, [1, 2, -1])
