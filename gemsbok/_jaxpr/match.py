"""Find library functions in a graph, by comparing it with a reference traced at run time.

Names can't be trusted: one JAX version inlines what another wraps in a named jit, and the
derivative of a function keeps its name. So only structure and constants are compared.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.typing import DTypeLike

from gemsbok._jaxpr.equations import all_eqns, bodies
from gemsbok._jaxpr.graph import Function, Graph, Inline, Node, Value, is_plain_call
from gemsbok._jaxpr.types import PyTree

# These change with the shape of the arguments and under vmap, though the function doesn't.
_SHAPE_PARAMS = {"shape", "broadcast_dimensions", "sharding", "out_sharding", "weak_type"}
_ADAPTERS = {"broadcast_in_dim", "convert_element_type", "pvary"}
_LONG_BODY = 40


class LibraryFunction(NamedTuple):
    """A function to look for. A `slow` one to trace is only compared with calls of long bodies."""

    function: Function
    arity: int
    slow: bool = False


def reference(f: Callable[..., object], *args: PyTree, inline: Inline = is_plain_call) -> Graph:
    """The graph of `f` on arguments like these. The graph to search needs the same `inline`."""
    return Graph.of(jax.make_jaxpr(f)(*args), inline).pruned()


def match(pattern: Graph, value: Value) -> list[Value] | None:
    """The arguments, if `value` is the pattern's first output applied to some.

    Shapes and the broadcasting of scalars are ignored, so one pattern serves an elementwise
    function at every shape. A pattern that moves data must be traced at the shapes in question.
    """
    found: dict[Value, Value] = {}
    pairs = [(pattern.outputs[0], value)]
    while pairs:
        expected, given = pairs.pop()
        expected, actual = _unadapted(expected), _unadapted(given)
        if expected in found:
            if not _same_value(_unadapted(found[expected]), actual):
                return None
            if given.size > found[expected].size:
                found[expected] = given
            continue
        found[expected] = given
        if expected.const is not None and not _same_value(expected, actual):
            return None
        if expected.const is None and expected.node is not None:
            if actual.node is None or not _same_operation(expected.node, actual.node):
                return None
            if expected.node.outputs.index(expected) != actual.node.outputs.index(actual):
                return None
            pairs.extend(zip(expected.node.inputs, actual.node.inputs, strict=True))
    return [found[v] for v in pattern.inputs] if all(v in found for v in pattern.inputs) else None


def fold_elementwise(graph: Graph, functions: Sequence[LibraryFunction]) -> Graph:
    """Rewrite, in place, each use of these elementwise functions as one node."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            # A node with several results may be replaced one result at a time.
            folded = [_fold(value, functions) for value in node.outputs if value in needed]
            parts = [part for part in folded if part is not None]
            for part in parts if len(parts) == len(folded) else [*parts, node]:
                kept.append(part)
                needed.update(part.inputs)
            if parts:
                node.outputs = [v if v.node is node else Value(v.aval) for v in node.outputs]
    graph.nodes = kept[::-1]
    return graph


def _fold(value: Value, functions: Sequence[LibraryFunction]) -> Node | None:
    node = value.node
    if node is None or node.name in _ADAPTERS or not hasattr(value.aval, "dtype"):
        return None
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    long = sum(1 for body in bodies(node.params) for _ in all_eqns(body)) >= _LONG_BODY
    for function, arity, _ in (entry for entry in functions if long or not entry.slow):
        pattern = _pattern(function, arity, value.dtype, jax.config.jax_enable_x64)
        args = match(pattern, value) if pattern else None
        if args and _broadcast_to(args, value):
            return Node(function, {}, args, [value], node.location)
    return None


def _broadcast_to(args: Sequence[Value], value: Value) -> bool:
    shapes = [arg.shape for arg in args if arg.shape]
    have_its_rank = all(len(shape) == len(value.shape) for shape in shapes)
    return have_its_rank and tuple(map(max, zip(*shapes, strict=True))) == value.shape


@functools.cache
def _pattern(function: Function, arity: int, dtype: DTypeLike, x64: bool) -> Graph | None:
    try:
        return reference(function.call, *[jax.ShapeDtypeStruct((2,), dtype)] * arity)
    except TypeError:  # The function doesn't take this dtype, so the graph can't hold it.
        return None


def _unadapted(value: Value) -> Value:
    """Look through the broadcast of a scalar, and a cast that changes no number."""
    while (node := value.node) is not None and node.name in _ADAPTERS:
        (source,) = node.inputs
        if node.name == "broadcast_in_dim":
            if _unadapted(source).shape and source.shape != value.shape:
                break
        elif source.dtype != value.dtype and not _survives_cast(_unadapted(source), value.dtype):
            break
        value = source
    return value


def _survives_cast(value: Value, dtype: DTypeLike) -> bool:
    return _is_concrete(value) and jnp.issubdtype(dtype, jnp.floating)


def _is_concrete(value: Value) -> bool:
    is_known = value.const is not None and not isinstance(value.const, jax.core.Tracer)
    return is_known and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def _same_value(first: Value, second: Value) -> bool:
    if first is second:
        return True
    if not (_is_concrete(first) and _is_concrete(second) and first.shape == second.shape):
        return False
    return np.array_equal(np.asarray(first.const), np.asarray(second.const), equal_nan=True)


def _same_operation(first: Node, second: Node) -> bool:
    if first.primitive != second.primitive or len(first.inputs) != len(second.inputs):
        return False
    if called := list(bodies(first.params)):
        others = list(bodies(second.params))
        is_alike = all(first.params.get(k) == second.params.get(k) for k in ("length", "reverse"))
        return is_alike and len(called) == len(others) and all(map(_same_body, called, others))
    keys = first.params.keys() - _SHAPE_PARAMS
    return all(first.params[key] == second.params.get(key) for key in keys)


def _same_body(first: ClosedJaxpr, second: ClosedJaxpr) -> bool:
    """Whether each result of one body matches the other's. Unlike a fingerprint, at any shape."""
    expected, actual = Graph.of(first), Graph.of(second)
    if (len(expected.inputs), len(expected.outputs)) != (len(actual.inputs), len(actual.outputs)):
        return False
    for wanted, given in zip(expected.outputs, actual.outputs, strict=True):
        used = set(Graph(expected.inputs, expected.nodes, [wanted]).pruned().nodes)
        reads = {wanted}.union(*(node.inputs for node in used))
        places = [i for i, value in enumerate(expected.inputs) if value in reads]
        args = match(Graph([expected.inputs[i] for i in places], [], [wanted]), given)
        if args is None or [_unadapted(a) for a in args] != [actual.inputs[i] for i in places]:
            return False
    return True
