"""Discharged refs, against JAX's own refs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from gemsbok._jaxpr.equations import run
from gemsbok._jaxpr.graph import Graph
from gemsbok._jaxpr.refs.discharge import discharged, holds_refs
from gemsbok._jaxpr.tracing import trace
from gemsbok.effects import effect

X = np.arange(1.0, 13.0).reshape(3, 4) / 7
INDICES = [
    lambda i: ...,
    lambda i: 1,
    lambda i: (i, slice(1, 3)),
    lambda i: (slice(None, None, 2), i),
    lambda i: (i + 5, 0),
    lambda i: (jax.ds(i, 2), 3),
    lambda i: (np.array([2, 0]), slice(1, None)),
    lambda i: (slice(None), jnp.array([3, 0]) + 0 * i),
    lambda i: (np.array([1, 2]), i),
]


def scale(ref, index):
    ref[index] = jnp.sin(ref[index]) + ref[0, 0]


def accumulate(ref, index):
    jax.ref.addupdate(ref, index, ref[index] * ref[2, 1])


def through_a_view(ref, index):
    ref.at[1:][0] += ref[index].sum()


def as_custom(step, ref):
    out = jax.custom_vjp(lambda x: with_a_ref(step, x))
    out.defvjp(lambda x: (x, None), lambda _, g: (g,))
    ref[...] = out(ref[...])


def with_a_ref(step, x):
    ref = jax.new_ref(x)
    step(ref)
    return jax.freeze(ref)


def counted(step, ref):
    lax.while_loop(lambda count: count < 2, lambda count: step(ref) or count + 1, 0)


def by_rows(step, ref):
    def double(carry, row):
        row[...] *= carry
        return carry + 1, None

    step(ref)
    lax.scan(double, 1.0, ref)


WRAPPERS = [
    lambda step, ref: step(ref),
    lambda step, ref: jax.jit(step)(ref),
    lambda step, ref: jax.jit(lambda: step(ref))(),
    lambda step, ref: lax.fori_loop(0, 2, lambda *_: step(ref), None),
    lambda step, ref: lax.cond(ref[0, 0] > 0, lambda: step(ref), lambda: None),
    lambda step, ref: lax.cond(ref[0, 0] > 99, lambda: step(ref), lambda: None),
    lambda step, ref: jax.checkpoint(lambda: step(ref))(),
    lambda step, ref: effect(step)(ref),
    as_custom,
    counted,
    by_rows,
]


@pytest.mark.parametrize("seed", range(len(WRAPPERS)))
def test_generated_programs_keep_their_values(seed):
    def program(x, i):
        rng, ref = np.random.default_rng(seed), jax.new_ref(x)
        for turn, access in enumerate([scale, accumulate, through_a_view]):
            index = INDICES[(seed + 4 * turn) % len(INDICES)](i)
            outer, inner = WRAPPERS[seed], rng.choice(WRAPPERS[:6])
            outer(lambda r: inner(lambda r: access(r, index), r), ref)  # noqa: B023
        return ref[...]

    pure = discharged(jax.make_jaxpr(program)(X, 1))
    assert not holds_refs(pure)
    got = jax.jit(lambda *args: Graph.of(pure).pruned()(*args))(X, 1)[0]
    assert_allclose(got, jax.jit(program)(X, 1), rtol=1e-12)


def test_a_loops_test_sees_what_its_body_wrote():
    def f(x):
        ref = jax.new_ref(x)
        lax.while_loop(lambda _: ref[...] < 9, lambda _: ref.__setitem__(..., 2 * ref[...]), None)
        return ref[...]

    assert run(discharged(jax.make_jaxpr(f)(1.0)), 1.5) == [12]


def test_a_jaxpr_without_refs_is_returned_as_it_is():
    jaxpr = jax.make_jaxpr(jax.nn.softplus)(1.0)
    assert discharged(jaxpr) is jaxpr


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_outside_ref_is_read_at_each_call(wrap):
    ref = jax.new_ref(jnp.array(2.0))
    jaxpr = jax.make_jaxpr(wrap(lambda x: x * ref[...]))(1.0)
    compiled = jax.jit(lambda x: run(discharged(jaxpr), x))
    for value in (2.0, 5.0):
        ref[...] = value
        assert run(discharged(jaxpr), 3.0) == compiled(3.0) == [3 * value]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_function_that_its_own_writes_change_is_refused(wrap):
    ref = jax.new_ref(jnp.array(2.0))

    def f(x):
        ref[...] += 1
        return x * ref[...], x

    with pytest.raises(KeyError, match=r"test_state.py:\d+ changes a ref from outside"):
        discharged(jax.make_jaxpr(wrap(f))(1.0), KeyError)
    assert run(discharged(jax.make_jaxpr(wrap(lambda x: f(x)[1]))(1.0)), 3.0) == [3]
    assert ref[...] == 2


def test_pruning_keeps_writes():
    calls = jax.new_ref(jnp.array(0.0))

    def f(x):
        total = jax.new_ref(1.0)
        total[...] += x
        jax.jit(lambda: calls.__setitem__(..., calls[...] + 1))()
        return total[...], 0.0

    traced = trace(f, 2.0)
    assert traced.depends(lambda out: out[0]) == [True]
    assert (traced.part(lambda out: out[0], 2.0), calls[...]) == (3, 0)
    assert (Graph.of(traced.jaxpr, lambda _: False).pruned()(2.0)[0], calls[...]) == (3, 1)
