"""Fit a hierarchical model to the eight schools with NUTS, and print the posterior.

The data are the estimated effects of coaching on SAT-V scores, with their standard errors, from
D. B. Rubin, "Estimation in parallel randomized experiments", Journal of Educational Statistics
6(4), 1981, as rounded in Gelman et al., Bayesian Data Analysis.
"""

import jax

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd

SCHOOLS = list("ABCDEFGH")
EFFECTS = [28, 8, -3, 7, -1, 1, 18, 12]
ERRORS = [15, 10, 16, 11, 9, 11, 10, 18]


@ppl.seed
def schools(errors):
    mu = ppl.sample("mu", tfd.Normal(0, 5))
    tau = ppl.sample("tau", tfd.HalfCauchy(0, 5))
    theta = ppl.sample("theta", tfd.Sample(tfd.Normal(mu, tau), len(errors)))
    ppl.sample("effect", tfd.Normal(theta, errors))


def main():
    # As written, theta narrows into a funnel where tau is small. Standard units remove it.
    model = ppl.noncenter(schools, "theta")
    posterior = infer.nuts(
        model, jax.random.key(0), ERRORS, observed={"effect": EFFECTS}, target_accept=0.95
    )
    table = posterior.summary(
        ["mu", "tau", "theta"], dims={"theta": ["school"]}, coords={"school": SCHOOLS}
    )
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
