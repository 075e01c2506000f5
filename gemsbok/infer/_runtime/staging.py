"""Split a function into its code and its data, so that new data compiles nothing.

The function is traced anew for each fit, and every array that it closes over, at any depth,
becomes an argument. What is left is compared equation by equation: equal code shares one
executable, and no value that could go stale is outside the comparison.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from gemsbok._jaxpr import Scan, While, bind, bodies, call_body, context_of, explicit_mesh, trace
from gemsbok.infer._data.copies import on_device
from gemsbok.infer._runtime.processes import agreed, check_same, fetch, is_global
from gemsbok.infer._runtime.signature import of_code


@dataclass(frozen=True)
class _Code:
    signature: Hashable
    out_tree: Any
    jaxpr: ClosedJaxpr = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Staged:
    """A function as a pytree whose leaves are its data. It must not be differentiated again."""

    data: list[Any]
    code: _Code = field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        out = _inline(self.code.jaxpr, [*self.data, *jax.tree.leaves(args)], {})
        return self.code.out_tree.unflatten(out)

    def prepared(self) -> Callable[..., Any]:
        """The function, with the work that depends on the data alone done now, outside any loop."""
        body = self.code.jaxpr
        jaxpr, count = body.jaxpr, len(self.data)
        env = dict(zip(jaxpr.constvars, body.consts, strict=True))
        env.update(zip(jaxpr.invars, self.data, strict=False))
        once, again = _split(jaxpr.eqns, jaxpr.invars[:count])
        _evaluate(once, env, [], {})

        def rest(*args: Any) -> Any:
            given = dict(zip(jaxpr.invars[count:], jax.tree.leaves(args), strict=True))
            return self.code.out_tree.unflatten(_evaluate(again, env | given, jaxpr.outvars, {}))

        return rest

    def run(self, *args: Any) -> Any:
        """Compile if need be, call, and return NumPy arrays."""
        return fetch(_call(self, *self.in_step(args)))

    def in_step(self, args: Any) -> Any:
        """The arguments of a call. Processes that share the data meet first, and agree on them."""
        return agreed(args, "evaluating the model") if self.is_global else args

    def check_same(self) -> None:
        check_same(
            "preparing the model",
            {"data": self.data, "programs": _outline(self.code.jaxpr)},
            "Give each the same program and the same data. If each holds some of the rows, join "
            "them with jax.make_array_from_process_local_data.",
        )

    @property
    def is_global(self) -> bool:
        return any(map(is_global, self.data))

    @property
    def is_sharded(self) -> bool:
        return any(len(array.sharding.device_set) > 1 for array in self.data)

    @property
    def width(self) -> int:
        """The elements in its largest array: a guide to how many calls fit in memory at once."""
        jaxpr = self.code.jaxpr.jaxpr
        variables: list[Any] = [v for eqn in jaxpr.eqns for v in (*eqn.invars, *eqn.outvars)]
        variables += jaxpr.outvars
        return max((v.aval.size for v in variables), default=1)


@jax.jit
def _call(staged: Staged, *args: Any) -> Any:
    return staged(*args)


def stage(function: Callable[..., Any], data: Any, *examples: Any) -> Staged:
    """`lambda *args: function(data, *args)`, for arguments of the examples' types."""
    traced = trace(function, data, *examples)
    found: dict[int, Any] = {}
    _collect(traced.jaxpr, found)

    whole = _replicator([*found.values(), *jax.tree.leaves(data)])

    def open_function(constants: list[Any], data: Any, *args: Any) -> list[Any]:
        lifted = dict(zip(found, constants, strict=True))
        return whole(_inline(traced.jaxpr, jax.tree.leaves((data, whole(args))), lifted))

    arrays = [on_device(x) for x in found.values()]
    jaxpr = jax.make_jaxpr(open_function)(arrays, data, *examples)
    arrays += map(on_device, jax.tree.leaves(data))
    staged = Staged(arrays, _Code(of_code(jaxpr), traced.out_tree, jaxpr))
    if staged.is_global:
        staged.check_same()
    return staged


def _replicator(data: list[Any]) -> Callable[[Any], Any]:
    """Stops the data's sharding from spreading to a sampler's state, which every process reads."""
    for array in filter(is_global, data):
        if isinstance(array.sharding, jax.NamedSharding) and not explicit_mesh(array):
            everywhere = array.sharding.update(spec=jax.P())
            return lambda tree: lax.with_sharding_constraint(tree, everywhere)
    return lambda tree: tree


