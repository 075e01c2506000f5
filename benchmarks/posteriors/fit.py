"""One process of the fitting benchmark: `python -m benchmarks.posteriors.fit SETTING NAME FILE`.

It prints a line as soon as its first posterior is finished. It then fits again with other keys,
and last on other data, and saves the draws, the seconds and the count of compilations to FILE.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks.posteriors import data, shared

CHAINS, WARMUP, DRAWS, REFITS = 4, 1000, 1000, 3


def with_gemsbok(name):
    from benchmarks.posteriors import in_gemsbok
    from gemsbok import infer

    def fit(seed, arrays):
        given = {"observed": shared.observed(name, arrays), "init": data.STARTS.get(name)}
        model, key = getattr(in_gemsbok, name), jax.random.key(seed)
        return infer.nuts(model, key, arrays, **given, progress=False).samples

    return fit


def with_numpyro(name, method, mass):
    """The method "jitted" compiles one whole chain, and runs it on a thread for each."""
    if method == "parallel":
        jax.config.update("jax_num_cpu_devices", CHAINS)
    from numpyro.infer import MCMC, NUTS, init_to_value

    from benchmarks.posteriors import in_numpyro

    def run(key, arrays, **chains):
        start = init_to_value(values=data.STARTS.get(name, {}))
        kernel = NUTS(getattr(in_numpyro, name), dense_mass=mass == "dense", init_strategy=start)
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False, **chains)
        mcmc.run(key, arrays)
        return mcmc.get_samples(group_by_chain=True)

    def fit(seed, arrays):
        return run(jax.random.key(seed), arrays, num_chains=CHAINS, chain_method=method)

    one_chain = jax.jit(lambda seed, arrays: run(jax.random.key(seed), arrays))

    def fit_jitted(seed, arrays):
        one_chain.lower(0, arrays).compile()
        with ThreadPoolExecutor(CHAINS) as pool:
            seeds = range(CHAINS * seed, CHAINS * (seed + 1))
            chains = list(pool.map(lambda s: jax.device_get(one_chain(s, arrays)), seeds))
        return jax.tree.map(lambda *each: np.concatenate(each), *chains)

    return fit_jitted if method == "jitted" else fit


def main(setting, name, file):
    jax.config.update("jax_enable_x64", True)
    fit = with_gemsbok(name) if setting == "gemsbok" else with_numpyro(name, *setting.split("-"))
    arrays = data.load(name)
    jax.block_until_ready(fit(0, arrays))
    print("finished", flush=True)
    if setting != "gemsbok" and not setting.startswith("jitted"):
        return  # it would compile again
    compilations, seconds, draws = [], [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    for seed in range(1, REFITS + 1):
        start = time.perf_counter()
        samples = jax.device_get(fit(seed, arrays))
        seconds.append(time.perf_counter() - start)
        draws.append(np.dstack([x.reshape(CHAINS, DRAWS, -1) for x in samples.values()]))
    fit(0, data.simulate(name, seed=1))
    np.savez(file, draws=draws, seconds=seconds, compilations=sum(compilations))


if __name__ == "__main__":
    main(*sys.argv[1:])
