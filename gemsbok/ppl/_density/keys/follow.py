"""Walk a program, label each of its keys, and note in a ledger what uses each one up.

A body is walked once, however often it runs: the labels of a value have a row for each pass through
the body (see `numbers`). This file follows control flow, and `primitives` the other operations.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import COPIES, JOINS, MOVES
from gemsbok._jaxpr import Function, Graph, Node, Scan, ShardMap, Value, While, all_eqns, is_key
from gemsbok.effects._internal import ARM, ARMS, Operation, effect_p
from gemsbok.ppl._density.keys.chain import CarriedKeys, CarryAndYs
from gemsbok.ppl._density.keys.keyless import check_repeatable
from gemsbok.ppl._density.keys.labels import Followed, Labels, Lost, are_equal, hashed, is_labels
from gemsbok.ppl._density.keys.ledger import BLANK, Alternatives, KeyReuse, Ledger, Use
from gemsbok.ppl._density.keys.numbers import ByPass, Numbers, ShardLayout, by_step, spread
from gemsbok.ppl._density.keys.primitives import (
    check_size,
    count_keys,
    derived,
    exchanged,
    folded_with_counter,
    moved,
)

Keys = list[Followed]


def default_key_type() -> jax.ShapeDtypeStruct:
    # A new function each time, since JAX's cache of traces ignores a change of default generator.
    return jax.eval_shape(lambda: jax.random.key(0))


def check_keys(
    jaxpr: ClosedJaxpr, is_draw: Callable[[Operation], bool], *, every_key_is_random: bool = False
) -> None:
    """Check a jaxpr whose first input is a key. `is_draw` picks the operations that use one up.

    A draw from a constant key is a constant, and one from a key that we lost track of is refused.
    With `every_key_is_random`, as for named sites, they need only be seen not to share a key.
    """
    if not every_key_is_random:
        check_repeatable(jaxpr)
    walk = _Walk(is_draw, every_key_is_random)
    graph, ledger = walk.graph(jaxpr), Ledger()
    frame = _Frame(walk, Numbers(graph, 1, [lambda: None] * len(graph.inputs), {}), ledger, ())
    frame.run([frame.fresh(graph.inputs[0]), *[None] * (len(graph.inputs) - 1)])
    ledger.check()


def check_tries(
    loop: Node,
    graph: Graph,
    carried: Mapping[Value, Value],
    fixed: Collection[Value],
    counters: Collection[Value],
    is_draw: Callable[[Operation], bool],
) -> None:
    """Check that each pass through a while loop's body, `graph`, draws from keys of its own.

    `carried` gives each key in the carry its successor. The proof is by induction: if a pass starts
    with unused keys, and hands on keys that none of its draws has touched, the next starts with
    unused keys too. A key that is `fixed` for all passes may only be folded with a counter, once.
    """
    numbers = Numbers(graph, 1, [lambda: None] * len(graph.inputs), {})
    frame, unfolded = _Frame(_Walk(is_draw, False), numbers, Ledger(), ()), set(fixed)
    frame.keys = {key: frame.fresh(key) for key in carried} | dict.fromkeys(fixed, Lost(loop))
    for node in graph.nodes:
        if (parent := folded_with_counter(node, counters)) in unfolded:
            unfolded.remove(parent)
            frame.keys[node.outputs[0]] = frame.fresh(node.outputs[0])
        else:
            frame.visit(node)
    for successor in carried.values():
        if not is_labels(labels := frame.keys.get(successor)):
            raise KeyReuse(
                f"A key that `while` at {loop.location} carries can't be shown to be new in each "
                "pass. Split it in each pass, draw with one part, and carry the other."
            )
        frame.use(successor, labels, f"the next pass of `while` at {loop.location}")
    frame.ledger.check()


@dataclass
class _Walk:
    """What all the frames of one check share."""

    is_draw: Callable[[Operation], bool]
    every_key_is_random: bool
    graphs: dict[int, tuple[ClosedJaxpr, Graph]] = field(default_factory=dict)
    salts: dict[tuple[object, ...], int] = field(default_factory=dict)

    def graph(self, jaxpr: ClosedJaxpr, *, is_sharded: bool = False) -> Graph:
        if id(jaxpr) not in self.graphs:
            self.graphs[id(jaxpr)] = jaxpr, Graph.of(jaxpr, self._is_transparent)
            if is_sharded:
                _leave_the_mesh(self.graphs[id(jaxpr)][1])
        return self.graphs[id(jaxpr)][1]

    def _is_transparent(self, node: Node) -> bool:
        if node.primitive is not effect_p:
            return node.params.get("name") not in (ARMS, ARM)
        # An effect such as sow may hand a key on.
        hands_on = any(map(_may_be_key, node.inputs)) and any(map(_may_be_key, node.outputs))
        return hands_on and not self.is_draw(node.params["call"].operation)


@dataclass
class _Frame:
    """All the passes through one body, at one place in the program.

    `keys` holds the labels of each value that depends on the program's key. `place` is the path of
    control-flow nodes that leads here, which keeps `fresh` labels of different places apart.
    """

    walk: _Walk
    numbers: Numbers
    ledger: Ledger
    place: tuple[object, ...]
    keys: dict[Value, Labels | Lost] = field(default_factory=dict)

    @property
    def passes(self) -> int:
        return self.numbers.passes

    def run(self, inputs: Sequence[Followed]) -> Keys:
        graph = self.numbers.graph
        self.note(graph.inputs, inputs)
        for node in graph.nodes:
            self.visit(node)
        return self.look_up(graph.outputs)

    def visit(self, node: Node) -> None:
        keys = self.look_up(node.inputs)
        if self.walk.every_key_is_random and self.is_draw(node):
            self.draw(node, keys[0])
        elif any(key is not None for key in keys):
            self.note(node.outputs, self.step(node, keys))

    def graph(self, body: ClosedJaxpr) -> Graph:
        return self.walk.graph(body, is_sharded=bool(self.numbers.axis_indices))

    def note(self, values: Sequence[Value], keys: Sequence[Followed]) -> None:
        self.keys.update((v, key) for v, key in zip(values, keys, strict=True) if key is not None)

    def look_up(self, values: Sequence[Value]) -> Keys:
        return [self.keys.get(value) for value in values]

    def inner(self, node: Node, numbers: Numbers, ledger: Ledger, arm: int = 0) -> "_Frame":
        return _Frame(self.walk, numbers, ledger, (*self.place, node, arm))

    def fresh(self, value: Value) -> Labels:
        """Labels unlike any others. Following the same frame again gives the same ones."""
        salt = self.walk.salts.setdefault((*self.place, value), 3 + len(self.walk.salts))
        shape = (self.passes, *(value.shape if is_key(value) else (*value.shape[:-1], 1)))
        labels = hashed(np.arange(math.prod(shape)), salt).reshape(shape)
        return np.broadcast_to(labels, (self.passes, *value.shape))

    def use(self, value: Value, labels: Labels, user: object, ledger: Ledger | None = None) -> None:
        if not is_key(value) and value.shape:  # a raw key counts once, not once for each word
            is_repeat = (labels == labels[..., :1]) & (np.arange(labels.shape[-1]) > 0)
            labels = np.where(is_repeat, BLANK, labels)
        (ledger or self.ledger).uses.append(Use(spread(labels, self.passes), user))

    def is_draw(self, node: Node) -> bool:
        return node.primitive is effect_p and self.walk.is_draw(node.params["call"].operation)

    def step(self, node: Node, keys: Keys) -> Sequence[Followed]:
        first, name = keys[0], node.params.get("name") if node.name == "jit" else node.name
        if node.primitive is effect_p:
            if self.is_draw(node) and first is not None:
                self.draw(node, first)
            return [None] * len(node.outputs)
        rules = {"scan": self.scan, "cond": self.cond, "shard_map": self.shards, ARMS: self.lanes}
        if name in rules:
            return rules[name](node, keys)
        if name == "while" and self.draws_inside(node):
            return self.loop(node, keys)
        if name == "select_n" and any(key is not None for key in keys[1:]):
            return [self.select(node, keys[1:])]
        if is_labels(first) or name in JOINS:
            if name in COPIES or name == "stop_gradient":
                return keys[: len(node.outputs)] if len(keys) == len(node.outputs) else [first]
            if name in MOVES and (results := moved(node, keys, self.numbers)) is not None:
                return results
            born = derived(node, first, self.numbers, self.ledger) if is_labels(first) else None
            if born is not None:
                return [born]
        return self.unknown(node, keys)

    def draw(self, node: Node, key: Followed) -> None:
        call, value = node.params["call"], node.inputs[0]
        if isinstance(key, Lost) and not self.walk.every_key_is_random:
            raise _lost(call.operation, key)
        if not isinstance(key, np.ndarray):
            key = self.foreign(value)
        check_size(self.passes * value.size, node)
        is_shared = any(not n.batched_in[0] and any(n.batched_out or [True]) for n in call.lanes)
        for _ in range(1 + is_shared):
            self.use(value, key, call.operation)

    def foreign(self, value: Value) -> Labels:
        """Labels for keys that aren't the program's own. Those that we can't read look alike."""
        words = self.numbers.key_data(value)
        if words is None:
            return np.ones((1, *value.shape), np.uint64)
        labels = np.ones(words.shape[:-1], np.uint64)
        for word in np.moveaxis(words, -1, 0):
            labels = hashed(labels ^ word.astype(np.uint64), 1)
        return labels

    def unknown(self, node: Node, keys: Keys) -> Keys:
        """We can't tell which key comes out, so those that go in are used up."""
        made, given = exchanged(node, self.keys, self.numbers.graph)
        user = f"`{node.name}` at {node.location}, whose keys can't be told apart before it runs"
        for value in given:
            labels = self.keys[value]
            assert is_labels(labels)
            self.use(value, labels, user)
            # One key that is folded with several unknown numbers may give the same child twice.
            if made and node.name == "random_fold_in" and made.size > value.size:
                self.use(value, labels, user)
        lost = next((key for key in keys if isinstance(key, Lost)), Lost(node))
        return [self.fresh(value) if value is made else lost for value in node.outputs]

    def select(self, node: Node, cases: Keys) -> Followed:
        arms, (result,) = [self.ledger.arm() for _ in cases], node.outputs
        chosen = self.either(node, result, cases, arms)
        # Each element makes its own choice.
        choices = self.passes * count_keys(result)
        self.ledger.uses.append(Alternatives([arm.uses for arm in arms], choices))
        return chosen

    def either(self, node: Node, result: Value, cases: Keys, arms: list[Ledger]) -> Followed:
        """One of several values. If they are different keys, each is used up in its own arm."""
        if all(case is None for case in cases):
            return None
        if len(known := list(filter(is_labels, cases))) < len(cases):
            return next((case for case in cases if isinstance(case, Lost)), Lost(node))
        if all(are_equal(case, known[0]) for case in known):
            return known[0]
        for case, arm in zip(known, arms, strict=True):
            self.use(result, case, f"the choice between keys at {node.location}", arm)
        return self.fresh(result)

    def call(self, node: Node, body: ClosedJaxpr, skip: int, ledger: Ledger, arm: int = 0) -> Keys:
        """Follow a body that takes the node's inputs, but for the first few."""
        operands = node.inputs[skip:]
        numbers = self.numbers.inside(node, self.graph(body), operands)
        return self.inner(node, numbers, ledger, arm).run(self.look_up(operands))

    def cond(self, node: Node, keys: Keys) -> Keys:
        branches = node.params["branches"]
        arms = [self.ledger.arm() for _ in branches]
        outs = [self.call(node, body, 1, arms[i], i) for i, body in enumerate(branches)]
        choices = zip(node.outputs, *outs, strict=True)
        results = [self.either(node, value, cases, arms) for value, *cases in choices]
        self.ledger.uses.append(Alternatives([arm.uses for arm in arms], self.passes))
        return results

    def lanes(self, node: Node, keys: Keys) -> Keys:
        """A cond under vmap, which calls every arm and then selects among their results.

        A lane is one index of the vmap. Each lane keeps the result of only one arm.
        """
        graph = self.graph(node.params["jaxpr"])
        frame = self.inner(node, self.numbers.inside(node, graph, node.inputs), self.ledger)
        frame.note(graph.inputs, keys)
        arms: list[Ledger] = []
        for each in graph.nodes:
            if each.params.get("name") == ARM:
                arms.append(self.ledger.arm())
                frame.note(each.outputs, frame.call(each, each.params["jaxpr"], 0, arms[-1]))
            elif each.name == "select_n" and len(each.inputs) == 1 + len(arms):
                cases = frame.look_up(each.inputs[1:])
                frame.note(each.outputs, [frame.either(node, each.outputs[0], cases, arms)])
            else:
                frame.visit(each)
        if _reach_two_lanes(list(filter(is_labels, keys))):  # which may take different arms
            self.ledger.uses += [use for arm in arms for use in arm.uses]
        else:
            self.ledger.uses.append(Alternatives([arm.uses for arm in arms], self.passes))
        return frame.look_up(graph.outputs)

    def scan(self, node: Node, keys: Keys) -> Keys:
        scan = Scan.of(node.params)
        consts, first, xs = scan.split_inputs(keys)
        if not scan.length:
            return [*first, *[None] * (len(node.outputs) - len(first))]
        sizes = [key[0].size * scan.length for key in first if is_labels(key)]
        sizes += [key[0].size for key in xs if is_labels(key)]
        check_size(self.passes * max([scan.length, *sizes]), node)
        numbers = self.numbers.inside_scan(node, self.graph(scan.body))
        rows = [by_step(x, self.passes) if is_labels(x) else x for x in xs]

        def step(carry: Sequence[Followed], ledger: Ledger) -> CarryAndYs:
            results = self.inner(node, numbers, ledger).run([*consts, *carry, *rows])
            return scan.split_outputs(results)

        chain = CarriedKeys(node, scan, self.passes, step)
        last, ys = chain.follow(first, self.ledger)
        return [*last, *(chain.steps(y) if is_labels(y) else y for y in ys)]

    def draws_inside(self, node: Node) -> bool:
        eqns = (eqn for eqn in all_eqns(While.of(node.params).body) if eqn.primitive is effect_p)
        return any(self.walk.is_draw(eqn.params["call"].operation) for eqn in eqns)

    def loop(self, node: Node, keys: Keys) -> Keys:
        """A while loop that draws uses up every key that it gets. `check_tries` looks inside."""
        for value, key in zip(node.inputs, keys, strict=True):
            if is_labels(key):
                self.use(value, key, f"`while` at {node.location}")
            elif isinstance(key, Lost) and _may_be_key(value) and not self.walk.every_key_is_random:
                raise _lost(f"`while` at {node.location}", key)
        carried = zip(node.outputs, While.of(node.params).split_inputs(keys)[2], strict=True)
        return [self.fresh(value) if is_labels(key) else Lost(node) for value, key in carried]

    def shards(self, node: Node, keys: Keys) -> Keys:
        """Every shard makes its own draws, so a key that reaches two shards is used twice."""

        def number(value: Value, spec: jax.sharding.PartitionSpec) -> ByPass | None:
            outer = self.numbers[value]
            return None if outer is None else layout.split(outer, spec)

        mapped = ShardMap.of(node)
        layout = ShardLayout(mapped, self.passes)
        passes = self.passes * len(layout.shards)
        check_size(passes * max(value.size for value in node.inputs if value in self.keys), node)
        operands = list(zip(node.inputs, mapped.in_specs, keys, strict=True))
        inputs = [functools.partial(number, value, spec) for value, spec, _ in operands]
        indices = {**self.numbers.axis_indices, **layout.axis_indices()}
        numbers = Numbers(self.walk.graph(mapped.body, is_sharded=True), passes, inputs, indices)
        blocks = [layout.split(key, spec) if is_labels(key) else key for _, spec, key in operands]
        results = self.inner(node, numbers, self.ledger).run(blocks)
        outputs = zip(results, mapped.out_specs, node.outputs, strict=True)
        return [layout.join(x, spec, v.shape) if is_labels(x) else x for x, spec, v in outputs]


