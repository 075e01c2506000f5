"""What the table of primitives claims is checked against dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gemsbok._analysis.normalise import normalise, range_seed
from gemsbok._analysis.primitives.table import (
    acts_elementwise,
    batch_axes,
    is_affine,
    is_elementwise,
    linear_operands,
)
from gemsbok._jaxpr import Graph

X, Y = np.random.default_rng(0).uniform(0.5, 2, (2, 2, 3, 3)).astype(np.float32)
# Each is one primitive. With it stand the number of its linear groups, and its first operand's
# batch axes.
CASES = {
    "add": (lax.add, 1, {0: 0, 1: 1, 2: 2}),
    "mul": (lax.mul, 2, {0: 0, 1: 1, 2: 2}),
    "div": (lax.div, 1, {0: 0, 1: 1, 2: 2}),
    "pow": (lax.pow, 0, {0: 0, 1: 1, 2: 2}),
    "sum": (lambda x, y: lax.reduce_sum(x, [1]), 1, {0: 0, 2: 1}),
    "max": (lambda x, y: lax.reduce_max(x, [0]), 0, {1: 0, 2: 1}),
    "cumsum": (lambda x, y: lax.cumsum(x, 2), 1, {0: 0, 1: 1}),
    "rev": (lambda x, y: lax.rev(x, [0]), 1, {1: 1, 2: 2}),
    "transpose": (lambda x, y: lax.transpose(x, (2, 0, 1)), 1, {0: 1, 1: 2, 2: 0}),
    "reshape": (lambda x, y: lax.reshape(x, (6, 3)), 1, {2: 1}),
    "slice": (lambda x, y: lax.slice(x, (0, 1, 0), (2, 3, 3)), 1, {0: 0, 2: 2}),
    "concatenate": (lambda x, y: lax.concatenate([x, y], 1), 1, {0: 0, 2: 2}),
    "dot": (lambda x, y: lax.dot_general(x, y, (((1,), (2,)), ((0,), (0,)))), 2, {0: 0, 2: 1}),
    "convolution": (lambda x, y: lax.conv(x, y, (1,), "SAME"), 2, {0: 0}),
    "solve": (lambda x, y: lax.linalg.triangular_solve(x, y), 1, {0: 0}),
}


def graph_of(f):
    return Graph.of(jax.make_jaxpr(f)(X, Y), lambda _: True)


@pytest.mark.parametrize(("f", "groups", "axes"), CASES.values(), ids=CASES)
def test_an_entry_agrees_with_the_jacobian(f, groups, axes):
    (node,) = graph_of(f).nodes
    assert (len(linear_operands(node)), batch_axes(node, 0)) == (groups, axes)
    jacobians = jax.jit(jax.jacfwd(f, (0, 1)))
    here = jacobians(X, Y)
    for operand in range(len(node.inputs)):
        reached = np.argwhere(here[operand])
        for axis, new in batch_axes(node, operand).items():
            np.testing.assert_array_equal(reached[:, axis - 3], reached[:, new])
        if is_elementwise(node):
            np.testing.assert_array_equal(reached[:, :3], reached[:, 3:])
    for group in linear_operands(node):
        there = jacobians(*(x**2 if i in group else x for i, x in enumerate((X, Y))))
        for operand in group:
            np.testing.assert_allclose(there[operand], here[operand], rtol=1e-5)


def recurrence(step):
    return lambda x, y: lax.scan(lambda c, row: (step(c, row), c), y[0], x)[1]


@pytest.mark.parametrize(
    ("f", "affine", "elementwise"),
    [
        (lambda x, y: jnp.exp(y) * x + 1, True, True),
        (lambda x, y: x * x, False, True),
        (lambda x, y: y / x, False, True),
        (lambda x, y: x.astype(int) * 1.0, False, True),
        (lambda x, y: x.at[0].add(x[1]), True, False),
        (lambda x, y: x / x.sum(), False, False),
        (recurrence(lambda c, row: c / 2 + row), True, False),
        (recurrence(lambda c, row: c * row), False, False),
    ],
)
def test_whole_functions(f, affine, elementwise):
    graph = graph_of(f)
    assert is_affine(graph, graph.inputs[:1]) == affine
    assert acts_elementwise(graph, graph.inputs[:1]) == elementwise


def facts_of(f):
    """What is known of a function's result, given the range from which X and Y were drawn."""
    program = normalise(jax.make_jaxpr(f)(X, Y), [0, 1], range_seed([(0.5, 2), (0.5, 2)]))
    return program.facts, *program.graph.outputs


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x, y: x + y, (1, 4)),
        (lambda x, y: x - y, (-1.5, 1.5)),
        (lambda x, y: -x * y, (-4, -0.25)),
        (lambda x, y: x / y, (0.25, 4)),
        (lambda x, y: x**y, (0.25, 4)),
        (lambda x, y: jnp.floor(x) + jnp.ceil(y), (1, 4)),
        (lambda x, y: jnp.maximum(x, 1) + jnp.minimum(y, 1), (1.5, 3)),
        (lambda x, y: lax.clamp(np.float32(1), x, np.float32(1.5)), (1, 1.5)),
        (lambda x, y: jnp.where(x > y, x, -y), (-2, 2)),
        (lambda x, y: jnp.logaddexp(x, y), (0.5 + np.log(2), 2 + np.log(2))),
        (lambda x, y: jnp.hypot(x, y), (0, np.inf)),
        (lambda x, y: lax.igamma(x, y), (0, 1)),
        (lambda x, y: x.sum(1), (1.5, 6)),
        (lambda x, y: x.cumsum(1), (0.5, 6)),
        (lambda x, y: x.max(0), (0.5, 2)),
        (lambda x, y: (x / 2).prod(0), (0, 1)),
        (lambda x, y: jnp.sqrt(x), (0.5**0.5, 2**0.5)),
    ],
)
def test_bounds_follow_from_the_table(f, expected):
    facts, result = facts_of(f)
    np.testing.assert_allclose(facts.range(result), expected)


