"""Backpropagation that rebuilds activations, held against plain jax.grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from gemsbok import NonInvertibleError
from gemsbok.inverse import (
    custom_ivjp,
    inverse,
    inverse_and_ildj,
    invertible,
    reconstruction_error,
)
from tests.checks import assert_trees_close, line_of
from tests.inverse.layers import QUICKLY, compiled, coupling, draw, jacobian_ildj

X, WEIGHTS = draw(0, 3, 4), 0.4 * draw(1, 3, 2, 2)


def scanned(x, weights, layer=coupling):
    return lax.scan(lambda h, w: (layer(h, w), None), x, weights)[0]


def unrolled(x, weights, layer=coupling):
    for w in weights:
        x = layer(x, w)
    return x


def flow(x, weights):
    def step(carry, w):
        left, right = jnp.split(carry["x"], 2, axis=-1)
        scale = jnp.tanh(left @ w)
        x = jnp.concatenate([right * jnp.exp(scale), left], axis=-1)
        return {"x": x, "log_det": carry["log_det"] + scale.sum(-1)}, scale.mean()

    return lax.scan(step, {"x": x, "log_det": jnp.zeros(len(x))}, weights, reverse=True)


def momentum(x, weights):
    def step(carry, w):
        velocity = 0.9 * carry[1] + jnp.tanh(carry[0] * w.sum())
        return (carry[0] + velocity, velocity), None

    return lax.scan(step, (x, jnp.zeros_like(x)), weights)[0]


def with_rule(gain):
    layer = custom_ivjp(lambda x, w: coupling(x, gain * w))

    @layer.defivjp
    def rule(inputs, output, cotangent):
        x = inverse(lambda v: coupling(v, gain * inputs[1]))(output)
        return (x, None), jax.vjp(layer, x, inputs[1])[1](cotangent)

    return layer


def gradient(net):
    def loss(x, weights):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(net(x, weights)))

    return jax.grad(loss, (0, 1))


NETS = {
    "unrolled": unrolled,
    "flow": flow,
    "log-det summed inside": lambda x, w: jax.tree.map(
        lambda v: v.sum() if v.ndim < 2 else v, flow(x, w)
    ),
    "momentum": momentum,
    "nested": lambda x, w: lax.fori_loop(0, 2, lambda i, h: jax.checkpoint(scanned)(h, i * w), x),
    "rule in a scan": lambda x, w: scanned(x, w, with_rule(w.sum())),
    "rule under vmap": lambda x, w: unrolled(x, w[:2], jax.vmap(with_rule(w.sum()), (0, None))),
}


@pytest.mark.parametrize("name", NETS)
def test_gradients_match(name):
    net, every = NETS[name], 1 if name == "rule under vmap" else 2 if name == "flow" else None
    sides = gradient(invertible(net, keep_every=every)), gradient(net)
    assert_trees_close(*compiled(lambda *args: [side(*args) for side in sides], X, WEIGHTS))


def test_closed_over_parameters_under_vmap_with_another_argnum():
    def call(x, weights):
        row_net = invertible(lambda name, row: scanned(row, weights), argnums=1)
        return jax.vmap(lambda row: row_net("kept", row))(x)

    sides = gradient(call), gradient(scanned)
    assert_trees_close(*compiled(lambda *args: [side(*args) for side in sides], X, WEIGHTS))


def test_a_flows_memory_does_not_grow_with_depth():
    x = jax.ShapeDtypeStruct((512, 4), float)

    def scratch(depth):
        step = jax.jit(gradient(invertible(flow)), compiler_options=QUICKLY)
        program = step.lower(x, jax.ShapeDtypeStruct((depth, 2, 2), float)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(128) < scratch(4) + x.size * 8


def test_keeping_activations_limits_the_drift():
    def contraction(x):
        return lax.scan(lambda h, _: (0.5 * h + 1, None), x, length=20)[0]

    x = np.float32(X)
    loose, tight = (compiled(reconstruction_error(contraction, keep_every=k), x) for k in (None, 4))
    # Each step back doubles an error of about one rounding.
    assert 2**15 < loose / np.finfo(np.float32).eps < 2**22
    assert 0 < tight / np.finfo(np.float32).eps < 2**6


def test_the_rule_gives_the_gradient_only_inside_invertible():
    triple = custom_ivjp(lambda x: 3 * x)
    triple.defivjp(lambda inputs, y, cotangent: ((y / 3,), (5 * cotangent,)))
    assert jax.grad(invertible(triple))(1.0) == 5
    assert jax.grad(triple)(1.0) == 3
    assert jax.linear_transpose(triple, 1.0)(1.0) == (3,)
    assert jax.grad(lambda x: triple(x) if x > 0 else x)(1.0) == 3


def test_inverse_uses_the_rule():
    angle = custom_ivjp(jnp.tan)
    angle.defivjp(lambda inputs, y, cotangent: ((jnp.arctan(y),), (cotangent * (1 + y**2),)))
    x = 0.3 * X
    assert_trees_close(compiled(inverse_and_ildj(angle), np.tan(x)), (x, jacobian_ildj(jnp.tan, x)))


def test_a_lossy_step_is_refused_with_its_line():
    def layer(x, w):
        return nn.relu(coupling(x, w))

    with pytest.raises(NonInvertibleError, match=line_of(layer, 1)):
        invertible(scanned)(X, WEIGHTS, layer)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda inputs, y, ct: y, "`exp` must return a pair"),
        (
            lambda inputs, y, ct: (y, ct),
            r"`exp` returned inputs.*PyTreeDef\(\*\).*PyTreeDef\(\(\*,\)\)",
        ),
        (lambda inputs, y, ct: ((y,), (ct[0],)), r"input cotangents.*\(4,\).*\(3, 4\)"),
    ],
)
def test_a_faulty_rule_is_named(rule, message):
    f = custom_ivjp(jnp.exp)
    f.defivjp(rule)
    with pytest.raises(ValueError, match=message):
        invertible(f)(X)


def test_bad_options():
    with pytest.raises(ValueError, match="positive integer"):
        invertible(scanned, keep_every=0)
    with pytest.raises(ValueError, match="argnums"):
        invertible(scanned, argnums=2)(X, WEIGHTS)
    with pytest.raises(ValueError, match="each group of layers"):
        invertible(unrolled, keep_every=2)(X, WEIGHTS)
