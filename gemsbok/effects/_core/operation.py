"""What an effect is, and which handlers are waiting for one."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax

from gemsbok._jaxpr import Location

FlatFunction = Callable[..., Sequence[Any]]
T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """One use of an effect in a program, before any vmap. Each effect subclasses this.

    It holds no tracer: the arrays that it works on are the operands.
    """

    kind: Hashable  # handlers choose operations by this
    out_types: tuple[Any, ...]
    location: Location
    name: Hashable = None
    scopes: tuple[Hashable, ...] = ()  # outermost first
    shared: bool = False  # a vmap that maps none of its operands gives it no lanes

    # Whether the results are the first operands, unchanged.
    is_identity = False
    # Whether lanes of a vmap get their own results even from equal operands.
    is_fresh = False
    # Whether it matters if a vmap stood outside a scan or inside.
    counts_loops = False
    # Whether `nest` puts its name in a scope.
    is_scoped = False

    @property
    def path(self) -> tuple[Hashable, ...]:
        return (*self.scopes, self.name)

    def as_a(self, cls: type[T]) -> T:
        """This operation, for code that knows which subclass it is."""
        assert isinstance(self, cls), f"{self} is no {cls.__name__}"
        return self

    def default(self, *operands: Any) -> Sequence[Any]:
        """The results when no handler gives any."""
        raise NotImplementedError

    def describe(self) -> str:
        """The operation as a message names it."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.describe()} at {self.location}"


class Choice(Protocol):
    """Operations that a handler replaces, where it can't list their names ahead."""

    def covers(self, operation: Operation) -> bool:
        """Whether the handler may take the operation, going by the scopes that it has so far."""

    def within(self, scope: Hashable) -> "Choice":
        """The choice among operations that are about to be put in a scope."""


@dataclass(frozen=True)
class ActiveHandlers:
    """The kinds that handlers wait for, and those whose results they may replace.

    A member of `replaced` is a kind, a (kind, name) pair, or one of JAX's primitives.
    """

    watched: frozenset[Hashable] = frozenset()
    replaced: frozenset[Hashable] = frozenset()
    choices: frozenset[Choice] = frozenset()

    def watches(self, operation: Operation) -> bool:
        return operation.kind in self.watched

    def replaces(self, operation: Operation) -> bool:
        is_named = not self.replaced.isdisjoint([operation.kind, (operation.kind, operation.name)])
        return is_named or any(choice.covers(operation) for choice in self.choices)

    def __or__(self, other: "ActiveHandlers") -> "ActiveHandlers":
        return ActiveHandlers(
            self.watched | other.watched,
            self.replaced | other.replaced,
            self.choices | other.choices,
        )


# Part of JAX's cache keys, so a function that was traced without a handler is traced again.
_INTEREST = jax.make_user_context(ActiveHandlers())


def active_handlers() -> ActiveHandlers:
    """What all the enclosing handlers are waiting for."""
    return _INTEREST.value


@contextmanager
def activating(interest: ActiveHandlers) -> Iterator[None]:
    """Run a block as if exactly these handlers enclosed it."""
    with _INTEREST(interest):
        yield
