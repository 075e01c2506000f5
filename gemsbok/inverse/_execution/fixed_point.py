"""Differentiate the end of a loop implicitly, so that none of its rounds is stored."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._jaxpr import hoist_tracers


def fixed_point(
    find: Callable[[], list[Any]], sweep: Callable[..., list[Any]], like: Sequence[Any], rounds: int
) -> list[Any]:
    """The arrays `find()`, at which `rounds` repeats of `sweep(*arrays)` end from any start.

    Their tangents are then the end of as many repeats of the sweep's derivative there.
    """
    # The rule outlives this trace, so it mustn't hold its tracers.
    finder, find_consts = hoist_tracers(find)
    sweeper, sweep_consts = hoist_tracers(sweep, *like)
    floats = [i for i, x in enumerate(like) if jnp.issubdtype(x.dtype, jnp.inexact)]

    @jax.custom_jvp
    def solved(find_consts: list[Any], sweep_consts: list[Any]) -> list[Any]:
        return finder(*find_consts)

    @solved.defjvp
    def solved_jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        xs = solved(*primals)

        def again(moving: dict[int, Any], consts: list[Any]) -> dict[int, Any]:
            results = sweeper(*(moving.get(i, x) for i, x in enumerate(xs)), *consts)
            return {i: results[i] for i in floats}

        point = {i: xs[i] for i in floats}
        _, direct = jax.jvp(lambda consts: again(point, consts), primals[1:], tangents[1:])
        _, onward = jax.linearize(lambda moving: again(moving, primals[1]), point)

        def one_round(so_far: Any, _: None) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, direct, onward(so_far)), None

        total, _ = lax.scan(one_round, direct, length=rounds - 1)
        return xs, [
            total[i] if i in total else np.zeros(x.shape, jax.dtypes.float0)
            for i, x in enumerate(xs)
        ]

    return solved(find_consts, sweep_consts)
