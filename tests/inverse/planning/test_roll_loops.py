"""Inverses that take a round for each element, and the inverses of those."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok.inverse import inverse, inverse_and_ildj
from gemsbok.inverse._solve import solve
from tests.checks import assert_trees_close
from tests.inverse.layers import compiled, draw, jacobian_ildj, made, operations

X = draw(0, 8)


def chained(x, p):
    """Element i is sinh(x[i]) scaled by a function of x[i - 1], so the Jacobian is triangular."""
    return jnp.sinh(x) * jnp.exp(p * jnp.tanh(jnp.append(0.0, x[:-1])))


def chained_terms(x, p):
    return -np.log(np.cosh(x)) - p * np.tanh(np.append(0.0, x[:-1]))


def test_each_term_stays_with_its_element():
    found = compiled(
        inverse_and_ildj(lambda x: chained(x, 0.6), reduce_ildj=False), chained(X, 0.6)
    )
    assert_trees_close(found, (X, chained_terms(X, 0.6)))


def test_a_value_outside_the_range_spares_the_elements_before_it():
    y = jnp.exp(made(X, 0.5)).at[5].set(-1)
    x = compiled(inverse(lambda x: jnp.exp(made(x, 0.5))), y)
    assert_trees_close(x[:5], X[:5])
    assert np.isnan(x[5:]).all()


def test_second_derivatives():
    def undone(p):
        return inverse(lambda x: chained(x, p))(X)

    def by_hand(p):
        return lax.scan(lambda x, y: (jnp.arcsinh(y / jnp.exp(p * jnp.tanh(x))),) * 2, 0.0, X)[1]

    curvatures = [jax.jacfwd(jax.grad(lambda p, f=f: f(p).sum())) for f in (undone, by_hand)]
    assert_trees_close(*compiled(lambda p: [curvature(p) for curvature in curvatures], 0.6))


def test_the_gradient_stores_no_round():
    def residuals(size):
        pull_back = jax.eval_shape(
            lambda y: jax.vjp(inverse(lambda x: chained(x, 0.6)), y)[1], np.ones(size)
        )
        return sum(leaf.size for leaf in jax.tree.leaves(pull_back))

    assert residuals(16) < 2.2 * residuals(8)


def stacked(x, p):
    return lax.scan(lambda h, q: (chained(h, q)[::-1], None), x, p * np.array([0.5, -1]))[0]


def test_the_inverse_of_a_sampler_is_the_forward_pass():
    f, x = stacked, 0.5 * X

    def derived(p):
        return inverse_and_ildj(inverse(lambda v: f(v, p)))(x)

    def expected(p):
        return f(x, p), -jacobian_ildj(lambda v: f(v, p), x)

    assert_trees_close(
        *compiled(lambda p: [jax.jvp(g, [p], [1.0]) for g in (derived, expected)], 0.6)
    )
    assert operations(derived, 0.6).count("scan") == 1


def test_a_sampler_flags_what_it_never_gives():
    sampler = inverse(lambda x: chained(jnp.log(x), 0.6))

    def inside(x):
        return solve(lambda ys: [sampler(*ys)], [x], [x], per_element=False).inside[0].all()

    assert compiled(jax.vmap(inside), np.stack([np.exp(X), X])).tolist() == [True, False]
