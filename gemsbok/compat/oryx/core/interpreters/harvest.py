"""Sow, reap and plant, with Oryx's signatures and defaults."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import ArrayLike

from gemsbok._jaxpr import PyTree
from gemsbok.compat._absent import explain_missing
from gemsbok.compat._harvest import Names, Settings, as_list, run_harvest
from gemsbok.harvest import nest
from gemsbok.harvest._internal import perform_sow

__all__ = ["call_and_reap", "harvest", "nest", "plant", "reap", "sow", "sow_cond"]

T = TypeVar("T")
Values = dict[Any, Any]


def sow(value: T, *, tag: Hashable, name: Hashable, mode: str = "strict", key: PyTree = None) -> T:
    """Name a value, and return it. `mode` is "strict", "append" or "clobber"."""
    if mode == "cond_clobber":
        raise ValueError(f'The sow {name!r} needs a predicate for "cond_clobber": use sow_cond.')
    # A key matters only to keep an appended sow in its loop. A mapped one would add an axis.
    return perform_sow(value, tag, name, mode, key=key if mode == "append" else None, shared=True)


def sow_cond(
    value: T,
    pred: ArrayLike,
    *,
    tag: Hashable,
    name: Hashable,
    mode: str = "cond_clobber",
    key: PyTree = None,
) -> T:
    """Sow a value where `pred` holds. The last such value is reaped, or zeros if there is none."""
    if mode != "cond_clobber":
        raise ValueError(f'The only mode of sow_cond is "cond_clobber", but got {mode!r}.')
    return perform_sow(value, tag, name, "clobber", pred=jnp.asarray(pred, bool), shared=True)


def call_and_reap(
    f: Callable[..., PyTree],
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = frozenset(),
    exclusive: bool = False,
) -> Callable[..., tuple[Any, Values]]:
    """Make `f` return `(out, reaps)`.

    Sows that the lists leave out are hidden from outer harvests. With `exclusive`, so are those
    with other tags.
    """
    settings = Settings.of(tag, allowlist, blocklist, exclusive, reaps=True)

    def reaped(*args: object, **kwargs: object) -> tuple[Any, Values]:
        out, run = run_harvest(lambda: f(*args, **kwargs), settings, {})
        return out, run.reaps()

    return reaped


def reap(
    f: Callable[..., PyTree],
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = frozenset(),
    exclusive: bool = False,
) -> Callable[..., Values]:
    """Make `f` return its reaps alone."""
    both = call_and_reap(f, tag=tag, allowlist=allowlist, blocklist=blocklist, exclusive=exclusive)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]


def plant(
    f: Callable[..., PyTree],
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = frozenset(),
    exclusive: bool = False,
) -> Callable[..., Any]:
    """Make `f` take a dict of plants first. A plant that matches no sow is ignored."""
    settings = Settings.of(tag, allowlist, blocklist, exclusive, reaps=False)

    def planted(plants: Mapping[Any, PyTree], *args: object, **kwargs: object) -> Any:
        return run_harvest(lambda: f(*args, **kwargs), settings, plants)[0]

    return planted


def harvest(
    f: Callable[..., PyTree],
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = frozenset(),
    exclusive: bool = False,
) -> Callable[..., tuple[Any, Values]]:
    """Make `f` take a dict of plants first, and return `(out, reaps)` without the planted names."""
    allowed = None if allowlist is None else as_list(allowlist)
    options: Any = {"allowlist": allowed, "blocklist": as_list(blocklist), "exclusive": exclusive}
    return call_and_reap(plant(f, tag=tag, **options), tag=tag, **options)


__getattr__ = explain_missing(__name__, "HarvestTrace", "nest_p", "sow_p")
