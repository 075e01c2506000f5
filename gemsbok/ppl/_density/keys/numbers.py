"""The numbers that a body computes in every pass through it, where they are known in advance.

A pass is one step of each scan, and one shard of each shard_map, around the body. An array over
passes has them on its first axis, the outer scans' steps varying slowest. That axis may be shorter
than the number of passes: a value that only the outer scans change has one row for each of their
passes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from gemsbok._analysis import StaticInfo, is_pure
from gemsbok._jaxpr import Graph, Node, Scan, ShardMap, Value, ancestors, bodies, evaluate

ByPass = np.ndarray
Inputs = Sequence[Callable[[], ByPass | None]]
ByAxis = Mapping[str, ByPass]
MOST_ENTRIES = 2**26  # in one array over passes


def spread(array: ByPass, passes: int) -> ByPass:
    """The array with a row for each of that many passes."""
    if len(array) == 1:
        return np.broadcast_to(array, (passes, *array.shape[1:]))
    return array if len(array) == passes else np.repeat(array, passes // len(array), axis=0)


def by_step(array: ByPass, passes: int) -> ByPass:
    """A scan's xs in each of that many passes, as an array over the passes through its body."""
    return spread(array, passes).reshape(passes * array.shape[1], *array.shape[2:])


class Numbers:
    """`numbers[value]` is a value of one body in each pass, such as the `t` of `fold_in(key, t)`.

    Few numbers bear on keys, so each is worked out on demand: `inputs` has a function for each of
    the body's inputs. `axis_indices` is what `lax.axis_index` gives, inside a shard_map.
    """

    def __init__(self, graph: Graph, passes: int, inputs: Inputs, axis_indices: ByAxis) -> None:
        self.graph, self.passes, self.axis_indices = graph, passes, axis_indices
        self._static = StaticInfo()
        self._inputs = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if node.name == "axis_index":
                name = node.params["axis_name"]
                self._inputs[node.outputs[0]] = functools.partial(axis_indices.get, name)
        self._known: dict[Value, ByPass | None] = {}
        self._bodies: dict[tuple[Node, Graph], Numbers] = {}

    def __getitem__(self, value: Value) -> ByPass | None:
        """The value in each pass, or None if only running the program can tell."""
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: Value) -> ByPass | None:
        if not hasattr(value.aval, "dtype") or jnp.issubdtype(value.dtype, jax.dtypes.extended):
            return None
        if value in self._inputs:
            return self._inputs[value]()
        if (fixed := self._static.static(value)) is not None:
            return np.broadcast_to(fixed, value.shape)[None]
        return self._evaluate(value, jnp.asarray)

    def key_data(self, value: Value) -> ByPass | None:
        """The words of a key that is made from constants."""
        return self._evaluate(value, jax.random.key_data)

    def _evaluate(self, value: Value, finish: Callable[[Array], Array]) -> ByPass | None:
        nodes = ancestors([value], self._inputs)
        if self.axis_indices and any(any(bodies(node.params)) for node in nodes):
            return None  # such a body can run only on its mesh
        if (needed := _inputs_of([value], self._inputs)) is None:
            return None

        def compute(*xs: Array) -> list[Array]:
            return [finish(*evaluate([value], dict(zip(needed, xs, strict=True))))]

        sizes = [output.size for node in ancestors([value]) for output in node.outputs]
        found = over_passes(compute, [self[each] for each in needed], max(sizes, default=1))
        return None if found is None else found[0]

    def inside(self, node: Node, body: Graph, operands: Sequence[Value]) -> "Numbers":
        """The numbers of a body that a node runs at most once."""
        if (node, body) not in self._bodies:
            inputs = [functools.partial(self.__getitem__, value) for value in operands]
            self._bodies[node, body] = Numbers(body, self.passes, inputs, self.axis_indices)
        return self._bodies[node, body]

    def inside_scan(self, node: Node, body: Graph) -> "Numbers":
        def number(place: int) -> ByPass | None:
            if scan.num_consts <= place < scan.num_consts + scan.num_carry:
                return self._carried(node, body, body.inputs[place])
            outer = self[node.inputs[place]]
            if outer is None or place < scan.num_consts:
                return outer
            fits = self.passes * outer[0].size <= MOST_ENTRIES
            return by_step(outer, self.passes) if fits else None

        scan = Scan.of(node.params)
        if (node, body) not in self._bodies:
            inputs = [functools.partial(number, place) for place in range(len(body.inputs))]
            passes = self.passes * scan.length
            self._bodies[node, body] = Numbers(body, passes, inputs, self.axis_indices)
        return self._bodies[node, body]

    def _carried(self, node: Node, body: Graph, wanted: Value) -> ByPass | None:
        """A carry at the start of each step, from a scan of only what it depends on."""
        scan = Scan.of(node.params)
        consts, carry, xs = scan.split_inputs(body.inputs)
        updates = dict(zip(carry, body.outputs, strict=False))
        if (needed := _recurrence(wanted, updates, body)) is None:
            return None
        groups = [[value for value in group if value in needed] for group in (consts, carry, xs)]

        def history(*arrays: Array) -> list[Array]:
            given = dict(zip(needed, arrays, strict=True))
            fixed, first, rows = ([given[value] for value in group] for group in groups)

            def step(state: list[Array], row: list[Array]) -> tuple[list[Array], Array]:
                pairs = zip(groups, (fixed, state, row), strict=True)
                env = {value: x for group, xs in pairs for value, x in zip(group, xs, strict=True)}
                return evaluate([updates[value] for value in groups[1]], env), env[wanted]

            return [scan.loop(step, first, rows)[1]]

        if self.passes * scan.length * wanted.size > MOST_ENTRIES:
            return None
        operands = dict(zip(body.inputs, node.inputs, strict=True))
        found = over_passes(history, [self[operands[value]] for value in needed], wanted.size)
        return None if found is None else by_step(found[0], self.passes)


