"""Solve g(x) = y elementwise for a monotone g: Newton's method, kept inside a bracket."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._analysis.numerics import Pair, interior
from gemsbok._jaxpr import beside

Fn = Callable[[Any], Any]
Flag = ArrayLike | None

_MOST_STEPS = 200
# After this many steps the root is taken to be very small or very large.
_PATIENCE = 12


def value_and_slope(g: Fn, x: Array) -> Pair:
    return jax.jvp(g, (x,), (jnp.ones_like(x),))


def find_root(g: Fn, y: Array, low: ArrayLike, high: ArrayLike, rising: Flag = None) -> Pair:
    """The root, differentiated implicitly, and where one was found. Elsewhere x is harmless."""
    low, high, y = (jnp.broadcast_to(jnp.asarray(v, y.dtype), y.shape) for v in (low, high, y))
    low, high = lax.stop_gradient((low, high))

    def residual(x: Array) -> Any:
        return jnp.broadcast_to(g(x), y.shape).astype(y.dtype) - y

    def search(f: Fn, start: Array) -> Pair:
        x, found = _search(f, start, low, high, rising, jnp.abs(lax.stop_gradient(y)))
        return x, found.astype(x.dtype)

    # Adding zeros like y gives the start y's sharding and mapped axes, as the loop needs.
    start = interior(low, high).astype(y.dtype) + jnp.zeros_like(y)
    x, found = lax.custom_root(residual, start, search, _solve_line, has_aux=True)
    return x, found > 0


def _solve_line(line: Fn, t: Array) -> Array:
    return t / line(jnp.ones_like(t))


class _State(NamedTuple):
    steps: Any
    x: Any
    low: Any
    high: Any
    last_defined: Any
    strides: Pair
    signs_seen: Pair
    done: Any


def _search(f: Fn, start: Array, low: Array, high: Array, rising: Flag, size: Array) -> Pair:
    info = jnp.finfo(start.dtype)
    if rising is None:
        start, rising = _explore(f, start, low, high)
    sign = jnp.where(rising, 1, -1).astype(start.dtype)

    def step(state: _State) -> _State:
        x = state.x
        error, slope = (sign * part for part in value_and_slope(f, x))
        undefined = jnp.isnan(error)
        above = jnp.where(undefined, x > state.last_defined, error > 0)
        low, high = jnp.where(above, state.low, x), jnp.where(above, x, state.high)
        newton = x - error / slope
        stride = jnp.abs(newton - x)
        usable = (low <= newton) & (newton <= high) & jnp.isfinite(slope)
        close = usable & (stride <= info.eps**0.8 * jnp.abs(x))
        usable &= close | ((low < newton) & (newton < high) & (2 * stride <= state.strides[0]))
        halfway = _halfway(low, high)
        reach = 2 * (1 + jnp.abs(x)) ** 1.5
        middle = jnp.sinh((jnp.arcsinh(low) + jnp.arcsinh(high)) / 2)
        nearby = jnp.clip(middle, x - reach, x + reach)
        patient = (state.steps < _PATIENCE) | (state.steps % 2 == 0)
        fallback = jnp.where(patient & (low < nearby) & (nearby < high), nearby, halfway)
        stay = state.done | (error == 0) | (halfway <= low) | (halfway >= high)
        stay |= ~usable & (jnp.abs(error) <= 2 * info.eps * size)
        moved = jnp.where(stay, x, jnp.where(usable, newton, fallback))
        defined = jnp.where(undefined, state.last_defined, x)
        strides = state.strides[1], jnp.abs(moved - x)
        signs = state.signs_seen[0] | (error < 0), state.signs_seen[1] | (error > 0)
        return _State(state.steps + 1, moved, low, high, defined, strides, signs, stay | close)

    far, no = jnp.full_like(start, jnp.inf), jnp.zeros_like(start, bool)
    bracket = jnp.maximum(low, info.min + 0 * start), jnp.minimum(high, info.max + 0 * start)
    done = ~jnp.isfinite(size)
    first = _State(beside(0, start), start, *bracket, start, (far, far), (no, no), done)
    last = lax.while_loop(lambda s: (s.steps < _MOST_STEPS) & ~jnp.all(s.done), step, first)
    error, slope = value_and_slope(f, last.x)
    scale = size + jnp.nan_to_num(jnp.abs(last.x * slope), posinf=0.0)
    # Once the sign has changed, what is left is rounding inside g, unless g jumps.
    crossed = last.signs_seen[0] & last.signs_seen[1]
    slack = 64 * info.eps * scale + jnp.where(crossed, info.eps**0.5 * (1 + size), 0)
    found = (jnp.abs(error) <= slack) & ~(sign * slope < 0) & jnp.isfinite(size)
    return jnp.where(found, last.x, start), found


def _explore(f: Fn, start: Array, low: Array, high: Array) -> Pair:
    """A point at which f is defined and not flat, and whether f rises there."""
    offsets = jnp.array([0, -0.87, 0.93, -2.3, 3.1, -0.49, -30, 30, -1e3, 1e3], start.dtype)

    def attempt(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        i, x, slope = state
        trial = start + offsets[i]
        trial = jnp.where((low < trial) & (trial < high), trial, start)
        value, new = value_and_slope(f, trial)
        take = (slope == 0) & ~jnp.isnan(value) & jnp.isfinite(new) & (new != 0)
        return i + 1, jnp.where(take, trial, x), jnp.where(take, new, slope)

    first = beside(0, start), start, jnp.zeros_like(start)
    last = lax.while_loop(lambda s: (s[0] < len(offsets)) & jnp.any(s[2] == 0), attempt, first)
    return last[1], last[2] >= 0


def _halfway(low: Array, high: Array) -> Any:
    """The middle one of the floats between two, so that bisection ends within 64 steps."""
    integer = jnp.dtype(f"int{8 * low.dtype.itemsize}")

    def rank(x: Array) -> Any:
        magnitude = lax.bitcast_convert_type(jnp.abs(x), integer)
        return jnp.where(x < 0, -magnitude, magnitude)

    a, b = rank(low), rank(high)
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    magnitude = lax.bitcast_convert_type(jnp.abs(middle), low.dtype)
    return jnp.where(middle < 0, -magnitude, magnitude)
