"""Show Oryx's random variables to Gemsbok's own transformations, as sites."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax import Array

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import (
    EffectCall,
    Handler,
    HandlerRun,
    Operation,
    active_handlers,
    bind_call,
)
from gemsbok.ppl import random_variable
from gemsbok.ppl._internal import RandomSite, Site, is_distribution


@dataclass(frozen=True)
class _Share(Handler[RandomSite]):
    """Marks sites as `shared`: in Oryx, a vmap that maps none of a draw's inputs adds no axis."""

    is_pure = True
    is_relay = True

    def sees(self, operation: Operation) -> bool:
        return isinstance(operation, RandomSite)

    def forward(
        self, call: EffectCall, operands: Sequence[Array], state: PyTree
    ) -> Sequence[Array]:
        return bind_call(call, operands, operation=replace(call.operation, shared=True))


def as_site(source: Any, name: Hashable) -> Callable[..., Any]:
    """A program that draws from the source: as a site, if a handler is waiting for sites."""
    site = random_variable(source, name)

    def program(*args: object, **kwargs: object) -> Any:
        if Site.kind in active_handlers().watched:
            return HandlerRun(_Share()).call(lambda: site(*args, **kwargs))
        return (site if is_distribution(source) else source)(*args, **kwargs)

    return program
