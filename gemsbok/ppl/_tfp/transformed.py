"""The support and the density of a TransformedDistribution.

Its support is the image of its base's, and its Jacobian counts only the base's dimensions.
"""

import functools
import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._tfp import bijector_parts
from gemsbok.ppl._tfp.load import Bijector, Distribution, tfb
from gemsbok.ppl._tfp.support import Measure, Support
from gemsbok.ppl._tfp.support_table import event_ndims, is_structure, reached, sampled, support_of
from gemsbok.ppl._tfp.wrapper_supports.assemble import joint_measure
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, over_events, per_event, wraps


def support(d: Distribution) -> Support:
    inner, bijector = d.distribution, d.bijector
    base = support_of(inner)
    first = bijector_parts.steps_of(bijector)[:1]
    if base.static_bounds()[0] < 0 and first and bijector_parts.folds(first[0]):
        raise _folding_error(bijector)
    if base.has_atoms:
        return _transformed_atoms(d, base)
    if is_structure(d) or is_structure(inner):
        sizes = (sum(shape.num_elements() for shape in _event_shapes(x)) for x in (d, inner))
        is_plain = base.is_plain and len(set(sizes)) == 1
        return sampled(d, base.measure, "image" if is_plain else "other")

    def example() -> Array:
        return bijector.forward(in_full(inner, base.point()).astype(inner.dtype))

    def free_at(y: Array) -> Array | np.ndarray:
        # The base's dimension is kept. Which elements are marked for it makes no difference.
        count = per_event(inner, base.counted(bijector_parts.inverse(bijector, y)))
        return np.arange(size).reshape(tuple(d.event_shape)) < over_events(d, count)

    size = d.event_shape.num_elements()
    if (base.is_plain and size == inner.event_shape.num_elements()) or _fills_its_space(d, base):
        return reached(d, bijector, Support(example=example, shape="image"))
    return reached(d, bijector, Support(example=example, shape="other", free_at=free_at))


def _fills_its_space(d: Distribution, base: Support) -> bool:
    """Whether a bijector takes a surface to just as many elements as it has dimensions."""
    if base.free is None or is_structure(d):
        return False
    free = np.broadcast_to(base.free, tuple(d.distribution.event_shape))
    return bool(free.sum() == d.event_shape.num_elements())


def _event_shapes(d: Distribution) -> list[Any]:
    return jax.tree.leaves(d.event_shape, is_leaf=lambda x: hasattr(x, "rank"))


def _folding_error(bijector: Bijector) -> NotImplementedError:
    return NotImplementedError(
        f"{bijector.name} isn't one-to-one on negative numbers, where TFP would miss their "
        "mass. Write it as a simulator, whose density is derived."
    )


def _transformed_atoms(d: Distribution, base: Support) -> Support:
    measure = joint_measure([base])
    if (is_mixed := measure is Measure.MIXED) and not bijector_parts.keeps_elements_apart(
        d.bijector
    ):
        raise NotImplementedError(
            f"{d.bijector.name} blends elements of {d.distribution.name} that have point masses "
            "with elements that have a density, and the result has no agreed density. Transform "
            "the elements one by one."
        )

    def free_at(y: Array) -> Array:
        x, _ = _preimage(d, base, y)
        return bijector_parts.moved_like(d.bijector, x, base.counted(x))

    def nearest(y: Array) -> Array:
        return bijector_parts.forward(d.bijector, _nearest_preimage(d, base, y)[1])

    return replace(sampled(d, measure), nearest=nearest, free_at=free_at if is_mixed else None)


def _nearest_preimage(d: Distribution, base: Support, y: Array) -> tuple[Array, Array]:
    x = bijector_parts.inverse(d.bijector, y)
    return x, jax.tree.map(lambda near, x: near.astype(x.dtype), base.snapped(x), x)


def _preimage(d: Distribution, base: Support, y: Array) -> tuple[Array, Array]:
    """The base's value behind a transformed one, and which elements of `y` it gives again.

    The inverse rounds, and may miss a point mass. So the nearest one is sent forward, and is taken
    if it gives `y`, as far as two compilations of the forward map agree.
    """
    x, near = _nearest_preimage(d, base, y)
    fixed = jax.lax.stop_gradient(bijector_parts.floats(near))
    again, reach = bijector_parts.jvp(d.bijector, fixed, jax.tree.map(jnp.abs, fixed))

    def is_close(y: Array, again: Array, reach: Array) -> Array:
        size = jnp.abs(again) + jnp.abs(jnp.nan_to_num(reach, posinf=0, neginf=0))
        slack = 4 * jnp.finfo(again.dtype).eps * size
        return (y == again) | (jnp.isfinite(again) & (jnp.abs(y - again) <= slack))

    fits = jax.lax.stop_gradient(jax.tree.map(is_close, y, again, reach))
    if base.measure is Measure.DISCRETE:
        return near, fits
    from_y = tfb.Invert(d.bijector)
    return jax.tree.map(jnp.where, bijector_parts.moved_like(from_y, y, fits), near, x), fits


