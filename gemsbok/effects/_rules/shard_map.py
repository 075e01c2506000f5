"""Carry a handler through shard_map, and so through pmap. Each shard is one row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from gemsbok._jaxpr import Location, PyTree, ShardMap, vary
from gemsbok.effects._core import writes as _writes
from gemsbok.effects._core.frame import ByName, HandledEqn, Reads, Result
from gemsbok.effects._core.handler import Shards, SlotLayout
from gemsbok.effects._core.operation import Arrays
from gemsbok.effects._core.summary import shard_axes


def shard_map_rule(eqn: HandledEqn) -> Result:
    """Build a shard_map in which each shard reads and writes its own row of every value."""
    sharded, (axes, size) = ShardMap.of(eqn), shard_axes(eqn.params)
    if eqn.context.shards and jax.tree.leaves(eqn.state) and not eqn.context.handler.is_relay:
        raise NotImplementedError(
            f"{eqn.summary.first} stands in nested shard_maps at {Location.here()}, where a "
            "handler's state has no order. Use one shard_map over all the mesh axes."
        )
    context = replace(eqn.context, shards=Shards(axes, size, eqn.context.vmaps))
    # The shards' axis goes behind APPEND's and those of the vmaps outside.
    position = {
        name: (use.layout is SlotLayout.APPEND)
        + min(use.call.lanes_among(context.vmaps), len(use.axes))
        for name, use in context.summary(sharded.body).uses.items()
    }

    def by_name(function: Callable[[Array, int], Array], values: PyTree) -> ByName[Any, Any]:
        return ByName(
            (name, jax.tree.map(lambda x, at=position[name]: function(x, at), value))
            for name, value in values.items()
        )

    def as_row(value: Array) -> Array:
        return vary(jnp.asarray(value), frozenset(axes if sharded.checked else ()))[None]

    def on_shard(args: Arrays, state: PyTree, reads: Reads) -> PyTree:
        own_reads = jax.tree.map(lambda x: x[0], reads)
        out, state, writes = context.run(sharded.body, args, state, own_reads)
        for name, written in writes.items():
            if written.ran is not None:
                writes[name] = _writes.masked(written, position[name])
        return list(out), *jax.tree.map(as_row, (state, writes))

    rows = PartitionSpec(axes)
    reads = by_name(lambda x, at: jnp.moveaxis(x, at, 0), eqn.reads)
    in_specs = list(sharded.in_specs), PartitionSpec(), rows
    mapped = sharded.wrap(on_shard, in_specs, (list(sharded.out_specs), rows, rows))
    inputs = _laid_out((list(eqn.args), eqn.state, reads), in_specs, sharded.mesh)
    out, state, writes = mapped(*inputs)
    # Handlers keep their state in step on all shards, so any one row is the state.
    state = jax.tree.map(lambda x: _laid_out(x, PartitionSpec(), sharded.mesh)[0], state)
    return Result(out, state, by_name(lambda x, at: jnp.moveaxis(x, 0, at), writes))


def _laid_out(values: PyTree, specs: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """On a mesh with explicit axes, nothing is resharded unless we say so."""
    if not mesh.are_all_axes_explicit:
        return values
    return jax.tree.map(
        lambda spec, part: jax.sharding.reshard(part, jax.NamedSharding(mesh, spec)), specs, values
    )
