"""Keep our own arithmetic working under JAX's strict and debugging settings.

A user who turns on strict promotion wants it for their own code. Ours relies on broadcasting and
on mixing integers with floats, and it reads jits and loops, which `jax.disable_jit` dissolves.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

import jax

from gemsbok._jaxpr.jax_internals import JAX

P = ParamSpec("P")
R = TypeVar("R")


class _Settings(NamedTuple):
    rank_promotion: str
    dtype_promotion: str
    disable_jit: bool

    @classmethod
    def current(cls) -> "_Settings":
        dtypes = jax.numpy_dtype_promotion.value
        rank = jax.numpy_rank_promotion.value
        return cls(rank, str(getattr(dtypes, "value", dtypes)), bool(jax.config.jax_disable_jit))

    @contextmanager
    def applied(self, users: "_Settings | None") -> Iterator[None]:
        """Run a block under these settings. `users` are the ones that they stand in for."""
        token = _USERS.set(users)
        try:
            with (
                jax.numpy_rank_promotion(self.rank_promotion),
                jax.numpy_dtype_promotion(self.dtype_promotion),
                jax.disable_jit(self.disable_jit),
            ):
                yield
        finally:
            _USERS.reset(token)


_OURS = _Settings("allow", "standard", disable_jit=False)
_USERS: ContextVar[_Settings | None] = ContextVar("users_settings", default=None)


@contextmanager
def own_settings() -> Iterator[None]:
    """Run a block with standard promotion and with jit on. It also works as a decorator.

    Transformations start here, so this is also where an untested JAX is checked.
    """
    JAX.check_if_untested()
    current = _Settings.current()
    with nullcontext() if current == _OURS else _OURS.applied(users=current):
        yield


@contextmanager
def naming_disable_jit() -> Iterator[None]:
    """Say so in an error that `jax.disable_jit` may have caused, where jit has to stay off."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        is_ours = type(error) in (ValueError, NotImplementedError) and len(error.args) == 1
        if jax.config.jax_disable_jit and is_ours and "disable_jit" not in str(error):
            error.args = (
                f"{error} (jax.disable_jit is on. Under it a loop repeats its body as Python "
                "does, and a branch that isn't taken is never seen. Try without it.)",
            )
        raise


def under_users_settings(function: Callable[P, R]) -> Callable[P, R]:
    """A user's function, to be traced inside `own_settings` with the promotion that they chose.

    Jit stays on, since samplers and loops are recognised in the traced program.
    """

    @functools.wraps(function, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if (users := _USERS.get()) is None:
            return function(*args, **kwargs)
        # None are kept, since the function may change the settings and call us again.
        with users._replace(disable_jit=False).applied(users=None):
            return function(*args, **kwargs)

    return call
