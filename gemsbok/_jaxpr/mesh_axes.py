"""What a rule needs to know of the mesh that an array is on."""

from typing import Any

import jax


def may_be_sharded(array: Any) -> bool:
    """Under vmap the split axis is hidden, so any array on a mesh of several devices counts."""
    mesh = jax.typeof(array).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def beside(array: Any, other: Any) -> Any:
    """Put an array that has no mesh on another's, or vmap couldn't give it a sharded axis."""
    mesh = jax.typeof(other).sharding.mesh
    if mesh.explicit_axes and jax.typeof(array).sharding.mesh.empty:
        return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P()))
    return array
