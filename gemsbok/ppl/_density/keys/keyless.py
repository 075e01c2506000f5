"""Refuse a result that depends on randomness which comes from no key."""

from collections.abc import Container

from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr import KEYLESS_SAMPLERS, Graph, all_eqns, ancestors, bodies
from gemsbok.ppl._density.keys.ledger import KeyReuse

# A callback with side effects may return something else on each call.
UNREPEATABLE = KEYLESS_SAMPLERS | {"io_callback"}


def check_repeatable(jaxpr: ClosedJaxpr, refused: Container[str] = UNREPEATABLE) -> None:
    """Raise if a primitive with one of these names bears on the jaxpr's outputs."""
    if not any(eqn.primitive.name in refused for eqn in all_eqns(jaxpr)):
        return
    for node in ancestors(Graph.of(jaxpr).outputs):
        if node.name in refused:
            raise KeyReuse(
                f"`{node.name}` at {node.location} can give another value on each run with the "
                "same key, so the result's distribution isn't known. Draw with jax.random, or "
                "pass the value in as an argument. A callback that always gives the same value "
                "can be a jax.pure_callback."
            )
        for body in bodies(node.params):
            check_repeatable(body, refused)
