"""A quick look for elements that mix badly, so that a healthy fit never imports ArviZ."""

from functools import lru_cache

import numpy as np

_MOST_SUSPECTS = 10
_AT_ONCE = 64  # elements


def suspects(draws: np.ndarray, min_ess: float, max_r_hat: float) -> np.ndarray:
    """The elements of (chains, draws, elements) that may miss those marks, worst first."""
    half, scores = draws.shape[1] // 2, [np.zeros(0)]
    for start in range(0, draws.shape[-1], _AT_ONCE):
        part = np.moveaxis(draws[:, : 2 * half, start : start + _AT_ONCE], -1, 0)
        part = np.ascontiguousarray(part.reshape(len(part), -1), float)
        count, ordered = part.shape[1], np.sort(part)
        low, middle, high = (ordered[:, [int(q * (count - 1))]] for q in (0.05, 0.5, 0.95))
        with np.errstate(all="ignore"):
            views = [_ranks(np.abs(part - middle)), _ranks(part), part <= low, part <= high]
            halves = np.array(views, np.float32).reshape(4, len(part), -1, half)
            by_r_hat = (np.fmax(*_r_hat(halves[:2])) - 1) / (0.6 * (max_r_hat - 1))
            by_size = 1.3 * min_ess / np.fmin.reduce(_ess(halves[1:]))
        scores.append(np.where(np.isfinite(part).all(1), np.fmax(by_r_hat, by_size), 0))
    score = np.nan_to_num(np.concatenate(scores))
    worst = np.argsort(-score)[:_MOST_SUSPECTS]
    return worst[score[worst] > 1]


def _ranks(rows: np.ndarray) -> np.ndarray:
    """Roughly normal scores. Ties share one."""
    scores, table = np.empty(rows.shape, np.float32), _normal_scores(rows.shape[1])
    places = np.arange(rows.shape[1])
    for row, order, out in zip(rows, np.argsort(rows), scores, strict=True):
        is_new = np.diff(row[order], prepend=np.nan) != 0
        out[order] = table[np.maximum.accumulate(places * is_new)]
    return scores


@lru_cache(maxsize=1)
def _normal_scores(count: int) -> np.ndarray:
    p = (np.arange(count) + 0.5) / count
    return p**0.135 - (1 - p) ** 0.135


def _r_hat(draws: np.ndarray) -> np.ndarray:
    length, within = draws.shape[-1], draws.var(-1).mean(-1)
    return np.sqrt((1 + draws.mean(-1).var(-1, ddof=1) / within) * (length - 1) / length)


def _ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size, by Geyer's initial monotone sequence of autocorrelations."""
    (chains, length), means = draws.shape[-2:], draws.mean(-1)
    spectrum = np.fft.rfft(draws - means[..., None], 2 * length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
    covariances = np.fft.irfft(power)[..., : length // 2 * 2] / length
    total = covariances[..., :1] + means.var(-1, ddof=1, keepdims=True)
    correlations = 1 - (covariances[..., :1] * length / (length - 1) - covariances) / total
    pairs = correlations[..., ::2] + correlations[..., 1::2]
    time = 2 * np.maximum(np.minimum.accumulate(pairs, -1), 0).sum(-1) - 1
    return np.where(total[..., 0] > 0, chains * length / np.maximum(time, 0.1), np.nan)
