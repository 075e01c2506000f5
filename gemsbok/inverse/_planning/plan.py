"""A plan: the steps that recover a function's unknown inputs, and how to run them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gemsbok._analysis import Elements, NormalisedGraph, title
from gemsbok._jaxpr import Node, Value
from gemsbok.inverse._execution.run import ElementInfo, Execution, ExecutionMode, InverseResult

Uses = list[tuple[Value, Elements]]


@dataclass(eq=False, kw_only=True)
class PlanStep:
    """`action(run, *regions)` computes `writes` from `reads`.

    A step that goes backward `consumes` result elements, each of which is consumed only once.
    Steps of one `kind` differ only in their regions, so that a loop can stand for them.
    """

    node: Node
    text: str
    action: Callable[..., None]
    writes: Uses
    reads: Uses
    consumes: Uses = field(default_factory=list)
    regions: tuple[Elements, ...] = ()
    kind: Hashable = None
    spreads: bool = False
    inner: Sequence[Sequence["PlanStep"]] = ()
    # What backpropagation needs to do the step's work itself.
    detail: Any = None
    # For a loop: how to book its log-det without looping, if every value is known.
    account: Callable[[Execution], None] | None = None

    def run(self, run: Execution) -> None:
        self.action(run, *self.regions)


def in_full(values: Sequence[Value]) -> Uses:
    return [(value, Elements.whole(value.shape)) for value in values]


@dataclass(frozen=True)
class Problem:
    """Positions of inputs and outputs. Inputs that are neither unknown nor ignored are given."""

    unknown: Sequence[int]
    observed: Sequence[int]
    ignored: Sequence[int] = ()
    wanted: Sequence[int] = ()


@dataclass(frozen=True)
class PlanSettings:
    principal: bool = False
    # To rebuild activations, outputs may be left over, and every value on the way is needed.
    rebuilding: bool = False
    # The operations added by each scan written out so far, here and in every nested plan.
    unrolled: list[int] = field(default_factory=list)
    # The nodes whose bodies have had no plan so far, once for each attempt.
    failed_bodies: list[Node] = field(default_factory=list)
    # Inside a case of a `where`: the cases planned so far for the outermost one.
    cases: list[Value] | None = None


class PlanResult(NamedTuple):
    unknowns: list[Any]
    infos: list[ElementInfo]
    total: Any
    wanted: list[Any]


@dataclass(eq=False)
class Plan:
    program: NormalisedGraph
    problem: Problem
    settings: PlanSettings
    steps: list[PlanStep]
    # The values that no step completes.
    lost: set[Value]

    @property
    def spreads(self) -> bool:
        return any(step.spreads for step in walk(self.steps))

    def start(
        self,
        mode: ExecutionMode,
        given: Mapping[int, Any],
        ys: Sequence[Any],
        marks: Sequence[ElementInfo] = (),
    ) -> Execution:
        graph = self.program.graph
        run = Execution(self.program, mode, {graph.inputs[i]: array for i, array in given.items()})
        for i, y, mark in zip(
            self.problem.observed, ys, marks or [ElementInfo()] * len(ys), strict=True
        ):
            if graph.outputs[i] in self.program.varying:
                run.record_full(graph.outputs[i], InverseResult(y), mark)
        return run

    def run(
        self,
        mode: ExecutionMode,
        given: Mapping[int, Any],
        ys: Sequence[Any],
        marks: Sequence[ElementInfo] = (),
    ) -> PlanResult:
        """Every array in the outcome that `mode` asks for is there, even if it is trivial."""
        run, graph = self.start(mode, given, ys, marks), self.program.graph
        for step in self.steps:
            step.run(run)
        unknown = [graph.inputs[i] for i in self.problem.unknown]
        if run.total is None and mode.log_det == "total":
            run.add_log_det(0.0)
        return PlanResult(
            [run.read(x) for x in unknown],
            [run.full_info(run.info(x), x.shape) for x in unknown],
            run.total,
            [run.read(graph.outputs[i]) for i in self.problem.wanted],
        )


def walk(steps: Sequence[PlanStep]) -> Iterator[PlanStep]:
    for step in steps:
        yield step
        for inner in step.inner:
            yield from walk(inner)


def describe(steps: Sequence[PlanStep]) -> Iterator[str]:
    for number, step in enumerate(steps, 1):
        yield f"{number:>3}. {title(step.node)}: {step.text}  ({step.node.location})"
        for inner in step.inner:
            yield from (f"     {line}" for line in describe(inner))
