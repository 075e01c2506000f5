"""A program is refused if two of its draws share a key, however late, and not otherwise."""

import random as python_random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.experimental import io_callback
from jax.random import fold_in, normal, split
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.harvest import sow
from gemsbok.ppl import distributions as tfd

KEY = random.key(0)


def chained(key, length, reverse=False):
    def step(key, _):
        key, own = split(key)
        return key, normal(own)

    return lax.scan(step, key, length=length, reverse=reverse)


def advanced(key, steps):
    return lax.fori_loop(0, steps, lambda _, key: split(key)[0], key)


def strided(stride, count=60):
    def program(key):
        def row(i):
            return lax.map(lambda j: normal(fold_in(key, stride * i + j)), jnp.arange(count))

        return lax.map(row, jnp.arange(count))

    return program


def counted(update, length=5000):
    def program(key):
        return lax.scan(lambda i, _: (update(i), normal(fold_in(key, i))), 1, length=length)[1]

    return program


def indexed(place, length=5000):
    def program(key):
        keys = split(key, length)
        return lax.map(lambda t: normal(keys[place(t)]), jnp.arange(length))

    return program


def trading(length, advance):
    def program(key):
        def step(keys, _):
            first, own = split(keys[0])
            return (keys[1], first if advance else keys[0]), normal(own)

        return lax.scan(step, tuple(split(key)), length=length)[1]

    return program


def one_ahead(key):
    def step(keys, _):
        return tuple(split(keys[0])), normal(keys[1])

    return lax.scan(step, tuple(split(key)), length=5000)[1]


def in_either_arm(offset):
    def program(key):
        def step(t):
            first, second = fold_in(key, t), fold_in(key, t + offset)
            return lax.cond(t % 2 == 0, lambda: normal(first), lambda: normal(second))

        return lax.map(step, jnp.arange(6))

    return program


def in_either_lane(order):
    def program(key):
        def lane(flag, first, second):
            return lax.cond(flag, lambda: normal(first), lambda: normal(second))

        keys = split(key)
        return jax.vmap(lane)(jnp.array([True, False]), keys, keys[::order])

    return program


def advanced_in_one_arm(is_advanced):
    def program(key):
        def step(key, flag):
            key = lax.cond(flag, lambda: split(key)[0], lambda: key)
            following, own = split(key)
            return following if is_advanced else key, normal(own)

        return lax.scan(step, key, jnp.array([True, False, False]))[1]

    return program


def scrambled(key):
    return random.wrap_key_data(random.key_data(key) ^ 1)


def pair(first, second):
    return lambda key: (normal(first(key)), normal(second(key)))


def itself(key):
    return key


INDEPENDENT = {
    "long_chain": lambda k: chained(k, 100_000)[1],
    "raw_chain": lambda k: chained(random.key_data(k), 5000)[1],
    "chain_and_its_end": lambda k: ((done := chained(k, 3000, True))[1], normal(done[0])),
    "chain_and_a_later_key": lambda k: (chained(k, 8)[1], normal(split(advanced(k, 8))[1])),
    "chain_in_a_chain": lambda k: lax.scan(lambda k, _: chained(k, 70), k, length=70)[1],
    "chain_in_each_lane": lambda k: jax.vmap(lambda k: chained(k, 50)[1])(split(k, 2000)),
    "chain_one_ahead": one_ahead,
    "stride": strided(60),
    "counter": counted(lambda i: i + 1),
    "congruential_counter": counted(lambda i: (5 * i + 1) % 8192),
    "indexed_backwards": indexed(lambda t: 4999 - t),
    "trading_places": trading(9, advance=True),
    "same_key_in_either_arm": in_either_arm(0),
    "same_key_in_either_lane": in_either_lane(1),
    "advanced_in_one_arm": advanced_in_one_arm(True),
    "fold_beyond_a_split": pair(lambda k: split(k)[1], lambda k: fold_in(k, 2)),
    "folds_in_two_orders": pair(
        lambda k: fold_in(fold_in(k, 1), 2), lambda k: fold_in(fold_in(k, 2), 1)
    ),
    "seeded_by_bits": pair(lambda k: random.key(random.bits(split(k)[0])), lambda k: split(k)[1]),
    "scrambled": lambda k: normal(scrambled(k)),
}
SHARED = {
    "chain_and_one_of_its_keys": lambda k: (
        chained(k, 5000)[1],
        normal(split(advanced(k, 4321))[1]),
    ),
    "chain_and_a_key_on_its_way": lambda k: (chained(k, 5000)[1], normal(advanced(k, 4999))),
    "chains_that_overlap": lambda k: (chained(k, 50)[1], chained(advanced(k, 49), 50, True)[1]),
    "chain_and_its_end_twice": lambda k: (normal(chained(k, 9)[0]), normal(advanced(k, 9))),
    "stride": strided(59),
    "counter": counted(lambda i: (i + 1) % 4999),
    "congruential_counter": counted(lambda i: (5 * i + 1) % 4096),
    "index_clipped": indexed(lambda t: t + 1),
    "trading_places": trading(9, advance=False),
    "next_steps_key_in_one_arm": in_either_arm(1),
    "other_lanes_key_in_one_arm": in_either_lane(-1),
    "not_advanced_in_one_arm": advanced_in_one_arm(False),
    "fold_within_a_split": pair(lambda k: split(k)[1], lambda k: fold_in(k, 1)),
    "seeded_by_the_same_bits": pair(*[lambda k: random.key(random.bits(k))] * 2),
    "scrambled_alike": pair(scrambled, scrambled),
    "sown": pair(itself, lambda k: sow(k, tag="t", name="key")),
    "through_a_while_loop": pair(itself, lambda k: advanced(k, jnp.zeros((), int) + 0)),
}


