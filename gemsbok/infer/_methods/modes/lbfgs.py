"""Climb a function with optax's L-BFGS."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gemsbok.infer._runtime.staging import Staged, differentiable

_STEPS_A_CALL = 50  # between looks at Ctrl-C


def maximise(gradient: Staged, start: Any, max_steps: int) -> Any:
    """The highest point reached. `gradient` returns a value and its gradient."""
    state = _begin(start)
    for _ in range(0, max_steps, _STEPS_A_CALL):
        state = _advance(gradient, state)
        if state[-1] >= 3:
            break
    return jax.device_get(state[2])


@jax.jit
def _begin(u: Any) -> Any:
    state = (u, optax.lbfgs().init(u), u, jnp.full((), jnp.inf, u.dtype), jnp.zeros((), jnp.int32))
    return jax.tree.map(lambda x: lax.convert_element_type(x, jnp.result_type(x)), state)


@jax.jit
def _advance(gradient: Staged, state: Any) -> Any:
    evaluate, solver = gradient.prepared(), optax.lbfgs()

    @jax.jit
    def descend(u: Any) -> tuple[Any, Any]:
        value, slope = evaluate(u)
        is_fine = jnp.isfinite(value) & jnp.isfinite(slope).all()
        return jnp.where(is_fine, -value, jnp.inf), jnp.where(is_fine, -slope, 0)

    def step(carry: Any) -> Any:
        count, (u, memory, best, lowest, stalls) = carry
        value, slope = descend(u)
        improved = value < lowest - 4 * jnp.finfo(u.dtype).eps * jnp.abs(value)
        best, lowest = jnp.where(value < lowest, u, best), jnp.minimum(value, lowest)
        update, memory = solver.update(
            slope, memory, u, value=value, grad=slope, value_fn=differentiable(descend)
        )
        return count + 1, (u + update, memory, best, lowest, jnp.where(improved, 0, stalls + 1))

    return lax.while_loop(lambda c: (c[0] < _STEPS_A_CALL) & (c[1][-1] < 3), step, (0, state))[1]
