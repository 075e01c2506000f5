"""Oryx's general inverse rule, which gets None for each unknown input, as one of Gemsbok's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.typing import ArrayLike

from gemsbok._errors import NonInvertibleError
from gemsbok._jaxpr import PyTree
from gemsbok.inverse._internal import (
    InverseRule,
    Recovered,
    Request,
    TracedCall,
    guarded,
    is_dynamic,
)


def partial_rule(rule: Callable[..., PyTree], call: TracedCall, name: str) -> InverseRule:
    """The rule runs only when the planner asks, since any set of inputs may be the unknown one."""
    # These outlive the trace that the call is in, so they hold none of its tracers.
    places, structure, out_structure = call.places, call.structure, call.out_structure
    fixed = [None if i in places else leaf for i, leaf in enumerate(call.leaves)]
    types, out_types = [jax.typeof(x) for x in call.operands[: len(places)]], call.out_avals

    def recover(unknown: tuple[int, ...], ys: list[Array], operands: list[Array]) -> Recovered:
        leaves = [jnp.asarray(leaf) if is_dynamic(leaf) else leaf for leaf in fixed]
        for i, place in enumerate(places):
            leaves[place] = None if i in unknown else operands[i]
        zeros = [jnp.zeros(jnp.shape(y), jnp.result_type(y, float)) for y in ys]
        returned = rule(structure.unflatten(leaves), *map(out_structure.unflatten, (ys, zeros)))
        if returned is None:
            raise NonInvertibleError
        xs, terms = (_leaves(part, len(fixed), name) for part in returned)
        if any(xs[places[i]] is None for i in unknown):
            raise NonInvertibleError
        pairs = [_fitted(xs[places[i]], terms[places[i]], types[i], name) for i in unknown]
        return Recovered([x for x, _ in pairs], [term for _, term in pairs])

    @functools.cache
    def can_recover(unknown: tuple[int, ...]) -> bool:
        if max(unknown) >= len(places):  # a value that the function closes over
            return False
        try:
            jax.make_jaxpr(functools.partial(recover, unknown))(out_types, types)
        except NonInvertibleError:
            return False
        return True

    def undo(request: Request, results: list[Array], operands: list[Array]) -> Recovered:
        def forward(xs: list[Array]) -> list[Array]:
            return forward_part.at(operands, request.unknown, xs)

        def inverse(ys: list[Array]) -> Recovered:
            return recover(request.unknown, ys, operands)

        found = guarded(inverse, forward, results, request.mode)
        return found if request.mode.log_det else found._replace(terms=None)

    forward_part = call.forward
    return InverseRule(name, len(out_types), can_recover, undo, resizes=True)


def _leaves(tree: PyTree, count: int, name: str) -> list[Array]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: leaf is None)
    if len(leaves) != count:
        raise ValueError(
            f"The rule for `{name}` must return values and log-dets with one entry for each of "
            f"its {count} inputs, but gave {len(leaves)}. Use None for one that stays unknown."
        )
    return leaves


def _fitted(x: ArrayLike, term: ArrayLike, aval: ShapedArray, name: str) -> tuple[Any, Any]:
    if jnp.shape(x) != aval.shape or term is None:
        raise ValueError(
            f"The rule for `{name}` must return an input of shape {aval.shape} and its log-det, "
            f"but gave shape {jnp.shape(x)} and {term}."
        )
    term = jnp.asarray(term, jnp.result_type(aval.dtype, float))
    return jnp.asarray(x, aval.dtype), term if term.shape == aval.shape else term.sum()
