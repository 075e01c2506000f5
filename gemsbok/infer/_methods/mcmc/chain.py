"""One NUTS chain. A single compiled loop serves warm-up and sampling, for every chain."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc import nuts
from blackjax.mcmc.hmc import HMCState
from jax import lax

from gemsbok.infer._methods.mcmc.adaptation import Preconditioner, first_scale, fitted_scale
from gemsbok.infer._methods.mcmc.splitmix import quick_key
from gemsbok.infer._runtime.staging import Staged, differentiable

# Under ArviZ's names.
STATS = {
    "lp": float,
    "energy": float,
    "acceptance_rate": float,
    "step_size": float,
    "n_steps": int,
    "tree_depth": int,
    "diverging": bool,
}


class NutsSettings(NamedTuple):
    target_accept: float
    max_tree_depth: int
    capacity: int  # the most steps in one call


class Transitions(NamedTuple):
    positions: np.ndarray
    gradients: np.ndarray  # in the frame's coordinates
    stats: np.ndarray


@dataclass(frozen=True)
class NutsChain:
    density: Staged
    seed: np.ndarray
    preconditioner: Preconditioner
    state: HMCState
    tuner: DualAveragingAdaptationState
    step: int = 0

    @classmethod
    def start(
        cls, density: Staged, seed: Any, u: Any, value: Any, gradient: Any, dense: bool
    ) -> "NutsChain":
        preconditioner = Preconditioner(u, first_scale(gradient, dense).astype(u.dtype))
        state = HMCState(
            np.zeros_like(u), np.asarray(value, u.dtype), preconditioner.pull(gradient)
        )
        return cls(density, seed, preconditioner, state, _tuner(0.25, u.dtype))

    def advance(
        self, count: int, tuning: bool, settings: NutsSettings
    ) -> tuple["NutsChain", Transitions]:
        size = len(self.preconditioner.center)
        moving, rows = map(np.asarray, _advance(*self._arguments(count, tuning, settings)))
        state, tuner = _unpacked(moving, size)
        steps = Transitions(*np.split(rows[:count].copy(), [size, 2 * size], 1))
        return replace(self, state=state, tuner=tuner, step=self.step + count), steps

    def lowered(self, settings: NutsSettings) -> Any:
        """What `advance` would compile. Once this is compiled, it needn't."""
        return _advance.lower(*self._arguments(0, False, settings))

    def _arguments(self, count: int, tuning: bool, settings: NutsSettings) -> tuple[Any, ...]:
        # Each array passed costs as much as a step of a small model, so they go packed.
        center, scale = self.preconditioner
        moving = np.hstack([*self.state, *self.tuner, settings.target_accept], dtype=center.dtype)
        schedule = np.array([*self.seed, self.step, count, tuning], np.uint32)
        return self.density, schedule, center, scale, moving, *settings[1:]

    def refitted(self, window: Transitions) -> "NutsChain":
        """The chain in a frame fitted to its last steps, with its step size to be found again."""
        old, dtype = self.preconditioner, self.preconditioner.center.dtype
        wide = old.scale.astype(float)
        if wide.ndim == 1:
            gradients = window.gradients / wide
        else:
            gradients = np.linalg.solve(wide.T, window.gradients.T).T
        preconditioner = Preconditioner(
            window.positions[-1], fitted_scale(window.positions, gradients, old).astype(dtype)
        )
        gradient = preconditioner.pull(gradients[-1]).astype(dtype)
        state = HMCState(np.zeros_like(gradient), self.state.logdensity, gradient)
        step_size = np.exp(self.tuner.log_step_size_avg)
        return replace(
            self, preconditioner=preconditioner, state=state, tuner=_tuner(step_size, dtype)
        )


def _tuner(step_size: float, dtype: Any) -> DualAveragingAdaptationState:
    log = np.asarray(np.log(step_size), dtype)
    return DualAveragingAdaptationState(log, log, np.ones((), dtype), np.zeros((), dtype), log)


def _unpacked(vector: Any, size: int) -> tuple[HMCState, DualAveragingAdaptationState]:
    state = HMCState(vector[:size], vector[size], vector[size + 1 : 2 * size + 1])
    return state, DualAveragingAdaptationState(*(vector[2 * size + i] for i in range(1, 6)))


def _times(scale: Any, z: Any) -> Any:
    if scale.ndim == 1:
        return scale * z
    # A small product fuses with its neighbours, where a call to BLAS wouldn't.
    return (scale * z).sum(1) if len(z) <= 32 else scale @ z


@partial(jax.jit, static_argnames=("max_tree_depth", "capacity"))
def _advance(
    density: Staged,
    schedule: Any,
    center: Any,
    scale: Any,
    moving: Any,
    max_tree_depth: int,
    capacity: int,
) -> Any:
    seed, first, count, tuning = schedule[:2], schedule[2], schedule[3], schedule[4] > 0
    evaluate, kernel = density.prepared(), nuts.build_kernel()
    tune = dual_averaging_adaptation(moving[-1], gamma=0.1)[1]
    size, dtype, transposed = len(center), center.dtype, scale.T

    # BlackJAX calls it more than once, and a jit is traced only once.
    @jax.jit
    def in_frame(z: Any) -> tuple[Any, Any]:
        value, gradient = evaluate(center + _times(scale, z))
        # An infinite density, as at a pole that rounding has reached, would hold the chain.
        return jnp.where(value < jnp.inf, value, -jnp.inf), _times(transposed, gradient)

    def step(index: Any, carry: Any) -> Any:
        state, tuner, rows = carry
        step_size = jnp.exp(jnp.where(tuning, tuner.log_step_size, tuner.log_step_size_avg))
        key = jax.random.fold_in(quick_key(seed), first + index)
        state, info = kernel(
            key, state, differentiable(in_frame), step_size, jnp.ones(size, dtype), max_tree_depth
        )
        tuned = tune(tuner, info.acceptance_rate)
        tuner = jax.tree.map(partial(jnp.where, tuning), tuned, tuner)
        stats = [
            state.logdensity,
            info.energy,
            info.acceptance_rate,
            step_size,
            info.num_integration_steps,
            info.num_trajectory_expansions,
            info.is_divergent,
        ]
        position = center + _times(scale, state.position)
        row = jnp.concatenate([position, state.logdensity_grad, jnp.array(stats, dtype)])
        return state, tuner, lax.dynamic_update_index_in_dim(rows, row, index, 0)

    empty = jnp.zeros((capacity, 2 * size + len(STATS)), dtype)
    state, tuner, rows = lax.fori_loop(np.uint32(0), count, step, (*_unpacked(moving, size), empty))
    return jnp.hstack([*state, *tuner]), rows
