"""Oryx's names, signatures and lenient defaults, on Gemsbok."""

from gemsbok.compat._absent import explain_missing
from gemsbok.compat.oryx import bijectors, core, distributions, util

__all__ = ["bijectors", "core", "distributions", "util"]

# The release of Oryx whose interface this follows.
__version__ = "0.2.9+gemsbok"

__getattr__ = explain_missing(__name__, "experimental")
