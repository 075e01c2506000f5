"""Maps from unconstrained coordinates onto each kind of support, with their log-determinants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid

from gemsbok.ppl._checked import log_prob, log_prob_inside
from gemsbok.ppl._families import support_of
from gemsbok.ppl._support import Measure, Support
from gemsbok.ppl._tfp import tfd

Shape = tuple[int, ...]


class NoChartError(Exception):
    """A value can't be reached from unconstrained coordinates. The message says why."""


@dataclass(frozen=True)
class Chart:
    """Unconstrained coordinates for a random value."""

    shape: Shape  # of the coordinates
    place: Callable[[Any], tuple[Any, Any]]  # to the value, and the coordinates' log-density
    locate: Callable[[Any], Any]  # from a value; not finite outside the support
    draw: Callable[[Any], Any]  # from a key, as the prior would
    is_reparameterised: bool = False  # a value that is drawn has the right derivative


def chart_of(d: Any, shape: Shape) -> Chart:
    """A chart for values of that shape: the distribution's own, perhaps behind more axes."""
    support = support_of(d)
    if support.measure is not Measure.CONTINUOUS:
        raise NoChartError("its distribution isn't continuous")
    is_box = support.shape is None and support.condition is None
    if not is_box and support.shape not in _MAPS:
        if isinstance(d, tfd.Independent | tfd.BatchBroadcast):
            return chart_of(d.distribution, shape)
        if isinstance(d, tfd.Sample):
            return _repeated(d, shape)
        if isinstance(d, tfd.TransformedDistribution):
            return _transformed(d, shape)
    if is_box:
        mapping = box(support, shape)
    elif support.shape in _MAPS:
        mapping = _MAPS[support.shape](shape)
    else:
        mapping = _by_bijector(d, shape)

    def sample(key: Any) -> Any:
        own = (*d.batch_shape, *d.event_shape)
        if own == shape:
            return d.sample(seed=key)
        return tfd.BatchBroadcast(d, to_shape=shape[: len(shape) - len(d.event_shape)]).sample(
            seed=key
        )

    # Rounding can put a point on a bound, but never beyond it.
    score = log_prob_inside if is_box and not support.is_open else log_prob
    return scored(mapping, lambda x: score(d, x), sample)


@dataclass(frozen=True)
class Map:
    """A smooth map onto a set. Summed, the log-det turns a density there into one here."""

    shape: Shape
    forward: Callable[[Any], tuple[Any, Any]]
    inverse: Callable[[Any], Any]
    spread: Callable[[Any, Any], Any] | None = None  # draws coordinates that the value ignores


def scored(mapping: Map, density: Callable[[Any], Any], sample: Callable[[Any], Any]) -> Chart:
    def place(u: Any) -> tuple[Any, Any]:
        x, log_det = mapping.forward(u)
        return x, jnp.sum(density(x)) + jnp.sum(log_det)

    def draw(key: Any) -> Any:
        if mapping.spread is None:
            return mapping.inverse(sample(key))
        first, second = jax.random.split(key)
        return mapping.spread(second, mapping.inverse(sample(first)))

    return Chart(mapping.shape, place, mapping.inverse, draw)


def box(support: Support, shape: Shape) -> Map:
    """Onto elementwise bounds, which may be traced, and infinite in places."""
    has_low, low = _bound(support.low)
    has_high, high = _bound(support.high)

    def by_case(both: Any, above: Any, below: Any, free: Any) -> Any:
        return _pick(
            has_low, lambda: _pick(has_high, both, above), lambda: _pick(has_high, below, free)
        )

    def width() -> Any:
        return _pick(has_low & has_high, lambda: high - low, lambda: 1.0)

    def forward(u: Any) -> tuple[Any, Any]:
        def gap() -> Any:  # a case that isn't chosen must not overflow, or gradients go NaN
            return jnp.exp(_pick(has_low ^ has_high, lambda: u, lambda: 0.0))

        x = by_case(
            lambda: low + width() * jax.nn.sigmoid(u),
            lambda: low + gap(),
            lambda: high - gap(),
            lambda: u,
        )
        log_det = by_case(
            lambda: jnp.log(width()) + 2 * log_sigmoid(u) - u,
            lambda: u,
            lambda: u,
            lambda: jnp.zeros_like(u),
        )
        return x, log_det

    def inverse(x: Any) -> Any:
        return by_case(
            lambda: jnp.log(x - low) - jnp.log(high - x),
            lambda: jnp.log(x - low),
            lambda: jnp.log(high - x),
            lambda: x,
        )

    return Map(shape, forward, inverse)


