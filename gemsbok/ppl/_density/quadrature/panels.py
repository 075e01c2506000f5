"""Cut an interval into panels, on each of which a polynomial matches the integrand.

Each panel has a Clenshaw-Curtis rule, whose nodes include its ends, so no jump can hide beside
one. The panel with the largest error is halved until the total is small enough. Many integrals go
in step, each with panels of its own. Everything is on a log scale, so nothing underflows.

Three things count as a panel's error:

- The last Chebyshev coefficients of the integrand, which are small only if it is resolved.
- A peak between two nodes. The logarithm of a sharp posterior is smooth, so its slopes at the
  nodes on either side bound how high the peak can be, even where the nodes see none of it.
- A narrow support between two nodes that are both outside it. Two switches flip between those.

A derivative needs finer panels at a kink than the value does, so those are halved further. At a
jump that never ends. A panel there stops once it is *narrow*, and `integral.py` lets it move.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.special import logsumexp

from gemsbok.ppl._density.quadrature.integrand import Integrand, Logs

_DEGREE = 16
NODES = (1 - np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)) / 2  # in a panel from 0 to 1
_TO_COEFFICIENTS = np.linalg.inv(np.polynomial.chebyshev.chebvander(2 * NODES - 1, _DEGREE))
WEIGHTS = np.array([0 if k % 2 else 1 / (1 - k * k) for k in range(_DEGREE + 1)]) @ _TO_COEFFICIENTS
# With one more beyond each end, so that every gap between nodes has a slope on either side.
_PROBES = np.concatenate([[-NODES[1]], NODES, [1 + NODES[1]]])
# Off the round numbers, at which an integrand is apt to divide zero by zero.
_FIRST_CUTS = np.array([-np.inf, -6, -3, -1.5, 0, 1.5, 3, 6, np.inf]) + 0.0137

USUAL_PANELS = 32  # work on any others is skipped while they are empty
NEGLIGIBLE = -60.0  # the logarithm of a share that no derivative makes up for
_STEEPEST = 0.25  # a logarithm that may rise by more between two nodes isn't resolved
_MARGIN = 12.0  # how much higher than its bound a peak with heavy tails is taken to be
_LEAST_PRIOR = -700.0  # below this, a region with no sign of any mass is taken to have none
_THINNEST = 1e-11  # of a support that is looked for between nodes


class Panels(NamedTuple):
    """Arrays with an axis for the panels and one for the integrals. Masses are logarithms."""

    low: Array
    high: Array
    live: Array  # a bit for each node at which the integrand isn't negligible beside the peak
    mass: Array
    peak: Array  # the integrand's greatest value at a node
    error: Array
    hidden: Array  # the mass that peaks between nodes may have
    unseen: Array  # the prior mass of gaps that may hold a narrow support


class Sightings(NamedTuple):
    """For each integral, the most that any node has shown."""

    peak: Array
    place: Array  # of the peak
    likelihood: Array
    undefined: Array  # the prior mass around a node at which the integrand is NaN
    at_limits: Array  # the integrand there, which bounds the tails, as they fall like exp(-t)


class Refined(NamedTuple):
    """The outcome of `refine`. Only the first `used` panels hold anything."""

    log_integral: Array  # NaN where the tolerance wasn't met
    panels: Panels
    used: Array
    place: Array  # a point at which the integrand is large
    jumps: Array  # flags the narrow panels in which the integrand is rough
    narrow: Array  # the width at which a panel is narrow
    has_slope: Array  # the first derivative meets the tolerance too
    has_curvature: Array  # there is no kink or jump, which a second derivative would miss


@custom_vmap
def most_in_any_lane(x: Array) -> Array:
    """The maximum, over the lanes of vmaps too. A loop or a branch on it stays one for them all."""
    return x.max()


@most_in_any_lane.def_vmap
def _over_lanes(size: int, is_batched: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return most_in_any_lane(x), False


def refine(
    integrand: Integrand,
    params: Sequence[Array],
    limits: tuple[Array, Array],
    total_by_integral: Callable[[Array], Array | None],
    tolerance: float,
    most_panels: int,
) -> Refined:
    """Integrate between the limits. Nothing may be differentiated through this.

    `most_panels` is a multiple of `USUAL_PANELS`.
    `total_by_integral` adds up the entries of an array in the integrand by the integral that they
    belong to, or gives None if it can't tell.
    """

    cuts = jnp.clip(jnp.asarray(_FIRST_CUTS, limits[0].dtype)[:, None], *limits)
    columns, blanks = jnp.arange(cuts.shape[1]), Panels(0, 0, 0, *[-np.inf] * 5)  # type: ignore[arg-type]
    measure = partial(_measure, integrand, params, total_by_integral, limits)

    # Each pass measures two panels. The first few take theirs from the first cuts, so that the
    # integrand is compiled only once.
    def add_two(state: _State) -> _State:
        is_first, count = state.used < len(cuts) - 1, state.used
        worst = jnp.where(is_first, count + 1, state.worst)
        old = jax.tree.map(lambda x: x[worst, columns], state.panels)
        halved = jnp.stack([old.low, (old.low + old.high) / 2, old.high])
        ends = jnp.where(is_first, lax.dynamic_slice_in_dim(cuts, count, 3), halved)
        halves, seen = jax.vmap(measure)(ends[:-1], ends[1:])
        is_open = is_first | state.is_open

        def updated(whole: Array, before: Array, new: Array, blank: Array) -> Array:
            whole = whole.at[worst, columns].set(jnp.where(is_open, new[0], before))
            return whole.at[count].set(jnp.where(is_open, new[1], blank))

        panels = Panels(*map(updated, state.panels, old, halves, blanks))
        more = _most(jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), state.seen, seen))
        seen = jax.tree.map(partial(jnp.where, is_open), more, state.seen)
        count += 1 + is_first

        def judge(size: int) -> tuple[Array, Array]:
            in_use = jax.tree.map(lambda x: x[:size], panels)
            return _Verdict(in_use, seen, tolerance).next_to_halve()

        few, every = partial(judge, USUAL_PANELS), partial(judge, most_panels)
        return _State(panels, seen, count, *lax.cond(count <= USUAL_PANELS, few, every))

    def goes_on(state: _State) -> Array:
        is_wanted = most_in_any_lane(state.is_open) | (state.used < len(cuts) - 1)
        return is_wanted & (state.used < most_panels)

    panels = Panels(*(jnp.full((most_panels, len(columns)), x, cuts.dtype) for x in blanks))
    panels = panels._replace(live=panels.live.astype(np.int32))
    seen = Sightings(*[jnp.full_like(cuts[0], -np.inf)] * 5)._replace(place=cuts[len(cuts) // 2])
    start = _State(panels, seen, jnp.asarray(0), jnp.zeros_like(columns), columns < 0)
    end = lax.while_loop(goes_on, add_two, start)
    verdict = _Verdict(end.panels, end.seen, tolerance)
    undefined = _possible(end.seen.undefined) + verdict.likelihood
    lost = jnp.logaddexp(end.seen.at_limits, undefined)
    is_met = verdict.is_met & (lost <= verdict.allowed)
    if integrand.has_inner_switches:  # finding no mass then doesn't show that there is none
        is_met &= verdict.total > -np.inf
    return Refined(
        jnp.where(is_met, verdict.total, np.nan),
        end.panels,
        end.used,
        end.seen.place,
        verdict.is_narrow & (verdict.slope_errors > verdict.allowed),
        verdict.narrow,
        verdict.has_slope,
        verdict.has_curvature,
    )


class _State(NamedTuple):
    panels: Panels
    seen: Sightings
    used: Array
    worst: Array
    is_open: Array


def _possible(log_mass: Array) -> Array:
    return jnp.where(log_mass < _LEAST_PRIOR, -np.inf, log_mass)


def _most(seen: Sightings) -> Sightings:
    """The sightings along a first axis, joined."""
    place = jnp.take_along_axis(seen.place, seen.peak.argmax(0)[None], 0)[0]
    return Sightings(*(x.max(0) for x in seen))._replace(place=place)


class _Verdict:
    """How the panels' errors compare with the tolerance."""

    def __init__(self, panels: Panels, seen: Sightings, tolerance: float) -> None:
        eps, width = jnp.finfo(panels.low.dtype).eps, panels.high - panels.low
        self.total = total = logsumexp(panels.mass, 0)
        size = jnp.where(total > -np.inf, total, 0)
        # Rounding in the integrand, whose terms are often far larger than their sum, sets a floor.
        self.tolerance = max(tolerance, 4096 * float(eps)) + 16 * eps * abs(size)
        self.allowed = total + jnp.log(self.tolerance)
        # The width of the region that holds the mass, from its entropy.
        share = jnp.exp(panels.mass - size)
        log_span = jnp.where(share > 0, share * (jnp.log(width) - panels.mass + size), 0).sum(0)
        finest = 16 * eps * jnp.maximum(abs(panels.low), 1)
        self.narrow = jnp.maximum(
            self.tolerance * jnp.exp(log_span), 64 * eps * (1 + abs(seen.place))
        )
        self.is_narrow = (width <= self.narrow) & (total > -np.inf)
        self.can_be_halved = width > finest
        self.likelihood = jnp.where(seen.likelihood > -np.inf, seen.likelihood, 0)
        hidden = panels.hidden + jnp.where(self.is_narrow, 0, _MARGIN)
        unseen = jnp.where(self.can_be_halved, panels.unseen + self.likelihood, -np.inf)
        self.errors = jnp.maximum(panels.error, jnp.maximum(hidden, unseen))
        self.is_met = logsumexp(self.errors, 0) <= self.allowed
        # Each derivative makes a rough panel's error larger by about this factor.
        self.sharpness = jnp.where(width > 0, log_span - jnp.log(width), 0)
        self.slope_errors = panels.error + self.sharpness

    @property
    def has_slope(self) -> Array:
        return (self.is_narrow | (self.slope_errors <= self.allowed)).all(0)

    @property
    def has_curvature(self) -> Array:
        errors = self.slope_errors + self.sharpness
        return (errors <= self.total + jnp.log(self.tolerance) / 2).all(0)

    def next_to_halve(self) -> tuple[Array, Array]:
        """For each integral, its worst panel, and whether to halve that."""
        slope_errors = jnp.where(self.is_narrow, -np.inf, self.slope_errors)
        errors = jnp.where(self.is_met, slope_errors, self.errors)
        is_hopeless = (~self.can_be_halved & (self.errors > self.allowed)).any(0)
        errors = jnp.where(self.can_be_halved, errors, -np.inf)
        is_done = self.is_met & self.has_slope
        return errors.argmax(0), ~is_done & ~is_hopeless & (errors.max(0) > -np.inf)


