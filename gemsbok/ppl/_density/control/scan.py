"""Find the law of a scan that draws."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
from jax import Array

from gemsbok._analysis import is_elementwise
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Function, Node, Scan, Value, only_outputs, run, run_nodes
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.control.hidden_markov import HiddenChain, MarkovPath
from gemsbok.ppl._density.control.kalman import HiddenNormal, left_for_later
from gemsbok.ppl._density.control.loop import Loop, ScanCall, Solver
from gemsbok.ppl._density.draws.find_draws import draws_in
from gemsbok.ppl._density.draws.samplers import SamplerSource
from gemsbok.ppl._density.law import ModelNode, RandomNode
from gemsbok.ppl._density.rules.distribution import is_draw

# The ways to integrate out a hidden carry, in the order in which they are tried.
SOLVERS: Sequence[Solver] = (HiddenChain.find, HiddenNormal.find)


def steps_for_scan(outer: Body, node: Node) -> list[ModelNode]:
    """One draw for the random ys, and a node for each other result that they determine."""
    call = ScanCall(Scan.of(node.params), node.inputs, node.outputs, node.location)
    if outer.split_draws:
        call = _with_noise_inside(outer, call)
    if outer.keyed.isdisjoint(call.inputs):
        return []
    body, is_wanted = call.scan.body, call.wanted_by(outer)
    if not draws_in({"body": body if is_wanted is None else only_outputs(body, is_wanted)}):
        return []
    loop = Loop(outer, call, SOLVERS)
    outer.reruns[node] = loop.rerun
    try:
        law = MarkovPath.find(loop) or loop.law()
    except NoDensityError as refusal:
        if (solved := loop.solved(loop.observed)) is not None:
            return [RandomNode(solved, node.location)]
        if steps := left_for_later(loop, refusal):
            return steps
        raise
    known = [*law.inputs, *law.outputs]
    rebuilds = {v: Function("scan", partial(law.rebuilt, place)) for place, v in loop.derived}
    derived = [Node(f, {}, known.copy(), [v], node.location) for v, f in rebuilds.items()]
    return [RandomNode(law, node.location), *derived]


def _with_noise_inside(outer: Body, call: ScanCall) -> ScanCall:
    """Move draws that were made for all steps at once, and that only the scan reads, into it."""
    scan = call.scan
    consts, carry, xs = scan.split_inputs(call.inputs)
    chains = {i: chain for i, x in enumerate(xs) if (chain := _noise_chain(x, outer, xs))}
    if not chains:
        return call
    nodes = [node for chain in chains.values() for node in chain]
    made = {node.outputs[0] for node in nodes}
    needed = dict.fromkeys(v for node in nodes for v in node.inputs if v not in made)
    shared, by_step = [v for v in needed if not v.shape], [v for v in needed if v.shape]
    kept = [x for i, x in enumerate(xs) if i not in chains]
    drawn = [chain[0].outputs[0] for chain in chains.values()]

    def step(*args: Array) -> list[Array]:
        own = dict(zip([*shared, *consts, *carry, *kept, *by_step], args, strict=True))
        for draw, *rest in chains.values():
            key, *params = (own[value] for value in draw.inputs)
            row = draw.params["call"].operation.source.row()
            with draw.location.applied():
                (own[draw.outputs[0]],) = row.sample(key, params)
            run_nodes(rest, own)
        passed = args[len(shared) : len(shared) + len(consts) + len(carry)]
        return [*run(scan.body, *passed, *(own[x] for x in xs)), *(own[x] for x in drawn)]

    avals = [v.aval for v in shared] + scan.body.in_avals[: len(consts) + len(carry)]
    rows = [v.aval.update(shape=v.shape[1:]) for v in [*kept, *by_step]]
    body = jax.make_jaxpr(step)(*avals, *rows)
    moved = replace(scan, body=body, num_consts=len(shared) + len(consts))
    inputs = [*shared, *consts, *carry, *kept, *by_step]
    return call._replace(scan=moved, inputs=inputs, moved=drawn)


def _noise_chain(x: Value, outer: Body, xs: list[Value]) -> list[Node] | None:
    """A draw with scalar parameters, and the elementwise nodes from it to x."""
    node = x.node
    if node is None or outer.readers[x] != 1 or xs.count(x) > 1:
        return None
    if is_draw(node):
        call = node.params["call"]
        source = call.operation.source
        is_plain = isinstance(source, SamplerSource) and not call.lanes and not call.masked
        fits = is_plain and source.recipe.has_scalar_parameters(node.inputs[1:])
        return [node] if fits and node.inputs[0] in outer.keyed else None
    if not is_elementwise(node) or any(v.shape not in ((), x.shape) for v in node.inputs):
        return None
    chains = [c for v in set(node.inputs) if v.shape and (c := _noise_chain(v, outer, xs))]
    return [*chains[0], node] if len(chains) == 1 else None
