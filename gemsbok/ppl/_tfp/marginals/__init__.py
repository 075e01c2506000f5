"""Leave out some entries of one event, and draw them given the others.

`table` has the entry points. The other files have the rules, by family.
"""

from gemsbok.ppl._tfp.marginals import elliptical, sequences, shares, wrappers
from gemsbok.ppl._tfp.marginals.table import (
    MARGINALS,
    NoMarginalError,
    completed,
    dimensions_seen,
    log_prob_of_seen,
)

__all__ = ["NoMarginalError", "completed", "dimensions_seen", "log_prob_of_seen"]

# The rules for wrappers call the table on their parts, so they can join it only here.
MARGINALS.update(elliptical.RULES | sequences.RULES | shares.RULES | wrappers.RULES)
