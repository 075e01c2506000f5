"""Small facts about nodes and values that the analyses share."""

from dataclasses import dataclass, field

import jax.numpy as jnp

from gemsbok._jaxpr import Node, Value

# The primitive that tags the results of a function whose inverse the user supplied.
MARKER = "gemsbok_inverse_rule"


@dataclass(eq=False, repr=False)
class InlinedNode(Node):
    """A node whose `results` are also spelt out in simpler nodes.

    The inverse goes back through those. Going forward runs the node itself, which keeps its
    custom derivative, checkpoint or effect.
    """

    results: list[Value] = field(default_factory=list)


def is_real_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def has_tangent(value: object) -> bool:
    """Whether a value, an array or a type holds floats, real or complex."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def title(node: Node) -> str:
    """The operation's name as messages give it."""
    if node.name == MARKER:
        return node.params["rule"].name
    return node.params.get("name", node.name) if node.name.startswith("custom_") else node.name


def dot_labels(node: Node) -> list[list[int]]:
    """An einsum's labels for the axes of a dot_general's two operands and result."""
    summed, batch = node.params["dimension_numbers"]
    left = list(range(len(node.inputs[0].shape)))
    paired = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    right = [paired.get(axis, len(left) + axis) for axis in range(len(node.inputs[1].shape))]
    return [left, right, [*batch[0], *(a for a in left + right if a not in paired.values())]]
