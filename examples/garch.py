"""GARCH(1,1) on daily S&P 500 returns, fitted from its simulator alone, beside `arch`'s fit.

The prices, from 1999 to 2018, ship with the `arch` package.
"""

import jax
import jax.numpy as jnp
import numpy as np
from arch import arch_model
from arch.data import sp500
from scipy.optimize import minimize

from gemsbok import ppl

jax.config.update("jax_enable_x64", True)
returns = 100 * sp500.load()["Adj Close"].pct_change().dropna().to_numpy()
start = returns.var()  # stands in for the variance and the squared shock before the first day


def simulate(key, parameters):
    mu, omega, alpha, beta = parameters

    def day(variance, noise):
        shock = jnp.sqrt(variance) * noise
        return omega + alpha * shock**2 + beta * variance, mu + shock

    noise = jax.random.normal(key, returns.shape)
    return jax.lax.scan(day, omega + (alpha + beta) * start, noise)[1]


loss = jax.jit(jax.value_and_grad(lambda parameters: -ppl.log_prob(simulate)(returns, parameters)))
bounds = [(None, None), (1e-6, None), (0, 1), (0, 1)]
ours = minimize(loss, np.array([0.0, 0.05, 0.1, 0.8]), jac=True, bounds=bounds, tol=1e-12)
theirs = arch_model(returns).fit(disp="off", backcast=start)

print(f"{'':16}{'derived':>12}{'arch':>12}")
names = ["mu", "omega", "alpha", "beta", "log-likelihood"]
for name, a, b in zip(
    names, [*ours.x, -ours.fun], [*theirs.params, theirs.loglikelihood], strict=True
):
    print(f"{name:16}{a:12.4f}{b:12.4f}")
