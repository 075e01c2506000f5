"""Write only the forward pass of a coupling layer, and get its inverse and log-det."""

import jax
import jax.numpy as jnp

from gemsbok.inverse import explain, inverse_and_ildj

weights = jax.random.normal(jax.random.key(0), (2, 2))


def coupling(x):
    kept, changed = jnp.split(x, 2)
    hidden = jnp.tanh(weights @ kept)
    return jnp.concatenate([kept, changed * jnp.exp(hidden) + hidden])


x = jnp.array([0.5, -1.0, 2.0, 0.1])
recovered, log_det = inverse_and_ildj(coupling)(coupling(x))

print(explain(coupling, x))
print("input:    ", x)
print("recovered:", recovered)
print("log-det of the inverse:", log_det)
print("from the full Jacobian:", -jnp.linalg.slogdet(jax.jacobian(coupling)(x)).logabsdet)
