"""Inverses and log-determinants, derived from a function's forward pass."""

from gemsbok._analysis import NDSlice
from gemsbok.inverse._api import explain, ildj, inverse, inverse_and_ildj
from gemsbok.inverse._custom.custom_inverse import custom_inverse
from gemsbok.inverse._custom.monotone import monotone
from gemsbok.inverse._custom.registry import register_inverse
from gemsbok.inverse._reversible.custom_ivjp import custom_ivjp
from gemsbok.inverse._reversible.invertible import invertible, reconstruction_error

__all__ = [
    "NDSlice",
    "custom_inverse",
    "custom_ivjp",
    "explain",
    "ildj",
    "inverse",
    "inverse_and_ildj",
    "invertible",
    "monotone",
    "reconstruction_error",
    "register_inverse",
]
