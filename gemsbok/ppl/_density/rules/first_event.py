"""A minimum or a maximum, returned with which one it was: censored times and competing risks."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array

from gemsbok._analysis import MOVES
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.conditions import FLIPPED, LOGIC, apply_to_tables, are_same, original
from gemsbok.ppl._density.derive import Deriver, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, names
from gemsbok.ppl._density.paths import between, keeps_axes, static_given
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.extremes import Extreme, log_others
from gemsbok.ppl._density.rules.labels import Labels, Ways, labelled
from gemsbok.ppl._density.rules.rearranged import law_with_constants
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import signed

_CHOICES = ("min", "max", "select_n")
_SIGNS = {"argmin": -1, "argmax": 1}
_MOST_LISTED = 5  # contenders that aren't in one array, since every order of them is tried
_MOST_INDEXED = 32  # contenders, where the winner is looked up by its index


class Winner(Extreme):
    """An extreme, where only the contenders that the labels allow may win.

    The score of a way is the winner's density, times the chance that each of the others is beaten.
    For survival times that is the event's density times the censoring time's survival function,
    or the other way round. The first of the parts wins a tie.
    """

    has_mass = False  # that would be an integral over the winning value

    def __init__(
        self, subgraph: Subgraph, parts: Sequence[Law], axes: Sequence[int], sign: int, ways: Ways
    ) -> None:
        super().__init__(subgraph, parts, axes, sign)
        self.ways, self.how = ways, f"{self.how}, with which one it was"

    def _beaten_by_a_density(self, env: Env, y: Array, short: Array, within: Array) -> Array:
        # The label tells a density from an atom, so the density holds right up to that atom.
        return log_others(self._masses_up_to(env, y, None, has_y=False), within)

    def _by_winner(self, env: Env, y: Array, slack: Slack) -> Score:
        return super()._by_winner(env, y, slack).only(self.ways.allowed(env))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.ways.added_up(env, super()._by_winner(env, signed(ys[0]), slack))


def _along_an_axis(
    subgraph: Subgraph, value: Value, labels: Labels, deriver: Deriver
) -> Iterator[tuple[Law, Ways]]:
    """Contenders in one array, as in `times.min(1), times.argmin(1)`."""
    nodes = [source.node for source in labels.sources if source.node is not None]
    if not nodes or nodes[0].name not in _SIGNS:
        return
    node, (table,), (axis,) = nodes[0], nodes[0].inputs, nodes[0].params["axes"]
    if not all(_is_like(each, node.name, table, axis) for each in nodes):
        return
    for step in reversed(subgraph.behind([value]).steps):
        if isinstance(step, Node) and (
            _is_like(step, node.name.replace("arg", "reduce_"), table, axis)
            or _looks_up_the_winner(subgraph, step, table, axis)
        ):
            law = with_mass(law_with_constants(subgraph, table, deriver), node)
            ways = Ways(labels, [np.arange(table.shape[axis])] * len(nodes))
            yield (
                Winner(subgraph.behind(step.outputs), [law], [axis], _SIGNS[node.name], ways),
                ways,
            )


def _is_like(node: Node, name: str, table: Value, axis: int) -> bool:
    return node.name == name and node.inputs[0] is table and tuple(node.params["axes"]) == (axis,)


def _looks_up_the_winner(subgraph: Subgraph, node: Node, table: Value, axis: int) -> bool:
    """Whether a node ends some spelling of `table[index]`. Each index is tried, on places."""
    result, count = node.outputs[0], table.shape[axis]
    if node.name not in MOVES or result.shape != table.shape[:axis] + table.shape[axis + 1 :]:
        return False
    searches = [step for step in subgraph.steps if step.name in _SIGNS]
    indices = [step.outputs[0] for step in searches]
    is_one_search = all(_is_like(s, searches[0].name, table, axis) for s in searches)  # type: ignore[arg-type]
    steps, moved = between(subgraph, [table, *indices], [result]), {table}
    for step in (step for step in steps if not moved.isdisjoint(step.inputs)):
        if step.name not in MOVES:
            return False
        moved.update(step.outputs)
    places = np.arange(table.size).reshape(table.shape)
    is_small = count <= _MOST_INDEXED and (places.astype(table.dtype) == places).all()
    if not (is_one_search and is_small):
        return False
    if not keeps_axes(subgraph, indices, [result], len(result.shape)):
        return False
    for index in range(count):
        known = {table: places} | dict.fromkeys(indices, np.array(index))
        found = static_given(subgraph, known, [result])
        if found is None or (found[0] != places.take(index, axis)).any():
            return False
    return True


def _one_by_one(
    subgraph: Subgraph, value: Value, labels: Labels, deriver: Deriver
) -> Iterator[tuple[Law, Ways]]:
    """Contenders that are separate values, under any spelling of the choice and of the labels.

    The program is run on ranks, for every order that the contenders can come in, ties included.
    That shows whether it takes the first or the last, and whether the labels tell only which.
    """
    for step in reversed(subgraph.behind([value]).steps):
        for contenders in _line_ups(subgraph, step.outputs[0]) if step.name in _CHOICES else ():
            orders = np.indices([len(contenders)] * len(contenders)).reshape(len(contenders), -1)
            tables = _run_on_ranks(subgraph, dict(zip(contenders, orders, strict=True)))
            if not all(each in tables for each in [step.outputs[0], *labels.sources]):
                continue
            for sign in (-1, 1):
                if (sign * tables[step.outputs[0]] == (sign * orders).max(0)).all():
                    assert isinstance(step, Node)
                    parts = [with_mass(deriver.law_of(subgraph, x), step) for x in contenders]
                    answers = np.array([tables[source] for source in labels.sources])
                    priority, ways = _by_winner(step, parts, sign * orders, labels, answers)
                    parts = [parts[place] for place in priority]
                    yield Winner(subgraph.behind(step.outputs), parts, (), sign, ways), ways


def _line_ups(subgraph: Subgraph, result: Value) -> Iterator[list[Value]]:
    """The lists of independent values that a result is chosen from, the shortest first."""
    pending, seen, info = [[result]], set(), subgraph.context.info
    for line_up in pending:
        for opened in line_up:
            node = subgraph.producers.get(opened)
            if not isinstance(node, Node) or node.name not in _CHOICES:
                continue
            contenders = [value for value in line_up if value is not opened]
            for new in node.inputs[node.name == "select_n" :]:
                if not any(are_same(info, new, old) for old in contenders):
                    contenders.append(new)
            random = list(filter(subgraph.is_random, contenders))
            fits = all(value.shape == result.shape for value in random)
            if fits and len(contenders) <= _MOST_LISTED and frozenset(contenders) not in seen:
                seen.add(frozenset(contenders))
                pending.append(contenders)
                if len(contenders) > 1 and subgraph.are_independent(random):
                    yield contenders


def _run_on_ranks(subgraph: Subgraph, ranks: dict[Value, np.ndarray]) -> dict[Value, np.ndarray]:
    """The rank of each value that is chosen from those, and the answer of each flag about them."""
    tables, info = dict(ranks), subgraph.context.info

    def table_of(value: Value) -> np.ndarray | None:
        same = (table for other, table in ranks.items() if are_same(info, value, other))
        return tables.get(value, tables.get(original(value), next(same, None)))

    for step in subgraph.steps:
        if isinstance(step, Node) and step.name in (*_CHOICES, *FLIPPED, *LOGIC):
            (result,), operands = step.outputs, list(map(table_of, step.inputs))
            known = [table for table in operands if table is not None]
            is_bitwise = step.name in LOGIC and result.dtype != bool
            if result in tables or len(known) < len(operands) or is_bitwise:
                continue
            if step.name == "select_n":
                if step.inputs[0].dtype == bool:
                    tables[result] = np.where(known[0], known[2], known[1])
            elif step.name in _CHOICES:
                tables[result] = (np.minimum if step.name == "min" else np.maximum)(*known)
            else:
                tables[result] = apply_to_tables(step, *known)
    return tables


def _by_winner(
    node: Node, parts: Sequence[Law], ranks: np.ndarray, labels: Labels, answers: np.ndarray
) -> tuple[Sequence[int], Ways]:
    """An order of the parts in which the first wins a tie, and the way in which each one wins.

    `ranks` has a row for each part, and `answers` one for each source. The highest rank wins.
    """
    distinct, places = np.unique(answers, axis=1, return_inverse=True)
    kinds = _kinds_of_label(labels, distinct.T)[places.ravel()]
    can_happen = np.ones(len(kinds), bool)
    for first, second in itertools.combinations(range(len(parts)), 2):
        if not (parts[first].has_atoms and parts[second].has_atoms):
            can_happen &= ranks[first] != ranks[second]
    # A tie that has no mass may go either way, but the program's own way is tried first.
    for counts in (np.ones_like(can_happen), can_happen):
        for priority in itertools.permutations(range(len(parts))):
            winners = ranks[list(priority)].argmax(0)
            each = [np.flatnonzero(counts & (winners == place)) for place in range(len(parts))]
            if all(np.ptp(kinds[orders]) == 0 for orders in each):
                return priority, Ways(labels, list(answers[:, [orders[0] for orders in each]]))
    raise NoDensityError(
        f"What is returned beside `{node.name}` at {node.location} tells more of {names(parts)} "
        "than which one was taken, such as a tie or the order of the others. Return only which "
        "one it was, as `argmin` does, or return the draws themselves."
    )


def _kinds_of_label(labels: Labels, answers: np.ndarray) -> np.ndarray:
    """A number for each row of answers. Rows with the same number give the same labels."""
    each = [labels.static(row) for row in answers]

    def are_equal(first: list[np.ndarray] | None, second: list[np.ndarray] | None) -> bool:
        if first is None or second is None:
            return False
        return all(np.all(a == b) for a, b in zip(first, second, strict=True))

    firsts: list[int] = []
    kinds = []
    for row, own in enumerate(each):
        kinds.append(next((first for first in firsts if are_equal(each[first], own)), row))
        firsts += [row] if kinds[-1] == row else []
    return np.array(kinds)


def _winners(
    subgraph: Subgraph, value: Value, labels: Labels, deriver: Deriver
) -> Iterator[tuple[Law, Ways]]:
    yield from _along_an_axis(subgraph, value, labels, deriver)
    yield from _one_by_one(subgraph, value, labels, deriver)


FIRST_EVENT = labelled(_winners)
