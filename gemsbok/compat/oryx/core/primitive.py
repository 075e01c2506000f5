"""Primitives whose rules follow from their implementation, and ties."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gemsbok._jaxpr import PyTree, VmapAxis, batch_by_vmap
from gemsbok.compat._absent import explain_missing
from gemsbok.effects._internal import Arrays

__all__ = ["FlatPrimitive", "tie_all", "tie_in"]

T = TypeVar("T")


class FlatPrimitive(Primitive):
    """A primitive with a list of results, which needs only `def_impl`.

    A vmap or a derivative replaces it with its implementation, so handle it inside those.
    """

    multiple_results = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.def_abstract_eval(self._types)
        mlir.register_lowering(self, mlir.lower_fun(lambda *xs, **kw: self._with(kw)(*xs)))
        ad.primitive_jvps[self] = self._jvp
        batching.fancy_primitive_batchers[self] = self._batch

    def _with(self, params: dict[str, object]) -> Callable[..., list[Any]]:
        return lambda *operands: list(self.impl(*operands, **params))

    def _types(self, *avals: ShapedArray, **params: object) -> Arrays:
        return jax.make_jaxpr(self._with(params))(*avals).out_avals

    def _jvp(self, primals: Arrays, tangents: Arrays, **params: object) -> Any:
        return jax.jvp(self._with(params), list(primals), list(map(ad.instantiate_zeros, tangents)))

    def _batch(
        self, axis: VmapAxis, operands: Arrays, dims: Sequence[int | None], **params: object
    ) -> Any:
        if any(dim is not None for dim in dims):
            return batch_by_vmap(self._with(params), axis, operands, dims)
        results = self.bind(*operands, **params)
        return results, [None] * len(results)


def tie_all(*args: PyTree) -> tuple[Any, ...]:
    """Return the arguments. Gemsbok sees every operation, so none needs a false dependence."""
    return args


def tie_in(x: PyTree, y: T) -> T:
    """Return `y`."""
    return y


__getattr__ = explain_missing(
    __name__, "HigherOrderPrimitive", "InitialStylePrimitive", "call_bind", "initial_style_bind"
)
