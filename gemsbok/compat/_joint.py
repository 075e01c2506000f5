"""The density of a program's result and random variables, of which some may fix others."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

import gemsbok.ppl as native
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import PyTree, used_inputs
from gemsbok.compat._density import plated_log_prob
from gemsbok.compat._harvest import RANDOM_VARIABLE, Settings, run_harvest, without_variables
from gemsbok.effects._internal import Path, entries, nested

Model = Callable[[Any], Any]

_EVERY_VARIABLE = Settings.of(RANDOM_VARIABLE, None, (), exclusive=False, reaps=True)


def traced_log_prob(model: Model, out: PyTree, values: Mapping[Hashable, PyTree]) -> Array:
    """The log-density of what `trace(model)` returns. With `out=None`, of the values alone."""

    def traced(key: Array) -> Any:
        result, run = run_harvest(lambda: model(key), _EVERY_VARIABLE, {})
        return run.reaps() if out is None else (result, run.reaps())

    try:
        return plated_log_prob(traced, values if out is None else (out, values))
    except NoDensityError as refusal:
        return _with_point_masses(model, out, values, refusal)
    except NotImplementedError:
        # Scored site by site, some draws can be summed over a plate and others not.
        if out is None:
            return without_variables(native.joint_log_prob(model))(values)
        return without_variables(native.trace_log_prob(model))(out, values)


def _with_point_masses(
    model: Model, out: PyTree, values: Mapping[Hashable, PyTree], refusal: NoDensityError
) -> Array:
    """Split off what the other variables fix: it has probability 1 if it matches, and 0 if not."""
    paths: list[Path] = []
    jax.eval_shape(lambda key: paths.extend(_run(model, key, {})[1]), jax.random.key(0))
    by_path = dict(entries(values))
    if any(path not in by_path for path in paths):
        raise refusal
    given = {path: by_path[path] for path in paths}

    def is_fixed(path: Path | None) -> bool:
        others = {other: value for other, value in given.items() if other != path}
        jaxpr = jax.make_jaxpr(lambda key: _pick(model, key, others, [path]))(jax.random.key(0))
        return not used_inputs(jaxpr, [True] * len(jaxpr.out_avals))[0]

    wanted: dict[Any, Any] = given if out is None else {**given, None: out}
    fixed = [path for path in wanted if is_fixed(path)]
    free = [path for path in wanted if path not in fixed]
    if not fixed:
        raise refusal
    plants = {path: given[path] for path in free if path is not None}

    def score(part: list[Path | None], known: Mapping[Path, PyTree]) -> Any:
        return plated_log_prob(
            lambda key: _pick(model, key, known, part), [wanted[p] for p in part]
        )

    return score(free, {}) + score(fixed, plants)


def _pick(
    model: Model, key: Array, plants: Mapping[Path, PyTree], paths: Sequence[Path | None]
) -> list[Array]:
    """Some variables of a run. The path None stands for the result."""
    result, found = _run(model, key, plants)
    return [result if path is None else found[path] for path in paths]


def _run(model: Model, key: Array, plants: Mapping[Path, PyTree]) -> tuple[Any, dict[Path, PyTree]]:
    """The result and the unplanted variables, by path."""
    result, run = run_harvest(lambda: model(key), _EVERY_VARIABLE, nested(plants))
    return result, {path: value for path, value in entries(run.reaps()) if path in run.writes}
