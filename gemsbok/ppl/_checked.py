"""TFP's distributions, with their parameters cast and their supports checked."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr.source import Location
from gemsbok._jaxpr.types import is_float
from gemsbok.ppl._families import correction, event_ndims, normal_log_prob, support_of
from gemsbok.ppl._parameters import by_name, cast, check_typed
from gemsbok.ppl._tfp import is_from_tfp, tfb, tfd, with_static_shapes


def checked_log_prob(distribution: Any, value: Any, log_prob: Callable[[Any], Any]) -> Any:
    """`log_prob(value)` inside the support. Outside it is -inf, with a gradient of zero."""
    if not hasattr(distribution.event_shape, "rank"):  # a structure, whose parts check themselves
        return log_prob(value)
    support, dtype = support_of(distribution), distribution.dtype
    value = jnp.asarray(value)
    if jnp.issubdtype(dtype, jnp.floating):
        value = value.astype(dtype)
    ndims = event_ndims(distribution)
    if support.is_everything and value.dtype == dtype:
        return _unchecked(distribution, value, log_prob)
    fixed = jax.lax.stop_gradient(value)
    inside = support.contains(fixed, ndims)
    if is_float(value) and not jnp.issubdtype(dtype, jnp.floating):
        inside &= (fixed == jnp.round(fixed)).all(tuple(range(-ndims, 0)))
    point = jnp.asarray(support.point()).astype(dtype)
    safe = jnp.where(jnp.expand_dims(inside, tuple(range(-ndims, 0))), value.astype(dtype), point)
    outside: Any = -np.inf
    if is_float(value):
        outside = jnp.where(jnp.isnan(fixed).any(tuple(range(-ndims, 0))), np.nan, -np.inf)
    return jnp.where(inside, _unchecked(distribution, safe, log_prob), outside)


def _unchecked(distribution: Any, value: Any, log_prob: Callable[[Any], Any]) -> Any:
    # TFP caches a bijector's results by array, which would leak tracers from one jit to the next.
    value = value if isinstance(value, jax.core.Tracer) else jnp.copy(value)
    result = with_static_shapes(log_prob, value)
    missing = correction(distribution, value) if hasattr(distribution, "tfp_class") else None
    return result if missing is None else result + missing


def log_prob(distribution: Any, value: Any) -> Any:
    """The checked log-density, for a distribution of ours, TFP's or a user's."""
    if hasattr(distribution, "tfp_class") or not isinstance(distribution, tfd.Distribution):
        return distribution.log_prob(value)
    return checked_log_prob(distribution, value, distribution.log_prob)


def log_prob_inside(distribution: Any, value: Any) -> Any:
    """`log_prob`, for a value that is known to lie in the support."""
    if (cls := type(distribution).__dict__.get("tfp_class")) is None:
        return log_prob(distribution, value)
    return _unchecked(distribution, value, lambda x: cls.log_prob(distribution, x))


@functools.cache
def checked_class(cls: Any) -> Any:
    """A subclass of one of TFP's distributions, under the same name."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        check_typed(cls, args, kwargs)
        cls.__init__(self, **prepare(cls, args, kwargs))

    def sample(
        self: Any, sample_shape: Any = (), seed: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if seed is None:
            raise TypeError(
                f"{cls.__name__}.sample at {Location.here()} needs seed=key. In a model, draw "
                "with ppl.sample(name, distribution)."
            )
        with warnings.catch_warnings():
            # Some samplers ask for float64 inside, and JAX would tell a user who can't act on it.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            return cls.sample(self, sample_shape, seed, *args, **kwargs)

    def log_prob(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return checked_log_prob(self, value, lambda x: cls.log_prob(self, x, *args, **kwargs))

    def prob(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return jnp.exp(self.log_prob(value, *args, **kwargs))

    def _log_prob(self: Any, value: Any) -> Any:
        return normal_log_prob(self, value)

    own = [_log_prob] if cls is tfd.Normal else []
    return subclass(cls, "gemsbok.ppl.distributions", __init__, sample, log_prob, prob, *own)


def subclass(cls: Any, module: str, *methods: Callable[..., Any]) -> Any:
    """A subclass of one of TFP's classes with the same name and documentation."""
    members = {"__module__": module, "__doc__": cls.__doc__, "tfp_class": cls}
    for method in methods:
        method.__doc__ = getattr(cls, method.__name__).__doc__
    return type(cls)(cls.__name__, (cls,), members | {m.__name__: m for m in methods})


def prepare(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, with numbers cast and inner distributions checked."""
    parameters = cast(cls, by_name(cls, args, kwargs))
    for name in ("probs", "rate") if cls.__name__ == "Poisson" else ("probs",):
        if isinstance(value := parameters.get(name), jax.core.Tracer):
            # At a probability of 0 or 1, or a rate of 0, TFP's gradient is NaN.
            is_extreme = (value == 0) | ((value == 1) & (name == "probs"))
            parameters[name] = jnp.where(is_extreme, jax.lax.stop_gradient(value), value)
    return {name: adopt(value) for name, value in parameters.items()}


def adopt(value: Any) -> Any:
    """A raw distribution or bijector made anew from cast parameters, where that is possible."""
    if type(value) in (list, tuple):
        return type(value)(map(adopt, value))
    is_bijector = isinstance(value, tfb.Bijector)
    if not (is_bijector or isinstance(value, tfd.Distribution)):
        return value
    cls = public_class(value)
    if cls is None or (not is_bijector and hasattr(value, "tfp_class")):
        return value
    try:
        parameters = constructor_arguments(value)
        return (
            cls(**prepare(cls, (), parameters)) if is_bijector else checked_class(cls)(**parameters)
        )
    except (TypeError, ValueError):  # its parameters aren't its constructor's
        return value


def public_class(value: Any) -> Any:
    """The class in TFP's namespace of which a value is a plain instance, or None."""
    cls = type(value).__dict__.get("tfp_class", type(value))
    module = tfb if isinstance(value, tfb.Bijector) else tfd
    if not is_from_tfp(cls) or isinstance(value, tfd.JointDistribution):
        return None
    public = getattr(module, cls.__name__.lstrip("_"), None)
    return public if public and issubclass(public, cls) else None


def constructor_arguments(value: Any) -> dict[str, Any]:
    """The keywords from which one of TFP's objects was made."""
    parameters = {k: v for k, v in value.parameters.items() if k not in ("parameters", "__class__")}
    return {**parameters.pop("kwargs", {}), **parameters}
