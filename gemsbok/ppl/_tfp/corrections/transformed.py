"""The density of a TransformedDistribution, and the inverses of bijectors that TFP gets wrong.

The Jacobian counts only the dimensions that the base has.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._tfp import bijector_parts
from gemsbok.ppl._tfp.load import Bijector, Distribution
from gemsbok.ppl._tfp.log_arithmetic import log, log_complement, log_sum
from gemsbok.ppl._tfp.support import Measure, Support
from gemsbok.ppl._tfp.support_table import event_ndims, is_structure, support_of
from gemsbok.ppl._tfp.wrapper_supports.axes import in_full, wraps
from gemsbok.ppl._tfp.wrapper_supports.transformed import fills_its_space, folding_error, preimage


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
                raise folding_error(d.bijector)
            ends = step.image(*ends)
            is_safe &= (ends[0] >= 0).all() if bijector_parts.folds(later) else True
    if not isinstance(is_safe, jax.core.Tracer) and not is_safe:
        raise folding_error(d.bijector)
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
    x, fits = preimage(d, base, y)
    terms = d.distribution.log_prob(x)
    if base.measure is not Measure.DISCRETE:
        return terms - _log_slopes(d, x, base.counted(x))
    return jnp.where(_total(d, jax.tree.map(jnp.logical_not, fits)) == 0, terms, -np.inf)


def _from_a_surface(d: Distribution, base: Support, y: Array) -> Array:
    """TFP knows the surface of a few families, and forgets it under any wrapper."""
    inner = root = d.distribution
    if fills_its_space(d, base):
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


def _softfloor(bijector: Bijector, y: Array) -> Array:
    """The inverse. The forward map ends by adding an offset, which TFP takes off `x`, not `y`."""
    half_width = 0.5 / bijector.temperature
    bottom, top = log_sigmoid(-half_width), log_sigmoid(half_width)
    steps = jnp.floor(y - jnp.exp(bottom))
    fraction = y - jnp.exp(bottom) - steps
    # Within a step, the map is a sigmoid that is stretched to run from 0 to 1.
    risen, rest = log(fraction), log_complement(fraction)
    logit = log_sum([rest + bottom, risen + top]) - log_sum([rest + top, risen + bottom])
    return steps + 1 + bijector.temperature * logit


INVERSES: dict[str, Callable[[Bijector, Array], Array]] = {"Softfloor": _softfloor}
