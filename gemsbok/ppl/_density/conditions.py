"""Read flags that `&`, `|` and `~` make from comparisons, as in `(x > low) & (x < high)`."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from gemsbok._analysis import Interval, StaticInfo
from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Subgraph
from gemsbok.ppl._density.spans import Span, sides, signed

# For each comparison, the one that says the same with its operands swapped.
FLIPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
LOGIC = ("and", "or", "xor", "not")
_KEEP_NUMBERS = ("add", "sub", "mul", "neg", "exp", "convert_element_type")  # and make no NaN
_MOST_TESTS = 4  # in one condition
_MOST_UNKNOWNS = 8  # in one truth table


def apply_to_tables(node: Node, *operands: np.ndarray) -> np.ndarray:
    """A comparison or a logical operation, in NumPy."""
    name = node.name if node.name in FLIPPED else f"logical_{node.name}"
    return getattr(operator if node.name in FLIPPED else np, name)(*operands)


def original(value: Value) -> Value:
    """The value before any copies, and broadcasts that an elementwise operation would make too."""
    while (node := value.node) is not None and len(node.inputs) == 1:
        (source,), rank = node.inputs, len(value.shape)
        is_copy = node.name in ("convert_element_type", "copy") and source.dtype == value.dtype
        last_axes = tuple(range(rank - len(source.shape), rank))
        if not is_copy and node.params.get("broadcast_dimensions") != last_axes:
            break
        value = source
    return value


def are_same(info: StaticInfo, first: Value, second: Value) -> bool:
    """Whether two operands of elementwise nodes of one shape are sure to hold the same numbers."""
    if original(first) is original(second):
        return True
    are_static = info.is_static(first) and info.is_static(second)
    return are_static and bool(np.all(info.static(first) == info.static(second)))


def constant_flag(info: StaticInfo, flag: Value) -> bool | None:
    """A flag's value, if that is known and the same for every element."""
    flags = info.static(flag)
    return None if flags is None or flags.any() != flags.all() else bool(flags.all())


def _is_logic(node: Node) -> bool:
    """Whether a node only combines flags, or repeats each along later axes."""
    if not all(value.dtype == bool for value in [*node.inputs, *node.outputs]):
        return False
    if node.name == "broadcast_in_dim":
        return node.params["broadcast_dimensions"] == tuple(range(len(node.inputs[0].shape)))
    return node.name in (*LOGIC, "convert_element_type", "copy")


def _leaves(flag: Value, may_open: Callable[[Value], bool]) -> list[Value]:
    """The flags that logic combines into this one."""
    leaves, pending, seen = [], [flag], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value.node is not None and may_open(value) and _is_logic(value.node):
                pending += value.node.inputs[::-1]
            else:
                leaves.append(value)
    return leaves


def _truth(flag: Value, tables: dict[Value, np.ndarray]) -> np.ndarray:
    """A flag's truth table, from those of its leaves."""
    if flag not in tables:
        assert flag.node is not None
        operands = [_truth(value, tables) for value in flag.node.inputs]
        is_copy = flag.node.name not in LOGIC
        tables[flag] = operands[0] if is_copy else apply_to_tables(flag.node, *operands)
    return tables[flag]


def implied(info: StaticInfo, premise: Value, holds: bool, flag: Value) -> bool | None:
    """What an element of a flag must be, given that element of the premise. None if it is open.

    Comparisons of the same two numbers are tied, so `x <= 0` settles `x > 0`.
    """
    leaves = dict.fromkeys(v for each in (premise, flag) for v in _leaves(each, lambda _: True))
    unknowns: list[Sequence[Value]] = []  # a pair of numbers to compare, or one flag

    def axis_of(operands: Sequence[Value]) -> int:
        for axis, known in enumerate(unknowns):
            pairs = zip(known, operands, strict=False)
            if len(known) == len(operands) and all(
                a.shape == b.shape and are_same(info, a, b) for a, b in pairs
            ):
                return axis
        unknowns.append(operands)
        return len(unknowns) - 1

    tables = {}
    for leaf in leaves:
        node = leaf.node if leaf.node is not None and leaf.node.name in FLIPPED else None
        if (fixed := constant_flag(info, leaf)) is not None:
            tables[leaf] = np.array(fixed)
            continue
        if (axis := axis_of(node.inputs if node else [leaf])) >= _MOST_UNKNOWNS:
            return None
        signs = np.array([-1, 0, 1]).reshape(3, *[1] * axis)
        tables[leaf] = apply_to_tables(node, signs, np.array(0)) if node else signs > 0
    given, answers = np.broadcast_arrays(_truth(premise, tables) == holds, _truth(flag, tables))
    possible = np.unique(answers[given])
    return bool(possible[0]) if len(possible) == 1 else None


