"""Match a dict of plants to the sows that run, and gather the reaps into one."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from gemsbok._jaxpr import PyTree, is_inexact, is_key, naming_disable_jit, own_settings
from gemsbok.effects._internal import (
    HandlerRun,
    Operation,
    SlotLayout,
    Summary,
    Use,
    by_scope,
    entries,
    finished,
    show,
    suggest_path,
    unmatched,
)
from gemsbok.harvest._handler import Harvester
from gemsbok.harvest._sow import Sow


class HarvestRun(HandlerRun):
    """One call of a harvested function. It checks each plant against its sow as that is met."""

    def __init__(self, handler: Harvester, plants: Mapping[Hashable, PyTree]) -> None:
        super().__init__(handler)
        self.plants: dict[Any, PyTree] = dict(entries(plants))
        self.selection = handler.selection

    def read(self, name: Hashable, summary: Summary) -> PyTree:
        if name not in self.plants:
            return None
        use = summary.uses[name]
        arrays = plant_arrays(self.plants[name], use)
        if use.layout is not SlotLayout.APPEND:
            return _checked(arrays, use, use.axes)
        stop = self.done.uses[name].count
        rows = next((len(x) for x in arrays if x.ndim), stop)
        arrays = _checked(arrays, use, (rows, *use.axes))
        if rows < stop:  # go on, so that the refusal can say how many rows there should be
            return [jnp.zeros_like(x, shape=(use.count, *x.shape[1:])) for x in arrays]
        return [x[stop - use.count : stop] for x in arrays]

    @naming_disable_jit()
    def check_plants(self) -> None:
        """Refuse plants that no sow took, or of which the sows took only a part."""
        uses: Mapping[Any, Use] = self.done.uses
        for path, use in uses.items():
            if path in self.plants and use.layout is SlotLayout.APPEND:
                _checked(plant_arrays(self.plants[path], use), use, (use.count, *use.axes))
        met = [each.path for each in self.done.seen if isinstance(each, Operation)]
        for path in unmatched(self.plants, uses, met):
            if path in met:
                raise ValueError(
                    f"The plant {show(path)} is for a sow that the allowlist or blocklist leaves "
                    "out. Change the list, or drop the plant."
                )
            raise ValueError(
                f"The plant {show(path)} matches no sow with the tag "
                f"{self.selection.tag.value!r}. {suggest_path(path, met)}"
            )

    def reaps(self) -> dict[Hashable, PyTree]:
        return self.nested(self.reaped_arrays())

    @own_settings()
    def reaped_arrays(self) -> dict[Hashable, list[Array]]:
        values = {}
        for path, written in self.writes.items():
            use = self.done.uses[path]
            can_be_filled = written.fallback is not None or all(map(is_inexact, written.value))
            if not (use.certain or can_be_filled):
                raise ValueError(
                    f"{use.operation} may not run, and NaN can't stand in for a value that isn't "
                    "a float. Give the sow a default=."
                )
            arrays = written.value if use.certain and not use.call.masked else finished(written)
            values[path] = list(map(jnp.asarray, arrays))  # a traced constant is a Python number
        return values

    def nested(self, values: Mapping[Hashable, list[Array]]) -> dict[Hashable, PyTree]:
        """Each path's arrays as its sow's pytree, in dicts by scope."""
        sows = {path: self.done.uses[path].operation.as_a(Sow) for path in values}
        return by_scope({sow: sow.skeleton.combine(values[path]) for path, sow in sows.items()})


def plant_arrays(plant: PyTree, use: Use) -> list[Array]:
    """A plant's arrays, in the order of the sow's."""
    skeleton = use.operation.as_a(Sow).skeleton
    try:
        parts = skeleton.tree.flatten_up_to(plant)
        wanted = [part for part, other in zip(parts, skeleton.others, strict=True) if other is None]
        return [jnp.asarray(part) for part in wanted]
    except (TypeError, ValueError):
        raise ValueError(
            f"The plant for {use.operation} is {jax.tree.structure(plant)}, but the sown value "
            f"is {skeleton.tree}, of arrays. Give the plant that structure."
        ) from None


def _checked(arrays: list[Array], use: Use, leading: tuple[int, ...]) -> list[Array]:
    """A plant's arrays in the sow's dtypes. Their shapes must be the sow's, behind those axes."""
    checked = []
    for array, aval in zip(arrays, use.operation.out_types, strict=True):
        shape = (*leading, *aval.shape)
        if array.shape != shape:
            raise ValueError(
                f"The plant for {use.operation} has shape {array.shape}, but the sown value has "
                f"shape {shape}. Give the plant the shape that reap returns."
            )
        if array.dtype != aval.dtype:
            has_keys = is_key(array) or is_key(aval)
            if has_keys or not np.can_cast(_kind(array), _kind(aval), "same_kind"):
                raise ValueError(
                    f"The plant for {use.operation} has dtype {array.dtype}, which doesn't fit "
                    f"the sown value's {aval.dtype}. Cast it first."
                )
            array = array.astype(aval.dtype)
        checked.append(array)
    return checked


def _kind(value: Array | ShapedArray) -> Any:
    """A NumPy dtype of the same kind: bfloat16 counts as a float, and unsigned as integer."""
    if jnp.issubdtype(value.dtype, jnp.floating):
        return np.float32
    return np.int32 if jnp.issubdtype(value.dtype, jnp.integer) else value.dtype
