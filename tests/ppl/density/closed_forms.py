"""Checks that the tests of several rules share."""

import jax
import numpy as np
import pytest
from jax import random
from numpy.testing import assert_allclose

from gemsbok import NoDensityError, ppl
from tests.ppl.density.test_recover import as_columns, assert_same_joint, named, recovered_and_fresh


def of_one_key(program):
    """A function of two keys and of parameters, as a program."""
    return lambda key, *parameters: program(*random.split(key), *parameters)


def assert_density(program, value, exact, p=1.7):
    """The log-density at a traced parameter, beside a closed form."""
    got = jax.jit(lambda p: ppl.log_prob(of_one_key(program))(value, p))(p)
    assert_allclose(got, np.sum(exact(p)), rtol=1e-7)


def assert_density_and_slope(program, value, exact, p=1.7):
    got = jax.jit(jax.value_and_grad(lambda p: ppl.log_prob(of_one_key(program))(value, p)))(p)
    slope = np.sum(exact(p + 1e-5) - exact(p - 1e-5)) / 2e-5
    assert_allclose(got, [np.sum(exact(p)), slope], rtol=1e-6)


def assert_refused(program, reason):
    out = jax.eval_shape(of_one_key(program), random.key(0))
    with pytest.raises(NoDensityError, match=reason):
        jax.eval_shape(ppl.log_prob(of_one_key(program)), out)


def assert_recovered(program, seen=None):
    """Simulating and then recovering leaves the joint distribution of the named values as it is."""
    out, recovered, fresh = recovered_and_fresh(
        lambda key: named("result", of_one_key(program)(key)), seen
    )
    masks = seen if isinstance(seen, tuple) else [seen]
    kept = slice(None) if seen is None else np.concatenate(list(map(np.ravel, masks))) == 1
    assert_allclose(as_columns(recovered["result"])[:, kept], as_columns(out)[:, kept], atol=1e-9)
    assert_same_joint(as_columns(recovered), as_columns(fresh))
