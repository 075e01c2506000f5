"""Run a Python function under a handler, with the table of rules for equations with bodies."""

from collections.abc import Callable, Mapping

from gemsbok._jaxpr import Location, PyTree
from gemsbok.effects._core.frame import HandledEqn, HandlerContext, Result
from gemsbok.effects._core.handler import Handler
from gemsbok.effects._core.interpreter import FunctionFrame
from gemsbok.effects._core.summary import Summaries
from gemsbok.effects._rules import control_flow, custom_derivatives, shard_map

# How a handler is carried through each higher-order primitive, by the primitive's name.
RULES: Mapping[str, Callable[[HandledEqn], Result]] = {
    "call": control_flow.call_rule,
    "closed_call": control_flow.call_rule,
    "eval_jaxpr": control_flow.call_rule,
    "jit": control_flow.jit_rule,
    "remat2": control_flow.checkpoint_rule,
    "scan": control_flow.scan_rule,
    "while": control_flow.while_rule,
    "cond": control_flow.cond_rule,
    "custom_jvp_call": custom_derivatives.custom_jvp_rule,
    "custom_vjp_call": custom_derivatives.custom_vjp_rule,
    "custom_linear_solve": custom_derivatives.linear_call_rule,
    "linear_call": custom_derivatives.linear_call_rule,
    "custom_vmap_call": custom_derivatives.custom_vmap_rule,
    "shard_map": shard_map.shard_map_rule,
}


class HandlerRun(FunctionFrame):
    """One run of a function under a handler: `HandlerRun(handler, state).call(function)`.

    Afterwards `state` is the last state, `writes` holds what was written under each name, and
    `done` is the summary of all that the handler met. To give values by name, override `read`.
    """

    def __init__(self, handler: Handler, state: PyTree = None) -> None:
        super().__init__(outermost_context(handler), state, {})


def outermost_context(handler: Handler) -> HandlerContext:
    """The context of a handler that has entered no vmap or shard_map yet."""
    return HandlerContext(Summaries(handler), _enter)


def _enter(eqn: HandledEqn) -> Result:
    name = eqn.primitive.name
    if name not in RULES:
        raise NotImplementedError(
            f"{eqn.summary.first} stands inside {name} at {Location.here()}, "
            f"which handlers can't enter. Move it out of {name}."
        )
    return RULES[name](eqn)
