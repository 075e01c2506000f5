"""Probabilistic programs: functions whose first argument is a random key."""

from gemsbok.effects._internal import nest
from gemsbok.ppl import bijectors, distributions
from gemsbok.ppl._describe.table import describe
from gemsbok.ppl._handlers.intervene import block, conditional, intervene, plate
from gemsbok.ppl._handlers.mask_and_scale import mask, scale
from gemsbok.ppl._handlers.noncenter import noncenter
from gemsbok.ppl._joint import graph_replace, joint_log_prob, joint_sample, trace, trace_log_prob
from gemsbok.ppl._log_prob import log_prob
from gemsbok.ppl._sample import deterministic, factor, random_variable, sample
from gemsbok.ppl._sites.seed import seed
from gemsbok.ppl._tfp.bijectors import to_bijector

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
