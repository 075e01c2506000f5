"""Run a function again, for its values alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jax.extend.core import Primitive

from gemsbok._jaxpr import PRINTS
from gemsbok.effects._core.call import EffectCall
from gemsbok.effects._core.handler import Handler, HandlerResult, Shards
from gemsbok.effects._core.interpreter import HandlerRun
from gemsbok.effects._core.operation import Operation, active_handlers

T = TypeVar("T")


def quietly(function: Callable[[], T]) -> T:
    """Call a function without its prints and debug callbacks, and unseen by handlers outside."""
    return HandlerRun(_Quiet()).call(function)


class _Quiet(Handler):
    primitives = PRINTS

    def __init__(self) -> None:
        self._outside = active_handlers()

    def sees(self, operation: Operation) -> bool:
        return self._outside.watches(operation)

    def apply(
        self,
        call: EffectCall,
        operands: Sequence[Any],
        state: Any,
        read: Any,
        shards: Shards | None,
    ) -> HandlerResult:
        return HandlerResult()

    def apply_primitive(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: Mapping[str, Any],
        state: Any,
        shards: Shards | None,
    ) -> HandlerResult:
        return HandlerResult([])
