"""An operation as it stands in a jaxpr, with what JAX's transformations have done to it.

A *lane* is one index of a vmap's axis: `vmap(f)` over 8 rows runs `f` in 8 lanes. A lane is *live*
if it would have reached this point in a Python loop over the rows. Not all do, because vmap runs
both arms of a cond in every lane, and goes on with a while loop until its last lane ends.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, unmapped_aval

from gemsbok._jaxpr import PyTree
from gemsbok.effects._core.operation import Arrays, FlatFunction, Operation

T = TypeVar("T")
Dims = Sequence[int | None]  # for each array, the axis that holds a vmap's lanes
Batched = tuple[Arrays, Dims]  # what a batching rule returns


@dataclass(frozen=True)
class Lanes:
    """One vmap around a call. A batched operand or result has its axis in front.

    Attributes:
        size: The number of lanes.
        batched_in: Whether each operand has the axis. The mask isn't listed: it always has.
        batched_out: Whether each result has the axis.
        axis_name: The vmap's `axis_name`, for collectives.
        mesh_axis: The explicit mesh axis over which the lanes are sharded, or None.
        loops_inside: How many scans stand between the vmap and the call.
    """

    size: int
    batched_in: tuple[bool, ...]
    batched_out: tuple[bool, ...]
    axis_name: Hashable
    mesh_axis: Hashable
    loops_inside: int


@dataclass(frozen=True)
class Derivative:
    """Marks a call as a tangent or cotangent map of its operation, which it doesn't perform.

    A grad inside a handler can't know the derivative of a result that the handler may replace.
    So it leaves such a call, and the handler later supplies the function to differentiate.
    """

    lift: Callable[[FlatFunction], FlatFunction]  # from the operation's function to this one
    out_types: tuple[ShapedArray, ...]


@dataclass(frozen=True, eq=False)
class EffectCall:
    """The one parameter of the effect primitive: an operation, and what has been done to it.

    `perform` makes a call with nothing but the operation. Each transformation between there and
    the handler binds a copy that records what it did. So the handler meets one equation with all
    the lanes in it, and can tell whether it is still free to replace the results.

    Attributes:
        operation: What the program asked for.
        in_types: The types of the operands, and then of the mask if there is one.
        lanes: One record for each vmap around the call, outermost first.
        skipped_vmaps: The vmaps that left a `shared` operation alone, and so aren't in `lanes`.
            Each is given by its depth, where 0 is the vmap nearest to the call. They are kept
            only to place a shard_map's axis among the others, in `lanes_among`.
        masked: Whether there is a mask, which is a last operand that says which lanes are live.
        watched: Whether a handler was waiting when the call was bound. JAX then keeps the
            equation even if its results are unused.
        differentiated: Whether a JVP rule has been applied to the call.
        in_custom_derivative: Whether it was performed inside a custom_jvp or a custom_vjp. This
            is looked for only if a handler may replace the results.
        relies_on_default: Whether a vmap or a grad has assumed the default results, by leaving
            one unbatched or by using the default's derivative. They then can't be replaced.
        loops_crossed: How many scans the vmap that is now being applied has passed through on
            its way to the call. The batching rule moves the count to `Lanes.loops_inside`.
        derivative: Set if the call computes a derivative of the operation.
        moves: One unique mark for each time that partial evaluation took the call out of a
            jaxpr, as grad does with what is the same in every step of a scan.
        echo_of: Set on an *echo*, which is a call without results that stays behind where a call
            was taken out. It holds that move's mark. If an echo stands in more scans than its
            call does, the call was hoisted out of a loop and would run too few times.
    """

    operation: Operation
    in_types: tuple[ShapedArray, ...]
    lanes: tuple[Lanes, ...] = ()
    skipped_vmaps: tuple[int, ...] = ()
    masked: bool = False
    watched: bool = False
    differentiated: bool = False
    in_custom_derivative: bool = False
    relies_on_default: bool = False
    loops_crossed: int = 0
    derivative: Derivative | None = None
    moves: frozenset[object] = frozenset()
    echo_of: object = None

    @property
    def is_performed(self) -> bool:
        """Whether this is the operation itself, and neither a derivative nor an echo of it."""
        return self.derivative is None and self.echo_of is None

    @property
    def lane_shape(self) -> tuple[int, ...]:
        return tuple(lanes.size for lanes in self.lanes)

    @property
    def out_types(self) -> list[ShapedArray]:
        """The types of the call's results, with the lane axes of those that are batched."""
        if self.echo_of is not None:
            return []
        types: list[Any] = list((self.derivative or self.operation).out_types)
        for lanes in reversed(self.lanes):
            types = [
                unmapped_aval(lanes.size, 0, aval, lanes.mesh_axis) if batched else aval
                for aval, batched in zip(types, lanes.batched_out, strict=True)
            ]
        return types

    def lanes_among(self, vmaps: int) -> int:
        """How many lane axes come from the outermost `vmaps` vmaps: all, unless it is `shared`."""
        inner = len(self.lanes) + len(self.skipped_vmaps) - vmaps
        return vmaps - sum(inside >= inner for inside in self.skipped_vmaps)

    @cached_property
    def body(self) -> ClosedJaxpr:
        """What the call computes when no handler takes it."""
        return jax.make_jaxpr(self.default)(*self.in_types)

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], T | None]:
        """The operation's own operands, and the mask of live lanes or None."""
        return (operands[:-1], operands[-1]) if self.masked else (operands, None)

    def default(self, *operands: Array) -> Arrays:
        """The call's results if no handler replaces them."""
        if self.is_performed and self.operation.is_identity:
            return operands[: len(self.operation.out_types)]
        return self.evaluate(self.operation.default, operands)

    def evaluate(self, function: FlatFunction, operands: Arrays) -> Arrays:
        """The call's results if the operation computes that function."""
        if self.echo_of is not None:
            return []
        lifted = self.derivative.lift(function) if self.derivative else function
        mapped = self.vmap(lambda *args: tuple(lifted(*args)), keep_unbatched=True)
        return mapped(*self.split(operands)[0])

    def vmap(
        self, function: Callable[..., PyTree], num_extra: int = 0, *, keep_unbatched: bool = False
    ) -> Callable[..., Any]:
        """Map a function of one lane's operands over all the call's lanes.

        It may take `num_extra` more arguments, which have every lane axis. So do its results,
        unless `keep_unbatched` asks for them to be batched just as the call's results are.
        """
        for lanes in reversed(self.lanes):
            in_axes = _axes(lanes.batched_in) + (0,) * num_extra
            out_axes = _axes(lanes.batched_out) if keep_unbatched else 0
            function = jax.vmap(function, in_axes, out_axes, lanes.axis_name, lanes.size)
        return function

    def __repr__(self) -> str:
        return self.operation.describe()


def _axes(batched: tuple[bool, ...]) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in batched)
