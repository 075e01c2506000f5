"""Fit programs to data, check the fits, and predict from them."""

from gemsbok.infer._diagnose import InferenceWarning
from gemsbok.infer._nuts import nuts
from gemsbok.infer._posterior import Posterior, load

__all__ = ["InferenceWarning", "Posterior", "load", "nuts"]
