"""Make new programs from old: fix sites, hide them, or take them as arguments."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array, lax

from gemsbok._jaxpr import Location, PyTree, is_inexact, vary, varying_axes
from gemsbok.effects._internal import (
    EffectCall,
    Handler,
    HandlerResult,
    HandlerRun,
    Operation,
    Path,
    Request,
    active_handlers,
    bind_call,
    nested,
    show,
    suggest_path,
)
from gemsbok.ppl._sites.draws import Draw, typed_key
from gemsbok.ppl._sites.handler import SiteHandler, SiteRun, paths_of
from gemsbok.ppl._sites.operations import FactorSite, Site

P = ParamSpec("P")
T = TypeVar("T")
Program = Callable[..., Any]
Names = Hashable | Iterable[Hashable]


@dataclass(frozen=True)
class _Intervener(SiteHandler):
    """Gives a site the value that it reads, so that no handler outside sees the site."""

    def takes(self, operation: Site) -> bool:
        return operation.path in self.given and not isinstance(operation, FactorSite)

    def apply(self, request: Request[Site]) -> HandlerResult:
        pairs = list(zip(request.read, request.operation.out_types, strict=True))
        if any(is_inexact(x) and not is_inexact(aval) for x, aval in pairs):
            raise ValueError(
                f"{request.operation} has an integer or boolean dtype, but the value given for it "
                "holds floats. Cast the value first, as with .astype(int)."
            )
        return HandlerResult([vary(x.astype(aval.dtype), varying_axes(aval)) for x, aval in pairs])


def intervene(
    program: Program, values: Mapping[Any, PyTree] | None = None, /, **named: PyTree
) -> Program:
    """Fix sites at values. They are no longer random, and leave the density.

    Give the values as keywords, or as a dict for names that aren't identifiers or are in scopes.
    """
    fixed = {**(values or {}), **named}
    handler = _Intervener(paths_of(fixed))
    return lambda *args, **kwargs: SiteRun(handler, fixed).call(lambda: program(*args, **kwargs))


def conditional(program: Program, names: Names) -> Program:
    """Take the values of some sites as further arguments, after the program's own."""
    paths = as_paths(names)

    def conditioned(key: Array, /, *args: object, **kwargs: object) -> Any:
        split = len(args) - len(paths)
        if split < 0:
            raise TypeError(f"Expected a value for each of {', '.join(map(show, paths))}.")
        values = nested(dict(zip(paths, args[split:], strict=True)))
        return intervene(program, values)(key, *args[:split], **kwargs)

    return conditioned


@dataclass(frozen=True)
class _Blocker(SiteHandler):
    """Lets sites take their default values, so that no handler outside sees them."""

    hidden: frozenset[Path] | None = None  # None hides every site

    def takes(self, operation: Site) -> bool:
        return self.hidden is None or covers(self.hidden, operation.path)

    def slot(self, operation: Site) -> None:
        return None

    def apply(self, request: Request[Site]) -> HandlerResult:
        is_dropped = self.hidden is not None and isinstance(request.operation, FactorSite)
        return HandlerResult([], is_default=True) if is_dropped else HandlerResult()


def block(program: Program, names: Names) -> Program:
    """Take the names off some sites, or off all in some scopes. Their draws still happen."""
    paths = as_paths(names)
    handler = _Blocker(hidden=frozenset(paths))
    return transformed(program, lambda: SiteRun(handler), paths)


def transformed(
    f: Callable[P, T], new_run: Callable[[], SiteRun], paths: Sequence[Path]
) -> Callable[P, T]:
    """A function that calls `f` in a new run each time, and checks that it has those sites."""

    def handled(*args: P.args, **kwargs: P.kwargs) -> T:
        run = new_run()
        out = run.call(lambda: f(*args, **kwargs))
        check_exist(paths, [site.path for site in run.sites])
        return out

    return handled


def without_names(function: Callable[[], T]) -> T:
    """Call a function so that no handler outside sees its sites."""
    is_watched = Site.kind in active_handlers().watched
    return HandlerRun(_Blocker()).call(function) if is_watched else function()


@dataclass(frozen=True)
class _Plate(Handler[Site | Draw]):
    """Marks each site and draw as one whose terms are summed over a named axis."""

    axis_name: Hashable

    is_pure = True
    is_relay = True

    def sees(self, operation: Operation) -> bool:
        return isinstance(operation, Site | Draw)

    def forward(
        self, call: EffectCall, operands: Sequence[Array], state: PyTree
    ) -> Sequence[Array]:
        draw = call.operation
        assert isinstance(draw, Site | Draw)
        plated = replace(draw, plates=(*draw.plates, self.axis_name))
        return bind_call(call, operands, operation=plated)


@dataclass(frozen=True, eq=False)
class NamedPlate:
    """A program whose draws are independent along a named axis."""

    program: Program
    axis_name: Hashable

    def __call__(self, key: Array, /, *args: object, **kwargs: object) -> Any:
        own = jax.random.fold_in(typed_key(key), lax.axis_index(self.axis_name))
        return HandlerRun(_Plate(self.axis_name)).call(lambda: self.program(own, *args, **kwargs))


def plate(program: Program, name: Hashable = None, *, size: int | None = None) -> Program:
    """Make independent copies of a program.

    With `size`, there are that many, and the result and each site get a leading axis. With
    `name`, there is one for each index of that named axis, of a vmap or a shard_map: they may
    share a key, and the log-density is summed over the axis.
    """
    if not callable(program):
        raise TypeError(
            f"plate at {Location.here()} takes a program, but got {program!r}. It is no `with` "
            "block: for n draws at a site, use tfd.Sample(distribution, n), or jax.vmap."
        )
    if type(name) is int and size is None:
        name, size = None, name
    if (name is None) == (size is None):
        raise TypeError("A plate takes either a size or the name of an axis.")
    if size is None:
        return NamedPlate(program, name)

    def copies(key: Array, /, *args: object, **kwargs: object) -> Any:
        keys = jax.random.split(typed_key(key), size)
        return jax.vmap(lambda own: program(own, *args, **kwargs))(keys)

    return copies


def as_paths(names: Names) -> list[Path]:
    """A list of names, or one. A tuple inside the list is scopes and then a name."""
    listed = names if isinstance(names, list | tuple | set | frozenset) else [names]
    return [name if isinstance(name, tuple) else (name,) for name in listed]


def covers(chosen: Iterable[Path], path: Path) -> bool:
    """Whether a path is one of the chosen, or lies in one that is a scope."""
    return any(path[: len(other)] == other for other in chosen)


def check_exist(wanted: Sequence[Path], met: Sequence[Path]) -> None:
    for path in wanted:
        if not any(covers([path], other) for other in met):
            raise ValueError(f"The program has no site {show(path)}. {suggest_path(path, met)}")
