"""The primitive that carries a user's rule through jit, vmap, scan and grad.

It takes a function's results and then its operands, and returns the results. The function's own
operations stay in the jaxpr, so every other transformation treats it as an ordinary one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gemsbok._analysis import MARKER, Interval
from gemsbok.inverse._execution.run import ExecutionMode


class Request(NamedTuple):
    """Which operands to recover, and bounds on them. The rule gets None in their place."""

    unknown: tuple[int, ...]
    bounds: tuple[Interval, ...]
    mode: ExecutionMode


class Recovered(NamedTuple):
    """One entry for each unknown. A term or a flag covers some leading axes of it."""

    xs: list[Any]
    terms: list[Any] | None = None
    inside: list[Any] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class InverseRule:
    name: str
    num_results: int
    can_recover: Callable[[tuple[int, ...]], bool]
    # (request, results, operands)
    undo: Callable[[Request, list[Any], list[Any]], Recovered]
    # (unknown, results, their cotangents, operands) -> the unknowns, and every operand's cotangent
    pull_back: Callable[..., tuple[list[Any], list[Any]]] | None = None
    # Whether the results may hold more or fewer numbers than the unknowns.
    resizes: bool = False

    def __repr__(self) -> str:
        return self.name


marker_p = Primitive(MARKER)
marker_p.multiple_results = True


def mark(rule: InverseRule, results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    return marker_p.bind(*results, *operands, rule=rule)


def _results(*args: Any, rule: InverseRule) -> Sequence[Any]:
    return args[: rule.num_results]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rule: InverseRule) -> tuple[Any, Any]:
    return marker_p.bind(*primals, rule=rule), list(tangents[: rule.num_results])


def _transpose(cotangents: Sequence[Any], *args: Any, rule: InverseRule) -> list[Any]:
    padded = [*cotangents, *[None] * (len(args) - len(cotangents))]
    return [
        ct if ad.is_undefined_primal(arg) else None for ct, arg in zip(padded, args, strict=True)
    ]


def _batch(
    args: Sequence[Any], dims: Sequence[int | None], *, rule: InverseRule
) -> tuple[Any, Any]:
    count = rule.num_results
    size = next(arg.shape[dim] for arg, dim in zip(args, dims, strict=True) if dim is not None)
    if all(dim is None for dim in dims[:count]):
        return args[:count], dims[:count]
    moved = [
        arg if dim is None and i >= count else batching.bdim_at_front(arg, dim, size)
        for i, (arg, dim) in enumerate(zip(args, dims, strict=True))
    ]
    moved[:count] = [jnp.broadcast_to(y, (size, *y.shape[1:])) for y in moved[:count]]
    axes = [None if dim is None else 0 for dim in dims[count:]]
    return marker_p.bind(*moved, rule=_mapped(rule, axes)), [0] * count


def _mapped(rule: InverseRule, axes: list[int | None]) -> InverseRule:
    def can_recover(unknown: tuple[int, ...]) -> bool:
        return all(axes[i] == 0 for i in unknown) and rule.can_recover(unknown)

    def undo(request: Request, results: list[Any], operands: list[Any]) -> Recovered:
        return jax.vmap(lambda *args: rule.undo(request, *args), (0, axes))(results, operands)

    def pull_back(unknown: tuple[int, ...], *args: Any) -> tuple[list[Any], list[Any]]:
        lane = lambda *args: rule.pull_back(unknown, *args)  # type: ignore[misc]  # noqa: E731
        xs, cts = jax.vmap(lane, (0, 0, axes))(*args)
        pairs = zip(cts, axes, strict=True)
        return xs, [ct if ct is None or axis == 0 else ct.sum(0) for ct, axis in pairs]

    mapped = pull_back if rule.pull_back else None
    return replace(rule, can_recover=can_recover, undo=undo, pull_back=mapped)


marker_p.def_impl(_results)
marker_p.def_abstract_eval(_results)
mlir.register_lowering(marker_p, lambda context, *args, rule: args[: rule.num_results])
ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose
batching.primitive_batchers[marker_p] = _batch
