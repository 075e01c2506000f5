"""Cast parameters as people type them into arrays that TFP reads correctly.

TFP makes Python floats float32 even under x64, and raises or truncates on integers.
"""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import always
from gemsbok._jaxpr import Location
from gemsbok.ppl._tfp.load import Distribution

# Parameters that are indices or labels: integers there stay integers.
_MAY_BE_INTEGER = {"permutation", "outcomes", "samples", "mask", "validity_mask", "constant_values"}
_POINT_MASSES = {"Deterministic", "VectorDeterministic"}
# Real parameters that some classes don't declare as such.
_UNDECLARED = {"loc", "scale", "diag_shift", "inflated_loc_logits", "inflated_loc_probs"}
_NEVER_NEGATIVE = {"scale", "rate", "df", "concentration", "concentration0", "concentration1"}
_SIGNED_SHAPES = {"GeneralizedExtremeValue", "GeneralizedPareto"}
_WARNED: dict[Any, Any] = {}  # so that each line is warned of once


def default_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def as_value(value: object) -> Array:
    """A value to score, as an array. An integer that JAX would wrap is made a float."""
    if isinstance(value, int | list | np.ndarray | np.integer):
        array = _as_array(value)
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
            fits = (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) == array).all()
            value = value if fits else array.astype(float)
    return jnp.asarray(value)


def by_name(cls: type, args: tuple[object, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, all as keywords."""
    names = list(_defaults(cls))
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        inspect.signature(cls).bind(*args, **kwargs)  # raises Python's own error
    return {**dict(zip(names, args, strict=False)), **kwargs}


def check_typed(cls: type, args: tuple[object, ...], kwargs: Mapping[str, Any]) -> None:
    """Catch the slips in a distribution's arguments that TFP would turn into numbers."""
    parameters = by_name(cls, args, kwargs)
    is_unnamed = "logits" not in kwargs and "probs" in _defaults(cls)
    if is_unnamed and parameters.get("logits") is not None:
        file, _, line = str(Location.here()).rpartition(":")
        if line.isdigit():
            message = f"{cls.__name__} reads this argument as logits. Write logits= or probs=."
            warnings.warn_explicit(message, UserWarning, file, int(line), registry=_WARNED)
    signed = ["concentration"] if cls.__name__ in _SIGNED_SHAPES else []
    for name, value in parameters.items():
        is_typed = isinstance(value, int | float | list | np.ndarray) and name not in signed
        if is_typed and name in _NEVER_NEGATIVE and always((_as_array(value) < 0).any()):
            raise ValueError(
                f"{cls.__name__} at {Location.here()} has a negative {name}. Give a positive one."
            )


def cast(cls: type, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, with the real ones as arrays of one float dtype."""
    result, defaults, real = dict(parameters), _defaults(cls), _real_parameters(cls)
    for name, value in parameters.items():
        if isinstance(value, np.ndarray) and (name not in real or name in _MAY_BE_INTEGER):
            result[name] = value.copy()
    values = {name: result.get(name, defaults.get(name)) for name in real}
    arrays = {name: _as_array(value) for name, value in values.items() if _is_numeric(value)}
    for name in arrays.keys() & ({"loc"} if cls.__name__ in _POINT_MASSES else _MAY_BE_INTEGER):
        if not jnp.issubdtype(arrays[name].dtype, jnp.floating):
            array = arrays.pop(name)
            if name in ("loc", "outcomes", "samples"):  # as a list, TFP would make them float32
                result[name] = _astype(array, jax.dtypes.canonicalize_dtype(array.dtype))
            if name == "loc":
                return result
    dtype = _common_float([parameters[name] for name in arrays if name in parameters])
    result |= {name: _astype(array, dtype) for name, array in arrays.items()}
    if "dtype" not in parameters and defaults.get("dtype") in (np.float32, jnp.float32):
        result["dtype"] = dtype
    return result


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}


@functools.cache
def _real_parameters(cls: type[Distribution]) -> tuple[str, ...]:
    try:
        properties = cls.parameter_properties()
    except NotImplementedError:
        properties = {}
    declared = [name for name, p in properties.items() if p.is_tensor and not p.specifies_shape]
    extra = ["total_count", "rate"] if cls.__name__ == "ZeroInflatedNegativeBinomial" else []
    return (*declared, *sorted(_UNDECLARED - properties.keys()), *extra)


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float | list | tuple | range) or hasattr(value, "__array__")


def _as_array(value: object) -> Array | np.ndarray:
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    return array.astype(float) if array.dtype == object else array


def _astype(array: Array | np.ndarray, dtype: np.dtype) -> Array:
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    if isinstance(array, jax.core.Tracer):
        return array.astype(dtype)
    numbers = np.array(array, dtype)  # a copy: JAX may share its memory, and the user may change it
    if numbers.ndim or not jax.sharding.get_abstract_mesh().empty or jax.config.jax_default_device:
        return _concrete(numbers)
    return _scalar(numbers.tobytes(), numbers.dtype)


def _concrete(numbers: np.ndarray) -> Array:
    # Some classes narrow a NumPy array to float32. Concrete, it keeps a support known under jit.
    with jax.core.eval_context():
        return jax.device_put(numbers)


@functools.lru_cache(maxsize=1024)
def _scalar(content: bytes, dtype: np.dtype) -> Array:
    return _concrete(np.frombuffer(content, dtype).reshape(()))


def _common_float(values: list[Any]) -> np.dtype:
    """The default width, unless every float array has another."""
    arrays = [x for x in values if isinstance(x, jax.Array | np.ndarray | np.generic)]
    strong = [x.dtype for x in arrays if not getattr(x, "weak_type", False)]
    dtypes = [jax.dtypes.canonicalize_dtype(t) for t in strong if jnp.issubdtype(t, jnp.floating)]
    return jnp.result_type(np.float32, *dtypes) if dtypes else default_float()
