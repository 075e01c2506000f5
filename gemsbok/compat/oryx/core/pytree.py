"""A base class for pytrees."""

import abc
from typing import Any

import jax

__all__ = ["Pytree"]


class Pytree(abc.ABC):
    """Every subclass is a pytree, by its `flatten` and `unflatten`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls.flatten, cls.unflatten)

    @abc.abstractmethod
    def flatten(self) -> tuple[Any, Any]:
        """The children, and hashable data that holds the rest."""

    @classmethod
    @abc.abstractmethod
    def unflatten(cls, data: Any, xs: Any) -> Any:
        """An instance with that data and those children."""
