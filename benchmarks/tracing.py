"""The time to trace the joint density of many scalar sites to a jaxpr, beside NumPyro's.

The model is a Python loop in which each normal site is centred on the one before. Each figure is
the least CPU time of several traces, taken in turn, each of a function that JAX hasn't seen.
"""

import gc
import time

import jax
import numpy as np
import numpyro
from numpyro.infer.util import log_density

from benchmarks.measure import print_goal, print_table
from gemsbok import ppl


def walk(sample, distributions, sites):
    x = 0.0
    for index in range(sites):
        x = sample(f"x{index}", distributions.Normal(x, 1.0))


def with_gemsbok(values):
    model = ppl.seed(lambda: walk(ppl.sample, ppl.distributions, len(values)))
    return ppl.joint_log_prob(model)(values)


def with_numpyro(values):
    return log_density(walk, (numpyro.sample, numpyro.distributions, len(values)), {}, values)[0]


def seconds_to_trace(density, sites):
    values = {f"x{index}": np.float32(index % 3) for index in range(sites)}
    gc.collect()
    start = time.process_time()
    jax.make_jaxpr(lambda values: density(values))(values)
    return time.process_time() - start


def main():
    few = {"x0": 0.5, "x1": -1.0, "x2": 2.0}
    np.testing.assert_allclose(with_gemsbok(few), with_numpyro(few), rtol=1e-6)
    rows = []
    for sites, repeats in ((100, 5), (1000, 5), (10_000, 1)):
        both = with_gemsbok, with_numpyro
        turns = [[seconds_to_trace(f, sites) for f in both] for _ in range(repeats)]
        ours, theirs = map(float, np.min(turns, axis=0))
        rows.append((f"{sites:,}", ours, theirs, ours / theirs))
    print_table(["Sites", "Gemsbok (s)", "NumPyro (s)", "Ratio"], rows)
    print_goal("1,000 sites, over NumPyro", rows[1][-1], at_most=1)
    print(f"Time for a site among 10,000, over one among 1,000: {rows[2][1] / rows[1][1] / 10:.2f}")


if __name__ == "__main__":
    main()
