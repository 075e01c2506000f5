"""The family tree of a program's keys, and the record of what used each one.

A draw uses up its key, and with it every key that could be split from it.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gemsbok._errors import NoDensityError
from gemsbok.ppl._density.keys.labels import Labels

BLANK = np.uint64(0)  # stands in a `Use` where there is no key


class KeyReuse(NoDensityError):
    """The draws may not be independent. This is final: no other density rule is tried."""


class Use(NamedTuple):
    """Keys that are used up. The first axis runs over the passes through the code that does it."""

    labels: Labels
    user: object


class Alternatives(NamedTuple):
    """Only one arm runs in each pass, so within a pass they may all use the same key."""

    arms: list["Uses"]
    passes: int


Uses = list[Use | Alternatives]


@dataclass
class Ledger:
    """What the walk has found: the keys that were used up, and the parent of each key."""

    uses: Uses = field(default_factory=list)
    births: list[tuple[Labels, Labels]] = field(default_factory=list)  # parents and their children

    def arm(self) -> "Ledger":
        """A ledger with the same family tree, and uses of its own."""
        return Ledger([], self.births)

    def check(self) -> None:
        """Raise if a key is used twice, or if one is used that descends from a used key."""
        _checked(self.uses, _Family(self.births))


class _Family:
    """Answers which used key a key descends from, for millions of labels at once."""

    def __init__(self, births: list[tuple[Labels, Labels]]) -> None:
        self.births = births
        self.parents = np.sort(_joined([parents for parents, _ in births]))

    @functools.cached_property
    def tree(self) -> tuple[Labels, Labels]:
        """Every label in order, and the place of each one's parent. A root is its own parent."""
        born = _joined([born for _, born in self.births])
        parents = _joined([np.broadcast_to(parents, born.shape) for parents, born in self.births])
        labels, places = np.unique(np.append(born, parents), return_inverse=True)
        above = np.arange(len(labels))
        above[places[: len(born)]] = places[len(born) :]
        return labels, above

    def nearest_ancestors(self, used: Labels) -> Labels:
        """For each of these sorted labels, the place among them of its nearest ancestor, or -1."""
        if (_places(self.parents, used) < 0).all():
            return np.full(len(used), -1)
        labels, above = self.tree
        among_used = _places(used, labels)
        jump = np.where(among_used < 0, above, np.arange(len(labels)))
        for _ in range(len(labels).bit_length()):  # each round doubles how far up a jump goes
            jump = jump[jump]
        own = _places(labels, used)
        return np.where((own >= 0) & (above[own] != own), among_used[jump[above[own]]], -1)


def _checked(uses: Uses, family: _Family) -> list[Use]:
    """The uses with their alternatives merged, once it is clear that no two of them clash."""
    plain: list[Use] = []
    for each in uses:
        plain += _merged(each, family) if isinstance(each, Alternatives) else [each]

    def users(label: np.uint64) -> list[object]:
        return [use.user for use in plain for _ in range(min(2, (use.labels == label).sum()))]

    used = np.sort(_joined([use.labels for use in plain]))
    used = used[np.searchsorted(used, BLANK, "right") :]
    for label in used[1:][used[1:] == used[:-1]][:1]:
        raise _used_twice(*users(label)[:2])
    ancestors = family.nearest_ancestors(used)
    for place in np.flatnonzero(ancestors >= 0)[:1]:
        raise _used_twice(users(used[ancestors[place]])[0], users(used[place])[0])
    return plain


def _merged(alternatives: Alternatives, family: _Family) -> list[Use]:
    """The arms' uses, less those that another arm's use in the same pass already covers."""
    uses = [use for arm in alternatives.arms for use in _checked(arm, family)]
    if not uses:
        return []
    rows = [use.labels.reshape(alternatives.passes, -1) for use in uses]
    table = np.concatenate(rows, axis=1)
    labels, firsts, places = np.unique(table.ravel(), return_index=True, return_inverse=True)
    passes = np.arange(table.size) // table.shape[1]
    ancestors = family.nearest_ancestors(labels)[places]
    is_repeat = (firsts[places] != np.arange(table.size)) & (passes[firsts[places]] == passes)
    is_covered = (ancestors >= 0) & (passes[firsts[ancestors]] == passes)
    table = np.where((is_repeat | is_covered).reshape(table.shape), BLANK, table)
    parts = np.split(table, np.cumsum([row.shape[1] for row in rows])[:-1], axis=1)
    return [Use(part, use.user) for part, use in zip(parts, uses, strict=True)]


def _joined(arrays: list[Labels]) -> Labels:
    return np.concatenate([np.zeros(0, np.uint64), *(array.ravel() for array in arrays)])


def _places(ordered: Labels, labels: Labels) -> Labels:
    """Where each label is in a sorted array, or -1."""
    if not len(ordered):
        return np.full(len(labels), -1)
    places = np.searchsorted(ordered, labels).clip(max=len(ordered) - 1)
    return np.where(ordered[places] == labels, places, -1)


def _used_twice(first: object, second: object) -> KeyReuse:
    rest = ", in more than one step, lane or shard" if first is second else f" and {second}"
    return KeyReuse(
        f"One key is used twice, by {first}{rest}, so the draws aren't independent. Give each draw "
        "its own key with jax.random.split, and don't use a key again once it is split."
    )
