"""The log-density of a series, from the Kalman filter's innovations, and its derivative."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._density.state_space.filter import (
    Belief,
    Model,
    Updates,
    applied,
    filtered,
    over_steps,
    product,
)

_ULPS = 16


@partial(jax.jit, static_argnames="reverse")
def log_densities(model: Model, ys: Array, seen: Array | None, reverse: bool) -> Array:
    """Each step's log-density, given the earlier ones. It is NaN where they fix an entry."""
    innovation, variance = _innovations(model, ys, seen, reverse)
    least = jnp.atleast_2d(_least_variance(model, ys.shape[1])).T
    terms = -0.5 * (innovation**2 / variance + jnp.log(2 * np.pi * variance))
    terms += jnp.where(variance > least, 0, np.nan)
    return (terms if seen is None else jnp.where(seen.T, terms, 0)).sum(0)


def _least_variance(model: Model, count: int) -> Array:
    """For each entry, the variance that rounding may leave where the earlier ones fix it.

    It is zero if the entry has fresh noise that the earlier entries of its step don't share.
    """
    _, root, _, on_state, on_noise = lax.stop_gradient(model)
    error, size = _ULPS * jnp.finfo(root.dtype).eps, len(root)
    # A root's rounding is squared in a variance. So is all rounding, if there is just one state.
    of_noise = (on_noise[..., count:, :] ** 2).sum(-1).reshape(-1, size).max(0)
    left = error**2 * (root**2).sum(-1) + (error if size > 1 else error**2) * of_noise
    moves = jnp.minimum(on_state[..., count:, :] ** 2, 1).reshape(-1, size, size).max(0)
    left = lax.fori_loop(1, size, lambda _, x: jnp.maximum(x, (moves * x).max(1)), left)
    own = on_noise[..., :count, :]
    whole = unshared = (own**2).sum(-1)
    if count > 1:
        tall = jnp.concatenate([own, jnp.zeros((*own.shape[:-1], count), own.dtype)], -1).mT
        unshared = jnp.diagonal(jnp.linalg.qr(tall, mode="r"), 0, -2, -1) ** 2
    least = applied(on_state[..., :count, :] ** 2, left) + error**2 * whole
    return jnp.where(unshared > error**2 * whole, 0, least)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _innovations(model: Model, ys: Array, seen: Array | None, reverse: bool) -> tuple[Array, Array]:
    """Each entry less its prediction from those before it, and the variance of that.

    The steps are on the last axis, along which XLA vectorises. The barrier keeps them there.
    """
    updates = filtered(model, ys, seen, reverse)[1]
    return lax.optimization_barrier((updates.innovation.T, updates.variance.T))


@partial(_innovations.defjvp, symbolic_zeros=True)
def _with_slopes(reverse: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """Run the filter, and then a linear loop for its derivative.

    That loop is far smaller than the one that JAX would derive, and a gradient keeps only the
    gains for it, unless the matrix on the state moves too.
    """
    model, ys, seen = primals
    change, d_ys, _ = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents)
    states, updates = filtered(model, ys, seen, reverse)
    d_mean = jnp.zeros_like(model.start) if change.start is None else change.start
    half = jnp.zeros_like(states.cov[0])
    if change.start_root is not None:
        half = product(change.start_root, model.start_root.T)
    step = jax.checkpoint(_slope_of_step, prevent_cse=False)
    rows = None if change.on_state is None else states, updates, d_ys
    slopes = over_steps(step, (d_mean, half), [model, change], rows, reverse)
    slopes = [x if seen is None else jnp.where(seen, x, 0) for x in slopes]
    return (updates.innovation.T, updates.variance.T), (slopes[0].T, slopes[1].T)


def _slope_of_step(
    carry: tuple[Array, Array],
    row: tuple[Belief, Updates, Array | None],
    model: Model,
    change: Model,
) -> PyTree:
    """The change in the next belief and in the innovations. A change that is zero is None.

    With the gains held where they are, the innovations and the next state's error are uncorrelated,
    and a change in the model or the belief adds a little to their covariance. To first order, what
    it adds on the diagonal changes their variances. The rest changes what each innovation predicts
    of the later ones and of the next state. A change in a covariance is carried as a matrix, its
    half, to which its transpose must be added.
    """
    (d_mean, d_half), (state, update, d_y) = carry, row
    rows, shift = update.unpredicted(model.on_state), applied(model.on_state, d_mean)
    # Half of what is added to the covariance is the sum of `left @ right.T` over these pairs.
    pairs: list[tuple[Sequence[Array], Sequence[Array]]] = [
        (tuple(product(block, d_half) for block in rows), rows)
    ]
    if change.offset is not None:
        shift += change.offset
    if d_y is not None:
        shift -= jnp.pad(d_y, (0, len(d_mean)))
    if change.on_state is not None:
        shift += applied(change.on_state, state.mean)
        moved, own = update.unpredicted(change.on_state), tuple(map(state.times, rows))
        pairs.append((moved, own))
    if change.on_noise is not None:
        moved, own = update.unpredicted(change.on_noise), update.unpredicted(model.on_noise)
        pairs.append((moved, own))

    def half(first: int, second: int) -> Array:
        return jnp.asarray(sum(product(left[first], right[second].T) for left, right in pairs))

    among, across = half(0, 0) + half(0, 0).T, half(1, 0) + half(0, 1).T
    predicted, d_mean = (block[:, 0] for block in update.unpredicted(shift[:, None]))
    weights, d_variance = update.innovation / update.variance, among[0]
    if len(weights) > 1:
        predicted += applied(jnp.tril(among, -1), weights)
        d_variance = jnp.diagonal(among)
    return (d_mean + applied(across, weights), half(1, 1)), (-predicted, d_variance)
