"""Recognise a run of elementwise nodes on one random value."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from gemsbok._analysis import COPIES, MARKER, acts_elementwise, is_elementwise
from gemsbok._jaxpr import Graph, Node, Value, is_inexact
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph
from gemsbok.ppl._density.rules.elementwise import Elementwise, Mapped
from gemsbok.ppl._density.rules.elementwise_atoms import MappedAtoms

_ON_REALS = {"add", "sub", "mul", "neg", "convert_element_type", "integer_pow", "square"}


def mapped(subgraph: Subgraph, base: Law, function: Elementwise) -> Mapped:
    """The law of a one-to-one function of each element of another."""
    return (MappedAtoms if base.has_atoms else Mapped)(subgraph, base, function)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    entry, nodes = last_chain(subgraph)
    if entry is None or not (base := deriver.law_of(subgraph, entry)).is_elementwise:
        return None
    return mapped(subgraph, base, on_reals(entry, nodes))


def last_chain(subgraph: Subgraph) -> tuple[Value | None, list[Node]]:
    """The longest run of elementwise nodes that ends the subgraph, and its one random input."""
    (output,) = subgraph.outputs
    needed, chain, best = {output}, [], None
    for step in reversed(subgraph.steps):
        if needed.isdisjoint(step.outputs):
            continue
        if not (isinstance(step, Node) and _acts_elementwise(step, subgraph)):
            break
        chain.append(step)
        needed = needed - set(step.outputs) | set(filter(subgraph.is_random, step.inputs))
        if len(needed) == 1 and _takes_reals(next(iter(needed)), chain):
            best = next(iter(needed)), chain[::-1]
    return (None, []) if best is None or output.dtype == bool else best


def _takes_reals(entry: Value, nodes: Sequence[Node]) -> bool:
    """Whether the nodes still work when an integer or boolean entry is given as a float."""
    integers = set() if is_inexact(entry) else {entry}
    for node in reversed(nodes):
        if not integers.isdisjoint(node.inputs):
            if node.name not in _ON_REALS or node.outputs[0].dtype == bool:
                return False
            integers.update(value for value in node.outputs if not is_inexact(value))
    return True


def _acts_elementwise(node: Node, subgraph: Subgraph) -> bool:
    shapes = {value.shape for value in node.inputs if subgraph.is_random(value)}
    if shapes != {node.outputs[0].shape}:
        return False
    if node.body is not None:
        graph = Graph.of(node.body, lambda _: True)
        pairs = zip(graph.inputs, node.inputs, strict=True)
        return acts_elementwise(graph, [x for x, outer in pairs if subgraph.is_random(outer)])
    gives_integers = not is_inexact(node.outputs[0]) and node.outputs[0].dtype != bool
    if gives_integers and (node.name not in _ON_REALS or is_inexact(node.inputs[0])):
        return False
    return is_elementwise(node) or node.name in (*COPIES, MARKER, "stop_gradient")


def on_reals(entry: Value, nodes: Sequence[Node]) -> Elementwise:
    """The nodes as a function of one value. Arithmetic on integers is done in its type.

    So the planner can invert it on floats, and large integers can be checked exactly.
    """

    def function(env: Env, x: Array) -> Array:
        own = {entry: x}
        for node in nodes:
            args = [own[value] if value in own else env[value] for value in node.inputs]
            if node.name in _ON_REALS and jnp.issubdtype(node.outputs[0].dtype, jnp.integer):
                args = [jnp.asarray(arg).astype(x.dtype) for arg in args]
                results = args if node.name == "convert_element_type" else node.apply(args)
            else:
                results = node.apply(args)
            own.update(zip(node.outputs, results, strict=True))
        return own[nodes[-1].outputs[0]]

    return function


ELEMENTWISE = Rule(_find, ends_in=lambda node, subgraph: True)
