"""The No-U-Turn sampler: `nuts` sets the chains up, and `_Sampling` drives them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np

from gemsbok._jaxpr import PyTree
from gemsbok.infer._data.read import check_counts
from gemsbok.infer._methods.angles import centre_angles
from gemsbok.infer._methods.mcmc.adaptation import window_ends
from gemsbok.infer._methods.mcmc.chain_pool import ChainPool, compile_meanwhile
from gemsbok.infer._model.initialise import Start, Starts
from gemsbok.infer._model.log_density import Target
from gemsbok.infer._model.model import Model
from gemsbok.infer._results.collect import Results
from gemsbok.infer._results.diagnostics import check_chains
from gemsbok.infer._results.posterior import Posterior
from gemsbok.infer._runtime.cache import MemoKey, Work
from gemsbok.infer._runtime.devices import placed, spread
from gemsbok.infer._runtime.processes import check_same, is_together, slowest
from gemsbok.infer._runtime.progress import progress_bar
from gemsbok.infer._runtime.seeds import host_rng, seeds
from gemsbok.infer._types import Named, Program
from gemsbok.infer._warning import warn
from gemsbok.ppl._internal import Names

# Importing BlackJAX starts JAX's backend, after which jax.distributed can't be initialised.
if TYPE_CHECKING:
    from gemsbok.infer._methods.mcmc.chain import NutsChain, NutsSettings, Transitions

MAX_DENSE = 2000  # coordinates
_AUTO_DENSE = 50
_ROUND_SECONDS = 0.25  # between looks at the progress bar and at Ctrl-C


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
    coordinates. `record` names the deterministic sites to keep; by default all but huge ones are.
    Chains take `devices` in turn; by default they share the CPU, or spread over the accelerators,
    of every process. Ctrl-C returns the draws made so far, and `Posterior.extend` makes more.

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
    from gemsbok.infer._methods.mcmc.chain import NutsChain, NutsSettings

    model = Model(program, args, observed)
    starts = Starts(model, init)
    if mass == "dense" and model.size > MAX_DENSE:
        raise ValueError(
            f"A dense mass matrix takes up to {MAX_DENSE} coordinates, and the model has "
            f'{model.size}. Use mass="diagonal".'
        )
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
    run = _Sampling(results=results, settings=settings, seed=seed, are_here=are_here, chains=chains)
    return run.sample(num_warmup, num_samples, progress)


@dataclass(frozen=True, kw_only=True)
class _Sampling:
    """The driver of NUTS: all the chains after some transitions, and the draws kept so far.

    The chains advance together in rounds. A round is one call of the compiled loop for each chain,
    and its length is chosen to take about a quarter of a second. Between rounds the host updates
    the progress bar, sees Ctrl-C, and exchanges states with other processes. A round also ends
    where a warm-up window does, and each chain then fits a new preconditioner to that window.

    The record is replaced once a round and never changed. So Ctrl-C leaves it consistent, and a
    posterior can keep it, to carry on from exactly there in `extend`.
    """

    results: Results
    settings: NutsSettings
    seed: int  # for the values that are drawn afterwards, such as discrete latents
    are_here: list[bool]  # which chains this process advances
    chains: list[NutsChain]
    kept: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # positions and statistics, by round

    def extend(self, num_samples: int, progress: bool) -> Posterior:
        self.results.check_room(len(self.chains) * (self.num_kept + num_samples))
        with self.results.placement.resumed():
            if is_together():
                check_same("extending", {"num_samples": num_samples}, "Give each the same.")
            return self.sample(0, num_samples, progress)

    @property
    def num_kept(self) -> int:
        return sum(positions.shape[1] for positions, _ in self.kept)

    def sample(self, num_warmup: int, num_samples: int, progress: bool) -> Posterior:
        """Warm up and then draw. The posterior holds the draws that were kept before, too."""
        run, done, pace = self, 0, 2
        refits = window_ends(num_warmup)
        stops = sorted({*refits, num_warmup, num_warmup + num_samples} - {0})
        window: list[list[Transitions]] = []
        with ExitStack() as stack:
            bar = stack.enter_context(progress_bar(stops[-1], progress))
            advance = stack.enter_context(ChainPool(self.chains, self.are_here))
            try:
                while done < stops[-1]:
                    count = min(pace, next(stop for stop in stops if stop > done) - done)
                    tuning, began = done < num_warmup, time.monotonic()
                    bar.set_description("Warming up" if tuning else "Sampling", refresh=not done)
                    chains, steps = advance(run.chains, count, tuning, self.settings)
                    done += count
                    window += [steps] if refits and done <= refits[-1] else []
                    if done in refits:
                        joined = [_joined(each) for each in zip(*window, strict=True)]
                        chains = [c.refitted(w) for c, w in zip(chains, joined, strict=True)]
                        window = []
                    new = np.stack([s.positions for s in steps]), np.stack([s.stats for s in steps])
                    run = replace(run, chains=chains, kept=run.kept + (() if tuning else (new,)))
                    bar.update(count)
                    pace = self._pace(pace, count, time.monotonic() - began)
            except KeyboardInterrupt:
                if not run.kept:
                    raise
                warn(
                    f"Interrupted after {run.num_kept} draws a chain. They are returned, and "
                    "posterior.extend(n) carries on from there."
                )
        return run.posterior()

    def _pace(self, pace: int, count: int, seconds: float) -> int:
        """The next round's length, given that the last made `count` transitions in `seconds`."""
        fitting = count * _ROUND_SECONDS / max(slowest(seconds), 1e-6)
        return int(np.clip(fitting, 1, min(4 * pace, self.settings.capacity)))

    def posterior(self) -> Posterior:
        from gemsbok.infer._methods.mcmc.chain import STATS

        positions, table = (np.concatenate(each, 1) for each in zip(*self.kept, strict=True))
        stats: dict[str, np.ndarray] = {
            name: table[..., i].astype(kind) for i, (name, kind) in enumerate(STATS.items())
        }
        rng = np.random.default_rng(self.seed)
        posterior = self.results.posterior("nuts", positions, rng, stats, extend=self.extend)
        target_accept, depth = self.settings.target_accept, self.settings.max_tree_depth
        check_chains(posterior, self.results.model, positions, target_accept, depth)
        return posterior


def _joined(parts: Sequence[Transitions]) -> Transitions:
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))