def _bound(bound: Any) -> tuple[Any, Any]:
    """Where a bound is finite, and the bound with zeros elsewhere."""
    if bound is None:
        return False, 0.0
    if isinstance(bound, jax.core.Tracer):
        return jnp.isfinite(bound), jnp.where(jnp.isfinite(bound), bound, 0)
    finite = np.isfinite(np.asarray(bound))
    if finite.all():
        return True, bound
    return (finite, np.where(finite, bound, 0)) if finite.any() else (False, 0.0)


def _pick(test: Any, chosen: Callable[[], Any], other: Callable[[], Any]) -> Any:
    if isinstance(test, bool):
        return chosen() if test else other()
    return jnp.where(test, chosen(), other())


def _pad(x: Any, before: int, after: int) -> Any:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


def _simplex(shape: Shape) -> Map:
    """Stick breaking, which makes a Dirichlet's coordinates independent."""
    offsets = np.log(np.arange(shape[-1] - 1, 0, -1))

    def forward(u: Any) -> tuple[Any, Any]:
        z = u - offsets.astype(u.dtype)
        log_x = _pad(log_sigmoid(z), 0, 1) + _pad(jnp.cumsum(log_sigmoid(-z), -1), 1, 0)
        return jnp.exp(log_x), log_x

    def inverse(x: Any) -> Any:
        rest = jnp.cumsum(x[..., ::-1], -1)[..., ::-1]
        u = jnp.log(x[..., :-1]) - jnp.log(rest[..., 1:]) + offsets.astype(x.dtype)
        return jnp.where(jnp.abs(rest[..., :1] - 1) < 1e-4, u, jnp.nan)

    return Map((*shape[:-1], shape[-1] - 1), forward, inverse)


def _sphere(shape: Shape) -> Map:
    """A direction. Its length gets a log-normal density, which keeps it off the origin."""
    sd = 0.25

    def forward(u: Any) -> tuple[Any, Any]:
        log_r = 0.5 * jnp.log(jnp.sum(u * u, -1, keepdims=True))
        return u * jnp.exp(-log_r), jax.scipy.stats.norm.logpdf(log_r, 0, sd) - shape[-1] * log_r

    def spread(key: Any, u: Any) -> Any:
        return u * jnp.exp(sd * jax.random.normal(key, (*shape[:-1], 1), u.dtype))

    return Map(shape, forward, lambda x: x, spread)


def _lower(u: Any, size: int, diagonal: int) -> Any:
    rows, columns = np.tril_indices(size, diagonal)
    return jnp.zeros((*u.shape[:-1], size, size), u.dtype).at[..., rows, columns].set(u)


