"""The places where JAX lets us take part in its own transformations."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, partial_eval

from gemsbok._jaxpr.intercept import intercept
from gemsbok._jaxpr.source import JAX_FOLDER


def _effect_that_jax_keeps() -> Any:
    (debug,) = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects
    return type("Kept", (type(debug),), {"__str__": lambda _: "gemsbok"})()


# An equation that carries this is neither dropped when unused nor repeated by checkpoint.
# It slows a jit's dispatch, so only equations that a handler is waiting for carry it.
KEPT = _effect_that_jax_keeps()


class _Prints:
    """The primitives behind `jax.debug.print` and `jax.debug.callback`."""

    def __contains__(self, primitive: object) -> bool:
        return getattr(primitive, "name", "") in ("debug_print", "debug_callback")


PRINTS = _Prints()


def is_in_custom_derivative() -> bool:
    """Whether the running code is called by a custom_jvp or a custom_vjp, as function or rule.

    The search ends at the nearest handler, and where a body is traced that JAX may cache.
    """
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if frame.f_globals.get("__name__", "").endswith(".custom_derivatives"):
            return True
        if code is intercept.__code__ or code.co_name.startswith("trace_to_jaxpr"):
            break
    return False


def is_in_unrolled_reverse_scan() -> bool:
    """Whether `jax.disable_jit` is running a reversed scan, within the nearest handler."""
    frames = traceback.walk_stack(None) if jax.config.jax_disable_jit else ()
    for frame, _ in frames:
        is_jax = frame.f_code.co_filename.startswith(JAX_FOLDER)
        if is_jax and frame.f_code.co_name.startswith("scan") and frame.f_locals.get("reverse"):
            return True
        if frame.f_code is intercept.__code__:
            break
    return False


def wrap_batching_rule(primitive: Primitive, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, axis, args, dims, **params)` batch one of JAX's primitives."""
    original = batching.fancy_primitive_batchers[primitive]
    batching.fancy_primitive_batchers[primitive] = lambda *args, **params: wrapper(
        original, *args, **params
    )


def batch_by_vmap(
    function: Callable[..., Sequence[Any]], axis: Any, args: Sequence[Any], dims: Sequence[Any]
) -> tuple[Sequence[Any], list[int]]:
    """A batching rule's result, from mapping a function over the same axis."""
    names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    out = jax.vmap(function, tuple(dims), axis_size=axis.size, **names)(*args)
    return out, [0] * len(out)


def echo_when_known(
    primitive: Primitive,
    params_of: Callable[[Mapping[str, Any]], tuple[dict[str, Any], dict[str, Any]] | None],
) -> None:
    """Leave an echo where partial evaluation takes an equation out of a jaxpr.

    `params_of` gives the parameters of the equation that leaves and of the echo, which has one
    dummy input and no output; or None for no echo.
    """

    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        if all(tracer.is_known() for tracer in tracers) and (both := params_of(params)):
            params, echo = both
            unknown = trace.instantiate_const(trace.new_const(False))
            trace.default_process_primitive(primitive, [unknown], echo)
        return trace.default_process_primitive(primitive, tracers, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def drop_when_a_library_asks(primitive: Primitive) -> None:
    """Let an unused equation go if another library, not JAX, is removing dead code.

    Flax's scan does so to learn what its body's results depend on, and throws the rest away.
    """

    def rule(used_outputs: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        eqn = rest[-1]
        is_kept = any(used_outputs) or (bool(eqn.effects) and not _asked_by_a_library())
        return [is_kept] * len(eqn.invars), eqn if is_kept else None

    partial_eval.dce_rules[primitive] = rule


def _asked_by_a_library() -> bool:
    called = ""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "jax" and called:
            return package != "gemsbok" and called == "dce_jaxpr"
        called = frame.f_code.co_name if package == "jax" else ""
    return False


def count_vmaps(eqn: JaxprEqn | None = None) -> int:
    """How many vmaps stand around an equation within its jaxpr, or around the running code.

    Only the name stack tells a vmap around a shard_map from one inside it.
    """
    names = eqn.source_info.name_stack if eqn else source_info_util.current_name_stack()
    return sum(type(e).__name__ == "Transform" and e.name == "vmap" for e in names.stack)
