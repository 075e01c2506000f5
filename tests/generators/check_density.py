"""Judge a derived density by simulation alone.

The program's own draws must score finitely, an atom's score must match how often it is drawn, and
the mass over each cell must match the draws that fall in it.

Masses over cells are compared by the identity behind bridge sampling. Let p be the program's law,
q the derived density, and r a rough law that we can score (see `grid.py`). Over any cell,

    the mean of r / (r + q) over draws from p   estimates the integral of p r / (r + q), and
    the mean of q / (r + q) over draws from r   estimates the integral of q r / (r + q).

They agree if q is p. Every term lies between 0 and 1, so no peak or gap in the density can upset
the error bars, as it would those of quadrature or of importance sampling.
"""

import traceback
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from gemsbok import NoDensityError, NonInvertibleError, ppl
from gemsbok.ppl import distributions as tfd
from tests.generators.grid import Grid, closeness
from tests.generators.simulation import Draws, simulate
from tests.generators.simulators import EVERYTHING, Grammar, Simulator, candidates
from tests.generators.verdict import Verdict

MODULES = {"jax": jax, "jnp": jnp, "lax": jax.lax, "random": jax.random, "ppl": ppl, "tfd": tfd}
REFUSALS = NoDensityError, NonInvertibleError, NotImplementedError

DRAWS = 48_000  # half fit the grid, and half are scored
# A program has some hundreds of cells, and each raises a false alarm about once in 10^8.
_SIGMAS, _SMALLEST_CHANCE = 5.6, 1e-9
# Rounding may spoil this share of a mass, or carry this share of draws out of the support.
_ROUNDING = 2e-3


def check(seed: int, grammar: Grammar = EVERYTHING) -> Verdict:
    simulator, draws = generated(seed, grammar)
    kind, detail = judge(draws, derived_density(simulator))
    return Verdict(kind, f"{detail}\n{simulator}")


def generated(seed: int, grammar: Grammar = EVERYTHING) -> tuple[Simulator, Draws]:
    """The seed's first program that simulation can judge, and its draws."""
    simulated = ((each, simulate(each, DRAWS, seed)) for each in candidates(seed, grammar))
    return next(pair for pair in simulated if can_be_judged(pair[1]))


def can_be_judged(draws: Draws) -> bool:
    """A density is that of arithmetic on real numbers, so floats must show the law faithfully."""
    if not np.isfinite(draws.values).all() or draws.is_singular.mean() > 0.8:
        return False
    for values, moves, dtype in zip(draws.values.T, draws.moves.T, draws.dtypes, strict=True):
        if np.issubdtype(dtype, np.floating) and abs(values).max() > 1e5:
            return False
        moving, atoms = np.sort(values[moves]), np.unique(values[~moves])
        if (moving[5:] == moving[:-5]).any():
            return False  # Rounding has made an atom out of continuous draws.
        reach = closeness(atoms, dtype) / 30
        beside = np.searchsorted(moving, atoms + reach) - np.searchsorted(moving, atoms - reach)
        if beside.sum() > len(values) * _ROUNDING / 4:
            return False
    # A term that is lost in the rounding of a running sum makes an atom of a difference.
    is_tied = (np.diff(draws.values) == 0) & draws.moves[:, 1:] & ~draws.is_singular[:, None]
    return bool(np.ptp(draws.values, axis=0).all()) and is_tied.any(1).mean() <= _ROUNDING / 4


def derived_density(simulator: Simulator) -> Callable:
    """Gemsbok's log-density, as a function of a batch of results."""
    log_prob = ppl.log_prob(simulator.define(MODULES))

    def score(results, *arguments):
        return jax.vmap(lambda result: log_prob(result, *arguments))(results)

    def compiled(results):
        with jax.enable_x64(simulator.x64):
            if simulator.is_traced:
                return jax.jit(score)(results, *simulator.arguments)
            return jax.jit(lambda results: score(results, *simulator.arguments))(results)

    return compiled


def judge(draws: Draws, log_density: Callable) -> Verdict:
    half = len(draws.values) // 2
    grid, own = Grid(draws.rows(slice(half))), draws.rows(slice(half, None))
    probes, probe_slots = grid.sample(half, np.random.default_rng(0))
    # Discrete values repeat, and each needs scoring only once.
    points = np.ascontiguousarray(np.concatenate([own.values, probes]))
    rows = points.view(f"V{points[0].nbytes}").ravel()
    _, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
    try:
        scores = np.asarray(log_density(draws.as_results(points[firsts])), float)[places]
    except REFUSALS as refusal:
        return Verdict("refused", str(refusal))
    except Exception:
        return Verdict("crashed", traceback.format_exc(-4))
    own_scores, probe_scores = np.split(scores, 2)
    fault = (
        _impossible_draws(own, own_scores)
        or _wrong_atom(grid, own, own_scores)
        or _wrong_cell(grid, own, own_scores, probes, probe_slots, probe_scores)
    )
    if fault:
        return Verdict("wrong", fault)
    # NaN is how a density refuses what only traced values can tell.
    if (share := np.isnan(own_scores).mean()) > _ROUNDING:
        return Verdict("refused", f"{share:.1%} of its own draws score NaN.")
    return Verdict("right")


