"""Run a program under a handler of its sites, with values given by name."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from gemsbok._jaxpr import PyTree, is_inexact
from gemsbok.effects import _internal as effects
from gemsbok.effects._internal import Path, SlotLayout, show
from gemsbok.ppl._sites.operations import FactorSite, Site

T = TypeVar("T")
Values = Mapping[Any, PyTree]  # by name, in dicts by scope
Types = Sequence[ShapedArray | jax.ShapeDtypeStruct]

# A handler's `given` for one that may replace any site's value: every path starts with this one.
EVERY_SITE: frozenset[Path] = frozenset([()])

_ADVICE = {
    "twice": "Give each site its own name, put them in scopes with nest, or use lax.scan.",
    "while": "A site needs a fixed number of values: use lax.scan, with lax.cond to stop early.",
    "hoisted": "Draw outside the function that is differentiated.",
}


@dataclass(frozen=True)
class SiteHandler(effects.Handler[Site]):
    """A handler of sites. A name has one axis for each scan and vmap, outermost first."""

    given: frozenset[Path] = frozenset()  # the paths whose values it replaces

    is_pure = True

    @property
    def interest(self) -> effects.ActiveHandlers:
        replaced = frozenset([Site.kind] if self.given else [])
        return effects.ActiveHandlers(frozenset([Site.kind]), replaced)

    def slot(self, operation: Site) -> effects.Slot | None:
        return effects.Slot(operation.path, SlotLayout.AXES)

    def stand_in(self, operation: Site, state: PyTree) -> effects.FlatFunction:
        if operation.path not in self.given:
            return operation.default
        return lambda *_: [jnp.zeros(aval.shape, aval.dtype) for aval in operation.out_types]

    def advice(self, problem: str, operation: Site) -> str:
        return _ADVICE[problem]


def paths_of(values: Values) -> frozenset[Path]:
    if not isinstance(values, Mapping):
        raise TypeError(f"Sites' values come as a dict by name, but got {type(values).__name__}.")
    return frozenset(path for path, _ in effects.entries(values))


class SiteRun(effects.HandlerRun):
    """One run of a program, which reads sites' values from dicts by scope."""

    def __init__(self, handler: effects.Handler, values: Values | None = None) -> None:
        super().__init__(handler)
        self.values = dict(effects.entries(values or {}))

    def call(self, function: Callable[[], T]) -> T:
        out = super().call(function)
        self.check_names()
        return out

    def read(self, name: Hashable, summary: effects.Summary) -> PyTree:
        use = summary.uses[name]
        site = use.operation.as_a(Site)
        if name not in self.values or isinstance(site, FactorSite):
            return None
        what = f"The value for {site}"
        return arrays_like(self.values[name], site.skeleton.tree, site_types(use), what)

    def check_names(self) -> None:
        met = [site.path for site in self.sites]
        named = {site.path for site in self.sites if not isinstance(site, FactorSite)}
        for path in effects.unmatched(self.values, named, met):
            hint = "It is a factor." if path in met else effects.suggest_path(path, met)
            raise ValueError(f"The program has no site {show(path)} that takes a value. {hint}")

    @property
    def sites(self) -> list[Site]:
        """Every site that the handler saw, in order. Two arms of a cond may share a name."""
        return [operation for operation in self.done.seen if isinstance(operation, Site)]

    def written(self) -> dict[Any, PyTree]:
        """What was written for each site, with its fallback where the site didn't run."""
        uses = self.done.uses
        return {uses[path].operation: effects.finished(each) for path, each in self.writes.items()}


def site_types(use: effects.Use) -> list[jax.ShapeDtypeStruct]:
    """The types of a site's full value, with the axes of its scans and vmaps."""
    return [jax.ShapeDtypeStruct((*use.axes, *t.shape), t.dtype) for t in use.operation.out_types]


def arrays_like(value: PyTree, tree: PyTreeDef, types: Types, what: str) -> list[Array]:
    """A user's value as a list of arrays, checked against a structure and types.

    A value for a float is cast. One for an integer isn't, so that 1.5 is scored as impossible and
    not as 1. `what` names the value in messages.
    """
    try:
        parts = [_as_array(part, what) for part in tree.flatten_up_to(value)]
    except TypeError:
        raise TypeError(f"{what} must hold numbers, but got {value!r}.") from None
    except ValueError as error:
        if str(error).startswith(what):
            raise
        raise ValueError(f"{what} must have the structure {tree}, but got {value!r}.") from None
    arrays = []
    for array, wanted in zip(parts, types, strict=True):
        if array.shape != wanted.shape:
            raise ValueError(
                f"{what} has shape {array.shape}, but the program gives shape {wanted.shape}. "
                "Nothing is broadcast: reshape the value, give the distribution that shape, or use "
                "jax.vmap for a batch of values."
            )
        # A narrower float stays so: its dtype says how near to a point mass counts as on it.
        is_strong = is_inexact(array) and not array.weak_type
        is_cast = is_inexact(wanted) and not (is_strong and array.itemsize < wanted.dtype.itemsize)
        arrays.append(lax.convert_element_type(array, wanted.dtype) if is_cast else array)
    return arrays


def arrays_with_gaps(
    value: PyTree, tree: PyTreeDef, types: Types, what: str
) -> tuple[list[Array], list[np.ndarray | None]]:
    """`arrays_like`, and for each array that is masked, a flag for each entry that isn't."""
    plain = jax.tree.map(lambda x: x.filled(0) if np.ma.is_masked(x) else x, value)
    arrays = arrays_like(plain, tree, types, what)
    parts = tree.flatten_up_to(value)
    return arrays, [~np.ma.getmaskarray(x) if np.ma.is_masked(x) else None for x in parts]


def _as_array(part: object, what: str) -> Array:
    if np.ma.is_masked(part):
        raise ValueError(f"{what} has masked entries. Fill them, and leave them out with ppl.mask.")
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(part)):
        return jnp.asarray(part)
    return jnp.asarray(np.asarray(part))
