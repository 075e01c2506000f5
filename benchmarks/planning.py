"""How the time to plan an inverse grows with the program, and what planning allocates."""

import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok.inverse import explain


def chain(n):
    def f(x):
        for _ in range(n // 2):
            x = 1.01 * jnp.arcsinh(x)
        return x

    return f, 4


def slices(n):
    return lambda x: [jnp.exp(x[i]) for i in range(n)], n


def shuffled_slices(n):
    order = np.random.default_rng(0).permutation(n).tolist()
    return lambda x: jnp.stack([jnp.exp(x[i]) for i in order]), n


def dependent_slices(n):
    return lambda x: jnp.stack([x[0], *(x[i] + jnp.tanh(x[i - 1]) for i in range(1, n))]), n


def coupling(x):
    kept, changed = jnp.split(x, 2)
    return jnp.concatenate([kept, changed * jnp.exp(kept)])


def strided_coupling(x):
    return x.at[1::2].multiply(jnp.exp(x[::2]))


def reshape(x):
    return jnp.exp(x.reshape(-1, 1000)).T


def seconds_to_plan(f, size):
    start = time.process_time()
    explain(f, jax.ShapeDtypeStruct((size,), jnp.float32))
    return time.process_time() - start


def main():
    print(f"JAX {jax.__version__}\nprogram           100 (s)  1,000 (s)  ratio")
    for family in (chain, slices, shuffled_slices, dependent_slices):
        # The jit caches the trace, so that after the first call only planning is timed.
        programs = [(jax.jit(f), size) for f, size in map(family, (100, 1000))]
        small, large = np.min([[seconds_to_plan(*p) for p in programs] for _ in range(4)], axis=0)
        print(f"{family.__name__:17}{small:8.3f}{large:11.3f}{large / small:7.1f}")
    print("\n10,000,000 elements (40 MB)  peak allocation while planning")
    for f in (coupling, strided_coupling, reshape):
        tracemalloc.start()
        seconds_to_plan(f, 10_000_000)
        print(f"{f.__name__:29}{tracemalloc.get_traced_memory()[1] / 1e6:.2f} MB")
        tracemalloc.stop()


if __name__ == "__main__":
    main()
