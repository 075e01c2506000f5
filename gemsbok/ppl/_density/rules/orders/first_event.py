"""A minimum or a maximum, returned with which one it was: censored times and competing risks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import MOVES
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Node, Value
from gemsbok.ppl._density.conditions import FLIPPED, LOGIC, apply_to_tables, are_same, original
from gemsbok.ppl._density.derive import Deriver, with_mass
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, names
from gemsbok.ppl._density.paths import between, keeps_axes, static_given
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.orders.extremes import Extreme, log_others
from gemsbok.ppl._density.rules.orders.labels import Labels, Ways, labelled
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

    def _way(self, env: Env, winner: int, y: Array, slack: Slack) -> Score:
        """One row of `_by_winner`. XLA fuses these, as it doesn't the rows of an array."""
        score = self.parts[winner].score(env, [y], slack)
        for place, part in enumerate(self.parts):
            if place != winner:
                mass = part.mass(env, self._up_to(env, part, y, slack, place > winner))
                if place < winner and part.has_atoms and self.is_mixed:
                    exact = part.mass(env, self._up_to(env, part, y, None, has_y=False))
                    mass = jnp.where(score.dims > 0, exact, mass)
                score = score.plus(mass)
        return score

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        y = jnp.broadcast_to(signed(ys[0]), self.shape)
        if self.axes:
            return self.ways.added_up(env, super()._by_winner(env, y, slack))
        return self.ways.added_up(
            env, [self._way(env, i, y, slack) for i in range(len(self.parts))]
        )


def _along_an_axis(
    subgraph: Subgraph, value: Value, labels: Labels, deriver: Deriver
) -> Iterator[tuple[Law, Ways]]:
    """Contenders in one array, as in `times.min(1), times.argmin(1)`."""
    search = _search(labels)
    if search is None or not all(_is_like(source.node, search) for source in labels.sources):
        return
    (table,), (axis,), sign = search.inputs, search.params["axes"], _SIGNS[search.name]
    for step in reversed(subgraph.behind([value]).steps):
        if isinstance(step, Node) and (
            _is_extreme(step, search) or _looks_up_the_winner(subgraph, step, search)
        ):
            law = with_mass(law_with_constants(subgraph, table, deriver), search)
            ways = Ways(labels, [np.arange(table.shape[axis])] * len(labels.sources))
            yield Winner(subgraph.behind(step.outputs), [law], [axis], sign, ways), ways


def _search(labels: Labels) -> Node | None:
    """An argmin or an argmax among the sources of some labels."""
    nodes = (source.node for source in labels.sources)
    return next((node for node in nodes if node is not None and node.name in _SIGNS), None)


def _is_like(node: Node | None, search: Node, name: str | None = None) -> bool:
    """Whether a node is the same search, or has another name and reduces the same axis."""
    if node is None or node.name != (name or search.name):
        return False
    return node.inputs == search.inputs and tuple(node.params["axes"]) == search.params["axes"]


def _is_extreme(node: Node | None, search: Node) -> bool:
    return _is_like(node, search, search.name.replace("arg", "reduce_"))


def _looks_up_the_winner(subgraph: Subgraph, node: Node, search: Node) -> bool:
    """Whether a node ends some spelling of `table[index]`. Each index is tried, on places."""
    (table,), (axis,), result = search.inputs, search.params["axes"], node.outputs[0]
    if node.name not in MOVES or result.shape != search.outputs[0].shape:
        return False
    nodes = (step for step in subgraph.steps if isinstance(step, Node))
    indices, count = (
        [each.outputs[0] for each in nodes if _is_like(each, search)],
        table.shape[axis],
    )
    steps, moved = between(subgraph, [table, *indices], [result]), {table}
    for step in (step for step in steps if not moved.isdisjoint(step.inputs)):
        if step.name not in MOVES:
            return False
        moved.update(step.outputs)
    places = np.arange(table.size).reshape(table.shape)
    is_small = count <= _MOST_INDEXED and (places.astype(table.dtype) == places).all()
    if not is_small or not keeps_axes(subgraph, indices, [result], len(result.shape)):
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
        if isinstance(step, Node) and step.name in _CHOICES:
            for contenders in _line_ups(subgraph, step.outputs[0]):
                if (race := _Race.of(subgraph, step, contenders, labels)) is not None:
                    yield race.winner(subgraph, labels, deriver)


