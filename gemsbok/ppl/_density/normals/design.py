"""Sort the noise of an affine function by how its rows share it, as a mixed model does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import linear_operands
from gemsbok._jaxpr import Graph, Value, select
from gemsbok.ppl._density.env import Context, Env
from gemsbok.ppl._density.normals.affine import flat
from gemsbok.ppl._density.normals.coefficients import Read, firsts, reads_of_noise
from gemsbok.ppl._density.normals.indices import ByRow, Index, Rows


class Column(NamedTuple):
    """For each row, one element of the noise and its coefficient. All arrays' noise is in a row."""

    places: ByRow  # a row whose coefficient is zero may have -1
    coefficients: ByRow


class Level(NamedTuple):
    """Effects by group. Each column has one effect for each group, such as a slope."""

    groups: ByRow  # of each row
    size: int  # how many groups there are, of which some may be empty
    columns: list[Column]


@dataclass(frozen=True)
class Design:
    """The Jacobian of some rows in the noise. No element of the noise is in two of its parts.

    Attributes:
        own: Noise that only one row reads. Every row has some.
        levels: Nested effects, the smallest groups first. Each group lies in one of the next level.
        dense: A matrix, with a column for each effect that all rows may read.
        dense_places: Where those effects are in the noise.
        crossed: The effects that are left. Their places count along `crossed_places`.
        crossed_places: Where those effects are in the noise.
        factors: For each of them, the first crossed column that may read it.
    """

    own: list[Column]
    levels: list[Level]
    dense: Array
    dense_places: np.ndarray
    crossed: list[Column]
    crossed_places: np.ndarray
    factors: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.dense)

    @property
    def width(self) -> int:
        """How many columns of effects there are, where each crossed effect counts as one."""
        nested = sum(len(level.columns) for level in self.levels)
        return nested + len(self.dense_places) + len(self.crossed_places)

    @property
    def variance(self) -> Array:
        """Of each row's own noise, or of every row's."""
        return jnp.asarray(reduce(add, (column.coefficients**2 for column in self.own)))

    def matrix(self, last: Array) -> Array:
        """The coefficients of the nested columns, then the dense columns, and then one more."""
        nested = (z for level in self.levels for _, z in level.columns)
        columns = [*(jnp.broadcast_to(z, self.rows) for z in nested), self.dense, last]
        return jnp.column_stack(columns).astype(last.dtype)

    def times(self, weights: Array) -> "Design":
        """The design with each row multiplied by its weight."""
        return self._mapped(lambda x: x * weights, self.dense * weights[..., None])

    def only(self, seen: Array) -> "Design":
        """The design with zeros in the rows outside a mask, whatever they held."""
        return self._mapped(lambda x: jnp.where(seen, x, 0), select(seen, self.dense, 0))

    def _mapped(self, function: Callable[[ByRow], ByRow], dense: Array) -> "Design":
        def mapped(columns: list[Column]) -> list[Column]:
            return [Column(places, function(coefficients)) for places, coefficients in columns]

        levels = [level._replace(columns=mapped(level.columns)) for level in self.levels]
        own, crossed = mapped(self.own), mapped(self.crossed)
        return replace(self, own=own, levels=levels, dense=dense, crossed=crossed)

    def without_crossed(self) -> "Design":
        """The same design, in which each crossed effect has a dense column."""
        if not self.crossed:
            return self
        each = np.arange(len(self.crossed_places))
        parts = [
            jnp.where(places[..., None] == each, coefficients[..., None], 0)
            for places, coefficients in self.crossed
        ]
        matrix = jnp.broadcast_to(reduce(add, parts), (self.rows, len(each)))
        return replace(
            self,
            dense=jnp.concatenate([self.dense, matrix], 1),
            dense_places=np.concatenate([self.dense_places, self.crossed_places]),
            crossed=[],
            crossed_places=each[:0],
            factors=each[:0],
        )


def design_of(graph: Graph, context: Context, env: Env, dtype: np.dtype) -> Design | None:
    """The design of a graph that is affine in its inputs, if each row has noise of its own."""
    rows = Rows(context, env, firsts(graph.outputs)[-1])
    found, dense = reads_of_noise(graph, rows, dtype)
    starts = dict(zip(graph.inputs, firsts(graph.inputs), strict=False))
    reads = [
        replace(read, index=read.index.instead(read.index.table + starts[noise]))
        for noise, own_reads in found.items()
        for read in own_reads
    ]
    own, shared = _own_and_shared(reads)
    if not np.all(sum(read.may_count.astype(int) for read in own)):
        return None

    apart, overlapping = _apart_and_overlapping(_joined(shared, rows))
    common = [read for read in apart if read.index.is_constant]
    chain, others = _nested([read for read in apart if not read.index.is_constant])

    vectors = [jnp.broadcast_to(read.coefficient, rows.count)[:, None] for read in common]
    blocks = [jnp.zeros((rows.count, 0)), *vectors, *_jacobians(graph, context, env, dense)]
    dense_places = [read.index.elements for read in common]
    dense_places += [starts[noise] + np.arange(noise.size) for noise in dense]
    return Design(
        [_column(read, rows) for read in own],
        [_level(level, rows) for level in chain],
        jnp.concatenate(blocks, 1, dtype),
        _in_a_row(dense_places),
        *_crossed(others + overlapping, rows),
    )


