"""Ask which mesh an array is on, and run code that knows nothing of meshes on sharded arrays.

On a mesh's Explicit axes, a draw of shape (rows,) is typed as whole on every device, and mixing
it with sharded data gathers that data or fails. On Auto axes the compiler splits the draw too.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.typing import ArrayLike

from gemsbok._jaxpr.tracing import Skeleton
from gemsbok._jaxpr.types import PyTree, vary, varying_axes


def explicit_mesh(leaf: object) -> Any:
    """The abstract mesh in an array's type, if it has Explicit axes."""
    mesh = jax.typeof(leaf).sharding.mesh if isinstance(leaf, jax.Array) else None
    return mesh if mesh is not None and mesh.explicit_axes else None


def is_about_meshes(error: Exception) -> bool:
    """Whether JAX may have refused code for the mesh that it ran under. It has no such class."""
    return bool(re.search(r"\bmesh\b|set_mesh|out_sharding|PartitionSpec", str(error), re.I))


def on_auto_mesh(array: jax.Array) -> jax.Array:
    """The same buffers, on a mesh whose axes are all Auto."""
    if explicit_mesh(array) is None or not isinstance(old := array.sharding, NamedSharding):
        return array
    names = old.mesh.axis_names
    mesh = Mesh(old.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))  # type: ignore[arg-type]
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, old.update(mesh=mesh), shards)


def with_auto_axes(total: Callable[..., Any]) -> Callable[..., Any]:
    """Compute a function with a scalar result on Auto axes, if an argument is split explicitly.

    A function that names those axes itself, or closes over an array on them, runs as it is.
    """

    def wrapped(*args: PyTree, **kwargs: PyTree) -> Any:
        if not (split := list(filter(_is_split, _leaves((args, kwargs))))):
            return total(*args, **kwargs)
        mesh = explicit_mesh(split[0])
        arrays, skeleton = Skeleton.partition((args, kwargs), _is_explicit)

        def flat(*arrays: jax.Array) -> Any:
            args, kwargs = skeleton.combine(arrays)
            return total(*args, **kwargs)

        def relaxed() -> Any:
            how = {"axes": mesh.explicit_axes, "out_sharding": NamedSharding(mesh, jax.P())}
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(flat, **how)(*arrays)

        try:
            jax.eval_shape(relaxed)  # a failed attempt must leave no effects behind
        except Exception as error:
            if is_about_meshes(error):
                return total(*args, **kwargs)
        return relaxed()

    return wrapped


def _is_explicit(leaf: object) -> bool:
    return explicit_mesh(leaf) is not None


def _is_split(leaf: object) -> bool:
    return _is_explicit(leaf) and any(jax.typeof(leaf).sharding.spec)


def _leaves(tree: PyTree) -> list[Any]:
    try:
        return jax.tree.leaves(tree)
    except (TypeError, ValueError):  # a dict whose names can't be sorted
        return []


def may_be_sharded(array: ArrayLike) -> bool:
    """Whether an array is on a mesh of several devices. Its spec can't tell: vmap hides axes."""
    mesh = jax.typeof(array).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def beside(array: ArrayLike, other: ArrayLike) -> Any:
    """Put an array that has no mesh on another's, or vmap couldn't give it a sharded axis."""
    mesh = jax.typeof(other).sharding.mesh
    if mesh.explicit_axes and jax.typeof(array).sharding.mesh.empty:
        return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P()))
    return array


def is_on_mesh(aval: object) -> bool:
    """Whether the type says how the array is split, so that it only makes sense under its mesh."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    return mesh is not None and bool(mesh.explicit_axes or mesh.manual_axes)


def typed_like(array: jax.Array, aval: jax.core.ShapedArray) -> jax.Array:
    """An array, or a block of one, with the explicit sharding and varying mesh axes of `aval`."""
    if not is_on_mesh(aval):
        return array
    own, spec = jax.typeof(array), aval.sharding.spec
    if aval.sharding.mesh.explicit_axes and own.ndim == aval.ndim and own.sharding.spec != spec:
        uncut = zip(spec, own.shape, aval.shape, strict=True)
        spec = jax.P(*(axes if length == full else None for axes, length, full in uncut))
        array = jax.sharding.reshard(array, jax.NamedSharding(aval.sharding.mesh, spec))
    return vary(array, varying_axes(aval))
