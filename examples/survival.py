"""Survival after a heart transplant, fitted from a simulator of `(time, event)`, beside SciPy.

The data are those of 69 patients, from Miller (1976), "Least squares
regression with censored data", as statsmodels ships them. A patient who was still alive when the
study ended is censored. Both fits are of a Weibull lifetime, and the plot sets that beside the
Kaplan-Meier estimate.
"""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from statsmodels.datasets import heart
from statsmodels.duration.survfunc import SurvfuncRight

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd

PLOT = "survival.png"
data = heart.load_pandas().data
years, died = data["survival"].to_numpy() / 365.25, data["censors"].to_numpy() == 1


def simulate(key, shape, scale, mean_follow_up):
    """Patients joined at different times, so how long each could be followed is random too."""
    first, second = jax.random.split(key)
    life = jax.random.weibull_min(first, scale, shape, years.shape)
    follow_up = ppl.rv(tfd.Sample(tfd.Exponential(1 / mean_follow_up), years.shape))(second)
    return jnp.minimum(life, follow_up), life < follow_up


@ppl.seed
def model():
    # For maximum likelihood, a prior says only that its parameter is positive.
    names = "shape", "scale", "mean_follow_up"
    parameters = [ppl.sample(name, tfd.LogNormal(0, 1)) for name in names]
    ppl.sample("patients", lambda key: simulate(key, *parameters))


fit = infer.mle(model, jax.random.key(0), observed={"patients": (years, died)}, num_starts=1)
ours = {name: value.item() for name, value in fit.samples.items()}

# The likelihood has a factor for each of the two times, and each censors the other.
shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(years, ~died), floc=0)
_, follow_up = stats.expon.fit(stats.CensoredData.right_censored(years, died), floc=0)
theirs = {"shape": shape, "scale": scale, "mean_follow_up": follow_up}

print(f"{'':16}{'derived':>12}{'SciPy':>12}")
for name in theirs:
    print(f"{name:16}{ours[name]:12.4f}{theirs[name]:12.4f}")

estimate, grid = SurvfuncRight(years, died), np.linspace(0, years.max(), 300)
steps = (
    np.r_[0, estimate.surv_times, years.max()],
    np.r_[1, estimate.surv_prob, estimate.surv_prob[-1]],
)
figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.step(*steps, where="post", color="0.4", label="Kaplan-Meier")
axes.plot(grid, np.exp(-((grid / ours["scale"]) ** ours["shape"])), label="fitted Weibull")
axes.set(xlabel="years after the transplant", ylabel="share alive", ylim=(0, 1))
axes.legend()
figure.savefig(PLOT)
