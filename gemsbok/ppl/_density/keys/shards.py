"""Follow keys into a shard_map, where each shard is one more pass through the body."""

import itertools

import numpy as np
from jax.sharding import PartitionSpec

from gemsbok._jaxpr import ShardMap
from gemsbok.ppl._density.keys.numbers import ByPass, spread


class ShardLayout:
    """Which block of an array each shard holds, in each of `passes` runs of a shard_map."""

    def __init__(self, mapped: ShardMap, passes: int) -> None:
        self.passes = passes
        self.sizes = {name: size for name, size in mapped.mesh.shape.items() if name in mapped.axes}
        grid = itertools.product(*map(range, self.sizes.values()))
        self.shards = [dict(zip(self.sizes, indices, strict=True)) for indices in grid]

    def axis_indices(self) -> dict[str, ByPass]:
        """What `lax.axis_index` gives for each mesh axis, in each pass through the body."""
        return {
            name: np.array([shard[name] for shard in self.shards] * self.passes, np.int32)
            for name in self.sizes
        }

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

    def _block(
        self, array: ByPass, spec: PartitionSpec, shard: dict[str, int]
    ) -> tuple[slice, ...]:
        block = [slice(None)]
        for size, names in zip(array.shape[1:], spec, strict=False):
            start = 0
            for name in names if isinstance(names, tuple) else [names]:
                size //= self.sizes.get(name, 1)
                start += size * shard.get(name, 0)
            block.append(slice(start, start + size))
        return tuple(block)