def _measure(
    integrand: Integrand,
    params: Sequence[Array],
    total_by_integral: Callable[[Array], Array | None],
    limits: tuple[Array, Array],
    low: Array,
    high: Array,
) -> tuple[Panels, Sightings]:
    """One panel of each integral, and what its nodes show."""

    def column(numbers: np.ndarray) -> Array:
        return jnp.asarray(numbers, low.dtype)[:, None]

    width = high - low
    ts = low + width * column(_PROBES)

    def evaluate(t: Array) -> tuple[Logs, list[Array]]:
        return integrand(t, params), [each.state for each in integrand.switches(t, params)]

    # Without the barrier, XLA would copy the integrand into each sum that reads it.
    values, states = jax.vmap(evaluate)(ts)
    prior, likelihood = lax.optimization_barrier(values)
    is_undefined = ~(prior + likelihood < np.inf) & (prior != -np.inf)
    probed = jnp.where(prior + likelihood < np.inf, prior + likelihood, -np.inf)
    logs, prior, inside = probed[1:-1], prior[1:-1], slice(1, -1)
    peak = logs.max(0)
    heights = jnp.exp(logs - jnp.where(peak > -np.inf, peak, 0))
    last = jnp.matmul(_TO_COEFFICIENTS[-4:].astype(low.dtype), heights, precision="highest")
    mass, error = (
        peak + jnp.log(width * x) for x in ((column(WEIGHTS) * heights).sum(0), abs(last).sum(0))
    )
    gaps = width * column(np.diff(NODES))
    flips = _flips([x[inside] for x in states], total_by_integral, len(low))
    may_hold = (jnp.maximum(logs[:-1], logs[1:]) == -np.inf) & (flips > 1) & (gaps > _THINNEST)
    around = _possible(jnp.fmax(prior[:-1], prior[1:])) + jnp.log(gaps)
    unseen = jnp.where(may_hold & (around < np.inf), around, -np.inf).max(0)
    hidden = jnp.where(width > 0, (_peaks_between(probed) + jnp.log(gaps)).max(0), -np.inf)
    doubted = jnp.where(is_undefined[inside], jnp.nan_to_num(prior, nan=0.0), -np.inf)
    is_limit = (column(NODES) == 0) & (low == limits[0]) | (column(NODES) == 1) & (
        high == limits[1]
    )
    each = Sightings(
        logs,
        ts[inside],
        jnp.where(logs > -np.inf, likelihood[inside], -np.inf),
        doubted + jnp.log(width * column(WEIGHTS)),
        jnp.where(is_limit, logs, -np.inf),
    )
    bits = 1 << np.arange(len(NODES), dtype=np.int32)[:, None]
    live = jnp.where(logs > peak + NEGLIGIBLE, bits, 0).sum(0, np.int32)
    return Panels(low, high, live, mass, peak, error, hidden, unseen), _most(each)


