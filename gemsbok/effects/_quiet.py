"""Run a function again, for its values alone."""

from collections.abc import Callable
from typing import TypeVar

from gemsbok._jaxpr import PRINTS
from gemsbok.effects._core.handler import Handler, HandlerResult, PrimitiveRequest
from gemsbok.effects._core.operation import Operation, active_handlers
from gemsbok.effects._run import HandlerRun

T = TypeVar("T")


def quietly(function: Callable[[], T]) -> T:
    """Call a function without its prints and debug callbacks, and unseen by handlers outside."""
    return HandlerRun(_Quiet()).call(function)


class _Quiet(Handler[Operation]):
    primitives = PRINTS

    def __init__(self) -> None:
        self._outside = active_handlers()

    def sees(self, operation: Operation) -> bool:
        return self._outside.watches(operation)

    def apply_primitive(self, request: PrimitiveRequest) -> HandlerResult:
        return HandlerResult([])