def log_prob(d: Distribution, y: Array) -> Array:
    base = support_of(d.distribution)
    if base.has_atoms:
        terms = _with_atoms(d, base, in_full(d, y))
    elif base.is_plain:
        terms = d.tfp_class._log_prob(d, y)
    else:
        terms = _from_a_surface(d, base, y)
    is_one_to_one = _is_one_to_one(d, base)
    return terms if is_one_to_one is True else jnp.where(is_one_to_one, terms, np.nan)


def _is_one_to_one(d: Distribution, base: Support) -> Array | bool:
    """Whether no negative number reaches a later step that would square it."""
    steps = bijector_parts.steps_of(d.bijector)
    last = max((i for i, step in enumerate(steps) if bijector_parts.folds(step)), default=0)
    if not last:  # the first step is checked with the support
        return True
    is_safe: Array | bool = True
    ends = bijector_parts.ends_of(base, d.dtype)
    with jax.ensure_compile_time_eval():
        for step, later in itertools.pairwise(steps[: last + 1]):
            if step.name not in bijector_parts.MONOTONE | {"Reciprocal"}:
                raise _folding_error(d.bijector)
            ends = step.image(*ends)
            is_safe &= (ends[0] >= 0).all() if bijector_parts.folds(later) else True
    if not isinstance(is_safe, jax.core.Tracer) and not is_safe:
        raise _folding_error(d.bijector)
    return is_safe


def _total(d: Distribution, arrays: PyTree) -> Array:
    """The sum over each event, of arrays that are shaped like a distribution's value."""
    if not is_structure(d):
        return arrays.sum(tuple(range(-event_ndims(d), 0)))
    sums = jax.tree.map(lambda x, shape: x.sum(tuple(range(-len(shape), 0))), arrays, d.event_shape)
    return functools.reduce(jnp.add, jax.tree.leaves(sums))


def _log_slopes(d: Distribution, x: Array, counted: Array) -> Array:
    """The log-det of a bijector that keeps elements apart, over the counted elements of x."""
    x = bijector_parts.floats(x)
    _, slopes = bijector_parts.jvp(d.bijector, x, jax.tree.map(jnp.ones_like, x))
    marks = bijector_parts.moved_like(d.bijector, x, counted)
    logs = jax.tree.map(lambda s, mark: jnp.log(jnp.abs(jnp.where(mark, s, 1))), slopes, marks)
    return _total(d, logs)


def _with_atoms(d: Distribution, base: Support, y: Array) -> Array:
    x, fits = _preimage(d, base, y)
    terms = d.distribution.log_prob(x)
    if base.measure is not Measure.DISCRETE:
        return terms - _log_slopes(d, x, base.counted(x))
    return jnp.where(_total(d, jax.tree.map(jnp.logical_not, fits)) == 0, terms, -np.inf)


def _from_a_surface(d: Distribution, base: Support, y: Array) -> Array:
    """TFP knows the surface of a few families, and forgets it under any wrapper."""
    inner = root = d.distribution
    if _fills_its_space(d, base):
        return _by_jacobian(d, base, in_full(d, y))
    while wraps(root, "TransformedDistribution") and not _knows_its_surface(root):
        root = root.distribution
    steps = bijector_parts.steps_of(d.bijector)
    is_rigid = all(s.name == "Shift" or bijector_parts.only_moves(s.bijector) for s in steps)
    if _knows_its_surface(root) or is_rigid:
        return d.tfp_class._log_prob(d, y)
    is_scalar = not is_structure(d) and d.bijector._is_scalar
    if is_scalar and base.free is not None:
        x = bijector_parts.inverse(d.bijector, in_full(d, y))
        return inner.log_prob(x) - _log_slopes(d, x, base.counted(x))
    if is_scalar or base.shape not in ("other", "covariance", "covariance_cholesky"):
        raise NotImplementedError(
            f"{inner.name} lies on a surface, and TFP would take the Jacobian of "
            f"{d.bijector.name} across it too. Score the draw itself, and transform it afterwards."
        )
    return d.tfp_class._log_prob(d, y)


def _knows_its_surface(d: Distribution) -> bool:
    return hasattr(d, "_experimental_tangent_space")


def _by_jacobian(d: Distribution, base: Support, y: Array) -> Array:
    """From the coordinates that the base's density is in, to as many unconstrained ones."""
    inner, event = d.distribution, tuple(d.event_shape)
    batch = y.shape[: y.ndim - len(event)]
    x, push = jax.linearize(lambda y: bijector_parts.inverse(d.bijector, y), y)
    places = np.flatnonzero(np.broadcast_to(base.free, tuple(inner.event_shape)))

    def column(unit: Array) -> Array:
        return push(jnp.broadcast_to(unit.reshape(event), y.shape)).reshape(*batch, -1)[..., places]

    jacobian = jax.vmap(column, out_axes=-1)(jnp.eye(len(places), dtype=y.dtype))
    return inner.log_prob(x) + jnp.linalg.slogdet(jacobian)[1]
