"""The public functions' arguments and results, and the shape of the code that they derive."""

import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from gemsbok import NonInvertibleError
from gemsbok.inverse import explain, ildj, inverse, inverse_and_ildj
from tests.checks import assert_trees_close, line_of
from tests.inverse.layers import compiled, coupling, draw, made, operations

X, W = draw(0, 6, 4), draw(1, 2, 2)


def test_several_arguments_come_back_as_a_tuple():
    def f(a, b):
        return a + b, 2 * b

    assert_trees_close(inverse(f, 0.0, 0.0)((3.0, 4.0)), (1.0, 2.0))
    assert_trees_close(inverse(f)((3.0, 4.0)), (1.0, 2.0))


def test_whole_numbers_mean_floats_unless_the_function_is_on_integers():
    assert_trees_close(inverse(jnp.exp)(2), np.log(2))
    assert inverse(lambda k: 2 * k + 1)(np.array([3, 4])).tolist() == [1, np.iinfo(int).min]


def test_principal_branches():
    functions = [jnp.square, jnp.abs, jnp.sin, jnp.cos, jnp.tan]
    found = compiled(lambda y: [inverse(f, branch="principal")(y) for f in functions], 0.25)
    assert_trees_close(found, [0.5, 0.25, np.arcsin(0.25), np.arccos(0.25), np.arctan(0.25)])


def test_only_the_elements_outside_the_range_are_nan():
    functions = [jnp.sqrt, jnp.arctan, nn.elu, lambda x: jnp.where(x > 0, x, x - 5)]
    results = compiled(lambda y: [inverse_and_ildj(f)(y) for f in functions], np.array([0.5, -2]))
    for x, log_det in results:
        assert np.isnan(x).tolist() == [False, True]
        assert np.isnan(log_det)


def test_terms_follow_their_elements_through_movement():
    def f(x):
        return jnp.exp(coupling(x, W)).T[::-1]

    y = f(X)
    after = np.log(y)[::-1].T
    expected = -np.concatenate([after[:, 2:], after[:, :2] + np.tanh(X[:, :2] @ W)], axis=1)
    assert_trees_close(compiled(ildj(f, X, reduce_ildj=False), y), expected)


def test_a_plan_made_for_one_mask_is_not_reused_for_the_next():
    scale = [np.ones(2)]
    undo = inverse(lambda x: scale[0] * x)
    assert_trees_close(undo(np.ones(2)), np.ones(2))
    scale[0] = np.array([1.0, 0.0])
    with pytest.raises(NonInvertibleError):
        undo(np.ones(2))


def test_a_conditioner_keeps_its_custom_derivative():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(x)

    straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))
    undo = inverse(lambda pair: (pair[0], pair[1] + straight_through(pair[0])), (0.0, 0.0))
    assert jax.grad(lambda a: undo((a, 1.0))[1])(0.3) == -1


def test_explain_lists_each_step_with_its_line():
    def f(x):
        y = jnp.exp(x)
        return 3 * y

    first, second = str(explain(f, X)).splitlines()
    assert "mul" in first and line_of(f, 2) in first
    assert "exp" in second and line_of(f, 1) in second


def test_a_coupling_compiles_to_what_one_would_write():
    def by_hand(y):
        hidden = jnp.tanh(y[:, 2:] @ W)
        right = (y[:, :2] - nn.relu(hidden)) / jnp.exp(hidden)
        return jnp.concatenate([y[:, 2:], right], axis=1), jnp.sum(-hidden)

    derived = operations(inverse_and_ildj(lambda x: coupling(x, W)), X)
    assert set(derived) == set(operations(by_hand, X))
    assert len(derived) <= len(operations(by_hand, X))


def test_contiguous_updates_need_no_gather_or_scatter():
    derived = operations(inverse(lambda x: x.at[3:].add(jnp.sin(x[:3]))), X)
    assert not {"gather", "scatter", "scatter-add", "select_n"} & set(derived)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: made(x, 0.5),
        lambda x: lax.scan(lambda c, e: (jnp.tanh(c) + e,) * 2, 0.0, x)[1],
        lambda x: lax.fori_loop(0, len(x), lambda i, h: jnp.sinh(h) + i, x),
    ],
)
def test_a_loop_stays_one_loop_of_fixed_size(f):
    short, long = (operations(inverse_and_ildj(f), np.ones(n)) for n in (10, 30))
    assert short.count("scan") == 1
    assert short == long


def test_planning_work_is_linear_in_the_number_of_slices():
    def calls(n):
        def f(x):
            return jnp.stack([x[0], *(x[i] + jnp.tanh(x[i - 1]) for i in range(1, n))])

        count = 0

        def tally(frame, event, arg):
            nonlocal count
            count += event == "call" and "gemsbok/inverse" in frame.f_code.co_filename

        sys.setprofile(tally)
        try:
            explain(f, np.ones(n))
        finally:
            sys.setprofile(None)
        return count

    assert calls(160) < 4.4 * calls(40)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: coupling(jnp.exp(x).reshape(-1, 4), W).ravel(),
        lambda x: x.at[1::2].multiply(jnp.exp(x[::2])),
    ],
)
def test_planning_allocates_nothing_of_the_arrays_size(f):
    tracemalloc.start()
    try:
        explain(f, jax.ShapeDtypeStruct((10_000_000,), float))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000


def test_constants_are_folded_under_vmap():
    def f(x):
        return x * (W @ np.ones(2))

    assert_trees_close(compiled(jax.vmap(inverse(f)), X[:, :2]), X[:, :2] / W.sum(1))


def test_import_is_light():
    heavy = {"tensorflow_probability", "blackjax", "optax", "arviz"}
    code = f"import sys, gemsbok.inverse; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_python_integer_is_taken_as_a_real_number():
    assert inverse(lambda x: 2 * x)(3) == 1.5
