"""Inverses and log-determinants, derived from a function's forward pass."""

from gemsbok.inverse._api import explain, ildj, inverse, inverse_and_ildj
from gemsbok.inverse._custom import custom_inverse
from gemsbok.inverse._ivjp import custom_ivjp
from gemsbok.inverse._ndslice import NDSlice
from gemsbok.inverse._promise import monotone
from gemsbok.inverse._reversible import invertible, reconstruction_error
from gemsbok.inverse._supplied import register_inverse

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
