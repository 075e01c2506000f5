"""Memory, time and float32 error of `invertible`, beside plain backprop and `jax.checkpoint`.

Times are the least of several interleaved runs. The error is the relative distance of the
gradient from plain backprop's in float64.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from gemsbok.inverse import invertible

BATCH, WIDTH, REPEATS = 512, 128, 9


def layer(x, w):
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([right + jnp.tanh(left @ w), left], axis=-1)


def stack(step):
    return lambda x, weights: jax.lax.scan(lambda h, w: (step(h, w), None), x, weights)[0]


METHODS = {
    "plain": stack(layer),
    "checkpoint": stack(jax.checkpoint(layer, prevent_cse=False)),
    "invertible": invertible(stack(layer)),
    "keep_every=32": invertible(stack(layer), keep_every=32),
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
    seconds = dict.fromkeys(programs, np.inf)
    for _ in range(REPEATS):
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    scratch = {name: p.memory_analysis().temp_size_in_bytes for name, p in programs.items()}
    for name, program in programs.items():
        error = np.linalg.norm(
            np.asarray(ravel_pytree(program(*args))[0]) - exact
        ) / np.linalg.norm(exact)
        memory = f"{scratch[name] / 2**20:12.2f}{scratch['plain'] / scratch[name]:15.1f}"
        print(f"{depth:5}  {name:14}{memory}{seconds[name] / seconds['plain']:14.2f}{error:16.1e}")


def main():
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}, batch {BATCH}, width {WIDTH}, float32"
    )
    print("depth  method         scratch MiB  times smaller  time / plain  gradient error")
    for depth in (8, 64, 512):
        measure(depth)


if __name__ == "__main__":
    main()
