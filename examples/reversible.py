"""Train a 128-layer reversible network on handwritten digits without storing its activations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from gemsbok.inverse import invertible, reconstruction_error

DEPTH, BATCH, STEPS = 128, 256, 150


def network(x, weights):
    def layer(x, w):
        left, right = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([right + jnp.tanh(left @ w) / 8, left], axis=-1), None

    return jax.lax.scan(layer, x, weights)[0]


def loss(parameters, images, labels, body):
    logits = body(images, parameters["layers"]) @ parameters["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main():
    digits = load_digits()
    random = np.random.default_rng(0)
    order = random.permutation(len(digits.target))
    images, labels = np.float32(digits.data[order] / 8 - 0.6), digits.target[order]
    parameters = {
        "layers": jax.random.normal(jax.random.key(0), (DEPTH, 32, 32)) / 8,
        "head": jnp.zeros((64, 10)),
    }

    print(f"Scratch memory for the gradient of {DEPTH} layers on {BATCH} images")
    for name, body in {"plain backprop": network, "invertible": invertible(network)}.items():
        gradient = jax.jit(jax.grad(loss), static_argnums=3)
        program = gradient.lower(parameters, images[:BATCH], labels[:BATCH], body).compile()
        print(f"  {name + ':':16}{program.memory_analysis().temp_size_in_bytes / 2**20:6.2f} MiB")

    optimizer = optax.adam(5e-3)

    @jax.jit
    def step(parameters, moments, images, labels):
        value, gradient = jax.value_and_grad(loss)(parameters, images, labels, invertible(network))
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(parameters, updates), moments, value

    moments = optimizer.init(parameters)
    for i in range(1, STEPS + 1):
        rows = random.choice(1400, BATCH, replace=False)
        parameters, moments, value = step(parameters, moments, images[rows], labels[rows])
        if i % 50 == 0:
            print(f"Step {i}: loss {value:.3f}")

    guesses = (network(images[1400:], parameters["layers"]) @ parameters["head"]).argmax(-1)
    print(f"Held-out accuracy: {np.mean(guesses == labels[1400:]):.1%}")
    error = jax.jit(reconstruction_error(network))(images[:BATCH], parameters["layers"])
    print(f"Largest error in a rebuilt input: {error:.1e}")


if __name__ == "__main__":
    main()
