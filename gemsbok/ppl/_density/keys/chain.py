"""The keys that a scan carries from step to step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gemsbok._jaxpr import Node, Scan
from gemsbok.ppl._density.keys.labels import Followed, Labels, Lost, are_equal, is_labels
from gemsbok.ppl._density.keys.ledger import KeyReuse, Ledger
from gemsbok.ppl._density.keys.numbers import by_step, spread

CarryAndYs = tuple[list[Followed], list[Followed]]
# Carried keys that trade places are settled one step in each round, so only this many are followed.
_MOST_TANGLED_STEPS = 2000


@dataclass(frozen=True)
class CarriedKeys:
    """Finds the keys that a scan carries into each step, without taking the steps one by one.

    Usually a carried key's next label is affine in its own, so two trials of all the steps show
    the recurrence, and it can be solved. That guess is then tried, and mended until each step
    starts with what the one before it left.
    """

    node: Node
    scan: Scan
    passes: int
    step: Callable[[Sequence[Followed], Ledger], CarryAndYs]

    def steps(self, labels: Labels) -> Labels:
        """Labels from the body, with the scan's steps on a second axis."""
        length = self.scan.length
        return spread(labels, self.passes * length).reshape(self.passes, length, *labels.shape[1:])

    def in_order(self, steps: Labels) -> Labels:
        return steps[:, ::-1] if self.scan.reverse else steps

    def starts(self, first: Followed, ends: Followed) -> Followed:
        """What each step starts with, given what each leaves, in the order in which they run."""
        if not (is_labels(first) and is_labels(ends)):
            return first
        starts = np.concatenate([spread(first, self.passes)[:, None], ends[:, :-1]], axis=1)
        return by_step(self.in_order(starts), self.passes)

    def follow(self, first: list[Followed], ledger: Ledger) -> CarryAndYs:
        """The last carry and the ys. Only the trial that proves right enters the ledger."""
        carry, may_guess = list(first), True
        is_short = self.passes * self.scan.length <= _MOST_TANGLED_STEPS
        for _ in range(2 + 2 * len(first) + self.scan.length * is_short):
            trial = Ledger()
            ends, ys = self.step(carry, trial)
            kept = [self.kept(start, end) for start, end in zip(first, ends, strict=True)]
            if any(new is not old for new, old in zip(kept, first, strict=True)):
                first, carry, may_guess = kept, kept, True
                continue
            ends = [self.in_order(self.steps(end)) if is_labels(end) else end for end in ends]
            following = [self.starts(start, end) for start, end in zip(first, ends, strict=True)]
            pairs = zip(carry, following, strict=True)
            if all(are_equal(old, new) for old, new in pairs if is_labels(old) and is_labels(new)):
                ledger.uses += trial.uses
                ledger.births += trial.births
                return [end[:, -1] if is_labels(end) else end for end in ends], ys
            carry, may_guess = self.guess(first, ends) if may_guess else following, False
        raise KeyReuse(
            f"The keys that the scan at {self.node.location} carries trade places, so they can be "
            f"checked for reuse over only {_MOST_TANGLED_STEPS:,} steps. Split the key ahead, and "
            "scan over the keys."
        )

    def kept(self, start: Followed, end: Followed) -> Followed:
        """A carry's start, which is lost unless it stays a key or stays free of keys."""
        if isinstance(start, Lost) or type(start) is type(end):
            return start
        return end if isinstance(end, Lost) else Lost(self.node)

    def guess(self, first: list[Followed], ends: list[Followed]) -> list[Followed]:
        """`ends` is what each step leaves if it starts with the first carry."""
        nudged, _ = self.step([x + np.uint64(1) if is_labels(x) else x for x in first], Ledger())
        guesses = list(first)
        for place, (start, end, other) in enumerate(zip(first, ends, nudged, strict=True)):
            if is_labels(start) and is_labels(end) and is_labels(other):
                origin = spread(start, self.passes)[:, None]
                slopes = self.in_order(self.steps(other)) - end
                guesses[place] = self.starts(start, origin + _recurrence(slopes, end - origin))
        return guesses


def _recurrence(slopes: Labels, shifts: Labels) -> Labels:
    """Solve x[t] = slopes[t] * x[t - 1] + shifts[t] along the second axis, from zero."""
    slopes, shifts, reach = slopes.copy(), shifts.copy(), 1
    while reach < shifts.shape[1]:
        shifts[:, reach:] += slopes[:, reach:] * shifts[:, :-reach]
        slopes[:, reach:] = slopes[:, reach:] * slopes[:, :-reach]
        reach *= 2
    return shifts