def drawn(program):
    return jax.jit(program)(KEY)


@pytest.mark.slow
@pytest.mark.parametrize("name", INDEPENDENT)
def test_draws_from_different_keys_are_independent(name):
    value = drawn(INDEPENDENT[name])
    numbers = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(value)])
    assert len(np.unique(numbers)) == len(numbers)
    score = jax.jit(ppl.log_prob(INDEPENDENT[name]))(value)
    assert_allclose(score, stats.norm.logpdf(numbers).sum())


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_key_is_refused(name):
    with pytest.raises(NoDensityError, match="used twice"):
        jax.eval_shape(ppl.log_prob(SHARED[name]), jax.eval_shape(SHARED[name], KEY))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_generated_loops_are_refused_exactly_when_their_draws_repeat(seed):
    rng = python_random.Random(seed)
    stride, modulus, skip = rng.randint(2, 5), rng.randint(9, 30), rng.randint(0, 4)
    reverse, is_carried = rng.random() < 0.5, rng.random() < 0.5

    def program(key):
        def row(carry, i):
            cell = lambda j: normal(fold_in(carry, 1 + (stride * i + j) % modulus))  # noqa: E731
            return fold_in(carry, 0) if is_carried else carry, lax.map(cell, jnp.arange(3))

        table = lax.scan(row, key, jnp.arange(4), reverse=reverse)[1]
        return jnp.append(table, normal(fold_in(advanced(key, skip), 1 + 2 * stride)))

    value = drawn(program)
    if len(np.unique(value)) == len(value):
        assert_allclose(jax.jit(ppl.log_prob(program))(value), stats.norm.logpdf(value).sum())
    else:
        with pytest.raises(NoDensityError, match="used twice"):
            jax.eval_shape(ppl.log_prob(program), value)


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_other_generators(implementation):
    with jax.default_prng_impl(implementation):
        assert_allclose(
            ppl.log_prob(lambda k: chained(k, 9)[1])(np.zeros(9)), 9 * stats.norm.logpdf(0)
        )
        with pytest.raises(NoDensityError, match="used twice"):
            ppl.log_prob(strided(3, 4))(np.zeros((4, 4)))


def test_folds_commute_in_unsafe_rbg():
    program = INDEPENDENT["folds_in_two_orders"]
    with jax.default_prng_impl("unsafe_rbg"):
        first, second = program(random.key(0))
        assert first == second
        with pytest.raises(NoDensityError, match="used twice"):
            ppl.log_prob(program)((first, second))


def test_a_traced_number_may_be_folded_in_only_once():
    once = ppl.log_prob(lambda key, i: normal(fold_in(key, i)))
    assert_allclose(jax.jit(once)(0.3, 5), stats.norm.logpdf(0.3))
    each = ppl.log_prob(lambda key, ids: lax.map(lambda i: normal(fold_in(key, i)), ids))
    lanes = ppl.log_prob(lambda key, ids: jax.vmap(fold_in)(jnp.stack([key, key]), ids))
    with pytest.raises(NoDensityError, match="can't be told apart"):
        jax.jit(each)(np.zeros(2), np.array([4, 4]))
    with pytest.raises(NoDensityError):
        jax.jit(lanes)(np.zeros(2), np.array([4, 4]))


@pytest.mark.parametrize(
    "weakened",
    [
        lambda key, flag: random.key(random.bits(key) % 2),
        lambda key, flag: random.wrap_key_data(0 * random.key_data(key)),
        lambda key, flag: lax.cond(flag, lambda: key, lambda: KEY),
        lambda key, flag: jnp.stack([key, KEY])[flag.astype(int)],
    ],
)
def test_a_key_that_may_not_be_random_is_refused(weakened):
    with pytest.raises(NoDensityError, match="can't be shown to be random"):
        jax.jit(ppl.log_prob(lambda key, flag: normal(weakened(key, flag))))(0.0, True)


def test_a_draw_from_a_constant_key_is_a_constant():
    got = ppl.log_prob(lambda key: normal(key) + normal(KEY) + normal(KEY))(0.3)
    assert_allclose(got, stats.norm.logpdf(0.3, 2 * normal(KEY)))