def _correlation_cholesky(shape: Shape) -> Map:
    """Each coordinate is the inverse tanh of a partial correlation."""
    size = shape[-1]
    below, eye = np.tri(size, k=-1, dtype=bool), np.eye(size, dtype=bool)

    def forward(u: Any) -> tuple[Any, Any]:
        full = _lower(u, size, -1)
        shrink = jnp.where(below, np.log(4).item() + 2 * (log_sigmoid(2 * full) - full), 0)
        log_left = 0.5 * (jnp.cumsum(shrink, -1) - shrink)
        factor = jnp.where(eye, 1, jnp.tanh(full)) * jnp.exp(log_left)
        return factor, jnp.where(below, shrink + log_left, 0)

    def inverse(factor: Any) -> Any:
        left = jnp.cumsum(factor[..., ::-1] ** 2, -1)[..., ::-1]
        rows, columns = np.tril_indices(size, -1)
        return jnp.arctanh(factor[..., rows, columns] / jnp.sqrt(left[..., rows, columns]))

    return Map((*shape[:-2], size * (size - 1) // 2), forward, inverse)


def _covariance_cholesky(shape: Shape) -> Map:
    """Each row is scaled by its diagonal element, so that the variables' units don't matter."""
    size = shape[-1]
    eye = np.eye(size, dtype=bool)

    def forward(u: Any) -> tuple[Any, Any]:
        full = _lower(u, size, 0)
        logs = jnp.linalg.diagonal(full)
        factor = jnp.where(eye, 1, full) * jnp.exp(logs)[..., None]
        return factor, logs * jnp.arange(1, size + 1)

    def inverse(factor: Any) -> Any:
        diagonal = jnp.linalg.diagonal(factor)[..., None]
        return jnp.where(eye, jnp.log(diagonal), factor / diagonal)[..., *np.tril_indices(size)]

    return Map((*shape[:-2], size * (size + 1) // 2), forward, inverse)


def _squared(of_factor: Map, size: int, is_correlation: bool) -> Map:
    """From a map onto Cholesky factors, one onto the matrices."""

    def forward(u: Any) -> tuple[Any, Any]:
        factor, log_det = of_factor.forward(u)
        logs = jnp.log(jnp.linalg.diagonal(factor))
        powers = size - jnp.arange(size) - is_correlation
        extra = logs * powers + (not is_correlation) * np.log(2).item()
        return factor @ factor.mT, jnp.sum(log_det) + jnp.sum(extra)

    return Map(of_factor.shape, forward, lambda x: of_factor.inverse(jnp.linalg.cholesky(x)))


_MAPS: dict[str | None, Callable[[Shape], Map]] = {
    "simplex": _simplex,
    "sphere": _sphere,
    "correlation_cholesky": _correlation_cholesky,
    "covariance_cholesky": _covariance_cholesky,
    "correlation": lambda shape: _squared(_correlation_cholesky(shape), shape[-1], True),
    "covariance": lambda shape: _squared(_covariance_cholesky(shape), shape[-1], False),
}


def _transformed(d: Any, shape: Shape) -> Chart:
    """The base's coordinates and density: no inverse is computed, and no Jacobian is needed."""
    batch = shape[: len(shape) - len(d.event_shape)]
    base = chart_of(d.distribution, (*batch, *d.distribution.event_shape))

    def place(u: Any) -> tuple[Any, Any]:
        x, density = base.place(u)
        return d.bijector.forward(x), density

    def locate(y: Any) -> Any:
        x = d.bijector.inverse(jnp.copy(y))
        return base.locate(x[-1] if isinstance(x, tuple) else x)

    return Chart(base.shape, place, locate, base.draw)


def _repeated(d: Any, shape: Shape) -> Chart:
    """Sample puts its axes behind the batch's. They must be in front to broadcast."""
    first = len(shape) - len(d.event_shape)
    axes = tuple(range(first, len(shape) - len(d.distribution.event_shape)))
    front = tuple(range(len(axes)))
    moved = (*(shape[i] for i in axes), *(n for i, n in enumerate(shape) if i not in axes))
    base = chart_of(d.distribution, moved)

    def place(u: Any) -> tuple[Any, Any]:
        x, density = base.place(u)
        return jnp.moveaxis(x, front, axes), density

    return Chart(base.shape, place, lambda x: base.locate(jnp.moveaxis(x, axes, front)), base.draw)


def _by_bijector(d: Any, shape: Shape) -> Map:
    if support_of(d).shape == "log_simplex":
        raise NoChartError("it lies on the log of a simplex. Draw the simplex, and take its log")
    try:
        bijector = d.experimental_default_event_space_bijector()
    except (AttributeError, NotImplementedError):
        bijector = None
    if bijector is None:  # its own density rules out what lies outside
        return box(Support(), shape)
    event = tuple(bijector.inverse_event_shape(d.event_shape))

    def forward(u: Any) -> tuple[Any, Any]:
        log_det = bijector.forward_log_det_jacobian(u, len(event))
        return bijector.forward(u), jnp.broadcast_to(log_det, u.shape[: u.ndim - len(event)])

    free = (*shape[: len(shape) - len(d.event_shape)], *event)
    return Map(free, forward, lambda x: bijector.inverse(jnp.copy(x)))
