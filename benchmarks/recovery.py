"""Drawing a hidden chain's paths with `ppl.recover`, beside a hand-written filter and sampler."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.nn import logsumexp, softmax
from jax.scipy.stats import norm

from benchmarks.measure import print_goal, print_table, side_by_side
from gemsbok import ppl

PATHS, LENGTHS = 4000, (1000, 10_000)
AT_ONCE = 500  # paths, as a fit draws them
MOVES = np.array([[0.9, 0.07, 0.03], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]], np.float32)
MEANS = np.array([-1.0, 0.5, 2.0], np.float32)


def simulate(key, moves, means, length):
    def step(state, key):
        move, noise = random.split(key)
        state = ppl.deterministic("state", random.categorical(move, jnp.log(moves)[state]))
        return state, means[state] + random.normal(noise)

    return lax.scan(step, jnp.zeros((), int), random.split(key, length))[1]


def derived(key, y, moves, means):
    return ppl.recover(simulate)(key, y, moves, means, len(y))["state"]


def by_hand(key, y, moves, means):
    """On a log scale, as the derived one is, so that an outlier or a rare move can't underflow."""
    log_moves = jnp.log(moves)

    def forward(belief, density):
        belief = logsumexp(belief[:, None] + log_moves, 0) + density
        return (belief - logsumexp(belief),) * 2

    def backward(weights, row):
        belief, uniform = row
        state = (jnp.cumsum(softmax(belief + weights))[:-1] <= uniform).sum()
        return log_moves[:, state], state

    beliefs = lax.scan(forward, jnp.log(jnp.eye(3)[0]), norm.logpdf(y[:, None], means))[1]
    rows = beliefs, random.uniform(key, y.shape)
    return lax.scan(backward, jnp.zeros(3), rows, reverse=True)[1]


def without_logs(key, y, moves, means):
    def forward(belief, density):
        belief = (belief @ moves) * density
        return (belief / belief.sum(),) * 2

    def backward(weights, row):
        belief, uniform = row
        sums = jnp.cumsum(belief * weights)
        state = (sums[:-1] <= uniform * sums[-1]).sum()
        return moves[:, state], state

    beliefs = lax.scan(forward, jnp.eye(3)[0], norm.pdf(y[:, None], means))[1]
    return lax.scan(backward, jnp.ones(3), (beliefs, random.uniform(key, y.shape)), reverse=True)[1]


def all_paths(draw, y, means):
    """A call that draws every path. `means` has a row for each, or one that they share."""
    keys = random.split(random.key(1), (PATHS // AT_ONCE, AT_ONCE))
    batch = jax.jit(jax.vmap(draw, (0, None, None, 0 if means.ndim == 2 else None)))
    return lambda: [batch(some, y, MOVES, means) for some in keys]


def main():
    spread = 0.05 * np.random.default_rng(0).normal(size=(AT_ONCE, 3)).astype(np.float32)
    rows, ratios, growth = [], [], []
    for label, means in [("shared", MEANS), ("one set for each path", MEANS + spread)]:
        seconds = []
        for length in LENGTHS:
            y = simulate(random.key(0), MOVES, jnp.asarray(MEANS), length)
            calls = {draw: all_paths(draw, y, means) for draw in (derived, by_hand, without_logs)}
            ours, theirs = (np.concatenate(calls[draw]()).mean(0) for draw in (derived, by_hand))
            np.testing.assert_allclose(ours, theirs, atol=0.12)
            ours, hand, plain = side_by_side(calls, rounds=3).values()
            seconds.append(ours)
            ratios.append(ours / hand)
            rows.append([label, f"{length:,}", ours, hand, ours / hand, ours / plain])
        growth.append(seconds[1] / seconds[0])
    header = ["Parameters", "Steps", "Derived (s)", "By hand (s)", "Ratio", "Over no logs"]
    print_table(header, rows)
    print_goal("Worst ratio", max(ratios), at_most=2)
    print_goal("Time for ten times the steps", max(growth), at_most=13)


if __name__ == "__main__":
    main()
