"""Find the law of a scan that draws."""

from dataclasses import replace
from functools import partial

import jax
from jax import Array

from gemsbok._analysis import is_elementwise
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Function, Node, Scan, Value, run
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.control.hidden_markov import HiddenChain, MarkovPath
from gemsbok.ppl._density.control.loop import Loop
from gemsbok.ppl._density.draws.find_draws import draws_in
from gemsbok.ppl._density.draws.samplers import SamplerSource
from gemsbok.ppl._density.law import ModelNode, RandomNode
from gemsbok.ppl._density.rules.distribution import is_draw


def steps_for_scan(outer: Body, node: Node) -> list[ModelNode]:
    """One draw for the random ys, and a node for each other result that they determine."""
    scan, inputs = Scan.of(node.params), node.inputs
    if outer.split_draws:
        scan, inputs = _with_noise_inside(outer, scan, inputs)
    if outer.keyed.isdisjoint(inputs) or not draws_in({"body": scan.body}):
        return []
    loop = Loop(outer, scan, inputs, node)
    try:
        law = MarkovPath.find(loop) or loop.law()
    except NoDensityError:
        if (chain := HiddenChain.find(loop)) is None:
            raise
        return [RandomNode(chain, node.location)]
    known = [*law.inputs, *law.outputs]
    derived = [
        Node(
            Function("scan", partial(law.rebuilt, place)), {}, known.copy(), [value], node.location
        )
        for place, value in loop.derived
    ]
    return [RandomNode(law, node.location), *derived]


def _with_noise_inside(outer: Body, scan: Scan, inputs: list[Value]) -> tuple[Scan, list[Value]]:
    """Move draws that were made for all steps at once, and that only the scan reads, into it."""
    consts, carry, xs = scan.split_inputs(inputs)
    chains = {i: chain for i, x in enumerate(xs) if (chain := _noise_chain(x, outer, xs))}
    if not chains:
        return scan, inputs
    made = {node.outputs[0] for chain in chains.values() for node in chain}
    needed = [
        v for chain in chains.values() for node in chain for v in node.inputs if v not in made
    ]
    shared, by_step = (
        [v for v in dict.fromkeys(needed) if bool(v.shape) is flag] for flag in (False, True)
    )
    kept = [x for i, x in enumerate(xs) if i not in chains]

    def step(*args: Array) -> list[Array]:
        own = dict(zip([*shared, *consts, *carry, *kept, *by_step], args, strict=True))
        for draw, *rest in chains.values():
            key, *params = (own[value] for value in draw.inputs)
            with draw.location.applied():
                own[draw.outputs[0]] = (
                    draw.params["call"].operation.source.row().sample(key, params)[0]
                )
            for node in rest:
                own[node.outputs[0]] = node.apply([own[value] for value in node.inputs])[0]
        start = len(shared)
        return run(
            scan.body, *args[start : start + len(consts) + len(carry)], *(own[x] for x in xs)
        )

    avals = [v.aval for v in shared] + scan.body.in_avals[: len(consts) + len(carry)]
    rows = [v.aval.update(shape=v.shape[1:]) for v in [*kept, *by_step]]
    body = jax.make_jaxpr(step)(*avals, *rows)
    moved = replace(scan, body=body, num_consts=len(shared) + len(consts))
    return moved, [*shared, *consts, *carry, *kept, *by_step]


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
