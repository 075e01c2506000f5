"""A table of a program's sites, and its graph."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import PyTree, bits_of, discharged, is_key, marks, own_settings, reached, trace
from gemsbok.effects._internal import Arrays, HandlerResult, Operation, Request, Written, by_scope
from gemsbok.ppl._advice import density_or_advice
from gemsbok.ppl._density.program import Density, trace_program
from gemsbok.ppl._describe import svg
from gemsbok.ppl._joint import Recorder
from gemsbok.ppl._latents.handler import latents_of
from gemsbok.ppl._simulator import SimulatorSource
from gemsbok.ppl._sites.handler import SiteHandler, SiteRun, Types, paths_of, site_types
from gemsbok.ppl._sites.operations import FactorSite, RandomSite, Site


@dataclass(frozen=True)
class Row:
    """One site. `derivation` says how a simulator's density was found, or why it has none."""

    name: str
    distribution: str
    shape: str
    line: str = ""
    parents: tuple[str, ...] = ()
    derivation: str = ""


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` returns. It prints as a table, and `save` draws the graph."""

    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        table = [("site", "distribution", "shape", "depends on", "line", "derived by")]
        for row in self.rows:
            parents, line = ", ".join(row.parents), Path(row.line).name
            table.append((row.name, row.distribution, row.shape, parents, line, row.derivation))
        cells = [[svg.one_line(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def svg(self) -> str:
        """The graph as an SVG picture: random sites are round, and the others square."""
        places = {row.name: place for place, row in enumerate(self.rows)}
        boxes = []
        for row in self.rows:
            caption = f"{row.distribution} {row.shape}".removesuffix(" ()")
            is_round = row.distribution not in ("deterministic", "factor")
            parents = tuple(places[parent] for parent in row.parents)
            boxes.append(svg.Box(row.name, caption, is_round, parents))
        return svg.draw(boxes)

    def save(self, path: str | Path) -> None:
        """Write the graph to an .svg file."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"The graph is saved as SVG, so {str(path)!r} must end in .svg.")
        Path(path).write_text(self.svg(), encoding="utf-8")


@own_settings()
def describe(program: Callable[..., PyTree], /, *args: object, **kwargs: object) -> Description:
    """List a program's sites: distribution, shape, parents, line, and how each density is derived.

    Nothing is sampled. A program without sites gets one row, for its result.
    """

    def model(key: Array) -> Any:
        return program(key, *args, **kwargs)

    key, first = jax.eval_shape(jax.random.key, 0), SiteRun(Recorder())
    jax.eval_shape(partial(_run_for_its_sites, first, model), key)
    uses = list(first.done.uses.values())
    if not any(isinstance(use.operation, RandomSite) for use in uses):
        traced = trace_program(model)
        how = _derivation(partial(density_or_advice, traced.jaxpr))
        shape = _shapes(traced.jaxpr.out_avals)
        return Description((Row("(result)", "simulator", shape, derivation=how),))
    derivations: dict[Any, str] = {}
    runs = []

    def inputs_of_sites(values: list[list[Array]], key: Array) -> list[Array]:
        pairs = zip((use.operation.as_a(Site) for use in uses), values, strict=True)
        named = by_scope({site: site.skeleton.combine(arrays) for site, arrays in pairs})
        runs.append(run := SiteRun(_Inspector(paths_of(named), derivations), named))
        run.call(lambda: model(key))
        return list(run.written().values())

    types = [site_types(use) for use in uses]
    marked = [marks(each, 1 << place) for place, each in enumerate(types)]
    traced = trace(inputs_of_sites, types, key)
    reaching = reached(replace(traced, jaxpr=discharged(traced.jaxpr)), (marked, False))
    labels = defaultdict[Any, dict[str, None]](dict)  # two arms of a cond may share a name
    for site in runs[0].sites:
        labels[site.path][_label(site)] = None
    rows = []
    for path, mark in zip(runs[0].writes, reaching, strict=True):
        use = runs[0].done.uses[path]
        site = use.operation.as_a(Site)
        parents = dict.fromkeys(_name(uses[place].operation) for place in bits_of(mark))
        label = " or ".join(labels[site.path])
        shape = _shapes(site_types(use))
        if isinstance(site, FactorSite):
            shape = str((*use.axes, *site.shape))
        line, how = str(site.location), derivations.get(site.path, "")
        rows.append(Row(_name(site), label, shape, line, parents=tuple(parents), derivation=how))
    return Description(tuple(rows))


def _run_for_its_sites(run: SiteRun, model: Callable[[Array], PyTree], key: Array) -> None:
    run.call(lambda: model(key))


@dataclass(frozen=True, eq=False)
class _Inspector(SiteHandler):
    """Gives every site a value from outside, and writes one number made of the site's inputs.

    A site's parents are then the sites whose values that number depends on.
    """

    derivations: dict[Any, str] = field(default_factory=dict)

    is_pure = False

    def apply(self, request: Request[Site]) -> HandlerResult:
        site = request.operation

        def one_lane(*inputs: Array) -> Any:
            if isinstance(site, RandomSite):
                inputs = tuple(site.params(inputs))
                if isinstance(source := site.source, SimulatorSource):
                    self.derivations[site.path] = _derivation_of_site(source, inputs)
            return sum((jnp.sum(x).astype(float) for x in inputs if not is_key(x)), jnp.zeros(()))

        written = Written(request.per_lane(one_lane), request.live)
        return HandlerResult(request.read or [], written=written)


def _derivation_of_site(source: SimulatorSource, params: Arrays) -> str:
    if (latents := latents_of(source)) is None:
        return _derivation(partial(source.density, params))
    draws = [f"{d.source.label} at {Path(str(d.location)).name}" for d in latents.split.latents]
    return f"latent in a fit: {', '.join(draws)}; then {'; '.join(latents.derivation)}"


def _derivation(find: Callable[[], Density]) -> str:
    try:
        return "; ".join(find().law.derivation)
    except (NoDensityError, NotImplementedError) as error:
        return f"refused: {error}"


def _label(site: Operation) -> str:
    if isinstance(site, RandomSite):
        return site.source.label
    return "factor" if isinstance(site, FactorSite) else "deterministic"


def _name(site: Operation) -> str:
    return "/".join(map(str, site.path))


def _shapes(types: Types) -> str:
    return ", ".join(str(each.shape) for each in types)
