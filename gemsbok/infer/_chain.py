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

from gemsbok.infer._adapt import Frame, first_scale, fitted_scale
from gemsbok.infer._model import as_key
from gemsbok.infer._staging import Staged, differentiable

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


class Settings(NamedTuple):
    target_accept: float
    max_tree_depth: int
    capacity: int  # the most steps in one call


class Steps(NamedTuple):
    positions: np.ndarray
    gradients: np.ndarray  # in the frame's coordinates
    stats: np.ndarray


@dataclass(frozen=True)
class Chain:
    density: Staged
    seed: np.ndarray
    frame: Frame
    state: HMCState
    tuner: DualAveragingAdaptationState
    step: int = 0

    @classmethod
    def start(
        cls, density: Staged, seed: Any, u: Any, value: Any, gradient: Any, dense: bool
    ) -> "Chain":
        frame = Frame(u, first_scale(gradient, dense).astype(u.dtype))
        state = HMCState(np.zeros_like(u), np.asarray(value, u.dtype), frame.pull(gradient))
        return cls(density, seed, frame, state, _tuner(0.25, u.dtype))

    def advance(self, count: int, tuning: bool, settings: Settings) -> tuple["Chain", Steps]:
        dtype = self.frame.center.dtype
        schedule = np.int32(self.step), np.int32(count), tuning, dtype.type(settings.target_accept)
        out = _advance(
            self.density, self.seed, self.frame, self.state, self.tuner, *schedule, *settings[1:]
        )
        state, tuner, steps = jax.device_get(out)
        moved = replace(self, state=state, tuner=tuner, step=self.step + count)
        return moved, Steps(*(x[:count].copy() for x in steps))

    def refitted(self, window: Steps) -> "Chain":
        """The chain in a frame fitted to its last steps, with its step size to be found again."""
        old, dtype = self.frame, self.frame.center.dtype
        wide = old.scale.astype(float)
        if wide.ndim == 1:
            gradients = window.gradients / wide
        else:
            gradients = np.linalg.solve(wide.T, window.gradients.T).T
        frame = Frame(
            window.positions[-1], fitted_scale(window.positions, gradients, old).astype(dtype)
        )
        gradient = frame.pull(gradients[-1]).astype(dtype)
        state = HMCState(np.zeros_like(gradient), self.state.logdensity, gradient)
        step_size = np.exp(self.tuner.log_step_size_avg)
        return replace(self, frame=frame, state=state, tuner=_tuner(step_size, dtype))


def _tuner(step_size: float, dtype: Any) -> DualAveragingAdaptationState:
    log = np.asarray(np.log(step_size), dtype)
    return DualAveragingAdaptationState(log, log, np.ones((), dtype), np.zeros((), dtype), log)


def _times(scale: Any, z: Any) -> Any:
    if scale.ndim == 1:
        return scale * z
    # A small product fuses with its neighbours, where a call to BLAS wouldn't.
    return (scale * z).sum(1) if len(z) <= 32 else scale @ z


@partial(jax.jit, static_argnames=("max_tree_depth", "capacity"))
def _advance(
    density: Staged,
    seed: Any,
    frame: Frame,
    state: HMCState,
    tuner: DualAveragingAdaptationState,
    first: Any,
    count: Any,
    tuning: Any,
    target_accept: Any,
    max_tree_depth: int,
    capacity: int,
) -> Any:
    evaluate, kernel = density.prepared(), nuts.build_kernel()
    tune = dual_averaging_adaptation(target_accept, gamma=0.1)[1]
    size, dtype, transposed = len(frame.center), frame.center.dtype, frame.scale.T

    # BlackJAX calls it more than once, and a jit is traced only once.
    @jax.jit
    def in_frame(z: Any) -> tuple[Any, Any]:
        value, gradient = evaluate(frame.center + _times(frame.scale, z))
        # An infinite density, as at a pole that rounding has reached, would hold the chain.
        return jnp.where(value < jnp.inf, value, -jnp.inf), _times(transposed, gradient)

    def step(index: Any, carry: Any) -> Any:
        state, tuner, steps = carry
        step_size = jnp.exp(jnp.where(tuning, tuner.log_step_size, tuner.log_step_size_avg))
        key = jax.random.fold_in(as_key(seed), first + index)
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
        position = frame.center + _times(frame.scale, state.position)
        row = Steps(position, state.logdensity_grad, jnp.array(stats, dtype))  # type: ignore[arg-type]
        steps = jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), steps, row
        )
        return state, tuner, steps

    empty = [jnp.zeros((capacity, width), dtype) for width in (size, size, len(STATS))]
    return lax.fori_loop(0, count, step, (state, tuner, Steps(*empty)))  # type: ignore[arg-type]
