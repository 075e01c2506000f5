"""The names of types that the whole package uses."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import Path

Array = jax.Array | np.ndarray  # on a device, traced, or on the host
Shape = tuple[int, ...]
Pair = tuple[jax.Array, jax.Array]
Rng = np.random.Generator  # a fit makes its own choices on the host

# The arrays in each site's value, by the site's path: its scopes, and then its name.
SiteValues = Mapping[Path, Sequence[Array]]

# Values by the names that a user gave their sites. A scope is a dict inside it.
Named = Mapping[Any, PyTree]

# A function of a key, and then of its own arguments.
Program = Callable[..., PyTree]

# A dict by site. Names may not be sortable, which the keys of a plain dict in a pytree must be.
ByPath = OrderedDict
Values = ByPath[Path, list[Any]]  # site values that can pass through a transformation
