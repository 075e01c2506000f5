"""Fit programs to data, check the fits, and predict from them."""

from gemsbok.infer._modes import laplace, map_estimate, mle
from gemsbok.infer._nuts import nuts
from gemsbok.infer._posterior import Posterior, load
from gemsbok.infer._predict import predict
from gemsbok.infer._smc import smc
from gemsbok.infer._unconstrained import Unconstrained, unconstrain
from gemsbok.infer._vi import vi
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
