"""Find the operations that the inverse planner mustn't undo on a value with atoms.

An atom is a single point that has mass, such as a count or a censoring bound.
"""

from collections.abc import Container

from gemsbok._analysis import REARRANGEMENTS, SELECTIONS, primitive_info
from gemsbok._jaxpr import Graph, Node, Value, bodies, is_inexact
from gemsbok.ppl._density.env import Context
from gemsbok.ppl._density.law import ModelNode, Subgraph


def irregular_nodes(subgraph: Subgraph) -> dict[Node, list[Value]]:
    """The nodes whose inverse may be wrong at an atom, each with its inputs that have atoms.

    An inverse needs only be right almost everywhere for a density, but an atom is a single point.
    """
    hidden: set[Value] = set()
    found = {}
    for step in subgraph.steps:
        if isinstance(step, Node):
            inputs = [value for value in step.inputs if value in hidden]
            is_reached = bool(inputs)
            if is_reached and _is_irregular(step, inputs, subgraph.context):
                found[step] = inputs
        else:
            is_reached = step.law.has_atoms
        if is_reached:
            hidden.update(value for value in step.outputs if value not in subgraph.outputs)
    return found


def _is_irregular(node: Node, inputs: list[Value], context: Context) -> bool:
    if node.name in ("mul", "div"):
        return len(inputs) == 2 or is_switched(node, inputs, context)
    return primitive_info(node).singular or _holds_singular(node)


def _holds_singular(node: Node) -> bool:
    inner = (each for body in bodies(node.params) for each in Graph.of(body).nodes)
    return any(
        (primitive_info(each).singular and is_inexact(each.inputs[0])) or _holds_singular(each)
        for each in inner
    )


def is_switched(step: ModelNode, random: Container[Value], context: Context) -> bool:
    """Whether a step multiplies a random value by a factor that is zero by design."""
    pairs = zip(step.inputs, step.inputs[::-1], strict=True)
    return step.name == "mul" and any(x in random and may_be_zero(by, context) for x, by in pairs)


def may_be_zero(value: Value, context: Context) -> bool:
    """Whether a factor is a switch: zero not by accident, but by a flag, a count or a table."""
    node = value.node
    if value in context.discrete or not is_inexact(value):
        return not context.info.is_static(value)
    if node is None or context.info.is_static(value):
        return False
    if node.name in ("select_n", "gather", "dynamic_slice"):
        cases = node.inputs[1:] if node.name == "select_n" else node.inputs[:1]
        return any(context.info.zeros(case) or may_be_zero(case, context) for case in cases)
    if node.name in ("add", "sub"):
        return all(context.info.is_static(v) or may_be_zero(v, context) for v in node.inputs)
    is_plain = node.name in REARRANGEMENTS | SELECTIONS | {"convert_element_type", "mul", "neg"}
    return is_plain and any(may_be_zero(each, context) for each in node.inputs)