class _Race(NamedTuple):
    """What the program does in each order of some contenders, which is a column of the arrays.

    One contender may itself be the extreme of an array, whose `search` gives a label, as when
    competing risks are censored. Each order then comes once for each index that may be `found`.
    """

    node: Node
    contenders: Sequence[Value]
    sign: int
    ranks: np.ndarray  # a row for each contender, where the highest wins
    answers: np.ndarray  # a row for each source of the labels
    search: Node | None
    found: np.ndarray

    @classmethod
    def of(
        cls, subgraph: Subgraph, node: Node, contenders: Sequence[Value], labels: Labels
    ) -> "_Race | None":
        search, count = _search(labels), len(contenders)
        if search is not None and not any(_is_extreme(x.node, search) for x in contenders):
            return None
        length = 1 if search is None else search.inputs[0].shape[search.params["axes"][0]]
        *orders, index = np.indices([count] * count + [length]).reshape(count + 1, -1)
        tables = _run_on_ranks(subgraph, dict(zip(contenders, orders, strict=True)))
        tables |= {v: index for v in labels.sources if search and _is_like(v.node, search)}
        if not all(value in tables for value in [*node.outputs, *labels.sources]):
            return None
        answers = np.array([tables[source] for source in labels.sources])
        for sign in (-1, 1) if search is None else [_SIGNS[search.name]]:
            ranks = sign * np.array(orders)
            if (sign * tables[node.outputs[0]] == ranks.max(0)).all():
                return cls(node, contenders, sign, ranks, answers, search, index)
        return None

    def _is_searched(self, contender: Value) -> bool:
        return self.search is not None and _is_extreme(contender.node, self.search)

    def winner(self, subgraph: Subgraph, labels: Labels, deriver: Deriver) -> tuple[Law, Ways]:
        parts = [with_mass(deriver.law_of(subgraph, x), self.node) for x in self.contenders]
        priority, ways = self._ways(parts, labels)
        own = subgraph.behind(self.node.outputs)
        if self.search is None:
            return Winner(own, [parts[place] for place in priority], (), self.sign, ways), ways
        # The other contenders join the array.
        (table,), (axis,) = self.search.inputs, self.search.params["axes"]
        contenders = [self.contenders[place] for place in priority]
        values, graph = [table if self._is_searched(x) else x for x in contenders], Graph([])

        def joined(*arrays: Array) -> Array:
            pairs = zip(arrays, values, strict=True)
            shape = self.node.outputs[0].shape
            blocks = [
                x if value is table else jnp.expand_dims(jnp.broadcast_to(x, shape), axis)
                for x, value in pairs
            ]
            return lax.concatenate(blocks, axis)

        (array,) = graph.splice(jax.make_jaxpr(joined)(*(v.aval for v in values)), values)
        wider = subgraph.among([*subgraph.steps, *graph.nodes], [array])
        return Winner(
            own, [law_with_constants(wider, array, deriver)], [axis], self.sign, ways
        ), ways

    def _ways(self, parts: Sequence[Law], labels: Labels) -> tuple[Sequence[int], Ways]:
        """An order of the parts in which the first wins a tie, and the way in which each wins."""
        distinct, places = np.unique(self.answers, axis=1, return_inverse=True)
        kinds = _kinds_of_label(labels, distinct.T)[places.ravel()]
        can_happen = np.ones(len(kinds), bool)
        for first, second in itertools.combinations(range(len(parts)), 2):
            if not (parts[first].has_atoms and parts[second].has_atoms):
                can_happen &= self.ranks[first] != self.ranks[second]
        # A tie that has no mass may go either way, but the program's own way is tried first.
        for counts in (np.ones_like(can_happen), can_happen):
            for priority in itertools.permutations(range(len(parts))):
                each = [np.flatnonzero(counts & wins) for wins in self._wins(priority)]
                if all(np.ptp(kinds[orders]) == 0 for orders in each):
                    answers = self.answers[:, [orders[0] for orders in each]]
                    return priority, Ways(labels, list(answers))
        raise NoDensityError(
            f"What is returned beside `{self.node.name}` at {self.node.location} tells more of "
            f"{names(parts)} than which one was taken, such as a tie or the order of the others. "
            "Return only which one it was, as `argmin` does, or return the draws themselves."
        )

    def _wins(self, priority: Sequence[int]) -> Iterator[np.ndarray]:
        """For each way, the orders that it covers."""
        winners = np.array(priority)[self.ranks[list(priority)].argmax(0)]
        for place in priority:
            if self._is_searched(self.contenders[place]):
                yield from ((winners == place) & (self.found == i) for i in np.unique(self.found))
            else:
                yield winners == place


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
