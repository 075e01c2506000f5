"""Laws of scans and conds that draw."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gemsbok._analysis import is_elementwise
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Function, Graph, Node, Scan, Value, is_key, run
from gemsbok.ppl._density.body import CONTROL, Body, is_draw
from gemsbok.ppl._density.control.hidden_markov import HiddenChain, MarkovPath
from gemsbok.ppl._density.control.scan import Loop
from gemsbok.ppl._density.derive import derive
from gemsbok.ppl._density.draws.find_draws import draws_in
from gemsbok.ppl._density.draws.samplers import SamplerSource
from gemsbok.ppl._density.law import Env, Law, ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.rules.mixtures import Chosen
from gemsbok.ppl._density.scores import Score, Span


class _Arm(Law):
    """The law of a body's outputs, as one of the values outside it."""

    how = ""

    def __init__(self, region: Subgraph, inner: Law, passed: dict[Value, Value]) -> None:
        super().__init__(region, inner)
        self.inner, self.passed = inner, passed
        for name in ("cell_ndims", "measure", "is_integer", "bounds", "free"):
            setattr(self, name, getattr(inner, name))

    @cached_property
    def has_mass(self) -> bool:  # type: ignore[override]
        return self.inner.has_mass

    def _inside(self, env: Env) -> Env:
        return Env({own: env[outer] for own, outer in self.passed.items()})

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        return self.inner.score(self._inside(env), ys, slack)

    def mass(self, env: Env, span: Span) -> Any:
        return self.inner.mass(self._inside(env), span)


class _Branches(Chosen):
    """A cond. Only the arm that is taken is scored, so the others' NaNs reach no gradient."""

    def __init__(self, region: Subgraph, arms: Sequence[_Arm], inputs: list[Value]) -> None:
        super().__init__(region, arms, lambda env: env[inputs[0]])
        self.inputs = inputs

    @property
    def draws(self) -> list[Any]:
        return [draw for arm in self.parts for draw in arm.parts[0].draws]

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        dims, cells = [], self.shape[: self.cell_ndims]

        def arm(part: Law, *arrays: Any) -> tuple[Any, Any]:
            score = part.score(Env(dict(zip(self.inputs, arrays, strict=True))), ys, slack)
            score = score.reduced(self.cell_ndims)
            dims.append(score.dims if isinstance(score.dims, int) else None)
            return jnp.broadcast_to(score.logp, cells).astype(float), jnp.broadcast_to(
                score.dims, cells
            ).astype(int)

        arms = [partial(arm, part) for part in self.parts]
        logp, counted = lax.switch(self.index(env), arms, *(env[value] for value in self.inputs))
        return Score(logp, dims[0] if None not in dims and len(set(dims)) == 1 else counted)

    def axis_of(self, value: Value, axis: int) -> int | None:
        return None


def _as_selects(node: Node) -> list[ModelNode]:
    """A cond between two arms as both arms and a `where`, which may then test a draw's own size."""
    cast, graph = node.inputs[0].node, Graph([])
    if cast is None or cast.name != "convert_element_type" or cast.inputs[0].dtype != bool:
        return []
    arms = [
        graph.splice(arm, node.inputs[1:], caller=node.location) for arm in node.params["branches"]
    ]
    for output, *cases in zip(node.outputs, *arms, strict=True):
        graph.nodes.append(
            Node(lax.select_n_p, {}, [cast.inputs[0], *cases], [output], node.location)
        )
    return list(graph.nodes)


def _cond(outer: Body, node: Node) -> list[ModelNode]:
    if outer.loosely and outer.keyed.isdisjoint(node.inputs):
        return _as_selects(node)
    if (
        outer.keyed.isdisjoint(node.inputs[1:])
        or node.inputs[0] in outer.keyed
        or not draws_in(node.params)
    ):
        return []
    operands, read = node.inputs[1:], _read(outer)
    keyed = [i for i, value in enumerate(operands) if value in outer.keyed]
    bodies = [
        Body.of(arm, keyed, outer.loosely, (outer.context, operands), node.location)
        for arm in node.params["branches"]
    ]
    outer.keyed.update(filter(is_key, node.outputs))
    places = [i for i, value in enumerate(node.outputs) if value in read and not is_key(value)]
    region = Subgraph(outer.context, [], [node.outputs[i] for i in places])
    arms = []
    for body in bodies:
        inner = derive(body.region([body.graph.outputs[i] for i in places]), may_be_fixed=True)
        pairs = zip(body.graph.inputs, operands, strict=True)
        arms.append(
            _Arm(region, inner, {own: value for own, value in pairs if value not in outer.keyed})
        )
    inputs = [value for value in dict.fromkeys(node.inputs) if value not in outer.keyed]
    return [RandomNode(_Branches(region, arms, inputs), node.location)]


def _read(body: Body) -> set[Value]:
    return {*body.graph.outputs, *(value for node in body.graph.nodes for value in node.inputs)}


def _scan(outer: Body, node: Node) -> list[ModelNode]:
    scan, inputs = Scan.of(node.params), node.inputs
    if outer.loosely:
        scan, inputs = _with_noise_inside(outer, scan, inputs)
    if outer.keyed.isdisjoint(inputs) or not draws_in({"body": scan.body}):
        return []
    loop = Loop(outer, scan, inputs, node, _read(outer))
    try:
        law: Law = MarkovPath.find(loop) or loop.law()
    except NoDensityError:
        if (chain := HiddenChain.find(loop)) is None:
            raise
        law = chain
    # The final carry, and ys that aren't random, are functions of the ys that are.
    derived = [
        Node(
            Function("scan", partial(loop.rebuilt, law, place)),
            {},
            [*law.inputs, *law.outputs],
            [value],
            node.location,
        )
        for place, value in loop.derived
    ]
    return [RandomNode(law, node.location), *derived]


def _with_noise_inside(outer: Body, scan: Scan, inputs: list[Value]) -> tuple[Scan, list[Value]]:
    """Move draws that were made for all steps at once, and that only the scan reads, into it."""
    consts, carry, xs = scan.split_inputs(inputs)
    readers = [
        value for node in outer.graph.nodes for value in set(node.inputs)
    ] + outer.graph.outputs
    chains = {i: chain for i, x in enumerate(xs) if (chain := _noise_chain(x, outer, readers, xs))}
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

    def step(*args: Any) -> list[Any]:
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


def _noise_chain(x: Value, outer: Body, readers: list[Value], xs: list[Value]) -> list[Node] | None:
    """A draw with scalar parameters, and the elementwise nodes from it to x."""
    node = x.node
    if node is None or readers.count(x) != 1 or xs.count(x) > 1:
        return None
    if is_draw(node):
        call = node.params["call"]
        source = call.operation.source
        is_plain = isinstance(source, SamplerSource) and not call.lanes and not call.masked
        fits = (
            is_plain
            and node.inputs[0] in outer.keyed
            and source.recipe.has_scalar_parameters(node.inputs[1:])
        )
        return [node] if fits else None
    if not is_elementwise(node) or any(v.shape not in ((), x.shape) for v in node.inputs):
        return None
    chains = [c for v in set(node.inputs) if v.shape and (c := _noise_chain(v, outer, readers, xs))]
    return [*chains[0], node] if len(chains) == 1 else None


CONTROL.update(scan=_scan, cond=_cond)
