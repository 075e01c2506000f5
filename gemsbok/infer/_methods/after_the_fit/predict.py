"""Run a program forward, from the prior or from a posterior's draws."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import Path, Use, entries, nested, show
from gemsbok.infer._data.read import check_counts
from gemsbok.infer._model.traced_program import KEY_TYPE, TracedProgram
from gemsbok.infer._results.posterior import Posterior
from gemsbok.infer._runtime.devices import placed
from gemsbok.infer._runtime.draws import as_key, check_room, evenly, host_rng, over_draws, seeds
from gemsbok.infer._runtime.staging import stage
from gemsbok.infer._types import ByPath, Program, Values
from gemsbok.ppl._internal import (
    Names,
    RandomSite,
    Recorder,
    Site,
    SiteRun,
    as_paths,
    check_exist,
    covers,
    intervene,
    site_types,
)


@placed()
def predict(
    program: Program,
    key: jax.Array,
    /,
    *args: PyTree,
    posterior: Posterior | None = None,
    redraw: Names = (),
    names: Names | None = None,
    num_samples: int | None = None,
) -> dict[Any, Any]:
    """Simulate `program(key, *args)`, and return arrays of shape (chains, draws, ...) by site.

    Without a `posterior` every site is drawn from the prior, 1000 times by default. With one, the
    latents take its draws, and all else is made anew: the sites that were observed, deterministic
    sites, and the latents named in `redraw`, such as the effects of new groups. `args` may differ
    from the fit's. `names` limits what is returned, and `num_samples` sets the draws a chain.
    """
    if num_samples is not None:
        check_counts(num_samples=num_samples)
    if not isinstance(posterior, Posterior | None) or any(isinstance(a, Posterior) for a in args):
        raise TypeError("Pass what a fit returned by keyword: predict(..., posterior=posterior).")
    rng, traced = host_rng(key), TracedProgram(program, args)
    uses = _sites(traced)
    lead, fixed = (1, num_samples or 1000), ByPath[Path, Any]()
    if posterior is not None:
        _check_columns(posterior._origin.columns, traced.columns)
        chains, draws = posterior._shape
        lead = (chains, num_samples or draws)
        picks = evenly(lead[1], draws)
        fixed = jax.tree.map(lambda x: x[:, picks], _fixed(posterior, uses, as_paths(redraw)))
    else:
        check_exist(as_paths(redraw), list(uses))
    wanted = [path for path in uses if path not in fixed]
    if names is not None:
        check_exist(as_paths(names), list(uses))
        wanted = [path for path in uses if covers(as_paths(names), path)]
    check_room(
        {str(uses[path].operation): site_types(uses[path]) for path in wanted},
        lead[0] * lead[1],
        "Lower num_samples, choose sites with names=, or predict some rows at a time.",
    )

    skeletons = {path: cast(Site, use.operation).skeleton for path, use in uses.items()}

    def simulate(arrays: list[jax.Array], seed: jax.Array, values: dict[Path, PyTree]) -> PyTree:
        given = {path: skeletons[path].combine(v) for path, v in values.items()}
        run = SiteRun(Recorder())
        run.call(lambda: intervene(traced.replay, nested(given))(as_key(seed), arrays))
        written = {site.path: value for site, value in run.written().items()} | values
        return ByPath((path, written[path]) for path in wanted)

    keys = seeds(rng, *lead)
    staged = stage(simulate, traced.args, keys[0, 0], jax.tree.map(lambda x: x[0, 0], fixed))
    values = over_draws(staged, keys, fixed)
    return nested({path: skeletons[path].combine(v) for path, v in values.items()})


def _check_columns(fitted: Sequence[tuple[str, ...]], given: Sequence[tuple[str, ...]]) -> None:
    """A model that reads `.values` would mix the columns up."""
    for old, new in zip(fitted, given, strict=False):
        if old != new and sorted(old) == sorted(new):
            raise ValueError(
                f"A data frame has its columns in the order {list(new)}, but the fit had them as "
                f"{list(old)}. Put them in that order, as with frame[columns]."
            )


def _sites(traced: TracedProgram) -> dict[Any, Use]:
    run = SiteRun(Recorder())
    jax.eval_shape(lambda *args: run.call(lambda: traced.replay(*args)), KEY_TYPE, traced.args)
    if not run.done.uses:
        raise ValueError("The program has no named site to predict. Name one with ppl.sample.")
    return dict(run.done.uses)


def _fixed(posterior: Posterior, uses: Mapping[Path, Any], redraw: list[Path]) -> Values:
    """The posterior's draws for the program's random sites."""
    check_exist(redraw, list(uses))
    origin, samples = posterior._origin, dict(entries(posterior.samples))
    random = [path for path, use in uses.items() if isinstance(use.operation, RandomSite)]
    fixed, new = ByPath[Path, Any](), []
    for path in random:
        site = uses[path].operation
        if path in origin.observed or covers(redraw, path):
            continue
        if path in origin.summed_out:
            raise ValueError(
                f"{site} was summed out, so the posterior has no draws of it. To draw it anew "
                f"given the other latents, as for new units, pass redraw=[{show(path)}]."
            )
        if path not in samples:
            new.append(site)
            continue
        fixed[path] = jax.tree.leaves(samples[path])
        shapes = [x.shape[2:] for x in fixed[path]], [t.shape for t in site_types(uses[path])]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The posterior's draws for {site} have shape {', '.join(map(str, shapes[0]))}, "
                f"but with these arguments it has shape {', '.join(map(str, shapes[1]))}. To draw "
                f"it anew, as for new groups, pass redraw=[{show(path)}]."
            )
    unused = [path for path in origin.latents if path not in random]
    # Then the program is probably another model, or the same one parameterised another way.
    if new and (not fixed or any(path in uses for path in unused)):
        raise ValueError(
            f"The posterior has no draws for {new[0]}, and the program doesn't draw "
            f"{', '.join(map(show, unused)) or 'its latents'}. Pass the program that was fitted, "
            f"or redraw=[{show(new[0].path)}] to draw that site from its prior."
        )
    return fixed
