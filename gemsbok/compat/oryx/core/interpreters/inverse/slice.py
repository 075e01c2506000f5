"""Blocks of an array that carry their values and log-det terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from gemsbok._jaxpr import PyTree
from gemsbok.compat.oryx.core.pytree import Pytree

__all__ = ["NDSlice", "Slice"]


@dataclass(frozen=True)
class Slice:
    """The indices from `start` up to `stop`. One is less than another that it lies within."""

    start: int
    stop: int

    def __lt__(self, other: "Slice") -> bool:
        return self != other and other.start <= self.start and self.stop <= other.stop


class NDSlice(Pytree):
    """A block's value, its log-det terms, and one `Slice` for each axis.

    Blocks compare by their indices alone. One is less than another that it lies within.
    """

    def __init__(self, value: Array, ildj: Array, *slices: Slice) -> None:
        self.value, self.ildj, self.slices = value, ildj, slices

    @classmethod
    def new(cls, value: Array, ildj: Array) -> "NDSlice":
        """The block that is a whole array."""
        return cls(value, ildj, *(Slice(0, size) for size in jnp.shape(value)))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.slices)

    def can_concatenate(self, other: "NDSlice", dim: int) -> bool:
        """Whether `other` starts along that axis where this stops, and is alike along the rest."""
        return self.ndim == other.ndim and all(
            own.stop == theirs.start if axis == dim else own == theirs
            for axis, (own, theirs) in enumerate(zip(self.slices, other.slices, strict=True))
        )

    def concatenate(self, other: "NDSlice", dim: int) -> "NDSlice":
        """The block that this and the next one along an axis make up."""
        if not self.can_concatenate(other, dim):
            raise ValueError(f"{other.slices} doesn't follow {self.slices} along axis {dim}.")
        slices = list(self.slices)
        slices[dim] = Slice(slices[dim].start, other.slices[dim].stop)
        value = jnp.concatenate([self.value, other.value], dim)
        return NDSlice(value, jnp.concatenate([self.ildj, other.ildj], dim), *slices)

    def flatten(self) -> tuple[Any, Any]:
        return (self.value, self.ildj), self.slices

    @classmethod
    def unflatten(cls, data: PyTree, xs: Sequence[PyTree]) -> "NDSlice":
        return cls(*xs, *data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NDSlice) and self.slices == other.slices

    def __hash__(self) -> int:
        return hash(self.slices)

    def __lt__(self, other: "NDSlice") -> bool:
        if self.ndim != other.ndim:
            raise ValueError(f"{self.slices} and {other.slices} have different numbers of axes.")
        pairs = zip(self.slices, other.slices, strict=True)
        return self != other and all(own == theirs or own < theirs for own, theirs in pairs)
