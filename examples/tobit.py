"""A Tobit regression fitted from its simulator alone, beside SciPy on a hand-written likelihood.

The data are Ray Fair's (1978) survey of time spent in affairs, as statsmodels ships them. Two
thirds of the answers are zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, stats
from statsmodels.datasets import fair

from gemsbok import ppl

jax.config.update("jax_enable_x64", True)
data = fair.load_pandas().data
columns = ["rate_marriage", "age", "yrs_married", "religious"]
x = np.column_stack([np.ones(len(data)), stats.zscore(data[columns])])
y = data["affairs"].to_numpy()


def simulate(key, parameters):
    noise = jnp.exp(parameters[-1]) * jax.random.normal(key, y.shape)
    return jnp.maximum(x @ parameters[:-1] + noise, 0)


def by_hand(parameters):
    latent = stats.norm(x @ parameters[:-1], np.exp(parameters[-1]))
    return -np.where(y > 0, latent.logpdf(y), latent.logcdf(0)).sum()


loss = jax.jit(jax.value_and_grad(lambda parameters: -ppl.log_prob(simulate)(y, parameters)))
start = np.zeros(x.shape[1] + 1)
ours = optimize.minimize(loss, start, jac=True)
theirs = optimize.minimize(by_hand, start, jac="3-point")

print(f"{'':16}{'derived':>12}{'by hand':>12}")
names = ["intercept", *columns, "log sigma", "log-likelihood"]
for name, a, b in zip(names, [*ours.x, -ours.fun], [*theirs.x, -theirs.fun], strict=True):
    print(f"{name:16}{a:12.4f}{b:12.4f}")
