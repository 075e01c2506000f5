"""Notice when a Python integer in a handler's state outgrows JAX's integers.

Python's integers have no limit, but inside a loop, a branch or a jit the state is an array, and a
sum that is too large wraps round. So the rules' arithmetic on such a counter is followed, and a
flag that says whether it has wrapped travels beside the state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive

from gemsbok import _jaxpr
from gemsbok._jaxpr import Location, Params, PyTree, Scan, While, is_key
from gemsbok.effects._core.operation import Arrays

Rule = Callable[..., Any]
_Flags = dict[int, tuple[object, Any]]

# What each operation that can wrap gives in floats, which don't.
_IN_FLOATS: dict[str, Callable[..., Any]] = {
    "abs": lambda x, **_: abs(x),
    "add": lambda x, y, **_: x + y,
    "integer_pow": lambda x, y, **_: x**y,
    "mul": lambda x, y, **_: x * y,
    "neg": lambda x, **_: -x,
    "shift_left": lambda x, y, **_: x * 2**y,
    "square": lambda x, **_: x * x,
    "sub": lambda x, y, **_: x - y,
}


class Counting(NamedTuple):
    """A handler's state, and whether an integer in it has wrapped."""

    state: PyTree
    has_wrapped: Array | bool = False

    def checked(self) -> PyTree:
        """The state, unless it is known to be wrong."""
        if not isinstance(self.has_wrapped, jax.core.Tracer) and self.has_wrapped:
            raise OverflowError(
                f"A Python integer in the state of the handler at {Location.here()} grew too "
                f"large for {jnp.result_type(int)}, which holds it inside JAX's loops, branches "
                "and jits. Count in a float, or turn on jax_enable_x64."
            )
        return self.state


def needs_counting(state: PyTree) -> bool:
    """Whether the state holds a Python integer, and its last value will be known."""
    has_counter = any(type(leaf) is int for leaf in jax.tree.leaves(state))
    return has_counter and not isinstance(lax.full((), 0), jax.core.Tracer)


def counting(rule: Rule) -> Rule:
    """A rule of a state, as a rule of a `Counting`."""

    def counted(before: Counting, /, *args: object, **kwargs: object) -> Any:
        wraps = _Wraps(jax.tree.leaves(before.state))
        returned = wraps.follow(lambda: rule(before.state, *args, **kwargs))
        if not (isinstance(returned, tuple) and len(returned) == 2):
            return returned  # the handler says what is wrong with it
        out, state = returned
        return out, Counting(state, before.has_wrapped | wraps.any_of(jax.tree.leaves(state)))

    return counted


def _is_counter(value: object) -> bool:
    """Only a weakly typed integer stands for a Python one. An int32 wraps in Python too."""
    return isinstance(value, jax.Array) and _is_integer(value) and jax.typeof(value).weak_type


def _is_integer(value: object) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jnp.integer)


class _Wraps:
    """For each integer that a rule computes from a counter, whether it wrapped on the way."""

    def __init__(self, inputs: Sequence[object]) -> None:
        # Each value is kept beside its flag, so that its id stays its own.
        self._flags: _Flags = {id(x): (x, False) for x in filter(_is_counter, inputs)}

    def note(self, value: object, flag: Array | bool) -> None:
        self._flags[id(value)] = value, flag

    def any_of(self, values: Sequence[object]) -> Any:
        flags = (self._flags[id(value)][1] for value in values if id(value) in self._flags)
        return _jaxpr.union(flags)

    def follow(self, function: Callable[[], PyTree]) -> Any:
        if not self._flags:
            return function()
        return _jaxpr.intercept(function, self._step, lambda jaxpr, args: _jaxpr.run(jaxpr, *args))

    def _step(self, primitive: Primitive, args: Arrays, params: Params) -> Any:
        if not any(id(arg) in self._flags for arg in args):
            return _jaxpr.bind(primitive, args, params)
        name = primitive.name
        if name in ("jit", "cond", "scan", "while") and not any(map(is_key, args)):
            with _jaxpr.own_settings():
                if (out := self._enter(primitive, args, params)) is not None:
                    return out
        out = _jaxpr.bind(primitive, args, params)
        for value in filter(_is_counter, out):
            with _jaxpr.own_settings():
                self.note(value, self._flag(name, args, params, value))
        return out

    def _flag(self, name: str, args: Arrays, params: Params, value: Array) -> Any:
        if name == "select_n" and not jnp.ndim(args[0]):
            return lax.select_n(args[0], *(jnp.asarray(self.any_of([x])) for x in args[1:]))
        if name not in _IN_FLOATS:
            return self.any_of(args)
        exact = _IN_FLOATS[name](*(jnp.asarray(x).astype(jnp.float32) for x in args), **params)
        # A wrap moves the result by the integers' whole range, and rounding by far less.
        is_far = jnp.abs(exact - value.astype(jnp.float32)) > float(jnp.iinfo(value.dtype).max)
        return self.any_of(args) | is_far.any()

    def _enter(self, primitive: Primitive, args: Arrays, params: Params) -> Any:
        """The results of a call, a branch or a loop, with the flags followed through it."""
        if primitive.name == "jit":
            body = params["jaxpr"]
            if not any(map(_is_integer, body.out_avals)):
                return None
            return self.follow(lambda: _jaxpr.run(body, *args))
        if primitive.name == "cond":
            arms = [lambda arm=arm: self._flagged(arm, args[1:]) for arm in params["branches"]]
            out, flag = lax.switch(args[0], arms)
        elif primitive.name == "scan":
            out, flag = self._scan(Scan.of(params), args)
        elif not (loop := While.of(params)).has_one_test:
            return None
        else:
            out, flag = self._while(loop, args)
        for value in filter(_is_counter, out):
            self.note(value, flag | self.any_of(args))
        return out

    def _flagged(self, body: ClosedJaxpr, args: Arrays) -> tuple[list[Array], PyTree]:
        inner = _Wraps(args)
        out = inner.follow(lambda: _jaxpr.run(body, *args))
        return out, jnp.asarray(inner.any_of(out))

    def _scan(self, scan: Scan, args: Arrays) -> tuple[list[Array], PyTree]:
        consts, init, xs = scan.split_inputs(args)

        def step(carry: Arrays, x: Arrays) -> tuple[Any, Any]:
            out, flag = self._flagged(scan.body, [*consts, *carry, *x])
            carry, ys = scan.split_outputs(out)
            return carry, (ys, flag)

        carry, (ys, flags) = scan.loop(step, init, xs)
        return [*carry, *ys], flags.any()

    def _while(self, loop: While, args: Arrays) -> tuple[list[Array], PyTree]:
        for_test, for_body, init = loop.split_inputs(args)

        def step(state: PyTree) -> Any:
            carry, flag = self._flagged(loop.body, [*for_body, *state[0]])
            return carry, flag | state[1]

        start = init, False
        return lax.while_loop(lambda s: _jaxpr.run(loop.test, *for_test, *s[0])[0], step, start)
