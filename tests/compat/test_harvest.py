"""Where Oryx's harvest differs from Gemsbok's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gemsbok.compat.oryx import core, util
from tests.checks import assert_trees_close

sow, sow_cond, reap, plant, harvest = (
    partial(f, tag="t") for f in (core.sow, core.sow_cond, core.reap, core.plant, core.harvest)
)


def two_steps(x):
    return sow(sow(x + 1, name="a") * 2, name="b")


def test_plants_that_match_nothing_are_ignored():
    assert harvest(two_steps)({"a": 5.0, "typo": 0.0}, 1.0) == (10, {"b": 10})
    assert plant(jax.jit(two_steps), blocklist=["a"])({"a": 5.0}, 1.0) == 4


def test_a_sow_that_did_not_run_reaps_zeros_of_any_dtype():
    def f(x):
        sow_cond({"float": x, "int": 7, "bool": True}, x < 0, name="cond")
        lax.cond(x < 0, lambda: sow(x, name="arm"), lambda: x)
        lax.while_loop(lambda v: v < 0, lambda v: sow(v + 1, name="loop", mode="clobber"), x)

    zeros = {"cond": {"float": 0, "int": 0, "bool": False}, "arm": 0, "loop": 0}
    assert jax.jit(reap(f))(3.0) == zeros
    assert reap(jax.vmap(f))(jnp.array([3.0, -2.0]))["arm"].tolist() == [0, -2]


def test_sow_cond_reaps_and_plants_one_step():
    def f(x):
        return lax.fori_loop(0, 4, lambda i, v: sow_cond(2 * v, i == 1, name="v"), x)

    assert reap(f)(1.0) == {"v": 4}
    assert plant(f)({"v": 5.0}, 1.0) == 20


def test_what_a_list_leaves_out_reaches_no_outer_harvest():
    for options in ({"blocklist": ["a"]}, {"allowlist": "b"}):
        assert reap(plant(jax.jit(two_steps), **options))({}, 1.0) == {"b": 4}
        assert harvest(reap(two_steps, **options))({}, 1.0) == ({"b": 4}, {})


def test_an_allowlist_must_hold_the_scope_to_reap_but_not_to_plant():
    nested = core.nest(two_steps, scope="s")
    assert reap(nested, allowlist=["a"])(1.0) == {}
    assert reap(nested, allowlist=["s", "a"])(1.0) == {"s": {"a": 2}}
    assert plant(nested, allowlist=["a"])({"s": {"a": 5.0}}, 1.0) == 10


@pytest.mark.parametrize(("exclusive", "left"), [(False, {"c": 4}), (True, {})])
def test_exclusive_drops_the_other_tags(exclusive, left):
    f = jax.jit(lambda x: util.summary(two_steps(x), name="c"))
    assert util.get_summaries(reap(f, exclusive=exclusive))(1.0) == ({"a": 2, "b": 4}, left)


def test_append_adds_an_axis_for_each_scan_and_none_without_one():
    def one(x):
        return sow(x, name="x", mode="append")

    grid = np.arange(24.0).reshape(2, 3, 4)
    nested = jax.vmap(partial(lax.map, partial(lax.map, one)))
    assert reap(one)(1.0)["x"].shape == ()
    assert_trees_close(reap(nested)(grid), {"x": grid.transpose(1, 2, 0)})
    assert_trees_close(plant(nested)({"x": grid.transpose(1, 2, 0)}, 0 * grid), grid)
    with pytest.raises(ValueError, match=r"gemsbok\.harvest\.reap"):
        reap(lambda x: one(one(x)))(1.0)


def test_a_vmap_adds_no_axis_to_a_value_that_it_does_not_map():
    f = jax.vmap(jax.jit(lambda x: sow(sow(2.0, name="w", key=x) * x, name="y")))
    xs = np.arange(3.0)
    assert_trees_close(reap(f)(xs), {"w": 2, "y": 2 * xs})
    assert_trees_close(plant(f)({"w": 5.0}, xs), 5 * xs)
    assert jax.grad(lambda w: plant(f)({"w": w}, xs).sum())(5.0) == 3


def test_the_shards_axis_stays_in_front_where_an_outer_vmap_adds_none():
    grid = np.arange(10.0).reshape(2, 5)
    f = jax.vmap(lambda y: y * jax.pmap(jax.vmap(partial(sow, name="x")))(grid))
    assert_trees_close(reap(f)(np.ones(3)), {"x": grid})


def test_a_plant_may_have_another_type_unless_code_was_traced_with_the_sows():
    def f(x):
        return sow(7, name="n") + x

    assert plant(f)({"n": jnp.array([0.5, 1.5])}, 1.0).tolist() == [1.5, 2.5]
    with pytest.raises(ValueError, match="Cast it first"):
        plant(jax.jit(f))({"n": 0.5}, 1.0)


def test_each_sow_function_refuses_the_others_modes():
    with pytest.raises(ValueError, match="use sow_cond"):
        sow(1.0, name="x", mode="cond_clobber")
    with pytest.raises(ValueError, match="only mode"):
        sow_cond(1.0, True, name="x", mode="strict")
