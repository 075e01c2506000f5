"""Pull cotangents back through a graph, while an inverse plan rebuilds the values on the way.

Ordinary backpropagation visits the nodes from last to first, and reads each one's operands from
storage. Here the operands come from the plan, which also works from the outputs to the inputs. The
two advance together, so each rebuilt activation is used at once and can then be freed.

A *layer* is a step that rebuilds and differentiates in one go: a scan that is undone from its last
carry, or a `custom_ivjp` call. Rounding errors grow with each layer, so the forward pass may keep
the exact input of every k-th one. The *drift* is the largest difference between such a kept
activation and the rebuilt one that it replaces.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gemsbok import _jaxpr
from gemsbok._analysis import MARKER, InlinedNode, has_tangent, is_additive
from gemsbok._jaxpr import Graph, Node, PyTree, Scan, Value, ancestors, lookup
from gemsbok.inverse._custom.registry import parts_of
from gemsbok.inverse._custom.traced_call import replaced
from gemsbok.inverse._execution.run import ElementInfo, ExecutionMode, InverseResult
from gemsbok.inverse._planning.errors import refusal
from gemsbok.inverse._planning.plan import Plan, PlanStep, ScanPlan, fresh
from gemsbok.inverse._planning.state import Failure, PlanningError
from gemsbok.inverse._rules.loops import ByPosition, known_inputs

_MODE = ExecutionMode(None, False, jnp.dtype("float32"))

# Exact activations, by the position of the step that rebuilds them.
Kept = dict[int, PyTree]


class Pulled(NamedTuple):
    """The unknowns, cotangents by input position, and the worst error at a kept activation."""

    unknowns: list[Array]
    cotangents: dict[int, Array]
    drift: Array


def layers(plan: Plan) -> dict[Node, PlanStep]:
    """The steps that are layers, by their node."""

    def fuses(step: PlanStep) -> bool:
        if step.scan is not None:
            return 0 < len(step.scan.carries) == len(step.scan.body.problem.unknown)
        # A loop over elements is named for its first node, but isn't that node's rule.
        is_rule = step.node.name == MARKER and step.consumes and not step.inner
        return bool(is_rule and step.node.params["rule"].pull_back)

    return {step.node: step for step in plan.steps if fuses(step)}


def _stand_ins(node: Node) -> list[Value] | None:
    """The values that a node merely passes on, as far as derivatives go."""
    if node.name == MARKER:
        return node.inputs[: len(node.outputs)]
    # Spelt out, a select may lose a stop_gradient, and a cond gain NaN from an arm not taken.
    has_own_derivative = node.name.startswith("custom_") or node.name in ("select_n", "cond")
    return node.results if isinstance(node, InlinedNode) and not has_own_derivative else None


def forward_keeping(plan: Plan, args: Sequence[Array], every: int) -> tuple[list[Array], Kept]:
    """The outputs, and exact activations keyed by the position of the step that rebuilds them."""
    graph, steps = plan.program.graph, layers(plan)
    env, kept, calls = dict(zip(graph.inputs, args, strict=True)), Kept(), 0
    for node in ancestors(graph.outputs, through=lambda node: _stand_ins(node) or node.inputs):
        results = [lookup(env, x) for x in _stand_ins(node) or node.inputs]
        if node in steps and (loop := steps[node].scan):
            results, kept[plan.steps.index(steps[node])] = _scan_keeping(node, loop, results, every)
        elif _stand_ins(node) is None:
            results = node.apply(results)
        elif node in steps:
            if calls and calls % every == 0:
                kept[plan.steps.index(steps[node])] = [env.get(x) for x, _ in steps[node].writes]
            calls += 1
        env.update(zip(node.outputs, results, strict=True))
    return [lookup(env, y) for y in graph.outputs], kept


def _positions(scan: Scan) -> Array:
    return jnp.arange(scan.length)[:: -1 if scan.reverse else 1]


def _scan_keeping(
    node: Node, loop: ScanPlan, args: list[Array], every: int
) -> tuple[list[Array], list[Array]]:
    scan = Scan.of(node.params)
    consts, start, xs = scan.split_inputs(args)
    count = -(-scan.length // every)

    def step(state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        (carry, kept), (t, rows) = state, x
        kept = [
            lax.dynamic_update_index_in_dim(
                stack, jnp.where(t % every == 0, carry[i], stack[t // every]), t // every, 0
            )
            for i, stack in zip(loop.carries, kept, strict=True)
        ]
        carry, ys = scan.split_outputs(_jaxpr.run(scan.body, *consts, *carry, *rows))
        return (carry, kept), ys

    empty = [jnp.broadcast_to(start[i], (count, *jnp.shape(start[i]))) for i in loop.carries]
    (carry, kept), ys = scan.loop(step, (start, empty), (_positions(scan), xs))
    return carry + ys, kept


def largest_error(rebuilt: Sequence[Array], exact: Sequence[Array]) -> Array:
    pairs = zip(rebuilt, exact, strict=True)
    errors = [jnp.max(jnp.abs(a - b), initial=0) for a, b in pairs if has_tangent(a)]
    return jnp.max(jnp.array([0, *errors], float))


class Backprop:
    """One backward pass. The plan is run only as far as the next derivative needs.

    `done` counts the plan's steps that have run, and `ready` says how many it takes to complete
    each value. `active` holds the values that need a cotangent.
    """

    def __init__(
        self, plan: Plan, given: ByPosition, ys: list[Array], kept: Kept, every: int
    ) -> None:
        self.plan, self.kept, self.every = plan, kept, every
        self.run = plan.start(_MODE, given, fresh(ys))
        self.done, self.drift = 0, jnp.zeros(())
        self.ready = {x: i + 1 for i, step in enumerate(plan.steps) for x, _ in step.writes}
        self.cotangents: dict[Value, Array] = {}
        self.active: set[Value] = set()

    def pull(self, cotangents: Mapping[int, Array | None], wanted: Collection[int]) -> Pulled:
        """From cotangents by output position, to those of the inputs at `wanted` positions."""
        graph, fused = self.plan.program.graph, layers(self.plan)
        position = {step: i for i, step in enumerate(self.plan.steps)}
        reached = graph.downstream(graph.inputs[i] for i in wanted)
        self.active = {value for value in reached if has_tangent(value.aval)}
        for i, cotangent in cotangents.items():
            self.accumulate(graph.outputs[i], cotangent)
        for node in reversed(graph.nodes):
            outputs = enumerate(node.outputs)
            cts = {i: self.cotangents.pop(y) for i, y in outputs if y in self.cotangents}
            if node in fused:
                self.layer(fused[node], position[fused[node]], cts)
            elif cts and (sources := _stand_ins(node)) is not None:
                for i, cotangent in cts.items():
                    self.accumulate(sources[i], cotangent)
            elif cts:
                self.differentiate(node, cts)
        pulled = {i: self.cotangents.get(graph.inputs[i]) for i in wanted}
        unknowns = [self.read(graph.inputs[i]) for i in self.plan.problem.unknown]
        full = {i: _zeros(graph.inputs[i]) if ct is None else ct for i, ct in pulled.items()}
        return Pulled(unknowns, full, self.drift)

    def accumulate(self, value: Value, cotangent: Array | None) -> None:
        """Add to a value's cotangent."""
        if value in self.active and cotangent is not None:
            earlier = self.cotangents.get(value)
            self.cotangents[value] = cotangent if earlier is None else earlier + cotangent

    def advance(self, until: int) -> None:
        for step in self.plan.steps[self.done : until]:
            step.run(self.run)
        self.done = max(self.done, until)

    def read(self, value: Value) -> Array:
        self.advance(self.ready.get(value, 0))
        return self.run.read(value)

    def differentiate(self, node: Node, cts: dict[int, Array]) -> None:
        """Pull back through one node by `jax.vjp`. A linear one needs no operand's value."""
        moves = None if isinstance(node, InlinedNode) else self.plan.program.facts.moves(node)
        lost = self.plan.lost.intersection(node.inputs)
        if lost and moves is None and not is_additive(node):
            why = "its derivative needs a value that can't be rebuilt from the outputs"
            raise refusal(PlanningError(Failure(node, why, "Return that value too.")), [])
        args = [_zeros(x) if x in lost else self.read(x) for x in node.inputs]
        slots = [i for i, x in enumerate(node.inputs) if x in self.active]

        def apply(*active: Array) -> dict[int, Array]:
            results = node.apply(replaced(args, slots, active))
            return {i: results[i] for i in cts}

        _, vjp = jax.vjp(apply, *(args[i] for i in slots))
        for i, cotangent in zip(slots, vjp(cts), strict=True):
            self.accumulate(node.inputs[i], cotangent)

    def layer(self, step: PlanStep, position: int, cts: dict[int, Array]) -> None:
        self.advance(position)
        kept = self.kept.get(position)
        if step.scan is None:
            rebuilt = self.custom(step, cts)
            if kept is not None:
                self.drift = jnp.maximum(self.drift, largest_error(list(rebuilt.values()), kept))
                rebuilt = dict(zip(rebuilt, kept, strict=True))
        else:
            rebuilt = self.scan(step.node, step.scan, cts, kept)
        if self.done == position:
            self.done += 1
            for x, _ in step.writes:
                self.run.record_full(x, InverseResult(rebuilt[x]), ElementInfo())

    def custom(self, step: PlanStep, cts: dict[int, Array]) -> dict[Value, Array]:
        """Rebuild and differentiate a call of a `custom_ivjp` function, by the user's rule."""
        (rule, operands), outputs = parts_of(step.node), step.node.outputs
        unknown = tuple(operands.index(x) for x, _ in step.writes)
        assert rule.pull_back is not None
        read = self.run.read
        known = [None if i in unknown else jnp.asarray(read(x)) for i, x in enumerate(operands)]
        full = [cts[i] if i in cts else _zeros(y) for i, y in enumerate(outputs)]
        xs, pulled = rule.pull_back(unknown, [read(y) for y in outputs], full, known)
        for x, cotangent in zip(operands, pulled, strict=True):
            self.accumulate(x, cotangent)
        return {operands[i]: x for i, x in zip(unknown, xs, strict=True)}

    def scan(
        self, node: Node, loop: ScanPlan, cts: dict[int, Array], kept: list[Array] | None
    ) -> dict[Value, Array]:
        """Rebuild and differentiate a scan in one reverse scan, with a nested pass for its body."""
        scan, (consts, stacked) = Scan.of(node.params), known_inputs(self.run, node, loop)
        first, count, read = scan.num_consts, scan.num_carry, self.run.read
        live = _live_carries(scan, cts)
        active = [i for i, x in enumerate(node.inputs) if x in self.active]
        of_consts = [i for i in active if i < first]
        of_xs = [i for i in active if i >= first + count]
        wanted = [*of_consts, *(first + i for i in live), *of_xs]

        def one_step(state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            (carry, carry_cts, sums, drift), (given, ys, y_cts, t) = state, x
            body = Backprop(loop.body, consts | given, [*carry, *ys], {}, 1)
            out = body.pull(carry_cts | y_cts, wanted)
            carry = out.unknowns
            if kept is not None:
                exact = [
                    jnp.where(t % self.every == 0, stack[t // self.every], x)
                    for stack, x in zip(kept, carry, strict=True)
                ]
                carry, drift = exact, jnp.maximum(drift, largest_error(carry, exact))
            sums = {i: total + out.cotangents[i] for i, total in sums.items()}
            carry_cts = {i: out.cotangents[first + i] for i in live}
            return (carry, carry_cts, sums, drift), {i: out.cotangents[i] for i in of_xs}

        last = [read(node.outputs[i]) for i in loop.carries]
        start = (
            last,
            {i: cts[i] if i in cts else _zeros(node.outputs[i]) for i in live},
            {i: _zeros(node.inputs[i]) for i in of_consts},
            None if kept is None else self.drift,
        )
        start = jax.tree.map(lambda array: _jaxpr.beside(array, last[0]), start)
        ys = [read(node.outputs[i]) for i in loop.body.problem.observed[len(loop.carries) :]]
        y_cts = {i: ct for i, ct in cts.items() if i >= count}
        per_step = stacked, ys, y_cts, None if kept is None else _positions(scan)
        end, x_cts = scan.loop(one_step, start, per_step, backwards=True)
        carry, carry_cts, sums, drift = end
        self.drift = self.drift if kept is None else drift
        for i, cotangent in (sums | x_cts | {first + i: ct for i, ct in carry_cts.items()}).items():
            self.accumulate(node.inputs[i], cotangent)
        return {node.inputs[first + i]: x for i, x in zip(loop.carries, carry, strict=True)}


def _zeros(value: Value) -> Array:
    return _jaxpr.typed_like(jnp.zeros(value.shape, value.dtype), value.aval)


def _live_carries(scan: Scan, outputs: Collection[int]) -> list[int]:
    """The carries that a cotangent reaches, at some step, from these outputs."""
    body, places = Graph.of(scan.body), range(scan.num_carry)
    carries = scan.split_inputs(body.inputs)[1]

    def step_back(live: list[bool]) -> list[bool]:
        results = [body.outputs[i] for i in (*outputs, *(i for i in places if live[i]))]
        used = set(results).union(*(node.inputs for node in ancestors(results)))
        return [x in used and has_tangent(x.aval) for x in carries]

    live = _jaxpr.carry_fixpoint(step_back, [i in outputs for i in places])
    return [i for i in places if live[i]]