def _lost(user: object, key: Lost) -> KeyReuse:
    advice = "Split the program's key ahead, and scan or vmap over the keys."
    if key.node.name == "while":
        advice += " In a while loop, carry a key and split it in each pass."
    return KeyReuse(
        f"The key of {user} comes through `{key.node.name}` at {key.node.location}, so it can't "
        f"be shown to be random and unlike the other keys. {advice}"
    )


def _leave_the_mesh(graph: Graph) -> None:
    """Let the nodes of a body inside a shard_map run outside it, on one shard's numbers."""
    for node in graph.nodes:
        if node.name == "pvary":
            node.primitive, node.eqn = Function("copy", lambda x: x), None
        elif node.eqn is not None and not node.eqn.effects:
            node.eqn = None  # which would bring the mesh back


def _may_be_key(value: Value) -> bool:
    return is_key(value) or (getattr(value.aval, "dtype", None) == np.uint32 and bool(value.shape))


def _reach_two_lanes(operands: list[Labels]) -> bool:
    """Whether a key is in more than one lane, which is the first axis of an operand."""
    rows = [x[0].reshape(len(x[0]), -1) for x in operands if x.ndim > 1 and x.size]
    if not rows:
        return False
    labels = np.concatenate([row.ravel() for row in rows])
    lanes = np.concatenate([np.arange(row.size) // row.shape[1] for row in rows])
    _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
    return bool((lanes[firsts[places]] != lanes).any())