def over_passes(
    function: Callable[..., Sequence[Array]], given: Sequence[ByPass | None], size: int
) -> list[ByPass] | None:
    """A JAX function in each pass. None if an array is unknown, or if it would be too large."""
    if len(arrays := [array for array in given if array is not None]) < len(given):
        return None
    passes = max(map(len, arrays), default=1)
    sizes = [math.prod(array.shape[1:]) for array in arrays if len(array) > 1]
    if passes * max([size, *sizes]) > MOST_ENTRIES:
        return None
    axes = [None if len(array) == 1 else 0 for array in arrays]
    rows = [array[0] if len(array) == 1 else spread(array, passes) for array in arrays]
    with jax.core.eval_context():
        if passes == 1:
            return [np.asarray(result)[None] for result in function(*rows)]
        return list(map(np.asarray, jax.jit(jax.vmap(function, tuple(axes)))(*rows)))


def _inputs_of(values: Sequence[Value], inputs: Collection[Value]) -> list[Value] | None:
    """Those of the inputs that fix these values, or None if anything else bears on them."""
    nodes = ancestors(values, inputs)
    read = {*values, *(value for node in nodes for value in node.inputs)}
    if not all(map(is_pure, nodes)) or any(isinstance(v.const, jax.core.Tracer) for v in read):
        return None
    return [value for value in inputs if value in read]


def _recurrence(carry: Value, updates: Mapping[Value, Value], body: Graph) -> list[Value] | None:
    """The body's inputs that fix a carry in every step."""
    needed = [carry]
    while True:
        more = _inputs_of([*needed, *(updates[v] for v in needed if v in updates)], body.inputs)
        if more is None or len(more) == len(needed):
            return more
        needed = more


_Shard = dict[str, int]  # its index along each mesh axis


class ShardLayout:
    """Which block of an array each shard holds, in each of `passes` runs of a shard_map."""

    def __init__(self, mapped: ShardMap, passes: int) -> None:
        self.passes = passes
        self.sizes = {name: size for name, size in mapped.mesh.shape.items() if name in mapped.axes}
        grid = itertools.product(*map(range, self.sizes.values()))
        self.shards = [dict(zip(self.sizes, indices, strict=True)) for indices in grid]

    def axis_indices(self) -> dict[str, ByPass]:
        """What `lax.axis_index` gives for each mesh axis, in each pass through the body."""
        shards = self.shards * self.passes
        return {name: np.array([shard[name] for shard in shards], np.int32) for name in self.sizes}

    def split(self, array: ByPass, spec: PartitionSpec) -> ByPass:
        """An operand as the body sees it."""
        array = spread(array, self.passes)
        blocks = np.stack([array[self._block(array, spec, shard)] for shard in self.shards], 1)
        return blocks.reshape(self.passes * len(self.shards), *blocks.shape[2:])

    def join(self, blocks: ByPass, spec: PartitionSpec, shape: tuple[int, ...]) -> ByPass:
        """A result of the body as the caller sees it. A replicated one is the first shard's."""
        count = len(self.shards)
        blocks = spread(blocks, self.passes * count)
        array = np.empty((self.passes, *shape), blocks.dtype)
        for place in reversed(range(count)):
            array[self._block(array, spec, self.shards[place])] = blocks[place::count]
        return array

    def _block(self, array: ByPass, spec: PartitionSpec, shard: _Shard) -> tuple[slice, ...]:
        block = [slice(None)]
        for size, names in zip(array.shape[1:], spec, strict=False):
            start = 0
            for name in names if isinstance(names, tuple) else [names]:
                size //= self.sizes.get(name, 1)
                start += size * shard.get(name, 0)
            block.append(slice(start, start + size))
        return tuple(block)
