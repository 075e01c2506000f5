"""What the planner knows so far. Rules read it, and add steps to it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from gemsbok._analysis import Elements, NormalisedGraph
from gemsbok._jaxpr import Node, Value
from gemsbok.inverse._planning.plan import Plan, PlanSettings, PlanStep

OWN_RULE = "If you know an inverse, supply it with gemsbok.inverse.custom_inverse."
PROMISE = (
    "If it is strictly monotone, wrap it in gemsbok.inverse.monotone; otherwise supply an inverse "
    "with gemsbok.inverse.custom_inverse."
)


@dataclass(frozen=True)
class Failure:
    """Why planning stopped at a node, and what the user can do about it."""

    node: Node | None
    why: str
    remedy: str = OWN_RULE
    surplus: bool = False


class PlanningError(Exception):
    def __init__(self, failure: Failure, missing: dict[int, Elements], loops: list[Node]) -> None:
        super().__init__(failure.why)
        self.failure, self.missing, self.loops = failure, missing, loops


class PlannerState:
    """An element is pending once the outputs give it, until a step has used it to go further back.

    Using each one once, and writing each unknown element once, is what makes the log-det the sum
    of the steps' terms.
    """

    def __init__(
        self, program: NormalisedGraph, settings: PlanSettings, subplan: Callable[..., Plan]
    ) -> None:
        self.facts, self.varying = program.facts, program.varying
        self.settings, self.subplan = settings, subplan
        self.order = {node: i for i, node in enumerate(program.graph.nodes)}
        self.pending: dict[Value, Elements] = {}
        self.solved: set[Value] = set()
        self.steps: list[PlanStep] = []
        self.failures: dict[Node, Failure] = {}
        # For a value recovered whole from one elementwise node: that node, and its slot there.
        self.undone: dict[Value, tuple[Node, int]] = {}
        self.singular: set[Node] = set()
        self.nonzero: dict[Value, np.ndarray] = {}
        self._tried: set[Hashable] = set()
        self.worklist: list[tuple[Value, Elements]] = []
        self._known: dict[Value, Elements] = {}

    def known(self, value: Value) -> Elements:
        if value not in self._known:
            varies = value in self.varying
            self._known[value] = self.facts.zeros(value) if varies else Elements.whole(value.shape)
        return self._known[value]

    def is_known(self, value: Value) -> bool:
        return value not in self.varying or self.known(value).is_whole

    def is_unknown(self, value: Value) -> bool:
        """Whether none of the value is known."""
        return value in self.varying and not self.known(value)

    def is_pending(self, value: Value) -> bool:
        """Whether all of the value is pending."""
        return value in self.pending and self.pending[value].is_whole

    def learn(self, value: Value, elements: Elements, *, backward: bool) -> None:
        if not elements:
            return
        self._known[value] = self.known(value) | elements
        self.worklist.append((value, elements))
        if backward:
            self.solved.add(value)
            if value.node is not None:
                self.pending[value] = self.pending.get(value, Elements.none(value.shape)) | elements

    def add(self, step: PlanStep) -> None:
        self.steps.append(step)
        for value, elements in step.consumes:
            if elements and (left := self.pending.pop(value) - elements):
                self.pending[value] = left
        for value, elements in step.writes:
            self.learn(value, elements, backward=bool(step.consumes))

    def fail(self, node: Node, why: str, remedy: str = OWN_RULE) -> None:
        self.failures[node] = Failure(node, why, remedy)

    def first_try(self, *key: Hashable) -> bool:
        """True once for each key, so that a costly rule isn't tried again on the same state."""
        fresh = key not in self._tried
        self._tried.add(key)
        return fresh
