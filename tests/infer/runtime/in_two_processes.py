"""What each process of test_processes.py runs: the example, and then fits that must keep in step.

Each outcome is saved, since an assertion that failed in one process would strand the other.
"""

import contextlib
import io
import os
import pickle
import signal
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[3]))
from examples import two_processes as example
from gemsbok import infer

SHORT = {"num_chains": 3, "num_warmup": 12, "num_samples": 5, "max_tree_depth": 2}


def cases():
    from gemsbok.infer._methods.mcmc.chain import NutsChain  # which starts the backend

    me, key = jax.process_index(), jax.random.key(0)
    by_rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    own = example.read_rows(me, example.ROWS_A_DEVICE)
    x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in own)
    whole = example.read_rows(0, 20)

    def nuts(x, y, key=key, program=example.regression, **options):
        return infer.nuts(program, key, x, observed={"y": y}, **SHORT | options)

    def shared_rows():
        posterior = nuts(x, y).extend(2)
        groups = [] if me else list(posterior.to_arviz())  # one process alone may save
        return posterior.samples, groups, posterior.log_likelihood(1)["y"]

    def chains(after_advance=lambda: None, **options):
        seeds, advance = set(), NutsChain.advance

        def counted(chain, *how):
            seeds.add(chain.seed.tobytes())
            after_advance()
            return advance(chain, *how)

        NutsChain.advance = counted
        try:
            with contextlib.redirect_stderr(io.StringIO()) as shown:
                return nuts(*whole, **options).samples, len(seeds), shown.getvalue()
        finally:
            NutsChain.advance = advance

    def interrupt():
        rounds.append(None)
        if me == 1 and len(rounds) == 3:
            signal.raise_signal(signal.SIGINT)

    def fails_in_one(key, x):
        return example.regression(key, x) if me == 0 else 1 / 0

    rounds, spoilt = [], np.where((np.arange(len(own[1])) == 7) & (me == 1), np.nan, own[1])
    return {
        "shared rows": shared_rows,
        "spread": chains,
        "alone": lambda: chains(devices=jax.local_devices()),
        "interrupted": lambda: chains(interrupt, num_warmup=0, num_samples=10**6),
        "nan": lambda: nuts(x, jax.make_array_from_process_local_data(by_rows, spoilt)),
        "error": lambda: nuts(x, y, program=fails_in_one),
        "keys": lambda: nuts(x, y, jax.random.key(me)),
        "options": lambda: nuts(x, y, num_chains=1 + me),
        "rows": lambda: nuts(whole[0], whole[1] + me),
        "methods": lambda: (infer.vi, infer.mle)[me](example.regression, key, x, observed={"y": y}),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.simplefilter("ignore", infer.InferenceWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job may ignore it
    example.NUTS = SHORT | {"progress": False}
    example.main()
    outcomes = {}
    for name, case in cases().items():
        try:
            outcomes[name] = case()
        except Exception as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    Path(os.environ["OUTCOMES"], str(jax.process_index())).write_bytes(pickle.dumps(outcomes))
