"""Random programs against the dense Jacobian, and random index sets against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax, nn

from gemsbok import NonInvertibleError
from gemsbok._analysis.elements.index_maps import ReshapeLink
from gemsbok._analysis.elements.sets import Elements
from gemsbok.inverse import NDSlice, explain, inverse_and_ildj
from tests.checks import assert_trees_close
from tests.inverse.layers import compiled, coupling, draw, jacobian_ildj, masked_coupling

# Each maps a (2, 6) array to another, given a seed.
LAYERS = [
    lambda x, s: jnp.arcsinh(x) + draw(s, 6),
    lambda x, s: nn.leaky_relu(x, 0.5),
    lambda x, s: nn.softplus(x) - 1,
    lambda x, s: x[:, np.random.default_rng(s).permutation(6)],
    lambda x, s: jnp.roll(x.T.reshape(2, 6), s, 1)[::-1],
    lambda x, s: coupling(x, draw(s, 3, 3)),
    lambda x, s: masked_coupling(x, 1.0 * (draw(s, 6) > 0), draw(s, 6, 6)),
    lambda x, s: x.at[s % 2, s % 3 :: 3].add(jnp.sin(x[1 - s % 2, :2])),
    lambda x, s: x @ (np.eye(6) + 0.2 * draw(s, 6, 6)),
    lambda x, s: jnp.cumsum(x, s % 2),
    lambda x, s: lax.scan(lambda c, row: (jnp.tanh(c) + row,) * 2, jnp.zeros(6), x)[1],
]
LOSSY = [
    lambda x, s: x.at[s % 2, s % 6].set(0.0),
    lambda x, s: x.at[s % 2, s % 6].set(jnp.floor(x[s % 2, s % 6])),
    lambda x, s: x[:, np.array([0, 1, 2, 3, 4, s % 5])],
    lambda x, s: x * (np.arange(6) != s % 6),
    lambda x, s: x @ (draw(s, 6, 5) @ draw(s + 1, 5, 6)),
    lambda x, s: x - x.mean(s % 2, keepdims=True),
]
seeds = st.integers(0, 99)
programs = st.lists(st.tuples(st.sampled_from(LAYERS), seeds), min_size=2, max_size=5)


def composed(steps):
    return lambda x: functools.reduce(lambda h, step: step[0](h, step[1]), steps, x)


@settings(max_examples=12)
@given(programs, seeds)
def test_random_compositions(steps, seed):
    f = composed(steps)

    def both(x):
        found, terms = inverse_and_ildj(f, reduce_ildj=seed % 2 == 0)(f(x))
        return (found, terms.sum()), (x, jacobian_ildj(f, x))

    assert_trees_close(*compiled(both, draw(seed, 2, 6)), 1e-7)


@given(programs, st.sampled_from(LOSSY), seeds)
def test_one_lossy_step_is_refused(steps, lossy, seed):
    steps.insert(seed % (len(steps) + 1), (lossy, seed))
    with pytest.raises(NonInvertibleError):
        explain(composed(steps), jax.ShapeDtypeStruct((2, 6), float))


SHAPE = (6, 12)
axes = [st.builds(range, st.integers(0, n), st.integers(0, n), st.integers(1, 5)) for n in SHAPE]
blocks = st.builds(NDSlice, *axes)


def counts(*parts):
    total = np.zeros(SHAPE, int)
    for part in parts:
        total[part.index] += 1
    return total


@settings(max_examples=200)
@given(blocks, blocks)
def test_ndslice_algebra(a, b):
    np.testing.assert_array_equal(counts(a & b), counts(a) * counts(b))
    np.testing.assert_array_equal(counts(*(a - b)), counts(a) * (1 - counts(b)))
    assert a.size == counts(a).sum()


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from("|-&"), blocks), max_size=6),
    st.sampled_from([(72,), (2, 3, 12), (9, 8), (6, 3, 4)]),
)
def test_sets_and_their_reshapes(steps, shape):
    elements, mask = Elements.none(SHAPE), np.zeros(SHAPE, bool)
    for operation, block in steps:
        other, bits = Elements.of(SHAPE, [block]), counts(block) > 0
        elements = {"|": elements | other, "-": elements - other, "&": elements & other}[operation]
        mask = {"|": mask | bits, "-": mask & ~bits, "&": mask & bits}[operation]
    reshaped = ReshapeLink(SHAPE, shape).image(elements)
    np.testing.assert_array_equal(np.broadcast_to(reshaped.mask, shape), mask.reshape(shape))
    assert elements.size == reshaped.size == mask.sum()


def test_ndslice_rejects_what_is_not_a_rising_range():
    with pytest.raises(TypeError, match="range"):
        NDSlice(slice(2))
    with pytest.raises(ValueError, match="rise"):
        NDSlice(range(3, 0, -1))
