"""Run a jaxpr again, with each call of a jax.random sampler as one draw.

In a jaxpr, `random.normal(key)` is random bits and arithmetic, from which no density can be read.
`replay` evaluates the jaxpr under the current trace, and binds one `Draw` effect in the place of
each such call. So tracing `replay` gives a jaxpr in which every draw is one equation with a
distribution.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from gemsbok._jaxpr import (
    Graph,
    Node,
    Params,
    Scan,
    Value,
    VmapAxis,
    all_eqns,
    ancestors,
    batch_by_vmap,
    bodies,
    is_jax_function,
    is_random,
    lookup,
    map_bodies,
    unroll,
    wrap_batching_rule,
)
from gemsbok.effects._internal import ARM, ARMS, active_handlers, effect_p, named_jit
from gemsbok.ppl._density.draws.samplers import JIT_NAMES, Call, fold_inlined, recognise_jit
from gemsbok.ppl._sites.draws import Draw, is_deriving
from gemsbok.ppl._sites.operations import RandomSite


def replay(jaxpr: ClosedJaxpr, *args: Array, unroll: int = 0) -> list[Any]:
    """Evaluate under the current trace. Scans that draw are unrolled up to that many steps."""
    graph = Graph.of(jaxpr, lambda _: False)
    for value, arg in zip(graph.inputs, args, strict=True):
        if not isinstance(arg, jax.core.Tracer):  # a sampler's own tables, if a scan hoisted them
            value.const = arg
    graph = fold_inlined(graph)
    # Folding leaves a sampler's insides unused. Side effects, and what a handler awaits, stay.
    awaited = [node for node in graph.nodes if node.eqn is not None and node.eqn.effects]
    needed = {*awaited, *ancestors([*graph.outputs, *(v for n in awaited for v in n.inputs)])}
    graph.nodes = [node for node in graph.nodes if node in needed]
    for node in graph.nodes:
        if _is_jaxs_jit(node, ["_poisson"]):
            node.inputs = list(map(_before_narrowing, node.inputs))
    env = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        inputs = [lookup(env, value) for value in node.inputs]
        with node.location.applied():
            results = _replay_node(node, inputs, unroll)
        env.update(zip(node.outputs, results, strict=True))
    return [lookup(env, value) for value in graph.outputs]


def _is_unclaimed_site(node: Node) -> bool:
    """A site that a handler passed on, and that no other waits for, is just a draw."""
    site = node.params["call"].operation if node.primitive is effect_p else None
    return isinstance(site, RandomSite) and not active_handlers().watches(site)


def _before_narrowing(value: Value) -> Value:
    """Some JAX versions round a rate to float32, which is no part of the model."""
    is_cast = value.node is not None and value.node.name == "convert_element_type"
    source = value.node.inputs[0] if value.node and is_cast else value
    return source if source.dtype == jnp.float64 and value.dtype == jnp.float32 else value


def draws_in(params: Params) -> bool:
    """Whether an equation's bodies hold a draw, or random bits."""
    return any(_draws(eqn) for body in bodies(params) for eqn in all_eqns(body))


def _draws(eqn: JaxprEqn) -> bool:
    operation = eqn.params["call"].operation if eqn.primitive is effect_p else None
    return is_random(eqn) or isinstance(operation, Draw | RandomSite)


def _is_jaxs_jit(node: Node, names: Sequence[str]) -> bool:
    is_named = node.name == "jit" and node.params["name"] in names
    return is_named and is_jax_function(node.params["jaxpr"])


def _replay_node(node: Node, args: list[Any], most_unrolled: int) -> Sequence[Any]:
    again = partial(replay, unroll=most_unrolled)
    if _is_unclaimed_site(node):
        call = node.params["call"]
        return again(jax.make_jaxpr(call.default)(*call.in_types), *args)
    if node.eqn is None or node.primitive is effect_p or not draws_in(node.params):
        return node.apply(args)
    if node.name == "jit" and (draw := recognise_jit(node.params)):
        return [draw(*args)]
    if node.name == "jit" and node.params["name"] in (ARMS, ARM):
        return named_jit(node.params["name"], lambda: again(node.params["jaxpr"], *args))()
    if node.name == "cond":
        arms = [partial(again, arm, *args[1:]) for arm in node.params["branches"]]
        return lax.switch(args[0], arms)
    if node.name == "scan":
        scan, run_body = Scan.of(node.params), lambda body, inputs: again(body, *inputs)
        is_short = 0 < scan.length <= most_unrolled
        return unroll(scan, args, run_body) if is_short else map_bodies(node, args, run_body)
    if node.name == "while":
        return map_bodies(node, args, lambda body, inputs: again(body, *inputs))
    # A sampler that isn't ours to read stays whole, so that the refusal can name it.
    if node.body is None or _is_jaxs_jit(node, ["_orthogonal", *JIT_NAMES]):
        return node.apply(args)
    return again(node.body, *args)


_Args = Sequence[Array]
_Dims = Sequence[int | None]

# A sampler can be recognised only before vmap rewrites it, so these act first, and only while
# a density is being derived.


def _batch_jit(original: Call, axis: VmapAxis, args: _Args, dims: _Dims, **params: Any) -> object:
    if is_deriving() and any(dim is not None for dim in dims) and params["name"] in JIT_NAMES:
        if draw := recognise_jit(params):
            return batch_by_vmap(lambda *lane: [draw(*lane)], axis, args, dims)
        if draws_in(params):
            return batch_by_vmap(partial(replay, params["jaxpr"]), axis, args, dims)
    return original(axis, args, dims, **params)


def _batch_with_draws(
    name: str, original: Call, axis: VmapAxis, args: _Args, dims: _Dims, **params: Any
) -> object:
    def with_draws(body: ClosedJaxpr) -> ClosedJaxpr:
        consts = args[: Scan.of(params).num_consts] if name == "jaxpr" else ()
        known = [(i, x) for i, x in enumerate(consts) if not isinstance(x, jax.core.Tracer)]
        fixed = {i: x for i, x in known if dims[i] is None}

        def replayed(*xs: Array) -> list[Array]:
            return replay(body, *(fixed.get(i, x) for i, x in enumerate(xs)))

        return jax.make_jaxpr(replayed)(*body.in_avals)

    if is_deriving() and draws_in(params):
        held = params[name]
        params[name] = tuple(map(with_draws, held)) if isinstance(held, tuple) else with_draws(held)
    return original(axis, args, dims, **params)


wrap_batching_rule(primitives.jit_p, _batch_jit, "draws")
wrap_batching_rule(lax.cond_p, partial(_batch_with_draws, "branches"), "draws")
wrap_batching_rule(lax.scan_p, partial(_batch_with_draws, "jaxpr"), "draws")
wrap_batching_rule(lax.while_p, partial(_batch_with_draws, "body_jaxpr"), "draws")
