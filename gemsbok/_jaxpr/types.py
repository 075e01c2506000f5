"""Ask about the types of values, and make them agree where loops and branches require it.

Inside a shard_map a type also says along which mesh axes the value varies, that is, differs from
shard to shard. A loop's carry must keep those axes from step to step, as it keeps its dtype.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

PyTree = Any
Arrays = Sequence[jax.Array]


def is_ref(aval: object) -> bool:
    """Whether a type is that of a mutable array, as `jax.new_ref` makes."""
    return isinstance(aval, jax.ref.AbstractRef)


def is_inexact(value: Any) -> bool:
    """Whether an array, a number or a type can carry a derivative."""
    dtype = value.dtype if hasattr(value, "dtype") else jnp.result_type(value)
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def is_key(value: object) -> bool:
    """Whether an array or a type is that of a typed random key."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def varying_axes(*avals: object) -> frozenset[Hashable]:
    """The axes of an enclosing shard_map along which any of these types varies."""
    return frozenset().union(*(aval.mat.varying for aval in avals if hasattr(aval, "mat")))


def vary(tree: PyTree, axes: frozenset[Hashable]) -> PyTree:
    """The same arrays, typed as varying along those axes."""

    def cast(array: jax.Array) -> jax.Array:
        missing = axes - varying_axes(jax.typeof(array))
        return lax.pcast(array, tuple(missing), to="varying") if missing else array

    return jax.tree.map(cast, tree) if axes else tree


def per_shard(aval: ShapedArray) -> ShapedArray:
    """The type, as differing between the shards of any enclosing shard_map."""
    axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    return jax.typeof(vary(jnp.zeros(aval.shape, aval.dtype), axes)) if axes else aval


def widen(value: ArrayLike, *avals: ShapedArray) -> jax.Array:
    """The value, in a type that also holds those others of its shape."""
    own = jax.typeof(value)
    if not is_key(own):
        dtype = jnp.result_type(own, *avals)
        if dtype != own.dtype or (own.weak_type and not all(a.weak_type for a in avals)):
            value = lax.convert_element_type(value, dtype)
    return vary(value, varying_axes(*avals))


def zeros_of(aval: Any) -> jax.Array:
    """Zeros of a type, which may be a key's or a shard's."""
    return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))


def select(mask: ArrayLike, chosen: ArrayLike, other: ArrayLike) -> jax.Array:
    """`where`, for a mask that covers the leading axes of the values."""
    trailing = range(jnp.ndim(mask), max(jnp.ndim(chosen), jnp.ndim(other)))
    return jnp.where(jnp.expand_dims(mask, tuple(trailing)), chosen, other)
