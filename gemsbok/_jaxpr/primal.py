"""Give a function the derivative of the values that it computes.

A log-determinant or a variance needs the true slope. A user's `custom_jvp`, `custom_vjp` or
`stop_gradient` may say anything, so they are taken out. The libraries' own rules are true, and
often more accurate than the derivative of their code, so they stay. So does the `custom_jvp` of a
solver, under a check: see `solver_rules`.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

from gemsbok._jaxpr.equations import EFFECT, call_body, closed, effect_call
from gemsbok._jaxpr.graph import Graph
from gemsbok._jaxpr.solver_rules import is_solver, with_checked_rule
from gemsbok._jaxpr.source import GEMSBOK_FOLDER, JAX_FOLDER
from gemsbok._jaxpr.tracing import Skeleton, trace
from gemsbok._jaxpr.types import PyTree

_CALL = primitives.closed_call_p
_TFP = f"{os.sep}tensorflow_probability{os.sep}"
# The rules in these files only call a user's.
_RELAYS = ("custom_derivatives.py", "custom_gradient.py", "api.py")

_CHANGES: WeakKeyDictionary[Jaxpr, dict[str, Any]] = WeakKeyDictionary()


def primal(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function of pytrees, whose derivative is the true slope of its code."""

    def with_true_slope(*args: PyTree) -> PyTree:
        arrays, skeleton = Skeleton.partition(args, lambda leaf: isinstance(leaf, jax.Array))
        traced = trace(lambda leaves: function(*skeleton.combine(leaves)), arrays)
        graph = Graph.of(primal_jaxpr(traced.jaxpr), lambda node: node.primitive is _CALL)
        return traced.out_tree.unflatten(graph(*arrays))

    return with_true_slope


def primal_jaxpr(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`primal`, for a jaxpr. One that has nothing to take out is returned as it is."""
    body = jaxpr.jaxpr
    if body not in _CHANGES:
        _CHANGES[body] = _changes(body)
    changes = _CHANGES[body]
    return ClosedJaxpr(body.replace(**changes), jaxpr.consts) if changes else jaxpr


def _changes(body: Jaxpr) -> dict[str, Any]:
    """The fields of a jaxpr that must be replaced."""
    stopped: dict[Var, Any] = {}

    def unstopped(atoms: Sequence[Var | Literal]) -> list[Any]:
        return [stopped.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    eqns = []
    for eqn in body.eqns:
        inputs = unstopped(eqn.invars)
        if eqn.primitive.name == "stop_gradient" and not _is_harmless_stop(eqn):
            stopped[eqn.outvars[0]] = inputs[0]
        else:
            eqns.append(_equation(eqn.replace(invars=inputs) if stopped else eqn))
    if not stopped and all(new is old for new, old in zip(eqns, body.eqns, strict=True)):
        return {}
    return {"eqns": eqns, "outvars": unstopped(body.outvars)}


def _equation(eqn: JaxprEqn) -> JaxprEqn:
    match eqn.primitive.name:
        case "custom_jvp_call" if has_library_rule(eqn):
            return eqn
        case "custom_jvp_call" if is_solver(closed(eqn.params["call_jaxpr"])):
            return _as_call(eqn, with_checked_rule(eqn))
        case "custom_jvp_call" | "custom_vjp_call":
            return _as_call(eqn, primal_jaxpr(closed(eqn.params["call_jaxpr"])))
        case "linear_call":
            return _as_call(eqn, primal_jaxpr(closed(eqn.params["callee"])))
        case name if name == EFFECT and (
            eqn.effects or effect_call(eqn.params).operation.is_identity
        ):
            return eqn  # its value is a handler's, or its operand
        case name if name in (EFFECT, "custom_vmap_call"):
            body = call_body(eqn.primitive, eqn.params)
            assert body is not None
            opened = primal_jaxpr(body)
            return eqn if opened is body else _as_call(eqn, opened)
    params = {key: _parameter(value) for key, value in eqn.params.items()}
    is_same = all(params[key] is value for key, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _parameter(value: object) -> object:
    if isinstance(value, ClosedJaxpr):
        return primal_jaxpr(value)
    if isinstance(value, Jaxpr):
        return primal_jaxpr(closed(value)).jaxpr
    if type(value) is tuple and value and isinstance(value[0], ClosedJaxpr):
        arms = tuple(map(primal_jaxpr, value))
        return value if all(new is old for new, old in zip(arms, value, strict=True)) else arms
    return value


def _as_call(eqn: JaxprEqn, body: ClosedJaxpr) -> JaxprEqn:
    return eqn.replace(primitive=_CALL, params={"call_jaxpr": body})


def has_library_rule(eqn: JaxprEqn) -> bool:
    """Whether a function and its rule were written together, in one file of a library.

    The function's file alone proves nothing: a user can give `jnp.round` a rule.
    """
    infos = (
        closed(eqn.params["call_jaxpr"]).jaxpr.debug_info,
        eqn.params["jvp_jaxpr_fun"].debug_info,
    )
    file, rule_file = (getattr(info, "func_filename", None) or "" for info in infos)
    is_library = file.startswith((JAX_FOLDER, GEMSBOK_FOLDER)) or _TFP in file
    return is_library and file == rule_file and Path(file).name not in _RELAYS


def _is_harmless_stop(eqn: JaxprEqn) -> bool:
    """Whether a stop_gradient is ours, or keeps NaN out of the arm that a vmapped cond discards.

    JAX's others, as in `logsumexp`, stop a term that cancels, so they can go with the user's.
    """
    traceback = eqn.source_info.traceback
    codes: Sequence[Any] = traceback.raw_frames()[0] if traceback else []
    for place, code in enumerate(codes[:-1]):
        if code.co_name == "stop_gradient":
            caller = codes[place + 1]
            return caller.co_filename.startswith(GEMSBOK_FOLDER) or _is_in_cond(caller)
        if not code.co_filename.startswith(JAX_FOLDER):
            break
        if _is_in_cond(code):  # a replayed cond lends its traceback to what its vmap rule binds
            return True
    return False


def _is_in_cond(code: CodeType) -> bool:
    return code.co_filename.startswith(JAX_FOLDER) and code.co_filename.endswith("conditionals.py")
