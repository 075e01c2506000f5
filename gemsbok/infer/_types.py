"""The names of types that the whole package uses."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Array = jax.Array | np.ndarray  # on a device, traced, or on the host
PyTree = Any
Shape = tuple[int, ...]

# A function of a key, and then of its own arguments.
Program = Callable[..., Any]

# A dict by site. Names may not be sortable, which the keys of a plain dict in a pytree must be.
ByPath = OrderedDict
