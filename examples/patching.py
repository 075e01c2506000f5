"""Reap each layer of a scanned Equinox model, and patch one layer from another input."""

import equinox as eqx
import jax
import jax.numpy as jnp

from gemsbok.harvest import call_and_reap, plant, reap_grads, sow, sow_cond

DEPTH, WIDTH, TOKENS = 4, 16, 5


class Block(eqx.Module):
    norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, key=first)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, key=second)

    def __call__(self, x, is_chosen):
        normed = jax.vmap(self.norm)(x)
        x = x + self.attention(normed, normed, normed)
        update = sow(jax.vmap(self.mlp)(x), tag="layer", name="mlp", mode="append")
        return x + sow_cond(update, is_chosen, tag="patch", name="mlp")


@eqx.filter_jit
def score(blocks, x, chosen=-1):
    arrays, rest = eqx.partition(blocks, eqx.is_array)

    def one_layer(x, layer):
        weights, index = layer
        return eqx.combine(weights, rest)(x, index == chosen), None

    return jax.lax.scan(one_layer, x, (arrays, jnp.arange(DEPTH)))[0][-1, 0]


keys = jax.random.split(jax.random.key(0), DEPTH + 1)
blocks = eqx.filter_vmap(Block)(keys[1:])
clean, other = jax.random.normal(keys[0], (2, TOKENS, WIDTH))

clean_score, own, grads = reap_grads(score, tag="layer")(blocks, clean)
_, donor = call_and_reap(score, tag="layer")(blocks, other)
print(f"score {clean_score:.3f}; activations (layers, tokens, width) = {own['mlp'].shape}")


# sow_cond lets a plant replace one step of the scan, while the layers after it run afresh.
print("layer  patched score  as the gradient predicts")
for layer in range(DEPTH):
    patched = plant(score, tag="patch")(
        {"mlp": donor["mlp"][layer]}, blocks, clean, jnp.asarray(layer)
    )
    change = jnp.vdot(grads["mlp"][layer], donor["mlp"][layer] - own["mlp"][layer])
    print(f"{layer:5}  {patched:13.3f}  {clean_score + change:24.3f}")
