"""The Kalman filter and its simulation smoother, for one series.

A step maps the state x and fresh standard noise w to the emission y and the next state together:

    (y, next x) = offset + on_state @ x + on_noise @ w

So y and the next state may share noise, and either may have none. The filter forms their joint
normal distribution, and conditions it on one entry of y at a time. That inverts no matrix, and a
missing entry is simply passed over.

Two things keep float32 accurate. Each update is in Joseph's form, a product in which no variances
cancel. And what is still unknown of the start stays a square root, apart from the rest of the
covariance, so that a wide prior doesn't round the small variances away.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_WRITTEN_OUT = 4  # entries of one emission; more are taken in a loop
_MOST_FUSED = 512  # products in a matrix product that is written elementwise, so that XLA fuses it
_ULPS = 16


class Model(NamedTuple):
    """The first state is `start + start_root @ noise`. The rest may have an axis for the steps."""

    start: Array
    start_root: Array
    offset: Array
    on_state: Array
    on_noise: Array


class _Normal(NamedTuple):
    """A normal vector whose covariance is `cov + root @ root.T`."""

    mean: Array
    cov: Array
    root: Array


class _Update(NamedTuple):
    """What one entry of an emission tells, given all before it."""

    innovation: Array
    variance: Array
    gain: Array  # how far each entry of the emission and the next state moves with the innovation


def _product(a: Array, b: Array) -> Array:
    if a.size * b.shape[1] <= _MOST_FUSED:
        return (a[:, :, None] * b).sum(1)
    return jnp.matmul(a, b, precision="highest")


def _applied(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(-1)


def _over_steps(
    model: Model, step: Callable[..., Any], carry: Any, rows: Any, reverse: bool
) -> Any:
    """Scan `step(offset, on_state, on_noise, carry, row)`, and give what it emits."""
    arrays = model.offset, model.on_state, model.on_noise
    changing = [x if x.ndim > rank else None for x, rank in zip(arrays, (1, 2, 2), strict=True)]

    def one_step(carry: Any, both: tuple[list[Array | None], Any]) -> Any:
        own = [fixed if x is None else x for x, fixed in zip(both[0], arrays, strict=True)]
        return step(*own, carry, both[1])

    return lax.scan(one_step, carry, (changing, rows), reverse=reverse)[1]


def _over_entries(update: Callable[..., Any], joint: Any, count: int) -> Any:
    """`lax.scan` over the places of an emission's entries."""
    if count > _MOST_WRITTEN_OUT:
        # Each update has a matrix of its own, too much to keep for the gradient of a whole series.
        return jax.checkpoint(lambda joint: lax.scan(update, joint, np.arange(count)))(joint)
    results = []
    for place in range(count):
        joint, result = update(joint, place)
        results.append(result)
    return joint, jax.tree.map(lambda *xs: jnp.stack(xs), *results)


def _conditioned(y: Array, seen: Array | None, joint: _Normal, i: Any) -> tuple[_Normal, _Update]:
    """The joint distribution, given entry i of the emission."""
    mean, cov, root = joint
    column, innovation = cov[:, i] + _applied(root, root[i]), y[i] - mean[i]
    variance = column[i]
    if seen is not None:
        column, innovation = jnp.where(seen[i], column, 0), jnp.where(seen[i], innovation, 0)
        variance = jnp.where(seen[i], variance, 1)
    gain = column / variance
    cov -= jnp.outer(gain, cov[i])
    cov -= jnp.outer(cov[:, i], gain)
    given = _Normal(mean + gain * innovation, cov, root - jnp.outer(gain, root[i]))
    return given, _Update(innovation, variance, gain)


def _filtered(model: Model, ys: Array, seen: Array | None, reverse: bool) -> tuple[Array, _Update]:
    """For each step, the state's mean given the earlier emissions, and the entries' updates."""
    count, (size, width) = ys.shape[1], model.start_root.shape

    def step(offset: Array, on_state: Array, on_noise: Array, state: _Normal, row: Any) -> Any:
        joint = _Normal(
            offset + _applied(on_state, state.mean),
            _product(_product(on_state, state.cov), on_state.T),
            jnp.concatenate([_product(on_state, state.root), on_noise], 1),
        )
        (mean, cov, root), updates = _over_entries(partial(_conditioned, *row), joint, count)
        root, fresh = root[count:, :width], root[count:, width:]
        after = _Normal(mean[count:], cov[count:, count:] + _product(fresh, fresh.T), root)
        return after, (state.mean, updates)

    start = _Normal(model.start, jnp.zeros((size, size), ys.dtype), model.start_root)
    return _over_steps(model, step, start, (ys, seen), reverse)


