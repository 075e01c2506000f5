"""A primitive that is registered as monotone gets all that a built-in one gets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from scipy import stats

from gemsbok import NoDensityError, NonInvertibleError, ppl
from gemsbok.inverse import inverse, inverse_and_ildj, invertible, register_inverse


def primitive(f, rule, **promise):
    """An elementwise primitive that computes f, with the rules that JAX itself asks for."""
    p = Primitive("users_own")
    p.def_impl(f)
    p.def_abstract_eval(lambda x, *others, **params: x)
    mlir.register_lowering(p, mlir.lower_fun(f, multiple_results=False))

    def jvp(xs, ts, **params):
        ts = tuple(map(ad.instantiate_zeros, ts))
        return p.bind(*xs, **params), jax.jvp(lambda *xs: f(*xs, **params), tuple(xs), ts)[1]

    def batch(xs, axes, **params):
        size = next(x.shape[a] for x, a in zip(xs, axes, strict=True) if a is not None)
        xs = [batching.bdim_at_front(x, a, size) for x, a in zip(xs, axes, strict=True)]
        return p.bind(*jnp.broadcast_arrays(*xs), **params), 0

    ad.primitive_jvps[p], batching.primitive_batchers[p] = jvp, batch
    register_inverse(p, rule, **promise)
    return p.bind


def _unbend(y, *, by):
    return jnp.arcsinh(y / by), -jnp.log(by**2 + y**2) / 2


bend = primitive(lambda x, *, by: by * jnp.sinh(x), _unbend, monotone=True)
scaled_bend = primitive(
    lambda x, by: by * jnp.sinh(x), lambda y, by: _unbend(y, by=by), monotone=True
)
grow = primitive(jnp.exp, lambda y: (jnp.log(y), -jnp.log(y)), monotone=True)
shrink = primitive(jnp.log, lambda y: (jnp.exp(y), y), monotone=True, domain=(0, np.inf))


def squash(**promise):
    """It gives NaN at infinity, and its rule gives numbers outside its image."""
    return primitive(
        lambda x: x / (1 + abs(x)),
        lambda y: (y / (1 - abs(y)), -2 * jnp.log(abs(1 - abs(y)))),
        monotone=True,
        **promise,
    )


X, MASK = jnp.array([0.3, -0.8, 1.1, 0.5]), np.array([True, False, False, True])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.where(MASK, bend(x, by=-2.0), x),
        lambda x: jnp.where(MASK, x, scaled_bend(x, jnp.where(MASK, 1, 2 + x[0] ** 2))),
        lambda x: jnp.concatenate([grow(x)[::2], 3 * x[1::2]]),
        lambda x: jnp.where(x > 0, bend(x, by=2.0), x),
        lambda x: x + grow(x),
        lambda x: shrink(1 + grow(x)),
    ],
)
def test_parts_and_pieces_are_inverted(f):
    x, log_det = jax.jit(inverse_and_ildj(f))(f(X))
    np.testing.assert_allclose(x, X, atol=1e-5)
    np.testing.assert_allclose(log_det, -np.linalg.slogdet(jax.jacfwd(f)(X))[1], atol=1e-5)


def test_reversible_backprop():
    def f(x):
        return jnp.where(MASK, bend(x, by=0.5), x)

    gradients = [jax.grad(lambda x, g=g: jnp.sum(g(x) ** 2))(X) for g in (invertible(f), f)]
    np.testing.assert_allclose(*gradients, rtol=1e-5)


# The law of 2 sinh(z), and of -2 sinh(z) too. Shifting z by 0.5 tells the two apart.
RISING, FALLING = stats.johnsonsu(-0.5, 1, scale=2), stats.johnsonsu(0.5, 1, scale=2)


@pytest.mark.parametrize(
    ("g", "law"),
    [
        (lambda z: bend(z, by=2.0), RISING),
        (lambda z: bend(z, by=-2.0), FALLING),
        (lambda z: scaled_bend(z, jnp.full(3, -2.0)), FALLING),
        (lambda z: grow(z) - 1, stats.lognorm(1, -1, np.exp(0.5))),
    ],
)
def test_censoring_rounding_thresholds_and_mixtures(g, law):
    def draw(key):
        return g(0.5 + random.normal(key, (3,)))

    def mixture(key):
        a, b, c = random.split(key, 3)
        return jnp.where(random.bernoulli(a, 0.3, (3,)), draw(b), random.normal(c, (3,)))

    y, flags = np.array([0.0, 1.0, 3.0]), np.array([True, False, True])
    for simulator, value, expected in [
        (lambda key: jnp.maximum(draw(key), 0), y, np.where(y > 0, law.pdf(y), law.cdf(0))),
        (lambda key: jnp.floor(draw(key)), y, law.cdf(y + 1) - law.cdf(y)),
        (lambda key: draw(key) > 1, flags, np.where(flags, law.sf(1), law.cdf(1))),
        (mixture, y - 2, 0.3 * law.pdf(y - 2) + 0.7 * stats.norm.pdf(y - 2)),
    ]:
        found = jax.jit(ppl.log_prob(simulator))(jnp.asarray(value))
        np.testing.assert_allclose(found, np.log(expected).sum(), rtol=1e-4)


def test_a_traced_operand_decides_the_direction_and_gets_a_gradient():
    def censored(key, by):
        return jnp.maximum(scaled_bend(0.5 + random.normal(key), by), 1.0)

    def expected(by):
        return stats.johnsonsu(-0.5 * np.sign(by), 1, scale=abs(by)).logcdf(1)

    score = jax.jit(jax.value_and_grad(lambda by: ppl.log_prob(censored)(1.0, by)))
    for by in (2.0, -2.0):
        slope = (expected(by + 1e-4) - expected(by - 1e-4)) / 2e-4
        np.testing.assert_allclose(score(by), (expected(by), slope), rtol=1e-3)
    assert np.isnan(score(0.0)[0])


def test_the_cost_of_censoring_does_not_depend_on_the_number_of_elements():
    def size(n):
        score = ppl.log_prob(lambda key: jnp.maximum(grow(random.normal(key, (n,))), 1))
        return len(jax.make_jaxpr(score)(jnp.ones(n)).eqns)

    assert size(100_000) == size(3)


def test_a_result_outside_the_image_has_no_density():
    stated, unstated = squash(image=(-1, 1)), squash()
    assert ppl.log_prob(lambda key: stated(random.normal(key)))(1.5) == -np.inf
    assert np.isnan(inverse(unstated)(1.5))
    for g in (stated, unstated):
        found = ppl.log_prob(lambda key, g=g: jnp.minimum(g(random.normal(key)), 0.5))(0.5)
        np.testing.assert_allclose(found, stats.norm.logsf(1), rtol=1e-5)


def test_terms_for_each_element_promise_nothing():
    flip = primitive(lambda x: lax.rev(x, [0]), lambda y: (y[::-1], jnp.zeros_like(y)))
    np.testing.assert_allclose(inverse(flip)(X), X[::-1])
    with pytest.raises(NonInvertibleError):
        inverse(lambda x: jnp.where(np.arange(4) < 2, flip(x), x))(X)
    with pytest.raises(NoDensityError):
        ppl.log_prob(lambda key: jnp.maximum(flip(X + random.normal(key, (4,))), 0))(abs(X))


def test_broken_promises_are_errors():
    for f in (jnp.square, jnp.log):
        with pytest.raises(ValueError, match="registered as monotone"):
            inverse(primitive(f, lambda y: (y, y), monotone=True))(X)
    with pytest.raises(ValueError, match="term for each element"):
        inverse(primitive(jnp.negative, lambda y: (-y, 0.0), monotone=True))(X)
    with pytest.raises(ValueError, match="only with monotone=True"):
        primitive(jnp.log, None, domain=(0, 1))
    with pytest.raises(ValueError, match="low < high"):
        primitive(jnp.log, None, monotone=True, domain=(1, 0))
