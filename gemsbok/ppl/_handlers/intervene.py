"""Make new programs from old: fix sites, hide them, repeat them, or weight their terms."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gemsbok._jaxpr import Location, PyTree, is_inexact, vary, varying_axes
from gemsbok.effects import _internal as effects
from gemsbok.effects._internal import HandlerResult, Operation, Path, Request, show
from gemsbok.ppl._sites.draws import Draw, typed_key
from gemsbok.ppl._sites.handler import SiteHandler, SiteRun, Values, paths_of
from gemsbok.ppl._sites.operations import DeterministicSite, FactorSite, Site

P = ParamSpec("P")
T = TypeVar("T")
Program = Callable[..., Any]
Names = Hashable | Iterable[Hashable]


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


def intervene(program: Program, values: Values | None = None, /, **named: PyTree) -> Program:
    """Fix sites at values. They are no longer random, and leave the density.

    Give the values as keywords, or as a dict for names that aren't identifiers or are in scopes.
    """
    fixed = {**(values or {}), **named}
    handler = _Intervener(paths_of(fixed))

    def intervened(*args: object, **kwargs: object) -> Any:
        is_watched = Intervention in effects.active_handlers().watched
        run = SiteRun(handler, _marked(fixed) if is_watched else fixed)
        return run.call(lambda: program(*args, **kwargs))

    return intervened


class Intervention(Operation):
    """Marks the value that a site was fixed at, for those who ask what depends on it."""

    is_identity = is_scoped = True

    def describe(self) -> str:
        return f"the intervention on {show(self.path)}"


def _marked(values: Values, scopes: Path = ()) -> Values:
    def mark(name: Hashable, leaf: PyTree) -> Array:
        x, here = jnp.asarray(leaf), Location.here()
        types = (jax.typeof(x),)
        marker = Intervention(
            kind=Intervention, location=here, out_types=types, name=name, scopes=scopes
        )
        return effects.perform(marker, [x])[0]

    return {
        name: _marked(value, (*scopes, name))
        if isinstance(value, Mapping)
        else jax.tree.map(functools.partial(mark, name), value, is_leaf=_is_array_like)
        for name, value in values.items()
    }


def _is_array_like(value: object) -> bool:
    """Whether a list is one long array of numbers, which shouldn't be marked one by one."""
    return isinstance(value, list) and len(value) > 16 and isinstance(value[0], int | float)


def conditional(program: Program, names: Names) -> Program:
    """Take the values of some sites as further arguments, after the program's own."""
    paths = as_paths(names)

    def conditioned(key: Array, /, *args: object, **kwargs: object) -> Any:
        split = len(args) - len(paths)
        if split < 0:
            raise TypeError(f"Expected a value for each of {', '.join(map(show, paths))}.")
        values = effects.nested(dict(zip(paths, args[split:], strict=True)))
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
    is_watched = Site.kind in effects.active_handlers().watched
    return effects.HandlerRun(_Blocker()).call(function) if is_watched else function()


def _in_plate(draw: Operation, axis_name: Hashable) -> Operation | None:
    """A site or a draw, marked as one whose terms are summed over a named axis."""
    if isinstance(draw, Site | Draw):
        return replace(draw, plates=(*draw.plates, axis_name))
    return None


@dataclass(frozen=True, eq=False)
class NamedPlate:
    """A program whose draws are independent along a named axis."""

    program: Program
    axis_name: Hashable

    def __call__(self, key: Array, /, *args: object, **kwargs: object) -> Any:
        own = jax.random.fold_in(typed_key(key), lax.axis_index(self.axis_name))
        draw = functools.partial(self.program, own, *args, **kwargs)
        return effects.relabel(draw, _in_plate, self.axis_name)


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
            hint = effects.suggest_path(path, met)
            raise ValueError(f"The program has no site {show(path)}. {hint}")


def mask(f: Callable[P, T], keep: PyTree) -> Callable[P, T]:
    """Leave terms out of the joint density where `keep` is false.

    `keep` is for every site in `f`, or a dict by name. It is a scalar, or covers the leading axes
    of the site's value. A masked value isn't scored, so it may be NaN unless a later site uses it.
    """
    return _weighted(f, keep, bool)


def scale(f: Callable[P, T], factor: PyTree) -> Callable[P, T]:
    """Multiply terms of the joint density, as for a minibatch. `factor` is shaped as in `mask`."""
    return _weighted(f, factor)


def _weighted(f: Callable[P, T], weights: PyTree, dtype: type | None = None) -> Callable[P, T]:
    pairs = effects.entries(weights) if isinstance(weights, Mapping) else [((), weights)]
    by_path = {path: jnp.asarray(w, dtype) for path, w in pairs if not isinstance(w, Mapping)}
    weighted = transformed(f, lambda: _WeightRun(by_path), [path for path in by_path if path])
    return functools.wraps(f, updated=())(weighted)


@dataclass(frozen=True)
class _Weighter(SiteHandler):
    """Performs each chosen site again, with the weight that it reads as one more operand."""

    chosen: frozenset[Path] = frozenset()

    passes_on = True

    def takes(self, operation: Site) -> bool:
        return covers(self.chosen, operation.path) and not isinstance(operation, DeterministicSite)

    def apply(self, request: Request[Site]) -> HandlerResult:
        site, own, weight = request.operation, request.operands, request.read
        if site.weighted:  # an inner mask or scale has given it a weight already
            own, weight = own[:-1], request.per_lane(lambda *lane: _product(*lane[-2:]), weight)
        return HandlerResult(request.perform_instead(replace(site, weighted=True), own, [weight]))


def _product(first: Array, second: Array) -> Array:
    return (jnp.transpose(first) * jnp.transpose(second)).T  # lines up their leading axes


class _WeightRun(SiteRun):
    """Reads each site's weight, broadcast so that every step and lane has its own."""

    def __init__(self, weights: Mapping[Path, PyTree]) -> None:
        super().__init__(_Weighter(chosen=frozenset(weights)))
        self.weights = weights

    def read(self, name: Hashable, summary: effects.Summary) -> PyTree:
        use = summary.uses[name]
        site = use.operation
        weight = next(w for path, w in self.weights.items() if covers([path], site.path))
        owns = [site.shape] if isinstance(site, FactorSite) else [t.shape for t in site.out_types]
        for shape in ((*use.axes, *own) for own in owns):
            if weight.shape != shape[: weight.ndim]:
                raise ValueError(
                    f"The mask or scale for {site} has shape {weight.shape}, but the site has "
                    f"shape {shape}. Give a scalar, or an array over the site's leading axes."
                )
        missing = use.axes[weight.ndim :]
        spread = weight.reshape(weight.shape + (1,) * len(missing))
        return jnp.broadcast_to(spread, weight.shape + missing)
