"""The probability of a span, from the tails of a distribution."""

from typing import Any

from gemsbok.ppl._density.scores import Span
from gemsbok.ppl._tfp.corrections.tails import has_tails as has_tails
from gemsbok.ppl._tfp.corrections.tails import log_between, log_tails
from gemsbok.ppl._tfp.support_table import support_of


def log_mass(distribution: Any, span: Span) -> Any:
    """The log-probability that a scalar distribution falls in a span."""
    low, high = span.low, span.high
    if support_of(distribution).is_integer:
        first, high = span.whole_ends()
        low = None if first is None else first - 1
    if low is None:
        return 0.0 if high is None else log_tails(distribution, high)[0]
    return log_tails(distribution, low)[1] if high is None else log_between(distribution, low, high)
