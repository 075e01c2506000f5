"""Fit a regression whose rows are split between processes. No process ever holds them all.

With no arguments, this starts two processes on this machine. On a cluster, start one on each node:

    python two_processes.py --coordinator node0:1234 --num-processes 8 --process-id $RANK
    srun python two_processes.py --detect      # Slurm, Open MPI and Cloud TPU need no more
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd

ROWS_A_DEVICE = 1000
POINT = {"beta": np.array([1.0, -2.0]), "sigma": 0.5}
NUTS = {"num_chains": 2, "num_warmup": 200, "num_samples": 400}


@ppl.seed
def regression(x):
    beta = ppl.sample("beta", tfd.Normal(jnp.zeros(2), 10))
    sigma = ppl.sample("sigma", tfd.HalfNormal(5))
    ppl.sample("y", tfd.Normal(x @ beta, sigma))


def read_rows(part, count):
    """Stands in for reading one process's file."""
    rng = np.random.default_rng(part)
    x = rng.normal(size=(count, 2))
    return x, rng.normal(x @ POINT["beta"], POINT["sigma"])


def fit():
    """Every process runs all of this, with the same key."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    by_rows = jax.NamedSharding(mesh, jax.P("rows"))
    own = read_rows(jax.process_index(), ROWS_A_DEVICE * jax.local_device_count())
    x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in own)

    @jax.jit
    @jax.value_and_grad
    def log_density(latents, x, y):
        return ppl.joint_log_prob(regression)({**latents, "y": y}, x)

    value, gradient = jax.device_get(log_density(POINT, x, y))
    posterior = infer.nuts(regression, jax.random.key(0), x, observed={"y": y}, **NUTS)
    if jax.process_index() == 0:
        print(f"{jax.process_count()} processes, each with {len(own[1])} of {len(y)} rows")
        print("log-density:", value)
        print("gradient:", *gradient["beta"], gradient["sigma"])
        print("posterior means:", *(draws.mean((0, 1)) for draws in posterior.samples.values()))


def launch(script, count=2, seconds=600):
    """Run a script in several processes that meet on loopback, and print what they print."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, script, "--coordinator", address, "--num-processes", str(count)]
    # A proxy would stand between the processes.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryFile("a+") as output:
        workers = [
            subprocess.Popen([*command, "--process-id", str(i)], stdout=output, env=env)
            for i in range(count)
        ]
        deadline = time.monotonic() + seconds
        try:
            while None in (codes := [w.poll() for w in workers]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        output.seek(0)
        print(output.read(), end="")
    if codes != [0] * count:
        raise RuntimeError(f"The processes didn't all finish. Their exit codes: {codes}")


def main(script=__file__):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="the host:port of process 0")
    parser.add_argument("--num-processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--detect", action="store_true", help="ask the cluster for all three")
    flags = parser.parse_args()
    if flags.detect:
        jax.distributed.initialize()
    elif flags.coordinator:
        is_loopback = flags.coordinator.startswith("127.")
        jax.distributed.initialize(
            flags.coordinator,
            flags.num_processes,
            flags.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=flags.coordinator if is_loopback else None,
        )
    else:
        return launch(script)
    sync_global_devices("start")  # on CPUs the first meeting times out, so have it before reading
    fit()


if __name__ == "__main__":
    main()
