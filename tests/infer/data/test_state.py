"""Refs in a model, arrays that change after a fit, and JAX's settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer.models import KEY, METHODS, assert_fits


@ppl.seed
def with_refs():
    """y is normal around 4 m: one m from each of three steps, and one from a branch."""
    m, total = ppl.sample("m", tfd.Normal(0, 1)), jax.new_ref(0.0)

    def add():
        total[...] += m

    lax.scan(lambda *_: (add(), None), None, length=3)
    lax.cond(m < 100, add, lambda: None)
    ppl.sample("y", tfd.Normal(ppl.deterministic("total", total[...]), 1))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_writes_to_a_ref(method):
    posterior = METHODS[method](with_refs, observed={"y": 3.0})
    m = posterior.samples["m"]
    assert_fits(method, m, 3 / 4 if method == "mle" else 12 / 17, 17**-0.5)
    assert_allclose(posterior.samples["total"], 4 * m)
    assert_allclose(posterior.log_likelihood()["y"], stats.norm.logpdf(3, 4 * m))


def test_predictions_and_the_graph_keep_writes_to_a_ref():
    draws = infer.predict(with_refs, KEY, num_samples=5)
    assert_allclose(draws["total"], 4 * draws["m"])
    assert [row.parents for row in ppl.describe(with_refs).rows] == [(), ("m",), ("total",)]


def test_a_site_and_a_ref_share_a_scan():
    @ppl.seed
    def walk():
        level = jax.new_ref(0.0)

        def step(*_):
            level[...] += ppl.sample("x", tfd.Normal(0, 1))
            return None, ppl.sample("y", tfd.Normal(level[...], 1))

        lax.scan(step, None, length=3)

    x, y = np.array([0.3, -1.0, 2.0]), np.array([1.0, 0.0, 2.0])
    got = infer.unconstrain(walk, KEY, observed={"y": y}).log_density(x)
    assert_allclose(got, stats.norm.logpdf([x, y - x.cumsum()]).sum())


def test_a_ref_from_outside_is_read_for_each_fit():
    shift = jax.new_ref(0.0)
    model = ppl.seed(lambda: ppl.sample("m", tfd.Normal(shift[...], 1)))
    for value in (1.0, 2.0):
        shift[...] = value
        problem = infer.unconstrain(model, KEY)
        shift[...] = 9.0
        assert_allclose(problem.log_density(np.zeros(1)), stats.norm.logpdf(value))


def test_a_model_that_changes_its_own_input_is_refused():
    shift = jax.new_ref(0.0)

    @ppl.seed
    def model():
        shift[...] += 1
        ppl.sample("m", tfd.Normal(shift[...], 1))

    with pytest.raises(NotImplementedError, match=r"test_state.py:\d+ changes a ref"):
        infer.map_estimate(model, KEY)


def aligned(values):
    """An array whose memory JAX shares on a CPU."""
    values = np.asarray(values, float)
    raw = np.zeros(values.size + 8)
    array = raw[-raw.ctypes.data % 64 // 8 :][: values.size].reshape(values.shape)
    array[...] = values
    return array


class Scaled:
    batch_shape, event_shape = (tfd.Normal(shape, 1).batch_shape for shape in ([0, 0], 0))
    dtype = np.float64

    def __init__(self, scale):
        self.scale = scale

    def sample(self, seed):
        return self.scale * random.normal(seed, (2,))

    def log_prob(self, y):
        return jax.scipy.stats.norm.logpdf(y, 0, self.scale)

    def experimental_default_event_space_bijector(self):
        return ppl.bijectors.Identity()


def with_rule(s):
    scaled = jax.custom_vjp(lambda x: x * s)
    scaled.defvjp(lambda x: (x * s, None), lambda _, dx: (dx * s,))
    return scaled


# Each gives y, which is normal around 0 with the scale s, from a model's one latent, m = 1.
HOLDERS = {
    "parameter": lambda s, m: tfd.Normal(m - 1, s),
    "shared_by_jax": lambda s, m: tfd.Normal(m - 1, jax.device_put(s)),
    "arithmetic": lambda s, m: tfd.Normal(0, m * s),
    "scalar_views": lambda s, m: tfd.Normal(0, jnp.stack([m * s[0, ...], m * s[1, ...]])),
    "jit": lambda s, m: tfd.Normal(0, jax.jit(lambda m: m * s)(m)),
    "checkpoint": lambda s, m: tfd.Normal(0, jax.checkpoint(jax.jit(lambda m: m * s))(m)),
    "custom_rule": lambda s, m: tfd.Normal(0, with_rule(s)(m * jnp.ones(2))),
    "simulator": lambda s, m: lambda key: m * s * random.normal(key, (2,)),
    "bijector": lambda s, m: tfd.TransformedDistribution(
        tfd.Normal(np.zeros(2), m), ppl.bijectors.Scale(s)
    ),
    "users_object": lambda s, m: Scaled(s),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_changed_array_reaches_no_fit(name):
    def fit(scale):
        model = ppl.seed(
            lambda: ppl.sample("y", HOLDERS[name](scale, ppl.sample("m", tfd.Normal(1, 1))))
        )
        return infer.unconstrain(model, KEY, observed={"y": [3.0, 3.0]}, init={"m": 1.0})

    scale, expected = aligned([1, 2]), stats.norm.logpdf(3, 0, [1, 2])
    first = fit(scale)
    posterior = first.to_posterior([[[1.0]]])
    scale[:] = 5
    assert_allclose(posterior.log_likelihood()["y"][0, 0], expected)
    for problem, scales in ((first, [1, 2]), (fit(np.array([1.0, 2])), [1, 2]), (fit(scale), 5)):
        total = stats.norm.logpdf([3, 3], 0, scales).sum() + stats.norm.logpdf(0)
        assert_allclose(jax.jit(problem.log_density)(np.ones(1)), total)


@pytest.mark.parametrize("share", [np.asarray, jax.device_put])
def test_a_posterior_owns_its_data_and_its_draws(share):
    model = ppl.seed(
        lambda x: ppl.sample("y", tfd.Normal(x * ppl.sample("m", tfd.Normal(0, 1)), 1))
    )
    x, y = aligned([1, 2]), aligned([3, 4])
    problem = infer.unconstrain(model, KEY, share(x), observed={"y": share(y)})
    posterior = problem.to_posterior([[[0.5]]])
    x[:] = y[:] = posterior.samples["m"][:] = 0
    assert_allclose(posterior.log_likelihood()["y"][0, 0], stats.norm.logpdf([2.5, 3]))
    assert_allclose(posterior.to_arviz().observed_data["y"], [3, 4])


def test_a_posterior_keeps_the_precision_of_its_fit():
    with jax.enable_x64(False):
        posterior = infer.map_estimate(with_refs, KEY, observed={"y": 3.0})
    assert_allclose(posterior.log_likelihood()["y"], stats.norm.logpdf(3, 48 / 17), 1e-5)


@ppl.seed
def plain():
    m = ppl.sample("m", tfd.Normal(np.zeros(2), 1))
    ppl.sample("p", tfd.Dirichlet(np.full((2, 3), 5)))
    ppl.sample("y", tfd.Normal(m, 1))


@pytest.mark.parametrize("method", ["nuts", "smc", "vi", "laplace", "map_estimate"])
def test_strict_promotion_and_disable_jit(method):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        posterior = METHODS[method](plain, observed={"y": [2, 4]})
        terms = posterior.log_likelihood()["y"]
        new = infer.predict(plain, KEY, posterior=posterior, num_samples=2)
    assert_fits(method, posterior.samples["m"], np.array([1, 2]), 0.5**0.5)
    assert_allclose(terms, stats.norm.logpdf([2, 4], posterior.samples["m"]))
    assert new["y"].shape[1:] == (2, 2)


def test_strict_promotion_still_guards_the_users_own_code():
    model = ppl.seed(lambda: ppl.sample("m", tfd.Normal(jnp.ones((2, 1)) + jnp.ones(2), 1)))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        infer.unconstrain(model, KEY)
