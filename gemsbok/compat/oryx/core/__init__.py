"""Oryx's transformations."""

from gemsbok._errors import NonInvertibleError
from gemsbok.compat._absent import explain_missing
from gemsbok.compat.oryx.core import interpreters, ppl, primitive, pytree, trace_util
from gemsbok.compat.oryx.core.interpreters.harvest import *  # noqa: F403
from gemsbok.compat.oryx.core.interpreters.inverse.core import ildj, inverse, inverse_and_ildj
from gemsbok.compat.oryx.core.interpreters.inverse.custom_inverse import custom_inverse
from gemsbok.compat.oryx.core.interpreters.inverse.slice import NDSlice
from gemsbok.compat.oryx.core.interpreters.log_prob import log_prob
from gemsbok.compat.oryx.core.primitive import FlatPrimitive, tie_all, tie_in
from gemsbok.compat.oryx.core.pytree import Pytree

__all__ = [
    "FlatPrimitive",
    "NDSlice",
    "NonInvertibleError",
    "Pytree",
    "custom_inverse",
    "ildj",
    "interpreters",
    "inverse",
    "inverse_and_ildj",
    "log_prob",
    "ppl",
    "primitive",
    "pytree",
    "tie_all",
    "tie_in",
    "trace_util",
]
__all__ += interpreters.harvest.__all__

_PRIMITIVES = "HigherOrderPrimitive", "call_bind", "ildj_registry", "log_prob_registry"
__getattr__ = explain_missing(__name__, *_PRIMITIVES, "kwargs_util", "serialize", "state")
