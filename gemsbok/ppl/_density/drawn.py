"""The law of one draw from a distribution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr.graph import Node, Value
from gemsbok.effects._call import Call
from gemsbok.ppl._checked import log_prob
from gemsbok.ppl._density import tails
from gemsbok.ppl._density.law import Context, Env, Law, Region
from gemsbok.ppl._density.samplers import sampler_name
from gemsbok.ppl._density.scores import Score, Span, rounding
from gemsbok.ppl._families import event_ndims, support_of
from gemsbok.ppl._support import Measure
from gemsbok.ppl._tfp import tfd

_MOST_ENUMERATED = 256
_SYMMETRIC = {"cauchy", "laplace", "logistic", "normal", "t"}


class Drawn(Law):
    """A distribution, in each lane of the vmaps that were around the draw."""

    def __init__(self, context: Context, node: Node) -> None:
        super().__init__(Region(context, [], node.outputs))
        self.call: Call = node.params["call"]
        self.operation: Any = self.call.operation
        if self.operation.plates and set(self.operation.plates) - {
            n.axis_name for n in self.call.lanes
        }:
            raise NotImplementedError(
                f"{self.operation} is in a plate over an axis outside the program. Name the "
                "draws and use joint_log_prob, or apply plate to the whole program."
            )
        self.inputs = list(self.call.split(node.inputs)[0][1:])
        self.how = self.operation.source.label
        self.is_symmetric = sampler_name(self.operation) in _SYMMETRIC
        self.lanes = [lanes for lanes in self.call.lanes if lanes.batched_out[0]]
        self.static = [
            _constant_parameter(context, v, self.lane_ndims(i)) for i, v in enumerate(self.inputs)
        ]
        context.probe(self.inputs, lambda env: self.per_lane(env, self._inspect))
        if self.measure is not Measure.CONTINUOUS:
            context.discrete.update(self.outputs)

    def _inspect(self, distribution: Any) -> None:
        support = support_of(distribution)
        is_array = hasattr(distribution.event_shape, "rank")
        out_ndims = len(self.shape)
        self.cell_ndims = out_ndims - event_ndims(distribution) if is_array else len(self.lanes)
        self.measure, self.is_whole, self.manifold = (
            support.measure,
            support.is_whole,
            support.shape,
        )
        self.bounds = support.static_bounds()
        self.regrouped = _regrouped_ndims(distribution)
        if support.values is not None or self.is_elementwise:
            self.values = support.finite_values()
        if support.shape not in (None, "image") and self.measure is not Measure.DISCRETE:
            self.free = support.free
        self.uses_tails = self.is_elementwise and tails.has_tails(distribution)
        self.uses_tails &= self.measure is Measure.CONTINUOUS or self.is_whole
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

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        if self.measure is not Measure.CONTINUOUS and len(ys) == 1:
            ys = [self._snapped(ys[0], slack)]
        cells = self.shape[len(self.lanes) : self.cell_ndims]

        def one_lane(distribution: Any, *leaves: Any) -> Any:
            terms = log_prob(distribution, self.operation.source.skeleton.fill(leaves))
            return (
                jnp.broadcast_to(terms, cells)
                if hasattr(distribution.event_shape, "rank")
                else terms.sum()
            )

        logp = self.per_lane(env, one_lane, *ys)
        if self.measure is Measure.MIXED:
            return Score(logp, self._dims_where_mixed(env, ys))
        free = np.broadcast_to(
            True if self.free is None else self.free, self.shape[self.cell_ndims :]
        )
        return Score(logp, int(free.sum()) if self.measure is Measure.CONTINUOUS else 0)

    def _dims_where_mixed(self, env: Env, ys: Sequence[Any]) -> Any:
        def is_continuous(d: Any, y: Any) -> Any:
            return (y != d.inflated_loc).astype(int)

        if self.is_elementwise and self.how == "Inflated":
            return self.per_lane(env, is_continuous, ys[0])
        return sum(math.prod(value.shape[self.cell_ndims :]) for value in self.outputs)

    def _snapped(self, y: Any, slack: Any) -> Any:
        """The nearest point that may have mass, if only rounding keeps the value from it."""
        if not jnp.issubdtype(jnp.result_type(y), jnp.floating):
            return y
        nearest = jnp.round(y)
        if self.values is not None and not self.is_whole and self.is_elementwise:
            atoms = jnp.asarray(self.values, y.dtype)
            nearest = atoms[jnp.abs(y[..., None] - atoms).argmin(-1)]
        return jnp.where(jnp.abs(y - nearest) <= jnp.minimum(slack + rounding(y), 0.25), nearest, y)

    def mass(self, env: Env, span: Span) -> Any:
        if not self.uses_tails:
            return super().mass(env, span)
        full = Span(
            *(part if part is None else jnp.broadcast_to(part, self.shape) for part in span)
        )
        return jnp.broadcast_to(
            self.per_lane(env, tails.log_mass, full if self.lanes else span), self.shape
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
                found.add(
                    axis + self.cell_ndims + self.regrouped - (len(value.shape) - ranks[place])
                )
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


def _regrouped_ndims(d: Any) -> int:
    """How many of the parameters' batch axes Independent has made part of the event."""
    if not isinstance(d, tfd.Independent):
        return 0
    return len(d.event_shape) - len(d.distribution.event_shape) + _regrouped_ndims(d.distribution)
