"""The Kalman filter and its simulation smoother, for one series.

A step maps the state x and fresh standard noise w to the emission y and the next state together:

    (y, next x) = offset + on_state @ x + on_noise @ w

So y and the next state may share noise, and either may have none. The filter takes the entries of
y in turn, and removes from every later row the part that the entry predicts, as Gram and Schmidt
do. That inverts no matrix, and a missing entry is simply passed over. The rows that are left give
the innovations and the error of the next prediction, from the error of this one and the noise.

Two things keep float32 accurate. The next covariance is a product of those rows, which is Joseph's
form, and no variances cancel in it. And what is still unknown of the start stays a square root,
apart from the rest of the covariance, so that a wide prior doesn't round small variances away.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from gemsbok._jaxpr import PyTree

_MOST_WRITTEN_OUT = 2  # entries of one emission; more are taken in a loop
_MOST_FUSED = 4096  # products in a matrix product that is written elementwise, for XLA to fuse


class Model(NamedTuple):
    """The first state is `start + start_root @ noise`. The rest may have an axis for the steps."""

    start: Array
    start_root: Array
    offset: Array
    on_state: Array
    on_noise: Array


class Belief(NamedTuple):
    """A state's distribution, given the earlier emissions. Its covariance is `cov + root root'`."""

    mean: Array
    cov: Array
    root: Array

    def times(self, rows: Array) -> Array:
        """The rows times the covariance."""
        return product(rows, self.cov) + product(product(rows, self.root), self.root.T)


class Updates(NamedTuple):
    """What each entry of an emission tells, given all before it. A missing one has no gains."""

    innovation: Array
    variance: Array
    emission_gain: Array  # how far each later entry moves with the innovation
    state_gain: Array  # and each entry of the next state

    def unpredicted(self, rows: Array) -> tuple[Array, Array]:
        """The rows of the emission and of the next state, less what earlier entries predict."""
        own, following = jnp.split(rows, [len(self.innovation)])
        if len(own) > 1 and own.size:
            own = solve_triangular(self.emission_gain.T, own, lower=True, unit_diagonal=True)
        return own, following - product(self.state_gain.T, own)


class _Rows(NamedTuple):
    """Some values, as their mean plus functions of the error in the state's mean and the noise."""

    mean: Array
    on_state: Array
    on_noise: Array


def product(a: Array, b: Array) -> Array:
    if a.size * b.shape[1] <= _MOST_FUSED:
        return (a[:, :, None] * b).sum(1)
    return jnp.matmul(a, b, precision="highest")


def applied(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(-1)


def over_steps(
    step: Callable[..., PyTree], carry: PyTree, models: Sequence[Model], rows: PyTree, reverse: bool
) -> PyTree:
    """Scan `step(carry, row, *models)`, with the models at one step, and give what it emits."""

    def changing(model: Model) -> list[Array | None]:
        pairs = zip(model, (1, 2, 1, 2, 2), strict=True)
        return [None if np.ndim(x) <= rank else x for x, rank in pairs]

    def at_step(model: Model, own: list[Array | None]) -> Model:
        return Model(*(fixed if x is None else x for x, fixed in zip(own, model, strict=True)))

    def one_step(carry: PyTree, both: tuple[list[list[Array | None]], PyTree]) -> PyTree:
        return step(carry, both[1], *map(at_step, models, both[0]))

    return lax.scan(one_step, carry, (list(map(changing, models)), rows), reverse=reverse)[1]


def _over_entries(update: Callable[..., Any], carry: PyTree, count: int) -> tuple[PyTree, Updates]:
    """`lax.scan` over the places of an emission's entries."""
    if count > _MOST_WRITTEN_OUT:
        return lax.scan(update, carry, np.arange(count))
    results = []
    for place in range(count):
        carry, result = update(carry, place)
        results.append(result)
    return carry, jax.tree.map(lambda *xs: jnp.stack(xs), *results)


def _updated(
    state: Belief, y: Array, seen: Array | None, both: tuple[_Rows, _Rows], place: Array | int
) -> tuple[tuple[_Rows, _Rows], Updates]:
    """The rows of the emission and of the next state, given one more entry of the emission."""
    entry = _Rows(*(x[place] for x in both[0]))
    with_state = applied(state.cov, entry.on_state)
    with_state += applied(state.root, applied(state.root.T, entry.on_state))

    def covariance(rows: _Rows) -> Array:
        return applied(rows.on_state, with_state) + applied(rows.on_noise, entry.on_noise)

    innovation, variance = y[place] - entry.mean, covariance(entry)
    columns = [jnp.where(np.arange(len(y)) > place, covariance(both[0]), 0), covariance(both[1])]
    if seen is not None:
        innovation, *columns = (jnp.where(seen[place], x, 0) for x in [innovation, *columns])
        variance = jnp.where(seen[place], variance, 1)
    gains = [column / variance for column in columns]

    def given(rows: _Rows, gain: Array) -> _Rows:
        on_state = rows.on_state - jnp.outer(gain, entry.on_state)
        on_noise = rows.on_noise - jnp.outer(gain, entry.on_noise)
        return _Rows(rows.mean + gain * innovation, on_state, on_noise)

    emission, following = map(given, both, gains)
    return (emission, following), Updates(innovation, variance, *gains)


def _next_variance(model: Model, variance: Array, of_emission: Array) -> Array:
    """For one state and one emission: their covariance's determinant, over the latter's variance.

    The determinant is a sum of squared minors, so nothing cancels here either. A step needn't wait
    for its gain, which halves the time of so small a loop.
    """
    ((loading,), (move,)), (error, shock) = model.on_state, model.on_noise
    unit = lax.stop_gradient(jnp.abs(model.on_noise).max())  # or a fourth power might overflow
    unit = jnp.where(unit > 0, unit, 1)
    slope = jnp.square((loading * shock - move * error) / unit).sum()
    minors = jnp.outer(error / unit, shock) - jnp.outer(shock, error / unit)
    return (slope * variance + jnp.square(minors).sum() / 2) / (of_emission * unit**-2)


def filtered(model: Model, ys: Array, seen: Array | None, reverse: bool) -> tuple[Belief, Updates]:
    """For each step, the belief in its state and the updates from its emission."""
    count, root = ys.shape[1], model.start_root
    is_scalar = count == len(root) == 1 and seen is None and 0 < model.on_noise.shape[-1] <= 4

    def step(state: Belief, row: tuple[Array, Array | None], model: Model) -> PyTree:
        def rows(part: slice) -> _Rows:
            mean = model.offset[part] + applied(model.on_state[part], state.mean)
            return _Rows(mean, model.on_state[part], model.on_noise[part])

        both = rows(np.s_[:count]), rows(np.s_[count:])
        both, updates = _over_entries(partial(_updated, state, *row), both, count)
        mean, on_state, on_noise = both[1]
        if is_scalar:
            cov = _next_variance(model, state.cov, updates.variance)
        else:
            cov = product(product(on_state, state.cov), on_state.T) + product(on_noise, on_noise.T)
        return Belief(mean, cov, product(on_state, state.root)), (state, updates)

    start = Belief(model.start, jnp.zeros((len(root), len(root)), ys.dtype), root)
    if len(root) == 1:  # a single state has no smaller variance to lose
        start = Belief(model.start, product(root, root.T), root[:, :0])
    return over_steps(step, start, [model], (ys, seen), reverse)


@partial(jax.jit, static_argnames="reverse")
def draw_path(
    model: Model, ys: Array, seen: Array | None, key: Array, reverse: bool
) -> tuple[Array, Array, Array]:
    """Draw the start's noise, and each step's state and noise, given the emissions.

    The innovations are independent, and linear in the noise. So fresh noise becomes a draw given
    the data when it is moved the least that gives the data's innovations (Matheron's rule). Only
    the errors of the filter's predictions are simulated, which stay small however the states grow.
    """
    states, updates = filtered(model, ys, seen, reverse)

    def step(error: Array, row: tuple[Updates, Array], model: Model) -> PyTree:
        update, noise = row
        joint = applied(model.on_state, error) + applied(model.on_noise, noise)
        innovation, following = update.unpredicted(joint[:, None])
        return following[:, 0], (innovation[:, 0], error)

    def errors(start_noise: Array, noise: Array) -> tuple[Array, Array]:
        """The innovations, and the errors of the predicted states."""
        first = applied(model.start_root, start_noise)
        return over_steps(step, first, [model], (updates, noise), reverse)

    def moved(_: Array, noise: list[Array]) -> list[Array]:
        innovations, pull_back = jax.vjp(lambda *noise: errors(*noise)[0], *noise)
        shortfall = (updates.innovation - innovations) / updates.variance
        moves = pull_back(shortfall if seen is None else jnp.where(seen, shortfall, 0))
        return list(map(jnp.add, noise, moves))

    shapes = model.start_root.shape[1:], (len(ys), model.on_noise.shape[-1])
    keys = jax.random.split(key)
    fresh = [jax.random.normal(k, shape, ys.dtype) for k, shape in zip(keys, shapes, strict=True)]
    # A wide prior magnifies the rounding in the start's move. A second move takes that out.
    start_noise, noise = lax.fori_loop(0, 2 if model.start_root.size else 1, moved, fresh)
    return start_noise, states.mean + errors(start_noise, noise)[1], noise
