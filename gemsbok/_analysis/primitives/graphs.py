"""Ask of a whole function what the table says of one primitive."""

from collections.abc import Collection
from itertools import compress

from gemsbok._analysis.primitives.table import COPIES, is_elementwise, linear_operands
from gemsbok._jaxpr import Graph, Node, Scan, Value, carry_fixpoint


def acts_elementwise(graph: Graph, inputs: Collection[Value]) -> bool:
    """Whether element i of each of these inputs reaches only element i of the graph's results."""
    reached, shapes = graph.downstream(inputs), {x.shape for x in inputs}
    return all(
        (is_elementwise(node) or node.name in COPIES) and {node.outputs[0].shape} == shapes
        for node in graph.pruned().nodes
        if not reached.isdisjoint(node.inputs)
    )


def is_affine(graph: Graph, inputs: Collection[Value]) -> bool:
    """Whether a graph, whose calls are inlined, is affine in all of these inputs together."""
    reached = graph.downstream(inputs)
    return all(
        _is_affine_in(node, operands)
        for node in graph.nodes
        if (operands := {i for i, value in enumerate(node.inputs) if value in reached})
    )


def _is_affine_in(node: Node, operands: set[int]) -> bool:
    if node.name != "scan":
        return any(operands.issubset(group) for group in linear_operands(node))
    scan = Scan.of(node.params)
    body = Graph.of(scan.body, lambda _: True)
    consts, carry, xs = scan.split_inputs([i in operands for i in range(len(node.inputs))])

    def marked(carry: list[bool]) -> list[Value]:
        return list(compress(body.inputs, [*consts, *carry, *xs]))

    def step(carry: list[bool]) -> list[bool]:
        reached = body.downstream(marked(carry))
        return [value in reached for value in scan.split_outputs(body.outputs)[0]]

    return is_affine(body, marked(carry_fixpoint(step, carry)))
