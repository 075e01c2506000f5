"""Trace functions of pytrees once, and run or trim what was traced."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var

from gemsbok._jaxpr.equations import bind, bodies, closed, walk, with_consts
from gemsbok._jaxpr.pruning import needed_equations
from gemsbok._jaxpr.pruning import used_inputs as used_inputs
from gemsbok._jaxpr.pruning import without_dead_code as without_dead_code
from gemsbok._jaxpr.refs.discharge import Discharged, holds_refs
from gemsbok._jaxpr.types import is_inexact, is_key


def is_array(leaf: Any) -> bool:
    """Whether JAX can trace a pytree leaf, as it can't a string or a function."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | bool | int | float | complex) or hasattr(leaf, "aval")


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree with its arrays taken out. Its other leaves stay as they were."""

    tree: Any
    others: tuple[Any, ...]

    @classmethod
    def partition(
        cls, value: Any, is_dynamic: Callable[[Any], bool] = is_array
    ) -> tuple[list[Any], "Skeleton"]:
        leaves, tree = jax.tree.flatten(value)
        arrays = [leaf for leaf in leaves if is_dynamic(leaf)]
        return arrays, cls(tree, tuple(None if is_dynamic(leaf) else leaf for leaf in leaves))

    def combine(self, arrays: Iterable[Any]) -> Any:
        supply = iter(arrays)
        return self.tree.unflatten([next(supply) if o is None else o for o in self.others])


@dataclass(frozen=True, eq=False)
class Traced:
    """A traced function of pytrees. Calling it replays the jaxpr, not the Python.

    `captured` holds the tracers that the function closed over. They can be passed anew, so
    that a rule which JAX calls later holds no tracer of a trace that has ended.
    """

    jaxpr: ClosedJaxpr
    out_tree: Any

    @property
    def captured(self) -> list[Any]:
        return [const for const in self.jaxpr.consts if isinstance(const, jax.core.Tracer)]

    @property
    def out_types(self) -> Any:
        return self.out_tree.unflatten(self.jaxpr.out_avals)

    def detached(self) -> "Traced":
        """The same with its own copy of each NumPy constant, to be kept for long.

        While JAX's cast of an array is alive, JAX reuses it, even if the array has since changed.
        """
        consts = [np.array(c) if isinstance(c, np.ndarray) else c for c in self.jaxpr.consts]
        return Traced(with_consts(self.jaxpr, consts), self.out_tree)

    def with_captured(self, captured: Sequence[Any]) -> ClosedJaxpr:
        supply = iter(captured)
        consts = [next(supply) if isinstance(c, jax.core.Tracer) else c for c in self.jaxpr.consts]
        return with_consts(self.jaxpr, consts)

    def __call__(self, *args: Any, captured: Sequence[Any] | None = None) -> Any:
        return self.part(lambda out: out, *args, captured=captured, with_effects=True)

    def part(
        self,
        select: Callable[[Any], Any],
        *args: Any,
        captured: Sequence[Any] | None = None,
        with_effects: bool = False,
    ) -> Any:
        """`select(self(*args))`, running only the equations that it needs.

        Without `with_effects` it reads the refs from outside, and leaves them as they were.
        """
        whole = self.jaxpr if captured is None else self.with_captured(captured)
        if not with_effects and holds_refs(whole):
            pure, leaves = Discharged.of(whole), jax.tree.leaves(args)
            values = pure.read_refs()
            return trace(lambda: self.out_tree.unflatten(pure(values, leaves)[0])).part(select)
        jaxpr, consts = whole.jaxpr, whole.consts
        tree: Any
        wanted, tree = jax.tree.flatten(select(self.out_tree.unflatten(jaxpr.outvars)))
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        env = dict(zip(inputs, [*consts, *jax.tree.leaves(args)], strict=True))
        eqns = jaxpr.eqns if with_effects else needed_equations(jaxpr.eqns, wanted)[0]
        return tree.unflatten(walk(eqns, env, wanted, _rebind))

    def depends(self, select: Callable[[Any], Any]) -> list[bool]:
        """For each input leaf, whether `select(result)` may depend on it."""
        jaxpr = self.jaxpr.jaxpr
        wanted = jax.tree.leaves(select(self.out_tree.unflatten(jaxpr.outvars)))
        needed = needed_equations(jaxpr.eqns, wanted)[1]
        return [var in needed for var in jaxpr.invars]


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace a function on pytrees of arrays or of their types."""
    trees: list[Any] = []
    in_tree: Any

    def flat(*leaves: Any) -> list[Any]:
        out, tree = jax.tree.flatten(function(*in_tree.unflatten(leaves)))
        trees.append(tree)
        return out

    leaves, in_tree = jax.tree.flatten(args)
    jaxpr = jax.make_jaxpr(flat)(*leaves)
    return Traced(jaxpr, trees[0])


