"""Say in plain words when draws can't be trusted, for which variables, and what to try."""

import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gemsbok.infer._arviz import diagnostics, flatten
from gemsbok.infer._model import Model, imputed_name, nested
from gemsbok.infer._posterior import Posterior

MAX_R_HAT = 1.01
MIN_ESS_A_CHAIN = 100
_SUSPECTS = 10  # elements of each variable that go to ArviZ


class InferenceWarning(UserWarning):
    """A fit finished, but its result may not be trustworthy."""

    __module__ = "gemsbok.infer"


def warn(message: str) -> None:
    """Warn at the user's line, and every time: Python would show a repeated text only once."""
    frame: Any = inspect.currentframe()
    while frame.f_back and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame = frame.f_back
    where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
    warnings.warn_explicit(message, InferenceWarning, *where)


def check_chains(
    posterior: Posterior, model: Model, points: np.ndarray, target_accept: float, max_depth: int
) -> None:
    stats, total = posterior.stats, points.shape[0] * points.shape[1]
    if count := stats["diverging"].sum():
        higher = 0.95 if target_accept < 0.95 else 1 - (1 - target_accept) / 5
        warn(
            f"{count} of {total} transitions diverged, so the draws may be biased. "
            f"{_where_diverged(model, points, stats['diverging'])} If a scale parameter governs "
            "other latents, draw those in standard units with ppl.noncenter(model, names). "
            f"Otherwise try target_accept={higher:g}, or tighter priors."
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
        if not len(suspects := _suspects(draws, floor)):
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
        value: Any = posterior.samples
        for key in path:
            value = value[key]
        yield from ((name, array) for name, (_, array) in flatten(nested({path: value})).items())


def _suspects(draws: np.ndarray, floor: int) -> np.ndarray:
    """The elements that may fail. A quick screen, so that a healthy fit never imports ArviZ."""
    half = draws.shape[1] // 2
    scores = []
    for start in range(0, draws.shape[-1], 256):
        part = draws[:, : 2 * half, start : start + 256].astype(float)
        part = part.reshape(-1, half, part.shape[-1])
        low, middle, high = np.quantile(part, [0.05, 0.5, 0.95], (0, 1))
        views = [_ranks(part), _ranks(np.abs(part - middle)), part <= low, part <= high]
        r_hats, sizes = zip(*(_mixing(view.astype(float)) for view in views), strict=True)
        by_r_hat = (np.fmax(*r_hats[:2]) - 1) / (0.6 * (MAX_R_HAT - 1))
        by_size = 1.3 * floor / np.fmin(sizes[0], np.fmin(*sizes[2:]))
        scores.append(np.where(np.isfinite(part).all((0, 1)), np.fmax(by_r_hat, by_size), 0))
    score = np.nan_to_num(np.concatenate([np.zeros(0), *scores]))
    worst = np.argsort(-score)[:_SUSPECTS]
    return worst[score[worst] > 1]


def _ranks(draws: np.ndarray) -> np.ndarray:
    """Roughly normal scores. Ties share one."""
    flat = draws.reshape(-1, draws.shape[-1]).T
    places = np.stack([np.searchsorted(np.sort(column), column) for column in flat], -1)
    p = (places.reshape(draws.shape) + 0.5) / flat.shape[1]
    return p**0.135 - (1 - p) ** 0.135


def _mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat, and an effective sample size from the autocorrelations while they are positive."""
    chains, length, _ = draws.shape
    spectrum = np.fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length, 1)
    covariances = np.fft.irfft((np.abs(spectrum) ** 2).mean(0), axis=0)[:length] / length
    total = covariances[0] + draws.mean(1).var(0, ddof=1)
    with np.errstate(all="ignore"):
        correlations = 1 - (covariances[0] - covariances) / total
        pairs = correlations[: length // 2 * 2].reshape(length // 2, 2, -1).sum(1)
        time = 2 * np.where(np.logical_and.accumulate(pairs > 0), pairs, 0).sum(0) - 1
        r_hat = np.sqrt(total / covariances[0] * (length - 1) / length)
        return r_hat, np.where(total > 0, chains * length / np.maximum(time, 0.1), np.nan)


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
    return f"They lean most towards {'low' if shifts[index] < 0 else 'high'} values of {site}."


def _slowest(model: Model, points: np.ndarray) -> str:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return _worst(model, points.var((0, 1)) / np.diff(points, axis=1).var((0, 1)))[0]
