"""Find what each of a program's sites depends on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gemsbok._jaxpr import bits_of, discharged, is_key, marks, reached, trace
from gemsbok.effects._internal import (
    ActiveHandlers,
    Arrays,
    Handler,
    HandlerResult,
    HandlerRun,
    Path,
    Request,
    Use,
    Written,
    finished,
)
from gemsbok.ppl._density.keys import default_key_type
from gemsbok.ppl._handlers.intervene import Intervention
from gemsbok.ppl._handlers.opener import GivenRun, one_number
from gemsbok.ppl._handlers.score import typed_result
from gemsbok.ppl._sites.handler import EVERY_SITE, SiteHandler, SiteRun, site_types
from gemsbok.ppl._sites.operations import DeterministicSite, RandomSite, Site

WATCHING_INTERVENTIONS = ActiveHandlers(frozenset([Intervention]))


class Parents(NamedTuple):
    """What a site's parameters are computed from."""

    sites: list[Path]  # in a scan, a site may be its own parent.
    interventions: list[Path]
    has_unnamed: bool  # a draw without a name


def sites_of(model: Callable[[Array], object]) -> dict[Path, Use]:
    """Every site of a program, in order. Nothing is drawn or scored."""
    run = SiteRun(_Lister(EVERY_SITE))

    def without_result(key: Array) -> None:
        run.call(lambda: model(key))

    jax.eval_shape(without_result, default_key_type())
    return {use.operation.path: use for use in run.done.uses.values()}


def parents_of(
    model: Callable[[Array], object],
    uses: Mapping[Path, Use],
    intervened: Sequence[Path] = (),
    *,
    through_values: bool = True,
    note: Callable[[Site, Arrays], None] = lambda site, params: None,
) -> dict[Path, Parents]:
    """The parents of every site. `intervened` has the sites whose interventions are to be followed.

    Each random site is given a value from outside, and writes one number made of its parameters.
    Its parents are the values that this number depends on. Without `through_values`, deterministic
    sites are given values too, and so are parents. `note` sees each site with its parameters.
    """
    kinds = RandomSite if through_values else RandomSite | DeterministicSite
    given = [path for path, use in uses.items() if isinstance(use.operation, kinds)]
    written: list[Path] = []

    def numbers(key: Array, values: list[list[Array]], probes: list[Array]) -> list[Array]:
        run = GivenRun(
            _ParameterWriter(frozenset(given), note), dict(zip(given, values, strict=True))
        )
        prober = HandlerRun(_Prober(dict(zip(intervened, probes, strict=True))))
        run.call(lambda: prober.call(lambda: model(key)) if intervened else model(key))
        written.extend(path for path in uses if path in run.writes)
        return [finished(run.writes[path]) for path in written]

    types = [site_types(uses[path]) for path in given]
    traced = trace(numbers, default_key_type(), types, [True] * len(intervened))
    bits = [
        marks(each, 1 << place) for place, each in enumerate([0, *types, *[0] * len(intervened)])
    ]
    found = reached(replace(traced, jaxpr=discharged(traced.jaxpr)), bits)
    parents = {}
    for path, mark in zip(written, found, strict=True):
        places = list(bits_of(mark))
        sites = [given[i - 1] for i in places if 0 < i <= len(given)]
        fixed = [intervened[i - 1 - len(given)] for i in places if i > len(given)]
        parents[path] = Parents(sites, fixed, 0 in places)
    return parents


class _Lister(SiteHandler):
    """Takes every site, so that its use is noted, and gives a random one zeros."""

    def apply(self, request: Request[Site]) -> HandlerResult:
        site = request.operation
        if not isinstance(site, RandomSite):
            return HandlerResult(None if site.out_types else [], is_default=True)

        def zeros(*_: Array) -> list[Array]:
            return [typed_result(jnp.zeros(t.shape, t.dtype), t, None) for t in site.out_types]

        return HandlerResult(request.per_lane(zeros))


@dataclass(frozen=True, eq=False)
class _ParameterWriter(SiteHandler):
    note: Callable[[Site, Arrays], None] = field(default=lambda site, params: None)

    is_pure = False

    def apply(self, request: Request[Site]) -> HandlerResult:
        site = request.operation

        def one_lane(*operands: Array) -> Array:
            params = site.params(operands) if isinstance(site, RandomSite) else operands
            self.note(site, params)
            return one_number(params)

        written = Written(request.per_lane(one_lane), request.live)
        if site.path not in self.given:
            return HandlerResult(None if site.out_types else [], written=written)
        pairs = zip(request.read, site.out_types, strict=True)
        results = [x if is_key(x) else typed_result(x, aval, None) for x, aval in pairs]
        return HandlerResult(results, written=written)


@dataclass(frozen=True, eq=False)
class _Prober(Handler[Intervention]):
    """Makes the value of an intervention depend on a flag."""

    probes: Mapping[Path, Array]

    @property
    def interest(self) -> ActiveHandlers:
        return WATCHING_INTERVENTIONS

    def apply(self, request: Request[Intervention]) -> HandlerResult:
        (x,), path = request.call.default(*request.args), request.operation.path
        # A site's value may be a dict, whose entries are then marked as if it were a scope.
        for site, probe in self.probes.items():
            if path[: len(site)] == site:
                x = jnp.where(probe, x, jnp.zeros_like(x))
        return HandlerResult([x])