class Test(NamedTuple):
    """A comparison of a random value, or of its absolute value, with a known bound."""

    comparison: str
    bound: Value
    is_of_size: bool

    @classmethod
    def of(cls, subgraph: Subgraph, flag: Value, x: Value) -> "Test | None":
        """The test of x that gives a flag, if one does."""
        if (operand := compared(subgraph, flag)) is None or flag.shape != x.shape:
            return None
        if operand is not x and _inside_abs(subgraph, operand) is not x:
            return None
        assert flag.node is not None
        name, (first, second) = flag.node.name, flag.node.inputs
        comparison, bound = (name, second) if operand is first else (FLIPPED[name], first)
        return cls(comparison, bound, operand is not x)

    def _is_below(self, holds: bool) -> bool:
        return holds == (self.comparison in ("lt", "le"))

    def spans(self, env: Env, holds: bool) -> list[Span]:
        """The disjoint spans of the value where the test holds, or where it doesn't."""
        bound = signed(env[self.bound])
        if self.comparison in ("eq", "ne"):
            spans = sides(self.comparison, bound, holds)
        else:
            is_closed = holds == (self.comparison in ("le", "ge"))
            is_below = self._is_below(holds)
            if is_below and self.is_of_size:
                return [Span(-bound, bound, is_closed, is_closed)]
            spans = [
                Span(None, bound, True, is_closed) if is_below else Span(bound, None, is_closed)
            ]
        if not self.is_of_size:
            return spans
        zero = 0 * bound.dtype.type(0)
        negative = Span(high=zero, has_high=False)
        return [half for span in spans for half in (span & Span(zero), span.mirrored & negative)]

    def bounds(self, info: StaticInfo, holds: bool) -> Interval:
        if self.comparison in ("eq", "ne") or self.is_of_size:
            return -math.inf, math.inf
        least, most = info.range(self.bound)
        return (-math.inf, most) if self._is_below(holds) else (least, math.inf)


def compared(subgraph: Subgraph, flag: Value) -> Value | None:
    """The random operand, if a flag is a comparison that has just one."""
    node = subgraph.producers.get(flag)
    if not isinstance(node, Node) or node.name not in FLIPPED:
        return None
    first, *others = filter(subgraph.is_random, node.inputs)
    return None if others else first


def _inside_abs(subgraph: Subgraph, value: Value) -> Value | None:
    node = subgraph.producers.get(value)
    is_abs = isinstance(node, Node) and node.name == "abs" and node.inputs[0].dtype == value.dtype
    return node.inputs[0] if node is not None and is_abs else None


# Some tests, each with whether it holds.
Outcome = Sequence[tuple[Test, bool]]


def spans_of(env: Env, outcome: Outcome) -> list[Span]:
    """The disjoint spans of a value on which its tests come out that way."""
    each = (test.spans(env, holds) for test, holds in outcome)
    return [reduce(operator.and_, spans, Span()) for spans in itertools.product(*each)]


@dataclass(frozen=True)
class Condition:
    """A flag that depends only on where each element of one random value, `x`, lies.

    `outcomes[holds]` lists the exclusive ways for the flag to be true, or to be false.
    """

    x: Value
    outcomes: Mapping[bool, Sequence[Outcome]]

    def spans(self, holds: bool, env: Env) -> list[Span]:
        return [span for outcome in self.outcomes[holds] for span in spans_of(env, outcome)]

    def bounds(self, holds: bool, info: StaticInfo, within: Interval) -> Interval:
        """Bounds on x on one side of the condition, from those that it has anyway."""
        lows, highs = [], []
        for outcome in self.outcomes[holds]:
            each = [within, *(test.bounds(info, answer) for test, answer in outcome)]
            lows.append(max(low for low, _ in each))
            highs.append(min(high for _, high in each))
        return min(lows), max(highs)

    @property
    def has_equality(self) -> bool:
        tests = (test for each in self.outcomes[True] for test, _ in each)
        return any(test.comparison in ("eq", "ne") for test in tests)


def conditions(subgraph: Subgraph, flag: Value) -> Iterator[Condition]:
    """The ways to read a flag: on the value that it compares, and on what that is the size of."""
    if flag.dtype != bool:
        return
    info = subgraph.context.info
    leaves = _leaves(flag, lambda value: isinstance(subgraph.producers.get(value), Node))
    fixed = {leaf: constant_flag(info, leaf) for leaf in leaves if not subgraph.is_random(leaf)}
    fixed |= {leaf: False for leaf in leaves if _looks_for_nan_in_vain(subgraph, leaf)}
    random = [leaf for leaf in leaves if leaf not in fixed]
    if None in fixed.values() or not 0 < len(random) <= _MOST_TESTS:
        return
    if (operand := compared(subgraph, random[0])) is None or operand.shape != flag.shape:
        return
    tables = {leaf: np.array(answer) for leaf, answer in fixed.items()}
    tables |= dict(zip(random, np.indices([2] * len(random)) == 1, strict=True))
    table = _truth(flag, tables)
    for x in filter(None, [operand, _inside_abs(subgraph, operand)]):
        tests = [test for leaf in random if (test := Test.of(subgraph, leaf, x))]
        if len(tests) == len(random) and table.any() != table.all():
            sides = {holds: _outcomes(tests, table == holds) for holds in (False, True)}
            yield Condition(x, sides)


def _looks_for_nan_in_vain(subgraph: Subgraph, flag: Value) -> bool:
    """Whether a flag is `isnan` of a draw, which a loop may use to tell its start."""
    node = subgraph.producers.get(flag)
    if node is None or node.name != "ne" or node.inputs[0] is not node.inputs[1]:
        return False
    steps = subgraph.behind(node.inputs[:1]).steps
    return all(
        step.name in _KEEP_NUMBERS if isinstance(step, Node) else not step.law.subgraph.steps
        for step in steps
    )


def _outcomes(tests: Sequence[Test], table: np.ndarray) -> list[Outcome]:
    """Exclusive outcomes that cover a truth table. Each leaves out the tests that it can."""
    if table.all() or not table.any():
        return [[]] if table.all() else []
    first, *rest = tests
    halves = ((holds, _outcomes(rest, table[int(holds)])) for holds in (False, True))
    return [[(first, holds), *outcome] for holds, half in halves for outcome in half]
