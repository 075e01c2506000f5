"""Entries that are missing inside one event of a distribution."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from numpy.testing import assert_allclose
from scipy import special, stats
from tensorflow_probability.substrates.jax.math import psd_kernels

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import bijectors as tfb
from gemsbok.ppl import distributions as tfd
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.program import Density, trace_program
from gemsbok.ppl._tfp.load import tfp
from tests.ppl.density.test_recover import as_columns, assert_same_joint, recovered_and_fresh

SEEN = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 0, 1], [1, 0, 1]], bool)
COV = np.array([[1.0, 0.7, 0.2], [0.7, 2.0, -0.5], [0.2, -0.5, 1.5]])
FACTOR, MEAN, ALPHA = np.linalg.cholesky(COV), np.array([0.5, -1, 2]), np.array([1.5, 2, 3])
LOADINGS, POINTS = np.array([[1.0], [-0.8], [0.6]]), np.array([0.0, 0.5, 1.5])
START, MOVES = np.array([0.3, 0.7]), np.array([[0.9, 0.1], [0.3, 0.7]])
KERNEL = np.exp(-0.5 * np.subtract.outer(POINTS, POINTS) ** 2)
WALK = 1 + np.minimum.outer(np.arange(3), np.arange(3))


def normal(mean, cov):
    return lambda x, s: stats.multivariate_normal.logpdf(x[s], mean[s], cov[np.ix_(s, s)])


def merged(array, s):
    return array if s.all() else np.append(array[s], array[~s].sum())


def mixed(*parts):
    return lambda x, s: special.logsumexp([part(x, s) for part in parts], b=START)


def counts(rate):
    return lambda x, s: stats.poisson.logpmf(x[s], rate[s]).sum()


def over_paths(p):
    def log_prob(x, s):
        terms = [
            np.log(START[z[0]] * MOVES[z[:-1], z[1:]].prod()) + stats.norm.logpdf(x, p * z)[s].sum()
            for z in map(np.array, itertools.product([0, 1], repeat=3))
        ]
        return special.logsumexp(terms)

    return log_prob


def local_level(p):
    unit, noise = np.eye(1), tfd.MultivariateNormalDiag(scale_diag=np.ones(1))
    error = tfd.MultivariateNormalDiag(scale_diag=p * np.ones(1))
    return tfd.LinearGaussianStateSpaceModel(3, unit, noise, unit, error, noise)


# name: (the distribution given p, the log-density of a row's seen entries given p)
# Those that also run in float32 copy their arrays, as JAX 0.10 remembers an array's first width.
FAMILIES = {
    "triangular": (
        lambda p: tfd.MultivariateNormalTriL(MEAN.copy(), p * FACTOR.copy()),
        lambda p: normal(MEAN, p**2 * COV),
    ),
    "diagonal": (
        lambda p: tfd.MultivariateNormalDiag(MEAN, p * ALPHA),
        lambda p: normal(MEAN, np.diag(p * ALPHA) ** 2),
    ),
    "low_rank": (
        lambda p: tfd.MultivariateNormalDiagPlusLowRankCovariance(MEAN, ALPHA, p * LOADINGS),
        lambda p: normal(MEAN, np.diag(ALPHA) + p**2 * LOADINGS * LOADINGS.T),
    ),
    "process": (
        lambda p: tfd.GaussianProcess(
            psd_kernels.ExponentiatedQuadratic(p * np.ones(())),
            POINTS[:, None],
            observation_noise_variance=0.1,
            jitter=0.0,
        ),
        lambda p: normal(0 * MEAN, p**2 * KERNEL + 0.1 * np.eye(3)),
    ),
    "student": (
        lambda p: tfd.MultivariateStudentTLinearOperator(
            2 * p, MEAN, tfp.tf2jax.linalg.LinearOperatorLowerTriangular(FACTOR)
        ),
        lambda p: lambda x, s: stats.multivariate_t.logpdf(x[s], MEAN[s], COV[np.ix_(s, s)], 2 * p),
    ),
    "dirichlet": (
        lambda p: tfd.Dirichlet(p * ALPHA),
        lambda p: lambda x, s: stats.dirichlet.logpdf(merged(x, s), merged(p * ALPHA, s)),
    ),
    "multinomial": (
        lambda p: tfd.Multinomial(7, logits=p * POINTS),
        lambda p: (
            lambda x, s: stats.multinomial.logpmf(
                merged(x, s), 7, merged(special.softmax(p * POINTS), s)
            )
        ),
    ),
    "dirichlet_multinomial": (
        lambda p: tfd.DirichletMultinomial(7, p * ALPHA.copy()),
        lambda p: (
            lambda x, s: stats.dirichlet_multinomial.logpmf(merged(x, s), merged(p * ALPHA, s), 7)
        ),
    ),
    "normal_mixture": (
        lambda p: tfd.MixtureSameFamily(
            tfd.Categorical(probs=START),
            tfd.MultivariateNormalTriL(jnp.stack([MEAN, -p * MEAN]), FACTOR),
        ),
        lambda p: mixed(normal(MEAN, COV), normal(-p * MEAN, COV)),
    ),
    "latent_classes": (
        lambda p: tfd.Mixture(
            tfd.Categorical(probs=START),
            [tfd.Independent(tfd.Poisson(p * ALPHA), 1), tfd.Sample(tfd.Poisson(1.0), 3)],
        ),
        lambda p: mixed(counts(p * ALPHA), counts(np.ones(3))),
    ),
    "lognormal": (
        lambda p: tfd.TransformedDistribution(
            tfd.MultivariateNormalTriL(p * MEAN, FACTOR), tfb.Exp()
        ),
        lambda p: lambda x, s: normal(p * MEAN, COV)(np.log(x), s) - np.log(x[s]).sum(),
    ),
    "hidden_markov": (
        lambda p: tfd.HiddenMarkovModel(
            tfd.Categorical(probs=START),
            tfd.Categorical(probs=MOVES),
            tfd.Normal(p * np.arange(2), 1),
            3,
        ),
        over_paths,
    ),
    "state_space": (local_level, lambda p: normal(0 * MEAN, WALK + p**2 * np.eye(3))),
}


def rows_of(name):
    def program(key, p):
        return ppl.rv(tfd.Sample(FAMILIES[name][0](p), len(SEEN)))(key).reshape(SEEN.shape)

    return program


def exact_rows(log_prob, x):
    return np.array([log_prob(row, s) if s.any() else 0 for row, s in zip(x, SEEN, strict=True)])


def assert_value_and_slope(program, log_prob, x, rtol=1e-6):
    y = np.ma.array(np.where(SEEN, x, np.nan), mask=~SEEN)
    got = jax.jit(jax.value_and_grad(lambda p: ppl.log_prob(program)(y, p)))(1.3)
    at, above, below = (exact_rows(log_prob(p), x).sum() for p in (1.3, 1.3 + 1e-5, 1.3 - 1e-5))
    assert_allclose(got, [at, (above - below) / 2e-5], rtol=rtol)


def example(name):
    generator = np.random.default_rng(0)
    shares = generator.dirichlet(ALPHA, len(SEEN))
    is_counted = "multinomial" in name or name == "latent_classes"
    return 1.0 * generator.multinomial(7, shares) if is_counted else shares


@pytest.mark.walk
@pytest.mark.parametrize("name", FAMILIES)
def test_the_seen_entries_have_their_marginal_density(name):
    assert_value_and_slope(rows_of(name), FAMILIES[name][1], example(name))


@pytest.mark.parametrize("name", ["triangular", "dirichlet_multinomial"])
def test_in_float32(name):
    with jax.enable_x64(False):
        assert_value_and_slope(rows_of(name), FAMILIES[name][1], example(name), 1e-4)


@pytest.mark.slow
@pytest.mark.walk
@pytest.mark.parametrize("name", FAMILIES)
def test_the_missing_entries_are_drawn_given_the_seen_ones(name):
    def program(key):
        return ppl.deterministic("x", ppl.rv(FAMILIES[name][0](1.3))(key).reshape(3))

    out, recovered, fresh = recovered_and_fresh(program, [0, 0, 1])
    assert_allclose(recovered["x"][:, 2], out[:, 2])
    assert_same_joint(as_columns(recovered), as_columns(fresh))


def test_a_traced_mask_in_the_lanes_of_a_vmap():
    def program(key):
        one = partial(random.multivariate_normal, mean=MEAN, cov=COV)
        return jax.vmap(one)(random.split(key, len(SEEN)))

    law, x = Density.of(trace_program(program).jaxpr).law, example("normal")

    def scored_and_drawn(seen):
        given = Observation([jnp.where(seen, x, np.nan)], [seen])
        (known,) = law.recover(Env({}), random.key(0), given).values()
        return law.score_seen(Env({}), given), known.array

    score, drawn = jax.jit(scored_and_drawn)(SEEN)
    assert_allclose(score.logp, exact_rows(normal(MEAN, COV), x))
    assert_allclose(score.dims, SEEN.sum(1))
    assert_allclose(drawn[SEEN], x[SEEN])
    assert len(np.unique(drawn)) == drawn.size


def test_every_seen_share_of_a_scaled_simplex_takes_a_jacobian():
    def log_prob(p):
        of_shares = FAMILIES["dirichlet"][1](1.0)
        return lambda x, s: of_shares(x / 1.3, s) - min(s.sum(), 2) * np.log(1.3)

    x = 1.3 * example("dirichlet")
    density = ppl.log_prob(lambda key: 1.3 * random.dirichlet(key, ALPHA, (len(SEEN),)))
    got = jax.jit(lambda: density(np.ma.array(x, mask=~SEEN)))()
    assert_allclose(got, exact_rows(log_prob(1.3), x).sum())


@pytest.mark.parametrize("name", ["dirichlet", "multinomial", "dirichlet_multinomial"])
def test_seen_entries_that_exceed_the_whole_are_impossible(name):
    y = np.ma.array([5.0, 0.0, 4.0], mask=[0, 1, 0])
    density = jax.value_and_grad(lambda p: ppl.log_prob(FAMILIES[name][0](p))(y))
    assert_allclose(jax.jit(density)(1.3), [-np.inf, 0])


def test_a_process_whose_mean_function_holds_a_tracer():
    def program(key, p):
        kernel = psd_kernels.ExponentiatedQuadratic(np.ones(()))
        process = tfd.GaussianProcess(kernel, POINTS[:, None], lambda x: p * x[:, 0], jitter=0.0)
        return ppl.rv(process)(key)

    y = np.ma.array(MEAN, mask=~SEEN[0])
    got = jax.jit(lambda p: ppl.log_prob(program)(y, p))(1.3)
    assert_allclose(got, normal(1.3 * POINTS, KERNEL)(MEAN, SEEN[0]))


def test_a_family_without_a_rule_is_refused():
    with pytest.raises(NoDensityError, match="missing entries"):
        ppl.log_prob(tfd.SphericalUniform(3))(np.ma.array([0.6, 0.0, 0.0], mask=[0, 1, 1]))