def _peaks_between(probed: Array) -> Array:
    """For each gap between nodes, a bound on a concave function there, if it may rise steeply."""
    steps = jnp.asarray(np.diff(_PROBES), probed.dtype)[:, None]
    slopes, left, right = jnp.diff(probed, axis=0) / steps, probed[1:-2], probed[2:-1]
    from_left = jnp.where(left > -np.inf, left + jnp.maximum(slopes[:-2], 0) * steps[1:-1], np.inf)
    from_right = jnp.where(
        right > -np.inf, right - jnp.minimum(slopes[2:], 0) * steps[1:-1], np.inf
    )
    bound, seen = jnp.minimum(from_left, from_right), jnp.maximum(left, right)
    return jnp.where((seen > -np.inf) & (bound > seen + _STEEPEST), bound, -np.inf)


def _flips(
    states: Sequence[Array], total_by_integral: Callable[[Array], Array | None], count: int
) -> Array:
    """How many switches flip between each node and the next."""

    def total(flips: Sequence[Array]) -> Array:
        each = (total_by_integral(x.astype(np.int32)) for x in flips)
        return sum((x for x in each if x is not None), jnp.zeros(count, np.int32))

    return jax.vmap(total, axis_size=_DEGREE)([x[:-1] != x[1:] for x in states])
