"""Probabilistic programs: functions whose first argument is a random key."""

from gemsbok.harvest._scopes import nest
from gemsbok.ppl import bijectors, distributions
from gemsbok.ppl._bijector import to_bijector
from gemsbok.ppl._describe import describe
from gemsbok.ppl._joint import graph_replace, joint_log_prob, joint_sample, trace, trace_log_prob
from gemsbok.ppl._log_prob import log_prob
from gemsbok.ppl._noncenter import noncenter
from gemsbok.ppl._seed import seed
from gemsbok.ppl._site import deterministic, factor, random_variable, sample
from gemsbok.ppl._transform import block, conditional, intervene, plate
from gemsbok.ppl._weight import mask, scale

rv = random_variable

__all__ = [
    "bijectors",
    "block",
    "conditional",
    "describe",
    "deterministic",
    "distributions",
    "factor",
    "graph_replace",
    "intervene",
    "joint_log_prob",
    "joint_sample",
    "log_prob",
    "mask",
    "nest",
    "noncenter",
    "plate",
    "random_variable",
    "rv",
    "sample",
    "scale",
    "seed",
    "to_bijector",
    "trace",
    "trace_log_prob",
]
