"""Named sites: random variables, recorded values and extra terms of the density."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from gemsbok._jaxpr import Skeleton
from gemsbok.effects._internal import Operation, show
from gemsbok.ppl._sites.draws import Source, is_deriving


@dataclass(frozen=True, eq=False, kw_only=True)
class Site(Operation):
    """Anything with a name in a model. All three sorts are of this one kind."""

    kind: Hashable = "gemsbok.ppl.site"
    skeleton: Skeleton
    weighted: bool = False  # the last operand multiplies its terms: a mask or a scale
    plates: tuple[Hashable, ...] = ()  # named axes over which its terms are summed

    counts_loops = True
    is_scoped = True

    def default(self, *operands: Any) -> Sequence[Any]:
        return operands[: len(self.out_types)]


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomSite(Site):
    """Operands: the key, then the source's params."""

    source: Source
    seeded: bool  # its key came from `seed`, so nothing else uses it

    def params(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[1 : len(operands) - self.weighted]

    def default(self, *operands: Any) -> Sequence[Any]:
        return self.source.sample(operands[0], self.params(operands), self.name)

    def describe(self) -> str:
        return f"the site {show(self.path)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class DeterministicSite(Site):
    """Operands: the value's arrays."""

    is_identity = True

    def describe(self) -> str:
        return f"the deterministic site {show(self.path)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class FactorSite(Site):
    """Operand: the log-weight. It has no results."""

    shape: tuple[int, ...]

    def default(self, *operands: Any) -> Sequence[Any]:
        if is_deriving():
            raise NotImplementedError(
                f"{self} reweights the program, so the density of what it returns is no longer "
                "that of its draws. Use joint_log_prob, or move the factor out of the simulator."
            )
        return []

    def describe(self) -> str:
        return f"the factor {show(self.path)}"


def is_distribution(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "sample") and hasattr(value, "log_prob")
