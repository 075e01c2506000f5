"""Run a Python function under a handler."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive

from gemsbok._jaxpr import Params, PyTree, count_vmaps, intercept, naming_disable_jit, own_settings
from gemsbok.effects._core.frame import Frame, HandledEqn, HandlerContext, Reads, Result, carry
from gemsbok.effects._core.handler import Handler
from gemsbok.effects._core.operation import activating, active_handlers
from gemsbok.effects._core.summary import Summaries

T = TypeVar("T")


class FunctionFrame(Frame):
    """A frame for a Python function. After `call`, `state`, `writes` and `done` say what happened.

    The function isn't traced to a jaxpr. Each primitive is intercepted as it is bound, on the
    function's own values, so Python's `if` still works on them.
    """

    def call(self, function: Callable[[], T]) -> T:
        """Call the function under the handler, which itself runs as if outside that call."""
        handler, outside, vmaps = self.context.handler, active_handlers(), count_vmaps()

        def on_primitive(
            primitive: Primitive, args: Sequence[Array], params: Params
        ) -> Sequence[Array]:
            with activating(outside), own_settings():
                return self.step(primitive, args, params, max(count_vmaps() - vmaps, 0))

        def on_jaxpr(jaxpr: ClosedJaxpr, args: Sequence[Array]) -> Sequence[Array]:
            with activating(outside), own_settings():
                return self.run_inside(max(count_vmaps() - vmaps, 0), jaxpr, args)

        with activating(outside | handler.interest), naming_disable_jit():
            out = intercept(function, on_primitive, on_jaxpr)
        self.context.summaries.check_nothing_hoisted(self.done)
        return out

    def carry(self, eqn: HandledEqn) -> Result:
        context = eqn.context
        compiles = eqn.primitive.name in ("jit", "scan", "while", "cond")
        if not (compiles and context.handler.is_pure and context.shards is None):
            return carry(eqn)
        params = tuple(eqn.params.items())
        function = _compiled(context.handler, context.enter, eqn.primitive, params, context.vmaps)
        return function(list(eqn.args), eqn.state, eqn.reads)


@lru_cache(maxsize=128)
def _compiled(
    handler: Handler,
    enter: Callable[[HandledEqn], Result],
    primitive: Primitive,
    items: tuple[tuple[str, object], ...],
    vmaps: int,
) -> Callable[..., Any]:
    """One equation under a pure handler, as a jit that is kept.

    JAX compiles a jit, a loop or a cond once, however often it is called. A rule builds a new
    one each time, which would be compiled again on every call without this cache.
    """

    def handled(args: Sequence[Array], state: PyTree, reads: Reads) -> Result:
        context, params = HandlerContext(Summaries(handler), enter, vmaps), dict(items)
        summary = context.summaries.of(primitive, params, vmaps)
        return carry(
            HandledEqn(
                context=context,
                primitive=primitive,
                params=params,
                summary=summary,
                args=args,
                state=state,
                reads=reads,
            )
        )

    return jax.jit(handled)
