"""Memory, time and float32 error of `invertible`, beside plain backprop and `jax.checkpoint`.

The network is a scanned stack of additive couplings, in float32, with a batch of 512 and a width of
128. The time is that of the compiled gradient in the input and the weights. Scratch memory is from
XLA's analysis. The error is the gradient's relative distance from plain backprop's in float64.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.measure import print_table, side_by_side
from gemsbok.inverse import invertible

BATCH, WIDTH = 512, 128


def layer(x, w):
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([right + jnp.tanh(left @ w), left], axis=-1)


def stack(step):
    return lambda x, weights: jax.lax.scan(lambda h, w: (step(h, w), None), x, weights)[0]


METHODS = {
    "plain": stack(layer),
    "checkpoint on each layer": stack(jax.checkpoint(layer, prevent_cse=False)),
    "invertible": invertible(stack(layer)),
    "invertible, keep_every=32": invertible(stack(layer), keep_every=32),
}


def gradient(network):
    return jax.jit(jax.grad(lambda x, weights: jnp.mean(network(x, weights) ** 2), (0, 1)))


def measure(depth):
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(BATCH, WIDTH)))
    weights = np.float32(
        0.2 * random.normal(size=(depth, WIDTH // 2, WIDTH // 2)) / (WIDTH // 2) ** 0.5
    )
    with jax.enable_x64():
        exact = np.asarray(
            ravel_pytree(gradient(METHODS["plain"])(np.float64(x), np.float64(weights)))[0]
        )
    args = jax.device_put((x, weights))
    programs = {name: gradient(method).lower(*args).compile() for name, method in METHODS.items()}
    calls = {name: functools.partial(program, *args) for name, program in programs.items()}
    seconds = side_by_side(calls, rounds=9)
    for name, program in programs.items():
        scratch = program.memory_analysis().temp_size_in_bytes / 2**20
        found = np.asarray(ravel_pytree(calls[name]())[0])
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        yield depth, name, scratch, seconds[name] / seconds["plain"], f"{error:.1e}"


def main():
    print(f"Reversible backpropagation: batch {BATCH}, width {WIDTH}\n")
    header = ["Depth", "Method", "Scratch (MiB)", "Time over plain", "Gradient error"]
    print_table(header, [row for depth in (8, 64, 512) for row in measure(depth)])


if __name__ == "__main__":
    main()
