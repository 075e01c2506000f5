"""Keep what was traced for a program, so that fitting it again goes straight to sampling.

The program itself is traced for every fit. Work is shared only where that gave the same
equations, sites, source lines and constants.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from gemsbok.infer._data.copies import on_device
from gemsbok.infer._runtime.signature import of_program
from gemsbok.infer._runtime.staging import Staged, stage

T = TypeVar("T")

_MOST_ENTRIES = 32


class Memo:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    @staticmethod
    def of(program: ClosedJaxpr) -> "Memo":
        """The memo of an equal program, or a new one."""
        # Processes that fit together must all trace, or none: they compare notes as they do.
        if jax.process_count() > 1 or (signature := of_program(program)) is None:
            return Memo()
        settings = str(jax.config.values)  # any of them may change what later passes trace
        return _shared(signature, settings, jax.sharding.get_abstract_mesh())

    def get(self, name: Hashable, compute: Callable[[], T]) -> T:
        if name not in self._known:
            if len(self._known) >= _MOST_ENTRIES:
                del self._known[next(iter(self._known))]
            self._known[name] = compute()
        return self._known[name]

    def stage(self, name: Hashable, function: Any, data: Any, *examples: Any) -> Staged:
        """As `stage`. The data is never kept."""
        leaves = jax.tree.leaves(data)

        def without_data() -> Staged:
            staged = stage(function, data, *examples)
            return replace(staged, data=staged.data[: len(staged.data) - len(leaves)])

        bare = self.get((name, types_of(data)), without_data)
        return replace(bare, data=[*bare.data, *map(on_device, leaves)])


@lru_cache(maxsize=8)
def _shared(*key: Hashable) -> Memo:
    return Memo()


def types_of(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(jax.typeof, leaves)
