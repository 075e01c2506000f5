"""An operation as it stands in a jaxpr, with what JAX's transformations have done to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, unmapped_aval

from gemsbok.effects._core.operation import FlatFunction, Operation


@dataclass(frozen=True)
class Lanes:
    """One vmap around a call. A batched operand or result has its axis in front."""

    size: int
    batched_in: tuple[bool, ...]
    batched_out: tuple[bool, ...]
    axis_name: Any
    mesh_axis: Any
    loops_inside: int  # the scans that stand between the vmap and the call


@dataclass(frozen=True)
class Derivative:
    """Marks a call as a tangent or cotangent map of its operation, which it doesn't perform."""

    lift: Callable[[FlatFunction], FlatFunction]  # from the operation's function to this one
    out_types: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class EffectCall:
    """The one parameter of the effect primitive."""

    operation: Operation
    in_types: tuple[Any, ...]  # of the operands, the mask among them
    lanes: tuple[Lanes, ...] = ()  # outermost first
    idle: tuple[int, ...] = ()  # for each vmap that gave it no lanes, the vmaps inside that one
    masked: bool = False  # the last operand says which lanes are live
    watched: bool = False  # a handler is waiting for it
    differentiated: bool = False
    in_custom_derivative: bool = False  # seen only where a handler may replace it
    settled: bool = False  # a vmap or a derivative has relied on the default results
    loops_crossed: int = 0  # scans that the vmap now being applied has passed through
    derivative: Derivative | None = None
    moves: frozenset[object] = frozenset()  # one mark for each time partial evaluation moved it
    echo_of: object = None  # set on what such a move leaves behind

    @property
    def is_performed(self) -> bool:
        return self.derivative is None and self.echo_of is None

    @property
    def lane_shape(self) -> tuple[int, ...]:
        return tuple(lanes.size for lanes in self.lanes)

    @property
    def out_types(self) -> list[Any]:
        if self.echo_of is not None:
            return []
        types = list((self.derivative or self.operation).out_types)
        for lanes in reversed(self.lanes):
            types = [
                unmapped_aval(lanes.size, 0, aval, lanes.mesh_axis) if batched else aval
                for aval, batched in zip(types, lanes.batched_out, strict=True)
            ]
        return types

    def lanes_among(self, vmaps: int) -> int:
        """How many of that many outermost vmaps gave the call lanes."""
        inner = len(self.lanes) + len(self.idle) - vmaps
        return vmaps - sum(inside >= inner for inside in self.idle)

    @cached_property
    def body(self) -> ClosedJaxpr:
        """What the call computes when no handler takes it."""
        return jax.make_jaxpr(self.default)(*self.in_types)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """The operation's own operands, and the mask of live lanes or None."""
        return (operands[:-1], operands[-1]) if self.masked else (operands, None)

    def default(self, *operands: Any) -> Sequence[Any]:
        if self.is_performed and self.operation.is_identity:
            return operands[: len(self.operation.out_types)]
        return self.evaluate(self.operation.default, operands)

    def evaluate(self, function: FlatFunction, operands: Sequence[Any]) -> Sequence[Any]:
        """The call's results if the operation computes that function."""
        if self.echo_of is not None:
            return []
        lifted = self.derivative.lift(function) if self.derivative else function

        def flat(*args: Any) -> tuple[Any, ...]:
            return tuple(lifted(*args))

        return self.vmap(flat, keep_unbatched=True)(*self.split(operands)[0])

    def vmap(
        self, function: Callable[..., Any], num_extra: int = 0, *, keep_unbatched: bool = False
    ) -> Callable[..., Any]:
        """Map a function of one lane's operands, and of extras that have every lane axis."""
        for lanes in reversed(self.lanes):
            in_axes = _axes(lanes.batched_in) + (0,) * num_extra
            out_axes = _axes(lanes.batched_out) if keep_unbatched else 0
            function = jax.vmap(function, in_axes, out_axes, lanes.axis_name, lanes.size)
        return function

    def __repr__(self) -> str:
        return self.operation.describe()


def _axes(batched: tuple[bool, ...]) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in batched)
