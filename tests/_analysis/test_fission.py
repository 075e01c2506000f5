"""A scan that is taken apart gives what the same Python loop gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from gemsbok._analysis.passes.scan_fission import fission_scans
from tests.checks import assert_trees_close

# From a carry of shape (3, 2), a new row and a weight, the next carry.
FORGETFUL = {
    "latest first": lambda old, x, w: jnp.concatenate([x[None], old[:-1]]),
    "latest last": lambda old, x, w: jnp.vstack([old[1:], w * x]),
    "roll and set": lambda old, x, w: jnp.roll(old, 1, 0).at[0].set(x),
    "flat": lambda old, x, w: jnp.append(old.ravel()[1:], x.sum()).reshape(3, 2),
    "by index": lambda old, x, w: jnp.concatenate([old[jnp.arange(1, 3), ::-1], x[None]]),
    "by mask": lambda old, x, w: jnp.where(jnp.arange(3)[:, None] < 1, x, jnp.roll(old, 1, 0)),
    "padded": lambda old, x, w: lax.pad(old.ravel(), w, [(1, -1, 0)]).reshape(3, 2),
    "no memory": lambda old, x, w: jnp.outer(jnp.arange(3), jnp.sin(w * x)),
}
RECURRENT = {
    "average": lambda old, x, w: w * old + jnp.exp(x),
    "cycle": lambda old, x, w: jnp.roll(old, 1, 0),
    "one row stays": lambda old, x, w: old.at[0].set(x),
    "copied twice": lambda old, x, w: jnp.stack([x, old[0], old[0]]),
    "by data": lambda old, x, w: old.at[(x[0] > 0).astype(int)].set(x),
    "beyond the end": lambda old, x, w: old.at[np.array([1, 2, 3])].get(mode="fill", fill_value=2),
    "branch": lambda old, x, w: lax.cond(x[0] > 0, jnp.cos, jnp.sin, old),
}
UPDATES = FORGETFUL | RECURRENT


def series(names, length, reverse):
    """Each carry takes in what the one before it held."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(len(names), 3, 2)), rng.normal(size=(length, 2)), np.float64(0.7)

    def step(w, carry, x):
        rows = [x, *(old[-1] + x for old in carry)]
        new = [UPDATES[n](old, row, w) for n, old, row in zip(names, carry, rows, strict=False)]
        return new, jnp.tanh(w * jnp.stack([*carry, new[-1]]))

    def scanned(start, xs, w):
        return fission_scans(
            lambda: lax.scan(lambda c, x: step(w, c, x), list(start), xs, reverse=reverse)
        )

    def in_python(start, xs, w):
        carry, ys = list(jnp.asarray(start)), [None] * length
        for t in range(length)[:: -1 if reverse else 1]:
            carry, ys[t] = step(w, carry, xs[t])
        return carry, jnp.stack(ys)

    return scanned, in_python, inputs


@pytest.mark.parametrize("name", UPDATES)
def test_only_a_recurrence_keeps_its_loop(name):
    scanned, in_python, inputs = series([name], 8, False)
    assert ("scan" in str(jax.make_jaxpr(scanned)(*inputs))) == (name in RECURRENT)
    assert_trees_close(jax.jit(scanned)(*inputs), in_python(*inputs))


@settings(max_examples=8)
@given(st.lists(st.sampled_from(list(UPDATES)), min_size=2, max_size=3), st.data())
def test_chains_of_carries_and_their_gradients(names, data):
    scanned, in_python, inputs = series(
        names, data.draw(st.integers(1, 5)), data.draw(st.booleans())
    )

    def with_gradient(f):
        def both(*inputs):
            out, pullback = jax.vjp(f, *inputs)
            return out, pullback(out)

        return jax.jit(both)(*inputs)

    assert_trees_close(with_gradient(scanned), with_gradient(in_python))


def test_large_steps_are_not_held_all_at_once():
    def step(_, x):
        return x, jnp.outer(x, x).max()

    def scanned(xs):
        return fission_scans(lambda: lax.scan(step, xs[0], xs))

    assert "[1000,500,500]" not in str(jax.make_jaxpr(scanned)(np.zeros((1000, 500))))


def test_noise_without_a_key_is_drawn_at_each_step():
    def noise():
        return lax.scan(lambda c, _: (c, lax.rng_uniform(0.0, 1.0, ())), 0.0, length=9)[1]

    assert len(set(fission_scans(noise).tolist())) > 1


def test_a_backward_rule_sees_each_steps_cotangent():
    clipped = jax.custom_gradient(lambda w: (w, lambda g: jnp.clip(g, -1, 1)))

    def total(w):
        return lax.map(lambda x: x * clipped(w), jnp.full(4, 3.0)).sum()

    assert jax.grad(lambda w: fission_scans(lambda: total(w)))(1.0) == 4


def test_each_step_has_its_own_ref():
    def step(carry, x):
        ref = jax.new_ref(1.0)
        ref[...] += x
        return x, carry * ref[...]

    got = fission_scans(lambda: lax.scan(step, 1.0, jnp.arange(1.0, 4))[1])
    assert got.tolist() == [2, 3, 8]
