"""Recognise a carry that only holds the last few of some values, and build it without a loop."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis.elements.movement import is_relabel
from gemsbok._analysis.limits import MOST_LAG_SLICES, MOST_LAGGED_ELEMENTS
from gemsbok._analysis.primitives.labels import move, numbered
from gemsbok._analysis.primitives.table import moved_operands, primitive_info
from gemsbok._analysis.static_info import StaticInfo
from gemsbok._jaxpr import Value, ancestors


@dataclass(frozen=True)
class Lags:
    """Element i of the carry is what element `origins[i]` of `fresh` was, `ages[i]` steps ago."""

    fresh: list[Value]  # counted through, as if ravelled and joined
    origins: np.ndarray
    ages: np.ndarray

    @classmethod
    def of(cls, old: Value, new: Value, recurrent: Container[Value]) -> "Lags | None":
        """`recurrent` holds whatever depends on a carry that isn't known for every step."""
        if new not in recurrent or not 0 < old.size <= MOST_LAGGED_ELEMENTS:
            return None
        fresh: list[Value] = []
        if (sources := _sources(old, new, recurrent, fresh)) is None:
            return None
        if sources.min() < 0 or len(np.unique(sources)) < old.size:
            return None
        origins, ages = sources.copy(), np.ones(old.size, int)
        for _ in range(MOST_LAG_SLICES):
            if not (is_old := origins < old.size).any():
                lags = cls(fresh, origins - old.size, ages)
                return lags if len(lags._runs()) <= MOST_LAG_SLICES else None
            origins[is_old], ages[is_old] = sources[origins[is_old]], ages[is_old] + 1
        return None  # some element stays in the carry for ever

    def at_each_step(self, start: Array, fresh: Sequence[Any]) -> Any:
        """The carry before each step, from its first value and the fresh values of every step."""
        length, oldest = len(fresh[0]), int(self.ages.max())
        table = jnp.concatenate([x.reshape(length, -1) for x in fresh], 1)
        earlier = np.zeros((oldest, table.shape[1]), int)
        earlier[oldest - self.ages, self.origins] = np.arange(start.size)
        table = jnp.concatenate([start.ravel()[earlier], table])
        parts = [
            table[oldest - age : oldest - age + length, first : first + count]
            for age, first, count in self._runs()
        ]
        return jnp.concatenate(parts, 1).reshape(length, *start.shape)

    def _runs(self) -> list[tuple[int, int, int]]:
        """The age, first origin and count of each stretch of elements that is one slice."""
        cuts = np.flatnonzero((np.diff(self.ages) != 0) | (np.diff(self.origins) != 1)) + 1
        return [
            (int(self.ages[start]), int(self.origins[start]), int(stop - start))
            for start, stop in itertools.pairwise([0, *cuts, len(self.ages)])
        ]


def _sources(
    old: Value, new: Value, recurrent: Container[Value], fresh: list[Value]
) -> np.ndarray | None:
    """Where each new element is copied from, counting through `old` and then `fresh`, or None."""
    labels, facts = {old: numbered(old)}, StaticInfo()

    def label(value: Value) -> np.ndarray | None:
        if value not in labels and value not in recurrent and value.size <= MOST_LAGGED_ELEMENTS:
            labels[value] = numbered(value, old.size + sum(each.size for each in fresh))
            fresh.append(value)
        return labels.get(value)

    for node in ancestors([new], through=lambda n: filter(recurrent.__contains__, n.inputs)):
        moved = range(1) if is_relabel(node) else moved_operands(node)
        is_barrier = primitive_info(node).moves == "barrier"
        if not moved or is_barrier or node.params.get("fill_value") is not None:
            return None
        arrays = []
        for i, x in enumerate(node.inputs):
            if (array := label(x) if i in moved else facts.static(x)) is None:
                return None
            arrays.append(np.broadcast_to(array, x.shape))
        results = arrays if is_relabel(node) else move(node, arrays)
        labels.update(zip(node.outputs, results, strict=True))
    return labels[new].ravel() if new in labels else None
