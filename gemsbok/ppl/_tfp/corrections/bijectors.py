"""Inverses of bijectors, where TFP's doesn't undo its own forward map."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid

from gemsbok.ppl._tfp.load import Bijector
from gemsbok.ppl._tfp.log_arithmetic import log, log_complement, log_sum


def _softfloor(bijector: Bijector, y: Array) -> Array:
    """The forward map ends by adding an offset, which TFP takes off `x` and not off `y`."""
    half_width = 0.5 / bijector.temperature
    bottom, top = log_sigmoid(-half_width), log_sigmoid(half_width)
    steps = jnp.floor(y - jnp.exp(bottom))
    fraction = y - jnp.exp(bottom) - steps
    # Within a step, the map is a sigmoid that is stretched to run from 0 to 1.
    risen, rest = log(fraction), log_complement(fraction)
    logit = log_sum([rest + bottom, risen + top]) - log_sum([rest + top, risen + bottom])
    return steps + 1 + bijector.temperature * logit


INVERSES: dict[str, Callable[[Bijector, Array], Array]] = {"Softfloor": _softfloor}
