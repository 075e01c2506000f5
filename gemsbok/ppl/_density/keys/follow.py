"""Label every key in a program, in all the steps of its scans at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import COPIES, JOINS, MOVES, move
from gemsbok._jaxpr import Graph, Node, Scan, Value, is_key
from gemsbok.effects._internal import ARM, ARMS, effect_p
from gemsbok.ppl._density.keys.chain import Chain
from gemsbok.ppl._density.keys.keyless import check_repeatable
from gemsbok.ppl._density.keys.labels import (
    Followed,
    Labels,
    Lost,
    are_equal,
    children,
    hashed,
    is_labels,
)
from gemsbok.ppl._density.keys.ledger import BLANK, Alternatives, KeyReuse, Ledger, Use
from gemsbok.ppl._density.keys.numbers import MOST_ENTRIES, Numbers, by_step, over_passes, spread

# These lose none of a number's bits, if only one operand is random and the width is kept.
_KEEP_BITS = {"add", "convert_element_type", "not", "reshape", "squeeze", "sub", "xor"}


def default_key_type() -> jax.ShapeDtypeStruct:
    # A new function each time, since JAX's cache of traces ignores a change of default generator.
    return jax.eval_shape(lambda: jax.random.key(0))


def check_keys(
    jaxpr: ClosedJaxpr, is_draw: Callable[[Any], bool], *, every_key_is_random: bool = False
) -> None:
    """Check a jaxpr whose first input is a key. `is_draw` picks the operations that use one up.

    A draw from a constant key is a constant, and one from a key that we lost track of is refused.
    With `every_key_is_random`, as for named sites, they need only be seen not to share a key.
    """
    if not every_key_is_random:
        check_repeatable(jaxpr)
    walk = _Walk(is_draw, every_key_is_random)
    graph, ledger = walk.graph(jaxpr), Ledger()
    frame = _Frame(walk, Numbers(graph, 1, [lambda: None] * len(graph.inputs)), ledger, ())
    frame.run([frame.fresh(graph.inputs[0]), *[None] * (len(graph.inputs) - 1)])
    ledger.check()


@dataclass
class _Walk:
    """What all the frames of one check share."""

    is_draw: Callable[[Any], bool]
    every_key_is_random: bool
    graphs: dict[int, tuple[ClosedJaxpr, Graph]] = field(default_factory=dict)
    salts: dict[tuple[Any, ...], int] = field(default_factory=dict)

    def graph(self, jaxpr: ClosedJaxpr) -> Graph:
        if id(jaxpr) not in self.graphs:
            self.graphs[id(jaxpr)] = jaxpr, Graph.of(jaxpr, self._is_transparent)
        return self.graphs[id(jaxpr)][1]

    def _is_transparent(self, node: Node) -> bool:
        if node.primitive is not effect_p:
            return node.params.get("name") not in (ARMS, ARM)
        # An effect such as sow may hand a key on.
        hands_on = any(map(_may_be_key, node.inputs)) and any(map(_may_be_key, node.outputs))
        return hands_on and not self.is_draw(node.params["call"].operation)


@dataclass
class _Frame:
    """All the passes through one body, at one place in the program."""

    walk: _Walk
    numbers: Numbers
    ledger: Ledger
    place: tuple[Any, ...]
    keys: dict[Value, Labels | Lost] = field(default_factory=dict)

    @property
    def passes(self) -> int:
        return self.numbers.passes

    def run(self, inputs: Sequence[Followed]) -> list[Followed]:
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

    def note(self, values: Sequence[Value], keys: Sequence[Followed]) -> None:
        self.keys.update((v, key) for v, key in zip(values, keys, strict=True) if key is not None)

    def look_up(self, values: Sequence[Value]) -> list[Followed]:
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

    def step(self, node: Node, keys: list[Any]) -> Sequence[Followed]:
        first, name = keys[0], node.params.get("name") if node.name == "jit" else node.name
        if node.primitive is effect_p:
            if self.is_draw(node) and first is not None:
                self.draw(node, first)
            return [None] * len(node.outputs)
        if name == "scan":
            return self.scan(node, keys)
        if name == "cond":
            return self.cond(node, keys)
        if name == ARMS:
            return self.lanewise(node, keys)
        if name == "select_n" and any(key is not None for key in keys[1:]):
            return [self.select(node, keys[1:])]
        if is_labels(first) or name in JOINS:
            if name in COPIES or name == "stop_gradient":
                return keys[: len(node.outputs)] if len(keys) == len(node.outputs) else [first]
            if name in MOVES and (moved := self.moved(node, keys)) is not None:
                return moved
            if (derived := self.derived(node, first)) is not None:
                return [derived]
        return self.unknown(node, keys)

    def draw(self, node: Node, key: Followed) -> None:
        call, value = node.params["call"], node.inputs[0]
        if isinstance(key, Lost) and not self.walk.every_key_is_random:
            raise KeyReuse(
                f"The key of {call.operation} comes through `{key.node.name}` at "
                f"{key.node.location}, so it can't be shown to be random and unlike the other "
                "keys. Split the program's key ahead, and scan or vmap over the keys."
            )
        if not isinstance(key, np.ndarray):
            key = self.foreign(value)
        _check_size(self.passes * value.size, node)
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

    def derived(self, node: Node, parents: Labels) -> Labels | None:
        """The result of one of JAX's own operations on keys."""
        if node.name not in ("random_unwrap", "random_wrap", "random_split", "random_fold_in"):
            return None
        (result,) = node.outputs
        if node.name == "random_unwrap":
            return np.broadcast_to(parents[..., None], (len(parents), *result.shape))
        if node.name == "random_wrap":
            return parents[..., 0] if (parents == parents[..., :1]).all() else None
        if node.name == "random_split":
            shape = result.shape[parents.ndim - 1 :]
            indices = np.arange(math.prod(shape)).reshape(1, *shape)
            parents = parents.reshape(*parents.shape, *[1] * len(shape))
        elif (indices := self.numbers[node.inputs[1]]) is None:  # type: ignore[assignment]
            return None
        passes = max(len(parents), len(indices))
        _check_size(passes * result.size, node)
        parents, indices = (_aligned(x, passes, len(result.shape)) for x in (parents, indices))
        if node.name == "random_fold_in" and "urbg" in str(result.dtype):
            return parents ^ hashed(indices, 2)  # as unsafe_rbg does, so that two folds commute
        born = children(parents, indices)
        self.ledger.births.append((parents, born))
        return born

    def moved(self, node: Node, keys: list[Any]) -> list[Followed] | None:
        """Move each element's place in the tables, and then look its label up."""
        count = len(keys) if node.name in JOINS else 1
        tables, indices = keys[:count], [self.numbers[value] for value in node.inputs[count:]]
        if not all(map(is_labels, [*tables, *indices])):
            return None
        ends = np.cumsum([value.size for value in node.inputs[:count]])
        places = [
            np.arange(end - value.size, end, dtype=np.int32).reshape(1, *value.shape)
            for value, end in zip(node.inputs, ends, strict=False)
        ]
        arrays: list[Any] = [*places, *indices]
        if all(len(array) == 1 for array in arrays):
            taken: Any = [each[None] for each in move(node, [array[0] for array in arrays])]
        else:
            taken = over_passes(lambda *xs: node.apply(xs), arrays, node.outputs[0].size)
        if taken is None or any((each < 0).any() for each in taken):  # an index is out of bounds
            return None
        rows = max(map(len, tables))
        flat = np.concatenate([spread(each, rows).reshape(rows, -1) for each in tables], axis=1)
        passes = max(rows, len(taken[0]))
        _check_size(passes * max(value.size for value in node.outputs), node)
        row = spread(np.arange(rows), passes)
        return [flat[_aligned(row, passes, x.ndim - 1), spread(x, passes)] for x in taken]

    def unknown(self, node: Node, keys: list[Any]) -> list[Followed]:
        """We can't tell which key comes out, so those that go in are used up."""
        made, given = self.one_key_for_another(node, keys)
        user = f"`{node.name}` at {node.location}, whose keys can't be told apart before it runs"
        for value in given:
            labels: Any = self.keys[value]
            copies = 1 + (
                made is not None and node.name == "random_fold_in" and made.size > value.size
            )
            for _ in range(copies):
                self.use(value, labels, user)
        lost = next((key for key in keys if isinstance(key, Lost)), Lost(node))
        return [self.fresh(value) if value is made else lost for value in node.outputs]

    def one_key_for_another(self, node: Node, keys: list[Any]) -> tuple[Value | None, list[Value]]:
        """The output that is as good as a new key if certain inputs are used up, with those."""
        given = [v for v, key in zip(node.inputs, keys, strict=True) if is_labels(key)]
        if node.name in ("random_seed", "random_wrap", "random_fold_in") and not given:
            source = self.source_of_bits(next(v for v in node.inputs if v in self.keys))
            return (node.outputs[0], [source]) if source else (None, [])
        made = [value for value in node.outputs if is_key(value)]
        if node.name == "while":
            carried = zip(node.outputs[::-1], keys[::-1], strict=False)
            made = [value for value, key in carried if is_labels(key) and self.is_read(value)]
        elif node.name in MOVES:
            made = node.outputs
        if len(made) != 1 or not given or any(is_key(v) and v not in given for v in node.inputs):
            return None, []
        count = made[0].size if is_key(made[0]) else math.prod(made[0].shape[:-1])
        is_elementwise = node.name in ("random_fold_in", "while") and len(given) == 1
        return (made[0], given) if count == 1 or is_elementwise else (None, [])

    def is_read(self, value: Value) -> bool:
        graph = self.numbers.graph
        return value in graph.outputs or any(value in node.inputs for node in graph.nodes)

    def source_of_bits(self, value: Value) -> Value | None:
        """The key whose bits these are, if none of them was lost on the way."""
        while not is_labels(self.keys[value]):
            node = value.node
            sources = [each for each in node.inputs if each in self.keys] if node else []
            if node is None or len(sources) != 1 or value.dtype.itemsize < 4:
                return None
            is_integer = np.issubdtype(value.dtype, np.integer) and sources[0].size == value.size
            if node.name != "random_bits" and not (node.name in _KEEP_BITS and is_integer):
                return None
            (value,) = sources
        return value

    def select(self, node: Node, cases: list[Any]) -> Followed:
        arms, (result,) = [self.ledger.arm() for _ in cases], node.outputs
        chosen = self.either(node, result, cases, arms)
        # Each element makes its own choice.
        choices = self.passes * (result.size if is_key(result) else math.prod(result.shape[:-1]))
        self.ledger.uses.append(Alternatives([arm.uses for arm in arms], choices))
        return chosen

    def either(
        self, node: Node, result: Value, cases: Sequence[Any], arms: list[Ledger]
    ) -> Followed:
        """One of several values. If they are different keys, each is used up in its own arm."""
        if all(case is None for case in cases):
            return None
        if not all(map(is_labels, cases)):
            return next((case for case in cases if isinstance(case, Lost)), Lost(node))
        if all(are_equal(case, cases[0]) for case in cases):
            return cases[0]
        for case, arm in zip(cases, arms, strict=True):
            self.use(result, case, f"the choice between keys at {node.location}", arm)
        return self.fresh(result)

    def call(self, node: Node, body: ClosedJaxpr, skip: int, ledger: Ledger, arm: int = 0) -> Any:
        """Follow a body that takes the node's inputs, but for the first few."""
        operands = node.inputs[skip:]
        numbers = self.numbers.inside(node, self.walk.graph(body), operands)
        return self.inner(node, numbers, ledger, arm).run(self.look_up(operands))

    def cond(self, node: Node, keys: list[Any]) -> list[Followed]:
        branches = node.params["branches"]
        arms = [self.ledger.arm() for _ in branches]
        outs = [self.call(node, body, 1, arms[i], i) for i, body in enumerate(branches)]
        results = [
            self.either(node, value, cases, arms)
            for value, *cases in zip(node.outputs, *outs, strict=True)
        ]
        self.ledger.uses.append(Alternatives([arm.uses for arm in arms], self.passes))
        return results

    def lanewise(self, node: Node, keys: list[Any]) -> list[Followed]:
        """A cond under vmap, which calls every arm and then selects among their results."""
        graph = self.walk.graph(node.params["jaxpr"])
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

    def scan(self, node: Node, keys: list[Any]) -> list[Followed]:
        scan = Scan.of(node.params)
        consts, first, xs = scan.split_inputs(keys)
        if not scan.length:
            return [*first, *[None] * (len(node.outputs) - len(first))]
        stepped = [key for key in (*first, *xs) if is_labels(key)]
        sizes = [
            key[0].size * (scan.length if any(key is k for k in first) else 1) for key in stepped
        ]
        _check_size(self.passes * max([scan.length, *sizes]), node)
        numbers = self.numbers.inside_scan(node, self.walk.graph(scan.body))
        rows = [by_step(x, self.passes) if is_labels(x) else x for x in xs]

        def step(carry: Sequence[Followed], ledger: Ledger) -> tuple[list[Any], list[Any]]:
            return scan.split_outputs(
                self.inner(node, numbers, ledger).run([*consts, *carry, *rows])
            )

        chain = Chain(node, self.passes, step)
        last, ys = chain.follow(first, self.ledger)
        return [*last, *(chain.steps(y) if is_labels(y) else y for y in ys)]


