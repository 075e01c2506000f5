"""The law of one draw from a distribution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr import Node, Value, is_inexact
from gemsbok.effects._internal import EffectCall
from gemsbok.ppl._density import tails
from gemsbok.ppl._density.draws.samplers import sampler_name
from gemsbok.ppl._density.law import Context, Env, FinalRefusal, Law, Subgraph
from gemsbok.ppl._density.scores import Score, Span, rounding, total
from gemsbok.ppl._tfp.corrections.samplers import off_the_pole
from gemsbok.ppl._tfp.distributions import log_prob, public_class
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.support import Measure, Support
from gemsbok.ppl._tfp.support_table import event_ndims, is_structure, support_of
from gemsbok.ppl._tfp.wrapper_supports import per_event, repeated_axes, wraps

_MOST_ENUMERATED = 256
# Each `where` on a draw's own size scores it twice or more, so nesting them multiplies.
_MOST_USES = 512
_SYMMETRIC = {"cauchy", "laplace", "logistic", "normal", "t"}


class Drawn(Law):
    """A distribution, in each lane of the vmaps that were around the draw."""

    def __init__(self, context: Context, node: Node) -> None:
        super().__init__(Subgraph(context, [], node.outputs))
        self.call: EffectCall = node.params["call"]
        self.operation: Any = self.call.operation
        if self.operation.plates and set(self.operation.plates) - {
            n.axis_name for n in self.call.lanes
        }:
            raise NotImplementedError(
                f"{self.operation} is in a plate over an axis outside the program. Name the "
                "draws and use joint_log_prob, or apply plate to the whole program."
            )
        self.inputs = list(self.call.split(node.inputs)[0][1:])
        self.how, self.uses = self.operation.source.label, 0
        self.is_symmetric = sampler_name(self.operation) in _SYMMETRIC
        self.lanes = [lanes for lanes in self.call.lanes if lanes.batched_out[0]]
        self.static = [
            _constant_parameter(context, v, self.lane_ndims(i)) for i, v in enumerate(self.inputs)
        ]
        context.probe(self.inputs, lambda env: self.per_lane(env, self._inspect))
        if self.measure is not Measure.CONTINUOUS:
            context.discrete.update(self.outputs)

    def _inspect(self, distribution: Any) -> None:
        part, axes = _innermost(distribution)
        support, is_array = support_of(part), not is_structure(part)
        self.cell_ndims = len(self.shape) - event_ndims(part) if is_array else len(self.lanes)
        self.batch_axes = [a for a in range(self.cell_ndims) if a - len(self.shape) not in axes]
        self.measure, self.is_integer = support.measure, support.is_integer
        self.bounds, self.manifold = support.static_bounds(), support.shape
        self.has_atoms, self.has_own_atoms = support.has_atoms, support.nearest is not None
        if support.ignored is not None:  # some elements may hold anything, and take no Jacobian
            self.bounds, self.is_integer = Law.bounds, False
            self.measure = Measure.MIXED if self.measure is Measure.CONTINUOUS else self.measure
        if support.values is not None or self.is_elementwise:
            self.values = support.finite_values()
        is_solid = support.is_plain or self.measure is Measure.DISCRETE
        if not is_solid and not self.is_elementwise:
            self.free = support.free if self.measure is Measure.CONTINUOUS else None
        self.dims = _fixed_dims(support, self.outputs, self.cell_ndims)
        self.uses_tails = self.is_elementwise and tails.has_tails(part)
        self.uses_tails &= self.measure is Measure.CONTINUOUS or self.is_integer
        if self.values is not None and len(self.values) <= _MOST_ENUMERATED:
            self.uses_tails = False
        self.has_mass = self.uses_tails or (self.is_elementwise and self.values is not None)
        self.is_normal = _standardised(distribution) is not None

    @property
    def draws(self) -> list[Any]:
        return [self.operation]

    def lane_ndims(self, place: int) -> int:
        return sum(lanes.batched_in[place + 1] for lanes in self.call.lanes)

    def per_lane(self, env: Env, function: Callable[..., Any], *arrays: Any) -> Any:
        """`function(distribution, *arrays)`, where each array has the lanes' axes in front."""
        self.uses += 1
        if self.uses > _MOST_USES:
            raise FinalRefusal(
                f"{self.operation} goes through so many nested comparisons that its "
                f"density would be evaluated more than {_MOST_USES} times, which is the limit. "
                "Nest fewer of them, or merge them into one jnp.clip or jnp.digitize."
            )
        params = [
            env[v] if s is None else None for v, s in zip(self.inputs, self.static, strict=True)
        ]

        def one_lane(params: Any, arrays: Any) -> Any:
            given = [s if p is None else p for p, s in zip(params, self.static, strict=True)]
            return function(self.operation.source.compact(given), *arrays)

        for lanes in reversed(self.lanes):
            in_axes = [0 if batched else None for batched in lanes.batched_in[1:]], 0
            one_lane = jax.vmap(one_lane, in_axes, axis_size=lanes.size)
        return one_lane(params, arrays)

    def per_cell(self, env: Env, function: Callable[..., Any], ys: Sequence[Any]) -> Any:
        """`function(distribution, value)`, for the distribution inside any Independent or Sample.

        The result has the value's first axes, so each repeat of that distribution is a cell.
        """
        own = self.shape[len(self.lanes) :]

        def one_lane(distribution: Any, *leaves: Any) -> Any:
            if is_structure(distribution):
                return function(distribution, self.operation.source.skeleton.combine(leaves))
            part, axes = _innermost(distribution)
            if not axes:
                return function(part, leaves[0])
            places, front = [len(own) + axis for axis in axes], range(len(axes))

            def moved(x: Any) -> Any:
                return jnp.moveaxis(jnp.broadcast_to(x, own), places, front)

            result = function(part, jax.tree.map(moved, leaves[0]))
            return jnp.moveaxis(result, front, places) if jnp.ndim(result) else result

        return self.per_lane(env, one_lane, *ys)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        if self.has_atoms:
            nearest = zip(ys, self._nearest(env, ys), strict=True)
            ys = [self._snapped(y, near, slack if len(ys) == 1 else 0.0) for y, near in nearest]
        cells = self.shape[: self.cell_ndims]

        def terms(d: Any, value: Any) -> Any:
            if is_structure(d):
                return log_prob(d, value).sum()
            return _for_each_event(d, value, log_prob(d, off_the_pole(d, value)))

        def dims(d: Any, value: Any) -> Any:
            marks = support_of(d).counted(value)
            if is_structure(d):
                return total(jnp.sum(each) for each in jax.tree.leaves(marks))
            return _for_each_event(d, value, per_event(d, marks.astype(int)))

        logp = self._spread(self.per_cell(env, terms, ys), cells)
        if self.dims is not None:
            return Score(logp, self.dims)
        return Score(logp, self._spread(self.per_cell(env, dims, ys), cells))

    def _spread(self, array: Any, shape: tuple[int, ...]) -> Any:
        """An array with the lanes' axes in front, and others that broadcast from the right."""
        first = len(self.lanes)
        missing = tuple(range(first, first + len(shape) - jnp.ndim(array)))
        return jnp.broadcast_to(jnp.expand_dims(array, missing) if first else array, shape)

    def _nearest(self, env: Env, ys: Sequence[Any]) -> list[Any]:
        """The points with mass that are nearest to the values."""
        if not self.has_own_atoms:
            return [jnp.round(y) if self.is_integer and is_inexact(y) else y for y in ys]
        return jax.tree.leaves(self.per_cell(env, lambda d, y: support_of(d).snapped(y), ys))

    def _snapped(self, y: Any, nearest: Any, slack: Any) -> Any:
        """The nearest point that may have mass, if only rounding keeps the value from it."""
        if not jnp.issubdtype(jnp.result_type(y), jnp.floating):
            return y
        return jnp.where(jnp.abs(y - nearest) <= jnp.minimum(slack + rounding(y), 0.25), nearest, y)

    def mass(self, env: Env, span: Span) -> Any:
        if not self.uses_tails:
            return super().mass(env, span)
        full = Span(
            *(part if part is None else jnp.broadcast_to(part, self.shape) for part in span)
        )
        return self._spread(
            self.per_cell(env, tails.log_mass, [full if self.lanes else span]), self.shape
        )

    def from_noise(self, env: Env, noise: Callable[[tuple[int, ...]], Any]) -> list[Any]:
        def one_lane(distribution: Any, standard: Any) -> Any:
            return _standardised(distribution)(standard)  # type: ignore[misc]

        return [self.per_lane(env, one_lane, noise(self.shape)).astype(self.outputs[0].dtype)]

    def axis_of(self, value: Value, axis: int) -> int | None:
        ranks = self.operation.source.recipe.event_ranks()
        found = set()
        for place in (i for i, each in enumerate(self.inputs) if each is value):
            own = [i for i, lanes in enumerate(self.lanes) if lanes.batched_in[place + 1]]
            if axis < len(own):
                found.add(own[axis])
            elif ranks is None or axis >= len(value.shape) - ranks[place]:
                return None
            else:  # parameters broadcast from the right of the batch
                found.add(self.batch_axes[axis - (len(value.shape) - ranks[place])])
        cell = found.pop() if len(found) == 1 else self.cell_ndims
        return cell if cell < self.cell_ndims and self.shape[cell] == value.shape[axis] else None


