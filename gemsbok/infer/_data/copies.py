"""Copy whatever a fit keeps, so that no later change to a user's array can reach it.

A JAX array isn't safe as it stands: on a CPU it may share the memory of the NumPy array that it
was made from, and nothing tells whether it does.
"""

import copy
import operator
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.typing import ArrayLike

from gemsbok._jaxpr import Location, is_key, primal_jaxpr, with_consts

T = TypeVar("T")

# The copies that are alive, by identity, so that none is copied again.
_COPIES: WeakValueDictionary[int, jax.Array] = WeakValueDictionary()


def on_device(array: ArrayLike) -> jax.Array:
    """A JAX array that shares no memory with a NumPy array of the user's."""
    if isinstance(array, jax.core.Tracer) or id(array) in _COPIES:
        return cast(jax.Array, array)
    with jax.ensure_compile_time_eval():
        if isinstance(array, jax.Array):
            made = _unshared(array)
        else:
            made = jax.device_put(array if isinstance(array, int | float) else np.array(array))
    _COPIES[id(made)] = made
    return made


def _unshared(array: jax.Array) -> jax.Array:
    # JAX's own copies are made in the background, where a change could still overtake them.
    if is_key(array) or array.weak_type or next(iter(array.devices())).platform != "cpu":
        return array
    if not array.committed:
        return jax.device_put(np.array(array))
    shards = [jax.device_put(np.array(s.data), s.device) for s in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


class Copier:
    """Gives traced code its own copy of every constant: in bodies, distributions and simulators.

    Attributes:
        met_own_slopes: Whether it has met a stop_gradient or a user's custom derivative.
        met_objects: Whether it has met a user's object that holds Python code, such as a
            distribution of their own. That can't be copied, so it must be run before it changes.
    """

    def __init__(self) -> None:
        self.met_own_slopes = self.met_objects = False
        self._done: dict[int, tuple[Any, Any]] = {}  # the original is kept, to keep its id taken

    def __call__(self, value: T) -> T:
        """The copy. A part that holds no array stays the same object, which JAX's caches know."""
        if value is None or isinstance(value, str | int | float | type | Location):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, self._copy(value)
        return self._done[id(value)][1]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return value
        if isinstance(value, jax.Ref):
            raise NotImplementedError(
                f"A simulator or distribution reads a ref of type {jax.typeof(value)} from outside "
                "the model, which may change during the fit. Read it before the site, with "
                "ref[...], and use that value."
            )
        if isinstance(value, jax.Array):
            return on_device(value)
        if isinstance(value, np.ndarray):
            # While JAX's cast of an array is alive JAX reuses it, so that cast must go too.
            return value if getattr(value, "weak_type", False) else np.array(value)
        if isinstance(value, Literal):
            return value if (val := self(value.val)) is value.val else Literal(val, value.aval)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._jaxpr(value)
        if isinstance(value, list | tuple):
            if all(self(item) is item for item in value):
                return value
            return getattr(value, "_make", type(value))(map(self, value))
        if isinstance(value, dict):
            if all(self(item) is item for item in value.values()):
                return value
            return {name: self(item) for name, item in value.items()}
        if hasattr(value, "log_prob") and hasattr(value, "event_shape") and not _is_ours(value):
            self.met_objects = True
        elif _is_ours(value) and (fields := self(vars(value))) is not vars(value):
            value = copy.copy(value)
            vars(value).update(fields)
        return value

    def _jaxpr(self, body: Jaxpr | ClosedJaxpr) -> Any:
        code = body.jaxpr if isinstance(body, ClosedJaxpr) else body
        eqns, outvars = list(map(self._equation, code.eqns)), self(code.outvars)
        is_same = outvars is code.outvars and all(map(operator.is_, eqns, code.eqns))
        new = code if is_same else code.replace(eqns=eqns, outvars=outvars)
        if not isinstance(body, ClosedJaxpr):
            return new
        self.met_own_slopes |= primal_jaxpr(body) is not body
        if is_same and not body.consts:
            return body
        return with_consts(ClosedJaxpr(new, body.consts), self(list(body.consts)))

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        invars, params = self(eqn.invars), self(eqn.params)
        if invars is eqn.invars and params is eqn.params:
            return eqn
        return eqn.replace(invars=invars, params=params)


def _is_ours(value: object) -> bool:
    """Whether it is one of Gemsbok's records. Our subclasses of TFP's classes aren't."""
    is_record = hasattr(value, "__dict__") and not hasattr(value, "tfp_class")
    return is_record and type(value).__module__.startswith("gemsbok.")
