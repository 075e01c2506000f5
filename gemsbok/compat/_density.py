"""Gemsbok's derived density, summed over the plates whose axes are outside the program."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from jax import Array, lax

from gemsbok._jaxpr import RANDOM_PRIMITIVES, PyTree
from gemsbok.effects._internal import (
    EffectCall,
    Handler,
    HandlerResult,
    HandlerRun,
    Operation,
    PrimitiveRequest,
    bind_call,
)
from gemsbok.ppl._internal import Draw, derived_log_prob, trace_program, without_names


class _Unplate(Handler[Draw]):
    """Takes the plates off the draws, and notes each one's outer axes."""

    is_relay = True
    primitives = RANDOM_PRIMITIVES

    def __init__(self) -> None:
        self.axes: set[frozenset[Hashable]] = set()

    def sees(self, operation: Operation) -> bool:
        return isinstance(operation, Draw)

    def forward(
        self, call: EffectCall, operands: Sequence[Array], state: PyTree
    ) -> Sequence[Array]:
        draw = call.operation.as_a(Draw)
        self.axes.add(frozenset(draw.plates) - {lanes.axis_name for lanes in call.lanes})
        return bind_call(call, operands, operation=replace(draw, plates=()))

    def apply_primitive(self, request: PrimitiveRequest) -> HandlerResult:
        self.axes.add(frozenset())
        return super().apply_primitive(request)


def plated_log_prob(program: Callable[[Array], PyTree], value: PyTree) -> Array:
    """Draws that differ in their outer plates are refused: their terms can't be told apart."""
    try:
        return derived_log_prob(program, value, may_be_fixed=True)
    except NotImplementedError:
        traced, handler = trace_program(lambda key: without_names(lambda: program(key))), _Unplate()

        def unplated(key: Array) -> Any:
            # Only the draws that the result needs are run, and so noted.
            return HandlerRun(handler).call(lambda: traced.part(lambda out: out, key))

        own = derived_log_prob(unplated, value, may_be_fixed=True)
        if len(handler.axes) != 1:
            raise
        return lax.psum(own, tuple(handler.axes.pop()))
