"""Tell, before a program runs, whether the terms of a sum have the same parameter."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache

import jax
import numpy as np
from jax import Array

from gemsbok._analysis import COPIES, StaticInfo, batch_axes, is_elementwise, is_pure
from gemsbok._jaxpr import Graph, Value, ancestors, is_inexact
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Subgraph
from gemsbok.ppl._density.rules.compounds.summands import Summand

_MOST_NODES = 256


def are_all_equal(
    subgraph: Subgraph, parameters: Callable[[Env], list[Array]], summands: Sequence[Summand]
) -> bool | None:
    """Whether each element of a sum has one value of a parameter. None if only a run can tell."""

    def traced(env: Env) -> Graph:
        return Graph.of(jax.make_jaxpr(lambda: parameters(env))(), lambda _: True).pruned()

    graph = subgraph.context.probe(dict.fromkeys(map(_unadapted, subgraph.inputs)), traced)
    info, pairs = StaticInfo(), list(zip(graph.outputs, summands, strict=True))
    if all(map(info.is_static, graph.outputs)):
        arrays = [(np.asarray(info.static(value)), summand.axes) for value, summand in pairs]
        ends = np.broadcast_arrays(
            *(end(x, axes) for x, axes in arrays for end in (np.min, np.max))
        )
        tolerance = 4 * np.finfo(ends[0].dtype).eps
        return all(np.allclose(end, ends[0], rtol=tolerance, atol=0) for end in ends)
    if len({_traced_sources(value, info) for value in graph.outputs}) > 1:
        return False  # they could agree only by chance, and other rules may do better than NaN
    if len(graph.nodes) > _MOST_NODES:
        return None

    @cache
    def varying(value: Value) -> frozenset[int]:
        """The axes along which a value wasn't merely broadcast."""
        node, shape = value.node, value.shape
        if info.is_static(value):
            array = np.asarray(info.static(value))
            return frozenset(a for a in range(array.ndim) if (array != array.take([0], a)).any())
        if node and is_elementwise(node):
            return frozenset().union(*map(varying, node.inputs))
        if node and node.name in ("broadcast_in_dim", "transpose", *COPIES):
            return frozenset(batch_axes(node, 0)[axis] for axis in varying(node.inputs[0]))
        return frozenset(axis for axis, length in enumerate(shape) if length > 1)

    @cache
    def expression(value: Value) -> Hashable:
        """Equal for two values that are computed alike, but for the broadcasting of scalars."""
        node = value.node
        if info.is_static(value) and not varying(value):
            return np.asarray(info.static(value)).flat[0].item()
        if node is None or not is_pure(node) or len(node.outputs) > 1:
            return value
        if _unadapted(value) is not value and not varying(value):
            return expression(node.inputs[0])
        return node.primitive, repr(node.params), *map(expression, node.inputs)

    if any(varying(value) & set(summand.axes) for value, summand in pairs):
        return None
    # Two arrays that are computed alike agree only if they are laid out alike too.
    kinds = {(expression(value), each.axes if varying(value) else ()) for value, each in pairs}
    return True if len(kinds) == 1 else None


def _traced_sources(value: Value, info: StaticInfo) -> frozenset[Value]:
    read = [value, *(each for node in ancestors([value], []) for each in node.inputs)]
    return frozenset(each for each in read if each.node is None and not info.is_static(each))


def _unadapted(value: Value) -> Value:
    """The value from which another was only broadcast, or cast without loss."""
    while (node := value.node) is not None and node.inputs:
        source = node.inputs[0]
        is_cast = node.name == "convert_element_type" and is_inexact(source) and is_inexact(value)
        is_widened = is_cast and source.dtype.itemsize <= value.dtype.itemsize
        if not (is_widened or node.name == "broadcast_in_dim"):
            break
        value = source
    return value
