"""Ask of a whole function what the table says of one primitive."""

from collections.abc import Collection

from gemsbok._analysis.primitives.table import COPIES, is_elementwise, linear_operands
from gemsbok._jaxpr import Graph, Node, Scan, Value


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
    inputs = {body.inputs[i] for i in operands}
    for _ in range(scan.num_carry):
        reached = body.downstream(inputs)
        carried = zip(scan.split_inputs(body.inputs)[1], body.outputs, strict=False)
        inputs.update(before for before, after in carried if after in reached)
    return is_affine(body, inputs)
