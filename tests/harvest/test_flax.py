"""Flax's lifted transformations trace a body in ways of their own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gemsbok.harvest import plant, reap_grads, sow
from tests.checks import assert_trees_close


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return sow(nn.relu(nn.Dense(4)(x)), tag="t", name="hidden", mode="append"), None


def test_scanned_and_checkpointed_layers():
    lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    model, x = nn.scan(nn.remat(Layer), **lifted)(), jnp.arange(4.0)
    params = model.init(jax.random.key(0), x, None)
    rows = [x]
    for kernel in params["params"]["Dense_0"]["kernel"]:
        rows.append(np.maximum(rows[-1] @ kernel, 0))

    def total(params):
        return model.apply(params, x, None)[0].sum()

    _, reaps, grads = reap_grads(total, tag="t")(params)
    assert_trees_close(reaps, {"hidden": np.stack(rows[1:])})
    assert_trees_close(grads["hidden"][-1], np.ones(4))
    assert plant(total, tag="t")({"hidden": np.ones((3, 4))}, params) == 4
