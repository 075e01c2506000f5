"""The derived Kalman filter's value and gradient, beside one by hand and TFP's, in float64.

The models are a local level, and a trend with 12 seasons, which has 13 states. Each takes the
scales of its noise as parameters. The three values and gradients are checked to agree. A timed
call of the local level makes several evaluations in a compiled loop, as a sampler does, since one
alone would mostly measure dispatch.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from tensorflow_probability.substrates.jax import distributions as tfd

from benchmarks.measure import print_goal, print_table, side_by_side
from gemsbok import ppl

LENGTHS = 1_000, 10_000
START_SCALE = 10.0

# The state is the level, its slope, and the last 11 seasons' effects. Noise moves the first three.
MOVE = np.eye(13, k=-1)
MOVE[:3] = 0
MOVE[0, :2], MOVE[1, 1], MOVE[2, 2:] = 1, 1, -1
LOADINGS = np.eye(13)[0] + np.eye(13)[2]


def state_scales(scales):
    return jnp.zeros(13).at[:3].set(scales[1:])


def local_level(key, scales, length):
    def step(level, key):
        error, move = random.split(key)
        return level + scales[1] * random.normal(move), level + scales[0] * random.normal(error)

    start, steps = random.split(key)
    return lax.scan(step, START_SCALE * random.normal(start), random.split(steps, length))[1]


def seasonal(key, scales, length):
    def step(state, key):
        error, move = random.split(key)
        y = LOADINGS @ state + scales[0] * random.normal(error)
        return (MOVE @ state).at[:3].add(scales[1:] * random.normal(move, (3,))), y

    start, steps = random.split(key)
    return lax.scan(step, START_SCALE * random.normal(start, (13,)), random.split(steps, length))[1]


def total(innovations, variances):
    return -0.5 * (innovations**2 / variances + jnp.log(2 * np.pi * variances)).sum()


def local_level_by_hand(scales, ys):
    error, move = scales**2

    def step(belief, y):
        mean, variance = belief
        innovation, spread = y - mean, variance + error
        gain = variance / spread
        return (mean + gain * innovation, gain * error + move), (innovation, spread)

    return total(*lax.scan(step, (0.0, START_SCALE**2), ys)[1])


def seasonal_by_hand(scales, ys):
    error, move = scales[0] ** 2, jnp.diag(state_scales(scales) ** 2)

    def step(belief, y):
        mean, cov = belief
        column = cov @ LOADINGS
        innovation, spread = y - LOADINGS @ mean, LOADINGS @ column + error
        gain = column / spread
        mean, cov = mean + gain * innovation, cov - jnp.outer(gain, column)
        return (MOVE @ mean, MOVE @ cov @ MOVE.T + move), (innovation, spread)

    return total(*lax.scan(step, (jnp.zeros(13), START_SCALE**2 * jnp.eye(13)), ys)[1])


def in_tfp(move, loadings, moves, scales, ys):
    def normal(scales):
        return tfd.MultivariateNormalDiag(jnp.zeros_like(scales), scales)

    start = normal(jnp.full(len(move), START_SCALE, float))
    parts = (
        jnp.asarray(move),
        normal(moves(scales)),
        jnp.asarray(loadings)[None],
        normal(scales[:1]),
    )
    return tfd.LinearGaussianStateSpaceModel(len(ys), *parts, start).log_prob(ys[:, None])


# The simulator, its density by hand and by TFP, the scales, and the evaluations in one timed call.
MODELS = {
    "Local level": (
        local_level,
        local_level_by_hand,
        partial(in_tfp, np.ones((1, 1)), np.ones(1), lambda scales: scales[1:]),
        np.array([0.5, 0.3]),
        20,
    ),
    "Seasonal, 13 states": (
        seasonal,
        seasonal_by_hand,
        partial(in_tfp, MOVE, LOADINGS, state_scales),
        np.array([0.5, 0.3, 0.01, 0.1]),
        1,
    ),
}


@partial(jax.jit, static_argnums=0)
def at_each(log_density, points, ys):
    return lax.map(lambda scales: jax.value_and_grad(log_density)(scales, ys), points)


def compare(simulator, by_hand, by_tfp, scales, evaluations, length):
    """Milliseconds for one value and gradient by Gemsbok, by hand and by TFP."""

    def derived(scales, ys):
        return ppl.log_prob(simulator)(ys, scales, length)

    ys = simulator(random.key(0), scales, length)
    points = jnp.outer(jnp.linspace(1, 1.5, evaluations), scales)
    densities = {"derived": derived, "by hand": by_hand, "TFP": by_tfp}
    calls = {name: partial(at_each, density, points, ys) for name, density in densities.items()}
    ours, *others = (np.column_stack(call()) for call in calls.values())
    for theirs in others:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    return [1e3 * seconds / evaluations for seconds in side_by_side(calls, rounds=15).values()]


def main():
    rows = []
    with jax.enable_x64():
        for name, model in MODELS.items():
            for length in LENGTHS:
                ours, by_hand, by_tfp = times = compare(*model, length)
                rows.append((name, f"{length:,}", *times, ours / by_hand, ours / by_tfp))
    times = [f"{name} (ms)" for name in ("Gemsbok", "By hand", "TFP")]
    print_table(["Model", "Steps", *times, "Over by hand", "Over TFP"], rows)
    print_goal("Worst, over by hand", max(row[-2] for row in rows), at_most=1.2)
    print_goal("Worst, over TFP", max(row[-1] for row in rows), at_most=1)


if __name__ == "__main__":
    main()
