"""Find which results of a traced function may depend on which arguments."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gemsbok._jaxpr.equations import Scan, call_body, closed
from gemsbok._jaxpr.tracing import Traced


def reached(traced: Traced, marked: Any) -> Any:
    """For each result, whether it may depend on an argument whose leaf in `marked` is true."""
    return traced.out_tree.unflatten(_spread(traced.jaxpr, jax.tree.leaves(marked)))


def marks(tree: Any, mark: bool) -> Any:
    return jax.tree.map(lambda _: mark, tree)


def any_marked(tree: Any) -> bool:
    return any(jax.tree.leaves(tree))


def _spread(body: ClosedJaxpr, flags: Sequence[bool]) -> list[bool]:
    hot = {var for var, flag in zip(body.jaxpr.invars, flags, strict=True) if flag}

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in hot for atom in atoms]

    for eqn in body.eqns:
        if any(inputs := read(eqn.invars)):
            outputs = _through(eqn, inputs)
            hot.update(var for var, flag in zip(eqn.outvars, outputs, strict=True) if flag)
    return read(body.jaxpr.outvars)


def _through(eqn: JaxprEqn, flags: list[bool]) -> list[bool]:
    name = eqn.primitive.name
    if (body := call_body(eqn.primitive, eqn.params)) is not None:
        return _spread(body, flags)
    if name == "shard_map":
        return _spread(closed(eqn.params["jaxpr"]), flags)
    if name == "cond" and not flags[0]:
        arms = [_spread(arm, flags[1:]) for arm in eqn.params["branches"]]
        return [any(column) for column in zip(*arms, strict=True)]
    if name == "scan":
        scan = Scan.of(eqn.params)
        fixed, carry, xs = scan.split_inputs(flags)
        while True:
            after, ys = scan.split_outputs(_spread(scan.body, [*fixed, *carry, *xs]))
            wider = [a or b for a, b in zip(carry, after, strict=True)]
            if wider == carry:
                return [*carry, *ys]
            carry = wider
    return [True] * len(eqn.outvars)
