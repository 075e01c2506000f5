"""The modules in which Oryx defines inversion."""

from gemsbok.compat._absent import explain_missing
from gemsbok.compat.oryx.core.interpreters.inverse import core, custom_inverse, slice

__all__ = ["core", "custom_inverse", "slice"]

__getattr__ = explain_missing(__name__, "rules")