def _constant_parameter(context: Context, value: Value, lane_ndims: int) -> Any:
    """A small constant parameter for one lane, so that the support is known before it runs."""
    if value.size > 1024 or not context.facts.is_static(value):
        return None
    number = context.facts.static(value)
    if not isinstance(number, np.ndarray) or math.prod(number.shape[:lane_ndims]) != 1:
        return None
    return np.broadcast_to(number, value.shape)[(0,) * lane_ndims]


def _standardised(d: Any) -> Callable[[Any], Any] | None:
    """For a normal distribution, the map from standard noise to its values."""
    name = type(d).__name__.lstrip("_")
    if name == "Normal":
        return lambda noise: d.loc + d.scale * noise
    if isinstance(d, tfd.MultivariateNormalLinearOperator):
        return lambda noise: d.mean() + d.scale.matvec(noise)
    is_regrouped = name == "Independent" or (name == "Sample" and d.batch_shape.rank == 0)
    return _standardised(d.distribution) if is_regrouped else None


def _innermost(d: Any) -> tuple[Any, tuple[int, ...]]:
    """The distribution inside any Independent or Sample, and the axes, from the end, of repeats."""
    is_product = public_class(d) in (tfd.Independent, tfd.Sample) and not is_structure(d)
    if not is_product:
        return d, ()
    part, axes = _innermost(d.distribution)
    if not wraps(d, "Sample"):
        return part, axes
    return part, (*repeated_axes(d), *axes)


def _fixed_dims(support: Support, outputs: Sequence[Value], cell_ndims: int) -> int | None:
    """How many continuous dimensions a cell has, unless that depends on its value."""
    if support.measure is Measure.DISCRETE:
        return 0
    if support.free_at is not None or support.ignored is not None:
        return None
    cells = (np.broadcast_to(0, value.shape[cell_ndims:]) for value in outputs)
    return sum(int(support.counted(cell).sum()) for cell in cells)


def _for_each_event(d: Any, value: Any, array: Any) -> Any:
    events = jnp.shape(value)[: max(jnp.ndim(value) - event_ndims(d), 0)]
    return jnp.broadcast_to(array, np.broadcast_shapes(events, jnp.shape(array)))
