"""Fingerprints are equal for two traces of one function, and differ for any other."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from gemsbok._jaxpr import Fingerprinter, is_same_jit, outline


def looped(step, reverse=False):
    return lambda x: lax.scan(lambda c, y: (step(c, y), c), x[0], x, reverse=reverse)


FUNCTIONS = [
    lambda x: x - x[::-1],
    lambda x: x[::-1] - x,
    lambda x: x * 0.0,
    lambda x: x * -0.0,
    lambda x: x**2,
    lambda x: x**3,
    lambda x: x * np.array([1, 2], np.float32),
    lambda x: x * np.array([1, 3], np.float32),
    looped(lambda c, y: c + y),
    looped(lambda c, y: c + y, reverse=True),
    looped(lambda c, y: c + c),
]


def test_only_traces_of_one_function_are_equal():
    def describe(function):
        return Fingerprinter().describe(jax.make_jaxpr(lambda x: function(x))(np.ones(2)))

    for first, second in itertools.product(FUNCTIONS, repeat=2):
        assert (describe(first) == describe(second)) == (first is second)


def test_an_outline_has_numbers_and_no_addresses():
    def outline_of(scale):
        function = jax.checkpoint(lambda x: jax.nn.softplus(x) * scale, policy=lambda *_: True)
        return outline(jax.make_jaxpr(function)(1.0))

    assert outline_of(2.0) == outline_of(2.0) != outline_of(3.0)
    assert " at 0x" not in outline_of(2.0)


@pytest.mark.parametrize("sampler", [random.gamma, random.poisson, random.t])
def test_a_sampler_is_the_same_when_traced_anew_under_a_mesh(sampler):
    def draw(key, a):
        return sampler(key, a)

    eqns = jax.make_jaxpr(draw)(random.key(0), jnp.ones(())).eqns
    jax.clear_caches()
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()[:1]), ("i",))):
        assert is_same_jit(draw, eqns[-1].params["jaxpr"])
