"""What each primitive without a body does to the labels of the keys that it is given."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gemsbok._analysis import JOINS, MOVES, move
from gemsbok._jaxpr import Graph, Node, Value, is_inexact, is_key
from gemsbok.ppl._density.keys.labels import Followed, Labels, children, hashed, is_labels
from gemsbok.ppl._density.keys.ledger import KeyReuse, Ledger
from gemsbok.ppl._density.keys.numbers import MOST_ENTRIES, Numbers, over_passes, spread

_Keys = Mapping[Value, Followed]
# These lose none of a number's bits, if only one operand is random and the width is kept.
_KEEP_BITS = {"add", "convert_element_type", "not", "reshape", "squeeze", "sub", "xor"}


def derived(node: Node, parents: Labels, numbers: Numbers, ledger: Ledger) -> Labels | None:
    """The result of one of JAX's own operations on keys, or None if it can't be worked out."""
    if node.name not in ("random_unwrap", "random_wrap", "random_split", "random_fold_in"):
        return None
    (result,) = node.outputs
    if node.name == "random_unwrap":
        return np.broadcast_to(parents[..., None], (len(parents), *result.shape))
    if node.name == "random_wrap":
        return parents[..., 0] if (parents == parents[..., :1]).all() else None
    indices: np.ndarray | None
    if node.name == "random_split":
        shape = result.shape[parents.ndim - 1 :]
        indices = np.arange(math.prod(shape)).reshape(1, *shape)
        parents = parents.reshape(*parents.shape, *[1] * len(shape))
    elif (indices := numbers[node.inputs[1]]) is None:
        return None
    passes = max(len(parents), len(indices))
    check_size(passes * result.size, node)
    parents, indices = (_aligned(x, passes, len(result.shape)) for x in (parents, indices))
    if node.name == "random_fold_in" and "urbg" in str(result.dtype):
        return parents ^ hashed(indices, 2)  # as unsafe_rbg does, so that two folds commute
    born = children(parents, indices)
    ledger.births.append((parents, born))
    return born


def moved(node: Node, keys: Sequence[Followed], numbers: Numbers) -> list[Labels] | None:
    """The results of a primitive that only moves data, or None if its indices aren't known.

    It is run on the position of each element, and the labels are then looked up by position.
    """
    count = len(keys) if node.name in JOINS else 1
    given = [*keys[:count], *(numbers[value] for value in node.inputs[count:])]
    if len(known := [each for each in given if is_labels(each)]) < len(given):
        return None
    tables, places, start = known[:count], [], 0
    for value in node.inputs[:count]:
        places.append(np.arange(start, start + value.size, dtype=np.int32).reshape(1, *value.shape))
        start += value.size
    arrays = [*places, *known[count:]]
    if all(len(array) == 1 for array in arrays):
        taken: list[Labels] | None = [x[None] for x in move(node, [array[0] for array in arrays])]
    else:
        taken = over_passes(lambda *xs: node.apply(xs), arrays, node.outputs[0].size)
    if taken is None or any((each < 0).any() for each in taken):  # an index is out of bounds
        return None
    rows = max(map(len, tables))
    flat = np.concatenate([spread(each, rows).reshape(rows, -1) for each in tables], axis=1)
    passes = max(rows, len(taken[0]))
    check_size(passes * max(value.size for value in node.outputs), node)
    row = spread(np.arange(rows), passes)
    return [flat[_aligned(row, passes, x.ndim - 1), spread(x, passes)] for x in taken]


def exchanged(node: Node, keys: _Keys, graph: Graph) -> tuple[Value | None, list[Value]]:
    """An output that may count as a new key, and the inputs that must be used up to pay for it.

    After `fold_in(key, n)` with a traced `n`, for example, we can't tell which child came out. It
    is unlike every other key, though, as long as nothing else uses `key` or its children.
    """
    given = [value for value in node.inputs if is_labels(keys.get(value))]
    if node.name in ("random_seed", "random_wrap", "random_fold_in") and not given:
        source = _source_of_bits(next(v for v in node.inputs if v in keys), keys)
        return (node.outputs[0], [source]) if source else (None, [])
    made = [value for value in node.outputs if is_key(value)]
    if node.name == "while":
        read = {*graph.outputs, *(value for each in graph.nodes for value in each.inputs)}
        carried = zip(node.outputs[::-1], node.inputs[::-1], strict=False)
        made = [value for value, start in carried if start in given and value in read]
    elif node.name in MOVES:
        made = node.outputs
    if len(made) != 1 or not given or any(is_key(v) and v not in given for v in node.inputs):
        return None, []
    is_elementwise = node.name in ("random_fold_in", "while") and len(given) == 1
    return (made[0], given) if count_keys(made[0]) == 1 or is_elementwise else (None, [])


def _source_of_bits(value: Value, keys: _Keys) -> Value | None:
    """The key whose bits these are, if none of them was lost on the way."""
    while not is_labels(keys[value]):
        node = value.node
        sources = [each for each in node.inputs if each in keys] if node else []
        if node is None or len(sources) != 1 or value.dtype.itemsize < 4:
            return None
        is_integer = np.issubdtype(value.dtype, np.integer) and sources[0].size == value.size
        if node.name != "random_bits" and not (node.name in _KEEP_BITS and is_integer):
            return None
        (value,) = sources
    return value


def folded_with_counter(node: Node, counters: Collection[Value]) -> Value | None:
    """The keys, if the node folds each of them with one counter, to give a new key each time."""
    if node.name != "random_fold_in" or node.outputs[0].size != node.inputs[0].size:
        return None
    keys, number = node.inputs
    while number not in counters:
        maker = number.node
        if maker is None or maker.name not in ("add", "broadcast_in_dim", "convert_element_type"):
            return None
        sources = [value for value in maker.inputs if value.const is None]
        if len(sources) != 1 or number.dtype.itemsize < 4 or is_inexact(number):
            return None
        (number,) = sources
    return keys.node.inputs[0] if keys.node and keys.node.name == "random_wrap" else keys


def count_keys(value: Value) -> int:
    """How many keys a value holds. The last axis of raw keys runs over the words of each."""
    return value.size if is_key(value) else math.prod(value.shape[:-1])


def check_size(count: int, node: Node) -> None:
    if count > MOST_ENTRIES:
        raise KeyReuse(
            f"The operation at {node.location} handles {count:,} keys over all its steps and "
            f"lanes, and the limit is {MOST_ENTRIES:,} for checking that none is used twice. Draw "
            "whole arrays from each key, or vmap log_prob over independent parts of the value."
        )


def _aligned(array: Labels, passes: int, ndims: int) -> Labels:
    """An array over passes, ready to broadcast against rows with that many axes."""
    array = array if len(array) == 1 else spread(array, passes)
    return np.expand_dims(array, tuple(range(1, 2 + ndims - array.ndim)))
