"""The interface that derived densities are built on."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
from jax import lax, nn

from gemsbok import NonInvertibleError
from gemsbok._analysis.monotone.monotonicity import monotonicity, output_range
from gemsbok._jaxpr.graph import Graph, evaluate
from gemsbok._jaxpr.match import match, reference
from gemsbok.inverse import custom_inverse
from gemsbok.inverse._solve import solve
from tests.checks import assert_trees_close
from tests.inverse.layers import compiled, draw, garch

X = np.array([0.5, -1.0, 2.0])
ROOT = custom_inverse(jnp.sqrt)
ROOT.def_inverse_unary(jnp.square)


def test_terms_of_a_scan_go_to_their_own_steps():
    y = garch(X, 0.3)
    solution = solve(lambda xs: [garch(*xs, 0.3)], [X], [y], per_element=True)
    assert_trees_close(solution.log_det, [-np.log(y / X)])
    assert not solution.spread


def test_a_dense_block_shares_its_term_and_says_so():
    matrix = draw(0, 3, 3)
    solution = solve(lambda xs: [matrix @ xs[0]], [X], [matrix @ X], per_element=True)
    assert_trees_close(solution.log_det, [np.full(3, -np.linalg.slogdet(matrix)[1] / 3)])
    assert solution.spread


@pytest.mark.parametrize("f", [jnp.exp, nn.elu, ROOT, lambda x: jnp.exp(x) + nn.softplus(x)])
def test_outside_is_flagged_and_gradients_stay_finite(f):
    def score(y, scale):
        solution = solve(lambda xs: [scale * f(*xs)], [y], [y], per_element=False)
        return solution.log_det + solution.unknowns[0].sum(), solution.inside[0]

    gradients, inside = compiled(jax.grad(score, (0, 1), has_aux=True), np.array([0.5, -2]), 1.0)
    assert inside.tolist() == [True, False]
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_ranges_admit_a_square_and_bound_the_answer():
    y = np.array([4.0, 16.0])
    solution = solve(lambda xs: [xs[0] ** 2], [y], [y], per_element=False, ranges=[(-3, 0)])
    assert solution.unknowns[0][0] == -2
    assert solution.inside[0].tolist() == [True, False]


def test_a_count_has_no_jacobian_and_must_be_whole():
    y, counts = np.array([2.0, 6.0, 7.0]), np.zeros(3, int)
    solution = solve(lambda xs: [2.0 * jnp.cumsum(xs[0] + 1)], [counts], [y], per_element=False)
    assert solution.unknowns[0][:2].tolist() == [0, 1]
    assert solution.log_det == 0
    assert solution.inside[0].tolist() == [True, True, False]


def test_a_recovered_flag_chooses_a_branch():
    def f(xs):
        return [3.0 * xs[0], lax.cond(xs[0], lambda: 2 * xs[1], lambda: xs[1] + 5)]

    solution = solve(f, [np.True_, X], [3.0, 2 * X], per_element=False)
    assert_trees_close((solution.unknowns[1], solution.log_det), (X, -3 * np.log(2)))


def test_surplus_outputs_are_told_from_lost_inputs():
    with pytest.raises(NonInvertibleError) as caught:
        solve(lambda xs: [xs[0], 2 * xs[0]], [X], [X, X], per_element=False)
    assert (caught.value.surplus, caught.value.unresolved) == (True, ())


def test_monotony():
    assert monotonicity(lambda x: 1 / x, X) is None
    assert monotonicity(jnp.log, X, (-1, 1)) is None
    assert monotonicity(lambda x: x[::-1], X) is None
    assert monotonicity(lambda x: 1 / x, X, (2, np.inf)) == (False, 0, 0.5, True)
    assert monotonicity(nn.elu, X) == (True, -1, np.inf, True)
    traced = compiled(
        lambda scale: monotonicity(lambda x: scale * x, X, (0, 1)), np.array([-2.0, 0, 3])
    )
    assert traced.increasing.tolist() == [False, False, True]
    assert traced.valid.tolist() == [True, False, True]
    assert output_range(lambda x: jnp.cos(x) + 1, X) == (0, 2)


def test_a_library_function_is_recognised_but_not_its_derivative():
    pattern = reference(nn.softplus, X)
    graph = Graph.of(jax.make_jaxpr(lambda x: jax.jvp(nn.softplus, (2 * x,), (x,)))(X))
    assert match(pattern, graph.outputs[1]) is None
    graph = Graph.of(jax.make_jaxpr(lambda x: (nn.softplus(2 * x), special.ndtr(x)))(np.ones(5)))
    assert match(pattern, graph.outputs[1]) is None
    arguments = match(pattern, graph.outputs[0])
    assert_trees_close(evaluate(arguments, {graph.inputs[0]: np.ones(5)}), [np.full(5, 2.0)])
