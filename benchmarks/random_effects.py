"""The log-density of random intercepts and its gradient, beside the formula by hand, in float64.

The data and the groups are arguments of both, and there are 50 rows to a group on average. The
gradient is in the mean and in both scales. The values and the gradients are checked to agree.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import random

from benchmarks.measure import print_goal, print_table, side_by_side
from gemsbok import ppl

ROWS, ROWS_IN_A_GROUP = (100_000, 1_000_000), 50


def simulate(key, parameters, group):
    (mean, between, within), (effects, noise) = parameters, random.split(key)
    intercepts = between * random.normal(effects, (len(group) // ROWS_IN_A_GROUP,))
    return mean + intercepts[group] + within * random.normal(noise, group.shape)


def derived(parameters, y, group):
    return ppl.log_prob(simulate)(y, parameters, group)


def by_hand(parameters, y, group):
    (mean, between, within), count = parameters, len(group) // ROWS_IN_A_GROUP
    r, ratio = (y - mean) / within, (between / within) ** 2
    sums = jax.ops.segment_sum(r, group, count)
    shrink = 1 + ratio * jax.ops.segment_sum(jnp.ones_like(r), group, count)
    by_group = ratio * sums**2 / shrink - jnp.log(shrink)
    return (by_group.sum() - (r**2).sum() - len(y) * jnp.log(2 * np.pi * within**2)) / 2


def calls_for(rows):
    group = jnp.asarray(np.random.default_rng(0).integers(rows // ROWS_IN_A_GROUP, size=rows))
    y = simulate(random.key(0), (1.0, 0.7, 1.3), group)
    arguments = jnp.array([0.9, 0.8, 1.2]), y, group
    ours, theirs = (partial(jax.jit(jax.value_and_grad(f)), *arguments) for f in (derived, by_hand))
    np.testing.assert_allclose(np.hstack(ours()), np.hstack(theirs()), rtol=1e-8)
    return {(rows, "derived"): ours, (rows, "by hand"): theirs}


def main():
    with jax.enable_x64():
        seconds = side_by_side({key: call for n in ROWS for key, call in calls_for(n).items()})
    times = [(1e3 * seconds[rows, "derived"], 1e3 * seconds[rows, "by hand"]) for rows in ROWS]
    table = [
        (f"{rows:,}", *pair, pair[0] / pair[1]) for rows, pair in zip(ROWS, times, strict=True)
    ]
    print_table(["Rows", "Gemsbok (ms)", "By hand (ms)", "Ratio"], table)
    print_goal("Worst ratio to the formula by hand", max(row[-1] for row in table), at_most=1.5)
    # Linear cost gives 1, and a little more once the rows no longer fit in the processor's cache.
    power = np.log(times[1][0] / times[0][0]) / np.log(ROWS[1] / ROWS[0])
    print_goal("The power of the rows that time grows as", power, at_most=1.25)


if __name__ == "__main__":
    main()
