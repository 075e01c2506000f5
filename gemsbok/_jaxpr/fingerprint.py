"""Compare jaxprs by their structure: the same operations, in the same order, on the same values."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from gemsbok._jaxpr.equations import CUSTOM_CALLS, Scan, bodies, call_body, closed, substituted
from gemsbok._jaxpr.types import is_key

_TYPES = type | jax.core.ShapedArray


class Fingerprinter:
    """Describes a jaxpr by nested tuples, which are equal only if the jaxprs compute the same.

    Variables are numbered in the order in which they appear, and arrays are hashed. A parameter
    that can't be hashed equals nothing. Derivatives are not compared. A subclass changes what
    counts as the same by overriding the method for that part.
    """

    def describe(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self.jaxpr(closed(value))
        if isinstance(value, tuple | list):
            return tuple(map(self.describe, value))
        is_array = hasattr(value, "shape") and hasattr(value, "item")
        if isinstance(value, float | complex) or (is_array and not isinstance(value, _TYPES)):
            return self.array(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return type(value), value

    def array(self, value: Any) -> Hashable:
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()

    def aval(self, aval: object) -> Hashable:
        return aval

    def params(self, eqn: JaxprEqn) -> Hashable:
        is_custom = eqn.primitive.name in CUSTOM_CALLS
        if is_custom and (body := call_body(eqn.primitive, eqn.params)) is not None:
            return self.custom(eqn, body)
        if eqn.primitive.name == "scan":  # JAX has several spellings for one layout of inputs
            return self.describe(list(vars(Scan.of(eqn.params)).values()))
        return self.describe(sorted(eqn.params.items()))

    def custom(self, eqn: JaxprEqn, body: ClosedJaxpr) -> Hashable:
        # The rule is a new function each time, and will never be called.
        return self.describe(body)

    def jaxpr(self, body: ClosedJaxpr) -> Hashable:
        numbers: dict[Var, int] = {}

        def atom(x: Var | Literal) -> Hashable:
            if isinstance(x, Literal):
                return self.describe(x.val), self.aval(x.aval)
            return numbers.setdefault(x, len(numbers)), self.aval(x.aval)

        def equation(eqn: JaxprEqn) -> Hashable:
            return eqn.primitive, self.params(eqn), *map(atom, [*eqn.invars, *eqn.outvars])

        inputs = tuple(map(atom, [*body.jaxpr.constvars, *body.jaxpr.invars]))
        equations = tuple(map(equation, body.eqns))
        return inputs, self.describe(body.consts), equations, tuple(map(atom, body.jaxpr.outvars))


class _Outline(Fingerprinter):
    """Leaves out parameters other than bodies, since they may hold a process's own objects."""

    def params(self, eqn: JaxprEqn) -> Hashable:
        return self.describe(list(bodies(eqn.params)))


def outline(jaxpr: ClosedJaxpr) -> str:
    """A fingerprint of the operations, types and numbers, which other processes can compare."""
    return repr(_Outline().describe(jaxpr))


class _WhileTracing(Fingerprinter):
    """For two jaxprs that are both alive, and that JAX may have cached under different meshes."""

    def aval(self, aval: object) -> Hashable:
        return getattr(aval, "shape", None), getattr(aval, "dtype", None)

    def describe(self, value: object) -> Hashable:
        is_opaque = isinstance(value, jax.core.Tracer | jax.Ref)
        if is_opaque or (isinstance(value, jax.Array) and is_key(value)):
            return id(value)  # its numbers can't be read inside a trace
        return super().describe(value)

    def params(self, eqn: JaxprEqn) -> Hashable:
        if "ctx_mesh" in eqn.params:
            eqn = eqn.replace(params={**eqn.params, "ctx_mesh": None})
        return super().params(eqn)


def is_same_jit(function: Callable[..., object], body: ClosedJaxpr) -> bool:
    """Whether a function of the body's inputs does nothing but call a jit with that body."""
    try:
        traced = jax.make_jaxpr(function)(*body.in_avals)
    except Exception:  # the body's inputs may be anything, and so may the complaint
        return False
    uncast = {eqn.outvars[0]: eqn.invars[0] for eqn in filter(_only_changes_weakness, traced.eqns)}
    for eqn in traced.eqns:
        is_last = eqn.primitive.name == "jit" and list(eqn.outvars) == list(traced.jaxpr.outvars)
        if is_last and substituted(eqn.invars, uncast) == list(traced.jaxpr.invars):
            own, describe = closed(eqn.params["jaxpr"]), _WhileTracing().describe
            return own is body or describe(own) == describe(body)
    return False


def _only_changes_weakness(eqn: JaxprEqn) -> bool:
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and getattr(eqn.invars[0].aval, "dtype", None) == eqn.params["new_dtype"]
