"""What is known about a graph's values: before it runs, and while a value is scored."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import jax
from jax import Array

from gemsbok._analysis import StaticInfo
from gemsbok._jaxpr import Value, evaluate
from gemsbok.ppl._density.rounding import Slack, tolerance_of

T = TypeVar("T")


class Env:
    """The arrays that are given for some values. Others are computed from them when asked for.

    `errors` bounds the rounding in those given arrays that an inverse has recovered.
    """

    def __init__(
        self, given: Mapping[Value, Array], errors: Mapping[Value, Array] | None = None
    ) -> None:
        self._given, self.errors = given, errors or {}
        self._computed = dict(given)

    def __getitem__(self, value: Value) -> Array:
        return evaluate([value], self._computed)[0]

    def with_(self, values: Iterable[Value] = (), arrays: Iterable[Array] = ()) -> "Env":
        """An env that knows more. It has computed nothing yet, so it is safe in another trace."""
        return Env({**self._given, **dict(zip(values, arrays, strict=True))}, self.errors)

    def with_error(self, value: Value, error: Array) -> "Env":
        return Env(self._given, {**self.errors, value: error})

    def without(self, values: Sequence[Value]) -> "Env":
        return Env({v: x for v, x in self._given.items() if v not in values}, self.errors)

    def assign(self, values: Iterable[Value], arrays: Iterable[Array]) -> None:
        """Use these arrays for values that haven't been computed yet."""
        self._computed.update(zip(values, arrays, strict=True))

    def tolerance(self, value: Value) -> Slack:
        """How far rounding may put another run's result from this one's."""
        return tolerance_of(value, self.__getitem__, self._given, self.errors)


@dataclass(eq=False)
class Context:
    """What is known about one graph before it runs."""

    info: StaticInfo = field(default_factory=StaticInfo)
    open: set[Value] = field(default_factory=set)  # computed from the graph's inputs or its draws
    discrete: set[Value] = field(default_factory=set)  # drawn from a law that has atoms

    def probe(self, inputs: Iterable[Value], function: Callable[..., T], *types: object) -> T:
        """Trace `function(env, *arrays)` for what it raises or works out, and compute nothing."""
        unknown, found = [value for value in inputs if value in self.open], []

        def traced(arrays: list[Array], *rest: object) -> None:
            found.append(function(Env(dict(zip(unknown, arrays, strict=True))), *rest))

        jax.make_jaxpr(traced)([value.aval for value in unknown], *types)
        return found[0]
