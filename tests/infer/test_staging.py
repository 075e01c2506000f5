"""Code is shared between fits only when it is the same, and data never is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gemsbok.infer._runtime.staging import stage

NESTINGS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda u: lax.scan(lambda c, _: (jax.jit(f)(u), None), u, length=2)[0],
    "cond": lambda f: lambda u: lax.cond(u > 0, jax.jit(f), jnp.negative, u),
    "while": lambda f: lambda u: lax.while_loop(lambda c: c == u, jax.jit(f), u),
    "custom": lambda f: lambda u: jax.nn.relu(jax.jit(f)(u)),
}


def staged(function):
    return stage(lambda _, u: function(u), (), np.float64(1))


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.parametrize("place", [np.array, jax.device_put])
def test_an_array_that_is_closed_over_becomes_data(name, place, compiled):
    for count, data in enumerate([np.arange(50.0), np.arange(50.0) ** 2]):
        compiled.clear()
        array = place(data)
        function = staged(NESTINGS[name](lambda u, array=array: jnp.sum(u * array)))
        assert function.run(np.float64(2)) == 2 * data.sum()
        assert not (count and compiled)


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda u: u * c,
        lambda c: lambda u: u**c,
        lambda c: jax.checkpoint(jax.jit(lambda u: jnp.sum(u * np.full(4, c)))),
        lambda c: lambda u: jax.pure_callback(lambda x: x * c, jax.typeof(u), u),
    ],
)
def test_a_constant_that_stays_in_the_code_never_goes_stale(make):
    for constant in (2, 3):
        assert staged(make(constant)).run(np.float64(5)) == make(constant)(jnp.float64(5))


def test_work_on_the_data_alone_is_done_outside_the_loop():
    function = stage(lambda data, u: jnp.sum(u * lax.lgamma(data)), np.arange(1.0, 5), 1.0)
    rest = function.prepared()
    assert "lgamma" not in str(jax.make_jaxpr(rest)(1.0))
    np.testing.assert_allclose(rest(2.0), 2 * np.log(12))
