"""How the time to plan an inverse grows with the program, and what planning allocates.

Each program is planned by `explain` with 100 operations or slices, and with 1,000. It is under a
`jax.jit`, which caches the trace, so only planning is timed. Linear growth gives a ratio of 10.

Allocation is `tracemalloc`'s peak while planning a function of 10 million elements (40 MB).
"""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import print_table, side_by_side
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


def plan(f, size):
    explain(f, jax.ShapeDtypeStruct((size,), jnp.float32))


def growth(family):
    calls = {}
    for n in (100, 1000):
        f, size = family(n)
        calls[n] = functools.partial(plan, jax.jit(f), size)
    small, large = side_by_side(calls, rounds=3).values()
    return small, large, large / small


def peak_megabytes(f):
    tracemalloc.start()
    try:
        plan(f, 10_000_000)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def main():
    print("Planning an inverse\n")
    families = {
        "A chain of elementwise operations": chain,
        "Slices of one vector": slices,
        "The same, in random order": shuffled_slices,
        "Slices that each depend on the one before": dependent_slices,
    }
    rows = [[name, *growth(family)] for name, family in families.items()]
    print_table(["Program", "100 (s)", "1,000 (s)", "Ratio"], rows)
    large = {"Coupling": coupling, "Strided coupling": strided_coupling, "Reshape": reshape}
    rows = [[name, peak_megabytes(f)] for name, f in large.items()]
    print_table(["10 million elements", "Peak allocation (MB)"], rows)


if __name__ == "__main__":
    main()
