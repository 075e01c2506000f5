"""Invertible functions that several test files use, and the dense Jacobian to hold them against."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from gemsbok._jaxpr.graph import Graph

# Nearly all of these tests' time goes on compiling tiny programs.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def compiled(f, *args):
    return jax.jit(f, compiler_options=QUICKLY)(*args)


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def jacobian_ildj(f, x):
    vector, restore = ravel_pytree(x)
    matrix = jax.jacfwd(lambda v: ravel_pytree(f(restore(v)))[0])(vector)
    return -jnp.linalg.slogdet(matrix).logabsdet


def operations(f, *args):
    """The names of the primitives that f runs, outside any loop."""
    return [node.name for node in Graph.of(jax.make_jaxpr(f)(*args), lambda _: True).nodes]


def coupling(x, w):
    left, right = jnp.split(x, 2, axis=-1)
    hidden = jnp.tanh(left @ w)
    return jnp.concatenate([right * jnp.exp(hidden) + jax.nn.relu(hidden), left], axis=-1)


def masked_coupling(x, mask, w):
    hidden = jnp.tanh((mask * x) @ w)
    return mask * x + (1 - mask) * (x * jnp.exp(hidden) + hidden)


def made(x, gain):
    """A masked autoregressive layer with one hidden layer."""
    size, width = x.shape[-1], 2 * x.shape[-1]
    degree, rank = np.arange(width) % (size - 1), np.arange(size)
    hidden = jax.nn.relu(x @ (gain * draw(1, size, width) * (rank[:, None] <= degree)) + 0.1)
    weights = jnp.where(degree[:, None] < np.tile(rank, 2), gain * draw(2, width, 2 * size), 0)
    shift, scale = jnp.split(0.2 * hidden @ weights, 2, axis=-1)
    return x * jnp.exp(jnp.tanh(scale)) + shift


def garch(noise, alpha):
    def step(variance, e):
        value = jnp.sqrt(variance) * e
        return 0.1 + alpha * value**2 + 0.2 * variance, value

    return jax.lax.scan(step, 1.0, noise)[1]