def _impossible_draws(own: Draws, scores: np.ndarray) -> str | None:
    is_infinite = np.isinf(scores)
    on_an_atom = is_infinite & ~own.moves.any(1)
    if not on_an_atom.any() and is_infinite.mean() <= _ROUNDING:
        return None
    first = (on_an_atom if on_an_atom.any() else is_infinite).argmax()
    return (
        f"{is_infinite.mean():.2%} of its own draws have no finite score: "
        f"{own.values[first].tolist()} scores {scores[first]}."
    )


def _wrong_atom(grid: Grid, own: Draws, scores: np.ndarray) -> str | None:
    """Where no number moves, the score is a mass, and a count can test it directly."""
    slots = grid.slots(own.values, own.moves)
    is_plain = (slots >= 0).all(1) & ~grid.look_up("is_crowded", slots).any(1)
    (rows,) = np.nonzero(~own.moves.any(1) & is_plain & ~np.isnan(scores))
    _, firsts, counts = np.unique(grid.box(slots[rows]), return_index=True, return_counts=True)
    masses, total = np.exp(scores[rows[firsts]]), len(scores)
    too_few = stats.binom.cdf(counts, total, (masses * (1 - _ROUNDING)).clip(max=1))
    too_many = stats.binom.sf(counts - 1, total, (masses * (1 + _ROUNDING)).clip(max=1))
    for index in np.flatnonzero(np.minimum(too_few, too_many) < _SMALLEST_CHANCE):
        return (
            f"The atom {own.values[rows[firsts[index]]].tolist()} is {counts[index] / total:.4g} "
            f"of the draws, but its mass is given as {masses[index]:.4g}."
        )
    # The atoms that we saw have all but a little of the mass that the other draws leave.
    if masses.sum() > 1 + _ROUNDING or (len(rows) == total and masses.sum() < _least_seen(counts)):
        return f"The masses of its atoms add up to {masses.sum():.4g}."
    return None


def _least_seen(counts: np.ndarray) -> float:
    """By Good and Turing, unseen atoms have about the mass of those that were seen once."""
    return 1 - _ROUNDING - (2 * (counts == 1).sum() + 40) / counts.sum()


def _wrong_cell(
    grid: Grid,
    own: Draws,
    own_scores: np.ndarray,
    probes: np.ndarray,
    probe_slots: np.ndarray,
    probe_scores: np.ndarray,
) -> str | None:
    count = len(probes)
    slots = np.concatenate([grid.slots(own.values, own.moves), probe_slots])
    values, scores = np.concatenate([own.values, probes]), np.append(own_scores, probe_scores)
    rough = grid.density(slots)
    is_own = np.arange(2 * count) < count
    # The grid's law has no singular part, so such draws have nothing to be compared with.
    is_kept = (rough > 0) & ~np.isnan(scores) & ~np.append(own.is_singular, np.zeros(count, bool))
    slots, values, scores, rough, is_own = (
        x[is_kept] for x in (slots, values, scores, rough, is_own)
    )
    rough_part = rough / (rough + np.exp(scores.clip(max=700)))
    terms = np.where(is_own, rough_part, 1 - rough_part)
    safe_terms = np.where(grid.may_score_more(values, slots), 0, terms)
    for cells in _partitions(grid, slots):
        for word, sign, weights in [("little", 1, terms), ("much", -1, safe_terms)]:
            sides = np.array([weights * is_own, weights * ~is_own])
            sums = np.array([np.bincount(cells, side) for side in sides])
            variance = np.bincount(cells, weights**2) - (sums**2).sum(0) / count
            allowed = _SIGMAS * np.sqrt(variance + 4) + _ROUNDING * (sums.sum(0) + count / 8)
            for cell in np.flatnonzero(sign * (sums[0] - sums[1]) > allowed):
                simulated, derived = sums[:, cell]
                return (
                    f"There is too {word} mass {_describe(grid, slots[cells == cell])}: about "
                    f"{derived / count:.4g} against a simulated {simulated / count:.4g}, weighted."
                )
    return None


def _partitions(grid: Grid, slots: np.ndarray) -> Iterator[np.ndarray]:
    """Each point's cell, in ever finer partitions. A broad error shows best in a coarse one."""
    yield np.zeros(len(slots), int)
    yield np.isin(grid.box(slots), grid.boxes).astype(int)  # sets apart what was never drawn
    atom_counts = np.array([len(axis.atoms) for axis in grid.axes])
    bin_counts = np.maximum(grid.shape - atom_counts, 1)
    for groups in (1, 3, 8, bin_counts):
        grouped = atom_counts + (slots - atom_counts) * groups // bin_counts
        coarse = np.where(slots < atom_counts, slots, grouped)
        yield from coarse.T
        if len(grid.axes) > 1:
            boxes = np.ravel_multi_index(coarse.T, coarse.max(0, initial=0) + 1)
            yield np.unique(boxes, return_inverse=True)[1]


def _describe(grid: Grid, slots: np.ndarray) -> str:
    columns = zip(grid.axes, slots.T, strict=True)
    return " and ".join(axis.describe(column) for axis, column in columns)
