"""Backpropagation that rebuilds activations from the output, in place of storing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gemsbok._jaxpr.graph import hoist_tracers
from gemsbok._jaxpr.source import Location
from gemsbok.inverse._api import leaf_names
from gemsbok.inverse._backprop import Backprop, Pulled, forward_keeping, largest_error, layers
from gemsbok.inverse._board import Stuck
from gemsbok.inverse._diagnose import refusal
from gemsbok.inverse._meshes import beside
from gemsbok.inverse._nodes import has_tangent
from gemsbok.inverse._plan import Problem, Settings
from gemsbok.inverse._planner import make_plan


def invertible(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, keep_every: int | None = None
) -> Callable[..., Any]:
    """`f`, with a backward pass that rebuilds the activations, and the arguments at `argnums`.

    Only the output, the other arguments and what `f` closes over are kept. Rebuilding adds
    rounding error, which `keep_every=k` limits by also keeping the input of every k-th layer: a
    step of a scan, or a call of a `custom_ivjp` function. A function that loses information
    raises `NonInvertibleError`.

    >>> jax.grad(invertible(lambda x: jnp.exp(2 * x)))(0.0).item()
    2.0
    """
    _check_interval(keep_every)

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = _Reversible(f, argnums, keep_every, args, kwargs)
        # The rules outlive this trace, so they mustn't hold its tracers.
        xs, kept = call.take_arguments()

        @jax.custom_vjp
        def apply(xs: list[Any], kept: list[Any]) -> list[Any]:
            return call.graph(*xs, *kept)

        def forward(xs: list[Any], kept: list[Any]) -> tuple[list[Any], Any]:
            ys, exact = call.forward(xs, kept)
            return ys, (ys, kept, exact)

        def backward(saved: Any, cotangents: list[Any]) -> tuple[list[Any], list[Any]]:
            ys, kept, exact = saved
            pulled = call.backward(ys, kept, exact, cotangents).cotangents
            flat = [pulled.get(i) for i in range(len(call.graph.inputs))]
            return flat[: call.count], flat[call.count :]

        apply.defvjp(forward, backward)
        return call.structure.unflatten(apply(xs, kept))

    return wrapped


def reconstruction_error(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, keep_every: int | None = None
) -> Callable[..., Any]:
    """A function of `f`'s arguments: how far off the activations that `invertible` rebuilds are.

    It gives the largest absolute error where a rebuilt value can be compared with an exact one:
    at the arguments, and at each activation that `keep_every` keeps.
    """
    _check_interval(keep_every)

    def measure(*args: Any, **kwargs: Any) -> Any:
        call = _Reversible(f, argnums, keep_every, args, kwargs)
        xs, kept = call.take_arguments()
        ys, exact = call.forward(xs, kept)
        # The barrier keeps the compiler from cancelling the forward pass against the backward.
        pulled = call.backward(jax.lax.optimization_barrier(ys), kept, exact, None)
        return jnp.maximum(pulled.drift, largest_error(pulled.unknowns, xs))

    return measure


def _check_interval(keep_every: int | None) -> None:
    if keep_every is not None and (not isinstance(keep_every, int) or keep_every < 1):
        raise ValueError(f"keep_every must be a positive integer or None, not {keep_every!r}.")


class _Reversible:
    """One call, traced and planned. Its inputs are the leaves to rebuild, then the kept tracers."""

    def __init__(
        self,
        f: Callable[..., Any],
        argnums: int | Sequence[int],
        keep_every: int | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        chosen = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(args) <= i < len(args) for i in chosen):
            raise ValueError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )
        rebuilt = {i % len(args): args[i] for i in chosen}
        xs, treedef = jax.tree.flatten(rebuilt)
        self.count, self.keep_every = len(xs), keep_every
        self.structure: Any = None

        def flat(*leaves: Any) -> list[Any]:
            new = jax.tree.unflatten(treedef, leaves)
            out = f(*(new.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            ys, self.structure = jax.tree.flatten(out)
            return ys

        self.graph, kept = hoist_tracers(flat, *xs)
        kept = [beside(array, xs[0]) for array in kept] if xs else kept
        self._arguments = [[jnp.asarray(x) for x in xs], kept]
        jaxpr = jax.make_jaxpr(lambda *inputs: self.graph(*inputs))(*xs, *kept)
        problem = Problem(range(len(xs)), range(len(self.graph.outputs)))
        try:
            self.plan = make_plan(jaxpr, problem, Settings(rebuilding=True), caller=Location.here())
        except Stuck as stuck:
            names = [name for i in sorted(rebuilt) for name in leaf_names(args[i], f"argument {i}")]
            raise refusal(stuck, names) from None
        if keep_every is not None and not layers(self.plan):
            raise ValueError(
                "keep_every counts the steps of a scan and the calls of custom_ivjp functions, and "
                "this function has neither. Apply invertible to each group of layers instead, "
                "which keeps each group's output."
            )

    def take_arguments(self) -> list[list[Any]]:
        arguments, self._arguments = self._arguments, []
        return arguments

    def forward(self, xs: list[Any], kept: list[Any]) -> tuple[list[Any], dict[int, Any]]:
        if self.keep_every is None:
            return self.graph(*xs, *kept), {}
        return forward_keeping(self.plan, [*xs, *kept], self.keep_every)

    def backward(
        self, ys: list[Any], kept: list[Any], exact: dict[int, Any], cotangents: list[Any] | None
    ) -> Pulled:
        given = dict(enumerate(kept, self.count))
        backprop = Backprop(self.plan, given, ys, exact, self.keep_every or 1)
        if cotangents is None:
            return backprop.pull({}, [])
        wanted = [i for i, x in enumerate(self.graph.inputs) if has_tangent(x.aval)]
        return backprop.pull(dict(enumerate(cotangents)), wanted)
