"""Handlers of primitives, and Oryx's helpers for making and tracing them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gemsbok.compat.oryx import core
from gemsbok.compat.oryx.core.ppl import make_effect_handler
from tests.checks import assert_trees_close

scale_p = core.FlatPrimitive("scale")
scale_p.def_impl(lambda x, by, *, power: [x * by**power])


def scale(x, by):
    return scale_p.bind(x, by, power=2)[0]


def test_a_rule_need_not_take_a_parameter_that_is_none():
    bumped = make_effect_handler({lax.exp_p: lambda state, x: (jnp.exp(x) + 1, state)})
    assert bumped(lambda x: 2 * jnp.exp(x))(None, 0.0) == (4, None)


def test_a_parameter_with_a_value_is_never_dropped():
    handler = make_effect_handler({lax.integer_pow_p: lambda state, x: (x, state)})
    with pytest.raises(TypeError, match="'y'"):
        handler(lambda x: x**3)(None, 2.0)


def test_arithmetic_on_python_arguments_is_seen():
    count = make_effect_handler({lax.add_p: lambda n, a, b: (a + b, n + 1)})
    assert count(lambda x: x + 1.0 + 2.0)(0, 2.0) == (5, 2)


def test_a_flat_primitive_is_handled_in_every_step_of_a_loop():
    handler = make_effect_handler({scale_p: lambda total, x, by, power: ([x], total + by * power)})
    f = jax.jit(lambda xs: lax.map(lambda x: scale(1.0, x), xs))
    assert_trees_close(handler(f)(0.0, np.arange(4.0)), (np.ones(4), 12))


def test_a_flat_primitive_compiles_maps_and_differentiates():
    xs = np.arange(3.0)
    assert jax.jit(scale)(2.0, 3.0) == 18
    assert_trees_close(jax.vmap(scale, (None, 0))(2.0, xs), 2 * xs**2)
    assert_trees_close(jax.vmap(lambda x: x + scale(2.0, 3.0))(xs), xs + 18)
    assert jax.grad(scale, 1)(2.0, 3.0) == 12


def test_staging_gives_a_jaxpr_and_both_structures():
    def f(pair, *, power):
        return {"y": pair[0] ** power}

    jaxpr, (_, out_tree) = core.trace_util.stage(f)((jnp.ones(2), 1.0), power=3)
    assert [eqn.params for eqn in jaxpr.eqns] == [{"y": 3}]
    assert out_tree == jax.tree.structure({"y": 0})
    assert core.trace_util.trees(f)([1.0], power=3)[0] == jax.tree.structure(([0],))
    assert core.trace_util.get_shaped_aval(jax.ShapeDtypeStruct((2, 3), "int32")).shape == (2, 3)
