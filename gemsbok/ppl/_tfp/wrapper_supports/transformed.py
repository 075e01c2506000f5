"""The support of a TransformedDistribution: the image of its base's support."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok.ppl._tfp import bijector_parts
from gemsbok.ppl._tfp.load import Bijector, Distribution, tfb
from gemsbok.ppl._tfp.support import Measure, Support
from gemsbok.ppl._tfp.support_table import is_structure, reached, sampled, support_of
from gemsbok.ppl._tfp.wrapper_supports.assemble import joint_measure
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, over_events, per_event


def _transformed(d: Distribution) -> Support:
    inner, bijector = d.distribution, d.bijector
    base = support_of(inner)
    first = bijector_parts.steps_of(bijector)[:1]
    if base.static_bounds()[0] < 0 and first and bijector_parts.folds(first[0]):
        raise folding_error(bijector)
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
    if (base.is_plain and size == inner.event_shape.num_elements()) or fills_its_space(d, base):
        return reached(d, bijector, Support(example=example, shape="image"))
    return reached(d, bijector, Support(example=example, shape="other", free_at=free_at))


def fills_its_space(d: Distribution, base: Support) -> bool:
    """Whether a bijector takes a surface to just as many elements as it has dimensions."""
    if base.free is None or is_structure(d):
        return False
    free = np.broadcast_to(base.free, tuple(d.distribution.event_shape))
    return bool(free.sum() == d.event_shape.num_elements())


def _event_shapes(d: Distribution) -> list[Any]:
    return jax.tree.leaves(d.event_shape, is_leaf=lambda x: hasattr(x, "rank"))


def folding_error(bijector: Bijector) -> NotImplementedError:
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
        x, _ = preimage(d, base, y)
        return bijector_parts.moved_like(d.bijector, x, base.counted(x))

    def nearest(y: Array) -> Array:
        return bijector_parts.forward(d.bijector, _nearest_preimage(d, base, y)[1])

    return replace(sampled(d, measure), nearest=nearest, free_at=free_at if is_mixed else None)


def _nearest_preimage(d: Distribution, base: Support, y: Array) -> tuple[Array, Array]:
    x = bijector_parts.inverse(d.bijector, y)
    return x, jax.tree.map(lambda near, x: near.astype(x.dtype), base.snapped(x), x)


def preimage(d: Distribution, base: Support, y: Array) -> tuple[Array, Array]:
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


RULES = {"TransformedDistribution": _transformed}
