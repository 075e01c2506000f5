"""The value of an integral with its derivatives, and draws in proportion to the integrand."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._density.quadrature.integrand import Integrand
from gemsbok.ppl._density.quadrature.panels import (
    NEGLIGIBLE,
    NODES,
    USUAL_PANELS,
    WEIGHTS,
    Panels,
    Refined,
    most_in_any_lane,
)
from gemsbok.ppl._density.recovery import pick_by_sums, running_shares

_MOST_TRIES = 4096


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_integral(integrand: Integrand, refined: Refined, params: Sequence[Array]) -> Array:
    """The value that `refine` found, with derivatives in the params.

    A derivative that can't be trusted is NaN: the first at a jump that no switch explains, and the
    second at any kink or jump.
    """
    return refined.log_integral


@log_integral.defjvp
def _log_integral_jvp(
    integrand: Integrand,
    primals: tuple[Refined, Sequence[Array]],
    tangents: tuple[Refined, Sequence[Array]],
) -> tuple[Array, Array]:
    refined, params = primals
    value = log_integral(integrand, refined, params)
    again = partial(_on_panels, integrand, lax.stop_gradient(refined))
    slope = jax.jvp(again, [params], [tangents[1]])[1]
    # The integral over its own value is one. It is written so for the sake of higher derivatives.
    size = jnp.where(jnp.isfinite(value), value, 0)
    factor = jnp.exp(lax.stop_gradient(size) - size) * _one(size, refined.has_curvature)
    is_trusted = refined.has_slope & jnp.isfinite(value)
    return value, slope * jnp.where(value == -np.inf, 0, jnp.where(is_trusted, factor, np.nan))


@jax.custom_jvp
def _one(x: Array, is_smooth: Array) -> Array:
    """One, with a derivative that is NaN unless `is_smooth`."""
    return jnp.ones_like(x)


@_one.defjvp
def _one_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _one(*primals), tangents[0] * jnp.where(primals[1], 0, np.nan).astype(primals[0].dtype)


def _on_panels(integrand: Integrand, refined: Refined, params: Sequence[Array]) -> Array:
    """The integral again, over its known value, as a function that can be differentiated.

    Nodes stay where they are, but for those of a panel with a jump, which move along with it. The
    panels beside that one then gain and lose a sliver, as in Leibniz's rule.
    """
    total = refined.log_integral
    nodes, weights = (jnp.asarray(x, total.dtype)[:, None] for x in (NODES, WEIGHTS))
    zeros, bits = jnp.zeros_like(total), np.arange(len(NODES), dtype=np.int32)[:, None]

    def shift_of(panel: Panels, jumps: Array) -> tuple[Array, Array]:
        inside = jnp.where(panel.live & 1 == 1, panel.low, panel.high)
        reach = jnp.where(jumps, 2 * refined.narrow, 0)
        return integrand.shift(jnp.where(jumps, inside, refined.place), reach, params)

    def mass_of(panel: Panels, jumps: Array) -> Array:
        is_live = (panel.live >> bits & 1 == 1) & ~(panel.peak < total + NEGLIGIBLE)
        shift, is_found = still = zeros, jnp.zeros_like(jumps)
        if integrand.switch_graph.outputs:
            has_any = most_in_any_lane(jumps)
            shift, is_found = lax.cond(has_any, shift_of, lambda *_: still, panel, jumps)
        # Far out the integrand may overflow, and zero times its derivative would be NaN.
        width = panel.high - panel.low
        ts = jnp.where(is_live, panel.low + width * nodes + shift, refined.place)
        logs = jax.vmap(lambda t: jnp.add(*integrand(t, params)))(ts)
        heights = jnp.exp(jnp.where(is_live, logs - total, -np.inf))
        sliver = lax.stop_gradient(heights[0] - heights[-1]) * shift
        return jnp.where(jumps & ~is_found, np.nan, width) * (weights * heights).sum(0) + sliver

    def total_of(mass: Callable[..., Array], numbers: Array, *rows: PyTree) -> Array:
        """A sum over rows, which skips those that start past the panels in use."""

        @jax.checkpoint
        def if_in_use(numbers: Array, *row: PyTree) -> Array:
            return lax.cond(numbers.min() < count, mass, lambda *_: zeros, numbers, *row)

        return lax.scan(lambda sum_, row: (sum_ + if_in_use(*row), None), zeros, (numbers, *rows))[
            0
        ]

    count = most_in_any_lane(refined.used)
    rows = jnp.arange(len(refined.jumps)), refined.panels, refined.jumps
    blocks = jax.tree.map(lambda x: x.reshape(-1, USUAL_PANELS, *x.shape[1:]), rows)
    return total_of(partial(total_of, lambda _, *row: mass_of(*row)), *blocks)


def draw(key: Array, integrand: Integrand, refined: Refined, params: Sequence[Array]) -> Array:
    """A point for each integral: a panel by its mass, and then a point in it by rejection."""
    first, second = jax.random.split(key)
    shape, dtype = refined.place.shape, refined.place.dtype
    chosen = pick_by_sums(
        jax.random.uniform(first, shape, dtype), running_shares(refined.panels.mass)
    )
    panel = jax.tree.map(lambda x: jnp.take_along_axis(x, chosen[None], 0)[0], refined.panels)

    def is_open(t: Array) -> Array:
        return jnp.isnan(t) & jnp.isfinite(refined.log_integral)

    def try_again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tries, t = state
        place, height = jax.random.uniform(jax.random.fold_in(second, tries), (2, *shape), dtype)
        new = panel.low + (panel.high - panel.low) * place
        # A resolved panel rises little above its highest node.
        is_accepted = jnp.log(2 * height) + panel.peak < jnp.add(*integrand(new, params))
        return tries + 1, jnp.where(is_open(t) & is_accepted, new, t)

    def goes_on(state: tuple[Array, Array]) -> Array:
        return most_in_any_lane(is_open(state[1])) & (state[0] < _MOST_TRIES)

    return lax.while_loop(goes_on, try_again, (jnp.asarray(0), jnp.full(shape, np.nan, dtype)))[1]
