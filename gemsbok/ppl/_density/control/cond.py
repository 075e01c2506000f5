"""Find the law of a cond that draws."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import jax.numpy as jnp
from jax import Array, lax

from gemsbok._jaxpr import Graph, Node, Value, is_key, only_outputs
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.draws.find_draws import draws_in
from gemsbok.ppl._density.env import Context, Env
from gemsbok.ppl._density.law import Law, ModelNode, RandomNode, Subgraph
from gemsbok.ppl._density.observation import (
    Observation,
)
from gemsbok.ppl._density.recovery import (
    Found,
)
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.rules.mixtures import Chosen
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span


class _Arm(Law):
    """The law of an arm's outputs. `passed` gives the outer value for each of the arm's inputs."""

    def __init__(self, subgraph: Subgraph, inner: Law, passed: dict[Value, Value]) -> None:
        super().__init__(subgraph, inner)
        self.inner, self.passed, self.draws = inner, passed, inner.draws
        self.cell_ndims, self.support = inner.cell_ndims, inner.support

    @cached_property
    def has_mass(self) -> bool:
        return self.inner.has_mass

    def _inside(self, env: Env) -> Env:
        return Env({own: env[outer] for own, outer in self.passed.items()})

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.inner.score(self._inside(env), ys, slack)

    def mass(self, env: Env, span: Span) -> Array:
        return self.inner.mass(self._inside(env), span)

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        return self.inner.score_seen(self._inside(env), given)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        return self.inner.recover(self._inside(env), key, given)


class _Branches(Chosen):
    """A cond. Only the arm that is taken is scored, so the others' NaNs reach no gradient."""

    def __init__(self, subgraph: Subgraph, arms: Sequence[_Arm], inputs: list[Value]) -> None:
        super().__init__(subgraph, arms, lambda env: env[inputs[0]])
        self.inputs, self.draws = inputs, [draw for arm in arms for draw in arm.draws]

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_with_gaps(env, Observation.of(ys, slack=slack))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        dims, cells = [], self.cells

        def arm(part: Law, *arrays: Array) -> tuple[Array, Array]:
            score = part.score_seen(Env(dict(zip(self.inputs, arrays, strict=True))), given)
            score = score.reduced(self.cell_ndims).spread(cells)
            dims.append(score.dims if isinstance(score.dims, int) else -1)
            return score.logp.astype(float), jnp.broadcast_to(score.dims, cells).astype(int)

        arms = [partial(arm, part) for part in self.parts]
        logp, counted = lax.switch(self.index(env), arms, *(env[value] for value in self.inputs))
        return Score(logp, dims[0] if set(dims) == {dims[0]} and dims[0] >= 0 else counted)

    def axis_of(self, value: Value, axis: int) -> int | None:
        return None


def _as_selects(node: Node, context: Context) -> list[ModelNode]:
    """A cond between two arms as both arms and a `where`, which may then test a draw's own size."""
    cast, graph = node.inputs[0].node, Graph([])
    if cast is None or cast.name != "convert_element_type" or cast.inputs[0].dtype != bool:
        return []
    at, branches = node.location, node.params["branches"]
    arms = [graph.splice(arm, node.inputs[1:], caller=at) for arm in branches]
    for output, *cases in zip(node.outputs, *arms, strict=True):
        graph.nodes.append(Node(lax.select_n_p, {}, [cast.inputs[0], *cases], [output], at))
    context.open.update(graph.downstream(context.open))
    return list(graph.nodes)


def steps_for_cond(outer: Body, node: Node) -> list[ModelNode]:
    """One draw, whose law is that of the arm that the index names."""
    if outer.split_draws and outer.keyed.isdisjoint(node.inputs):
        return _as_selects(node, outer.context)
    operands = node.inputs[1:]
    keyed = [i for i, value in enumerate(operands) if value in outer.keyed]
    branches = node.params["branches"]
    is_read = None if outer.is_wanted is None else [outer.readers[v] > 0 for v in node.outputs]
    read = tuple(arm if is_read is None else only_outputs(arm, is_read) for arm in branches)
    if not keyed or node.inputs[0] in outer.keyed or not draws_in({"branches": read}):
        return []
    bodies = [outer.inner(arm, keyed, operands, node.location, is_read) for arm in branches]
    outer.reruns[node] = partial(_rerun, node, bodies)
    outer.keyed.update(filter(is_key, node.outputs))
    places = [i for i, v in enumerate(node.outputs) if outer.readers[v] and not is_key(v)]
    subgraph = Subgraph(outer.context, [], [node.outputs[i] for i in places])
    arms, deriver = [], Deriver(RULES, may_be_fixed=True)
    for body in bodies:
        inner = deriver.derive(body.subgraph([body.graph.outputs[i] for i in places]))
        pairs = zip(body.graph.inputs, operands, strict=True)
        passed = {own: v for own, v in pairs if body.readers[own] and v not in outer.keyed}
        arms.append(_Arm(subgraph, inner, passed))
    inputs = dict.fromkeys([node.inputs[0], *(v for arm in arms for v in arm.passed.values())])
    return [RandomNode(_Branches(subgraph, arms, list(inputs)), node.location)]


def _rerun(
    node: Node, bodies: Sequence[Body], read: Callable[[Value], Array], found: Found
) -> list[Array]:
    index, *operands = map(read, node.inputs)
    return lax.switch(index, [partial(body.rerun, found=found) for body in bodies], operands)
