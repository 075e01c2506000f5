"""Measures, point masses and gradients through TFP's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import bijectors as tfb
from gemsbok.ppl import distributions as d
from gemsbok.ppl._tfp.load import tfb as raw_bijectors
from gemsbok.ppl._tfp.load import tfd as raw
from gemsbok.ppl._tfp.support import Measure
from gemsbok.ppl._tfp.support_table import support_of

norm, poisson = stats.norm, stats.poisson
P, X = np.array([0.2, 0.3, 0.5]), np.array([0.7, -0.4, 1.1, 2.0])


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def both_widths(request):
    with jax.enable_x64(request.param):
        yield


def coin(shape=()):
    return d.Categorical(probs=np.broadcast_to([0.25, 0.75], (*shape, 2)))


def spiked():
    return d.Inflated(d.Normal(1, 1), inflated_loc_probs=0.25)


def stretched(distribution):
    return d.TransformedDistribution(distribution, tfb.Chain([tfb.Shift(0.1), tfb.Scale(0.3)]))


def rows(x):
    return d.Independent(d.Poisson(1 + jnp.flip(x, -1) * np.array([0, 1])), 1)


def sphere(mean=(1, 0, 0)):
    return d.PowerSpherical(mean, 3)


SPIKED = 0.25 * 0.75 * norm.pdf(2, 1)
# name: (distribution, a value, its mass or density, how many of its elements have a density)
WRAPPED = {
    "autoregressive": (
        lambda: d.Autoregressive(rows, jnp.zeros(2)),
        [2, 1],
        poisson.pmf([2, 1], [1, 3]),
        0,
    ),
    "batch_broadcast": (
        lambda: d.BatchBroadcast(d.Poisson(3), (2,)),
        [2, 1],
        poisson.pmf([2, 1], 3),
        0,
    ),
    "batch_concat": (
        lambda: d.BatchConcat([d.Poisson([3]), d.Normal([0], 1)], 0),
        [2, 1],
        [poisson.pmf(2, 3), norm.pdf(1)],
        1,
    ),
    "batch_reshape": (
        lambda: d.BatchReshape(d.Poisson([3, 4]), (2, 1)),
        [[2], [1]],
        poisson.pmf([2, 1], [3, 4]),
        0,
    ),
    "blockwise": (
        lambda: d.Blockwise([raw.Poisson(3.0), d.Normal(0, 1)]),
        [2, 1],
        [poisson.pmf(2, 3), norm.pdf(1)],
        1,
    ),
    "chain_from_a_point": (
        lambda: d.MarkovChain(d.Deterministic(0.0), lambda _, x: raw.Normal(x, 1.0), 3),
        [0, 1, 3],
        norm.pdf([1, 2]),
        2,
    ),
    "chain_into_counts": (
        lambda: d.MarkovChain(d.Exponential(1), lambda _, x: d.Poisson(x + 1), 3),
        [1, 2, 1],
        [np.exp(-1), *poisson.pmf([2, 1], [2, 3])],
        1,
    ),
    "finite": (lambda: d.FiniteDiscrete([0.1, 0.7, 2.3], probs=P), 0.7, 0.3, 0),
    "hidden_markov": (
        lambda: d.HiddenMarkovModel(coin(), coin((2,)), d.Poisson([1, 4]), 2),
        [2, 1],
        poisson.pmf([[2], [1]], [1, 4]) @ [0.25, 0.75],
        0,
    ),
    "independent": (
        lambda: d.Independent(d.Poisson([3, 4]), 1),
        [2, 1],
        poisson.pmf([2, 1], [3, 4]),
        0,
    ),
    "inflated": (lambda: d.Sample(spiked(), 2), [0, 2], SPIKED, 1),
    "masked": (lambda: d.Masked(d.Normal([0, 0], 1), [True, False]), [1, 5], norm.pdf(1), 1),
    "mixture_with_a_point": (
        lambda: d.Sample(d.Mixture(coin(), [d.Deterministic(0.0), d.Normal(1, 1)]), 2),
        [0, 2],
        SPIKED,
        1,
    ),
    "mixture_of_counts": (
        lambda: d.MixtureSameFamily(coin(), d.Poisson([1, 4])),
        2,
        poisson.pmf(2, [1, 4]) @ [0.25, 0.75],
        0,
    ),
    "mixture_of_points": (
        lambda: d.MixtureSameFamily(coin(), d.Deterministic([0.1, 0.7])),
        0.7,
        0.75,
        0,
    ),
    "nested": (lambda: d.Sample(stretched(d.Poisson(3)), 2), [0.7, 0.4], poisson.pmf([2, 1], 3), 0),
    "quantized": (lambda: d.QuantizedDistribution(d.Normal(0, 1)), 1, norm.cdf(1) - 0.5, 0),
    "simplices": (lambda: d.Sample(d.Dirichlet([1, 1, 1]), 2), [P, P], 4, 4),
}


@pytest.mark.walk
@pytest.mark.parametrize("name", WRAPPED)
def test_only_elements_with_a_density_take_a_jacobian(name, both_widths):
    make, value, factors, dims = WRAPPED[name]

    @jax.jit
    def scores(y, key):
        distribution = stretched(make())
        own = distribution.sample(50, seed=key) if name.startswith(("nested", "mix")) else y
        return distribution.log_prob(y).sum(), distribution.log_prob(own)

    score, own = scores(0.1 + 0.3 * np.array(value), random.key(0))
    assert_allclose(np.exp(score), np.prod(factors) / 0.3**dims, rtol=1e-4)
    assert np.isfinite(own).all()


@pytest.mark.walk
@pytest.mark.parametrize("name", WRAPPED)
def test_a_program_that_transforms_a_draw_is_right_or_refused(name):
    make, value, factors, dims = WRAPPED[name]
    density = ppl.log_prob(lambda key: 0.1 + 0.3 * ppl.rv(make())(key))
    if name in ("blockwise", "chain_from_a_point", "chain_into_counts"):
        with pytest.raises(NoDensityError):
            density(np.array(value, float))
    else:
        score = jax.jit(density)(0.1 + 0.3 * np.array(value))
        assert_allclose(np.exp(score), np.prod(factors) / 0.3**dims)


def test_a_value_between_transformed_counts_is_impossible():
    assert stretched(d.Sample(d.Poisson(3), 2)).log_prob([0.4, 0.4001]) == -np.inf


@pytest.mark.parametrize("name", ["blockwise", "chain_from_a_point", "inflated"])
def test_a_mass_outweighs_the_density_of_another_branch(name):
    make, value, factors, _ = WRAPPED[name]

    def either(key):
        a, b, c = random.split(key, 3)
        return jnp.where(random.bernoulli(a), ppl.rv(make())(b), random.normal(c, (len(value),)))

    assert_allclose(
        np.exp(jax.jit(ppl.log_prob(either))(np.array(value, float))), np.prod(factors) / 2
    )


def test_supports_name_their_surface():
    walk = d.MarkovChain(sphere(), lambda _, x: sphere(x), 2)
    bounded = d.MarkovChain(d.Normal(0, 1), lambda _, x: d.Uniform(x - 1, x + 1), 2)
    positive = d.MarkovChain(d.Gamma(1, 1), lambda _, x: d.Gamma(2, x), 2)
    assert [support_of(each).shape for each in (walk, bounded, positive)] == [
        "sphere",
        "image",
        None,
    ]
    assert support_of(positive).low == 0
    joint = d.JointDistributionSequential([d.Poisson(1), lambda n: d.Binomial(n, probs=0.5)])
    assert support_of(joint).measure is Measure.DISCRETE


def test_a_simplex_in_unconstrained_coordinates():
    def density(base, u):
        return d.TransformedDistribution(base, tfb.Invert(tfb.SoftmaxCentered())).log_prob(u)

    simplex, u = d.Dirichlet([2, 3, 4]), np.log(P[:2] / P[2])
    expected = stats.dirichlet([2, 3, 4]).logpdf(P) + np.log(P).sum()
    assert_allclose(jax.jit(lambda: density(simplex, u))(), expected)
    assert_allclose(
        jax.jit(lambda: density(d.Sample(simplex, 2), np.stack([u, u])))(), 2 * expected
    )


REFUSED = {
    "blended_atoms": lambda: d.TransformedDistribution(d.Sample(spiked(), 3), tfb.Cumsum()),
    "stretched_spheres": lambda: stretched(d.Sample(sphere(), 1)),
    "squared_later": lambda: d.TransformedDistribution(
        d.Exponential(1), tfb.Chain([tfb.Square(), tfb.Shift(-1)])
    ),
    "quantized_without_a_cdf": lambda: d.QuantizedDistribution(d.Masked(d.Normal(0, 1), False)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_known_is_refused(name):
    distribution = REFUSED[name]()
    with pytest.raises(NotImplementedError):
        distribution.log_prob(np.ones(distribution.event_shape))


def coroutine():
    rate = yield raw.JointDistributionCoroutine.Root(raw.Exponential(1.0))
    yield raw.Poisson(rate)


JOINTS = {
    "coroutine": lambda: raw.JointDistributionCoroutine(coroutine),
    "auto_batched": lambda: d.JointDistributionCoroutineAutoBatched(coroutine),
    "sequential": lambda: raw.JointDistributionSequential(
        [raw.Exponential(1.0), lambda rate: raw.Poisson(rate)]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINTS)
def test_raw_parts_of_a_joint_distribution_are_checked(name):
    program = ppl.rv(JOINTS[name]())
    structure = jax.tree.structure(jax.eval_shape(program, random.key(0)))
    density = jax.jit(lambda *parts: ppl.log_prob(program)(structure.unflatten(parts)))
    assert_allclose(density(0.1, 2.0), poisson.logpmf(2, 0.1) - 0.1, rtol=1e-12)
    assert density(0.1, 2.5) == -np.inf


def test_a_joint_distribution_passes_through_jit():
    joint = d.JointDistributionNamed({"a": raw.Exponential(1.0), "b": lambda a: raw.Normal(a, 1.0)})
    score = jax.jit(lambda joint, a: joint.log_prob(a=a, b=1.0))
    assert_allclose([score(joint, 1.0), score(joint, -1.0)], [norm.logpdf(0) - 1, -np.inf])


def hidden_markov(q):
    moves = d.Categorical(probs=jnp.array([[1 - q, q, 0], [0, 1 - q, q], [0, 0, 1]]))
    return d.HiddenMarkovModel(d.Categorical(probs=[1, 0, 0]), moves, d.Normal([0, 2, 4], 1), 4)


def shares(q):
    return jnp.array([q, 0.4, 0.6 - q])


# name: (a log-density as a function of a parameter, where to take its slope from the right)
EDGES = {
    "bernoulli": (lambda p: d.Bernoulli(probs=p).log_prob(0), 0),
    "binomial": (lambda p: d.Binomial(5, probs=1 - p).log_prob(5), 0),
    "categorical": (lambda q: d.Categorical(probs=shares(q)).log_prob(2), 0),
    "extreme_value": (lambda c: d.GeneralizedExtremeValue(0, 1, c).log_prob(1.3), 0),
    "finite": (lambda q: d.FiniteDiscrete([1, 2, 5], probs=shares(q)).log_prob(5), 0),
    "generalized_pareto": (lambda c: d.GeneralizedPareto(0, 1, c).log_prob(1.3), 0),
    "geometric": (lambda p: d.Geometric(probs=1 - p).log_prob(0), 0),
    "hidden_markov": (lambda q: hidden_markov(q).log_prob(X), 0.3),
    "hidden_markov_masked": (
        lambda q: hidden_markov(q).log_prob(X * [1, np.nan, 1, 1], mask=X < 0),
        0.3,
    ),
    "inflated": (
        lambda p: d.Inflated(d.Poisson(2), inflated_loc_probs=p).log_prob([0, 1]).sum(),
        0,
    ),
    "masked": (
        lambda s: d.Masked(d.Gamma([3, np.nan], s), [True, False]).log_prob([1, -1]).sum(),
        0.5,
    ),
    "masked_events": (
        lambda s: d.Independent(
            d.Masked(d.Sample(d.Normal([0, np.inf], s), 2), [True, False]), 1
        ).log_prob([[1, 2], [np.nan, 0]]),
        0.5,
    ),
    "mixture": (
        lambda q: d.MixtureSameFamily(d.Categorical(probs=shares(q)), d.Normal(X[:3], 1)).log_prob(
            1
        ),
        0,
    ),
    "multinomial": (lambda q: d.Multinomial(3, probs=shares(q)).log_prob([0, 1, 2]), 0),
    "negative_binomial": (lambda p: d.NegativeBinomial(3, probs=p).log_prob(0), 0),
    "one_hot": (lambda q: d.OneHotCategorical(probs=shares(q)).log_prob([0, 0, 1]), 0),
    "poisson": (lambda rate: d.Poisson(rate).log_prob(0), 0),
    "quantized": (
        lambda s: d.QuantizedDistribution(d.Normal(0, s), -1, 1).log_prob([-1, 1]).sum(),
        0.8,
    ),
    "truncated_cauchy": (lambda s: d.TruncatedCauchy(0.4, s, -np.inf, 2).log_prob(1.3), 0.8),
    "truncated_normal": (lambda s: d.TruncatedNormal(0.4, s, 0, np.inf).log_prob(1.3), 0.8),
    "truncated_draw": (
        lambda s: d.TruncatedNormal(0.4, s, 0, np.inf).sample(seed=random.key(0)),
        0.8,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDGES)
def test_gradients_at_the_edge_of_a_parameter(name):
    function, at = EDGES[name]
    both = jax.jit(jax.value_and_grad(function))
    (value, gradient), (later, _) = both(at + 0.0), both(at + 1e-7)
    assert np.isfinite(value)
    assert_allclose(gradient, (later - value) / 1e-7, rtol=1e-4)
    if name in ("binomial", "multinomial", "poisson"):  # which have another formula in float32
        with jax.enable_x64(False):
            assert_allclose(both(at + 0.0), (value, gradient), atol=1e-5)


BIG = 30_000_000
LARGE_COUNTS = {
    "poisson": (lambda: d.Poisson(BIG), BIG + 4000, poisson.logpmf(BIG + 4000, BIG)),
    "binomial": (
        lambda: d.Binomial(BIG, probs=0.25),
        7_501_000,
        stats.binom.logpmf(7_501_000, BIG, 0.25),
    ),
    "multinomial": (
        lambda: d.Multinomial(BIG, probs=[0.25, 0.75]),
        [7_501_000, 22_499_000],
        stats.binom.logpmf(7_501_000, BIG, 0.25),
    ),
    "just_past_the_total": (lambda: d.Binomial(2**24, probs=1), 2**24 + 1, -np.inf),
    "past_int32": (lambda: d.Poisson(3), np.int64(2**32 + 1), poisson.logpmf(2**32 + 1, 3)),
}


@pytest.mark.parametrize("name", LARGE_COUNTS)
def test_large_counts_in_float32(name):
    make, value, expected = LARGE_COUNTS[name]
    with jax.enable_x64(False):
        assert_allclose(jax.jit(lambda: make().log_prob(value))(), expected, rtol=1e-4)


def test_integers_are_compared_exactly():
    density = ppl.log_prob(lambda key, low: random.randint(key, (), low, low + 3))
    with jax.enable_x64(False):
        scores = jax.jit(jax.vmap(density, (0, None)))(10**9 + jnp.arange(-1, 4), 10**9)
    assert_allclose(np.exp(scores), np.array([0, 1, 1, 1, 0]) / 3, rtol=1e-6)


LABELS = {
    "sample": lambda p: d.Sample(d.Bernoulli(probs=p[0, 0]), (2, 30)),
    "independent": lambda p: d.Independent(d.Bernoulli(probs=p + np.zeros(30)), 2),
    "sample_of_a_batch": lambda p: d.Sample(d.Bernoulli(probs=p[:, 0]), 30),
    "nested": lambda p: d.Independent(d.Sample(d.Sample(d.Bernoulli(probs=p[:, 0]), 30), ()), 1),
}


@pytest.mark.parametrize("name", LABELS)
def test_repeated_labels_are_summed_out_one_by_one(name):
    y, p = (
        np.linspace(-1, 3, 60).reshape(2, 30),
        np.array([[0.3], [0.3 if name == "sample" else 0.6]]),
    )

    def program(key, p):
        a, b = random.split(key)
        return 2.0 * ppl.rv(LABELS[name](p))(a) + random.normal(b, y.shape)

    expected = np.log((1 - p) * norm.pdf(y) + p * norm.pdf(y, 2)).sum()
    assert_allclose(jax.jit(ppl.log_prob(program))(y, p), expected)


def test_repeats_are_censored_one_by_one():
    density = ppl.log_prob(
        lambda key: jnp.maximum(ppl.rv(d.Sample(d.Normal([0, 1], 1), 3))(key), 0)
    )
    y, means = np.array([[0, 1, 2.0], [3, 0, 0]]), np.array([[0], [1]])
    expected = np.where(y == 0, norm.logcdf(0, means), norm.logpdf(y, means)).sum()
    assert_allclose(jax.jit(density)(y), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma", "beta", "dirichlet"])
def test_jaxs_draws_that_underflow_score_finitely(name):
    arguments = {"gamma": [0.01], "beta": [0.01, 0.01], "dirichlet": [np.array([12, 5, 0.01])]}

    def program(key):
        return getattr(random, name)(key, *arguments[name])

    with jax.enable_x64(False):
        scores = jax.jit(jax.vmap(lambda key: ppl.log_prob(program)(program(key))))
        assert np.isfinite(scores(random.split(random.key(0), 200))).all()


def test_strict_promotion():
    def everything(key):
        mixture = d.MixtureSameFamily(coin(), d.Gamma([1, 2], 3))
        distribution = stretched(d.Sample(mixture, 2))
        x = distribution.sample(3, seed=key)
        return distribution.log_prob(x), mixture.mean(), tfb.Scale([1, 2]).forward(x)

    expected = jax.eval_shape(everything, random.key(0))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(lambda key: everything(key), random.key(0)) == expected


def test_a_distribution_owns_its_arrays():
    memory = np.zeros(16)
    aligned, mask = memory[-memory.ctypes.data % 64 // 8 :][:2], np.array([True, False])
    distribution = d.Masked(d.Normal(aligned, 1), mask)
    aligned[:], mask[:] = 5, True
    assert_allclose(distribution.log_prob([0, 0]), [norm.logpdf(0), 0])


@pytest.mark.slow
@pytest.mark.parametrize("num_steps", [1, 4])
def test_an_autoregressive_draw_follows_its_density_after_any_number_of_steps(num_steps):
    def walk(x):
        return d.Independent(d.Normal(jnp.roll(x, 1, -1) * (np.arange(4) > 0), 1), 1)

    def program(key):
        return ppl.rv(d.Autoregressive(walk, jnp.zeros(4), num_steps))(key)

    both = jax.jit(jax.vmap(lambda key: (x := program(key), ppl.log_prob(program)(x))))
    draws, scores = both(random.split(random.key(0), 4000))
    moves = np.diff(draws, prepend=0)
    assert_allclose(np.cov(moves.T), np.eye(4), atol=0.1)
    assert_allclose(scores, norm.logpdf(moves).sum(1))


@pytest.mark.slow
@pytest.mark.parametrize("softfloor", [tfb.Softfloor, raw_bijectors.Softfloor], ids=["ours", "raw"])
def test_softfloor_has_its_true_density_and_cdf(softfloor):
    @jax.jit
    def scores(temperature, x):
        bijector = raw_bijectors.Softfloor(temperature)
        y, slope = jax.jvp(bijector.forward, [x], [jnp.ones_like(x)])
        draw = ppl.rv(d.TransformedDistribution(d.Normal(0, 1), softfloor(temperature)))
        is_below = jax.vmap(lambda y: ppl.log_prob(lambda key: draw(key) <= y)(True))(y)
        return jax.vmap(ppl.log_prob(draw))(y) + jnp.log(slope), is_below

    x = np.array([-1.2, -0.05, 0.3, 0.8, 2.1])
    for temperature in (0.02, 0.4, 5.0):
        assert_allclose(scores(temperature, x), [norm.logpdf(x), norm.logcdf(x)], rtol=1e-6)
