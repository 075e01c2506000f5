"""One spelling for arithmetic that runs in NumPy while planning and in JAX on real data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax.typing import ArrayLike, DTypeLike

# A NumPy array or scalar if its value is known while planning, and a JAX array if it is traced.
Numbers = jax.Array | np.ndarray | float
Pair = tuple[Any, Any]


def is_static(*arrays: object) -> bool:
    """Whether these are all plain numbers or NumPy arrays, which can be read while planning."""
    return not any(isinstance(array, jax.Array | jax.core.Tracer) for array in arrays)


class _Dispatch:
    """`xp.f(...)` is NumPy's or SciPy's f if all arguments are static, and JAX's otherwise."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            common, special = (np, scipy.special) if is_static(*args) else (jnp, jax.scipy.special)
            return getattr(common if hasattr(np, name) else special, name)(*args, **kwargs)

        setattr(self, name, call)
        return call


xp = _Dispatch()


def always(flag: ArrayLike) -> bool:
    """Whether a flag is known to be true everywhere, without running anything."""
    return is_static(flag) and bool(np.all(flag))


def never(flag: ArrayLike) -> bool:
    return is_static(flag) and not np.any(flag)


def is_number(array: ArrayLike, number: float) -> bool:
    return is_static(array) and bool(np.all(array == number))


def pick(flag: ArrayLike, first: ArrayLike, second: ArrayLike) -> Any:
    """`where`, which leaves no operation behind if the flag is known."""
    return first if always(flag) else second if never(flag) else xp.where(flag, first, second)


def logical_and(first: ArrayLike, second: ArrayLike) -> Any:
    if always(first) or never(second):
        return second
    return first if always(second) or never(first) else xp.logical_and(first, second)


def logical_or(first: ArrayLike, second: ArrayLike) -> Any:
    if never(first) or always(second):
        return second
    return first if never(second) or always(first) else xp.logical_or(first, second)


def like(number: ArrayLike, array: Any) -> Any:
    """Keep a float64 number from planning from widening a JAX array."""
    return np.asarray(number, array.dtype) if is_static(number) and not is_static(array) else number


def fits(integers: jax.Array, dtype: DTypeLike) -> Any:
    """Where a cast to another integer type, or to bool, keeps the number."""
    cast = integers.astype(dtype)
    return (cast.astype(integers.dtype) == integers) & ((cast < 0) == (integers < 0))


def interior(low: Numbers, high: Numbers) -> Any:
    """A finite point between two bounds that may be infinite."""
    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    low, high = pick(has_low, low, 0.0), pick(has_high, high, 0.0)
    above = pick(has_high, low + 0.6 * (high - low), low + 1 + 1e-3 * abs(low))
    return pick(has_low, above, pick(has_high, high - 1 - 1e-3 * abs(high), 0.5))
