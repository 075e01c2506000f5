"""Recovery. Simulating and then recovering must leave the joint distribution as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import distributions as tfd
from gemsbok.ppl._density.program import Density, trace_program
from gemsbok.ppl._handlers.opener import OpenedRun, Opener

COUNT = 6000
MOVES = np.log([[0.8, 0.2, 1e-3], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]])
MEANS = jnp.array([-1.0, 0.5, 2.0])
FACTOR = np.linalg.cholesky([[1.0, 0.7, 0.2], [0.7, 1.0, 0.5], [0.2, 0.5, 1.0]])
named = ppl.deterministic


def normal(key, shape=(), name="x"):
    return named(name, random.normal(key, shape))


def chain(key, emit=lambda key, state, last: MEANS[state] + normal(key), reverse=False):
    def step(carry, key):
        move, noise = random.split(key)
        state = named("state", random.categorical(move, jnp.asarray(MOVES)[carry[0]]))
        y = emit(noise, state, carry[1])
        return (state, y), y

    return lax.scan(step, (jnp.zeros((), int), 0.0), random.split(key, 4), reverse=reverse)[1]


def path(key, length=4):
    def step(state, key):
        return (random.categorical(key, jnp.asarray(MOVES)[state]),) * 2

    return lax.scan(step, jnp.zeros((), int), random.split(key, length))[1]


def flipping(a, b):
    def step(state, keys):
        state = named("state", state ^ random.bernoulli(keys[0], 0.3))
        return state, 1.5 * state + random.normal(keys[1])

    return lax.scan(step, False, (random.split(a, 4), random.split(b, 4)))[1]


def counts(key):
    def step(rate, key):
        count = random.poisson(key, named("rate", rate))
        return 1 + 0.5 * count + 0.25 * rate, count

    return lax.scan(step, 3.0, random.split(key, 4))[1]


def with_noise_ahead(key):
    def step(x, noise):
        return (named("mean", jnp.sin(2 * x)) + 0.5 * noise,) * 2

    return lax.scan(step, 0.3, normal(key, (4,)))[1]


def branches(a, b):
    arms = (lambda: jnp.abs(normal(b)), lambda: jnp.maximum(2 * normal(b), 0.5))
    return lax.cond(named("arm", random.bernoulli(a, 0.4)), *arms)


def modelled_covariate(a, b):
    x = named("x", random.bernoulli(a, 0.4, (3,)))
    return x, 2.0 * x + random.normal(b, (3,))


PROGRAMS = {
    "censored": lambda a, b: jnp.clip(1 + normal(a, (2,)), 0, 1.5),
    "rounded": lambda a, b: jnp.round(jnp.exp(normal(a))),
    "thresholded_count": lambda a, b: named("n", random.poisson(a, 3.0)) > 2,
    "compared": lambda a, b: normal(a) > 0.5 * normal(b, name="z"),
    "folded": lambda a, b: (normal(a) - 0.5) ** 2,
    "recoded_count": lambda a, b: jnp.where(
        (n := named("n", 1.0 * random.poisson(a, 1.5))) == 0, 2.0, n
    ),
    "pieces": lambda a, b: jnp.where((x := normal(a)) > 0.3, x, -2 * x),
    "piece_and_constant": lambda a, b: jnp.where((x := normal(a)) < 0.5, 0.0, x),
    "largest": lambda a, b: normal(a, (3, 2)).max(0),
    "smallest_with_ties": lambda a, b: jnp.minimum(
        named("n", random.poisson(a, 2.0)), named("m", random.poisson(b, 3.0))
    ),
    "mixture": lambda a, b: jnp.where(
        named("z", random.bernoulli(a, 0.3, (2,))), 2 + (x := normal(b, (2,))), 0.5 * x
    ),
    "zero_inflated": lambda a, b: (
        named("z", random.bernoulli(a, 0.6)) * named("n", random.poisson(b, 1.0))
    ),
    "shared_label": lambda a, b: MEANS[named("z", random.randint(a, (), 0, 3))] + normal(b, (2,)),
    "normals_added": lambda a, b: normal(a, (2,)) - 2 * normal(b, (2,), "z"),
    "shared_normal": lambda a, b: 2 * normal(a) + normal(b, (3,), "z"),
    "picked": lambda a, b: jnp.abs(normal(a, (3,))[::2] + 1),
    "gumbel_max": lambda a, b: jnp.argmax(MEANS + named("g", random.gumbel(a, (3,)))),
    "ranked": lambda a, b: lax.top_k(MEANS + named("g", random.gumbel(a, (3,))), 2)[1],
    "shuffled": lambda a, b: named("order", random.permutation(a, 4))[1:3],
    "unrelated_draw": lambda a, b: (x := normal(a), named("z", x + random.normal(b)))[0] > 0,
    "branches": branches,
    "two_outputs": modelled_covariate,
    "chain": lambda a, b: chain(a),
    "reversed_chain": lambda a, b: chain(a, reverse=True),
    "censored_chain": lambda a, b: chain(a, lambda k, z, _: jnp.maximum(MEANS[z] + normal(k), 0)),
    "switching_ar": lambda a, b: chain(a, lambda k, z, last: MEANS[z] + 0.5 * last + normal(k)),
    "flipping": flipping,
    "path_then_emissions": lambda a, b: MEANS[named("state", path(a))] + normal(b, (4,)),
    "counts": lambda a, b: counts(a),
    "noise_ahead": lambda a, b: with_noise_ahead(a),
    "series_in_lanes": lambda a, b: jax.vmap(counts)(random.split(a)),
    "markov_chain": lambda a, b: path(a),
    "geometric_walk": lambda a, b: jnp.exp(jnp.cumsum(random.laplace(a, (4,))) / 4),
    "lognormal_vector": lambda a, b: jnp.exp(FACTOR @ normal(a, (3,)) / 2),
    "named_simulator": lambda a, b: ppl.rv(lambda key: jnp.abs(normal(key) + 1), "y")(a),
}
# For some of them, which entries are seen.
SEEN = {
    "censored": [1, 0],
    "mixture": [0, 1],
    "shared_label": [0, 1],
    "normals_added": [1, 0],
    "shared_normal": [1, 0, 1],
    "two_outputs": ([1, 0, 0], [1, 1, 0]),
    "chain": [1, 0, 1, 0],
    "reversed_chain": [0, 1, 0, 1],
    "switching_ar": [1, 1, 0, 0],
    "flipping": [0, 1, 0, 1],
    "path_then_emissions": [1, 0, 1, 0],
    "counts": [1, 1, 0, 0],
    "noise_ahead": [1, 1, 1, 0],
    "series_in_lanes": [[1, 1, 1, 0], [1, 0, 0, 0]],
    "markov_chain": [1, 0, 1, 0],
    "geometric_walk": [1, 1, 0, 0],
    "lognormal_vector": [0, 1, 0],
}


def program_of(name):
    return lambda key: named("result", PROGRAMS[name](*random.split(key)))


def as_columns(tree):
    return np.concatenate([np.reshape(x, (COUNT, -1)) for x in jax.tree.leaves(tree)], 1) * 1.0


def assert_same_joint(first, second):
    """Compare the means of bounded functions of each pair of columns."""
    first, second = np.tanh(first / 2), np.tanh(second / 2)
    features = [
        np.concatenate([x, (x[:, :, None] * x[:, None]).reshape(COUNT, -1)], 1)
        for x in (first, second)
    ]
    error = np.sqrt((features[0].var(0) + features[1].var(0)) / COUNT)
    np.testing.assert_array_less(abs(features[0].mean(0) - features[1].mean(0)), 4.5 * error + 1e-6)


def recovered_and_fresh(program, seen=None):
    """Named values that were recovered from the program's own results, and ones that weren't."""

    def one(key):
        out = program(random.fold_in(key, 0))
        traced = trace_with_names(program, random.fold_in(key, 1))
        return out, recover_from(program, random.fold_in(key, 2), out, seen), traced

    return jax.jit(jax.vmap(one))(random.split(random.key(0), COUNT))


def trace_with_names(program, key):
    run = OpenedRun(Opener())
    run.call(lambda: program(key))
    return {site.name: site.skeleton.combine(arrays) for site, arrays in run.named().items()}


def recover_from(program, key, out, seen):
    """`recover`, with a mask beside a traced value, which np.ma can't hold."""
    if seen is None:
        return ppl.recover(program)(key, out)
    traced = trace_program(lambda key: ppl.trace(program)(key))
    masks = [np.array(mask, bool) for mask in (seen if isinstance(seen, tuple) else [seen])]
    # What is missing must not be read.
    values = [
        jnp.where(m, y, jnp.ones_like(y)) for m, y in zip(masks, jax.tree.leaves(out), strict=True)
    ]
    results, _ = Density.of(traced.jaxpr, seen=masks).recover(key, values)
    return traced.out_tree.unflatten(results)[1]


