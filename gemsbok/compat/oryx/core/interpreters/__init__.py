"""The modules in which Oryx defines its transformations."""

from gemsbok.compat._absent import explain_missing
from gemsbok.compat.oryx.core.interpreters import harvest, inverse, log_prob

__all__ = ["harvest", "inverse", "log_prob"]

__getattr__ = explain_missing(__name__, "propagate")
