"""Differentiate the result of a loop implicitly, so that none of its rounds is stored."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._jaxpr import PyTree, hoist_tracers


def fixed_point(
    find: Callable[[], list[Array]],
    sweep: Callable[..., list[Array]],
    like: Sequence[Array],
    rounds: int,
) -> list[Array]:
    """Return `find()`, and differentiate it as the fixed point of `x = sweep(*x)`.

    From any start, `rounds` sweeps must reach that point exactly, as they do if each element
    depends only on earlier ones. The tangent then solves `dx = J @ dx + direct`, where `J` is the
    sweep's Jacobian, and as many rounds of that equation find it.
    """
    # The rule outlives this trace, so it mustn't hold its tracers.
    finder, find_consts = hoist_tracers(find)
    sweeper, sweep_consts = hoist_tracers(sweep, *like)
    floats = [i for i, x in enumerate(like) if jnp.issubdtype(x.dtype, jnp.inexact)]

    @jax.custom_jvp
    def solved(find_consts: list[Array], sweep_consts: list[Array]) -> list[Array]:
        return finder(*find_consts)

    @solved.defjvp
    def solved_jvp(primals: PyTree, tangents: PyTree) -> tuple[list[Array], PyTree]:
        xs = solved(*primals)

        def again(moving: dict[int, Array], consts: list[Array]) -> dict[int, Array]:
            results = sweeper(*(moving.get(i, x) for i, x in enumerate(xs)), *consts)
            return {i: results[i] for i in floats}

        point = {i: xs[i] for i in floats}
        _, direct = jax.jvp(lambda consts: again(point, consts), primals[1:], tangents[1:])
        _, onward = jax.linearize(lambda moving: again(moving, primals[1]), point)

        def one_round(so_far: dict[int, Array], _: None) -> tuple[dict[int, Array], None]:
            return jax.tree.map(jnp.add, direct, onward(so_far)), None

        total, _ = lax.scan(one_round, direct, length=rounds - 1)
        return xs, [
            total[i] if i in total else np.zeros(x.shape, jax.dtypes.float0)
            for i, x in enumerate(xs)
        ]

    return solved(find_consts, sweep_consts)
