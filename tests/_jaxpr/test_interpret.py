"""Rebuilt and unrolled control flow computes what a Python loop does, and marks follow it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gemsbok._jaxpr import Scan, interpret, map_bodies, reached, trace, unroll

WRAPPERS = {
    "jit": lambda f: jax.jit(f),
    "checkpoint": lambda f: jax.checkpoint(f),
    "scan": lambda f: lambda x: lax.scan(lambda c, a: (f(c) + a, c), x, jnp.arange(2.0))[0],
    "cond": lambda f: lambda x: lax.cond(x > 0.5, f, lambda x: 2 * f(x), x),
    "while": lambda f: (
        lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]
    ),
}


def sine_to_cosine(body, args):
    def step(eqn, inputs):
        if eqn.primitive is lax.sin_p:
            return [jnp.cos(*inputs)]
        return map_bodies(eqn, inputs, sine_to_cosine)

    return interpret(body, args, step)


@pytest.mark.parametrize("seed", range(8))
def test_an_interpreter_reaches_every_depth(seed):
    given, expected = jnp.sin, jnp.cos
    for name in np.random.default_rng(seed).choice(list(WRAPPERS), 3):
        given, expected = WRAPPERS[name](given), WRAPPERS[name](expected)
    (got,) = sine_to_cosine(jax.make_jaxpr(given)(0.3), [0.3])
    with jax.disable_jit():
        np.testing.assert_allclose(got, expected(0.3), rtol=1e-5)


@pytest.mark.parametrize(("reverse", "carry", "ys"), [(0, 123, [0, 1, 12]), (1, 321, [32, 3, 0])])
def test_unrolling_keeps_the_order_of_steps(reverse, carry, ys):
    def digits(start, xs):
        return lax.scan(lambda c, x: (10 * c + x, c), start, xs, reverse=bool(reverse))

    args = [jnp.zeros(()), jnp.arange(1.0, 4)]
    scan = Scan.of(jax.make_jaxpr(digits)(*args).eqns[-1].params)
    assert [x.tolist() for x in unroll(scan, args, interpret)] == [carry, ys]


@pytest.mark.parametrize("seed", range(8))
def test_marks_reach_what_the_jacobian_of_a_long_scan_does(seed):
    sources = np.random.default_rng(seed).integers(5, size=5)

    def function(start):
        def step(carry, _):
            return [x + carry[i] for x, i in zip(carry, sources, strict=True)], carry[0]

        carry, ys = lax.scan(step, start, None, 8)
        return [*carry, ys.sum()]

    start = [1.0] * 5
    expected = (np.array(jax.jit(jax.jacfwd(function))(start)) != 0) @ 2 ** np.arange(5)
    assert reached(trace(function, start), [1, 2, 4, 8, 16]) == expected.tolist()
