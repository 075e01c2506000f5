"""NUTS beside NumPyro's: 4 chains of 1,000 + 1,000, a target acceptance of 0.8, in float64.

Every setting runs in a process of its own, without a persistent cache, and NumPyro is credited
with its best setting for each posterior and each measure. The time of a new process runs from its
launch to its first posterior. ESS per second is the median over three more fits in that process:
the least bulk ESS of any element, over the seconds of the whole call, warm-up included.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arviz
import numpy as np

from benchmarks.measure import geometric_mean, print_goal, print_table
from benchmarks.posteriors import data

NUMPYRO = ["parallel-diagonal", "jitted-diagonal", "jitted-dense"]


def least_ess(draws):
    return min(float(arviz.ess(draws[..., i])) for i in range(draws.shape[-1]))


def measure(setting, name):
    """Seconds to the first posterior, then ESS per second and compilations in the later ones."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "fits.npz")
        command = [sys.executable, "-Wignore", "-m", "benchmarks.posteriors.fit", setting, name]
        environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or imports would compile every time
        start = time.perf_counter()
        with subprocess.Popen([*command, file], stdout=subprocess.PIPE, env=environment) as child:
            child.stdout.readline()
            first = time.perf_counter() - start
        if child.returncode:
            raise RuntimeError(f"The fit of {name} with {setting} failed.")
        if not file.exists():
            return first, 0.0, None
        with np.load(file) as later:
            rates = np.array(list(map(least_ess, later["draws"]))) / later["seconds"]
            return first, float(np.median(rates)), int(later["compilations"])


def compare(name):
    first, rate, compilations = measure("gemsbok", name)
    firsts, rates, _ = zip(*(measure(setting, name) for setting in NUMPYRO), strict=True)
    times = first, min(firsts), first / min(firsts)
    return name, *times, rate, max(rates), rate / max(rates), compilations


def main(names=data.NAMES):
    for setting in ("gemsbok", NUMPYRO[1]):  # so that no timed process reads a cold disk
        measure(setting, "eight_schools")
    rows = list(map(compare, names))
    header = ["New process (s)", "NumPyro", "Ratio", "ESS/s", "NumPyro", "Ratio", "Recompiled"]
    print_table(["Posterior", *header], rows)
    _, _, _, times, _, _, rates, compilations = zip(*rows, strict=True)
    print_goal("New process, geometric mean", geometric_mean(times), at_most=0.6)
    print_goal("ESS per second, geometric mean", geometric_mean(rates), at_least=2)
    print_goal("ESS per second, worst", min(rates), at_least=0.9)
    print_goal("Compilations after the first fit, new data included", sum(compilations), at_most=0)


if __name__ == "__main__":
    main(sys.argv[1:] or data.NAMES)
