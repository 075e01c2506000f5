"""Linear-Gaussian series in many spellings. Each takes `normal(key, shape)`, a key and a number."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from gemsbok import ppl

T = 40  # more steps than are ever unrolled
X = np.random.default_rng(0).normal(size=T)
MOVE = np.array([[0.9, 0.3], [-0.2, 0.7]])
FACTOR = np.array([[1.0, 0.0], [0.6, 0.5]])
LOADINGS = np.random.default_rng(1).normal(size=(6, 2))
named = ppl.deterministic


def local_level(normal, key, p, reverse=False, length=T):
    def step(level, key):
        move, noise = random.split(key)
        level = named("level", level + p * normal(move, ()))
        return level, level + 0.5 * normal(noise, ())

    return lax.scan(step, 0.0, random.split(key, length), reverse=reverse)[1]


def trend_and_drifting_slope(normal, key, p):
    def step(state, inputs):
        noise, x = inputs
        level, trend = state["level"], state["trend"]
        effect = named("effect", state["effect"] + p * noise[1])
        state = {"level": level + trend, "trend": 0.9 * trend + 0.3 * noise[0], "effect": effect}
        return state, state["level"] + effect * x + noise[2]

    return lax.scan(step, {"level": 1.0, "trend": 0.0, "effect": 0.0}, (normal(key, (T, 3)), X))[1]


def matrices_and_a_random_start(normal, key, p, sensors=2):
    start, moves, errors = random.split(key, 3)

    def step(state, noise):
        return MOVE @ state + p * noise[0], LOADINGS[:sensors] @ state + noise[1] + noise[0][0]

    noise = normal(moves, (T, 2)) @ FACTOR.T, 0.5 * normal(errors, (T, sensors))
    return lax.scan(step, named("start", 1 + p * normal(start, (2,))), noise)[1]


def arma_with_noise(normal, key, p):
    def step(carry, _):
        key, t, state, shock, last = carry
        key, move, error = random.split(key, 3)
        new = named("shock", normal(move, ()))
        state = p * state + new + 0.4 * shock
        y = state - 0.2 * last + jnp.sin(t) + (1 + t % 3) * normal(error, ())
        return (key, t + 1, state, new, y), y

    return lax.scan(step, (key, 0, 0.0, 0.0, 0.5), length=T)[1]


def two_emissions(normal, key, p):
    def step(level, key):
        noise = normal(key, (4,))
        level = named("level", p * level + noise[0])
        return level, (level + noise[1], jnp.array([2.0, -1.0]) * level + FACTOR @ noise[2:])

    return lax.scan(step, 0.0, random.split(key, T))[1]


def walk(normal, key, p, start=0.0, length=T):
    def step(x, key):
        return (p * x + normal(key, ()),) * 2

    return lax.scan(step, start, random.split(key, length))[1]


def path_then_noise(normal, key, p):
    first, second = random.split(key)
    return named("path", walk(normal, first, p)) + X + p * normal(second, (T,))


def states_then_noise(normal, key, p):
    """The scan returns each state before its move, and the level has no noise of its own."""
    first, second, third = random.split(key, 3)

    def step(x, key):
        return jnp.stack([x[0] + x[1], p * x[1] + normal(key, ())]), x

    states = lax.scan(step, normal(first, (2,)), random.split(second, T))[1]
    return named("states", states)[:, 0] + normal(third, (T,))


def seasons(normal, key, p):
    def step(effects, key):
        effects = jnp.roll(effects, 1).at[0].set(-effects.sum()).at[0].add(p * normal(key, ()))
        return effects, effects[0]

    return lax.scan(step, jnp.array([1.0, -0.5, 0.2]), random.split(key, T))[1]


def components_added(normal, key, p):
    keys = random.split(key, 4)
    signal = walk(normal, keys[0], p) + named("seasons", seasons(normal, keys[1], p))
    return signal + named("slope", normal(keys[2], ())) * X + normal(keys[3], (T,))


def running_sums(normal, key, p):
    noise = normal(key, (2, T))
    return named("level", jnp.cumsum(jnp.cumsum(0.1 * p * noise[0]))) + noise[1]


def start_put_in_front(normal, key, p):
    first, second, third = random.split(key, 3)
    start = 2 * normal(first, ())
    path = jnp.concatenate([start[None], walk(normal, second, p, start, T - 1)])
    return named("path", path) + normal(third, (T,))


def reversed_with_a_burn_in(normal, key, p):
    return local_level(normal, key, p, reverse=True, length=T + 5)[:-5]


def noise_by_index(normal, key, p):
    noise = normal(key, (T, 2))

    def step(x, t):
        return p * x + noise[t, 0], x + noise[t, 1]

    return lax.scan(step, 0.0, jnp.arange(T))[1]


def in_lanes(series):
    def program(normal, key, p):
        return jax.vmap(lambda key, p: series(normal, key, p))(random.split(key, 2), p * X[:2])

    return program


def shaped_walks(normal, key, p):
    first, second = random.split(key)
    levels = named("levels", jnp.cumsum(normal(first, (2, T)) * jnp.stack([p, 1.0])[:, None], 1))
    return levels + normal(second, (2, T))


def shared_factor(normal, key, p):
    first, second = random.split(key)
    return named("factor", walk(normal, first, p))[:, None] * X[:3] + normal(second, (T, 3))


SERIES = {
    "local_level": local_level,
    "trend_and_drifting_slope": trend_and_drifting_slope,
    "many_sensors": lambda *args: matrices_and_a_random_start(*args, sensors=6),
    "arma_with_noise": arma_with_noise,
    "two_emissions": two_emissions,
    "path_then_noise": path_then_noise,
    "states_then_noise": states_then_noise,
    "running_sums": running_sums,
    "start_put_in_front": start_put_in_front,
    "reversed_with_a_burn_in": reversed_with_a_burn_in,
    "noise_by_index": in_lanes(noise_by_index),
    "autoregression": walk,
    "components_in_lanes": in_lanes(components_added),
    "matrices_in_lanes": in_lanes(matrices_and_a_random_start),
    "shaped_walks": shaped_walks,
    "shared_factor": shared_factor,
}
