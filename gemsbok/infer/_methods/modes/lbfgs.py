"""Maximise a function with optax's L-BFGS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from gemsbok.infer._runtime.staging import Staged, differentiable

_STEPS_A_CALL = 50  # between looks at Ctrl-C
_MOST_STALLS = 3


class _Search(NamedTuple):
    """The state of a search. optax minimises, so values here are minus the function's."""

    point: jax.Array
    memory: optax.OptState
    best: jax.Array
    lowest: jax.Array  # the value at `best`
    stalls: jax.Array  # how many steps in a row have gained no more than rounding could


def maximise(gradient: Staged, start: np.ndarray, max_steps: int) -> np.ndarray:
    """The highest point reached. `gradient` returns a value and its gradient."""
    search = _begin(start)
    for _ in range(0, max_steps, _STEPS_A_CALL):
        search = _advance(gradient, search)
        if search.stalls >= _MOST_STALLS:
            break
    return jax.device_get(search.best)


@jax.jit
def _begin(u: jax.Array) -> _Search:
    lowest, stalls = jnp.full((), jnp.inf, u.dtype), jnp.zeros((), jnp.int32)
    search = _Search(point=u, memory=optax.lbfgs().init(u), best=u, lowest=lowest, stalls=stalls)
    return jax.tree.map(lambda x: lax.convert_element_type(x, jnp.result_type(x)), search)


@jax.jit
def _advance(gradient: Staged, search: _Search) -> _Search:
    evaluate, solver = gradient.prepared(), optax.lbfgs()

    @jax.jit
    def descend(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, slope = evaluate(u)
        is_fine = jnp.isfinite(value) & jnp.isfinite(slope).all()
        return jnp.where(is_fine, -value, jnp.inf), jnp.where(is_fine, -slope, 0)

    loss = differentiable(descend)

    def step(carry: tuple[int, _Search]) -> tuple[int, _Search]:
        count, (u, memory, best, lowest, stalls) = carry
        value, slope = descend(u)
        improved = value < lowest - 4 * jnp.finfo(u.dtype).eps * jnp.abs(value)
        best, lowest = jnp.where(value < lowest, u, best), jnp.minimum(value, lowest)
        update, memory = solver.update(slope, memory, u, value=value, grad=slope, value_fn=loss)
        stalls = jnp.where(improved, 0, stalls + 1)
        return count + 1, _Search(u + update, memory, best, lowest, stalls)

    def goes_on(carry: tuple[int, _Search]) -> jax.Array:
        count, search = carry
        return (count < _STEPS_A_CALL) & (search.stalls < _MOST_STALLS)

    return lax.while_loop(goes_on, step, (0, search))[1]
