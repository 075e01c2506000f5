"""Fit a normalizing flow, written as a forward pass alone, to the breast cancer measurements.

The model says how noise becomes data. Training needs the other direction and its log-det, and
both are derived. Saves flow.png.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy import stats
from sklearn.datasets import load_breast_cancer

from gemsbok.inverse import inverse_and_ildj

FEATURES = [
    "mean radius",
    "mean area",
    "mean texture",
    "mean compactness",
    "area error",
    "worst area",
]
LAYERS, WIDTH, STEPS = 6, 16, 600


def initial_parameters(random, data):
    size, logs = data.shape[1], np.log(data)
    layers = {
        "inner": random.normal(size=(LAYERS, size // 2, WIDTH)) / 2,
        "bias": np.zeros((LAYERS, WIDTH)),
        "outer": np.zeros((LAYERS, WIDTH, size)),
    }
    return {"layers": layers, "mixing": np.linalg.cholesky(np.cov(logs.T)), "mean": logs.mean(0)}


def generate(parameters, noise):
    """The whole model: couplings, a linear map, and an exponential to keep the data positive."""

    def couple(x, layer):
        kept, changed = jnp.split(x, 2, axis=-1)
        hidden = jnp.tanh(kept @ layer["inner"] + layer["bias"])
        shift, scale = jnp.split(hidden @ layer["outer"], 2, axis=-1)
        return jnp.concatenate([changed * jnp.exp(jnp.tanh(scale)) + shift, kept], axis=-1), None

    x, _ = jax.lax.scan(couple, noise, parameters["layers"])
    return jnp.exp(x @ jnp.tril(parameters["mixing"]).T + parameters["mean"])


def log_likelihood(parameters, data):
    noise, log_det = inverse_and_ildj(lambda z: generate(parameters, z))(data)
    return (jax.scipy.stats.norm.logpdf(noise).sum() + log_det) / len(data)


@jax.jit
def fit(parameters, train):
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, STEPS))

    def loss(parameters):
        # A few hundred rows are easily overfitted, so the couplings are kept near the identity.
        penalty = 0.5 * jnp.sum(parameters["layers"]["outer"] ** 2)
        return penalty - log_likelihood(parameters, train)

    def step(state, _):
        parameters, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(parameters), moments)
        return (optax.apply_updates(parameters, updates), moments), None

    return jax.lax.scan(step, (parameters, optimizer.init(parameters)), length=STEPS)[0][0]


def main():
    table = load_breast_cancer()
    data = table.data[:, [list(table.feature_names).index(name) for name in FEATURES]]
    random = np.random.default_rng(0)
    data = random.permutation(data)
    train, test = data[:430], data[430:]

    start = initial_parameters(random, train)
    parameters = fit(start, train)
    mean, covariance = train.mean(0), np.cov(train.T)
    score = jax.jit(log_likelihood)
    print(f"Held-out log-likelihood for each of {len(test)} rows, in nats")
    print(
        f"  Gaussian:       {stats.multivariate_normal.logpdf(test, mean, covariance).mean():.2f}"
    )
    print(f"  untrained flow: {score(start, test):.2f}")
    print(f"  trained flow:   {score(parameters, test):.2f}")

    noise = random.normal(size=data.shape)
    panels = {
        "Data": data,
        "Flow": jax.jit(generate)(parameters, noise),
        "Gaussian": mean + noise @ np.linalg.cholesky(covariance).T,
    }
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), sharex=True, sharey=True, layout="tight")
    for axis, (title, points) in zip(axes, panels.items(), strict=True):
        axis.scatter(points[:, 0], points[:, 4], s=6, alpha=0.6)
        axis.set(title=title, xlabel=FEATURES[0], ylim=(-80, 260))
    axes[0].set_ylabel(FEATURES[4])
    figure.savefig("flow.png", dpi=120)
    print("Saved flow.png")


if __name__ == "__main__":
    main()
