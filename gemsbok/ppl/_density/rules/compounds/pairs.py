"""The table of conjugate pairs: what each family of data says about a hidden parameter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from gemsbok.ppl._density.rules.compounds import families as f
from gemsbok.ppl._density.rules.compounds.links import Form, Link


@dataclass(frozen=True)
class Pair:
    """A hidden draw from `prior`, on which one parameter of a draw from `data` depends.

    The two functions get the data's parameters as they are when the hidden draw is one, so the
    linked parameter holds the factor that the hidden draw is multiplied by.
    """

    name: str
    prior: type[f.Prior]
    data: type[f.Family]
    parameter: str
    # From those parameters and a value: what each element adds to the prior's parameters.
    # It is None where they are read off the data's law.
    statistics: Callable[[Any, Array], f.Statistics] | None
    power: float = 1  # of the hidden draw, in the parameter
    # The result's family if no hidden element is shared, and its parameters from both of theirs.
    result: type[f.Family] | None = None
    marginal: Callable[[Any, Any], f.Family] | None = None

    def accepts(self, link: Link) -> bool:
        """A gamma stays one when it is scaled. A beta may only be taken from one."""
        if self.prior is f.Gamma:
            return link.form is Form.POWER and link.power == self.power
        return link.is_copy or (self.prior is f.Beta and link.form is Form.COMPLEMENT)


def _of_normal(normal: f.Normal, y: Array) -> f.Statistics:
    return jnp.full_like(y, 0.5), ((y - normal.loc) / normal.scale) ** 2 / 2


def _student(prior: f.Gamma, normal: f.Normal) -> f.StudentT:
    return f.StudentT(2 * prior.shape, normal.loc, jnp.abs(normal.scale) / jnp.sqrt(prior.centre))


def _one_hot(categorical: f.Categorical, y: Array) -> f.Statistics:
    return ((jnp.round(y)[..., None] == jnp.arange(categorical.weights.shape[-1])).astype(y.dtype),)


PAIRS = [
    Pair(
        "gamma-Poisson",
        f.Gamma,
        f.Poisson,
        "rate",
        lambda poisson, y: (y, poisson.rate),
        result=f.NegativeBinomial,
        marginal=lambda g, poisson: f.NegativeBinomial.of_odds(g.shape, poisson.rate / g.rate),
    ),
    Pair("gamma precision", f.Gamma, f.Normal, "scale", _of_normal, -0.5, f.StudentT, _student),
    Pair("gamma precision", f.Gamma, f.NormalVector, "scale", None, -0.5),
    Pair(
        "gamma rate",
        f.Gamma,
        f.Gamma,
        "rate",
        lambda gamma, y: (gamma.shape, gamma.rate * y),
        result=f.GammaRatio,
        marginal=lambda g, gamma: f.GammaRatio(gamma.shape, g.shape, g.rate / gamma.rate),
    ),
    Pair("beta-binomial", f.Beta, f.Binomial, "chance", lambda data, y: (y, data.trials - y)),
    Pair(
        "beta-geometric",
        f.Beta,
        f.Geometric,
        "chance",
        lambda data, y: (y, data.shape),
        result=f.BetaGeometric,
        marginal=lambda beta, _: f.BetaGeometric(beta.successes, beta.failures),
    ),
    Pair(
        "beta-negative binomial",
        f.Beta,
        f.NegativeBinomial,
        "chance",
        lambda data, y: (y, data.shape),
    ),
    Pair("Dirichlet-categorical", f.Dirichlet, f.Categorical, "weights", _one_hot),
    Pair("Dirichlet-multinomial", f.Dirichlet, f.Multinomial, "weights", lambda _, y: (y,)),
]
