"""The handler that reaps and plants."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
from jax import Array, lax

from gemsbok._jaxpr import PyTree, select, user_stack_level
from gemsbok.effects._internal import (
    ActiveHandlers,
    FlatFunction,
    Handler,
    HandlerResult,
    Operation,
    Path,
    Request,
    Slot,
    Written,
)
from gemsbok.harvest._sow import LAYOUTS, Sow, Tag

_ADVICE = {
    "twice": 'Give each its own name or scope, or use mode="append" or mode="clobber".',
    "scan": 'Use mode="append" for every step\'s value, or mode="clobber" for the last.',
    "while": 'Its steps can\'t be counted ahead: use mode="clobber", sow_cond, or a scan.',
    "hoisted": "Pass the scan's carry or item as the sow's key=, or harvest inside the grad.",
}


@dataclass(frozen=True)
class Selection:
    """The sows that a harvest takes. The lists hold names, scopes or whole paths."""

    tag: Tag
    allowlist: frozenset[Hashable] | None
    blocklist: frozenset[Hashable]

    def admits(self, path: Path) -> bool:
        """Whether the lists let a sow through, given all its scopes and its name."""
        labels = {path, *path}
        allowed = self.allowlist is None or not self.allowlist.isdisjoint(labels)
        return allowed and self.blocklist.isdisjoint(labels)

    def covers(self, operation: Operation) -> bool:
        """Whether the lists may let a sow through, once more scopes are put around it."""
        if operation.kind != self.tag or not self.blocklist.isdisjoint(operation.path):
            return False
        paths = [entry for entry in self.allowlist or () if isinstance(entry, tuple)]
        return self.admits(operation.path) or any(path[-1:] == (operation.name,) for path in paths)

    def within(self, scope: Hashable) -> "Selection":
        if scope in self.blocklist:
            return Selection(self.tag, frozenset(), frozenset())
        is_allowed = self.allowlist is not None and scope in self.allowlist
        return Selection(self.tag, None, self.blocklist) if is_allowed else self


@dataclass(frozen=True)
class Harvester(Handler[Sow]):
    """The handler of sows. A planted sow returns what it reads, and any other writes its value.

    Without `reaps`, the sows that have no plant go on to the handlers outside.
    """

    selection: Selection
    planted: frozenset[Path] = frozenset()
    reaps: bool = True

    is_pure = True

    @cached_property
    def interest(self) -> ActiveHandlers:
        tag = self.selection.tag
        return ActiveHandlers(frozenset([tag]), frozenset((tag, path[-1]) for path in self.planted))

    def takes(self, operation: Sow) -> bool:
        wanted = self.reaps or operation.path in self.planted
        return wanted and self.selection.admits(operation.path)

    def slot(self, operation: Sow) -> Slot | None:
        return Slot(operation.path, LAYOUTS[operation.mode], operation.has_predicate)

    def apply(self, request: Request[Sow]) -> HandlerResult:
        read, live = request.read, request.live
        values, defaults, predicate = request.per_lane(lambda *lane: request.operation.unpack(lane))
        values = list(map(jnp.asarray, values))
        if read is not None:
            return HandlerResult(self.replace(values, read, predicate))
        ran = live if predicate is None else predicate if live is None else live & predicate
        return HandlerResult(written=Written(values, ran, defaults))

    def replace(
        self, values: list[Array], read: list[Array], predicate: Array | None
    ) -> list[Array]:
        """A planted sow's results: the plant, wherever the predicate of a `sow_cond` holds."""
        if predicate is None:
            return read
        return [select(predicate, new, old) for new, old in zip(read, values, strict=True)]

    def stand_in(self, operation: Sow, state: PyTree) -> FlatFunction:
        if operation.path not in self.planted:
            return operation.default

        def planted(*operands: Array) -> list[Array]:
            values, _, predicate = operation.unpack(operands)
            return self.replace(values, lax.stop_gradient(values), predicate)

        return planted

    def note_custom_derivative(self, operation: Sow) -> None:
        if operation.path in self.planted:
            warnings.warn(
                f"The plant for {operation} stands inside a function with a custom derivative. "
                "Its rule may not know of the plant, and then gradients are those of the function "
                "without it. Move the sow outside that function.",
                stacklevel=user_stack_level(),
            )

    def advice(self, problem: str, operation: Sow) -> str:
        return _ADVICE[problem]
