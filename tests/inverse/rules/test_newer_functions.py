"""Monotone functions that only some JAX versions have, against finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
from jax import lax

from gemsbok.inverse import inverse_and_ildj
from tests.checks import assert_trees_close

FUNCTIONS = {
    name: partial(getattr(module, name), *first)
    for module, first, names in [
        (special, (), "erfc erfcinv erfcx"),
        (special, (2.0,), "gammainc gammaincinv"),
        (lax, (), "acospi asinpi atanpi"),
    ]
    for name in names.split()
    if hasattr(module, name)
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inverse_and_slope(name):
    f, x = jax.jit(FUNCTIONS[name]), jnp.array([0.3, 0.6])
    slopes = (f(x + 1e-6) - f(x - 1e-6)) / 2e-6
    assert_trees_close(jax.jit(inverse_and_ildj(f))(f(x)), (x, -np.log(abs(slopes)).sum()), 1e-6)
