"""Say in plain words when draws can't be trusted, for which variables, and what to try."""

import warnings
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem

import jax
import numpy as np

from gemsbok._jaxpr import marks, reached, trace
from gemsbok.effects._internal import Path, nested, show
from gemsbok.infer._model import Data, Model, Target, Task, imputed_name
from gemsbok.infer._results import quick_check
from gemsbok.infer._results.arviz import diagnostics, flatten
from gemsbok.infer._results.posterior import Posterior
from gemsbok.infer._runtime.cache import MemoKey, Work
from gemsbok.infer._types import ByPath
from gemsbok.infer._warning import warn

MAX_R_HAT = 1.01
MIN_ESS_A_CHAIN = 100


def check_chains(
    posterior: Posterior, model: Model, points: np.ndarray, target_accept: float, max_depth: int
) -> None:
    """Warn of divergences, of poor mixing, and of trees that reached their greatest depth."""
    stats, total = posterior.stats, points.shape[0] * points.shape[1]
    if count := stats["diverging"].sum():
        higher = 0.95 if target_accept < 0.95 else 1 - (1 - target_accept) / 5
        warn(
            f"{count} of {total} transitions diverged, so the draws may be biased. "
            f"{_where_diverged(model, points, stats['diverging'])} "
            f"{_noncenter_advice(model)} target_accept={higher:g}, or tighter priors."
        )
    check_mixing(posterior, model, "Run longer with posterior.extend(n), or reparameterise.")
    count = (stats["n_steps"] >= 2**max_depth - 1).sum()
    if count > 0.01 * total:
        warn(
            f"{count} of {total} transitions stopped at the maximum tree depth of {max_depth}, so "
            f"the chains move slowly, most of all in {_slowest(model, points)}. Centre and scale "
            f'the predictors, try mass="dense", or raise max_tree_depth.'
        )


def check_mixing(
    posterior: Posterior, model: Model, advice: str, max_r_hat: float = MAX_R_HAT
) -> None:
    """Warn of latents with a high R-hat or a low ESS. ArviZ judges what `quick_check` suspects."""
    chains = posterior._shape[0]
    floor, high, low = MIN_ESS_A_CHAIN * chains, {}, {}
    for name, array in _latents(posterior, model):
        draws = array.reshape(*array.shape[:2], -1)
        if draws.shape[1] < 8:
            low[name] = draws.shape[1] * chains
            continue
        if draws.size and array.dtype.kind == "f" and not np.ptp(draws, 1).any():
            low[name] = chains  # no chain moved
            continue
        if array.dtype.kind == "f" and np.isnan(draws).any():
            # A site in a branch is NaN where it didn't run. That ranks below all its values.
            draws = np.where(np.isnan(draws), np.nanmin(draws, initial=0) - 1, draws)
        if not len(suspects := quick_check.suspects(draws, floor, MAX_R_HAT)):
            continue
        table = diagnostics(draws[..., suspects].astype(float))
        r_hat = np.nan_to_num(table["r_hat"], nan=1.0, posinf=np.inf)
        ess = np.nan_to_num(np.fmin(table["ess_bulk"], table["ess_tail"]), nan=np.inf)
        if r_hat.max() > max_r_hat:
            high[_element(name, array, suspects[r_hat.argmax()])] = r_hat.max()
        if ess.min() < floor:
            low[_element(name, array, suspects[ess.argmin()])] = ess.min()
    if high:
        warn(
            f"The chains disagree: R-hat is above {max_r_hat} for {_listed(high, '.3f', True)}. "
            f"{advice} If they sit in different modes, give init values or add a constraint."
        )
    if low:
        warn(
            f"The effective sample size (ESS) is below {floor} for {_listed(low, '.0f', False)}, "
            f"so means and intervals are imprecise. {advice}"
        )


def _latents(posterior: Posterior, model: Model) -> Iterator[tuple[str, np.ndarray]]:
    for path in [*posterior._origin.latents, *map(imputed_name, model.imputed)]:
        if path in model.discrete and path not in Target(model).value_types:
            continue  # it is drawn exactly at each point, so it mixes no worse than they do
        value = reduce(getitem, path, posterior.samples)
        yield from ((name, array) for name, (_, array) in flatten(nested({path: value})).items())


def _element(name: str, array: np.ndarray, position: int) -> str:
    index = np.unravel_index(position, array.shape[2:])
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _listed(values: dict[str, float], spec: str, descending: bool) -> str:
    names = sorted(values, key=values.__getitem__, reverse=descending)
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return ", ".join(f"{name} ({values[name]:{spec}})" for name in names[:6]) + more


def _worst(model: Model, scores: np.ndarray) -> tuple[str, int]:
    index = int(np.nan_to_num(scores).argmax())
    return model.describe(index), index


def _where_diverged(model: Model, points: np.ndarray, diverged: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        shifts = (points[diverged].mean(0) - points.mean((0, 1))) / points.std((0, 1))
    site, index = _worst(model, np.abs(shifts))
    if abs(shifts[index]) * diverged.sum() ** 0.5 < 3:  # chance would do as much
        return "The divergences are not concentrated at high or low values of any one variable."
    return f"They occur most at {'low' if shifts[index] < 0 else 'high'} values of {site}."


def _noncenter_advice(model: Model) -> str:
    """The start of the advice on divergences. It names noncenter only if that could help."""
    if not (paths := model.memo.get(MemoKey(Work.CENTRED), lambda: _with_latent_parents(model))):
        return "Try"
    names = ", ".join(map(show, paths[:6])) + (" and others" if len(paths) > 6 else "")
    return (
        f"Other latents govern {names}. Where they set a scale, draw in standard units with "
        "ppl.noncenter(model, names). Otherwise try"
    )


def _with_latent_parents(model: Model) -> list[Path]:
    """The latents whose priors depend on other latents."""

    def priors(data: Data, frees: Mapping[Path, jax.Array]) -> ByPath[Path, jax.Array]:
        written = model.run(Task.DENSITY, data, jax.random.key(0), frees)
        return ByPath((path, written[path].prior) for path in model.latents)

    frees = jax.eval_shape(model.split, model.example)
    bits = ByPath((path, 1 << place) for place, path in enumerate(frees))
    found = reached(trace(priors, model.data, frees), (marks(model.data, False), bits))
    return [path for path, mark in found.items() if (mark | bits[path]) != bits[path]]


def _slowest(model: Model, points: np.ndarray) -> str:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return _worst(model, points.var((0, 1)) / np.diff(points, axis=1).var((0, 1)))[0]
