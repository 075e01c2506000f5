"""Fit programs to data, check the fits, and predict from them."""

from gemsbok.infer._methods.mcmc.nuts import nuts
from gemsbok.infer._methods.modes.estimates import laplace, map_estimate, mle
from gemsbok.infer._methods.predict import predict
from gemsbok.infer._methods.smc import smc
from gemsbok.infer._methods.unconstrain import Unconstrained, unconstrain
from gemsbok.infer._methods.vi import vi
from gemsbok.infer._results.posterior import Posterior, load
from gemsbok.infer._warning import InferenceWarning

__all__ = [
    "InferenceWarning",
    "Posterior",
    "Unconstrained",
    "laplace",
    "load",
    "map_estimate",
    "mle",
    "nuts",
    "predict",
    "smc",
    "unconstrain",
    "vi",
]
