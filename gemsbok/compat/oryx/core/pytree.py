"""A base class for pytrees."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from gemsbok._jaxpr import PyTree

__all__ = ["Pytree"]


class Pytree(abc.ABC):
    """Every subclass is a pytree, by its `flatten` and `unflatten`."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls.flatten, cls.unflatten)

    @abc.abstractmethod
    def flatten(self) -> tuple[Any, Any]:
        """The children, and hashable data that holds the rest."""

    @classmethod
    @abc.abstractmethod
    def unflatten(cls, data: Hashable, xs: Sequence[PyTree]) -> Any:
        """An instance with that data and those children."""