def _column(read: Read, rows: Rows) -> Column:
    index, coefficients, is_read = read.index, read.coefficient, read.index.table >= 0
    if not is_read.all():
        coefficients = jnp.where(rows.look_up(is_read, index.key), coefficients, 0)
    return Column(rows.numbers(index), coefficients)


def _level(reads: Sequence[Read], rows: Rows) -> Level:
    index = reads[0].index
    columns = [_column(read, rows) for read in reads]
    return Level(rows.numbers(index.groups), len(index.distinct), columns)


def _crossed(reads: Sequence[Read], rows: Rows) -> tuple[list[Column], np.ndarray, np.ndarray]:
    """A design's `crossed`, `crossed_places` and `factors`."""
    each, columns = [read.index.elements for read in reads], []
    elements, first = np.unique(_in_a_row(each), return_index=True)
    for read in reads:
        places = rows.numbers(Index(read.index.key, elements.searchsorted(read.index.table)))
        if not places.ndim:
            places = np.full(rows.count, places)
        columns.append(Column(places, _column(read, rows).coefficients))
    readers = _in_a_row([np.full(len(own), place) for place, own in enumerate(each)])
    return columns, elements, readers[first]


def _in_a_row(places: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *places])


def _apart_and_overlapping(reads: Sequence[Read]) -> tuple[list[Read], list[Read]]:
    """The reads that share no element with another, and the rest."""
    readers = np.bincount(_in_a_row([read.index.elements for read in reads]))
    is_apart = [(readers[read.index.elements] == 1).all() for read in reads]
    pairs = list(zip(reads, is_apart, strict=True))
    return [read for read, flag in pairs if flag], [read for read, flag in pairs if not flag]


def _own_and_shared(reads: Sequence[Read]) -> tuple[list[Read], list[Read]]:
    own, (apart, shared) = list[Read](), _apart_and_overlapping(reads)
    for read in apart:
        index = read.index
        is_own = not index.key.digits and len(index.elements) == (index.table >= 0).sum()
        (own if is_own else shared).append(read)
    return own, shared


def _joined(reads: Sequence[Read], rows: Rows) -> list[Read]:
    """Make one read of those that no row has both of, as the parts of a concatenation give."""
    joined: list[Read] = []
    for read in reads:
        for place, earlier in enumerate(joined):
            if both := _as_one(earlier, read, rows):
                joined[place] = both
                break
        else:
            joined.append(read)
    return joined


def _as_one(first: Read, second: Read, rows: Rows) -> Read | None:
    key, tables = first.index.key, (first.index.table, second.index.table)
    if key is second.index.key and (np.minimum(*tables) < 0).all():
        is_second, index = rows.look_up(tables[1] >= 0, key), Index(key, np.maximum(*tables))
    elif not (first.may_count & second.may_count).any() and _overlap(first.index, second.index):
        is_second = second.may_count
        index = rows.either(is_second, first.index, second.index)
    else:
        return None
    coefficient = jnp.where(is_second, second.coefficient, first.coefficient)
    return Read(index, coefficient, first.may_count | second.may_count)


def _overlap(first: Index, second: Index) -> bool:
    return bool(np.isin(first.elements, second.elements).any())


def _nested(reads: Sequence[Read]) -> tuple[list[list[Read]], list[Read]]:
    """Levels that are nested, among them the one with the most effects, and the other reads."""
    levels: list[list[Read]] = []
    for read in reads:
        for level in levels:
            if read.index.determines(level[0].index) and level[0].index.determines(read.index):
                level.append(read)
                break
        else:
            levels.append([read])
    chain: list[list[Read]] = []
    others = []
    for level in sorted(levels, key=lambda level: -len(level) * len(level[0].index.distinct)):
        index = level[0].index
        place = next((i for i, x in enumerate(chain) if index.determines(x[0].index)), len(chain))
        if place == 0 or chain[place - 1][0].index.determines(index):
            chain.insert(place, level)
        else:
            others += level
    return chain, others


def _jacobians(graph: Graph, context: Context, env: Env, inputs: list[Value]) -> list[Array]:
    def outputs(noise: list[Array]) -> Array:
        return outputs_at(graph, context, env, dict(zip(inputs, noise, strict=True)))

    if not inputs:
        return []
    blocks = jax.jacfwd(outputs)([jnp.zeros(noise.shape, noise.dtype) for noise in inputs])
    return [block.reshape(len(block), -1) for block in blocks]


def outputs_at(graph: Graph, context: Context, env: Env, noise: dict[Value, Array]) -> Array:
    """The rows of an affine graph at some noise, where the rest of the noise is zero.

    XLA can't tell that `(scale * 0)[group]` is zero, and would gather it and scatter its gradient.
    So what is known to be zero isn't computed.
    """
    zeros = {value for value in graph.inputs if value not in noise}

    def is_zero(value: Value) -> bool:
        return value in zeros or ((x := context.info.static(value)) is not None and not x.any())

    for node in graph.nodes:
        may_fill = node.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
        if not zeros.isdisjoint(node.inputs) and not (node.name == "gather" and may_fill):
            groups = ([node.inputs[place] for place in group] for group in linear_operands(node))
            if any(not zeros.isdisjoint(xs) and all(map(is_zero, xs)) for xs in groups):
                zeros.update(node.outputs)
    made = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    known = {value: jnp.zeros(value.shape, value.dtype) for value in made if value in zeros} | noise
    inner = env.with_(known, known.values())
    return flat([inner[value] for value in graph.outputs])
