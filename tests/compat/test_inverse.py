"""Oryx's calling conventions for inverses and their rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from gemsbok.compat.oryx import core, distributions
from gemsbok.compat.oryx.core.interpreters.inverse.core import register_binary, register_elementwise
from gemsbok.compat.oryx.core.interpreters.inverse.slice import NDSlice, Slice
from tests.checks import assert_trees_close

Y = np.array([0.5, 2.0, 3.0])


def test_results_come_in_any_structure_and_keywords_go_to_the_function():
    def f(a, b, *, scale):
        return {"first": jnp.exp(a), "second": scale * b + a}

    expected = (np.log(2), (5 - np.log(2)) / 3), -np.log(6)
    assert_trees_close(core.inverse_and_ildj(f)(2.0, 5.0, scale=3.0), expected)
    assert_trees_close(core.inverse_and_ildj(f, 0.0, 0.0)([2.0, 5.0], scale=3.0), expected)


def test_a_fold_takes_its_principal_branch():
    terms = core.inverse_and_ildj(lambda x: x**2, reduce_ildj=False)(Y)
    assert_trees_close(terms, (np.sqrt(Y), -np.log(2 * np.sqrt(Y))))


def test_a_reshape_keeps_the_log_det_and_a_tie_changes_nothing():
    def f(x):
        return core.tie_in(x, jnp.exp(core.tie_all(x, 1.0)[0].reshape(3)))

    assert_trees_close(core.ildj(f, jnp.zeros((3, 1)))(Y), -np.log(Y).sum())


def opaque(x):
    """The identity, which only a rule can undo."""
    return jnp.floor(x) + x % 1


@pytest.mark.parametrize(
    "f_ildj",
    [None, lambda y: -jnp.log(y), lambda y: -jnp.log(y).sum()],
    ids=["none", "each", "total"],
)
def test_a_unary_rule_counts_each_term_once(f_ildj):
    f = core.custom_inverse(lambda x: jnp.exp(opaque(x)))
    f.def_inverse_unary(jnp.log, f_ildj=f_ildj)
    got = core.inverse_and_ildj(lambda x: 2 * f(x))(Y)
    assert_trees_close(got, (np.log(Y / 2), -np.log(Y).sum()))


def test_one_constant_log_det_may_stand_for_each_element():
    double = core.custom_inverse(lambda x: 2 * x)
    double.def_inverse_unary(f_ildj=lambda y: -jnp.log(2.0))
    assert_trees_close(core.inverse_and_ildj(double)(Y), (Y / 2, -3 * np.log(2)))


def test_rules_override_the_body():
    f = core.custom_inverse(lambda x: x + 1)
    assert core.inverse_and_ildj(f)(2.0) == (1, 0)
    f.def_inverse_unary(lambda y: 10 * y, lambda y: 4.0)
    assert core.inverse_and_ildj(f)(2.0) == (20, 4)


@core.custom_inverse
def affine(params, x):
    scale, shift = params
    return opaque(scale * x + shift)


def affine_rule(invals, y, y_ildj):
    (scale, shift), x = invals
    if scale is None:
        raise core.NonInvertibleError
    if shift is None and x is None:
        return ((scale, None), None), ((0.0, None), None)
    if shift is None:
        return ((scale, y - scale * x), x), ((0.0, y_ildj), 0.0)
    return ((scale, shift), (y - shift) / scale), ((0.0, 0.0), y_ildj - jnp.log(scale))


affine.def_inverse_and_ildj(affine_rule)


def test_a_general_rule_recovers_whichever_input_is_unknown():
    for_x = core.inverse_and_ildj(lambda x: jnp.exp(affine((2.0, 1.0), x)))
    assert_trees_close(for_x(Y), ((np.log(Y) - 1) / 2, -np.log(2 * Y).sum()))
    for_shift = core.inverse_and_ildj(lambda shift: affine((2.0, shift), Y))
    assert_trees_close(for_shift(Y), (-Y, 0))


def test_a_general_rule_reads_recovered_inputs_under_vmap_and_grad():
    def coupling(a, b):
        return a, jax.vmap(lambda a, b: affine((jnp.exp(a), 0.0), b))(a, b)

    assert_trees_close(core.inverse(coupling)(Y, Y), (Y, Y / np.exp(Y)))
    assert_trees_close(jax.jit(jax.grad(core.ildj(coupling)))(Y, Y), -np.ones(3))


def test_a_general_rule_serves_a_density():
    def program(key):
        return affine((2.0, 1.0), core.ppl.rv(distributions.Normal(0.0, 1.0))(key))

    assert_trees_close(core.log_prob(program)(0.3), stats.norm(1, 2).logpdf(0.3))


@pytest.mark.parametrize(
    "f", [lambda x: affine((x, 1.0), 2.0), lambda x: affine((2.0, x), jnp.exp(x))]
)
def test_a_rule_that_declines_is_a_refusal(f):
    with pytest.raises(core.NonInvertibleError):
        core.inverse(f)(1.0)


def test_a_rule_with_too_few_results_is_named():
    add = core.custom_inverse(jnp.add)
    add.def_inverse_and_ildj(lambda xs, y, ildj: ((y - xs[1],), (ildj,)))
    with pytest.raises(ValueError, match=r"`add`.* each of its 2 inputs"):
        core.inverse(lambda x: add(x, 1.0))(2.0)


def test_rules_for_primitives():
    cube_p, product_p = core.FlatPrimitive("cube"), core.FlatPrimitive("product")
    cube_p.def_impl(lambda x: [x**3])
    product_p.def_impl(lambda a, b: [a * jnp.exp(b)])
    register_elementwise(cube_p)(jnp.cbrt)
    register_binary(product_p)(
        lambda a, y, ildj: (jnp.log(y / a), ildj - jnp.log(y)),
        lambda b, y, ildj: (y / jnp.exp(b), ildj - b),
    )
    assert_trees_close(core.inverse_and_ildj(cube_p.bind)(8.0), (2, -np.log(12)))
    assert_trees_close(core.ildj(lambda b: product_p.bind(2.0, b))(6.0), -np.log(6))
    assert_trees_close(core.ildj(lambda a: product_p.bind(a, 2.0))(6.0), -2)


def test_ndslices_join_compare_and_are_pytrees():
    left = NDSlice(Y[:2], -Y[:2], Slice(0, 2))
    right = NDSlice(Y[2:], -Y[2:], Slice(2, 3))
    whole = jax.jit(lambda a, b: a.concatenate(b, 0))(left, right)
    assert_trees_close(whole, NDSlice.new(Y, -Y))
    assert (left < whole, whole < left, left < right, whole < whole) == (True, False, False, False)
    with pytest.raises(ValueError, match="doesn't follow"):
        right.concatenate(left, 0)
