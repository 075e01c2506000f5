"""Refs, prints, counters and JAX's settings, under harvest and handlers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from gemsbok.effects import effect, handle
from gemsbok.harvest import call_and_reap, nest, plant, reap, reap_grads, sow, sow_cond
from tests.checks import assert_trees_close

emit = effect(lambda x: x)

# Each runs a function of one float once.
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda x: lax.map(f, jnp.reshape(x, 1))[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, lambda x: x, x),
    "effect": effect,
}
TRANSFORMATIONS = {
    "reap": lambda f: lambda x: call_and_reap(f, tag="t")(x)[0],
    "nest": lambda f: nest(f, "scope"),
    "handle": lambda f: lambda x: handle(f, {emit: lambda n, x: (x, n + 1)})(0, x)[0],
    "reap_grads": lambda f: lambda x: reap_grads(f, tag="t")(x)[0],
    "jit of reap_grads": lambda f: lambda x: jax.jit(reap_grads(f, tag="t"))(x)[0],
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_side_effect_happens_once(wrapper, transformation):
    calls, log = jax.new_ref(jnp.array(0.0)), []

    def f(x):
        calls[...] += 1
        jax.debug.callback(lambda: log.append("debug"))
        io_callback(lambda: log.append("io"), None)
        scale = jax.new_ref(jnp.array(2.0))
        scale[...] += x
        return sow(emit(x), tag="t", name="x", mode="append") + scale[...] - calls[...]

    out = TRANSFORMATIONS[transformation](WRAPPERS[wrapper](f))(1.5)
    jax.effects_barrier()
    assert (out, calls[...], sorted(log)) == (4, 1, ["debug", "io"])


def test_gradients_come_from_one_python_call_and_reach_outer_harvests_once():
    calls = []

    def f(x):
        calls.append(x)
        h = sow(3 * sow(x, tag="other", name="x"), tag="t", name="h")
        return h**2 if h > 0 else -h

    (out, _, grads), reaps = call_and_reap(reap_grads(f, tag="t"), tag="other")(1.0)
    assert (out, grads, reaps, len(calls)) == (9, {"h": 6}, {"x": 1}, 1)


def test_reaped_gradients_can_be_transformed():
    def slope(x):
        return reap_grads(lambda x: sow(2 * x, tag="t", name="h") ** 3, tag="t")(x)[2]["h"]

    x = jnp.array([1.0, 2.0])
    with jax.checking_leaks():
        assert_trees_close(jax.jit(jax.vmap(slope))(x), 12 * x**2)
    assert jax.grad(slope)(2.0) == jax.jacfwd(slope)(2.0) == jax.grad(jax.jit(slope))(2.0) == 48
    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    each = jax.shard_map(
        lambda x: slope(x[0])[None], mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    assert_trees_close(each(x), 12 * x**2)


@pytest.mark.parametrize(
    "lists", [{"allowlist": ["layer"]}, {"allowlist": [("layer", "h")]}, {"blocklist": ["g"]}]
)
def test_sows_that_are_left_out_keep_their_batching(lists):
    def f(x):
        h = nest(jax.vmap(lambda y: y * sow(x, tag="t", name="h")), "layer")(jnp.arange(2.0))
        return jax.jacfwd(lambda y: sow(y, tag="t", name="g") ** 2)(h.sum())

    assert reap_grads(f, tag="t", **lists)(1.0)[2]["layer"]["h"].tolist() == [0, 2]


def test_a_rule_may_write_to_a_ref():
    total = jax.new_ref(jnp.array(0.0))

    def add(state, x):
        total[...] += x
        return x, state

    def f(xs):
        return lax.map(lambda x: lax.cond(x > 1, emit, lambda x: x, x), xs)

    handle(f, {emit: add})(None, jnp.arange(4.0))
    assert total[...] == 5


def by_jvp(f):
    ruled = jax.custom_jvp(f)
    ruled.defjvp(lambda xs, ts: (ruled(*xs), 2 * ts[0]))
    return ruled


def by_vjp(f):
    ruled = jax.custom_vjp(f)
    ruled.defvjp(lambda x: (f(x), None), lambda _, g: (2 * g,))
    return ruled


@pytest.mark.parametrize("ruled", [by_jvp, by_vjp])
@pytest.mark.parametrize(
    "inside", [lambda f: f, jax.jit, jax.grad, lambda f: jax.grad(jax.jit(lambda x: f(x)))]
)
def test_a_plant_in_a_custom_derivative_warns(ruled, inside):
    def double(x):
        return 2 * sow(x, tag="t", name="x")

    with pytest.warns(
        UserWarning, match=r"'x' at .*test_side_effects.py:\d+ stands inside"
    ) as seen:
        plant(inside(ruled(double)), tag="t")({"x": 1.0}, 3.0)
    assert seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plant(inside(lambda x: ruled(jnp.sin)(double(x))), tag="t")({"x": 1.0}, 3.0)
        ruled(lambda x: plant(double, tag="t")({"x": 1.0}, x))(3.0)
        reap_grads(inside(ruled(double)), tag="t")(3.0)


def thrice(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, emit(c[1])), (0, x))[1]


LOOPS = [
    lambda x: lax.map(emit, jnp.full(3, x)),
    lambda x: jax.vmap(emit)(jnp.full(3, x)),
    jax.jit(lambda x: lax.map(emit, jnp.full(3, x))),
    lambda x: emit(emit(lax.cond(x > 0, emit, lambda x: x, x))),
    thrice,
]
UPDATES = [
    lambda n, by: n + by,
    lambda n, by: n - by,
    lambda n, by: n * (by // 10**5),
    lambda n, by: (n + 3 * (by // 2)) % (2 * by + 1),
    lambda n, by: lax.cond(n > 0, lambda: n + by, lambda: n),
    lambda n, by: jnp.where(n > 0, n + by, n),
    lambda n, by: lax.fori_loop(0, 2, lambda _, m: m + by // 2, n),
]


@pytest.mark.parametrize("update", range(len(UPDATES)))
def test_a_python_integer_state_is_right_or_overflows(update):
    def last(loop, by):
        rules = {emit: lambda s, x: (x, {"n": UPDATES[update](s["n"], by)})}
        return handle(loop, rules)({"n": 1}, 1.0)[1]["n"]

    with jax.enable_x64(False):
        for loop in LOOPS:
            assert last(loop, 10**6) == last(lambda x: emit(emit(emit(x))), 10**6)
            with pytest.raises(OverflowError, match=r"test_side_effects.py:\d+ grew too large"):
                last(loop, 10**9)


def test_a_wrap_that_does_not_reach_the_state_is_no_overflow():
    rules = {emit: lambda n, x: (x / 2**n, jnp.where(n < 9, n + 1, n * 2**30))}
    with jax.enable_x64(False):
        out, n = handle(LOOPS[0], rules)(2, 1.0)
    assert (out.tolist(), n) == ([1 / 4, 1 / 8, 1 / 16], 5)


def program(x):
    def step(carry, row):
        sow_cond(row, row.sum() > 0, tag="t", name="last", default=0)
        kept = lax.cond(
            carry > 0, lambda: sow(emit(row), tag="t", name="row", mode="append"), lambda: row
        )
        return carry + kept.sum(), None

    return jax.vmap(lambda start: lax.scan(step, start, x)[0])(
        jnp.array([-9.0, 1.0], x.dtype)
    ).sum()


def all_of_them(x):
    rules = {emit: lambda s, x: (2 * x, (s[0] + 1, s[1] + x.sum()))}
    return (
        jax.tree.map(jnp.nan_to_num, reap(program, tag="t")(x)),
        plant(program, tag="t")({"row": np.ones((3, 2, 2))}, x),
        reap_grads(program, tag="t", blocklist=["last"])(x)[2],
        handle(program, rules)((0, 0.0), x),
    )


@pytest.mark.parametrize(
    "setting",
    [lambda: jax.numpy_rank_promotion("raise"), lambda: jax.numpy_dtype_promotion("strict")],
)
def test_strict_settings_change_nothing(setting):
    x = jnp.arange(6.0, dtype=np.float32).reshape(3, 2)
    with setting():
        got = all_of_them(x)
    assert_trees_close(got, all_of_them(x))


def test_a_rule_keeps_the_users_strict_setting():
    rules = {emit: lambda state, x: (x + jnp.ones(2), state)}
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        handle(emit, rules)(None, jnp.ones((2, 2)))


def test_without_jit_harvest_works_or_says_why_not():
    def rows(reverse):
        def step(c, x):
            return (c, sow(x, tag="t", name="x", mode="append"))

        return reap(lambda xs: lax.scan(step, 0, xs, reverse=reverse), tag="t")(jnp.arange(3))

    def untaken(x):
        return lax.cond(x > 0, lambda: sow(x, tag="t", name="x"), lambda: x)

    with jax.disable_jit():
        assert rows(reverse=False)["x"].tolist() == [0, 1, 2]
        assert handle(LOOPS[1], {emit: lambda n, x: (x, n + 1)})(0, 1.0)[1] == 3
        with pytest.raises(NotImplementedError, match="disable_jit"):
            rows(reverse=True)
        with pytest.raises(ValueError, match="disable_jit"):
            plant(untaken, tag="t")({"x": 1.0}, -1.0)
