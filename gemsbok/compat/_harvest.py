"""Gemsbok's harvest, with Oryx's rules for what it takes, drops and lets pass."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive

from gemsbok._jaxpr import Params, PyTree, zeros_of
from gemsbok.effects import _internal as effects
from gemsbok.effects._internal import Arrays, HandlerResult, Operation, Path, Request, SlotLayout
from gemsbok.harvest._internal import Harvester, HarvestRun, Selection, Sow, Tag, plant_arrays
from gemsbok.ppl._internal import RandomSite

RANDOM_VARIABLE = "random_variable"

Names = Iterable[Hashable]


@dataclass(frozen=True)
class Settings(Selection):
    """The lists hold single names. What they leave out is dropped, and reaches no outer harvest."""

    exclusive: bool
    reaps: bool

    @classmethod
    def of(
        cls, tag: Hashable, allowlist: Names | None, blocklist: Names, exclusive: bool, reaps: bool
    ) -> "Settings":
        effects.check_hashable(tag=tag)
        allowed = None if allowlist is None else frozenset(as_list(allowlist))
        return cls(Tag(tag), allowed, frozenset(as_list(blocklist)), exclusive, reaps)

    def admits(self, path: Path) -> bool:
        # Oryx reaps a scope as one more sow, so an allowlist must hold its name too.
        needed = path if self.reaps else path[-1:]
        allowed = self.allowlist is None or self.allowlist.issuperset(needed)
        return allowed and self.blocklist.isdisjoint(path)


def as_list(names: Names) -> list[Any]:
    return [names] if isinstance(names, str) else list(names)


def run_harvest(
    function: Callable[[], PyTree], settings: Settings, plants: Mapping[Any, PyTree]
) -> tuple[Any, HarvestRun]:
    """The function's result, and the run, which holds the reaps."""
    if not isinstance(plants, Mapping):
        raise TypeError(
            f"The first argument must be a dict of plants, but got {type(plants).__name__}."
        )
    planted = frozenset(path for path, _ in effects.entries(plants) if settings.admits(path))
    run = _LenientRun(_LenientHarvester(settings, planted, settings.reaps), plants)
    return run.call(function), run


def without_variables(f: Callable[..., PyTree]) -> Callable[..., Any]:
    """Hide the names of a function's random variables from every harvest outside."""
    nothing = Settings.of(RANDOM_VARIABLE, (), (), exclusive=False, reaps=False)

    def hidden(*args: object, **kwargs: object) -> Any:
        if nothing.tag not in effects.active_handlers().watched:
            return f(*args, **kwargs)
        return run_harvest(lambda: f(*args, **kwargs), nothing, {})[0]

    return hidden


@dataclass(frozen=True)
class _LenientHarvester(Harvester):
    selection: Settings

    def sees(self, operation: Operation) -> bool:
        if isinstance(operation, RandomSite):
            # A random variable is also a site, which must lose its name along with the sow.
            return operation.shared and self.selection.tag.value == RANDOM_VARIABLE
        return super().sees(operation) or (self.selection.exclusive and isinstance(operation, Sow))

    def takes(self, operation: Sow) -> bool:
        if isinstance(operation, Sow) and operation.kind != self.selection.tag:
            return True
        return super().takes(operation) or not self.selection.admits(operation.path)

    def _drops(self, operation: Sow) -> bool:
        return operation.kind != self.selection.tag or not self.selection.admits(operation.path)

    def slot(self, operation: Sow) -> effects.Slot | None:
        if self._drops(operation) or (slot := super().slot(operation)) is None:
            return None
        return slot._replace(layout=SlotLayout.AXES) if slot.layout is SlotLayout.APPEND else slot

    def apply(self, request: Request[Sow]) -> HandlerResult:
        return HandlerResult() if self._drops(request.operation) else super().apply(request)

    def stand_in(self, operation: Sow, state: PyTree) -> effects.FlatFunction:
        return operation.default if self._drops(operation) else super().stand_in(operation, state)

    def advice(self, problem: str, operation: Sow) -> str:
        if problem == "twice":
            return (
                'Give each its own name or scope, or use mode="clobber". To stack appended sows '
                "that aren't steps of a scan, use gemsbok.harvest.reap."
            )
        if problem == "scan" and operation.kind == Tag(RANDOM_VARIABLE):
            return "Name the scan's result, or use gemsbok.ppl, whose sites may stand in a scan."
        return super().advice(problem, operation)


class _LenientRun(HarvestRun):
    """Never checks that the plants were used, and fills in zeros for a sow that didn't run."""

    _in_jaxpr = False
    _is_untyped = False  # nothing has been traced with the type of the sow at hand

    def run(self, body: ClosedJaxpr, args: Arrays) -> list[Array]:
        outside, self._in_jaxpr = self._in_jaxpr, True
        try:
            return super().run(body, args)
        finally:
            self._in_jaxpr = outside

    def step(self, primitive: Primitive, args: Arrays, params: Params, vmaps: int) -> Arrays:
        self._is_untyped = primitive is effects.effect_p and not self._in_jaxpr
        return super().step(primitive, args, params, vmaps)

    def read(self, name: Hashable, summary: effects.Summary) -> PyTree:
        try:
            return super().read(name, summary)
        except ValueError:
            use = summary.uses[name]
            if not self._is_untyped or use.axes or use.call.differentiated or not use.certain:
                raise
            return plant_arrays(self.plants[name], use)

    def reaps(self) -> dict[Hashable, PyTree]:
        for path, written in self.writes.items():
            if written.fallback is None and not self.done.uses[path].runs_in_every_lane:
                zeros = [zeros_of(jax.typeof(x)) for x in written.value]
                self.writes[path] = written._replace(fallback=zeros)
        return super().reaps()
