"""Put named sites for its latents before each simulator site that needs some."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import (
    NEEDS_VALUES,
    Traced,
    all_eqns,
    bind,
    discharged,
    interpret,
    map_bodies,
    own_settings,
)
from gemsbok.effects import _internal as effects
from gemsbok.effects._internal import Arrays, EffectCall, Operation, Path, Request, bind_call
from gemsbok.ppl._density.draws.find_draws import replay
from gemsbok.ppl._density.program import Density, replayed
from gemsbok.ppl._handlers.intervene import Program, covers
from gemsbok.ppl._handlers.opener import inner_names
from gemsbok.ppl._latents.choose import Search, abstractly
from gemsbok.ppl._latents.split import Split, draw_of, draws_within
from gemsbok.ppl._simulator import SimulatorSource
from gemsbok.ppl._sites.draws import DERIVING
from gemsbok.ppl._sites.operations import RandomSite, Site

_SITES = effects.ActiveHandlers(frozenset([Site.kind]))


def with_latent_draws(program: Program, paths: Collection[Path] | None = None) -> Program:
    """A program in which simulators that hide continuous draws have those as sites of their own.

    It changes a simulator site, among `paths` if they are given, that has no density but has one
    given some of its continuous draws. For the site "y", those become the random sites "y_draw_0",
    "y_draw_1" and so on, whose `latent_of` is that site's name. Each has the axes of the scans and
    vmaps around its draw. The program's other sites keep their joint distribution.
    """

    @functools.wraps(program, updated=())
    def changed(key: Array, /, *args: object, **kwargs: object) -> Any:
        def model(key: Array) -> Any:
            return program(key, *args, **kwargs)

        taken = functools.cache(lambda: _paths_in(model, jax.typeof(key)))
        return effects.HandlerRun(_Exposer(paths, taken)).call(lambda: model(key))

    return changed


@dataclass(frozen=True)
class Latents:
    """The draws of a simulator that a fit takes as latents.

    Attributes:
        split: The simulator, as a function of its key and params, cut at those draws.
        source: The simulator given them.
        places: For each of that source's params, its place among the old params and the latents.
        derivation: How its density is derived.
    """

    split: Split
    source: SimulatorSource
    places: Sequence[int]
    derivation: Sequence[str]


_KNOWN = weakref.WeakKeyDictionary[SimulatorSource, Latents | None]()


@own_settings()
def latents_of(source: SimulatorSource) -> Latents | None:
    """None if the simulator has a density as it is, or if no latents give it one."""
    if source not in _KNOWN:
        with effects.activating(DERIVING):
            try:
                _KNOWN[source] = _find(source)
            except (NoDensityError, NotImplementedError):
                _KNOWN[source] = None  # scoring the site will say why
    return _KNOWN[source]


def _find(source: SimulatorSource) -> Latents | None:
    key, params = source.traced.jaxpr.in_avals[0], list(map(jax.typeof, source.traced.captured))
    with suppress(NoDensityError):
        abstractly(lambda arrays: Density.of(source.result_jaxpr(arrays)).law, params)
        return None

    def simulator(key: Array, *arrays: Array) -> list[Array]:
        return replay(discharged(source.traced.with_captured(arrays), NoDensityError), key)

    whole = replayed(jax.make_jaxpr(simulator)(key, *params))
    if (found := Search(whole, len(source.out_types)).run()) is None:
        return None
    split, law = found
    made: list[tuple[SimulatorSource, list[int]]] = []

    def given(*arrays: Array) -> None:
        jaxpr = jax.make_jaxpr(lambda key: split.given(key, *arrays))(key)
        traced, ids = Traced(jaxpr, source.traced.out_tree), list(map(id, arrays))
        made.append((source.rewritten(traced), [ids.index(id(x)) for x in traced.captured]))

    jax.make_jaxpr(given)(*params, *split.types)
    return Latents(split, *made[0], law.derivation)


def _paths_in(model: Callable[[Array], object], key_type: object) -> set[Path]:
    """The paths of a model's sites, and those that the names inside its simulators are shown by."""
    paths: set[Path] = set()
    # If it can't be traced, a clash is still refused, as a name that is used twice.
    with suppress(*NEEDS_VALUES), effects.activating(effects.active_handlers() | _SITES):
        for eqn in all_eqns(jax.make_jaxpr(lambda key: [model(key), None][1])(key_type)):
            site = eqn.params["call"].operation if eqn.primitive is effects.effect_p else None
            if isinstance(site, Site):
                inner = ((*site.scopes, *name.path) for name in inner_names(site))
                paths.update([site.path, *inner])
    return paths


