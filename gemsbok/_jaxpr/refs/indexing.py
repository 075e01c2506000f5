"""Read and write part of an array as JAX reads and writes that part of a ref.

An access has one indexer for each pair of brackets. An indexer has one index for each axis: an
integer, an array of integers, or a slice with a `start`, a `size` and a `stride`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Indexer(Protocol):
    """One pair of brackets, applied to an array of that shape."""

    indices: tuple[Any, ...]
    shape: tuple[int, ...]


def is_supported(indexer: Indexer) -> bool:
    """Whether `read` and `write` know this view. A ref can also be reshaped or bitcast."""
    if not hasattr(indexer, "indices"):
        return False
    slices = list(filter(_is_slice, indexer.indices))
    has_fixed_starts = all(_is_fixed(each.start) for each in slices)
    return all(_is_fixed(each.size) for each in slices) and (has_fixed_starts or _is_block(indexer))


def read(array: jax.Array, indexers: Sequence[Indexer]) -> jax.Array:
    for indexer in indexers:
        if block := _dynamic_block(indexer):
            starts, sizes, dropped = block
            array = lax.squeeze(lax.dynamic_slice(array, starts, sizes), dropped)
        elif not _is_full(indexer):
            array = array[_as_numpy(indexer)]
    return array


def write(array: jax.Array, indexers: Sequence[Indexer], new: jax.Array, *, add: bool) -> jax.Array:
    """The array with that part replaced by `new`, or with `new` added to it."""
    if not indexers:
        return array + new if add else new
    indexer, *rest = indexers
    if not (rest or _is_block(indexer)):
        part = array.at[_as_numpy(indexer)]
        return part.add(new) if add else part.set(new)  # an index may repeat
    if rest or add:
        new = write(read(array, [indexer]), rest, new, add=add)
    if _is_full(indexer):
        return new
    if block := _dynamic_block(indexer):
        starts, _, dropped = block
        return lax.dynamic_update_slice(array, jnp.expand_dims(new, dropped), starts)
    return array.at[_as_numpy(indexer)].set(new)


def _is_slice(index: object) -> bool:
    return hasattr(index, "stride")


def _is_fixed(number: object) -> bool:
    return not isinstance(number, jax.core.Tracer)


def _is_block(indexer: Indexer) -> bool:
    """Whether the part is contiguous.

    That matters out of bounds: JAX moves a block back inside, but drops any other write.
    """
    return all(i.stride == 1 if _is_slice(i) else not np.ndim(i) for i in indexer.indices)


def _dynamic_block(indexer: Indexer) -> tuple[list[Any], list[int], list[int]] | None:
    """The starts, the sizes, and the axes that an integer takes away.

    None if plain indexing finds the part: it is no block, or is in bounds at a fixed place.
    """
    starts = [i.start if _is_slice(i) else i for i in indexer.indices]
    sizes = [i.size if _is_slice(i) else 1 for i in indexer.indices]
    spans = zip(starts, sizes, indexer.shape, strict=True)
    inside = (_is_fixed(at) and 0 <= int(at) <= length - size for at, size, length in spans)
    if not _is_block(indexer) or all(inside):
        return None
    dropped = [axis for axis, i in enumerate(indexer.indices) if not _is_slice(i)]
    return [jnp.asarray(start, np.int32) for start in starts], sizes, dropped


def _is_full(indexer: Indexer) -> bool:
    pairs = zip(indexer.indices, indexer.shape, strict=True)
    return _is_block(indexer) and all(_is_slice(i) and i.size == length for i, length in pairs)


def _as_numpy(indexer: Indexer) -> tuple[Any, ...]:
    def converted(index: Any) -> Any:
        if _is_slice(index):
            start = int(index.start)
            return slice(start, start + index.size * index.stride, index.stride)
        return int(index) if _is_fixed(index) and not np.ndim(index) else index

    return tuple(map(converted, indexer.indices))
