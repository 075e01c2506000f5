"""Backpropagation that rebuilds activations from the output, in place of storing them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from gemsbok import _jaxpr
from gemsbok._analysis import has_tangent
from gemsbok._errors import NonInvertibleError
from gemsbok._jaxpr import Discharged, Graph, Location, PyTree, all_eqns, own_settings, trace
from gemsbok.effects._internal import (
    HandledEqn,
    Result,
    active_handlers,
    effect_p,
    named_jit,
    quietly,
)
from gemsbok.inverse._api import leaf_names
from gemsbok.inverse._custom.traced_call import UserFunction
from gemsbok.inverse._planning.errors import refusal
from gemsbok.inverse._planning.plan import PlanSettings, Problem
from gemsbok.inverse._planning.planner import make_plan
from gemsbok.inverse._planning.state import PlanningError
from gemsbok.inverse._reversible import backward_pass
from gemsbok.inverse._reversible.backward_pass import Backprop, Kept, Pulled, largest_error


def invertible(
    f: UserFunction, argnums: int | Sequence[int] = 0, *, keep_every: int | None = None
) -> UserFunction:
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
    @own_settings()
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        call, inputs, finish = _prepared(f, argnums, keep_every, args, kwargs)
        _check_layers(call)
        return finish(call.apply(*inputs))

    return wrapped


def reconstruction_error(
    f: UserFunction, argnums: int | Sequence[int] = 0, *, keep_every: int | None = None
) -> UserFunction:
    """A function of `f`'s arguments: how far off the activations that `invertible` rebuilds are.

    It gives the largest absolute error where a rebuilt value can be compared with an exact one:
    at the arguments, and at each activation that `keep_every` keeps.
    """
    _check_interval(keep_every)

    @own_settings()
    def measure(*args: PyTree, **kwargs: PyTree) -> PyTree:
        call, (xs, kept), _ = _prepared(f, argnums, keep_every, args, kwargs)
        _check_layers(call)
        ys, exact = call.forward(xs, kept)
        # The barrier keeps the compiler from cancelling the forward pass against the backward.
        pulled = call.backward(jax.lax.optimization_barrier(ys), kept, exact, None)
        return jnp.maximum(pulled.drift, largest_error(pulled.unknowns, xs))

    return measure


def _check_layers(call: "_Reversible") -> None:
    if call.keep_every is not None and not backward_pass.layers(call.plan):
        raise ValueError(
            "keep_every counts the steps of a scan and the calls of custom_ivjp functions, and "
            "this function has neither. Apply invertible to each group of layers instead, "
            "which keeps each group's output."
        )


def _check_interval(keep_every: int | None) -> None:
    if keep_every is not None and (not isinstance(keep_every, int) or keep_every < 1):
        raise ValueError(f"keep_every must be a positive integer or None, not {keep_every!r}.")


def _prepared(
    f: UserFunction, argnums: int | Sequence[int], every: int | None, args: PyTree, kwargs: PyTree
) -> tuple["_Reversible", tuple[list[Array], list[Array]], Callable[[list[Array]], PyTree]]:
    """One call's plan, its inputs, and the function that makes `f`'s result from its outputs."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= i < len(args) for i in chosen):
        raise ValueError(f"argnums is {argnums}, but there are {len(args)} positional arguments.")
    rebuilt = {i % len(args): args[i] for i in chosen}
    xs = jax.tree.leaves(rebuilt)

    def of_rebuilt(new: dict[int, PyTree]) -> PyTree:
        full = [new.get(i, arg) for i, arg in enumerate(args)]
        return _jaxpr.under_users_settings(f)(*full, **kwargs)

    traced = trace(of_rebuilt, rebuilt)
    # What a ref holds has to be rebuilt too. One from outside is read first, and written last.
    pure = Discharged.of(traced.jaxpr) if _jaxpr.holds_refs(traced.jaxpr) else None
    values, count = pure.read_refs() if pure else [], len(traced.jaxpr.out_avals)
    jaxpr = pure.jaxpr if pure else traced.jaxpr
    graph, kept = _jaxpr.hoist_tracers(lambda *leaves: _jaxpr.run(jaxpr, *values, *leaves), *xs)
    kept = [_jaxpr.beside(array, xs[0]) for array in kept] if xs else kept
    try:
        call = _Reversible(graph, xs, kept, every)
    except PlanningError as stuck:
        names = [name for i in sorted(rebuilt) for name in leaf_names(args[i], f"argument {i}")]
        raise refusal(stuck, names) from None

    def finish(ys: list[Array]) -> PyTree:
        if pure:
            _jaxpr.write_refs(pure, ys[count:], values, xs)
        return traced.out_tree.unflatten(ys[:count])

    return call, ([jnp.asarray(x) for x in xs], kept), finish


