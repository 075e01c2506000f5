"""From TFP's bijectors to invertible functions, and back."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from gemsbok._analysis import monotonicity
from gemsbok._jaxpr import PyTree, own_settings
from gemsbok.inverse import custom_inverse, inverse, inverse_and_ildj
from gemsbok.ppl._sites.draws import is_deriving
from gemsbok.ppl._tfp.bijector_parts import assumes_a_sign, parts_of
from gemsbok.ppl._tfp.distributions import corrected_bijector, prepare
from gemsbok.ppl._tfp.load import Bijector, tfb, with_static_shapes


@cache
def invertible_class(cls: Any) -> type[Bijector]:
    """A subclass of one of TFP's bijectors, under the same name."""

    def __init__(self: Bijector, *args: object, **kwargs: object) -> None:
        with own_settings():
            cls.__init__(self, **prepare(cls, args, kwargs))

    def forward(self: Bijector, x: PyTree, *args: object, **kwargs: object) -> PyTree:
        return _apply(self, "forward", "inverse", x, kwargs)

    def inverse(self: Bijector, y: PyTree, *args: object, **kwargs: object) -> PyTree:
        return _apply(self, "inverse", "forward", y, kwargs)

    return corrected_bijector(cls, __init__, forward, inverse)


@own_settings()
def _apply(bijector: Bijector, there: str, back: str, x: PyTree, kwargs: dict[str, Any]) -> PyTree:
    """Run a bijector in the direction `there`, with the direction `back` as its custom inverse."""

    def call(method: Callable[..., PyTree], value: PyTree, *args: object) -> PyTree:
        # A copy misses TFP's cache, which would hand back a tracer of another trace.
        return with_static_shapes(partial(method, **kwargs), jax.tree.map(jnp.copy, value), *args)

    def function(x: PyTree) -> PyTree:
        return call(partial(getattr(bijector.tfp_class, there), bijector), x)

    def undo(y: PyTree) -> PyTree:
        return call(partial(getattr(bijector.tfp_class, back), bijector), y)

    def terms(y: PyTree) -> Array:
        leaf, ndims = jax.tree.leaves(y)[0], jax.tree.leaves(event_ndims[back])[0]
        term = call(getattr(bijector, f"{back}_log_det_jacobian"), y, event_ndims[back])
        if is_deriving() and there == "forward":
            term += _to_simplex_coordinates(bijector, leaf)
        return jnp.broadcast_to(term, leaf.shape[: leaf.ndim - ndims])

    event_ndims = {way: getattr(bijector, f"{way}_min_event_ndims") for way in (there, back)}
    if all(map(np.isscalar, event_ndims.values())):
        x, dtype = jnp.asarray(x), bijector.dtype
        if isinstance(dtype, type | jnp.dtype) and jnp.issubdtype(dtype, jnp.floating):
            x = x.astype(dtype)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        return function(x)
    function.__name__ = type(bijector).__name__
    undone = None if assumes_a_sign(bijector) else jax.eval_shape(lambda x: undo(function(x)), x)
    if jax.tree.map(jnp.shape, undone) != jax.tree.map(jnp.shape, x):  # parameters broadcast it
        return function(x)
    marked = custom_inverse(function)
    marked.def_inverse_unary(undo, terms)
    return marked(x)


def _to_simplex_coordinates(bijector: Bijector, result: Array) -> float:
    """TFP measures area on the simplex. Densities here, like Dirichlet's, drop a coordinate."""
    names = [type(part).__name__ for part in parts_of(bijector)]
    is_onto_simplex = "SoftmaxCentered" in names and "Invert" not in names
    return 0.5 * np.log(result.shape[-1]) if is_onto_simplex else 0.0


def to_bijector(f: Callable[[Any], Any], example: Any = 0.0) -> Any:
    """Make a TFP bijector from the forward pass of an invertible function of one array.

    `example` has the shape of one event, as `f` takes it. Any axes in front are a batch. A function
    that can't be inverted raises `NonInvertibleError` at once.

    >>> shifted_exp = to_bijector(lambda x: jnp.exp(x) + 1)
    >>> float(shifted_exp.inverse(2.0))
    0.0
    """
    return _Derived(f, ShapeDtypeStruct(jnp.shape(example), jnp.result_type(example, float)))


class _Derived(tfb.Bijector):  # type: ignore[name-defined]
    def __init__(self, f: Callable[[Any], Any], example: Any) -> None:
        result = jax.eval_shape(f, example)
        if not isinstance(result, ShapeDtypeStruct):
            message = f"to_bijector takes a function that returns one array, but got {result}."
            raise TypeError(message)
        self._f, self._example, self._result = f, example, result
        jax.eval_shape(inverse(f, example), result)
        super().__init__(
            forward_min_event_ndims=example.ndim,
            inverse_min_event_ndims=result.ndim,
            parameters={"f": f, "example": example},
            name="to_bijector",
        )

    def _forward(self, x: PyTree) -> Array:
        return _over_batch(self._f, x, self._example)

    def _inverse(self, y: PyTree) -> Array:
        return _over_batch(inverse(self._f, self._example), y, self._result)

    def _inverse_log_det_jacobian(self, y: PyTree) -> Array:
        return _over_batch(inverse_and_ildj(self._f, self._example), y, self._result)[1]

    def _is_increasing(self) -> Any:
        if (shape := monotonicity(self._f, self._example)) is None:
            raise NotImplementedError("The function isn't monotone over all the reals.")
        return shape.increasing

    def _forward_event_shape(self, shape: Any) -> Any:
        return type(shape)([*shape[: len(shape) - self._example.ndim], *self._result.shape])

    def _inverse_event_shape(self, shape: Any) -> Any:
        return type(shape)([*shape[: len(shape) - self._result.ndim], *self._example.shape])

    def _forward_event_shape_tensor(self, shape: Any) -> np.ndarray:
        return np.array(self._forward_event_shape(list(shape)), np.int32)

    def _inverse_event_shape_tensor(self, shape: Any) -> np.ndarray:
        return np.array(self._inverse_event_shape(list(shape)), np.int32)


def _over_batch(function: Callable[..., PyTree], value: PyTree, event: ShapeDtypeStruct) -> PyTree:
    value = jnp.asarray(value, event.dtype)
    batch = value.shape[: max(value.ndim - event.ndim, 0)]
    if value.shape[len(batch) :] != event.shape:
        message = f"The bijector takes events of shape {event.shape}, but got {value.shape}."
        raise ValueError(message)
    results = jax.vmap(function)(value.reshape(math.prod(batch), *event.shape))
    return jax.tree.map(lambda rows: rows.reshape(batch + rows.shape[1:]), results)
