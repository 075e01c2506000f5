"""Say which element of an array each row of a result reads, even through a traced index.

Take `u[g, 1]`, where `u` has two columns and `g` is traced. Row i reads element `2 * g[i] + 1`.
That number isn't known yet, but it is `table[key[i]]`, where the *key* is `g`, and the table
1, 3, 5, ... is known. Whatever can be asked of a table can be asked before the program runs. So
we can tell that `u[g, 0]` and `u[g, 1]` group the rows alike, and that they share no element.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import MOST_TABLE_ENTRIES, as_range, is_elementwise, move, moved_operands
from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.env import Context, Env

# A number for each row, or one for all of them. It stays in NumPy for as long as it is static.
ByRow = Array | np.ndarray

_FILLING = lax.GatherScatterMode.FILL_OR_DROP
_CLIPPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


class Untraceable(Exception):
    """A node mixes elements in a way that isn't followed one by one."""


@dataclass(frozen=True, eq=False)
class Digit:
    """A number below `size` for each row. Rows that agree in all of its sources agree in it."""

    size: int
    sources: Sequence["Index"]
    is_static: bool = False  # then it only renumbers its one source


@dataclass(frozen=True, eq=False)
class Key:
    """For each row, the number that some digits spell. With no digits it is the row's own."""

    size: int
    digits: tuple[Digit, ...] = ()

    def digit(self, digit: Digit) -> "Index":
        later = self.digits[self.digits.index(digit) + 1 :]
        return Index(self, np.arange(self.size) // math.prod(d.size for d in later) % digit.size)


@dataclass(frozen=True, eq=False)
class Index:
    """For each row, the number `table[key]`. It is -1 for a row that reads nothing."""

    key: Key
    table: np.ndarray

    @cached_property
    def name(self) -> Hashable:
        """Indices with equal names are equal in every row."""
        if self.is_constant:
            return int(self.table[0])
        return self.key, self.table.astype(np.int32).tobytes()

    @cached_property
    def is_constant(self) -> bool:
        return bool((self.table == self.table[0]).all())

    @cached_property
    def distinct(self) -> np.ndarray:
        """The numbers in its table, in order."""
        return np.flatnonzero(np.bincount(self.table + 1)) - 1

    @property
    def elements(self) -> np.ndarray:
        """The elements that some row may read."""
        return self.distinct[self.distinct >= 0]

    @cached_property
    def groups(self) -> "Index":
        """The same grouping of the rows, numbered from 0 with no gaps."""
        ranks = np.zeros(self.distinct[-1] + 2, int)
        ranks[self.distinct + 1] = np.arange(len(self.distinct))
        return Index(self.key, ranks[self.table + 1])

    def instead(self, table: np.ndarray) -> "Index":
        """Another table for the same key, in which rows that read nothing still don't."""
        return Index(self.key, np.where(self.table < 0, -1, table))

    def coordinates(self, shape: Sequence[int]) -> tuple[np.ndarray, ...]:
        """The table's elements, as places along each axis of an array."""
        return np.unravel_index(np.maximum(self.table, 0), shape) if shape else ()

    def determines(self, other: "Index") -> bool:
        """Whether rows that agree in this index are sure to agree in the other."""
        if other.is_constant or (self.key is other.key and _is_function(self.table, other.table)):
            return True
        own = [d for d in self.key.digits if _is_function(self.table, self.key.digit(d).table)]
        if any(digit.is_static and digit.sources[0].determines(other) for digit in own):
            return True
        return bool(other.key.digits) and all(
            digit in own or all(map(self.determines, digit.sources)) for digit in other.key.digits
        )


def _is_function(arguments: np.ndarray, results: np.ndarray) -> bool:
    last = np.zeros(arguments.max() + 2, results.dtype)
    last[arguments] = results
    return np.array_equal(last[arguments], results)


def raveled(coordinates: Sequence[np.ndarray | int], shape: Sequence[int]) -> np.ndarray:
    place = np.zeros((), int)
    for coordinate, length in zip(coordinates, shape, strict=True):
        place = place * length + coordinate
    return place


class _Formula(NamedTuple):
    """How an integer is computed for each row. Equal names give equal integers."""

    name: Hashable
    sources: Sequence[Index]  # rows that agree in all of these get the same integer


class _Start(NamedTuple):
    """Where a gather's slices start along one axis: these elements of its second operand."""

    elements: Index
    last: int  # a later start is moved back to this
    digit: Digit | None  # None if it is static


@dataclass(eq=False)
class Rows:
    """Carries the indices of a result's rows back through the nodes that move data."""

    context: Context
    env: Env
    count: int
    _digits: dict[Hashable, Digit] = field(default_factory=dict)
    _keys: dict[tuple[Digit, ...], Key] = field(default_factory=dict)
    _arrays: dict[Digit | Key, ByRow] = field(default_factory=dict)
    _names: dict[Hashable, int] = field(default_factory=dict)
    _formulas: dict[Hashable, _Formula] = field(default_factory=dict)

    @cached_property
    def key(self) -> Key:
        return Key(self.count)

    def look_up(self, table: np.ndarray, key: Key) -> ByRow:
        """For each row, its entry in a table."""
        if (table == table[0]).all():
            return np.asarray(table[0])
        if not key.digits:
            return table
        is_plain = table.dtype.kind == "i" and np.array_equal(table, np.arange(key.size))
        return self._arrays[key] if is_plain else pick(table, self._arrays[key])

    def numbers(self, index: Index) -> ByRow:
        return self.look_up(index.table.astype(np.int32), index.key)

    def either(self, is_second: np.ndarray, first: Index, second: Index) -> Index:
        """The second index in some rows, and the first in the others."""
        if not (first.key.digits or second.key.digits):
            return Index(self.key, np.where(is_second, second.table, first.table))
        size = first.key.size + second.key.size
        new = Digit(size, [Index(self.key, np.arange(self.count))])
        digit = self._digits.setdefault((first.key, second.key, is_second.tobytes()), new)
        key = self._keys.setdefault((digit,), Key(size, (digit,)))
        low, high = (
            self.look_up(np.arange(x.key.size, dtype=np.int32), x.key) for x in (first, second)
        )
        self._arrays[key] = jnp.where(is_second, high + first.key.size, low)
        return Index(key, np.concatenate([first.table, second.table]))

    def read(self, value: Value, index: Index) -> ByRow:
        """The elements of a value that doesn't depend on the noise."""
        if (table := self._static(value, index)) is not None:
            return self.look_up(table, index.key)
        array, places = jnp.ravel(self.env[value]), np.maximum(index.table, 0)
        if (places == places[0]).all():
            return array[places[0]]
        # A slice is cheaper than a gather, and so is its gradient.
        if (span := as_range(places)) is not None and span.step > 0:
            array = lax.slice(array, [span[0]], [span[-1] + 1], [span.step])
        else:
            array = pick(array, places)
        return pick(array, self._arrays[index.key]) if index.key.digits else array

    def _static(self, value: Value, index: Index) -> np.ndarray | None:
        """For each entry of an index's table, that element of a value, if all are static."""
        value, index = self._origin(value, index)
        if (array := self.context.info.static(value)) is None:
            return None
        elements = np.broadcast_to(array, value.shape)[index.coordinates(value.shape)]
        return np.broadcast_to(elements, index.table.shape)

    def _origin(self, value: Value, index: Index) -> tuple[Value, Index]:
        """The earliest value that holds all of these elements, and their index in it."""
        while (node := value.node) and not self.context.info.is_static(value):
            if not self.only_moves(node) or len(found := list(self.moved(value, index))) != 1:
                break
            ((value, index),) = found
        return value, index

    def only_moves(self, node: Node) -> bool:
        """Whether each element of a node's results is a copy, from a place that is static."""
        is_move = bool(moved_operands(node)) and node.name not in ("gather", "select_n")
        return is_move and self.context.info.moves(node) is not None

    def moved(self, value: Value, index: Index) -> Iterator[tuple[Value, Index]]:
        """The operands that these elements are copied from, by a node that `only_moves`."""
        node = value.node
        assert node is not None
        moved, firsts, labels, first = moved_operands(node), [], [], 0
        for place, x in enumerate(node.inputs):
            if place in moved:
                labels.append(np.arange(first, first + x.size, dtype=np.int32).reshape(x.shape))
                firsts.append((x, first))
                first += x.size
            else:
                labels.append(np.broadcast_to(self.context.info.static(x), x.shape))
        origins = move(node, labels)[node.outputs.index(value)][index.coordinates(value.shape)]
        for x, first in firsts:
            is_inside = (first <= origins) & (origins < first + x.size)
            if (own := index.instead(np.where(is_inside, origins - first, -1))).table.max() >= 0:
                yield x, own

    def broadcast(self, operand: Value, result: Value, index: Index) -> Index:
        """The index into an operand of an elementwise node."""
        if operand.shape == result.shape:
            return index
        pairs = zip(index.coordinates(result.shape), operand.shape, strict=False)
        return index.instead(raveled([x if n > 1 else 0 for x, n in pairs], operand.shape))

    def gathered(self, node: Node, index: Index) -> tuple[Index, ByRow]:
        """The index into a gather's table, and which rows read that and not the fill value."""
        result, starts, offsets = self._gather(node, index)
        is_inside: ByRow = np.asarray(True)
        for start in starts:
            if start.digit or node.params["mode"] == _FILLING:
                first = self.read(node.inputs[1], start.elements)
                clipped = _clipped(first, start.last)
                if node.params["mode"] == _FILLING:
                    is_inside = is_inside & (first == clipped)
                if start.digit:
                    self._arrays.setdefault(start.digit, clipped.astype(np.int32))
        if offsets is not None and result.key not in self._arrays:
            number: ByRow = np.zeros((), np.int32)
            for digit in result.key.digits:
                own = self.numbers(offsets.groups) if digit.is_static else self._arrays[digit]
                number = number * np.int32(digit.size) + own
            self._arrays[result.key] = jnp.broadcast_to(number, (self.count,))
        return result, is_inside

    def _gather(self, node: Node, index: Index) -> tuple[Index, list[_Start], Index | None]:
        """The index into a gather's table. If that has a new key, also its static part."""
        (table, indices), numbers = node.inputs, node.params["dimension_numbers"]
        if node.params["mode"] not in (_FILLING, *_CLIPPING):
            raise Untraceable
        at = index.coordinates(node.outputs[0].shape)
        batch = [x for axis, x in enumerate(at) if axis not in numbers.offset_dims]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(len(table.shape)) if axis not in dropped]
        within = {axis: at[own] for axis, own in zip(kept, numbers.offset_dims, strict=True)}
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        within |= {axis: batch[own] for axis, own in pairs}
        offset = raveled([within.get(axis, 0) for axis in range(len(table.shape))], table.shape)

        starts, strides = [], dict[Digit, int]()
        for column, axis in enumerate(numbers.start_index_map):
            own = index.instead(raveled([*batch, column], indices.shape))
            last = table.shape[axis] - node.params["slice_sizes"][axis]
            stride, digit = math.prod(table.shape[axis + 1 :]), None
            if (static := self._static(indices, own)) is not None:
                offset = offset + stride * _clipped(static, last).astype(int)
            else:
                name, sources = self._formula(indices, own)
                digit = self._digits.setdefault((name, last), Digit(last + 1, sources))
                strides[digit] = strides.get(digit, 0) + stride
            starts.append(_Start(own, last, digit))
        offsets = index.instead(offset)
        if not strides:
            return offsets, starts, None
        return self._keyed(strides, offsets), starts, offsets

    def _keyed(self, strides: dict[Digit, int], offsets: Index) -> Index:
        """The sum of some traced digits, each times its stride, and a static offset."""
        digits, table = list(strides), np.zeros(1, int)
        if math.prod(digit.size for digit in digits) * len(offsets.distinct) > MOST_TABLE_ENTRIES:
            raise Untraceable
        for digit, stride in strides.items():
            table = np.add.outer(table, stride * np.arange(digit.size)).ravel()
        if not offsets.is_constant:
            new = Digit(len(offsets.distinct), [offsets], is_static=True)
            digits.append(self._digits.setdefault(offsets.groups.name, new))
        table = np.where(offsets.distinct < 0, -1, np.add.outer(table, offsets.distinct)).ravel()
        return Index(self._keys.setdefault(tuple(digits), Key(table.size, tuple(digits))), table)

    def _formula(self, value: Value, index: Index) -> _Formula:
        """JAX wraps an index anew each time that it is used, so uses are compared by formula."""
        value, index = self._origin(value, index)
        if (value, index.name) not in self._formulas:
            name, sources = self._new_formula(value, index)
            short = self._names.setdefault(name, len(self._names))  # so that names don't nest
            self._formulas[value, index.name] = _Formula(short, sources)
        return self._formulas[value, index.name]

    def _new_formula(self, value: Value, index: Index) -> _Formula:
        node = value.node
        if (table := self._static(value, index)) is not None:
            if (table == table[0]).all():
                return _Formula((table.dtype, table[0].tobytes()), [])
            return _Formula((index.key, table.dtype, table.tobytes()), [index])
        if node is not None and is_elementwise(node) and not np.issubdtype(value.dtype, np.inexact):
            parts = [self._formula(x, self.broadcast(x, value, index)) for x in node.inputs]
            name = node.primitive, repr(node.params), *(part.name for part in parts)
            return _Formula(name, list(dict.fromkeys(x for part in parts for x in part.sources)))
        # As in `school[classroom]`. A fill value would tell apart rows that read one element.
        if node is not None and node.name == "gather" and node.params["mode"] in _CLIPPING:
            return self._formula(node.inputs[0], self._gather(node, index)[0])
        return _Formula((value, index.name), [index])


def _clipped(start: ByRow, last: int) -> ByRow:
    return start.clip(0, min(last, np.iinfo(start.dtype).max))


def pick(table: ByRow, places: ByRow) -> Array:
    """`table[places]`, without JAX's guards, since the places are known to be in range."""
    return jnp.asarray(table).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
