"""Refuse a program that makes two draws from one key: they wouldn't be independent.

Each key is a label in a family tree. A draw uses up its key, and with it every key that could be
split from it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr.equations import Scan
from gemsbok._jaxpr.graph import Graph, Node, Value
from gemsbok._jaxpr.moves import JOINS, MOVES, move
from gemsbok._jaxpr.types import is_key
from gemsbok.effects._primitive import effect_p
from gemsbok.effects._summary import ARM, ARMS
from gemsbok.inverse._facts import Facts

Labels = np.ndarray[Any, Any]
Uses = dict[int, object]  # what used each key

# Keys that a scan closes over are followed for this many steps. Those that it carries or scans
# over are treated alike in every step, so a few steps show all.
_MOST_STEPS, _FEW_STEPS = 2000, 3


def check_keys(jaxpr: ClosedJaxpr, is_draw: Callable[[Any], bool]) -> None:
    """Check a jaxpr whose first input is a key. `is_draw` picks the operations that use one up."""
    checker = _Checker(is_draw)
    graph = checker.graph(jaxpr)
    uses: Uses = {}
    checker.run(graph, {graph.inputs[0]: checker.fresh(())}, Facts(), uses, _MOST_STEPS)
    checker.check_ancestors(uses)


class _Checker:
    def __init__(self, is_draw: Callable[[Any], bool]) -> None:
        self.is_draw = is_draw
        self.parents: list[int | None] = []
        self.children: dict[tuple[int, Hashable], int] = {}
        self.graphs: dict[int, Graph] = {}

    def graph(self, jaxpr: ClosedJaxpr) -> Graph:
        if id(jaxpr) not in self.graphs:
            self.graphs[id(jaxpr)] = Graph.of(jaxpr, _is_transparent)
        return self.graphs[id(jaxpr)]

    def fresh(self, shape: tuple[int, ...]) -> Labels:
        first, count = len(self.parents), int(np.prod(shape))
        self.parents += [None] * count
        return np.arange(first, first + count, dtype=np.int32).reshape(shape)

    def child(self, parent: int, index: int) -> int:
        # split and fold_in number their results alike, so they can give the same key.
        if (parent, index) not in self.children:
            self.children[parent, index] = len(self.parents)
            self.parents.append(parent)
        return self.children[parent, index]

    def derived(self, parents: Labels, indices: Any) -> Labels:
        parents, indices = np.broadcast_arrays(parents, indices)
        labels = map(self.child, parents.ravel().tolist(), indices.ravel().tolist())
        return np.fromiter(labels, np.int32).reshape(parents.shape)

    def use(self, labels: Iterable[int], user: object, uses: Uses) -> None:
        for label in labels:
            if label in uses:
                raise _used_twice(uses[label], user)
            uses[label] = user

    def check_ancestors(self, uses: Uses) -> None:
        for label, ancestor in self.within_used(uses):
            raise _used_twice(uses[ancestor], uses[label])

    def within_used(self, uses: Uses) -> list[tuple[int, int]]:
        """Each used key that descends from another used key, with that one."""
        found, clear = [], set[int]()
        for label in uses:
            path, ancestor = [], self.parents[label]
            while ancestor is not None and ancestor not in clear and ancestor not in uses:
                path.append(ancestor)
                ancestor = self.parents[ancestor]
            if ancestor in uses:
                found.append((label, ancestor))
            else:
                clear.update(path)
        return found

    def run(
        self, graph: Graph, keys: dict[Value, Labels], facts: Facts, uses: Uses, steps: int
    ) -> list[Any]:
        for node in graph.nodes:
            if any(value in keys for value in node.inputs):
                results = self.step(node, [keys.get(v) for v in node.inputs], facts, uses, steps)
                keys.update(
                    (v, r) for v, r in zip(node.outputs, results, strict=False) if r is not None
                )
        return [keys.get(value) for value in graph.outputs]

    def enter(
        self, body: ClosedJaxpr, keys: Any, known: Any, uses: Uses, steps: int
    ) -> tuple[list[Any], Facts]:
        graph, facts = self.graph(body), Facts()
        for value, number in zip(graph.inputs, known, strict=True):
            if number is not None:
                facts.inherit(value, Facts(), Value(value.aval, number))
        given = {v: k for v, k in zip(graph.inputs, keys, strict=True) if k is not None}
        return self.run(graph, given, facts, uses, steps), facts

    def step(
        self, node: Node, keys: list[Any], facts: Facts, uses: Uses, steps: int
    ) -> Sequence[Any]:
        first, name = keys[0], node.params.get("name") if node.name == "jit" else node.name
        if node.primitive is effect_p:
            call = node.params["call"]
            if first is not None and self.is_draw(call.operation):
                shared = any(
                    not n.batched_in[0] and any(n.batched_out or [True]) for n in call.lanes
                )
                self.use(first.ravel().tolist() * (1 + shared), call.operation, uses)
            return []
        if name == "random_split":
            shape = node.outputs[0].shape[first.ndim :]
            indices = np.arange(int(np.prod(shape))).reshape(shape)
            return [self.derived(first.reshape(first.shape + (1,) * len(shape)), indices)]
        if name == "random_unwrap":
            return [np.broadcast_to(first[..., None], node.outputs[0].shape)]
        if name == "random_wrap" and (first == first[..., :1]).all():
            return [first[..., 0]]
        if name == "stop_gradient" or (name == "select_n" and _all_equal(keys[1:])):
            return [keys[-1]]
        known = [
            None if k is not None else _whole(facts, v)
            for v, k in zip(node.inputs, keys, strict=True)
        ]
        if name == "random_fold_in" and known[1] is not None:
            return [self.derived(first, known[1])]
        if name in MOVES and all(
            k is not None for k in (keys if name in JOINS else [first, *known[1:]])
        ):
            return move(node, keys if name in JOINS else [first, *known[1:]])
        if name == "scan":
            return self.scan(Scan.of(node.params), node, keys, known, uses, steps)
        if name == "cond":
            arms = [(arm, keys[1:], known[1:]) for arm in node.params["branches"]]
            return self.alternatives(arms, node, uses, steps)
        if name == ARMS:
            return self.lanewise(node, keys, uses, steps)
        return self.unknown(node, keys, uses)

    def unknown(self, node: Node, keys: list[Any], uses: Uses) -> list[Any]:
        """We can't tell which keys come out, so those that go in are used up."""
        made = [value for value in node.outputs if is_key(value)]
        if made and node.name != "while":  # a loop that draws is refused for other reasons
            user = (
                f"`{node.name}` at {node.location}, whose keys can't be told apart before it runs"
            )
            given = [labels for labels in keys if labels is not None]
            is_folding = node.name == "random_fold_in" and given[0].size == made[0].size
            repeats = made[0].size > 1 and not is_folding
            self.use(
                np.concatenate([np.unique(k) for k in given]).tolist() * (1 + repeats), user, uses
            )
        return [self.fresh(value.shape) if value in made else None for value in node.outputs]

    def scan(
        self, scan: Scan, node: Node, keys: list[Any], known: list[Any], uses: Uses, steps: int
    ) -> list[Any]:
        (consts, carry, xs), (fixed, numbers, columns) = map(scan.split_inputs, (keys, known))
        count = min(scan.length, max(steps, _FEW_STEPS) if _any(consts) else _FEW_STEPS)
        order = sorted(range(scan.length), reverse=scan.reverse)
        rows, before = {}, len(uses)
        for index in order[:count]:
            row_keys, row = (
                [x if x is None else np.asarray(x[index]) for x in c] for c in (xs, columns)
            )
            inputs = [*consts, *carry, *row_keys], [*fixed, *numbers, *row]
            out, facts = self.enter(scan.body, *inputs, uses, steps // count)
            carry, rows[index] = scan.split_outputs(out)
            numbers = [
                _whole(facts, value) for value in self.graph(scan.body).outputs[: len(carry)]
            ]
        if len(uses) > before:
            user = next(reversed(uses.values()))
            for labels in (x for x in xs if x is not None):
                rest = labels[order[count:]]
                self.use(
                    (
                        rest[..., 0]
                        if labels.strides[-1] == 0 and not _typed(node, keys, labels)
                        else rest
                    )
                    .ravel()
                    .tolist(),
                    user,
                    uses,
                )
        ys: list[Any] = []
        for place, value in enumerate(node.outputs[scan.num_carry :]):
            is_keyed = rows and rows[order[0]][place] is not None
            ys.append(self.fresh(value.shape) if is_keyed else None)
            for index in rows if is_keyed else ():
                ys[-1][index] = rows[index][place]
        return [*carry, *ys]

    def alternatives(self, arms: list[Any], node: Node, uses: Uses, steps: int) -> list[Any]:
        """Only one arm runs, so they may all use the same key."""
        together: Uses = {}
        outs = []
        for body, keys, known in arms:
            own: Uses = {}
            outs.append(self.enter(body, keys, known, own, steps)[0])
            self.check_ancestors(own)
            together.update(own)
        results = []
        for value, *each in zip(node.outputs, *outs, strict=False):
            results.append(
                each[0] if _all_equal(each) else self.fresh(value.shape) if _any(each) else None
            )
            if _any(each) and not _all_equal(each):
                left = np.concatenate([labels.ravel() for labels in each if labels is not None])
                together.update(dict.fromkeys(left.tolist(), f"the cond at {node.location}"))
        covered = {label for label, _ in self.within_used(together)}
        for label, user in together.items():
            self.use([] if label in covered else [label], user, uses)
        return results

    def lanewise(self, node: Node, keys: list[Any], uses: Uses, steps: int) -> list[Any]:
        graph = self.graph(node.params["jaxpr"])
        arms = [each for each in graph.nodes if each.params.get("name") == ARM]
        rest = Graph(graph.inputs, [each for each in graph.nodes if each not in arms])
        given = {v: k for v, k in zip(graph.inputs, keys, strict=True) if k is not None}
        self.run(rest, given, Facts(), uses, steps)
        inputs = [
            (a.params["jaxpr"], [given.get(v) for v in a.inputs], [None] * len(a.inputs))
            for a in arms
        ]
        return self.alternatives(inputs, node, uses, steps)


def _typed(node: Node, keys: list[Any], labels: Labels) -> bool:
    return any(k is labels and is_key(value) for k, value in zip(keys, node.inputs, strict=True))


def _is_transparent(node: Node) -> bool:
    return node.primitive is not effect_p and node.params.get("name") not in (ARMS, ARM)


def _whole(facts: Facts, value: Value) -> Any:
    """An integer's value, if it is known before the program runs."""
    if is_key(value) or not np.issubdtype(value.dtype, np.integer):
        return None
    number = facts.static(value)
    return None if number is None else np.broadcast_to(number, value.shape)


def _any(keys: Iterable[Any]) -> bool:
    return any(labels is not None for labels in keys)


def _all_equal(keys: Sequence[Any]) -> bool:
    return all(labels is not None and np.array_equal(labels, keys[0]) for labels in keys)


class KeyReuse(NoDensityError):
    """No other way of deriving the density can get round it."""


def _used_twice(first: object, second: object) -> KeyReuse:
    who = f"{first}, in more than one step or lane" if first is second else f"{first} and {second}"
    return KeyReuse(
        f"One key is used twice, by {who}, so the draws aren't independent. Give each draw its "
        "own key with jax.random.split, and don't use a key again once it is split."
    )
