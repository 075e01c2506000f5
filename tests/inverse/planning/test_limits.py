"""Work that would grow faster than the program is refused before it starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from gemsbok import NonInvertibleError
from gemsbok.inverse import custom_inverse, explain, ildj, inverse
from tests.checks import assert_trees_close
from tests.inverse.layers import compiled, draw


def long_loop(x):
    def body(h, _):
        for _ in range(200):
            h = jnp.sin(h)
        return h, None

    return lax.scan(body, x, length=128)[0]


def tents(x):
    folded = x
    for _ in range(20):
        folded = abs(2 * folded - 1)
    return 1e7 * x + folded


@pytest.mark.parametrize(
    ("f", "shape", "limit"),
    [
        (lambda x: x + jnp.roll(x, 1) / 2, (10**6,), 4096),
        (lambda x: x + np.linspace(2, 3, 2000)[:, None] * jnp.roll(x, 1, 1), (2000, 2000), 2**27),
        (lambda x: jnp.ones((20_000, 20_000)) @ x, (20_000,), 16_384),
        (lambda x: jnp.tile(x, (1, 2))[:, 50:150], (10**7, 100), 2**27),
        (lambda x: x + jnp.tanh(jnp.append(0.0, x[:-1])), (10**6,), 20_000),
        (long_loop, (), 20_000),
        (tents, (), 64),
    ],
)
def test_refusal_states_the_limit(f, shape, limit):
    with pytest.raises(NonInvertibleError, match=f"limit (is|of) {limit}"):
        explain(f, jax.ShapeDtypeStruct(shape, float))


def shuffles(x, p):
    a, b = x, x[::-1]
    for i in range(20):
        a, b = jnp.where(p > i, a[::-1], b), jnp.where(p > i + 0.5, b[::-1], a)
    return a


def kinks(x, p):
    folded = x
    for _ in range(20):
        folded = abs(folded - p)
    return 30 * x + folded


def test_pieces_that_a_traced_parameter_makes_are_bounded():
    with pytest.raises(NonInvertibleError, match="limit is 64"):
        jax.eval_shape(lambda y, p: inverse(lambda x: kinks(x, p))(y), np.ones(4), 0.5)


@pytest.mark.slow
def test_cases_that_share_earlier_ones_are_solved_as_a_system():
    x = draw(0, 4)
    jaxpr = jax.make_jaxpr(lambda x, p: inverse(lambda v: shuffles(v, p))(shuffles(x, p)))(x, 2.7)
    # Run one operation at a time, since XLA takes exponential time to compile `shuffles` itself.
    (found,) = jaxpr_as_fun(jaxpr)(x, 2.7)
    assert_trees_close(found, x)


def test_a_shared_subexpression_is_worked_out_once():
    def f(x):
        a = b = x
        for _ in range(40):
            a, b = a + jnp.tanh(b) / 100, a
        return a

    assert_trees_close(compiled(lambda x: inverse(f)(f(x)), 0.3), 0.3)


def test_a_derived_jacobian():
    f = custom_inverse(jnp.flip)
    f.def_inverse_unary(jnp.flip)
    with pytest.raises(NotImplementedError, match="limit is 4096"):
        jax.eval_shape(ildj(f), np.ones(5000))


def test_a_long_loop_is_not_checked_step_by_step():
    def f(x):
        return lax.fori_loop(0, 10**6, lambda i, h: h @ (jnp.eye(1000) * (1 + i)), x)

    assert "1000000 steps" in str(explain(f, np.ones(1000)))


def test_a_large_matrix_is_still_checked_for_rank():
    x, full, low_rank = draw(0, 300), draw(1, 300, 300), draw(2, 300, 299) @ draw(3, 299, 300)
    assert_trees_close(compiled(inverse(lambda x: full @ x), full @ x), x)
    with pytest.raises(NonInvertibleError, match="singular"):
        explain(lambda x: low_rank @ x, x)
