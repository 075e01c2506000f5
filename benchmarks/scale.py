"""A regression on 100,000 and 1,000,000 rows: does anything grow faster than the data?

There are two models of five predictors, in float32. "normal" has a TFP site and takes its data as
an argument. "censored" has a simulator and closes over its data. Each records the mean of every
row as a deterministic site, as people do.

- Time is that of one compiled gradient, with the sizes taking turns in one process.
- Memory is the peak resident size of a new process that makes the data, runs one NUTS chain,
  and calls `summary`, `to_arviz` and `save`, for each size in rising order. It starts with 1,000
  rows, and that peak is subtracted, which leaves out the imports. To keep the run short, a draw is
  one leapfrog step, and draws times rows is 70 million, which would take 267 MiB.
- The program is the text of all that a fit handed to the compiler. Data that was baked in
  would add at least 8 characters a number.
- The chain is then extended by half its draws, which should not raise the peak.
- Last, two new processes make the same small fit with one persistent compilation cache.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import print_goal, print_table, side_by_side
from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd

FEW, SIZES, PREDICTORS, DRAWS_TIMES_ROWS = 1000, (100_000, 1_000_000), 5, 70_000_000
MODELS = ("normal", "censored")
SHORT = {"num_warmup": 20, "num_samples": 5}
KEY, MIB = jax.random.key(0), 2**20


def problem(name, rows):
    """The program, its arguments and the observed data."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, PREDICTORS), np.float32)
    y = x.sum(1) + rng.standard_normal(rows, np.float32)

    def linear(x):
        beta = ppl.sample("beta", tfd.Normal(jnp.zeros(PREDICTORS), 10))
        return ppl.deterministic("mean", x @ beta), ppl.sample("sigma", tfd.HalfNormal(5))

    def normal(x):
        ppl.sample("y", tfd.Normal(*linear(x)))

    def censored():
        mean, sigma = linear(x)
        ppl.sample("y", lambda key: jnp.maximum(mean + sigma * jax.random.normal(key, y.shape), 0))

    if name == "normal":
        return ppl.seed(normal), (x,), {"y": y}
    return ppl.seed(censored), (), {"y": np.maximum(y, 0)}


def gradient_call(name, rows):
    program, args, observed = problem(name, rows)
    density = infer.unconstrain(program, KEY, *args, observed=observed)
    gradient = jax.jit(jax.value_and_grad(lambda u, f: f(u)))
    return lambda: gradient(density.start, density.log_density)


def peak_bytes():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage also counts the process that started this one
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fit_and_store(name, rows, folder):
    jax.config.update("jax_dump_ir_to", f"{folder}/{rows}")
    program, args, observed = problem(name, rows)
    options = {"num_chains": 1, "num_warmup": 20, "max_tree_depth": 1, "progress": False}
    if rows == FEW:  # here the means and the likelihood are small enough to be kept unasked
        options["record"] = []
    draws = DRAWS_TIMES_ROWS // rows if rows > FEW else 10
    posterior = infer.nuts(program, KEY, *args, observed=observed, num_samples=draws, **options)
    peaks = []
    for more in (0, draws // 2):
        posterior = posterior.extend(more, progress=False) if more else posterior
        posterior.summary()
        posterior.save(f"{folder}/fit.nc", log_likelihood=False if rows == FEW else None)
        peaks.append(peak_bytes())
    texts = Path(folder, str(rows)).iterdir()
    return {"peaks": peaks, "program": sum(path.stat().st_size for path in texts)}


def fit_each_size(name, folder):
    return [fit_and_store(name, rows, folder) for rows in (FEW, *SIZES)]


def fit_with_cache(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    program, args, observed = problem("censored", FEW)
    start = time.perf_counter()
    infer.nuts(program, KEY, *args, observed=observed, record=[], progress=False, **SHORT)
    counts = (events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("misses", "hits"))
    return [*counts, time.perf_counter() - start]


def in_new_process(function, *args):
    command = [sys.executable, "-m", "benchmarks.scale", function.__name__, json.dumps(args)]
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    root = Path(__file__).parent.parent
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env, cwd=root)
    return json.loads(done.stdout.splitlines()[-1])


def measure(name):
    """For each size: milliseconds, MiB, further MiB after extending, and KiB of program."""
    seconds = side_by_side({rows: gradient_call(name, rows) for rows in SIZES}, rounds=11)
    with tempfile.TemporaryDirectory() as folder:
        runs = dict(zip((FEW, *SIZES), in_new_process(fit_each_size, name, folder), strict=True))
    return [
        (
            1e3 * seconds[rows],
            (runs[rows]["peaks"][0] - runs[FEW]["peaks"][1]) / MIB,
            (runs[rows]["peaks"][1] - runs[rows]["peaks"][0]) / MIB,
            runs[rows]["program"] / 1024,
        )
        for rows in SIZES
    ]


def main():
    results = {name: measure(name) for name in MODELS}
    header = ["Model", "Rows", "Data, MiB", "Gradient, ms", "Peak, MiB"]
    print_table(
        [*header, "More after extending, MiB", "Program, KiB"],
        [
            (name, f"{rows:,}", 4 * rows * (PREDICTORS + 1) / MIB, *figures)
            for name in MODELS
            for rows, figures in zip(SIZES, results[name], strict=True)
        ],
    )
    for name, (small, large) in results.items():
        table = 4 * (DRAWS_TIMES_ROWS // 2) / MIB  # if the new draws were stored for each row
        print_goal(f"{name}: time for ten times the rows", large[0] / small[0], at_most=15)
        print_goal(f"{name}: peak for ten times the rows", large[1] / small[1], at_most=10)
        print_goal(f"{name}: growth, in % of draws times rows", 100 * large[2] / table, at_most=25)
        print_goal(f"{name}: program for ten times the rows", large[3] / small[3], at_most=1.1)
    print()
    with tempfile.TemporaryDirectory() as folder:
        runs = [(order, *in_new_process(fit_with_cache, folder)) for order in ("First", "Second")]
    print_table(["Process", "Programs compiled", "Read from the cache", "Fit, s"], runs)
    print_goal("Programs that the second process compiles", runs[1][1], at_most=0)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        warnings.simplefilter("ignore", infer.InferenceWarning)
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
