"""Scopes: names within names, kept as dicts within dicts."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from gemsbok._errors import suggest
from gemsbok._jaxpr import PyTree
from gemsbok.effects._core.operation import Operation, activating, active_handlers
from gemsbok.effects._run import relabel

P = ParamSpec("P")
T = TypeVar("T")
Path = tuple[Hashable, ...]


def _in_scope(operation: Operation, scope: Hashable) -> Operation | None:
    return replace(operation, scopes=(scope, *operation.scopes)) if operation.is_scoped else None


def nest(f: Callable[P, T], scope: Hashable) -> Callable[P, T]:
    """Put the sows and sites of `f` in a scope: their values sit in a dict under that key."""
    check_hashable(scope=scope)

    @functools.wraps(f, updated=())
    def nested(*args: P.args, **kwargs: P.kwargs) -> T:
        def body() -> T:
            interest = active_handlers()
            choices = frozenset(choice.within(scope) for choice in interest.choices)
            with activating(replace(interest, choices=choices)):
                return f(*args, **kwargs)

        return relabel(body, _in_scope, scope)

    return nested


def check_hashable(**values: object) -> None:
    """Refuse a tag, name or scope that can't be the key of a dict."""
    for role, value in values.items():
        try:
            hash(value)
        except TypeError:
            message = f"A {role} must be hashable, such as a string, but got {value!r}."
            raise TypeError(message) from None


def show(path: Path) -> str:
    """A name within its scopes, as messages give it."""
    return "/".join(map(repr, path))


def entries(values: Mapping[Any, PyTree], scopes: Path = ()) -> Iterator[tuple[Path, PyTree]]:
    """Every path into nested dicts. An inner dict may be a scope or one name's value."""
    for name, value in values.items():
        yield (*scopes, name), value
        if isinstance(value, Mapping):
            yield from entries(value, (*scopes, name))


def unmatched(
    given: Mapping[Path, object], taken: Collection[Hashable], met: Sequence[Path]
) -> list[Path]:
    """The entries that are neither taken, nor part of a taken value, nor a scope that exists."""
    scopes = {path[:end] for path in met for end in range(1, len(path))}
    return [
        path
        for path, value in given.items()
        if not (isinstance(value, Mapping) and (path in scopes or not value))
        and not any(path[:end] in taken for end in range(1, len(path) + 1))
    ]


def suggest_path(path: Path, known: Sequence[Path]) -> str:
    """Offer the nearest name in the same scope."""
    depth = len(path) - 1
    return suggest(path[-1], [p[depth] for p in known if p[:depth] == path[:depth] and p[depth:]])


def by_scope(values: Mapping[Any, PyTree]) -> dict[Any, PyTree]:
    """Each operation's value under its name, in dicts by scope."""
    by_path = {operation.path: operation for operation in values}
    for operation in values:
        for end in range(1, len(operation.path)):
            if clash := by_path.get(operation.path[:end]):
                raise ValueError(f"{clash} has the name of a scope around {operation}. Rename one.")
    return nested({operation.path: value for operation, value in values.items()})


def nested(values: Mapping[Path, PyTree]) -> dict[Any, PyTree]:
    """Values in dicts by scope."""
    tree: dict[Any, Any] = {}
    for path, value in values.items():
        level = tree
        for scope in path[:-1]:
            level = level.setdefault(scope, {})
        level[path[-1]] = value
    return tree
