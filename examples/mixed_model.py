"""A mixed model of growing pigs, fitted from its simulator alone, beside statsmodels' MixedLM.

Each pig has a weight and a rate of growth of its own, and the two may be correlated. The simulator
draws them but returns only the weighings, so the likelihood has them integrated out.
`ppl.recover` then draws them given the data, and a plot of them is saved.

The data are the weekly weights of 72 pigs: `dietox` from R's geepack, as shipped in statsmodels.
"""

from importlib.resources import files

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import random
from matplotlib.figure import Figure
from statsmodels.regression.mixed_linear_model import MixedLM

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd

PLOT = "mixed_model.png"

data = pd.read_csv(files("statsmodels") / "regression/tests/results/dietox.csv")
pig, pigs = pd.factorize(data["Pig"])
weight = data["Weight"].to_numpy()
x = np.column_stack([np.ones(len(data)), data["Time"] - 1])  # the weeks since the first weighing


def simulate(key, means, scales, correlation, noise):
    of_pigs, of_weighings = random.split(key)
    factor = scales[:, None] * jnp.array([[1, 0], [correlation, jnp.sqrt(1 - correlation**2)]])
    growth = ppl.deterministic("growth", means + random.normal(of_pigs, (len(pigs), 2)) @ factor.T)
    return (growth[pig] * x).sum(1) + noise * random.normal(of_weighings, pig.shape)


@ppl.seed
def model():
    # For maximum likelihood, these only say which values are allowed.
    means = ppl.sample("means", tfd.Normal(jnp.zeros(2), 20))
    scales = ppl.sample("scales", tfd.HalfNormal(jnp.full(2, 5.0)))
    correlation = ppl.sample("correlation", tfd.Uniform(-1, 1))
    noise = ppl.sample("noise", tfd.HalfNormal(5))
    ppl.sample("weight", lambda key: simulate(key, means, scales, correlation, noise))


fit = infer.mle(model, random.key(0), observed={"weight": weight})
estimates = [fit.samples[name][0, 0] for name in ("means", "scales", "correlation", "noise")]
ours = np.hstack([*estimates, fit.stats["lp"].ravel()])

other = MixedLM(weight, x, pig, exog_re=x).fit(reml=False, method="bfgs", gtol=1e-7)
scales = np.sqrt(np.diag(other.cov_re))
correlation = other.cov_re[0, 1] / scales.prod()
theirs = [*other.fe_params, *scales, correlation, np.sqrt(other.scale), other.llf]

print(f"{'':16}{'derived':>12}{'MixedLM':>12}")
names = ["start", "growth", "sd of start", "sd of growth", "correlation", "noise", "log-likelihood"]
for name, a, b in zip(names, ours, theirs, strict=True):
    print(f"{name:16}{a:12.3f}{b:12.3f}")

draw = jax.vmap(lambda key: ppl.recover(simulate)(key, weight, *estimates)["growth"])
growth = np.asarray(jax.jit(draw)(random.split(random.key(1), 1000)))
predicted = other.fe_params + np.array([other.random_effects[i] for i in range(len(pigs))])

figure = Figure(figsize=(7, 5), layout="constrained")
axes = figure.subplots()
spread = {"xerr": growth[..., 0].std(0), "yerr": growth[..., 1].std(0), "ecolor": "0.8"}
axes.errorbar(*growth.mean(0).T, fmt="o", label="recovered: mean and sd", **spread)
axes.plot(*predicted.T, "k+", zorder=3, label="MixedLM's prediction")
axes.set(title="Each pig's own line", xlabel="weight at the start", ylabel="growth in a week")
axes.legend()
figure.savefig(PLOT)
