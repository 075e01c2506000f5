"""One NUTS chain. A single compiled loop serves warm-up and sampling, for every chain."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc import nuts
from blackjax.mcmc.hmc import HMCState
from jax import lax
from jax.typing import ArrayLike

from gemsbok._jaxpr import PyTree
from gemsbok.infer._methods.assumptions import BLACKJAX, first_tuner
from gemsbok.infer._methods.mcmc.adaptation import Preconditioner, first_scale, fitted_scale
from gemsbok.infer._methods.mcmc.splitmix import quick_key
from gemsbok.infer._model import Start
from gemsbok.infer._runtime.staging import Staged, differentiable
from gemsbok.infer._types import Array

T = TypeVar("T")

# Under ArviZ's names.
STATS: dict[str, type[Any]] = {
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
    capacity: int  # the most transitions in one call of the compiled loop


class Transitions(NamedTuple):
    """What some transitions of one chain gave, with a row for each."""

    positions: np.ndarray  # in the model's coordinates
    gradients: np.ndarray  # in the preconditioner's coordinates
    stats: np.ndarray  # with a column for each of STATS


class _Schedule(NamedTuple, Generic[T]):
    """Which transitions a call makes. It travels as one array of unsigned integers."""

    first_step: T
    num_steps: T
    is_tuning: T
    seed_high: T
    seed_low: T


@dataclass(frozen=True, kw_only=True)
class NutsChain:
    """One chain between calls of the compiled loop. It is immutable, and lives on the host.

    BlackJAX's kernel always runs with an identity mass matrix, in the coordinates z of the
    `preconditioner`. That is equivalent to adapting a mass matrix, but the preconditioner is an
    argument of the loop, so fitting a new one compiles nothing. A transition's key depends only on
    `seed` and `step`, so the draws don't depend on how the transitions are divided among calls.
    """

    density: Staged  # from the model's coordinates to the log-density and its gradient
    seed: np.ndarray
    preconditioner: Preconditioner
    state: HMCState  # in z
    tuner: DualAveragingAdaptationState  # of the step size
    step: int = 0

    @classmethod
    def start(cls, density: Staged, seed: np.ndarray, start: Start, dense: bool) -> "NutsChain":
        BLACKJAX.check_if_untested()
        u = start.point
        first = Preconditioner(u, first_scale(start.gradient, dense).astype(u.dtype))
        state = _at_center(start.value, first.pull(start.gradient))
        tuner = first_tuner(0.25, u.dtype)
        return cls(density=density, seed=seed, preconditioner=first, state=state, tuner=tuner)

    def advance(
        self, count: int, tuning: bool, settings: NutsSettings
    ) -> tuple["NutsChain", Transitions]:
        """The chain after `count` more transitions, and what they gave."""
        size = len(self.preconditioner.center)
        packed, rows = map(np.asarray, self._call(_advance, count, tuning, settings))
        state, tuner, _ = _unpack(packed, size)
        steps = Transitions(*np.split(rows[:count].copy(), [size, 2 * size], 1))
        return replace(self, state=state, tuner=tuner, step=self.step + count), steps

    def lowered(self, settings: NutsSettings) -> jax.stages.Lowered:
        """What `advance` would compile, so that it can be compiled ahead of the first call."""
        return self._call(_advance.lower, 0, False, settings)

    def _call(self, loop: Callable[..., T], count: int, tuning: bool, settings: NutsSettings) -> T:
        # Each array passed costs as much as a step of a small model, so they go packed.
        parts = _parts(self.state, self.tuner, settings.target_accept)
        packed = np.hstack(parts, dtype=self.preconditioner.center.dtype)
        schedule = np.array(_Schedule(self.step, count, tuning, *self.seed), np.uint32)
        depth, capacity = settings.max_tree_depth, settings.capacity
        return loop(self.density, schedule, self.preconditioner, packed, depth, capacity)

    def refitted(self, window: Transitions) -> "NutsChain":
        """The chain with a preconditioner fitted to a window, and a new tuner."""
        old, dtype = self.preconditioner, self.preconditioner.center.dtype
        wide = old.scale.astype(float)
        if wide.ndim == 1:
            gradients = window.gradients / wide
        else:
            gradients = np.linalg.solve(wide.T, window.gradients.T).T
        scale = fitted_scale(window.positions, gradients, old).astype(dtype)
        new = Preconditioner(window.positions[-1], scale)
        state = _at_center(self.state.logdensity, new.pull(gradients[-1]).astype(dtype))
        tuner = first_tuner(np.exp(self.tuner.log_step_size_avg), dtype)
        return replace(self, preconditioner=new, state=state, tuner=tuner)


def _at_center(value: ArrayLike, gradient: np.ndarray) -> HMCState:
    return HMCState(position=np.zeros_like(gradient), logdensity=value, logdensity_grad=gradient)


def _parts(state: HMCState, tuner: DualAveragingAdaptationState, target: ArrayLike) -> list[Any]:
    """What `_unpack` reads back, once these are joined into one vector."""
    return [state.position, state.logdensity_grad, state.logdensity, target, *tuner]


def _unpack(vector: Array, size: int) -> tuple[HMCState, DualAveragingAdaptationState, Array]:
    """The kernel's state, the tuner's state, and the target acceptance rate."""
    position, gradient = vector[:size], vector[size : 2 * size]
    value, target, *tuning = vector[2 * size :]
    state = HMCState(position=position, logdensity=value, logdensity_grad=gradient)
    return state, DualAveragingAdaptationState(*tuning), target


def _times(scale: jax.Array, z: jax.Array) -> jax.Array:
    if scale.ndim == 1:
        return scale * z
    # A small product fuses with its neighbours, where a call to BLAS wouldn't.
    return (scale * z).sum(1) if len(z) <= 32 else scale @ z


@partial(jax.jit, static_argnames=("depth", "capacity"))
def _advance(
    density: Staged, plan: Array, linear: Preconditioner, packed: Array, depth: int, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """The packed state after the transitions, and `capacity` rows of which the first are theirs."""
    center, scale = map(jnp.asarray, linear)
    size, dtype, transposed = len(center), center.dtype, scale.T
    schedule, (state, tuner, target) = _Schedule(*plan), _unpack(packed, size)
    seed, tuning = jnp.stack([schedule.seed_high, schedule.seed_low]), schedule.is_tuning > 0
    evaluate, kernel = density.prepared(), nuts.build_kernel()
    _, tune, _ = dual_averaging_adaptation(target, gamma=0.1)

    # BlackJAX calls it more than once, and a jit is traced only once.
    @jax.jit
    def in_z(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, gradient = evaluate(center + _times(scale, z))
        # An infinite density, as at a pole that rounding has reached, would hold the chain.
        return jnp.where(value < jnp.inf, value, -jnp.inf), _times(transposed, gradient)

    def step(index: jax.Array, carry: PyTree) -> PyTree:
        state, tuner, rows = carry
        step_size = jnp.exp(jnp.where(tuning, tuner.log_step_size, tuner.log_step_size_avg))
        key = jax.random.fold_in(quick_key(seed), schedule.first_step + index)
        mass = jnp.ones(size, dtype)
        state, info = kernel(key, state, differentiable(in_z), step_size, mass, depth)
        tuner = jax.tree.map(partial(jnp.where, tuning), tune(tuner, info.acceptance_rate), tuner)
        stats = {
            "lp": state.logdensity,
            "energy": info.energy,
            "acceptance_rate": info.acceptance_rate,
            "step_size": step_size,
            "n_steps": info.num_integration_steps,
            "tree_depth": info.num_trajectory_expansions,
            "diverging": info.is_divergent,
        }
        position, columns = center + _times(scale, state.position), [stats[name] for name in STATS]
        row = jnp.concatenate([position, state.logdensity_grad, jnp.array(columns, dtype)])
        return state, tuner, lax.dynamic_update_index_in_dim(rows, row, index, 0)

    first = state, tuner, jnp.zeros((capacity, 2 * size + len(STATS)), dtype)
    state, tuner, rows = lax.fori_loop(np.uint32(0), schedule.num_steps, step, first)
    return jnp.hstack(_parts(state, tuner, target)), rows
