"""Tag intermediate values."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gemsbok._errors import suggest
from gemsbok._jaxpr import Location, PyTree, Skeleton, is_in_unrolled_reverse_scan, is_key
from gemsbok.effects._internal import (
    Arrays,
    Operation,
    SlotLayout,
    active_handlers,
    check_hashable,
    perform,
    show,
)

T = TypeVar("T")

LAYOUTS = {"strict": SlotLayout.ONCE, "append": SlotLayout.APPEND, "clobber": SlotLayout.LAST}


@dataclass(frozen=True)
class Tag:
    """The kind of the sows that have one tag."""

    value: Hashable


@dataclass(frozen=True, eq=False, kw_only=True)
class Sow(Operation):
    """One sow, which returns its value unless a harvest plants another.

    Its operands are the value's arrays, their defaults if any, the predicate if any, and last the
    arrays of `key=`, which nothing reads.
    """

    mode: str
    skeleton: Skeleton
    has_default: bool
    has_predicate: bool

    is_identity = True
    is_scoped = True

    def unpack(self, operands: Arrays) -> tuple[list[Array], list[Array] | None, Any]:
        """The value's arrays, their defaults or None, and the predicate or None."""
        size = len(self.out_types)
        defaults = list(operands[size : 2 * size]) if self.has_default else None
        predicate = operands[size * (1 + self.has_default)] if self.has_predicate else None
        return list(operands[:size]), defaults, predicate

    def describe(self) -> str:
        return f"the sow {show(self.path)}"


def sow(
    value: T,
    *,
    tag: Hashable,
    name: Hashable,
    mode: Literal["strict", "append", "clobber"] = "strict",
    key: PyTree = None,
    default: PyTree = None,
) -> T:
    """Name a value, so that `reap` can collect it and `plant` can replace it.

    It returns the value, and costs nothing in a compiled program that doesn't harvest it.

    Args:
        value: A pytree. Leaves that aren't arrays pass through.
        tag: Any hashable. A harvest sees only the sows with its tag.
        name: Any hashable: the value's key in the dicts of reaps and plants.
        mode: What a second sow of the name does. "strict" refuses it, "append" stacks them all
            on a new leading axis, and "clobber" keeps the last.
        key: Any arrays for the sow to depend on. Under grad, passing a scan's carry or item
            keeps a value that never changes from being moved out of the loop.
        default: What is reaped where the sow didn't run: one scalar, or a pytree like the value.
            It is NaN for floats if not given.
    """
    return perform_sow(value, tag, name, mode, default=default, key=key)


def sow_cond(
    value: T, pred: ArrayLike, *, tag: Hashable, name: Hashable, default: PyTree = None
) -> T:
    """Sow a value only where the scalar `pred` holds. The last such value is kept.

    A plant replaces the value only where `pred` holds. If it never does, `default` is reaped.
    """
    return perform_sow(value, tag, name, "clobber", default=default, pred=jnp.asarray(pred, bool))


def perform_sow(
    value: PyTree,
    tag: Hashable,
    name: Hashable,
    mode: str,
    *,
    default: PyTree = None,
    pred: Array | None = None,
    key: PyTree = None,
    shared: bool = False,
) -> Any:
    """Check a sow of any sort, and use it."""
    check_hashable(tag=tag, name=name)
    if not isinstance(mode, str) or mode not in LAYOUTS:
        raise ValueError(
            f"The sow {name!r} has the unknown mode {mode!r}. {suggest(mode, LAYOUTS)}"
        )
    if pred is not None and pred.shape != ():
        raise ValueError(
            f"The sow {name!r} needs a scalar predicate, but got shape {pred.shape}. "
            "Reduce it with jnp.any or jnp.all, or vmap the call."
        )
    if mode == "append" and Tag(tag) in active_handlers().watched and is_in_unrolled_reverse_scan():
        raise NotImplementedError(
            f"The sow {name!r} at {Location.here()} is appended to in a reversed scan, whose rows "
            "would be in the opposite order under jax.disable_jit. Harvest with jit enabled."
        )
    arrays, skeleton = Skeleton.partition(value)
    operands = list(arrays)
    if default is not None:
        operands += _defaults(default, value, name)
    if pred is not None:
        operands.append(pred)
    operation = Sow(
        location=Location.here(),
        kind=Tag(tag),
        name=name,
        shared=shared,
        out_types=tuple(map(jax.typeof, arrays)),
        mode=mode,
        skeleton=skeleton,
        has_default=default is not None,
        has_predicate=pred is not None,
    )
    return skeleton.combine(perform(operation, operands + Skeleton.partition(key)[0]))


def _defaults(default: PyTree, value: PyTree, name: Hashable) -> list[Array]:
    arrays, skeleton = Skeleton.partition(value)
    try:
        spread = skeleton.tree.flatten_up_to(jax.tree.broadcast(default, value))
        wanted = [d for d, other in zip(spread, skeleton.others, strict=True) if other is None]
        return [
            jnp.broadcast_to(d if is_key(x) else jnp.asarray(d, jnp.result_type(x)), jnp.shape(x))
            for d, x in zip(wanted, arrays, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The default of the sow {name!r} doesn't fit its value. Give one scalar, or a "
            f"pytree with the value's structure and shapes. ({error})"
        ) from None
