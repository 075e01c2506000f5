"""The No-U-Turn sampler: `nuts` sets the chains up, and `Sampling` drives them."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Literal

import jax
import numpy as np

from gemsbok._jaxpr import PyTree
from gemsbok.infer._data.read import check_counts
from gemsbok.infer._methods.angles import centre_angles
from gemsbok.infer._model import Model, Start, Starts, Target
from gemsbok.infer._results.collect import Results
from gemsbok.infer._results.posterior import Posterior
from gemsbok.infer._runtime.cache import MemoKey, Work
from gemsbok.infer._runtime.devices import placed, spread
from gemsbok.infer._runtime.draws import host_rng, seeds
from gemsbok.infer._types import Named, Program
from gemsbok.ppl._internal import Names

MAX_DENSE = 2000  # coordinates
_AUTO_DENSE = 50


@placed(spreads=True)
def nuts(
    program: Program,
    key: jax.Array,
    /,
    *args: PyTree,
    observed: Named | None = None,
    init: Named | None = None,
    num_chains: int = 4,
    num_warmup: int = 1000,
    num_samples: int = 1000,
    target_accept: float = 0.8,
    mass: Literal["auto", "diagonal", "dense"] = "auto",
    max_tree_depth: int = 10,
    record: Names | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Posterior:
    """Draw from the posterior of `program(key, *args)` given the `observed` sites.

    `init` gives starting values for any of the latents. `mass="auto"` is dense for up to 50
    coordinates. `record` names the deterministic sites and hidden values to keep; by default all
    but huge ones are. Chains take `devices` in turn; by default they share the CPU, or spread over
    the accelerators, of every process. Ctrl-C returns the draws made so far, and `Posterior.extend`
    makes more.

    >>> import jax
    >>> from gemsbok import ppl
    >>> tfd = ppl.distributions
    >>> @ppl.seed
    ... def coin(n):
    ...     ppl.sample("heads", tfd.Binomial(n, probs=ppl.sample("p", tfd.Beta(1, 1))))
    >>> posterior = nuts(coin, jax.random.key(0), 18, observed={"heads": 13}, progress=False)
    >>> round(float(posterior.samples["p"].mean()), 1)
    0.7
    """
    check_counts(num_chains=num_chains, num_samples=num_samples, max_tree_depth=max_tree_depth)
    check_counts(0, num_warmup=num_warmup)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, but is {target_accept!r}.")
    if mass not in ("auto", "diagonal", "dense"):
        raise ValueError(f'mass must be "auto", "diagonal" or "dense", but is {mass!r}.')
    rng = host_rng(key)
    # Importing BlackJAX starts JAX's backend, after which jax.distributed can't be initialised.
    from gemsbok.infer._methods.mcmc.chain import NutsChain, NutsSettings
    from gemsbok.infer._methods.mcmc.sampling import Sampling, compile_meanwhile

    model = Model(program, args, observed)
    starts = Starts(model, init)
    if mass == "dense":
        model.check_size(MAX_DENSE, "A dense mass matrix", 'Use mass="diagonal".')
    centre_angles(model, init, rng)
    target = Target(model)
    results = Results(target, num_chains * num_samples, record)
    dense = mass == "dense" or (mass == "auto" and 1 < model.size <= _AUTO_DENSE)
    places = spread(target.gradient, devices, num_chains)
    capacity = int(np.clip(2**20 // model.size, 1, 1000))
    settings = NutsSettings(target_accept, max_tree_depth, capacity)

    def compile_sampler() -> Future[jax.stages.Compiled]:
        origin, (density, _) = np.zeros(model.size, starts.dtype), places[0]
        blank = Start(point=origin, value=origin.sum(), gradient=origin)
        chain = NutsChain.start(density, np.zeros(2, np.uint32), blank, dense)
        return compile_meanwhile(chain.lowered(settings))

    # Compiling the sampler takes longest, so all else is compiled in that time.
    memo_key = MemoKey(Work.SAMPLER, (dense, max_tree_depth, capacity))
    compiling, chains = model.memo.get(memo_key, compile_sampler), []
    for density, _ in places:
        start = starts.find(target.gradient, rng)
        chains.append(NutsChain.start(density, seeds(rng), start, dense))
    results.compile(start.point)
    wait([compiling])
    seed, are_here = int(rng.integers(2**63)), [is_here for _, is_here in places]
    run = Sampling(results=results, settings=settings, seed=seed, are_here=are_here, chains=chains)
    return run.sample(num_warmup, num_samples, progress)
