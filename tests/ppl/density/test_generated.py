"""Generated simulators, judged by simulation. `make fuzz` runs thousands more."""

import jax
import numpy as np
import pytest
from jax import random
from scipy import stats

from tests.generators import check_recovery
from tests.generators.check_density import DRAWS, MODULES, check, judge
from tests.generators.check_recovery import differs
from tests.generators.simulation import as_rows, simulate
from tests.generators.simulators import EVERYTHING, Grammar, Simulator, candidates


@pytest.mark.parametrize("seed", range(60))
def test_a_density_is_right_or_refused(seed):
    verdict = check(seed)
    assert not verdict.is_failure, verdict.detail


@pytest.mark.parametrize("seed", range(60, 75))
def test_what_has_a_density_is_recovered(seed):
    verdict = check_recovery.check(seed)
    assert not verdict.is_failure, verdict.detail


def evenly(*templates):
    return [(1, template) for template in templates]


ALWAYS_DERIVED = Grammar(
    draws={
        "x": evenly(
            "0.3 + random.normal({key}, shape={shape})",
            "0.5 * random.logistic({key}, shape={shape})",
            "random.uniform({key}, shape={shape}, minval=-1, maxval=2)",
            "random.exponential({key}, shape={shape}) - 0.7",
            "random.poisson({key}, 2.0, shape={shape}) - 1.0",
            "random.normal({key}, shape=(2, *{shape})).mean(0)",
        )
    },
    steps={
        "x": evenly(
            "0.25 - 0.75 * {x}",
            "jnp.arcsinh({x})",
            "jnp.abs({x})",
            "jnp.maximum({x}, -0.2)",
            "jnp.clip({x}, -0.6, 0.9)",
            "jnp.round(1.9 * {x}) / 2",
            "jnp.where({x} > 0.35, {x}, 0.1)",
            "jnp.where(random.bernoulli({key}, 0.3, shape={shape}), {x}, {y})",
            "jnp.maximum({x}, {y})",
            "jnp.minimum({x}, {y})",
        )
    },
    elementwise_results=evenly("{x}"),
    joined_results=[],
    chance_of_sharing=0,
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_folds_bins_censoring_mixtures_and_extremes_nest(seed):
    verdict = check(seed, ALWAYS_DERIVED)
    assert verdict.kind == "right", verdict.detail


def returning(expression):
    return Simulator(f"def program(key):\n    keys = random.split(key)\n    return {expression}\n")


BOUND = stats.norm.ppf(0.02)
CENSORED = f"jnp.maximum(random.normal(keys[0]), {BOUND})"


def censored(y, mass=0.02, below=0.0):
    return np.where(y == BOUND, mass, np.where(y > BOUND, stats.norm.pdf(y), below))


# An expression, its true mass or density, and faulty ones.
KNOWN_LAWS = {
    "censored": (
        CENSORED,
        censored,
        {
            "too large": lambda y: 1.1 * censored(y),
            "too small": lambda y: censored(y) / 1.1,
            "shifted": lambda y: np.where(y == BOUND, 0.02, censored(y + 0.1)),
            "lost atom": lambda y: censored(y, mass=0),
            "density for a mass": lambda y: censored(y, mass=stats.norm.pdf(BOUND)),
            "mass below the bound": lambda y: censored(y, below=0.02),
        },
    ),
    "count": (
        "random.poisson(keys[0], 3.0) - 1.0",
        lambda y: stats.poisson.pmf(y + 1, 3),
        {
            "too small": lambda y: stats.poisson.pmf(y + 1, 3) / 1.02,
            "another rate": lambda y: stats.poisson.pmf(y + 1, 3.2),
            "mass between counts": lambda y: stats.poisson.pmf(np.floor(y) + 1, 3),
        },
    ),
    "pair": (
        f"{CENSORED}, random.exponential(keys[1])",
        lambda y: censored(y[0]) * stats.expon.pdf(y[1]),
        {
            "too large": lambda y: 1.1 * censored(y[0]) * stats.expon.pdf(y[1]),
            "lost atom": lambda y: censored(y[0], mass=0) * stats.expon.pdf(y[1]),
            "density for a mass": lambda y: censored(y[0], mass=0.05) * stats.expon.pdf(y[1]),
        },
    ),
    "walk": (
        "jnp.cumsum(random.normal(keys[0], shape=(3,)))",
        lambda y: stats.norm.pdf(np.diff(y, prepend=0)).prod(1),
        {
            "too large": lambda y: 1.1 * stats.norm.pdf(np.diff(y, prepend=0)).prod(1),
            "independent": lambda y: stats.norm.pdf(y, 0, np.sqrt([1, 2, 3])).prod(1),
        },
    ),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", KNOWN_LAWS)
def test_the_oracle_tells_a_true_density_from_faulty_ones(name):
    expression, true, faulty = KNOWN_LAWS[name]
    draws = simulate(returning(expression), DRAWS, seed=0)
    assert judge(draws, lambda y: np.log(true(y))) == ("right", "")
    kinds = {fault: judge(draws, lambda y, f=f: np.log(f(y))).kind for fault, f in faulty.items()}
    assert kinds == dict.fromkeys(faulty, "wrong")


def test_the_oracle_tells_a_true_recovery_from_faulty_ones():
    hidden, noise, fresh = np.random.default_rng(0).normal(size=(3, 3000))
    y = hidden + noise
    truth = np.c_[y, hidden]
    assert differs(truth, np.c_[y, y / 2 + fresh / 2**0.5]) is None
    for faulty in (fresh, y / 2, y / 2 + fresh, y / 2 + fresh / 2**0.5 + 0.2):
        assert differs(truth, np.c_[y, faulty])


def test_the_oracle_tells_a_refusal_from_a_crash():
    def unfinished(values):
        raise NotImplementedError

    draws = simulate(returning(CENSORED), DRAWS, seed=0)
    assert judge(draws, unfinished).kind == "refused"
    assert judge(draws, lambda y: y * np.nan).kind == "refused"
    assert judge(draws, lambda y: y[0][0]).kind == "crashed"


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERYTHING.draws)
def test_the_simulated_twins_draw_as_jax_and_tfp_do(kind):
    for seed, (_, template) in enumerate(EVERYTHING.draws[kind]):
        alone = EVERYTHING._replace(elementwise_results=evenly(template), joined_results=[])
        simulator = next(candidates(seed, alone))
        program = simulator.define(MODULES)
        with jax.enable_x64(simulator.x64):
            draw = jax.vmap(lambda key, f=program, args=simulator.arguments: f(key, *args))
            real = jax.jit(draw)(random.split(random.key(seed), 4000))
        twin = simulate(simulator, DRAWS, seed)
        assert twin.dtypes[0] == real.dtype, str(simulator)
        test = stats.ks_2samp(twin.values[:, 0], as_rows(real)[:, 0], method="asymp")
        assert test.pvalue > 1e-5, str(simulator)