@pytest.mark.parametrize("name", PROGRAMS)
def test_recovery_keeps_the_joint_distribution(name):
    out, recovered, fresh = recovered_and_fresh(program_of(name))
    assert_allclose(as_columns(recovered["result"]), as_columns(out), atol=1e-9)
    assert_same_joint(as_columns(recovered), as_columns(fresh))


@pytest.mark.parametrize("name", SEEN)
def test_missing_entries_are_drawn_given_the_others(name):
    out, recovered, fresh = recovered_and_fresh(program_of(name), SEEN[name])
    seen = np.ravel(SEEN[name]) == 1
    assert_allclose(as_columns(recovered["result"])[:, seen], as_columns(out)[:, seen], atol=1e-9)
    assert_same_joint(as_columns(recovered), as_columns(fresh))


@pytest.mark.parametrize("x64", [False, True])
def test_a_far_tail_is_recovered(x64):
    is_above = np.ones(COUNT, bool)
    with jax.enable_x64(x64):
        x = ppl.recover(lambda key: normal(key, (COUNT,)) > 9)(random.key(0), is_above)["x"]
    assert stats.kstest(np.asarray(x, float), stats.truncnorm(9, np.inf).cdf).pvalue > 1e-3


def test_a_chaotic_series_stays_on_its_data():
    def program(key):
        def step(x, noise):
            return (named("mean", 3 * jnp.sin(3 * x)) + 0.1 * noise,) * 2

        return lax.scan(step, 0.3, random.normal(key, (300,)))[1]

    y = np.random.default_rng(0).normal(size=300)
    assert_allclose(ppl.recover(program)(random.key(0), y)["mean"][1:], 3 * np.sin(3 * y[:-1]))


