"""The parts of higher-order nodes, other than calls and scans, that a graph is rewritten with."""

from dataclasses import dataclass

from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr.graph import Node, Value


def solver_of(node: Node) -> tuple[ClosedJaxpr, list[Value]]:
    """What a `custom_linear_solve` runs, and the inputs that it runs on."""
    lengths = node.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    consts = node.inputs[first : first + lengths.solve]
    return node.params["jaxprs"].solve, consts + node.inputs[sum(lengths) :]


@dataclass(frozen=True)
class While:
    """A while loop. The test and the body each take their constants, then the carry."""

    test: ClosedJaxpr
    body: ClosedJaxpr
    test_consts: list[Value]
    body_consts: list[Value]
    carry: list[Value]

    @classmethod
    def of(cls, node: Node) -> "While":
        first = node.params["cond_nconsts"]
        second = first + node.params["body_nconsts"]
        parts = node.inputs[:first], node.inputs[first:second], node.inputs[second:]
        return cls(node.params["cond_jaxpr"], node.params["body_jaxpr"], *parts)
