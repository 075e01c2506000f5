"""The parts of linear solves, while loops and shard_maps, and the types inside a shard_map."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr import equations, types
from gemsbok._jaxpr.equations import closed
from gemsbok._jaxpr.graph import Node, Value


@dataclass(frozen=True)
class LinearSolve:
    """A `custom_linear_solve` finds the x for which `product(*consts, *x)` is `right_sides`."""

    product: ClosedJaxpr
    consts: list[Value]
    right_sides: list[Value]

    @classmethod
    def of(cls, node: Node) -> "LinearSolve":
        lengths = node.params["const_lengths"]
        inputs = node.inputs[: lengths.matvec], node.inputs[sum(lengths) :]
        return cls(node.params["jaxprs"].matvec, *inputs)


@dataclass(frozen=True)
class WhileNode:
    """A while loop. The test and the body each take their constants, then the carry."""

    test: ClosedJaxpr
    body: ClosedJaxpr
    test_consts: list[Value]
    body_consts: list[Value]
    carry: list[Value]

    @classmethod
    def of(cls, node: Node) -> "WhileNode":
        loop = equations.While.of(node.params)
        return cls(loop.test, loop.body, *loop.split_inputs(node.inputs))


@dataclass(frozen=True)
class ShardMap:
    body: ClosedJaxpr
    mesh: Any
    axes: frozenset[Any]
    in_specs: tuple[Any, ...]
    out_specs: tuple[Any, ...]
    checked: bool

    @classmethod
    def of(cls, node: Node) -> "ShardMap":
        p = node.params
        specs = p["in_specs"], p["out_specs"]
        return cls(closed(p["jaxpr"]), p["mesh"], p["newly_manual_axes"], *specs, p["check_vma"])

    def wrap(self, f: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Map another function over the same mesh axes."""
        specs = {"in_specs": in_specs, "out_specs": out_specs}
        return jax.shard_map(
            f, mesh=self.mesh, axis_names=self.axes, check_vma=self.checked, **specs
        )


def varying_axes_of_any(avals: Iterable[Any]) -> frozenset[Any]:
    """Inside a shard_map, the mesh axes along which any of these differs between shards."""
    return frozenset().union(*map(types.varying_axes, avals))


def vary_tree(tree: Any, axes: frozenset[Any]) -> Any:
    """Mark arrays as differing along mesh axes, as a loop's carry must be."""
    return jax.tree.map(lambda array: types.vary(array, axes), tree)


def is_on_mesh(aval: Any) -> bool:
    """Whether the type says how the array is split, so that it only makes sense under its mesh."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    return mesh is not None and bool(mesh.explicit_axes or mesh.manual_axes)


def typed_like(array: Any, aval: Any) -> Any:
    """An array, or a block of one, with the explicit sharding and varying mesh axes of `aval`."""
    if not is_on_mesh(aval):
        return array
    own, spec = jax.typeof(array), aval.sharding.spec
    if aval.sharding.mesh.explicit_axes and own.ndim == aval.ndim and own.sharding.spec != spec:
        uncut = zip(spec, own.shape, aval.shape, strict=True)
        spec = jax.P(*(axes if length == full else None for axes, length, full in uncut))
        array = jax.sharding.reshard(array, jax.NamedSharding(aval.sharding.mesh, spec))
    return vary_tree(array, varying_axes_of_any([aval]))
