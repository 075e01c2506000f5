"""Use the custom derivative of a solver, whose code has no slope to offer, after checking it.

Bisection has slope zero everywhere, and a callback has none. Their rule is the only source of a
derivative, so it is compared at run time with differences of the function's values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gemsbok._jaxpr.equations import all_eqns, bind, closed, run
from gemsbok._jaxpr.tracing import vary_only
from gemsbok._jaxpr.types import is_inexact

_HIDDEN_CODE = {"while", "pure_callback", "io_callback", "ffi_call"}
# Steps, as (a share of the argument, an absolute part). No one step suits every solver and point.
_STEPS = np.array([(3e-2, 0), (3e-3, 0), (1e-4, 0), (0, 3e-2), (0, 1e-3), (0, 1e-5)])
_TOLERANCE = 5e-3


def is_solver(body: ClosedJaxpr) -> bool:
    """Whether a function calls foreign code, iterates until done, or chooses within a loop."""
    return any(
        eqn.primitive.name in _HIDDEN_CODE
        or (eqn.primitive.name == "scan" and any(map(_chooses, all_eqns(eqn.params["jaxpr"]))))
        for eqn in all_eqns(body)
    )


def _chooses(eqn: JaxprEqn) -> bool:
    is_choice = eqn.primitive.name in ("select_n", "cond", "sign")
    return is_choice and any(is_inexact(var.aval) for var in eqn.outvars)


def with_checked_rule(eqn: JaxprEqn) -> ClosedJaxpr:
    """A custom_jvp call whose derivative is NaN wherever its rule isn't the function's slope."""
    primitive, params, body = eqn.primitive, eqn.params, closed(eqn.params["call_jaxpr"])

    @jax.custom_jvp
    def solver(*args: jax.Array) -> list[Any]:
        return run(body, *args)

    def rule(
        args: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[Any], list[Any]]:
        moving = [i for i, t in enumerate(tangents) if type(t) is not SymbolicZero]
        moving = [i for i in moving if is_inexact(args[i])]

        def at(point: Sequence[jax.Array]) -> tuple[Callable[..., Any], list[Any]]:
            function = vary_only(lambda xs: bind(primitive, xs, params), point, moving)
            return function, [jnp.asarray(point[i]) for i in moving]

        function, point = at(args)
        out, slopes = jax.jvp(function, point, [tangents[i] for i in moving])
        confirmed = _confirmed(*at(lax.stop_gradient(args)))
        return out, [
            slope if holds is None else slope * jnp.where(holds, 1, np.nan).astype(slope.dtype)
            for slope, holds in zip(slopes, confirmed, strict=True)
        ]

    solver.defjvp(rule, symbolic_zeros=True)
    return jax.make_jaxpr(solver)(*body.in_avals)


def _confirmed(
    function: Callable[..., Sequence[jax.Array]], point: Sequence[jax.Array]
) -> list[Any]:
    """For each float result, where a central difference agrees with the derivative."""

    def compare(size: jax.Array) -> list[Any]:
        steps = []
        for place, x in enumerate(point):
            # Unequal steps, so that a function of differences moves too.
            uneven = 0.75 + 0.25 * np.cos(place + np.arange(x.size)).reshape(x.shape)
            steps.append(((size[0] * jnp.abs(x) + size[1]) * uneven).astype(x.dtype))
        above, below = (
            function(*(x + sign * step for x, step in zip(point, steps, strict=True)))
            for sign in (1, -1)
        )
        changes = zip(above, below, jax.jvp(function, list(point), steps)[1], strict=True)
        return [((a - b) / 2, claimed) if is_inexact(a) else None for a, b, claimed in changes]

    def holds(seen: jax.Array, claimed: jax.Array) -> jax.Array:
        is_close = jnp.abs(seen - claimed) < _TOLERANCE * jnp.abs(seen)
        return is_close.any(0) | ((seen == 0) & (claimed == 0)).all(0)

    return [pair and holds(*pair) for pair in lax.map(compare, jnp.asarray(_STEPS))]
