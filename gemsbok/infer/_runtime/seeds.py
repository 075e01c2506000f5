"""Randomness on the host: a fit turns its key into a NumPy generator, which then makes seeds."""

import jax
import numpy as np

from gemsbok.ppl._internal import typed_key


def host_rng(key: jax.Array) -> np.random.Generator:
    """A NumPy generator seeded by a key: choices made on the host compile nothing."""
    if isinstance(key, jax.core.Tracer):
        raise TypeError("The key is traced. Fit outside jit, vmap and grad: a fit compiles itself.")
    try:
        return np.random.default_rng(np.asarray(jax.random.key_data(typed_key(key))))
    except TypeError:
        raise TypeError(
            "After the program comes one random key, such as jax.random.key(0), and then the "
            f"program's arguments, but got {type(key).__name__}."
        ) from None


def seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Raw keys, for `as_key` inside compiled code."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")
