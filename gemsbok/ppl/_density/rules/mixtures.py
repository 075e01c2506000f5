"""Laws that are one of several: by a known choice, by a hidden one, or by the draw's own size."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from gemsbok._jaxpr import Location, Value, ancestors, is_inexact, select
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.law import (
    MOST_TERMS,
    Constant,
    Env,
    Law,
    RandomNode,
    Subgraph,
    joint_bounds,
    joint_measure,
    names,
    too_many,
)
from gemsbok.ppl._density.rounding import own_rounding
from gemsbok.ppl._density.scores import (
    Score,
    Span,
    for_each,
    joined,
    log_sum,
    marginalise,
    signed,
    stacked,
)
from gemsbok.ppl._tfp.support import Measure


class _OneOf(Law):
    """What alternatives have in common."""

    def __init__(
        self, region: Subgraph, parts: Sequence[Law], cell_ndims: int | None = None
    ) -> None:
        super().__init__(region, *parts)
        fewest = min(part.cell_ndims for part in parts)
        self.cell_ndims = fewest if cell_ndims is None else cell_ndims
        self.measure, self.bounds = joint_measure(parts), joint_bounds(parts)
        self.is_integer = all(part.is_integer for part in parts)
        is_plain = self.measure is not Measure.MIXED and all(part.free is True for part in parts)
        self.free = True if is_plain or self.is_elementwise else None

    @cached_property
    def has_mass(self) -> bool:  # type: ignore[override]
        return self.is_elementwise and all(part.has_mass for part in self.parts)


class Chosen(_OneOf):
    """The alternative that a known index names, cell by cell. An index past the last gives NaN."""

    how = "branch taken"

    def __init__(self, region: Subgraph, parts: Sequence[Law], index: Callable[[Env], Any]) -> None:
        super().__init__(region, parts)
        self.index = index

    def _pick(self, env: Env, arrays: Sequence[Any]) -> Any:
        index, picked = jnp.asarray(self.index(env)).astype(int), np.nan
        for number, array in reversed(list(enumerate(arrays))):
            array = jnp.broadcast_to(array, self.shape[: self.cell_ndims])
            picked = select(index == number, array, picked)
        return picked

    def _score_of(self, part: Law, env: Env, ys: Sequence[Any], slack: Any) -> Score:
        root = part
        while root.parts:
            root = root.parts[0]
        is_inflated = any(
            isinstance(each, Constant) and each.bounds == (0, 0) for each in self.parts
        )
        if (
            is_inflated
            and part.is_elementwise
            and part.measure is Measure.CONTINUOUS
            and root.bounds[0] == 0
        ):
            # Its density at zero may be infinite, with a NaN gradient, and the mass there wins.
            return part.score(env, [jnp.where(ys[0] == 0, 0.5, ys[0])], slack).only(ys[0] != 0)
        return part.score(env, ys, slack)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        scores = [
            self._score_of(part, env, ys, slack).reduced(self.cell_ndims) for part in self.parts
        ]
        dims = stacked(scores).dims
        if not isinstance(dims, int):
            dims = jnp.nan_to_num(self._pick(env, list(dims))).astype(int)
        return Score(self._pick(env, [score.logp for score in scores]), dims)

    def mass(self, env: Env, span: Span) -> Any:
        return self._pick(env, [part.mass(env, span) for part in self.parts])


class Mixture(_OneOf):
    """A finite draw summed out: cell by cell where each cell sees only its own."""

    def __init__(self, region: Subgraph, hidden: Law, rest: Law) -> None:
        (self.z,) = hidden.outputs
        super().__init__(region, [rest], shared_ndims(self.z, hidden.cell_ndims, rest))
        self.hidden, self.rest = hidden, rest
        self.how = f"{', '.join(hidden.story())} summed out"
        assert hidden.values is not None
        together = math.prod(self.z.shape[self.cell_ndims : hidden.cell_ndims])
        self.count = len(hidden.values) ** min(together, 1024)
        if self.cost > MOST_TERMS:
            advice = (
                "Let each element of it bear only on its own part of the result, or use a scan."
            )
            raise too_many(f"Summing out {names([hidden])}", self.cost, MOST_TERMS, advice)
        rows = np.array(list(itertools.product(hidden.values, repeat=together)))
        self.table = rows.reshape(self.count, *self.z.shape[self.cell_ndims :]).astype(self.z.dtype)
        if self.measure is Measure.DISCRETE or not rest.draws:
            self.free = True

    @property
    def cost(self) -> int:
        return self.count * self.rest.cost

    def _for_each(self, env: Env, function: Callable[[Env], Score]) -> Score:
        """The function's score for each value of the hidden draw, times its probability."""

        def one(row: Any) -> Score:
            z = jnp.broadcast_to(row, self.z.shape)
            weight = self.hidden.score(env.with_(), [z])
            return joined([weight, function(env.with_([self.z], [z]))], self.cell_ndims)

        return for_each(one, self.table)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        return marginalise(self._for_each(env, lambda given: self.rest.score(given, ys, slack)))

    def mass(self, env: Env, span: Span) -> Any:
        def given_z(given: Env) -> Score:
            return Score(jnp.broadcast_to(self.rest.mass(given, span), self.shape), 0)

        return log_sum(self._for_each(env, given_z).logp)


