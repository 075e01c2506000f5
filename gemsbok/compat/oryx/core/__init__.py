"""Oryx's transformations."""

from gemsbok._errors import NonInvertibleError
from gemsbok.compat._absent import explain_missing
from gemsbok.compat.oryx.core import interpreters, ppl, primitive, pytree, trace_util
from gemsbok.compat.oryx.core.interpreters.harvest import (
    call_and_reap,
    harvest,
    nest,
    plant,
    reap,
    sow,
    sow_cond,
)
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
    "call_and_reap",
    "custom_inverse",
    "harvest",
    "ildj",
    "interpreters",
    "inverse",
    "inverse_and_ildj",
    "log_prob",
    "nest",
    "plant",
    "ppl",
    "primitive",
    "pytree",
    "reap",
    "sow",
    "sow_cond",
    "tie_all",
    "tie_in",
    "trace_util",
]

__getattr__ = explain_missing(
    __name__,
    "HigherOrderPrimitive",
    "call_bind",
    "ildj_registry",
    "kwargs_util",
    "log_prob_registry",
    "serialize",
    "state",
)