def test_named_sites_may_not_share_a_constant_key():
    def model(key, seeds):
        for name, seed in zip("ab", seeds, strict=True):
            ppl.rv(tfd.Normal(0.0, 1.0), name)(random.key(seed))

    log_prob, values = ppl.joint_log_prob(model), {"a": 0.0, "b": 0.0}
    assert_allclose(log_prob(values, (1, 2)), 2 * stats.norm.logpdf(0))
    with pytest.raises(NoDensityError, match="used twice"):
        log_prob(values, (1, 1))


def test_a_check_that_cannot_finish_refuses():
    def too_many(key):
        return jax.vmap(lambda key: chained(key, 10_000)[1])(split(key, 10_000))

    for program, limit in [(trading(2001, True), "2,000"), (too_many, "67,108,864")]:
        with pytest.raises(NoDensityError, match=limit):
            jax.eval_shape(ppl.log_prob(program), jax.eval_shape(program, KEY))


def from_the_host():
    return io_callback(np.random.rand, jax.ShapeDtypeStruct((), float))


@pytest.mark.parametrize(
    "noise",
    [
        lambda key: lax.rng_uniform(0.0, 1.0, ()),
        lambda key: lax.map(lambda top: lax.rng_uniform(0.0, top, ()), jnp.ones(2)).sum(),
        lambda key: lax.rng_bit_generator(jnp.tile(random.key_data(key), 2), ())[1] / 2.0**32,
        lambda key: from_the_host(),
        lambda key: lax.while_loop(lambda x: x < 1, lambda x: x + from_the_host(), 0.0),
    ],
)
def test_noise_that_no_sampler_drew_is_refused(noise):
    with pytest.raises(NoDensityError, match=r"test_keys\.py"):
        ppl.log_prob(lambda key: normal(split(key)[0]) + noise(split(key)[1]))(0.0)


def test_a_site_may_not_depend_on_noise_without_a_key():
    @ppl.seed
    def model():
        ppl.sample("y", tfd.Normal(lax.rng_uniform(0.0, 1.0, ()), 1.0))

    with pytest.raises(NoDensityError, match="rng_uniform"):
        ppl.joint_log_prob(model)({"y": 0.0})


def site(key, name="a"):
    return ppl.rv(tfd.Normal(jnp.zeros(1), 1.0), name)(key)


def on_shards(body, *specs, out=P("i")):  # noqa: B008
    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=out)


def by_shard(number):
    return lambda key: on_shards(lambda k: site(fold_in(k, number(lax.axis_index("i")))), P())(key)


def by_shard_and_step(stride):
    def body(key):
        return lax.map(lambda t: site(fold_in(key, stride * lax.axis_index("i") + t)), np.arange(3))

    return lambda key: on_shards(body, P())(key)


def by_sharded_ids(*ids):
    return lambda key: on_shards(lambda k, n: site(fold_in(k, n[0])), P(), P("i"))(
        key, np.array(ids)
    )


def handed_back(place):
    def body(keys):
        site((halves := split(keys[0]))[0])
        return halves

    return lambda key: site(on_shards(body, P("i"))(split(key))[place], "b")


def sharded_in_each_step(keys_for):
    mapped = lambda keys: on_shards(lambda k: site(k[0]), P("i"))(keys)  # noqa: E731
    return lambda key: lax.map(lambda t: mapped(keys_for(key, t)), np.arange(3))


# name: (a program whose sites have keys of their own, one in which two of them share a key)
SHARDED = {
    "two_sites": (
        lambda key: on_shards(lambda k: site(k[0]) + site(k[1], "b"), P("i"))(split(key, 4)),
        lambda key: on_shards(lambda k: site(k[0]) + site(k[0], "b"), P("i"))(split(key, 4)),
    ),
    "replicated": (
        ppl.seed(lambda: on_shards(lambda: ppl.sample("a", tfd.Normal(jnp.zeros(1), 1.0)))()),
        lambda key: on_shards(site, P())(key),
    ),
    "axis_index": (by_shard(lambda i: 3 * i + 1), by_shard(lambda i: i // 2)),
    "scan_inside": (by_shard_and_step(3), by_shard_and_step(2)),
    "scan_outside": (
        sharded_in_each_step(lambda key, t: split(fold_in(key, t))),
        sharded_in_each_step(lambda key, t: lax.dynamic_slice(split(key, 4), [t], [2])),
    ),
    "sharded_ids": (by_sharded_ids(4, 5), by_sharded_ids(4, 4)),
    "handed_back": (handed_back(3), handed_back(2)),
}


@pytest.mark.parametrize("name", SHARDED)
def test_keys_are_followed_through_shard_map(name):
    independent, shared = SHARDED[name]
    values = drawn(ppl.joint_sample(independent))
    numbers = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(values)])
    assert len(np.unique(numbers)) == len(numbers)
    score = jax.jit(ppl.joint_log_prob(independent))(values)
    assert_allclose(score, stats.norm.logpdf(numbers).sum())
    with pytest.raises(NoDensityError, match="used twice"):
        jax.eval_shape(ppl.joint_log_prob(shared), jax.eval_shape(ppl.joint_sample(shared), KEY))
