"""What we assume of BlackJAX, beyond what its documentation promises.

We call its kernels directly and build their states ourselves, so a change in what a field means
would give wrong draws without an error. Importing this module imports BlackJAX.
"""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc import hmc, nuts
from blackjax.smc.resampling import systematic

from gemsbok._jaxpr import Assumptions

BLACKJAX = Assumptions("blackjax", blackjax.__version__, newest_tested="1.7.1")


def first_tuner(step_size: float, dtype: np.dtype) -> DualAveragingAdaptationState:
    """The state of dual averaging before any step. It shrinks towards that step size."""
    log, one = np.asarray(np.log(step_size), dtype), np.ones((), dtype)
    return DualAveragingAdaptationState(
        log_step_size=log, log_step_size_avg=log, step=one, avg_error=0 * one, mu=log
    )


def _log_density(x: jax.Array) -> jax.Array:
    """A standard normal that is cut off at 10."""
    return jnp.where(jnp.abs(x) < 10, -(x**2) / 2, -jnp.inf).sum()


@partial(jax.jit, static_argnums=0)
def _transition(sampler: str, step_size: float) -> tuple[hmc.HMCState, nuts.NUTSInfo]:
    """One transition from 1, with at most 3 doublings for NUTS, or 3 steps for HMC."""
    kernel = {"nuts": nuts, "hmc": hmc}[sampler].build_kernel()
    state = hmc.init(jnp.ones(1), _log_density)
    return kernel(jax.random.key(0), state, _log_density, step_size, jnp.ones(1), 3)


@BLACKJAX.that
def a_state_holds_the_log_density_and_its_gradient() -> bool:
    """A kernel's state is a position, with the log-density and its gradient at that position."""
    state, _ = _transition("nuts", 0.3)
    (x,) = np.asarray(state.position)
    found = [state.logdensity, *state.logdensity_grad]
    return bool(x != 1) and np.allclose(found, [-(x**2) / 2, -x], atol=1e-5)


@BLACKJAX.that
def nuts_counts_its_steps_and_doublings() -> bool:
    """A tree that stops at depth d reports d expansions and 2**d - 1 integration steps."""
    _, info = _transition("nuts", 1e-4)
    return bool(info.num_trajectory_expansions == 3 and info.num_integration_steps == 7)


@BLACKJAX.that
def an_impossible_point_is_a_rejected_divergence() -> bool:
    """A step to a log-density of -inf diverges, is rejected, and has an acceptance rate of 0."""
    results = [_transition(sampler, 1e3) for sampler in ("nuts", "hmc")]
    return all(s.position[0] == 1 and i.is_divergent and i.acceptance_rate == 0 for s, i in results)


@BLACKJAX.that
def dual_averaging_starts_from_our_state() -> bool:
    """Dual averaging keeps a step size that meets the target, and raises one that beats it."""
    _, update, _ = dual_averaging_adaptation(0.8)
    kept, raised = (update(first_tuner(0.25, np.dtype("float32")), rate) for rate in (0.8, 1.0))
    is_kept = np.allclose([kept.log_step_size, kept.log_step_size_avg], np.log(0.25))
    return is_kept and bool(raised.log_step_size > kept.log_step_size)


@BLACKJAX.that
def resampling_takes_plain_weights() -> bool:
    """Systematic resampling takes weights that sum to 1, not their logs, and returns indices."""
    chosen = systematic(jax.random.key(0), jnp.array([0, 0.75, 0.25]), 4)
    return sorted(chosen.tolist()) == [1, 1, 1, 2]