@dataclass(frozen=True, eq=False)
class _Exposer(effects.Handler[RandomSite]):
    """Performs a site for each latent, and then the simulator's site with those as its params."""

    paths: Collection[Path] | None
    taken: Callable[[], set[Path]]

    is_relay = True
    interest = _SITES

    def sees(self, operation: Operation) -> bool:
        if not isinstance(operation, RandomSite):
            return False
        is_chosen = self.paths is None or covers(self.paths, operation.path)
        source = operation.source
        return is_chosen and isinstance(source, SimulatorSource) and latents_of(source) is not None

    def forward(self, request: Request[RandomSite]) -> Arrays:
        site, call = request.operation, request.call
        latents = latents_of(site.source)  # type: ignore[arg-type]
        assert latents is not None
        if not call.is_performed or call.differentiated:
            raise NotImplementedError(
                f"{site} hides draws that a fit takes as latents, and the model differentiates "
                "it. Move the site out of the function that is differentiated."
            )
        # Lanes that share the site's value share its latents too.
        own = replace(call, lanes=tuple(each for each in call.lanes if any(each.batched_out)))
        keys = own.vmap(lambda key, *_: tuple(jax.random.split(key)))(*request.operands)
        params = site.params(request.operands)

        def draw(*lane: Array) -> list[Array]:
            return interpret(latents.split.draws, [lane[-1], *site.params(lane[:-1])])

        with effects.activating(DERIVING):
            draws = jax.make_jaxpr(own.vmap(draw, 1))(*request.operands, keys[0])
        names = _names(site, len(latents.split.latents), self.taken())
        values = _as_sites(draws, [*request.operands, keys[0]], own, names)
        if site.weighted and request.operands[-1].dtype != jnp.bool_:
            raise NotImplementedError(
                f"{site} is scaled, and it hides draws that a fit takes as latents. Its density "
                "given those can't be scaled in its place. Name the draws, and scale what you mean."
            )
        weight = request.operands[len(params) + 1 :]
        chosen = [[*params, *values][place] for place in latents.places]

        def adapted(lanes: effects.Lanes) -> effects.Lanes:
            is_own, old = any(lanes.batched_out), lanes.batched_in
            flags = [*old[1 : len(params) + 1], *[is_own] * len(values)]
            batched = (is_own, *(flags[place] for place in latents.places), *old[len(params) + 1 :])
            return replace(lanes, batched_in=batched)

        operands = [keys[1], *chosen, *weight, *request.args[len(request.operands) :]]
        changed, lanes = replace(site, source=latents.source), tuple(map(adapted, call.lanes))
        return bind_call(call, operands, operation=changed, lanes=lanes)


def _names(site: Site, count: int, taken: Collection[Path]) -> list[str]:
    stem, depth = f"{site.name}_draw_", len(site.scopes)
    beside = {path[depth] for path in taken if path[:depth] == site.scopes and len(path) > depth}
    while not beside.isdisjoint(names := [f"{stem}{number}" for number in range(count)]):
        stem += "_"
    return names


def _as_sites(
    draws: ClosedJaxpr, args: Arrays, outer: EffectCall, names: Sequence[Hashable]
) -> list[Array]:
    """Run a program with a site in place of each draw. It stands in the lanes of the outer call."""
    site, count = outer.operation.as_a(RandomSite), len(outer.lanes)
    name_of = dict(zip(filter(None, map(draw_of, all_eqns(draws))), names, strict=True))

    def step(eqn: JaxprEqn, args: list[Array]) -> Arrays:
        if (draw := draw_of(eqn)) is None:
            if any(draws_within(eqn)):
                return map_bodies(eqn, args, functools.partial(interpret, step=step))
            return bind(eqn.primitive, args, eqn.params)
        call: EffectCall = eqn.params["call"]
        latent = RandomSite(
            location=draw.location,
            name=name_of[draw],
            scopes=site.scopes,
            plates=site.plates,
            out_types=draw.out_types,
            skeleton=draw.source.skeleton,
            source=draw.source,
            seeded=site.seeded,
            latent_of=site.name,
        )
        # The scans between the simulator's site and its vmaps stand around this one too.
        around = [
            replace(mine, loops_inside=mine.loops_inside + theirs.loops_inside)
            for mine, theirs in zip(call.lanes, outer.lanes, strict=False)
        ]
        lanes = tuple(each for each in [*around, *call.lanes[count:]] if any(each.batched_out))
        return bind_call(EffectCall(latent, (), lanes), call.split(args)[0])

    return interpret(draws, args, step)
