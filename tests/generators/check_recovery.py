"""Judge a simulator's density, and then the recovery of its hidden values.

Simulate hidden values h and a result y, without Gemsbok, and recover h' from y. Then (h', y) must
have the distribution of (h, y), so any bounded function has the same mean on both. Half of the
programs with several numbers in their result lose some of them first, and must recover those too.
"""

import re
import traceback

import jax
import numpy as np

from gemsbok import ppl
from gemsbok.ppl._density.program import Density, trace_program
from tests.generators import check_density
from tests.generators.check_density import MODULES, REFUSALS
from tests.generators.simulation import as_rows, simulate_with_names
from tests.generators.simulators import EVERYTHING, Grammar, Simulator
from tests.generators.verdict import Verdict

DRAWS = 3000
_SIGMAS = 5.8
_ROUNDING = 5e-3  # the share of draws that rounding may carry out of the support


def check(seed: int, grammar: Grammar = EVERYTHING) -> Verdict:
    simulator, draws = check_density.generated(seed, grammar)
    kind, detail = check_density.judge(draws, check_density.derived_density(simulator))
    if kind == "right":
        kind, detail = judge(with_names(simulator), seed)
    return Verdict(kind, f"{detail}\n{simulator}")


def with_names(simulator: Simulator) -> Simulator:
    """The program, with a name on each of its random holes."""
    hole = re.compile(r"^    ((?:x|n|flag)\d+) = (.*)$", re.MULTILINE)
    source = hole.sub(r"    \1 = ppl.deterministic('\1', \2)", simulator.source)
    return simulator._replace(source=source)


def judge(simulator: Simulator, seed: int) -> Verdict:
    results, hidden = simulate_with_names(simulator, DRAWS, seed)
    for seen in _masks(results, np.random.default_rng(seed)):
        try:
            again, recovered, is_possible = _recovered(simulator, results, seen)
        except REFUSALS as refusal:
            if seen is None:
                return Verdict("wrong", f"It has a density, but recovery is refused: {refusal}")
            continue
        except Exception:
            return Verdict("crashed", f"Recovering from {seen}: {traceback.format_exc(-4)}")
        if np.mean(is_possible) < 1 - _ROUNDING:
            if seen is None:
                return Verdict("wrong", "Recovery finds the program's own results impossible.")
            continue  # NaN is how a density refuses what only traced values can tell
        pairs = (results, hidden), (again, recovered)
        if fault := differs(*(as_rows(pair)[np.asarray(is_possible)] for pair in pairs)):
            return Verdict("wrong", f"Recovering {sorted(hidden)} from {seen or 'all'}: {fault}")
    return Verdict("right")


def _masks(results, rng):
    """Which entries are seen, in each trial. None is all of them."""
    masks = [rng.random(x.shape[1:]) < 0.5 for x in jax.tree.leaves(results)]
    flat = np.concatenate([np.ravel(mask) for mask in masks])
    return [list(map(np.asarray, masks)), None] if flat.any() and not flat.all() else [None]


def _recovered(simulator: Simulator, results, seen):
    program = ppl.trace(simulator.define(MODULES))

    def one(key, result, *arguments):
        traced = trace_program(lambda key: program(key, *arguments))
        values = jax.tree.leaves(result)
        masks = seen or [None] * len(values)
        if seen:  # what is missing must not be read
            values = [
                jax.numpy.where(m, y, y.dtype.type(1)) for m, y in zip(seen, values, strict=True)
            ]
        arrays, is_possible = Density.of(traced.jaxpr, seen=masks).recover(key, values)
        return *traced.out_tree.unflatten(arrays), is_possible

    def batch(results, *arguments):
        keys = jax.random.split(jax.random.key(0), DRAWS)
        return jax.vmap(lambda key, result: one(key, result, *arguments))(keys, results)

    with jax.enable_x64(simulator.x64):
        if simulator.is_traced:
            return jax.jit(batch)(results, *simulator.arguments)
        return jax.jit(lambda results: batch(results, *simulator.arguments))(results)


def differs(simulated: np.ndarray, recovered: np.ndarray) -> str | None:
    """Compare the means of bounded functions of each column and each pair of columns."""
    if (share := 1 - np.isfinite(recovered).all(1).mean()) > _ROUNDING:
        return f"{share:.1%} of the draws aren't finite."
    is_kept = np.isfinite(recovered).all(1) & np.isfinite(simulated).all(1)
    simulated, recovered = simulated[is_kept], recovered[is_kept]
    middle = np.median(simulated, 0)
    width = np.abs(simulated - middle).mean(0) + 1e-3

    def features(columns):
        x = np.c_[np.ones(len(columns)), np.tanh((columns - middle) / width / 2)]
        return x[:, :, None] * x[:, None]

    # The two share what was seen, so their differences are what varies.
    gaps = features(simulated) - features(recovered)
    allowed = _SIGMAS * gaps.std(0) / len(gaps) ** 0.5 + _ROUNDING / 2
    for first, second in np.argwhere(np.abs(gaps.mean(0)) > allowed):
        gap = gaps.mean(0)[first, second]
        return f"a moment of columns {first} and {second}, counted from 1, is off by {gap:.3g}."
    return None
