"""Laws of independent elements that were moved, joined or picked out."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._analysis import move
from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.law import (
    Env,
    FinalRefusal,
    Law,
    Subgraph,
    joint_bounds,
    joint_measure,
    names,
)
from gemsbok.ppl._density.scores import Score, Span, real


class _Moved(Law):
    """Elements of elementwise laws, in another layout. Subclasses say how to go back and forth."""

    how = ""

    def __init__(self, region: Subgraph, node: Node, *parts: Law) -> None:
        super().__init__(region, *parts)
        self.node, self.cell_ndims = node, len(self.shape)
        self.measure, self.bounds = joint_measure(parts), joint_bounds(parts)
        self.is_normal = all(part.is_normal for part in parts)
        self.is_integer = all(part.is_integer for part in parts)
        if all(part.values is not None for part in parts):
            self.values = np.unique(np.concatenate([part.values for part in parts]))  # type: ignore[misc]

    @cached_property
    def has_mass(self) -> bool:  # type: ignore[override]
        return all(part.has_mass for part in self.parts)

    def forth(self, env: Env, arrays: Sequence[Any]) -> Any:
        return self.node.apply(arrays)[0]

    def back(self, env: Env, array: Any, place: int) -> Any:
        raise NotImplementedError

    def _backward(self, env: Env, place: int) -> Callable[[Any], Any]:
        return lambda x: (
            x
            if np.ndim(x) == 0 and self.shape
            else self.back(env, jnp.broadcast_to(x, self.shape), place)
        )

    def _forward(self, env: Env, arrays: Sequence[Any]) -> Any:
        dtype = jnp.result_type(*arrays)
        pairs = zip(arrays, self.parts, strict=True)
        return self.forth(env, [jnp.broadcast_to(x, part.shape).astype(dtype) for x, part in pairs])

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        scores = [
            part.score(env, [self.back(env, ys[0], place)], self._backward(env, place)(slack))
            for place, part in enumerate(self.parts)
        ]
        dims = [score.dims for score in scores]
        is_even = all(isinstance(each, int) and each == dims[0] for each in dims)
        logp = self._forward(env, [score.logp for score in scores])
        return Score(logp, dims[0] if is_even else self._forward(env, dims))

    def mass(self, env: Env, span: Span) -> Any:
        masses = [
            part.mass(env, span.mapped(self._backward(env, place)))
            for place, part in enumerate(self.parts)
        ]
        return self._forward(env, masses)


class Rearranged(_Moved):
    """A reshape, transpose or the like of one law, or a concatenation of several."""

    def back(self, env: Env, array: Any, place: int) -> Any:
        # The transpose of a permutation is its inverse.
        shapes = [part.shape for part in self.parts]
        return _moved_back(lambda *xs: self.forth(env, xs), shapes, place, array)


class Picked(_Moved):
    """Some elements of a law, each at most once. The others integrate to one."""

    how = "unused elements left out"

    def __init__(self, region: Subgraph, node: Node, table: Law) -> None:
        self.result = node.outputs.index(region.outputs[0])
        super().__init__(region, node, table)
        self.table = table
        self.is_static = all(map(region.context.facts.is_static, node.inputs[1:]))
        # Traced indices are tried at zero: what matters is whether they differ by position.
        taken = self.places(lambda value: _static_or_zero(region, value))
        if len(np.unique(taken)) < taken.size or taken.min(initial=0) < 0:
            raise FinalRefusal(
                f"`{node.name}` at {node.location} may take one element of {names([table])} "
                "twice, so some outputs would be fixed by others. Draw one for each output."
            )

    def places(self, index: Callable[[Value], Any]) -> np.ndarray[Any, Any]:
        labels = np.arange(math.prod(self.table.shape), dtype=np.int32).reshape(self.table.shape)
        return move(self.node, [labels, *map(index, self.node.inputs[1:])])[self.result]

    def forth(self, env: Env, arrays: Sequence[Any]) -> Any:
        node = self.node
        if "fill_value" in node.params:
            node = node.copy(node.inputs)
            node.params = {**node.params, "fill_value": 0}
        return node.apply([arrays[0], *(env[value] for value in node.inputs[1:])])[self.result]

    def back(self, env: Env, array: Any, place: int) -> Any:
        # What isn't picked is scored at a filler, with finite gradients, and then dropped.
        undone, taken = (
            _moved_back(lambda x: self.forth(env, [x]), [self.table.shape], 0, each)
            for each in (array, jnp.ones(self.shape))
        )
        return jnp.where(taken == 0, np.asarray(self.table.filler).astype(array.dtype), undone)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        score = super().score(env, ys, slack)
        if self.is_static:
            return score
        # Traced indices may still collide or miss, and then there is no density.
        once = self.forth(env, [self.back(env, jnp.ones(self.shape), 0)]) == 1
        return Score(jnp.where(once, score.logp, np.nan), score.dims)


def _moved_back(
    move: Callable[..., Any], shapes: Sequence[tuple[int, ...]], place: int, array: Any
) -> Any:
    """One operand of a move, from its result. JAX transposes only functions of floats."""
    if jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize > 2:
        # A float holds each half of an integer's digits exactly.
        halves = (_moved_back(move, shapes, place, real(half)) for half in divmod(array, 2**16))
        high, low = (half.astype(array.dtype) for half in halves)
        return high * 2**16 + low
    carrier = real(array)
    types = [jax.ShapeDtypeStruct(shape, carrier.dtype) for shape in shapes]
    return jax.linear_transpose(move, *types)(carrier)[place].astype(array.dtype)


def _static_or_zero(region: Subgraph, value: Value) -> Any:
    facts = region.context.facts
    if facts.is_static(value):
        return np.broadcast_to(facts.static(value), value.shape)  # type: ignore[arg-type]
    if value.node is not None and value.node.name == "concatenate":
        parts = [_static_or_zero(region, part) for part in value.node.inputs]
        return np.concatenate(parts, value.node.params["dimension"])
    return np.zeros(value.shape, value.dtype)


class Completed(Law):
    """A simplex less its first or last element, which the others fix."""

    how = "simplex completed"

    def __init__(self, region: Subgraph, simplex: Law, *, at_end: bool) -> None:
        super().__init__(region, simplex)
        self.at_end, self.cell_ndims, self.bounds = at_end, simplex.cell_ndims, (0.0, 1.0)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        parts = [ys[0], 1 - ys[0].sum(-1, keepdims=True)]
        return self.parts[0].score(env, [jnp.concatenate(parts[:: 1 if self.at_end else -1], -1)])
