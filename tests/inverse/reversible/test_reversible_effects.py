"""`invertible` with handlers, refs, prints and custom derivatives, held against plain jax.grad."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from gemsbok.effects import effect, handle
from gemsbok.harvest import call_and_reap, plant, reap_grads, sow
from gemsbok.inverse import invertible
from tests.checks import assert_trees_close

PAIR, WEIGHTS = (jnp.array([0.3, -0.8]), jnp.array([1.1, -0.4])), jnp.array([0.5, -0.7, 0.9])
activation = effect(jnp.sin)


def network(shift, after=lambda a: a):
    def layer(pair, w):
        a = after(pair[0] + shift(w * pair[1]))
        return (pair[1] + jnp.tanh(w * a), a), None

    return lambda pair, weights: lax.scan(layer, pair, weights)[0]


def loss_of(f):
    return lambda pair, weights: sum(jnp.cos(y).sum() for y in f(pair, weights))


def gradient(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))(PAIR, WEIGHTS)


def sown(x):
    return sow(jnp.tanh(x), tag="t", name="h", mode="append")


def planting(f):
    return lambda pair, w: plant(f, tag="t")({"h": jnp.outer(w, jnp.ones(2))}, pair, w)


def handling(rules):
    return lambda f: lambda *args: handle(f, rules)(0.5, *args)[0]


CHANGES = {
    "a plant in a branch": (network(sown), planting),
    "a plant that loses the input": (network(jnp.sin, sown), planting),
    "an effect": (network(activation), handling({activation: lambda s, x: (x**2, s)})),
    "a primitive": (network(jnp.sin), handling({lax.tanh_p: lambda s, x, **_: (jnp.cos(x), s)})),
    "a state": (network(activation), handling({activation: lambda s, x: (s * x, s + x.sum())})),
}


@pytest.mark.parametrize("keep_every", [None, 2])
@pytest.mark.parametrize("name", CHANGES)
def test_the_gradient_is_that_of_the_changed_function(name, keep_every):
    f, change = CHANGES[name]
    reversible = invertible(f, keep_every=keep_every)
    reversible = jax.jit(reversible) if keep_every else reversible
    assert_trees_close(gradient(change(loss_of(reversible))), gradient(change(loss_of(f))))


@pytest.mark.parametrize("name", ["a plant in a branch", "an effect", "a primitive"])
def test_the_same_holds_with_grad_inside_the_handler(name):
    f, change = CHANGES[name]
    got, wanted = (change(jax.grad(loss_of(g), (0, 1))) for g in (invertible(f), f))
    assert_trees_close(got(PAIR, WEIGHTS), wanted(PAIR, WEIGHTS))


@pytest.mark.parametrize("name", ["an effect", "a primitive"])
def test_the_changed_function_is_rebuilt_and_not_stored(name):
    f, change = CHANGES[name]
    pair = jnp.ones(100), jnp.ones(100)
    _, pullback = jax.eval_shape(lambda w: jax.vjp(change(invertible(f)), pair, w), jnp.ones(50))
    assert sum(leaf.size for leaf in jax.tree.leaves(pullback)) < 50 * 100


def test_sown_values_are_reaped_once_with_their_gradients():
    f = network(sown)
    for reaping in (
        lambda g: reap_grads(loss_of(g), tag="t"),
        lambda g: call_and_reap(jax.grad(loss_of(g)), tag="t"),
    ):
        for keep_every in (None, 2):
            got = reaping(invertible(f, keep_every=keep_every))(PAIR, WEIGHTS)
            assert_trees_close(got, reaping(f)(PAIR, WEIGHTS))


@jax.custom_jvp
def damped(x):
    return 2 * x


damped.defjvp(lambda xs, ts: (damped(*xs), 0.1 * xs[0] * ts[0]))
clipped = jax.custom_gradient(lambda x: (x, lambda g: jnp.clip(g, -0.1, 0.1)))


def through_a_ref(x):
    total = jax.new_ref(x)
    total[...] *= 2
    total[0] += jnp.sin(total[1])
    return total[...]


STEPS = {
    "custom_jvp": damped,
    "custom_vjp": clipped,
    "stop_gradient": lambda x: 3 * lax.stop_gradient(x),
    "stopped in places": lambda x: jnp.where(np.array([True, False]), lax.stop_gradient(x), x),
    "stopped in a jit": jax.jit(lambda x: jnp.exp(lax.stop_gradient(x))),
    "checkpoint": jax.checkpoint(lambda x: damped(clipped(x))),
    "ref": through_a_ref,
}


@pytest.mark.parametrize("name", STEPS)
def test_derivatives_are_those_that_plain_grad_takes(name):
    f = network(lambda x: STEPS[name](x) + jnp.sin(x), STEPS[name])
    assert_trees_close(gradient(loss_of(invertible(f))), gradient(loss_of(f)))


def test_an_arm_that_is_not_taken_gives_no_nan():
    def root(x):
        return lax.cond(x > 0, jnp.sqrt, jnp.sin, x)

    f = network(lambda x: root(x[0]) + jax.vmap(root)(x))
    assert_trees_close(gradient(loss_of(invertible(f))), gradient(loss_of(f)))


@pytest.mark.parametrize("keep_every", [None, 2])
@pytest.mark.parametrize("kind", ["debug", "io", "ref"])
def test_side_effects_happen_once(kind, keep_every):
    log, calls = [], jax.new_ref(jnp.array(0.0))

    def noisy(x):
        if kind == "ref":
            calls[...] += 1
        elif kind == "io":
            io_callback(lambda: log.append(1), None)
        else:
            jax.debug.callback(lambda _: log.append(1), x)
        return jnp.sin(x)

    f = network(lambda x: lax.cond(x[0] < 99, noisy, jnp.sin, x))
    with pytest.warns(match="io_callback") if kind == "io" else contextlib.nullcontext():
        got = gradient(loss_of(invertible(f, keep_every=keep_every)))
    assert_trees_close(got, gradient(loss_of(network(jnp.sin))))
    jax.effects_barrier()
    assert len(log) + calls[...] == 3


def test_a_derivative_passes_through_an_outside_ref():
    statistic = jax.new_ref(jnp.zeros(()))

    def loss(wrap, x):
        total = jax.new_ref(0 * x)

        def f(x):
            total[...] += x**2
            statistic[...] = lax.stop_gradient(x)
            return jnp.exp(x)

        return wrap(f)(x) + total[...] + statistic[...]

    for wrap in (invertible, lambda f: jax.jit(invertible(f))):
        got = jax.value_and_grad(loss, 1)(wrap, 0.5)
        assert_trees_close(got, (np.exp(0.5) + 0.75, np.exp(0.5) + 1))


def test_the_backward_pass_uses_the_value_that_a_ref_had():
    scale = jax.new_ref(jnp.array(2.0))
    _, pullback = jax.vjp(invertible(lambda x: jnp.exp(scale[...] * x)), 0.5)
    scale[...] = 7.0
    assert_trees_close(pullback(1.0), (2 * np.e,))


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
)
def test_jaxs_settings_change_nothing(setting):
    f = network(jnp.sin, jax.nn.softplus)
    with setting():
        got = gradient(loss_of(invertible(f, keep_every=2)))
    assert_trees_close(got, gradient(loss_of(f)))
