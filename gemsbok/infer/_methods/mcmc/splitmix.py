"""Keys for a sampler's own choices that cost little to compile and to use on a CPU.

There XLA makes a loop of each use of Threefry, and the nine in NUTS are a third of the time to
compile it. SplitMix64 (Steele, Lea and Flood, 2014) is a few operations that fuse with the rest.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from gemsbok.infer._runtime.draws import as_key

_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def quick_key(seed: jax.Array) -> jax.Array:
    """A key from a raw one. Accelerators, which have no such loops, keep Threefry."""
    if jax.default_backend() != "cpu":
        return as_key(seed)
    return jax.random.wrap_key_data(seed, impl=_SPLITMIX)


def _outputs(key: jax.Array, positions: ArrayLike, width: int | None = None) -> jax.Array:
    """The generator's outputs at those positions: that many bits of each, or else a new key."""
    with jax.enable_x64():
        state = lax.bitcast_convert_type(key, np.uint64)
        z = state + (jnp.asarray(positions).astype(np.uint64) + np.uint64(1)) * _STRIDE
        for shift, factor in _ROUNDS:
            z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
        z ^= z >> np.uint64(31)
        if width is None:
            return lax.bitcast_convert_type(z, np.uint32)
        return (z >> np.uint64(64 - width)).astype(f"uint{width}")


def _positions(shape: Sequence[int]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=lambda key, shape: _outputs(key, _positions(shape)),
    random_bits=lambda key, width, shape: _outputs(key, _positions(shape), width),
    fold_in=_outputs,
    name="gemsbok_splitmix64",
    tag="mix",
)