def _least_variance(model: Model, count: int) -> Array:
    """For each entry, the variance that rounding may leave where the earlier ones fix it.

    It is zero if the entry has fresh noise that the earlier entries of its step don't share.
    """
    _, root, _, on_state, on_noise = lax.stop_gradient(model)
    eps, size = jnp.finfo(root.dtype).eps, len(root)
    own, moves = on_noise[..., :count, :], on_state[..., count:, :] ** 2
    spread = (on_noise[..., count:, :] ** 2).sum(-1).reshape(-1, size).max(0)
    spread += _ULPS * eps * (root**2).sum(-1)
    moves = jnp.minimum(moves.reshape(-1, size, size).max(0), 1)
    spread = lax.fori_loop(1, size, lambda _, x: jnp.maximum(x, (moves * x).max(1)), spread)
    whole = (own**2).sum(-1)
    least = _ULPS * eps * (_applied(on_state[..., :count, :] ** 2, spread) + _ULPS * eps * whole)
    unshared = whole
    if count > 1:
        tall = jnp.concatenate([own, jnp.zeros((*own.shape[:-1], count), own.dtype)], -1).mT
        unshared = jnp.diagonal(jnp.linalg.qr(tall, mode="r"), 0, -2, -1) ** 2
    return jnp.where(unshared > (_ULPS * eps) ** 2 * whole, 0, least)


@partial(jax.jit, static_argnames="reverse")
def log_densities(model: Model, ys: Array, seen: Array | None, reverse: bool) -> Array:
    """Each step's log-density, given the earlier ones. It is NaN where they fix an entry."""
    innovation, variance, _ = _filtered(model, ys, seen, reverse)[1]
    terms = -0.5 * (innovation**2 / variance + jnp.log(2 * np.pi * variance))
    terms = jnp.where(variance > _least_variance(model, ys.shape[1]), terms, np.nan)
    return (terms if seen is None else jnp.where(seen, terms, 0)).sum(1)


@partial(jax.jit, static_argnames="reverse")
def draw_path(
    model: Model, ys: Array, seen: Array | None, key: Array, reverse: bool
) -> tuple[Array, Array, Array]:
    """Draw the start's noise, and each step's state and noise, given the emissions.

    The innovations are independent, and linear in the noise. So fresh noise becomes a draw given
    the data when it is moved the least that gives the data's innovations (Matheron's rule). Only
    the errors of the filter's predictions are simulated, which stay small however the states grow.
    """
    means, updates = _filtered(model, ys, seen, reverse)
    count = ys.shape[1]

    def errors(start_noise: Array, noise: Array) -> tuple[Array, Array]:
        """The errors of the predicted emissions, and of the predicted states."""

        def step(_: Array, on_state: Array, on_noise: Array, error: Array, row: Any) -> Any:
            gains, fresh = map(jnp.asarray, row)
            joint = _applied(on_state, error) + _applied(on_noise, fresh)
            joint, missed = _over_entries(lambda x, i: (x - gains[i] * x[i], x[i]), joint, count)
            return joint[count:], (missed, error)

        first = _applied(model.start_root, start_noise)
        return _over_steps(model, step, first, (updates.gain, noise), reverse)

    shapes = model.start_root.shape[1:], (len(ys), model.on_noise.shape[-1])
    keys = jax.random.split(key)
    fresh = [jax.random.normal(k, shape, ys.dtype) for k, shape in zip(keys, shapes, strict=True)]
    innovations, pull_back = jax.vjp(lambda *noise: errors(*noise)[0], *fresh)
    shortfall = (updates.innovation - innovations) / updates.variance
    moves = pull_back(shortfall if seen is None else jnp.where(seen, shortfall, 0))
    start_noise, noise = map(jnp.add, fresh, moves)
    return start_noise, means + errors(start_noise, noise)[1], noise