def _outline(body: ClosedJaxpr) -> str:
    """The operations, shapes and numbers in some code, with nothing particular to a process."""
    lines = []
    for eqn in body.eqns:
        numbers = [x.val for x in eqn.invars if isinstance(x, Literal)]
        lines.append(f"{eqn.primitive} {numbers} {[v.aval for v in eqn.outvars]}")
        lines += map(_outline, bodies(eqn.params))
    return "\n".join(lines)


def differentiable(value_and_grad: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function for libraries that take the gradient themselves, from one that returns both."""

    @jax.custom_vjp
    def function(x: Any) -> Any:
        return value_and_grad(x)[0]

    def backward(gradient: Any, cotangent: Any) -> tuple[Any]:
        return (jax.tree.map(lambda g: cotangent * g, gradient),)

    function.defvjp(value_and_grad, backward)
    return function


def _entered(eqn: JaxprEqn) -> Sequence[ClosedJaxpr]:
    """The bodies of an equation whose constants can be lifted out."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return [Scan.of(params).body]
    if name == "while":  # under vmap each lane has its own test, which while_loop can't rebuild
        loop = While.of(params)
        return [] if getattr(loop.test.out_avals[0], "shape", ()) else [loop.test, loop.body]
    if name == "cond" and not params.get("branches_platforms"):
        return params["branches"]
    # A checkpoint must stay whole to save its memory.
    body = None if name == "remat2" else call_body(eqn.primitive, params)
    return [] if body is None else [body]


def _collect(body: ClosedJaxpr, found: dict[int, Any]) -> None:
    atoms = [*(atom for eqn in body.eqns for atom in eqn.invars), *body.jaxpr.outvars]
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    arrays = [x for x in literals if np.ndim(x) or isinstance(x, jax.Array)]
    found.update((id(x), x) for x in [*body.consts, *arrays])
    for eqn in body.eqns:
        for inner in _entered(eqn):
            _collect(inner, found)


def _inline(body: ClosedJaxpr, args: Sequence[Any], lifted: dict[int, Any]) -> list[Any]:
    constants = [lifted.get(id(x), x) for x in body.consts]
    env = dict(zip([*body.jaxpr.constvars, *body.jaxpr.invars], [*constants, *args], strict=True))
    return _evaluate(body.eqns, env, body.jaxpr.outvars, lifted)


def _evaluate(eqns: Any, env: dict[Any, Any], outputs: Any, lifted: dict[int, Any]) -> list[Any]:
    def read(atom: Any) -> Any:
        return lifted.get(id(atom.val), atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in eqns:
        with context_of(eqn):
            results = _step(eqn, list(map(read, eqn.invars)), lifted)
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, outputs))


def _step(eqn: JaxprEqn, args: list[Any], lifted: dict[int, Any]) -> Sequence[Any]:
    inner, name = _entered(eqn), eqn.primitive.name
    if not inner or (not lifted and name in ("scan", "while", "cond")):
        return bind(eqn.primitive, args, eqn.params)
    if name == "scan":
        scan = Scan.of(eqn.params)
        fixed, carry, xs = scan.split_inputs(args)
        carry, ys = scan.loop(
            lambda c, x: scan.split_outputs(_inline(scan.body, [*fixed, *c, *x], lifted)), carry, xs
        )
        return [*carry, *ys]
    if name == "while":
        for_test, for_body, carry = While.of(eqn.params).split_inputs(args)
        return lax.while_loop(
            lambda c: _inline(inner[0], [*for_test, *c], lifted)[0],
            lambda c: _inline(inner[1], [*for_body, *c], lifted),
            carry,
        )
    if name == "cond":
        arms = [lambda xs, arm=arm: _inline(arm, xs, lifted) for arm in inner]
        return lax.switch(args[0], arms, args[1:])
    return _inline(inner[0], args, lifted)


def _split(eqns: Sequence[JaxprEqn], data: Sequence[Var]) -> tuple[list[Any], list[Any]]:
    """The equations to run once, and those to run at each call."""
    stored, constant = set(data), set[Var]()
    once, again = [], []
    for eqn in eqns:
        inputs = [atom for atom in eqn.invars if isinstance(atom, Var)]
        if eqn.effects or not all(v in stored or v in constant for v in inputs):
            again.append(eqn)
        elif constant.issuperset(inputs):  # the compiler folds or fuses these
            constant.update(eqn.outvars)
            once.append(eqn)
            again.append(eqn)
        elif _largest(eqn.outvars) > _largest(inputs) or eqn.primitive.name == "transpose":
            again.append(eqn)  # cheaper to do again than to read from memory
        else:
            stored.update(eqn.outvars)
            once.append(eqn)
    return once, again


def _largest(variables: Sequence[Any]) -> int:
    return max((v.aval.size for v in variables), default=0)