def test_masked_entries_are_integrated_out():
    y = np.ma.array([0.3, 9.0, -0.4], mask=[0, 1, 0])
    cov = (FACTOR @ FACTOR.T)[::2, ::2]
    got = ppl.log_prob(lambda key: FACTOR @ random.normal(key, (3,)))(y)
    assert_allclose(got, stats.multivariate_normal.logpdf([0.3, -0.4], cov=cov))
    states = np.ma.array([1, 0, 2, 0], mask=[0, 1, 0, 1])
    moves = np.exp(MOVES) / np.exp(MOVES).sum(1, keepdims=True)
    assert_allclose(ppl.log_prob(path)(states), np.log(moves[0, 1] * (moves @ moves)[1, 2]))
    of_walk = ppl.log_prob(lambda key: jnp.cumsum(random.exponential(key, (3,))))
    assert_allclose(of_walk(np.ma.array([1.0, 2.5, 0], mask=[0, 0, 1])), -2.5)


@pytest.mark.parametrize("name", ["counts", "noise_ahead", "geometric_walk"])
def test_a_gap_that_later_steps_depend_on_is_refused(name):
    out = np.ma.array(program_of(name)(random.key(0)), mask=[0, 1, 0, 0])
    with pytest.raises(NoDensityError, match="first gap"):
        ppl.recover(program_of(name))(random.key(0), out)


def test_an_impossible_result_is_an_error_or_nan():
    draw = ppl.recover(lambda key: jnp.abs(normal(key)))
    with pytest.raises(ValueError, match="can't return"):
        draw(random.key(0), -1.0)
    assert np.isnan(jax.jit(draw)(random.key(0), -1.0)["x"])


def test_a_name_that_shares_the_results_key_is_refused():
    def program(key):
        named("other", random.uniform(key))
        return random.normal(key)

    with pytest.raises(NoDensityError, match="key"):
        ppl.recover(program)(random.key(0), 0.0)


def test_names_inside_simulators_that_clash_get_their_sites_name():
    @ppl.seed
    def program():
        ppl.sample("x", tfd.Normal(0, 1))
        return ppl.sample("y", lambda key: 2 * normal(key) + named("shift", 1.0))

    values = ppl.recover(program)(random.key(0), 4.0)
    assert set(values) == {"x", "y", "y_x", "shift"}
    assert_allclose(values["y_x"], 1.5)