def cancel_reshapes(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with an array that is reshaped and then reshaped back left as it was.

    A scan's gradient stores each variable that it needs, even one that equals an input or output.
    """

    def direct(*args: Any) -> Any:
        traced, origins = trace(function, *args), dict[Any, Any]()

        def step(eqn: JaxprEqn, values: list[Any]) -> Sequence[Any]:
            if _only_reshapes(eqn):
                (old,), (new,) = eqn.invars, eqn.outvars
                origins[new] = origin = origins.get(old, values[0])
                if jax.typeof(origin) == new.aval:
                    return [origin]
            return _rebind(eqn, values)

        jaxpr = traced.jaxpr.jaxpr
        inputs = [*traced.jaxpr.consts, *jax.tree.leaves(args)]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        return traced.out_tree.unflatten(walk(jaxpr.eqns, env, jaxpr.outvars, step))

    return direct


def _only_reshapes(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("broadcast_in_dim", "slice", "squeeze") or len(eqn.invars) != 1:
        return False
    old, new = (atom.aval.size for atom in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return isinstance(eqn.invars[0], Var) and old == new and axes == sorted(axes)


def vary_only(
    function: Callable[[Sequence[Any]], Any], point: Sequence[Any], chosen: Sequence[int]
) -> Callable[..., Any]:
    """A function of a list, as a function of the chosen items, with the others fixed at a point."""

    def partial(*values: Any) -> Any:
        given = dict(zip(chosen, values, strict=True))
        return function([given.get(i, x) for i, x in enumerate(point)])

    return partial


def trace_rules(
    primitive: Primitive, params: Mapping[str, Any], body: ClosedJaxpr
) -> ClosedJaxpr | None:
    """What grad would run for a call with a custom derivative. None if grad would fail."""

    def forward_and_back(*args: Any) -> Any:
        chosen = [i for i, x in enumerate(args) if i >= params["num_consts"] and is_inexact(x)]
        call = vary_only(
            lambda xs: list(filter(is_inexact, bind(primitive, xs, params))), args, chosen
        )
        out, pullback = jax.vjp(call, *(args[i] for i in chosen))
        return pullback(out)

    try:
        return jax.make_jaxpr(forward_and_back)(*body.in_avals)
    except Exception:  # the user's rule may raise anything, and nobody has asked for it yet
        return None


def is_same_jit(function: Callable[..., Any], body: ClosedJaxpr) -> bool:
    """Whether a function of the body's inputs does nothing but call a jit with that body."""
    try:
        traced = jax.make_jaxpr(function)(*body.in_avals)
    except Exception:  # the body's inputs may be anything, and so may the complaint
        return False
    for eqn in traced.eqns:
        is_whole = eqn.primitive.name == "jit" and list(eqn.outvars) == list(traced.jaxpr.outvars)
        if is_whole and _sources(eqn.invars, traced) == list(traced.jaxpr.invars):
            own = closed(eqn.params["jaxpr"])
            return own is body or (_words(own) == _words(body) and _same_constants(own, body))
    return False


def _same_constants(first: ClosedJaxpr, second: ClosedJaxpr) -> bool:
    """The text of a jaxpr doesn't show the values of its arrays."""
    ours, theirs = list(_constants(first)), list(_constants(second))
    return len(ours) == len(theirs) and all(map(_same_array, ours, theirs))


def _constants(body: ClosedJaxpr) -> Iterator[Any]:
    yield from body.consts
    atoms = [*(atom for eqn in body.eqns for atom in eqn.invars), *body.jaxpr.outvars]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for eqn in body.eqns:
        for inner in bodies(eqn.params):
            yield from _constants(inner)


def _same_array(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if any(isinstance(x, jax.core.Tracer | jax.Ref) or is_key(x) for x in (first, second)):
        return False
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()


def _words(body: ClosedJaxpr) -> list[str]:
    """The text, less its layout and the mesh that was set when JAX happened to cache a part."""
    text = re.sub(r"ctx_mesh=Mesh\((?:[^()]|\([^()]*\))*\)", "", str(body))
    text = text.replace("RightsOnly(Right(None))", "None")  # as 0.11 respells a trimmed scan's leaf
    return re.findall(r"[\[\]]|[^\s;\[\]]+", text)


def _sources(atoms: Sequence[Any], jaxpr: ClosedJaxpr) -> list[Any]:
    """The atoms, looking through casts that change only whether a type is weak."""
    casts = {
        eqn.outvars[0]: eqn.invars[0]
        for eqn in jaxpr.eqns
        if eqn.primitive.name == "convert_element_type"
        and getattr(eqn.invars[0].aval, "dtype", None) == eqn.params["new_dtype"]
    }
    return [casts.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def _rebind(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    return bind(eqn.primitive, args, eqn.params)
