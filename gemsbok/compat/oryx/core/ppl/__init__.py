"""Oryx's probabilistic programs."""

from gemsbok.compat.oryx.core.ppl.effect_handler import make_effect_handler
from gemsbok.compat.oryx.core.ppl.transformations import (
    RANDOM_VARIABLE,
    LogProbFunction,
    Program,
    block,
    conditional,
    graph_replace,
    intervene,
    joint_log_prob,
    joint_sample,
    log_prob,
    nest,
    plate,
    random_variable,
    rv,
    trace,
    trace_log_prob,
)

__all__ = [
    "RANDOM_VARIABLE",
    "LogProbFunction",
    "Program",
    "block",
    "conditional",
    "graph_replace",
    "intervene",
    "joint_log_prob",
    "joint_sample",
    "log_prob",
    "make_effect_handler",
    "nest",
    "plate",
    "random_variable",
    "rv",
    "trace",
    "trace_log_prob",
]
