"""Make values agree in type, where loops and branches require it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def is_inexact(value: Any) -> bool:
    """Whether an array, a number or a type can carry a derivative."""
    dtype = value.dtype if hasattr(value, "dtype") else jnp.result_type(value)
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def is_key(value: Any) -> bool:
    """Whether an array or a type is that of a typed random key."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of an enclosing shard_map along which a type differs between shards."""
    return aval.mat.varying if hasattr(aval, "mat") else frozenset()


def vary(value: Any, axes: frozenset[Any]) -> Any:
    """The value, typed as differing between shards along those axes."""
    missing = axes and axes - varying_axes(jax.typeof(value))
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def per_shard(aval: Any) -> Any:
    """The type, as differing between the shards of any enclosing shard_map."""
    axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    return jax.typeof(vary(jnp.zeros(aval.shape, aval.dtype), axes)) if axes else aval


def widen(value: Any, *avals: Any) -> Any:
    """The value, in a type that also holds those others of its shape."""
    own = jax.typeof(value)
    if not is_key(own):
        dtype = jnp.result_type(own, *avals)
        if dtype != own.dtype or (own.weak_type and not all(a.weak_type for a in avals)):
            value = lax.convert_element_type(value, dtype)
    return vary(value, frozenset().union(*map(varying_axes, avals)))


def zeros_of(aval: Any) -> Any:
    """Zeros of a type, which may be a key's or a shard's."""
    return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))


def select(mask: Any, chosen: Any, other: Any) -> Any:
    """`where`, for a mask that covers the leading axes of the values."""
    trailing = range(jnp.ndim(mask), max(jnp.ndim(chosen), jnp.ndim(other)))
    return jnp.where(jnp.expand_dims(mask, tuple(trailing)), chosen, other)
