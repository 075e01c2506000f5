"""Mask and scale the terms that sites add to the joint density."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import HandlerResult, Path, Request, Summary, entries
from gemsbok.ppl._handlers.intervene import covers, transformed
from gemsbok.ppl._sites.handler import SiteHandler, SiteRun
from gemsbok.ppl._sites.operations import DeterministicSite, FactorSite, Site

P = ParamSpec("P")
T = TypeVar("T")


def mask(f: Callable[P, T], keep: PyTree) -> Callable[P, T]:
    """Leave terms out of the joint density where `keep` is false.

    `keep` is for every site in `f`, or a dict by name. It is a scalar, or covers the leading axes
    of the site's value. A masked value isn't scored, so it may be NaN unless a later site uses it.
    """
    return _weighted(f, keep, lambda array: jnp.asarray(array, bool))


def scale(f: Callable[P, T], factor: PyTree) -> Callable[P, T]:
    """Multiply terms of the joint density, as for a minibatch. `factor` is shaped as in `mask`."""
    return _weighted(f, factor, jnp.asarray)


def _weighted(
    f: Callable[P, T], weights: PyTree, convert: Callable[[ArrayLike], Array]
) -> Callable[P, T]:
    pairs = entries(weights) if isinstance(weights, Mapping) else [((), weights)]
    by_path = {path: convert(weight) for path, weight in pairs if not isinstance(weight, Mapping)}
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

    def read(self, name: Hashable, summary: Summary) -> PyTree:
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
