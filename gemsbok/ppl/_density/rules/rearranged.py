"""Laws of independent elements that were moved, joined or picked out."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gemsbok._analysis import JOINS, REARRANGEMENTS, SELECTIONS, move
from gemsbok._jaxpr import Value
from gemsbok.ppl._density.derive import Deriver, Rule, named
from gemsbok.ppl._density.draws.samplers import sampler_name
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import FinalRefusal, Law, LawSupport, Subgraph, names
from gemsbok.ppl._density.observation import Mask, Observation, spread
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._density.rules.orders.gumbel_and_shuffles import FirstShuffled
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span, real


class _Moved(Law):
    """Elements of elementwise laws, in another layout. Subclasses say how to go back and forth."""

    def __init__(self, subgraph: Subgraph, *parts: Law) -> None:
        super().__init__(subgraph, *parts)
        self.node, self.cell_ndims = subgraph.last_node, len(self.shape)
        self.is_normal = all(part.is_normal for part in parts)
        listed = [part.support.values for part in parts if part.support.values is not None]
        values = np.unique(np.concatenate(listed)) if len(listed) == len(parts) else None
        self.support = replace(LawSupport.union(parts), values=values)

    @cached_property
    def has_mass(self) -> bool:
        return all(part.has_mass for part in self.parts)

    def forth(self, env: Env, arrays: Sequence[Array]) -> Array:
        return self.node.apply(arrays)[0]

    @abstractmethod
    def back(self, env: Env, array: Array, place: int) -> Array:
        """The part of an array of the result's shape that came from one of the laws."""

    def _backward(self, env: Env, place: int) -> Callable[..., Array]:
        def back(x: Array) -> Array:
            is_shared = np.ndim(x) == 0 and self.shape
            return x if is_shared else self.back(env, jnp.broadcast_to(x, self.shape), place)

        return back

    def _forward(self, env: Env, arrays: Sequence[Array | int]) -> Array:
        dtype = jnp.result_type(*arrays)
        pairs = zip(arrays, self.parts, strict=True)
        return self.forth(env, [jnp.broadcast_to(x, part.shape).astype(dtype) for x, part in pairs])

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        scores = [
            part.score(env, [self.back(env, ys[0], place)], self._backward(env, place)(slack))
            for place, part in enumerate(self.parts)
        ]
        dims = [score.dims for score in scores]
        is_even = all(isinstance(each, int) and each == dims[0] for each in dims)
        logp = self._forward(env, [score.logp for score in scores])
        return Score(logp, dims[0] if is_even else self._forward(env, dims))

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        founds = []
        for place, own in enumerate(jax.random.split(key, len(self.parts))):
            x, slack = self.back(env, given.ys[0], place), self._backward(env, place)(given.slack)
            seen = self._seen_before(env, given.seen[0], place)
            founds.append(self.parts[place].recover(env, own, Observation([x], [seen], slack)))
        return merged(*founds)

    def _seen_before(self, env: Env, seen: Mask, place: int) -> Mask:
        """The mask of one law's elements that went to where the result was seen."""
        flags, shapes = jnp.asarray(spread(seen, self.shape)), [part.shape for part in self.parts]
        return _moved_back(lambda *xs: self.forth(env, xs), shapes, place, flags)

    def mass(self, env: Env, span: Span) -> Array:
        spans = [span.mapped(self._backward(env, place)) for place in range(len(self.parts))]
        return self._forward(env, [p.mass(env, s) for p, s in zip(self.parts, spans, strict=True)])


class Rearranged(_Moved):
    """A reshape, transpose or the like of one law, or a concatenation of several."""

    def back(self, env: Env, array: Array, place: int) -> Array:
        # The transpose of a permutation is its inverse.
        shapes = [part.shape for part in self.parts]
        return _moved_back(lambda *xs: self.forth(env, xs), shapes, place, array)


class Picked(_Moved):
    """Some elements of a law, each at most once. The others integrate to one."""

    how = "unused elements left out"

    def __init__(self, subgraph: Subgraph, table: Law) -> None:
        super().__init__(subgraph, table)
        node, self.table = self.node, table
        self.result = node.outputs.index(subgraph.outputs[0])
        self.is_static = all(map(subgraph.context.info.is_static, node.inputs[1:]))
        # Traced indices are tried at zero: what matters is whether they differ by position.
        taken = self.places(lambda value: _static_or_zero(subgraph, value))
        if len(np.unique(taken)) < taken.size or taken.min(initial=0) < 0:
            raise FinalRefusal(
                f"`{node.name}` at {node.location} may take one element of {names([table])} "
                "twice, so some outputs would be fixed by others. Draw one for each output."
            )

    def places(self, index: Callable[[Value], ArrayLike]) -> np.ndarray:
        labels = np.arange(math.prod(self.table.shape), dtype=np.int32).reshape(self.table.shape)
        return move(self.node, [labels, *map(index, self.node.inputs[1:])])[self.result]

    def forth(self, env: Env, arrays: Sequence[Array]) -> Array:
        node = self.node
        if "fill_value" in node.params:
            node = node.copy(node.inputs)
            node.params = {**node.params, "fill_value": 0}
        return node.apply([arrays[0], *(env[value] for value in node.inputs[1:])])[self.result]

    def back(self, env: Env, array: Array, place: int) -> Array:
        # What isn't picked is scored at a filler, with finite gradients, and then dropped.
        undo = partial(_moved_back, lambda x: self.forth(env, [x]), [self.table.shape], 0)
        filler = np.asarray(self.table.support.filler).astype(array.dtype)
        return jnp.where(undo(jnp.ones(self.shape)) == 0, filler, undo(array))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        score = super().score(env, ys, slack)
        if self.is_static:
            return score
        # Traced indices may still collide or miss, and then there is no density.
        once = self.forth(env, [self.back(env, jnp.ones(self.shape), 0)]) == 1
        return score.unless(~once)


