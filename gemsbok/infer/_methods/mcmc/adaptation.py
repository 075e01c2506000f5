"""Fit the sampler's linear change of coordinates to warm-up draws. It runs on the host.

Draws show how wide the posterior is, and their gradients how narrow. The geometric mean of the
two views, which nutpie uses too, is exact for a Gaussian after far fewer draws than either alone.
"""

from typing import NamedTuple

import numpy as np


class Preconditioner(NamedTuple):
    """Coordinates z in which the target should look standard: u = center + scale z."""

    center: np.ndarray
    scale: np.ndarray  # a vector, or a matrix

    def forward(self, z: np.ndarray) -> np.ndarray:
        return self.center + (self.scale * z if self.scale.ndim == 1 else z @ self.scale.T)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in u, as one in z."""
        return self.scale * gradient if self.scale.ndim == 1 else gradient @ self.scale

    @property
    def widths(self) -> np.ndarray:
        return self.scale if self.scale.ndim == 1 else np.linalg.norm(self.scale, axis=1)


def window_ends(num_warmup: int) -> list[int]:
    """After which steps the scale is fitted anew. The steps left over tune the step size alone."""
    last = num_warmup - max(num_warmup // 8, min(50, num_warmup // 2))
    ends, length = [0], 10
    while ends[-1] + length <= last:
        ends.append(ends[-1] + length)
        length = max(10, ends[-1] // 2)
    if len(ends) > 1:
        ends[-1] = last
    return ends[1:]


def first_scale(gradient: np.ndarray, dense: bool) -> np.ndarray:
    """A scale before there are any draws: the steeper a coordinate is, the narrower."""
    widths = np.clip(np.abs(gradient), 1.0, 1e20) ** -0.5
    return np.diag(widths) if dense else widths


def fitted_scale(draws: np.ndarray, gradients: np.ndarray, old: Preconditioner) -> np.ndarray:
    """A new scale, diagonal or dense as the old one is, from draws and their gradients in u."""
    draws, gradients = (x - x.mean(0, float) for x in (draws, gradients))
    with np.errstate(all="ignore"):
        widths = ((draws**2).sum(0) / (gradients**2).sum(0)) ** 0.25
    # A chain that hasn't moved, or a gradient that hasn't changed, says nothing.
    widths = np.where(np.isfinite(widths) & (widths > 0), widths, old.widths)
    if old.scale.ndim == 1:
        return widths
    count, size = draws.shape
    if 1 + np.count_nonzero(np.diff(draws[:, 0])) < max(20, 2 * size):
        return np.diag(widths)
    draws, gradients = draws / widths, gradients * widths
    wide, narrow = (x.T @ x / count + 1e-8 * np.eye(size) for x in (draws, gradients))
    if not (np.isfinite(wide).all() and np.isfinite(narrow).all()):
        return np.diag(widths)
    root, inverse_root = _roots(narrow)
    scale, whiten = _roots(inverse_root @ _roots(root @ wide @ root)[0] @ inverse_root)
    # Along a curved ridge the gradients' view is too narrow, and a chain would never leave the
    # middle. So if the draws are wider anywhere than chance could make them, they decide.
    widest = np.linalg.eigvalsh(whiten @ wide @ whiten)[-1]
    if count >= 50 and widest > (1 + np.sqrt(2 * size / count)) ** 2:
        scale = _roots((count * wide + 5 * np.diag(np.diag(wide))) / (count + 5))[0]
    return widths[:, None] * scale


def _roots(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The symmetric square root, and its inverse."""
    values, vectors = np.linalg.eigh(matrix)
    roots = np.sqrt(np.maximum(values, 1e-14 * values[-1]))
    return (vectors * roots) @ vectors.T, (vectors / roots) @ vectors.T
