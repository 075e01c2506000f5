"""Functions with a user's rule that rebuilds their inputs while it pulls a cotangent back."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import has_tangent
from gemsbok._errors import NonInvertibleError
from gemsbok._jaxpr import PyTree
from gemsbok.inverse._api import ildj
from gemsbok.inverse._custom.custom_inverse import autodiff_terms
from gemsbok.inverse._custom.primitive import InverseRule, Recovered, Request
from gemsbok.inverse._custom.registry import guarded
from gemsbok.inverse._custom.traced_call import Ruled, TracedCall, UserFunction, checked_leaves


class custom_ivjp(Ruled):
    """A function with its own backward rule for `invertible`. Elsewhere it is an ordinary one.

    >>> double = custom_ivjp(lambda x: 2 * x)
    >>> _ = double.defivjp(lambda inputs, y, cotangent: ((y / 2,), (2 * cotangent,)))
    """

    _rule: UserFunction | None = None

    def defivjp(self, rule: UserFunction) -> UserFunction:
        """Give `rule(inputs, output, cotangent) -> (inputs, input_cotangents)`.

        `inputs` is the tuple of arguments, with placeholders for those to rebuild. Both results
        are tuples like it. None will do for an argument that is kept, and for a zero cotangent.
        """
        self._rule = rule
        return rule

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if self._rule is None or (call := self._traced(args, kwargs)) is None:
            return self._f(*args, **kwargs)
        return call.finish(_rule_for(call, self._rule, self._name))


def _per_leaf(returned: PyTree, args: tuple[PyTree, ...], what: str, name: str) -> list[PyTree]:
    """One entry for each leaf of the arguments, which is None where the rule gave none."""
    if isinstance(returned, tuple | list) and len(returned) == len(args):
        pairs = list(zip(returned, args, strict=True))
        gaps = [given is None or not _has_arrays(arg) for given, arg in pairs]
        filled = tuple(arg if gap else given for (given, arg), gap in zip(pairs, gaps, strict=True))
        absent = [gap for gap, arg in zip(gaps, args, strict=True) for _ in jax.tree.leaves(arg)]
        leaves = checked_leaves(filled, args, what, name)
        return [None if gap else leaf for leaf, gap in zip(leaves, absent, strict=True)]
    return checked_leaves(returned, args, what, name)


def _has_arrays(arg: PyTree) -> bool:
    return any(hasattr(leaf, "shape") or isinstance(leaf, float) for leaf in jax.tree.leaves(arg))


def _rule_for(call: TracedCall, rule: UserFunction, name: str) -> InverseRule:
    avals, places, forward = call.out_avals, call.places, call.forward
    count, results_end = len(places), len(avals)
    in_avals = [jax.typeof(x) for x in call.operands[:count]]

    def flat(own: list[Array], args: tuple[PyTree, ...]) -> list[Array]:
        ys, seeds = own[:results_end], own[results_end:]
        cts = [ct if has_tangent(ct) else np.zeros(ct.shape, jax.dtypes.float0) for ct in seeds]
        returned = rule(args, *map(call.out_structure.unflatten, (ys, cts)))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ValueError(
                f"The rule for `{name}` must return a pair (inputs, input_cotangents), each with "
                f"structure {call.structure}, but it returned {jax.tree.structure(returned)}."
            )
        given = jax.tree.leaves(args)
        xs = _per_leaf(returned[0], args, "inputs", name)
        pulled = _per_leaf(returned[1], args, "input cotangents", name)
        return [given[i] if xs[i] is None else xs[i] for i in places] + [
            jnp.asarray(pulled[i], aval.dtype)
            if pulled[i] is not None and has_tangent(aval)
            else jnp.zeros(aval.shape, aval.dtype if has_tangent(aval) else float)
            for i, aval in zip(places, in_avals, strict=True)
        ]

    part = call.rule(flat, [*avals, *avals])
    closed_over = [i for i in forward.slots[count:] if has_tangent(call.operands[i])]
    pulled_at = range(count, 2 * count)

    def can_recover(unknown: tuple[int, ...]) -> bool:
        return max(unknown) < count and not part.reads(unknown, [*unknown, *pulled_at])

    def typed(unknown: Sequence[int], xs: Sequence[Array]) -> list[Array]:
        return [jnp.asarray(x, in_avals[i].dtype) for i, x in zip(unknown, xs, strict=True)]

    def undo(request: Request, results: list[Array], operands: list[Array]) -> Recovered:
        unknown = request.unknown

        def recover(ys: list[Array]) -> list[Array]:
            return typed(unknown, part([*ys, *map(jnp.zeros_like, ys)], operands, unknown))

        apply = functools.partial(forward.at, operands, unknown)

        def with_terms(ys: list[Array]) -> Recovered:
            xs = recover(ys)
            if not request.mode.log_det:
                return Recovered(xs)
            try:
                return Recovered(xs, list(map(jnp.sum, ildj(apply, xs, reduce_ildj=False)(ys))))
            except NonInvertibleError:
                return Recovered(xs, autodiff_terms(recover, ys, xs, name))

        return guarded(with_terms, apply, results, request.mode)

    def pull_back(
        unknown: tuple[int, ...], results: list[Array], cts: list[Array], operands: list[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        found = part([*results, *cts], operands, [*unknown, *pulled_at])
        xs = typed(unknown, found[: len(unknown)])
        pulled = dict(enumerate(found[len(unknown) :]))
        if closed_over:
            # The rule can't speak for parameters that the function closes over.
            def apply(*parameters: Array) -> list[Array]:
                ys = forward.at(operands, [*unknown, *closed_over], [*xs, *parameters])
                return list(filter(has_tangent, ys))

            _, vjp = jax.vjp(apply, *(operands[i] for i in closed_over))
            pulled.update(zip(closed_over, vjp(list(filter(has_tangent, cts))), strict=True))
        return xs, [pulled.get(i) for i in range(len(operands))]

    return InverseRule(name, len(avals), can_recover, undo, pull_back)