def shared_ndims(z: Value, cell_ndims: int, rest: Law) -> int:
    """How many leading axes a hidden draw's cells share with those of what depends on it."""
    steps = [*ancestors(rest.inputs, [z]), RandomNode(rest, Location.here())]
    most = min(cell_ndims, rest.cell_ndims)
    mixed = (
        axis for axis in range(most) if not arrives(follow(steps, {z: axis}), rest.outputs, axis)
    )
    return next(mixed, most)


class Restricted(Law):
    """A law, less its mass outside some spans. It doesn't add up to one."""

    how = ""

    def __init__(
        self, base: Law, spans: Callable[[Env], list[Span]], bounds: tuple[float, float]
    ) -> None:
        super().__init__(base.region, base)
        self.inputs, self.base, self.spans = base.inputs, base, spans
        self.cell_ndims, self.measure, self.has_mass = base.cell_ndims, base.measure, base.has_mass
        self.bounds, self.is_integer = bounds, base.is_integer

    @property
    def draws(self) -> list[Any]:
        return self.base.draws

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        y, score = signed(ys[0]), self.base.score(env, ys, slack)
        if self.is_integer and is_inexact(y):
            y = jnp.round(y)
        is_inside = functools.reduce(operator.or_, (s.contains(y) for s in self.spans(env)))
        if self.is_integer or self.measure is Measure.CONTINUOUS or not is_inexact(y):
            return score.only(is_inside)
        # An atom within rounding of an end is on the side where the program's floats put it.
        window = Span(y, y).loosened(slack + own_rounding(y))
        is_near = functools.reduce(
            operator.or_,
            (window.contains(end) for s in self.spans(env) for end in s[:2] if end is not None),
        )
        has_mass = lax.stop_gradient(self.mass(env, window)) > -np.inf
        return score.only(jnp.where(is_near & (score.dims == 0), has_mass, is_inside))

    def mass(self, env: Env, span: Span) -> Any:
        masses = [self.base.mass(env, span & own) for own in self.spans(env)]
        return masses[0] if len(masses) == 1 else log_sum(masses)

    def axis_of(self, value: Value, axis: int) -> int | None:
        return self.base.axis_of(value, axis)


class Piecewise(_OneOf):
    """A `where` on the draw's own size. Each piece is a law restricted to one side."""

    how = "pieces added"

    def __init__(self, region: Subgraph, pieces: Sequence[Law], sides: Sequence[Law]) -> None:
        super().__init__(region, pieces)
        self.sides = sides

    def _weights(self, env: Env) -> list[Any]:
        # A piece that ignores the draw takes all the mass of its side.
        pairs = zip(self.parts, self.sides, strict=True)
        return [0.0 if piece.draws else side.mass(env, Span()) for piece, side in pairs]

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        pairs = zip(self.parts, self._weights(env), strict=True)
        return marginalise(
            stacked([piece.score(env, ys, slack).plus(weight) for piece, weight in pairs])
        )

    def mass(self, env: Env, span: Span) -> Any:
        pairs = zip(self.parts, self._weights(env), strict=True)
        return log_sum([piece.mass(env, span) + weight for piece, weight in pairs])

    def story(self) -> list[str]:
        return list(dict.fromkeys([*self.sides[0].story(), *super().story()]))
