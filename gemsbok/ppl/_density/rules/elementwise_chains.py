"""Recognise a run of elementwise nodes on one random value."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from gemsbok._analysis import COPIES, MARKER, is_elementwise
from gemsbok._jaxpr import Graph, Node, Value, is_inexact
from gemsbok.ppl._density.law import Env, Law, Subgraph
from gemsbok.ppl._density.rules.elementwise import mapped

# The law of one value of a region, whether it is random there or not.
LawOf = Callable[[Subgraph, Value], Law]


_ON_REALS = {"add", "sub", "mul", "neg", "convert_element_type", "integer_pow", "square"}


def by_elementwise_chain(region: Subgraph, law_of: LawOf) -> Law | None:
    """The longest run of elementwise nodes that ends the region, and has one random input."""
    (output,) = region.outputs
    needed, chain, best = {output}, [], None
    for step in reversed(region.steps):
        if needed.isdisjoint(step.outputs):
            continue
        if not (isinstance(step, Node) and _acts_elementwise(step, region)):
            break
        chain.append(step)
        needed = needed - set(step.outputs) | set(filter(region.is_random, step.inputs))
        if len(needed) == 1 and _takes_reals(next(iter(needed)), chain):
            best = next(iter(needed)), chain[::-1]
    if best is None or output.dtype == bool or not (base := law_of(region, best[0])).is_elementwise:
        return None
    return mapped(region, base, on_reals(*best))


def _takes_reals(entry: Value, nodes: Sequence[Node]) -> bool:
    """Whether the nodes still work when a whole or boolean entry is given as a float."""
    whole = set() if is_inexact(entry) else {entry}
    for node in reversed(nodes):
        if not whole.isdisjoint(node.inputs):
            if node.name not in _ON_REALS or node.outputs[0].dtype == bool:
                return False
            whole.update(value for value in node.outputs if not is_inexact(value))
    return True


def _acts_elementwise(node: Node, region: Subgraph) -> bool:
    shapes = {value.shape for value in node.inputs if region.is_random(value)}
    if shapes != {node.outputs[0].shape}:
        return False
    if node.body is not None:
        graph = Graph.of(node.body, lambda _: True)
        pairs = zip(graph.inputs, node.inputs, strict=True)
        reached = graph.downstream(inner for inner, outer in pairs if region.is_random(outer))
        inner = (each for each in graph.nodes if not reached.isdisjoint(each.inputs))
        return all(is_elementwise(each) or each.name in COPIES for each in inner)
    is_integer = not is_inexact(node.outputs[0]) and node.outputs[0].dtype != bool
    if is_integer and (node.name not in _ON_REALS or is_inexact(node.inputs[0])):
        return False
    return is_elementwise(node) or node.name in (*COPIES, MARKER, "stop_gradient")


def on_reals(entry: Value, nodes: Sequence[Node]) -> Callable[[Env, Any], Any]:
    """The nodes as a function of one value. Arithmetic on integers is done in its type.

    So the planner can invert it on floats, and large integers can be checked exactly.
    """

    def function(env: Env, x: Any) -> Any:
        own = {entry: x}
        for node in nodes:
            args = [own[value] if value in own else env[value] for value in node.inputs]
            if node.name in _ON_REALS and not is_inexact(node.outputs[0]):
                args = [jnp.asarray(arg).astype(x.dtype) for arg in args]
                results = args if node.name == "convert_element_type" else node.apply(args)
            else:
                results = node.apply(args)
            own.update(zip(node.outputs, results, strict=True))
        return own[nodes[-1].outputs[0]]

    return function