def _may_be_key(value: Value) -> bool:
    return is_key(value) or (getattr(value.aval, "dtype", None) == np.uint32 and bool(value.shape))


def _aligned(array: Labels, passes: int, ndims: int) -> Labels:
    """An array over passes, ready to broadcast against rows with that many axes."""
    array = array if len(array) == 1 else spread(array, passes)
    return np.expand_dims(array, tuple(range(1, 2 + ndims - array.ndim)))


def _reach_two_lanes(operands: list[Labels]) -> bool:
    """Whether a key is in more than one lane, which is the first axis of an operand."""
    rows = [x[0].reshape(len(x[0]), -1) for x in operands if x.ndim > 1 and x.size]
    if not rows:
        return False
    labels = np.concatenate([row.ravel() for row in rows])
    lanes = np.concatenate([np.arange(row.size) // row.shape[1] for row in rows])
    _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
    return bool((lanes[firsts[places]] != lanes).any())


def _check_size(count: int, node: Node) -> None:
    if count > MOST_ENTRIES:
        raise KeyReuse(
            f"The operation at {node.location} handles {count:,} keys over all its steps and "
            f"lanes, and the limit is {MOST_ENTRIES:,} for checking that none is used twice. Draw "
            "whole arrays from each key, or vmap log_prob over independent parts of the value."
        )
