"""Keys for the caches of compiled code: two are equal only if the code computes the same."""

import dataclasses
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gemsbok._jaxpr import Fingerprinter, Location, Skeleton, Traced, has_library_rule, trace_rules
from gemsbok.effects._internal import EffectCall
from gemsbok.ppl._internal import (
    Constructor,
    DistributionBuilder,
    Draw,
    Placeholder,
    Site,
    Source,
    Template,
)

# Work that is kept for a program keeps its constants alive.
_MOST_KEPT_BYTES = 2**24
_PLAIN = bool | int | str | type | np.dtype | None


class Signature:
    """A large tuple that is hashed once."""

    def __init__(self, parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Signature) and self.parts == other.parts)


def of_code(jaxpr: ClosedJaxpr) -> Signature:
    """For code that won't be differentiated again."""
    return _interned(Signature(Fingerprinter().describe(jaxpr)))


@lru_cache(maxsize=64)
def _interned(signature: Signature) -> Signature:
    """A jit compares its static arguments at each call, which is quick for one object."""
    return signature


def of_program(jaxpr: ClosedJaxpr) -> Signature | None:
    """For a program with its sites and constants. None if it holds what can't be compared."""
    try:
        return Signature(_Program().describe(jaxpr))
    except _IncomparableError:
        return None


class _IncomparableError(Exception):
    """The program holds something whose identity and fields don't say what it computes."""


class _Program(Fingerprinter):
    """Fingerprints a program that still has its sites, and that will be differentiated.

    So a site counts by its fields, and a custom derivative by the code that its rule runs.
    """

    def __init__(self) -> None:
        self.bytes = self.rules_around = 0

    def describe(self, value: object) -> Hashable:
        if isinstance(value, Location):
            return str(value)
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, EffectCall) and not isinstance(value.operation, Site | Draw):
            raise _IncomparableError  # its Python body hasn't run yet
        if isinstance(value, Template):
            return self.template(value.template)
        if isinstance(value, EffectCall | Site | Draw | Skeleton | Traced):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return self.describe([type(value), *fields])
        if isinstance(value, Source | DistributionBuilder):
            return self.describe([type(value), vars(value)])
        return super().describe(value)

    def template(self, part: object) -> Hashable:
        if isinstance(part, Constructor):
            return part.cls, *((k, self.template(v)) for k, v in part.arguments.items())
        if isinstance(part, list | tuple) and type(part) in (list, tuple):
            return tuple(map(self.template, part))
        if isinstance(part, Placeholder):
            return Placeholder
        if not isinstance(part, _PLAIN | float | np.ndarray | np.generic | jax.Array):
            raise _IncomparableError  # a user's object, which may have changed
        return self.describe(part)

    def array(self, value: Any) -> Hashable:
        if isinstance(value, jax.core.Tracer):  # which a site's operand replaces
            return jax.core.Tracer, jax.typeof(value)
        self.bytes += getattr(value, "nbytes", 0)
        is_split = isinstance(value, jax.Array) and len(value.sharding.device_set) > 1
        if is_split or self.bytes > _MOST_KEPT_BYTES:
            raise _IncomparableError
        is_placed = isinstance(value, jax.Array) and value.committed
        return super().array(value), is_placed and value.sharding

    def custom(self, eqn: JaxprEqn, body: ClosedJaxpr) -> Hashable:
        if eqn.primitive.name != "custom_jvp_call" or not has_library_rule(eqn):
            raise _IncomparableError  # its rule is Python that runs later, on what may have changed
        if self.rules_around == 2:  # no method takes a third derivative
            return self.describe(body)
        if (derivative := trace_rules(eqn.primitive, eqn.params, body)) is None:
            raise _IncomparableError
        self.rules_around += 1
        parts = self.describe(derivative)
        self.rules_around -= 1
        return self.describe(body), parts
