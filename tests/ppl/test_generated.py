"""Generated simulators: the derived density adds up to one, and agrees with their samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import random

from gemsbok import ppl

DRAWS = {
    "normal": lambda key: 0.3 + random.normal(key),
    "logistic": lambda key: 0.5 * random.logistic(key),
    "uniform": lambda key: random.uniform(key, minval=-1, maxval=2),
    "exponential": lambda key: random.exponential(key) - 0.7,
    "poisson": lambda key: random.poisson(key, 2.0) - 1.0,
    "two_normals": lambda key: random.normal(key, (2,)).mean(),
}
STEPS = {
    "affine": lambda x: 0.25 - 0.75 * x,
    "arcsinh": jnp.arcsinh,
    "abs": jnp.abs,
    "censor": lambda x: jnp.maximum(x, -0.2),
    "clip": lambda x: jnp.clip(x, -0.6, 0.9),
    "round": lambda x: jnp.round(1.9 * x) / 2,
    "hinge": lambda x: jnp.where(x > 0.35, x, 0.1),
}
JOINS = {
    "mixture": lambda key, a, b: jnp.where(random.bernoulli(key, 0.3), a, b),
    "maximum": lambda key, a, b: jnp.maximum(a, b),
    "minimum": lambda key, a, b: jnp.minimum(a, b),
}


def larger(inner):
    steps = st.tuples(st.sampled_from(list(STEPS)), inner)
    return steps | st.tuples(st.sampled_from(list(JOINS)), inner, inner)


def simulate(tree, key):
    if isinstance(tree, str):
        return DRAWS[tree](key)
    own, *keys = random.split(key, len(tree))
    parts = map(simulate, tree[1:], keys)
    return STEPS[tree[0]](*parts) if tree[0] in STEPS else JOINS[tree[0]](own, *parts)


@pytest.mark.slow
@settings(max_examples=15)
@given(larger(st.recursive(st.sampled_from(list(DRAWS)), larger, max_leaves=2)))
def test_density_adds_up_to_one_and_matches_the_samples(tree):
    keys = random.split(random.key(0), 60_000)
    samples = np.sort(jax.jit(jax.vmap(lambda key: simulate(tree, key)))(keys))
    # A value that comes up twice has mass. Rounding can split one such value in two.
    points, counts = np.unique(samples, return_counts=True)
    atoms = points[counts > 1]
    atoms = atoms[np.diff(atoms, prepend=-np.inf) > 1e-9]
    edges = np.linspace(samples[0] - 0.5, samples[-1] + 0.5, 16_001) + 1e-7 * np.pi
    grid = np.append((edges[1:] + edges[:-1]) / 2, atoms)
    weights = np.append(np.diff(edges), np.ones(len(atoms)))
    density = jax.jit(jax.vmap(ppl.log_prob(lambda key: simulate(tree, key))))
    order = np.argsort(grid)
    cdf = np.cumsum((np.exp(density(grid)) * weights)[order])
    assert abs(cdf[-1] - 1) < 5e-3
    empirical = np.searchsorted(samples, grid[order] + 1e-9) / len(samples)
    assert np.abs(cdf - empirical).max() < 1e-2
