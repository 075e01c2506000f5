"""Rules that users supply: custom_inverse, monotone and register_inverse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.extend.core import Primitive

from gemsbok import NonInvertibleError
from gemsbok.inverse import (
    custom_inverse,
    ildj,
    inverse,
    inverse_and_ildj,
    monotone,
    register_inverse,
)
from tests.checks import assert_trees_close
from tests.inverse.layers import compiled, draw, jacobian_ildj

X = 0.4 * draw(0, 3, 2)


def scaled_tangent(gain):
    g = custom_inverse(lambda x, scale: scale * jnp.tan(gain * x))
    g.def_inverse_unary(lambda y, scale: jnp.arctan(y / scale) / gain)
    return g


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        lambda g: jax.vmap(g, (1, None), 1),
        lambda g: lambda x, s: lax.map(lambda row: g(row, s), x),
        lambda g: lambda x, s: jax.jvp(g, (x, s), (x, s))[0],
    ],
)
def test_a_rule_survives_transformations_and_may_close_over_tracers(wrap):
    def f(x, gain):
        return wrap(scaled_tangent(gain))(x, 2 * gain)

    def found(gain):
        return inverse_and_ildj(lambda x: f(x, gain))(f(X, gain))[::-1]

    def expected(gain):
        return jacobian_ildj(lambda x: 2 * gain * jnp.tan(gain * x), X), X

    sides = [jax.value_and_grad(side, has_aux=True) for side in (found, expected)]
    assert_trees_close(*compiled(lambda gain: [side(gain) for side in sides], 0.8))


def test_the_rule_is_used_even_where_one_could_be_derived():
    g = custom_inverse(jnp.exp)
    g.def_inverse_unary(f_ildj=lambda y: 7 * g(y))
    assert_trees_close(inverse_and_ildj(g)(np.ones(2)), (np.zeros(2), 14 * np.e))


def test_input_and_output_may_differ_in_size():
    simplex = custom_inverse(lambda x: nn.softmax(jnp.append(x, 0.0)))
    simplex.def_inverse_and_ildj(lambda y: (jnp.log(y[:-1] / y[-1]), -jnp.log(y).sum()))
    f = jax.vmap(lambda x: simplex(2 * x))
    expected = X, jacobian_ildj(lambda x: f(x)[:, :-1], X)
    assert_trees_close(compiled(inverse_and_ildj(f, X), f(X)), expected)


def test_log_det_of_a_rule_that_mixes_elements_is_derived():
    polar = custom_inverse(lambda p: (p[0] * jnp.cos(p[1]), p[0] * jnp.sin(p[1])))
    polar.def_inverse_unary(lambda y: (jnp.hypot(*y), jnp.arctan2(y[1], y[0])))
    assert_trees_close(compiled(ildj(polar, (1.0, 1.0)), (3.0, 4.0)), -np.log(5))


def test_a_faulty_rule_is_named_only_when_it_is_needed():
    g = custom_inverse(jnp.tan)
    g.def_inverse_unary(lambda y: y[0])
    assert_trees_close(jax.jit(g)(X), np.tan(X))
    with pytest.raises(ValueError, match=r"`tan`.*\(2,\).*\(3, 2\)"):
        inverse(g)(X)


def spline(x, raw):
    """Rational-quadratic on [-3, 3], and the identity outside."""
    xs, ys = (jnp.append(-3.0, 6 * jnp.cumsum(nn.softmax(row)) - 3) for row in raw[:2])
    slopes = jnp.concatenate([jnp.ones(1), nn.softplus(raw[2, 1:]), jnp.ones(1)])
    inner = jnp.clip(x, -3, 3)
    k = jnp.sum(inner[:, None] > xs[1:-1], axis=1)
    width, height = xs[k + 1] - xs[k], ys[k + 1] - ys[k]
    t, mean = (inner - xs[k]) / width, height / width
    top = mean * t**2 + slopes[k] * t * (1 - t)
    bottom = mean + (slopes[k] + slopes[k + 1] - 2 * mean) * t * (1 - t)
    return jnp.where(jnp.abs(x) < 3, ys[k] + height * top / bottom, x)


def test_a_spline_with_learned_knots_has_implicit_gradients():
    def check(x, raw, direction):
        undo = lambda y, raw: inverse(lambda v: monotone(spline)(v, raw))(y)  # noqa: E731
        y, y_dot = jax.jvp(lambda raw: spline(x, raw), (raw,), (direction,))
        # Moving y along with the knots must leave x where it is.
        return jax.jvp(undo, (y, raw), (y_dot, direction))

    x = np.array([-4.0, -2.2, 0.0, 0.7, 2.9])
    assert_trees_close(compiled(check, x, draw(1, 3, 4), draw(2, 3, 4)), (x, np.zeros(5)))


def test_monotone_finds_the_domain_and_gives_nan_outside_the_range():
    f = monotone(lambda x: jnp.exp(-jnp.sqrt(x - 1)))
    x, terms = compiled(inverse_and_ildj(f, reduce_ildj=False), np.array([np.exp(-2), 1.5, -1.0]))
    assert_trees_close((x[0], terms[0]), (5.0, 2 + np.log(4)))
    assert np.isnan([x[1:], terms[1:]]).all()


def test_monotone_catches_a_function_that_is_not_elementwise():
    assert np.isnan(compiled(ildj(monotone(lambda x: x + 0.1 * x.sum())), X))
    with pytest.raises(ValueError, match="elementwise"):
        inverse(monotone(jnp.sum), X)(1.0)


def test_a_rule_for_a_new_primitive():
    scale_p = Primitive("scale")
    scale_p.def_impl(lambda by, x, *, power: x * by**power)
    scale_p.def_abstract_eval(lambda by, x, *, power: x)

    def f(x):
        return scale_p.bind(2.0, x, power=3)

    with pytest.raises(NonInvertibleError, match="register_inverse"):
        inverse(f)(X)
    register_inverse(
        scale_p, lambda y, by, power: (y / by**power, -y.size * power * jnp.log(by)), operand=1
    )
    assert_trees_close(inverse_and_ildj(f)(8 * X), (X, -6 * np.log(8)))
    with pytest.raises(TypeError, match="custom_inverse"):
        register_inverse(jnp.exp, jnp.log)


def test_a_constant_log_det_may_be_a_python_number():
    double = custom_inverse(lambda x: 2 * x)
    double.def_inverse_unary(lambda y: y / 2, lambda y: -np.log(2).item())
    np.testing.assert_allclose(ildj(double)(3.0), -np.log(2))
