"""A key's label is a 64-bit hash of the splits and folds that led to it.

So equal keys have equal labels wherever they were made, and all the steps of a loop can be labelled
at once in NumPy. Labels are arrays over passes, as `numbers` describes. Every word of a raw key has
the key's label.
"""

from typing import NamedTuple, TypeGuard

import numpy as np

from gemsbok._jaxpr import Node
from gemsbok.ppl._density.keys.numbers import spread

Labels = np.ndarray


class Lost(NamedTuple):
    """Stands for a value that depends on the program's key in a way that we can't follow."""

    node: Node


Followed = Labels | Lost | None  # None for a value that doesn't depend on the program's key


def is_labels(key: object) -> TypeGuard[Labels]:
    return isinstance(key, np.ndarray)


def are_equal(first: Labels, second: Labels) -> bool:
    passes = max(len(first), len(second))
    return np.array_equal(spread(first, passes), spread(second, passes))


def hashed(numbers: np.ndarray, salt: int) -> Labels:
    """SplitMix64's mixing function. Each salt gives an unrelated hash."""
    x = np.array(numbers, ndmin=1).astype(np.uint64) + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).reshape(np.shape(numbers))


def children(parents: Labels, indices: np.ndarray) -> Labels:
    """The labels of `split(parent)[i]` and of `fold_in(parent, i)`, which can be the same key.

    The label is affine in the parent's, which lets a chain of keys be solved without a loop.
    """
    return parents * (hashed(indices, 1) | np.uint64(1)) + hashed(indices, 2)
