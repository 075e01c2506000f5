"""Advance all chains by one round: in threads, in turn, or each in its own process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from gemsbok._jaxpr import own_settings
from gemsbok.infer._runtime.processes import agreed, exchange, is_together

if TYPE_CHECKING:
    from gemsbok.infer._methods.mcmc.chain import NutsChain, NutsSettings, Transitions


T = TypeVar("T")


def compile_meanwhile(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    """Compile on another thread. An error is left for the first call to raise."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile)
    pool.shutdown(wait=False)
    return future


class ChainPool(ExitStack):
    """Calling it advances every chain by one round.

    Every process holds every chain, and advances those that `are_here`, each on a thread. They then
    exchange the results. If the data is sharded over the processes, all of them advance every chain
    together instead, which is called lockstep.
    """

    def __init__(self, chains: Sequence[NutsChain], are_here: Sequence[bool]) -> None:
        super().__init__()
        self.own = [index for index, is_here in enumerate(are_here) if is_here]
        density = chains[0].density
        self.is_lockstep = density.is_global
        # Two computations on the same shards could each wait for the other's devices. And a mesh
        # that is set is the thread's own.
        self.in_turn = density.is_sharded or not jax.sharding.get_abstract_mesh().empty
        self.pool = ThreadPoolExecutor(len(chains))
        self.callback(self.pool.shutdown, wait=True, cancel_futures=True)
        self.x64 = chains[0].preconditioner.center.dtype.itemsize == 8
        self.is_compiled = False

    def __call__(
        self, chains: Sequence[NutsChain], count: int, tuning: bool, settings: NutsSettings
    ) -> tuple[list[NutsChain], list[Transitions]]:
        if self.is_lockstep:
            states = agreed([_changes(chain, None) for chain in chains], "sampling")
            chains = [replace(c, **state) for c, state in zip(chains, states, strict=True)]
        pairs = self._advance(
            [chains[index] for index in self.own], lambda c: c.advance(count, tuning, settings)
        )
        if is_together() and not self.is_lockstep:
            news = {
                index: (_changes(chain, chains[index]), steps)
                for index, (chain, steps) in zip(self.own, pairs, strict=True)
            }
            news = {i: each for part in exchange(news, "sampling") for i, each in part.items()}
            pairs = [(replace(c, **news[i][0]), news[i][1]) for i, c in enumerate(chains)]
        return [chain for chain, _ in pairs], [steps for _, steps in pairs]

    def _advance(self, chains: list[NutsChain], step: Callable[[NutsChain], T]) -> list[T]:
        def advance(chain: NutsChain) -> T:
            # A setting made in a block is the thread's own.
            with jax.enable_x64(self.x64), own_settings():
                return step(chain)

        if self.in_turn or not chains:
            return list(map(advance, chains))
        # The first call compiles, and the others wait to share it. Compiled code releases the
        # interpreter's lock.
        first = [] if self.is_compiled else [self.pool.submit(advance, chains[0]).result()]
        self.is_compiled = True
        return [*first, *self.pool.map(advance, chains[len(first) :])]


def _changes(chain: NutsChain, before: NutsChain | None) -> dict[str, Any]:
    """What another process needs to bring its copy up to date. It is never the data."""
    fields = {name: value for name, value in vars(chain).items() if name != "density"}
    return {k: v for k, v in fields.items() if before is None or v is not getattr(before, k)}
