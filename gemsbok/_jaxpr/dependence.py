"""Find which results of a traced function may depend on which arguments.

Each argument has a mark: a flag, or an integer with one bit for each group of arguments that is
to be told apart. A result gets the union of the marks that reach it, so one pass serves all groups.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gemsbok._jaxpr.equations import Scan, call_body, closed
from gemsbok._jaxpr.tracing import Traced


def reached(traced: Traced, marked: Any) -> Any:
    """For each result, the marks of the arguments that it may depend on, by `marked`'s leaves."""
    return traced.out_tree.unflatten(_spread(traced.jaxpr, jax.tree.leaves(marked)))


def marks(tree: Any, mark: int) -> Any:
    return jax.tree.map(lambda _: mark, tree)


def any_marked(tree: Any) -> bool:
    return any(jax.tree.leaves(tree))


def union(found: Iterable[int]) -> int:
    return reduce(or_, found, False)


def bits_of(mark: int) -> Iterator[int]:
    """The positions of the bits that are set, lowest first."""
    while mark:
        lowest = mark & -mark
        yield lowest.bit_length() - 1
        mark ^= lowest


def _spread(body: ClosedJaxpr, given: Sequence[int]) -> list[int]:
    known = dict(zip(body.jaxpr.invars, given, strict=True))

    def read(atoms: Sequence[Any]) -> list[int]:
        return [not isinstance(atom, Literal) and known.get(atom, False) for atom in atoms]

    for eqn in body.eqns:
        if any(inputs := read(eqn.invars)):
            known.update(zip(eqn.outvars, _through(eqn, inputs), strict=True))
    return read(body.jaxpr.outvars)


def _through(eqn: JaxprEqn, inputs: list[int]) -> list[int]:
    name = eqn.primitive.name
    if (body := call_body(eqn.primitive, eqn.params)) is not None:
        return _spread(body, inputs)
    if name == "shard_map":
        return _spread(closed(eqn.params["jaxpr"]), inputs)
    if name == "cond":
        arms = [_spread(arm, inputs[1:]) for arm in eqn.params["branches"]]
        return [inputs[0] | union(column) for column in zip(*arms, strict=True)]
    if name == "scan":
        scan = Scan.of(eqn.params)
        fixed, carry, xs = scan.split_inputs(inputs)
        while True:
            after, ys = scan.split_outputs(_spread(scan.body, [*fixed, *carry, *xs]))
            wider = [a | b for a, b in zip(carry, after, strict=True)]
            if wider == carry:
                return [*carry, *ys]
            carry = wider
    return [union(inputs)] * len(eqn.outvars)
