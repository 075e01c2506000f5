"""A batch that is split over devices stays split, whichever kind of axis the mesh has."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.sharding import AxisType

from gemsbok.inverse import ildj, inverse, inverse_and_ildj, invertible
from tests.checks import assert_trees_close
from tests.inverse.layers import QUICKLY, compiled, coupling, draw, jacobian_ildj

# Fewer rows than columns, since a long batch takes another way through a linear solve.
X, GAIN = draw(0, 4, 6), 0.3


def stack(x, p):
    return lax.scan(lambda h, w: (coupling(h, w), None), x, p * draw(1, 2, 3, 3))[0]


def layers(x, p):
    """For a row or a batch."""
    x = stack(x, p) @ (p * draw(2, 6, 6) + np.eye(6))
    x = x[..., jnp.argsort(p * draw(3, 6))]
    x = x.at[..., 1::2].multiply(jnp.exp(p * jnp.tanh(x[..., ::2])))
    x = jnp.tile(x, (*[1] * (x.ndim - 1), 2))[..., 2:8]
    x = x + jnp.tanh(x @ (p * np.triu(draw(4, 6, 6), 1)))
    return nn.leaky_relu(x)


@pytest.fixture(scope="module")
def reference():
    def row(x):
        return layers(x, GAIN), jacobian_ildj(lambda v: layers(v, GAIN), x)

    return jax.device_get(compiled(jax.vmap(row), X))


def on_two_devices(kind, f, rows):
    """`f(rows, GAIN)`, which must send no rows between devices and keep its first result split."""
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(kind,))):
        args = jax.device_put(rows, jax.P("rows")), GAIN
        program = jax.jit(f).lower(*args).compile(QUICKLY)
        results = program(*args)
    assert not re.findall("all-gather|all-to-all|collective-permute", program.as_text())
    assert results[0].sharding.shard_shape(rows.shape) == (2, 6)
    return results


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
class TestRowsStaySplit:
    def test_a_function_of_the_batch(self, kind, reference):
        found = on_two_devices(
            kind, lambda y, p: inverse_and_ildj(lambda x: layers(x, p))(y), reference[0]
        )
        assert_trees_close(found, (X, reference[1].sum()))

    def test_a_function_of_a_row(self, kind, reference):
        found = on_two_devices(
            kind, lambda y, p: jax.vmap(inverse_and_ildj(lambda x: layers(x, p)))(y), reference[0]
        )
        assert_trees_close(found, (X, reference[1]))

    def test_a_numerical_solve(self, kind):
        def cubic(x):
            return x**3 + x

        found = on_two_devices(
            kind, lambda y, p: (jax.vmap(inverse(cubic))(y), ildj(jnp.sinh)(y)), cubic(X)
        )
        assert_trees_close(found, (X, -np.log1p(cubic(X) ** 2).sum() / 2))

    def test_invertible(self, kind):
        def gradient(f):
            def loss(x, p):
                return jnp.sum(jax.vmap(f, (0, None))(p * f(x, p), p) ** 2)

            return jax.grad(loss, (0, 1))

        found = on_two_devices(kind, gradient(invertible(lambda x, p: p * stack(x, p))), X)
        assert_trees_close(found, compiled(gradient(lambda x, p: p * stack(x, p)), X, GAIN))


@pytest.mark.parametrize("where", ["around", "inside"])
def test_shard_map(where):
    mesh, rows = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,)), jax.P("rows")

    def f(x):
        return nn.leaky_relu(stack(x, GAIN) @ draw(3, 6, 6))

    def in_each_shard(y):
        x, log_det = inverse_and_ildj(f)(y)
        return x, lax.psum(log_det, "rows")

    if where == "around":
        undo = jax.shard_map(in_each_shard, mesh=mesh, in_specs=rows, out_specs=(rows, jax.P()))
    else:
        undo = inverse_and_ildj(jax.shard_map(f, mesh=mesh, in_specs=rows, out_specs=rows))
    y, expected = compiled(lambda x: (f(x), jacobian_ildj(f, x)), X)
    assert_trees_close(on_two_devices(AxisType.Auto, lambda y, p: undo(y), y), (X, expected))


def test_integers_come_back_through_a_shard_map_on_explicit_axes():
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Explicit,))):
        rows = jax.P("rows")
        f = jax.shard_map(lambda k: 100 + jnp.cumsum(0.1 * k, 1), in_specs=rows, out_specs=rows)
        ks = jax.device_put(np.arange(8).reshape(4, 2), rows)
        found, log_det = compiled(lambda k: inverse_and_ildj(f, k)(f(k)), ks)
    assert (found.tolist(), log_det) == (ks.tolist(), 0)
