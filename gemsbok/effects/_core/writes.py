"""Combine the values written under one name, as control flow combines the runs."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from gemsbok._jaxpr import PyTree, is_inexact, select, vary, varying_axes, zeros_of
from gemsbok.effects._core.handler import SlotLayout, Written
from gemsbok.effects._core.summary import Use


def then(earlier: Written, later: Written, first: Use, second: Use) -> Written:
    """The result of two writes of a name in turn: their rows joined, or the later where it ran."""
    if first.layout is SlotLayout.LAST and later.ran is None:
        return later
    check_alike(earlier, later, first, second)
    if first.layout is SlotLayout.APPEND:
        return _joined(earlier, later)
    value = jax.tree.map(partial(_where_it_ran, later), later.value, earlier.value)
    fallback = earlier.fallback if later.fallback is None else later.fallback
    if earlier.ran is None:
        return Written(value, None, fallback)
    return Written(value, jnp.logical_or(*_masks(earlier, later)), fallback)


def check_alike(one: Written, other: Written, first: Use, second: Use) -> None:
    """Refuse two writes of one name that can't stand in one array."""
    skip = int(first.layout is SlotLayout.APPEND)
    values = one.value, other.value
    types = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[skip:])}", values)
    if types[0] != types[1]:
        raise ValueError(
            f"{first.operation} gives {types[0]}, but {second.operation} gives {types[1]} under "
            "the same name. Give them one shape and dtype, or two names."
        )


def absent(types: Written, fallback: PyTree) -> Written:
    """A placeholder of those types, whose mask says that it ran nowhere."""
    ran = jnp.zeros(() if types.ran is None else types.ran.shape, bool)
    ran = ran if types.ran is None else vary(ran, varying_axes(types.ran))
    return Written(jax.tree.map(zeros_of, types.value), ran, fallback)


def blank_for(candidates: Sequence[tuple[Written, Use]]) -> Written:
    """The *blank* for a name that arms of a cond write, given each arm's absent write.

    All arms must return the same types. The blank is an absent write that has room for any of
    theirs: the most rows, the deepest mask, and a fallback if any arm has one.
    """
    blank, use = max(candidates, key=lambda candidate: candidate[1].count)
    appends = use.layout is SlotLayout.APPEND
    for other, other_use in candidates:
        check_alike(blank, other, use, other_use)
        if blank.fallback is None and other.fallback is not None:
            blank = blank._replace(fallback=padded(other, blank, use.layout).fallback)
    ranks = [jnp.ndim(other.ran) for other, _ in candidates if other.ran is not None]
    return masked(blank, max([int(appends), *ranks]))


def padded(written: Written | None, blank: Written, layout: SlotLayout) -> Written:
    """An arm's write in the types of the blank, which fills in whatever the arm lacks."""
    if written is None:
        return blank
    if layout is SlotLayout.APPEND and (leaves := jax.tree.leaves(written.value)):
        rest = jax.tree.map(lambda x: x[len(leaves[0]) :], masked(blank, 1))
        return _joined(written, rest)
    fallback = blank.fallback if written.fallback is None else written.fallback
    return Written(written.value, _masks(written, blank)[0], fallback)


def masked(written: Written, rank: int) -> Written:
    """The write, with a mask over at least that many leading axes."""
    return written._replace(ran=_masks(written, rank=rank)[0])


def finished(written: Written) -> PyTree:
    """The value, with its fallback wherever it didn't run."""
    if written.ran is None:
        return written.value
    return jax.tree.map(partial(_where_it_ran, written), written.value, _fallback(written))


def _where_it_ran(written: Written, value: Array, otherwise: Array) -> Array:
    return value if written.ran is None else select(written.ran, value, otherwise)


def _fallback(written: Written) -> PyTree:
    if written.fallback is not None:
        return written.fallback
    # What stands in for other dtypes is never shown: a handler must refuse them.
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if is_inexact(x) else x, written.value)


def _masks(*writes: Written, rank: int = 0) -> list[Array]:
    """Each write's mask, over as many leading axes as the deepest of them covers."""
    rank = max(rank, *(jnp.ndim(w.ran) for w in writes if w.ran is not None), 0)
    masks = []
    for written in writes:
        leaves = jax.tree.leaves(written.value)
        shape = jnp.shape(leaves[0])[:rank] if leaves else (0,) * rank
        ran = True if written.ran is None else written.ran
        masks.append(select(ran, jnp.ones(shape, bool), False))
    return masks


def _joined(*writes: Written) -> Written:
    """The rows of several writes, one after another."""

    def join(*parts: Array) -> Array:
        return jnp.concatenate(parts)

    ran = join(*_masks(*writes, rank=1)) if any(w.ran is not None for w in writes) else None
    has_fallback = any(w.fallback is not None for w in writes)
    fallback = jax.tree.map(join, *map(_fallback, writes)) if has_fallback else None
    return Written(jax.tree.map(join, *(w.value for w in writes)), ran, fallback)
