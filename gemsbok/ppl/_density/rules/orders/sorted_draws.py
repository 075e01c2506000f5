"""Order statistics: independent continuous draws, sorted, or some of those in order."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from gemsbok._analysis import (
    CUMULATIVE,
    JOINS,
    REARRANGEMENTS,
    REDUCTIONS,
    SELECTIONS,
    StaticInfo,
    batch_axes,
    is_elementwise,
    move,
)
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Node, Value, ancestors
from gemsbok.ppl._density.derive import Deriver, Rule, named, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, RandomNode, Subgraph, names
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.recovery import Found, pick
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.scores import Score, for_each, marginalise
from gemsbok.ppl._density.spans import Span
from gemsbok.ppl._tfp.log_arithmetic import times_log

_MOST_UNLIKE = 6
_MOVES = SELECTIONS | REARRANGEMENTS
# These do the same to each slice along an axis that they keep apart.
_TREAT_ALIKE = {*REARRANGEMENTS, *JOINS, *REDUCTIONS, *CUMULATIVE, "slice", "unstack"}


class _Rows(NamedTuple):
    """All the draws of each row in order, along the last axis. Only some of them were seen."""

    values: Array
    seen: Array | np.ndarray
    sign: int  # -1 if the order is descending


class Ordered(Law):
    """The draws of `base` that have those `ranks` along an axis, where rank 0 is the smallest.

    The n draws can come in n! orders. Each value that is seen brings its density, and k unseen
    ones between two of those bring the mass between them to the power k, over k!. So a rank that
    isn't returned and an entry that is missing are left out in the same way.

    The result has the other axes of the base, in order. The ranks run along its axis `place`,
    which is None if there is one rank and it has no axis.
    """

    how = "order statistics"

    def __init__(
        self, subgraph: Subgraph, base: Law, axis: int, ranks: np.ndarray, place: int | None
    ) -> None:
        super().__init__(subgraph, base)
        self.base, self.axis, self.ranks, self.place = base, axis, ranks, place
        self.count, self.support = base.shape[axis], LawSupport(bounds=base.support.bounds)
        self.cell_ndims = len(self.shape) if place is None or len(ranks) == 1 else place
        self.sign = -1 if ranks[0] > ranks[-1] else 1
        self.positions = ranks if self.sign > 0 else self.count - 1 - ranks
        self.is_in_order = bool((np.diff(self.positions) > 0).all())

    def _ranks_last(self, array: Array | np.ndarray) -> Array:
        return array[..., None] if self.place is None else jnp.moveaxis(array, self.place, -1)  # type: ignore[return-value]

    def _as_result(self, rows: Array) -> Array:
        is_all = len(self.ranks) == self.count and self.is_in_order
        taken = rows if is_all else rows[..., self.positions]
        return taken[..., 0] if self.place is None else jnp.moveaxis(taken, -1, self.place)

    def _rows(self, given: Observation) -> _Rows:
        y = self._ranks_last(given.ys[0].astype(self.outputs[0].dtype))
        seen = self._ranks_last(spread(given.seen[0], self.shape))
        if len(self.ranks) < self.count or not self.is_in_order:
            shape = (*y.shape[:-1], self.count)
            y, seen = (jnp.zeros(shape, x.dtype).at[..., self.positions].set(x) for x in (y, seen))
        return _Rows(jnp.where(seen, y, self.support.filler), seen, self.sign)

    def _as_drawn(self, rows: Array) -> Array:
        return jnp.moveaxis(rows, -1, self.axis)

    def _span(self, start: Array, stop: Array | None) -> Span:
        """The values that come after the start, and before the stop."""
        first, last = self._as_drawn(start), None if stop is None else self._as_drawn(stop)
        return Span(first, last) if self.sign > 0 else Span(last, first)

    def _mass(self, env: Env, start: Array, stop: Array | None = None) -> Array:
        masses = jnp.broadcast_to(self.base.mass(env, self._span(start, stop)), self.base.shape)
        return jnp.moveaxis(masses, self.axis, -1)

    def _densities(self, env: Env, values: Array) -> Array:
        score = self.base.score(env, [self._as_drawn(values)]).spread(self.base.shape)
        return jnp.moveaxis(score.logp, self.axis, -1)

    def _terms(self, env: Env, rows: _Rows) -> Array:
        """The log-density of each value that was seen, given those that were seen before it."""
        (earlier, last), places = _last_seen(rows), jnp.arange(self.count)
        left, skipped = self.count - 1 - earlier, jnp.where(rows.seen, places - 1 - earlier, 0)
        later = jnp.where(rows.seen, self.count - 1 - places, 0)
        orders = gammaln(left + 1.0) - gammaln(skipped + 1.0) - gammaln(later + 1.0)
        beyond_last = self._mass(env, last)
        is_possible = (rows.sign * rows.values >= rows.sign * last) & (beyond_last > -np.inf)
        terms = orders.astype(rows.values.dtype) + self._densities(env, rows.values)
        terms += times_log(skipped, self._mass(env, last, rows.values))
        terms += times_log(later, self._mass(env, rows.values))
        terms -= left * jnp.where(is_possible, beyond_last, 0)
        return jnp.where(rows.seen, jnp.where(is_possible, terms, -np.inf), 0)

    def _row_totals(self, env: Env, rows: _Rows, is_all: bool) -> Array:
        """The sum of the terms, without the masses that cancel in it."""
        densities = self._densities(env, rows.values)
        if is_all:
            is_sorted = (rows.sign * jnp.diff(rows.values) >= 0).all(-1)
            return jnp.where(is_sorted, math.lgamma(self.count + 1) + densities.sum(-1), -np.inf)
        (earlier, last), following = _last_seen(rows), _next_value(rows)
        in_gap = self._mass(env, last, jnp.where(rows.seen, rows.values, following))
        # The k unseen draws of a gap each bring its mass, and one factor of k!.
        in_gap -= jnp.log(jnp.arange(self.count) - earlier).astype(in_gap.dtype)
        is_sorted = (~rows.seen | (rows.sign * rows.values >= rows.sign * last)).all(-1)
        total = math.lgamma(self.count + 1) + jnp.where(rows.seen, densities, in_gap).sum(-1)
        return jnp.where(is_sorted, total, -np.inf)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self._scored(env, Observation.of(ys))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        if not self.base.has_mass:
            raise self.gap_refusal()
        return self._scored(env, given)

    def _scored(self, env: Env, given: Observation) -> Score:
        rows = self._rows(given)
        totals = self._row_totals(env, rows, given.is_whole and len(self.ranks) == self.count)
        dims = len(self.ranks) if given.is_whole else jnp.sum(rows.seen, -1)
        if len(self.ranks) == 1:
            return Score(totals.reshape(self.shape), 1)
        score = Score(totals, dims).reduced(self.cell_ndims)
        has_terms = self.base.has_mass and self.is_in_order
        return replace(score, terms=self._as_result(self._terms(env, rows)) if has_terms else None)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        """Draw each unseen value within its gap, and then shuffle each row."""
        rows, (first, second, third) = self._rows(given), jax.random.split(key, 3)
        x = self._as_drawn(rows.values)
        if len(self.ranks) < self.count or not given.keeps_whole(self.cell_ndims):
            gaps = self._span(_last_seen(rows)[1], _next_value(rows))
            x = jnp.where(
                self._as_drawn(jnp.asarray(rows.seen)), x, self.base.draw_within(env, first, [gaps])
            )
        x = jax.random.permutation(second, x, self.axis, independent=True)
        is_any = jnp.broadcast_to(jnp.any(rows.seen, -1, keepdims=True), rows.values.shape)
        seen = None if given.is_whole else self._as_drawn(is_any)
        return self.base.recover(env, third, Observation([x], [seen]))


class Permuted(Law):
    """A few unlike draws, sorted. Each order that they may have come in is a term."""

    how = "orders added"

    def __init__(self, subgraph: Subgraph, base: Law, axis: int) -> None:
        super().__init__(subgraph, base)
        self.base, self.axis, self.cell_ndims = base, axis, axis
        self.orders = np.array(list(itertools.permutations(range(base.shape[axis]))))
        self.support, self.cost = (
            LawSupport(bounds=base.support.bounds),
            len(self.orders) * base.cost,
        )

    def _by_order(self, env: Env, y: Array) -> Score:
        def one(order: Array) -> Score:
            score = self.base.score(env.with_(), [jnp.take(y, order, self.axis)]).spread(self.shape)
            return Score(score.logp.sum(self.axis), len(order))

        return for_each(one, self.orders)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        is_sorted = (jnp.diff(ys[0], axis=self.axis) >= 0).all(self.axis)
        return marginalise(self._by_order(env, ys[0])).only(is_sorted).reduced(self.cell_ndims)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        (y,), (first, second) = given.ys, jax.random.split(key)
        orders = jnp.asarray(self.orders)[pick(first, self._by_order(env, y))]
        x = jnp.take_along_axis(y, jnp.moveaxis(orders, -1, self.axis), self.axis)
        return self.base.recover(env, second, Observation([x], [self.seen_cells(given)]))


def _last_seen(rows: _Rows) -> tuple[Array, Array]:
    """For each place, the last earlier one that was seen and its value. Or -1, and an infinity."""
    marks = jnp.where(rows.seen, jnp.arange(rows.values.shape[-1]), -1)
    shifted = jnp.concatenate([jnp.full_like(marks[..., :1], -1), marks[..., :-1]], -1)
    earlier = lax.cummax(shifted, shifted.ndim - 1)
    values = jnp.take_along_axis(rows.values, jnp.maximum(earlier, 0), -1)
    return earlier, jnp.where(earlier < 0, -rows.sign * np.inf, values)


def _next_value(rows: _Rows) -> Array:
    """For each place, the next value that was seen, or an infinity."""
    return _last_seen(_Rows(rows.values[..., ::-1], rows.seen[..., ::-1], -rows.sign))[1][..., ::-1]


def _are_alike(law: Law, axis: int) -> bool:
    """Whether an elementwise law's elements along an axis have one density.

    That is so if, given one number for all of them, nothing in their score varies along the axis.
    """

    def repeats(node: Node) -> list[Value]:
        return node.inputs if node.name == "broadcast_in_dim" or is_elementwise(node) else []

    # A parameter that was only broadcast is given as it was before, so that this shows.
    opened = [node for node in ancestors(law.inputs, through=repeats) if repeats(node)]
    read = dict.fromkeys([*law.inputs, *(value for node in opened for value in node.inputs)])
    sources = [value for value in read if value.node not in opened]

    def traced(env: Env) -> Graph:
        def score(y: Array) -> Array:
            return law.score(env, [jnp.broadcast_to(y, law.shape)]).spread(law.shape).logp

        point = jax.ShapeDtypeStruct((), law.outputs[0].dtype)
        return Graph.of(jax.make_jaxpr(score)(point), lambda _: True).pruned()

    graph = law.subgraph.context.probe(sources, traced)
    return axis in _even_axes(graph)[graph.outputs[0]]


def _even_axes(graph: Graph) -> dict[Value, set[int]]:
    """For each value, the axes along which it is sure not to vary."""
    even: dict[Value, set[int]] = {}
    info = StaticInfo()

    def of_source(value: Value) -> set[int]:
        axes, array = range(len(value.shape)), info.static(value)
        if not isinstance(array, np.ndarray):
            return {axis for axis in axes if value.shape[axis] == 1}
        return {axis for axis in axes if (array == array.take([0], axis)).all()}

    def keeps_even(node: Node, place: int, axis: int) -> bool:
        value = node.inputs[place]
        along = [own for own, new in batch_axes(node, place).items() if new == axis]
        if node.name == "broadcast_in_dim":
            along = [i for i, new in enumerate(node.params["broadcast_dimensions"]) if new == axis]
        elif is_elementwise(node) or node.name == "stop_gradient":
            along = [axis] if value.shape else []
        elif not along or node.name not in _TREAT_ALIKE:
            return False
        return even[value].issuperset(along)

    for node in graph.nodes:
        even.update((v, of_source(v)) for v in node.inputs if v not in even)
        for value in node.outputs:
            places = range(len(node.inputs))
            even[value] = {
                axis
                for axis, length in enumerate(value.shape)
                if length == 1 or (places and all(keeps_even(node, i, axis) for i in places))
            }
    return {value: even.get(value, set()) for value in graph.outputs}


def _sorts(node: Node, subgraph: Subgraph) -> bool:
    return node.name in ("sort", "top_k") and len(node.inputs) == 1


def _sorted(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node, (result,) = subgraph.last_node, subgraph.outputs
    if result is not node.outputs[0] or not result.size:
        return None
    base = deriver.law_of(subgraph, node.inputs[0])
    axis = node.params.get("dimension", node.params.get("axis", -1)) % len(result.shape)
    are_independent = base.is_elementwise and not base.has_atoms
    if not (are_independent and _are_alike(base, axis)):
        if are_independent and node.name == "sort" and base.shape[axis] <= _MOST_UNLIKE:
            return Permuted(subgraph, base, axis)
        raise NoDensityError(
            f"`{node.name}` at {node.location} puts {names([base])} in order, which has a known "
            "density only for independent draws of one continuous law, or for all of up to "
            f"{_MOST_UNLIKE} unlike ones. Give each parameter as one number for all of them, or "
            "return the values before they are sorted."
        )
    ranks = np.arange(base.shape[axis])
    ranks = ranks if node.name == "sort" else ranks[::-1][: result.shape[axis]]
    return _ordered(subgraph, base, axis, ranks, axis)


def _ordered(subgraph: Subgraph, base: Law, axis: int, ranks: np.ndarray, place: int | None) -> Law:
    if len(ranks) < base.shape[axis]:
        with_mass(base, subgraph.last_node)
    return Ordered(subgraph, base, axis, ranks, place)


def _is_sorted(subgraph: Subgraph, value: Value) -> bool:
    step = subgraph.producers.get(value)
    if isinstance(step, Node) and step.name in _MOVES:
        return _is_sorted(subgraph, step.inputs[0])
    if isinstance(step, RandomNode):
        return isinstance(step.law, Ordered)
    return step is not None and _sorts(step, subgraph)


def _some_ranks(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    """Some elements of a sorted array, or all of them in another order."""
    node, (result,), info = subgraph.last_node, subgraph.outputs, subgraph.context.info
    array, *indices = node.inputs
    if not (_is_sorted(subgraph, array) and all(map(info.is_static, indices)) and result.size):
        return None
    law = deriver.law_of(subgraph, array)
    if not isinstance(law, Ordered) or law.place is None:
        return None
    # Each element's place goes through the node. Every row must stay, and keep the same ranks.
    places = np.arange(array.size, dtype=np.int32).reshape(array.shape)
    given = [np.broadcast_to(info.static(value), value.shape) for value in indices]
    taken = move(node, [places, *given])[node.outputs.index(result)]
    rows = np.moveaxis(places, law.place, -1)
    for place in [None] if taken.ndim < places.ndim else range(taken.ndim):
        new = taken[..., None] if place is None else np.moveaxis(taken, place, -1)
        if new.shape[:-1] == rows.shape[:-1] and (new >= 0).all():
            picks = np.unravel_index(new[(0,) * (new.ndim - 1)], array.shape)[law.place]
            if np.array_equal(new, rows[..., picks]) and len(np.unique(picks)) == len(picks):
                return _ordered(subgraph, law.base, law.axis, law.ranks[picks], place)
    return None


SORTED = Rule(_sorted, ends_in=_sorts, is_lossy=True)
SOME_RANKS = Rule(_some_ranks, ends_in=named(*_MOVES))
