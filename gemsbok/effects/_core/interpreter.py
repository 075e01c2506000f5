"""Run a Python function under a handler."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive

from gemsbok._jaxpr import count_vmaps, intercept, naming_disable_jit, own_settings
from gemsbok.effects._core.frame import Frame, HandledEqn, Result, Scope, carry
from gemsbok.effects._core.handler import Handler
from gemsbok.effects._core.operation import activating, active_handlers
from gemsbok.effects._core.summary import Summaries

T = TypeVar("T")


class HandlerRun(Frame):
    """The outermost frame. After `call`, `state`, `writes` and `done` say what happened."""

    def __init__(
        self,
        handler: Handler,
        state: Any = None,
        reads: Mapping[Hashable, Any] | None = None,
        scope: Scope | None = None,
    ) -> None:
        super().__init__(scope or Scope(Summaries(handler)), state, reads or {})

    def call(self, function: Callable[[], T]) -> T:
        handler, outside, vmaps = self.scope.handler, active_handlers(), count_vmaps()

        def on_primitive(primitive: Primitive, args: Sequence[Any], params: Any) -> Sequence[Any]:
            with activating(outside), own_settings():
                return self.step(primitive, args, params, max(count_vmaps() - vmaps, 0))

        def on_jaxpr(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> Sequence[Any]:
            with activating(outside), own_settings():
                scope, inside = self.scope, max(count_vmaps() - vmaps, 0)
                self.scope = Scope(scope.summaries, scope.vmaps + inside, scope.shards)
                try:
                    return self.run(jaxpr, args)
                finally:
                    self.scope = scope

        with activating(outside | handler.interest), naming_disable_jit():
            out = intercept(function, on_primitive, on_jaxpr)
        self.scope.summaries.check_nothing_hoisted(self.done)
        return out

    def carry(self, step: HandledEqn) -> Result:
        scope = step.scope
        compiles = step.primitive.name in ("jit", "scan", "while", "cond")
        if not (compiles and scope.handler.is_pure and scope.shards is None):
            return carry(step)
        params = tuple(step.params.items())
        function = _compiled(scope.handler, step.primitive, params, scope.vmaps)
        return function(list(step.args), step.state, step.reads)


@lru_cache(maxsize=128)
def _compiled(handler: Handler, primitive: Primitive, items: Any, vmaps: int) -> Callable[..., Any]:
    """What JAX would have compiled once is compiled once under a handler too."""

    def handled(args: Any, state: Any, reads: Any) -> Result:
        scope, params = Scope(Summaries(handler), vmaps), dict(items)
        summary = scope.summaries.of(primitive, params, vmaps)
        return carry(HandledEqn(scope, primitive, params, summary, args, state, reads))

    return jax.jit(handled)
