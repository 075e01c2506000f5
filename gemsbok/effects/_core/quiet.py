"""Run a function again, for its values alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jax.extend.core import Primitive

from gemsbok._jaxpr.hooks import PRINTS
from gemsbok.effects._core.call import Call
from gemsbok.effects._core.handler import Handler, Outcome, Shards
from gemsbok.effects._core.interpreter import Run
from gemsbok.effects._core.operation import Operation, current_interest

T = TypeVar("T")


def quietly(function: Callable[[], T]) -> T:
    """Call a function without its prints and debug callbacks, and unseen by handlers outside."""
    return Run(_Quiet()).call(function)


class _Quiet(Handler):
    primitives = PRINTS

    def __init__(self) -> None:
        self._outside = current_interest()

    def sees(self, operation: Operation) -> bool:
        return self._outside.watches(operation)

    def apply(
        self, call: Call, operands: Sequence[Any], state: Any, read: Any, shards: Shards | None
    ) -> Outcome:
        return Outcome()

    def apply_primitive(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: Mapping[str, Any],
        state: Any,
        shards: Shards | None,
    ) -> Outcome:
        return Outcome([])