def _moved_back(
    move: Callable[..., Array], shapes: Sequence[tuple[int, ...]], place: int, array: Array
) -> Array:
    """One operand of a move, from its result. JAX transposes only functions of floats."""
    if jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize > 2:
        # A float holds each half of an integer's digits exactly.
        halves = (_moved_back(move, shapes, place, real(half)) for half in divmod(array, 2**16))
        high, low = (half.astype(array.dtype) for half in halves)
        return high * 2**16 + low
    carrier = real(array)
    types = [jax.ShapeDtypeStruct(shape, carrier.dtype) for shape in shapes]
    return jax.linear_transpose(move, *types)(carrier)[place].astype(array.dtype)


def _static_or_zero(subgraph: Subgraph, value: Value) -> np.ndarray:
    info = subgraph.context.info
    if info.is_static(value):
        return np.broadcast_to(info.static(value), value.shape)  # type: ignore[arg-type]
    if value.node is not None and value.node.name == "concatenate":
        parts = [_static_or_zero(subgraph, part) for part in value.node.inputs]
        return np.concatenate(parts, value.node.params["dimension"])
    return np.zeros(value.shape, value.dtype)


class Completed(Law):
    """A simplex less its first or last element, which the others fix."""

    how = "simplex completed"
    support = LawSupport(bounds=(0.0, 1.0))

    def __init__(self, subgraph: Subgraph, simplex: Law, *, at_end: bool) -> None:
        super().__init__(subgraph, simplex)
        self.at_end, self.cell_ndims = at_end, simplex.cell_ndims

    def _completed(self, y: Array) -> Array:
        parts = [y, 1 - y.sum(-1, keepdims=True)]
        return jnp.concatenate(parts[:: 1 if self.at_end else -1], -1)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.parts[0].score(env, [self._completed(ys[0])])

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        whole = Observation([self._completed(given.ys[0])], [self.seen_cells(given)])
        return self.parts[0].recover(env, key, whole)


def _joined(subgraph: Subgraph, deriver: Deriver, *, with_constants: bool = False) -> Law | None:
    inputs = subgraph.last_node.inputs
    is_allowed = with_constants or all(map(subgraph.is_random, inputs))
    if not (is_allowed and subgraph.are_independent(inputs)):
        return None
    parts = [deriver.law_of(subgraph, value) for value in inputs]
    return Rearranged(subgraph, *parts) if all(part.is_elementwise for part in parts) else None


def law_with_constants(subgraph: Subgraph, array: Value, deriver: Deriver) -> Law:
    """The law of an array that is picked from. Unlike a result, it may hold constants."""
    is_joined = subgraph.producers[array].name in JOINS
    table = _joined(subgraph.behind([array]), deriver, with_constants=True) if is_joined else None
    return table or deriver.law_of(subgraph, array)


def _rearranged(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    return None if subgraph.operand is None else _joined(subgraph, deriver)


def _picked(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    node, shape = subgraph.last_node, subgraph.outputs[0].shape
    array, *indices = node.inputs
    if any(map(subgraph.is_random, indices)):
        return None
    table = law_with_constants(subgraph, array, deriver)
    if table.is_elementwise:
        return Picked(subgraph, table)
    if not isinstance(table, Drawn) or node.name != "slice" or shape[:-1] != table.shape[:-1]:
        return None
    if table.manifold == "simplex" and shape[-1] == table.shape[-1] - 1:
        return Completed(subgraph, table, at_end=node.params["start_indices"][-1] == 0)
    is_shuffle = sampler_name(table.operation) == "permutation"
    return FirstShuffled(subgraph, table) if is_shuffle else None


JOINED = Rule(_joined, ends_in=named(*JOINS))
REARRANGED = Rule(_rearranged, ends_in=named(*REARRANGEMENTS))
PICKED = Rule(_picked, ends_in=named(*SELECTIONS))