MASK = np.tri(3, dtype=np.float32)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: (MASK * x) * (MASK.T * y),
        lambda x, y: MASK * x - np.eye(3, dtype=np.float32) * y,
        lambda x, y: MASK * x + y,
        lambda x, y: jnp.tanh(jnp.sqrt(abs(-(MASK * x)))) / y,
        lambda x, y: jnp.where(x > y, MASK * x, MASK * y),
        lambda x, y: jnp.exp(MASK * x),
    ],
)
def test_static_zeros_are_those_of_a_random_input(f):
    facts, result = facts_of(f)
    zeros = np.broadcast_to(facts.zeros(result).mask, result.shape)
    np.testing.assert_array_equal(zeros, f(X, Y) == 0)


@pytest.mark.parametrize(
    ("f", "axes"),
    [
        (lambda x, y: x.at[:, 1].add(y[:, 0]), {0: 0, 2: 2}),
        (lambda x, y: x.at[:1, :, 1:].set(y[1:, :, :2]), {1: 1}),
        (
            lambda x, y: jax.vmap(lambda a, b, i: a.at[i].set(b[0]))(x, y, np.arange(2)),
            {0: 0, 2: 2},
        ),
        (lambda x, y: lax.dynamic_update_slice(x, y[:, :2], (0, 1, 0)), {0: 0, 2: 2}),
    ],
)
def test_an_update_keeps_apart_the_axes_that_it_covers(f, axes):
    node = graph_of(f).nodes[-1]
    assert batch_axes(node, 0) == axes
    updates = 2 if node.name.startswith("scatter") else 1
    assert sorted(batch_axes(node, updates).values()) == sorted(axes)
    for jacobian in jax.jit(jax.jacfwd(f, (0, 1)))(X, Y):
        reached = np.argwhere(jacobian)
        np.testing.assert_array_equal(reached[:, list(axes)], reached[:, [3 + a for a in axes]])
