"""Decide which operations some results need.

A write to a ref has no output, and is always needed. So is whatever it reads. Prints and
callbacks whose results nobody uses are dropped, except by `without_dead_code`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

from gemsbok._jaxpr.equations import bodies, run, with_consts

Step = TypeVar("Step")
Name = TypeVar("Name", bound=Hashable)


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def may_write(name: str, in_avals: Iterable[Any], params: Mapping[str, Any]) -> bool:
    """Whether an operation may write to a ref that it takes, or that a body of it closes over."""
    if any(map(is_ref, in_avals)):
        return name not in ("get", "freeze")
    return any(map(_closes_over_a_ref, bodies(params)))


def _closes_over_a_ref(body: ClosedJaxpr) -> bool:
    if not body.effects:
        return False
    inner = (each for eqn in body.eqns for each in bodies(eqn.params))
    return any(is_ref(v.aval) for v in body.jaxpr.constvars) or any(map(_closes_over_a_ref, inner))


def needed(
    steps: Sequence[Step],
    results: Iterable[Name],
    inputs: Callable[[Step], Iterable[Name]],
    outputs: Callable[[Step], Iterable[Name]],
    writes: Callable[[Step], bool],
) -> tuple[list[Step], set[Name]]:
    """The steps to keep, in their order, and every value that they or the results read."""
    read, kept = set(results), []
    for step in reversed(steps):
        if not read.isdisjoint(outputs(step)) or writes(step):
            kept.append(step)
            read.update(inputs(step))
    return kept[::-1], read


def needed_equations(
    eqns: Sequence[JaxprEqn], results: Iterable[Any]
) -> tuple[list[JaxprEqn], set[Var]]:
    """`needed`, for the equations of a jaxpr."""
    return needed(
        eqns,
        _variables(results),
        lambda eqn: _variables(eqn.invars),
        lambda eqn: eqn.outvars,
        lambda eqn: may_write(eqn.primitive.name, (x.aval for x in eqn.invars), eqn.params),
    )


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def without_dead_code(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr less whatever has no effect and isn't needed, inside loops and branches too."""
    live, _ = partial_eval.dce_jaxpr(_opened(jaxpr), [True] * len(jaxpr.out_avals), True)
    return jax.make_jaxpr(lambda *args: run(live, *jaxpr.consts, *args))(*jaxpr.in_avals)


def used_inputs(jaxpr: ClosedJaxpr, outputs: Sequence[bool]) -> list[bool]:
    """For each input, whether the chosen outputs depend on it, through loops and branches too."""
    return partial_eval.dce_jaxpr(_opened(jaxpr), outputs)[1][len(jaxpr.consts) :]


def _opened(jaxpr: ClosedJaxpr) -> Any:
    """The jaxpr, with its constants as its first inputs."""
    types = list(map(jax.typeof, jaxpr.consts)), jaxpr.in_avals
    return jax.make_jaxpr(lambda consts, args: run(with_consts(jaxpr, consts), *args))(*types).jaxpr
