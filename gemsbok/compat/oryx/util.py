"""Summaries: sows with a tag of their own."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gemsbok._jaxpr import PyTree
from gemsbok.compat.oryx.core.interpreters.harvest import call_and_reap, sow

__all__ = ["get_summaries", "summary"]

T = TypeVar("T")


def summary(value: T, *, name: Hashable, mode: str = "strict") -> T:
    """Sow a value for `get_summaries`."""
    return sow(value, tag="summary", name=name, mode=mode)


def get_summaries(f: Callable[..., PyTree]) -> Callable[..., tuple[Any, dict[Any, Any]]]:
    """Make `f` return `(out, summaries)`."""
    return call_and_reap(f, tag="summary")
