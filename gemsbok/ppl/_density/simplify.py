"""Rewrite a graph so that one thing has one spelling, and rules need know only that."""

from collections.abc import Hashable

import numpy as np
from jax import lax

from gemsbok._analysis import is_elementwise
from gemsbok._jaxpr import Graph, Node, Value


def simplified(graph: Graph) -> Graph:
    """Without repeated work or selects that only guard gradients, and with clamp as max and min."""
    same: dict[Value, Value] = {}
    computed: dict[Hashable, Value] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [same.get(value, value) for value in node.inputs]
        if is_elementwise(node) and node.body is None:
            first = computed.setdefault(_what_it_computes(node), node.outputs[0])
            if first is not node.outputs[0]:
                same[node.outputs[0]] = first
                continue
        if node.name == "select_n" and len(node.inputs) == 3:
            _, first, second = node.inputs
            if first.node and first.node.name == "stop_gradient" and first.node.inputs[0] is second:
                same[node.outputs[0]] = second
                continue
        if node.eqn is not None:  # so that the planner, which traces it anew, has the user's line
            node.eqn = node.eqn.replace(source_info=node.location.nearest.info)
        if node.name == "mul":
            node = _as_select(node, *node.inputs) or _as_select(node, *node.inputs[::-1]) or node
        if node.name == "clamp":
            low, x, high = node.inputs
            raised = Value(x.aval)
            nodes.append(Node(lax.max_p, {}, [x, low], [raised], node.location))
            node = Node(lax.min_p, {}, [raised, high], node.outputs, node.location)
        nodes.append(node)
    return Graph(graph.inputs, nodes, [same.get(value, value) for value in graph.outputs])


def _what_it_computes(node: Node) -> Hashable:
    def operand(value: Value) -> Hashable:
        is_literal = not value.shape and isinstance(
            value.const, int | float | np.ndarray | np.generic
        )
        return (value.dtype, np.asarray(value.const).tobytes()) if is_literal else value

    return node.primitive, *map(operand, node.inputs), *map(repr, node.params.items())


def _as_select(node: Node, x: Value, flag: Value) -> Node | None:
    """x * (x > c) is a choice between x and zero."""
    cast = flag.node
    test = cast.inputs[0].node if cast and cast.name == "convert_element_type" else None
    is_comparison = test is not None and test.name in ("lt", "le", "gt", "ge")
    if test and is_comparison and x in test.inputs and x.shape == flag.shape:
        zero = Value.constant(np.broadcast_to(np.zeros((), x.dtype), x.shape))
        return Node(lax.select_n_p, {}, [test.outputs[0], zero, x], node.outputs, node.location)
    return None