class _Reversible:
    """A graph and the plan that undoes it. Its inputs are the leaves to rebuild, then the kept.

    The rules that use it outlive the trace that made it, so it holds no tracer.
    """

    def __init__(self, graph: Graph, xs: list[Array], kept: list[Array], every: int | None) -> None:
        self.graph, self.count, self.keep_every = graph, len(xs), every
        self.jaxpr = quiet = jax.make_jaxpr(lambda *inputs: graph(*inputs))(*xs, *kept)
        if self.jaxpr.effects:  # the backward pass runs the function again, but not its effects
            quiet = jax.make_jaxpr(lambda *inputs: quietly(lambda: graph(*inputs)))(*xs, *kept)
        problem = Problem(range(len(xs)), range(len(graph.outputs)))
        self.plan = make_plan(quiet, problem, PlanSettings(rebuilding=True), Location.here())

    def apply(self, xs: list[Array], kept: list[Array]) -> list[Array]:
        """The graph's outputs, with the backward pass that suits it."""
        if any(map(_may_be_replaced, all_eqns(self.jaxpr))):
            return self._for_a_handler(xs, kept)
        if any(eqn.primitive.name == "io_callback" for eqn in all_eqns(self.jaxpr)):
            warnings.warn(
                "invertible can't run an io_callback again, so this function's activations are "
                "stored. Move the callback outside it, or use jax.debug.callback.",
                stacklevel=_jaxpr.user_stack_level(),
            )
            return self.graph(*xs, *kept)

        @jax.custom_vjp
        def gemsbok_reversible(xs: list[Array], kept: list[Array]) -> list[Array]:
            return self.graph(*xs, *kept)

        @own_settings()
        def forward(xs: list[Array], kept: list[Array]) -> tuple[list[Array], PyTree]:
            ys, exact = self.forward(xs, kept)
            return ys, (ys, kept, exact)

        @own_settings()
        def backward(saved: PyTree, cotangents: list[Array]) -> tuple[PyTree, PyTree]:
            ys, kept, exact = saved
            pulled = self.backward(ys, kept, exact, cotangents).cotangents
            flat = [pulled.get(i) for i in range(len(self.graph.inputs))]
            return flat[: self.count], flat[self.count :]

        gemsbok_reversible.defvjp(forward, backward)
        return gemsbok_reversible(xs, kept)

    def _for_a_handler(self, xs: list[Array], kept: list[Array]) -> list[Array]:
        """A handler will change the function, and plans the new one when it meets this jit."""
        sizes = self.count, len(self.graph.inputs), len(self.graph.outputs), self.keep_every
        name = "gemsbok_reversible_" + "_".join(map(str, sizes))
        return named_jit(name, self.graph, functools.partial(_changed, *sizes))(*xs, *kept)

    def forward(self, xs: list[Array], kept: list[Array]) -> tuple[list[Array], Kept]:
        if self.keep_every is None:
            return self.graph(*xs, *kept), {}
        ys, exact = backward_pass.forward_keeping(self.plan, [*xs, *kept], self.keep_every)
        return self.graph(*xs, *kept) if self.jaxpr.effects else ys, exact

    def check_backward(self, xs: list[Array], kept: list[Array]) -> None:
        """Raise now what the backward pass would raise, if it needs a value that is lost."""

        def both_ways(xs: list[Array], kept: list[Array]) -> None:
            ys, exact = quietly(lambda: self.forward(xs, kept))
            self.backward(ys, kept, exact, [y if has_tangent(y) else None for y in ys])

        jax.eval_shape(both_ways, xs, kept)

    def backward(self, ys: list[Array], kept: list[Array], exact: Kept, cts: PyTree) -> Pulled:
        """Without cotangents `cts`, this only rebuilds the inputs."""
        given = dict(enumerate(kept, self.count))
        backprop = Backprop(self.plan, given, ys, exact, self.keep_every or 1)
        if cts is None:
            return backprop.pull({}, [])
        wanted = [i for i, x in enumerate(self.graph.inputs) if has_tangent(x.aval)]
        return backprop.pull(dict(enumerate(cts)), wanted)


def _may_be_replaced(eqn: JaxprEqn) -> bool:
    if eqn.primitive is effect_p:
        return active_handlers().replaces(eqn.params["call"].operation)
    return eqn.primitive in active_handlers().replaced


def _changed(count: int, inputs: int, outputs: int, every: int | None, step: HandledEqn) -> Result:
    """Carry a handler through an `invertible` function, and make what comes of it invertible.

    The activations are stored if the changed function loses information, as after most plants,
    or if a grad inside the handler has already taken the function apart.
    """
    body = _jaxpr.closed(step.params["jaxpr"])

    def handled(xs: Sequence[Array]) -> Result:
        return step.run(body, [*xs, *step.args[count:]])

    xs = list(step.args[:count])
    changed = trace(handled, xs)  # once only, since a handler's rules are the user's Python
    if (len(body.in_avals), len(body.out_avals)) == (inputs, outputs):
        with contextlib.suppress(NonInvertibleError):
            call, arrays, finish = _prepared(changed, 0, every, (xs,), {})
            call.check_backward(*arrays)
            return finish(call.apply(*arrays))
    return changed(xs)
