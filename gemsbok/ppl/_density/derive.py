"""Fold the steps of a graph into one law."""

from collections import Counter
from collections.abc import Callable, Iterator

from gemsbok._analysis import MOVES
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Value, is_inexact
from gemsbok.ppl._density.atoms import has_atoms, irregular_nodes
from gemsbok.ppl._density.law import (
    MOST_TERMS,
    Constant,
    FinalRefusal,
    Law,
    ModelNode,
    RandomNode,
    Subgraph,
    names,
    too_many,
)
from gemsbok.ppl._density.rules import table as rules
from gemsbok.ppl._density.rules.chain_rule import InTurn
from gemsbok.ppl._density.rules.change_of_variables import Solved
from gemsbok.ppl._density.rules.elementwise_chains import by_elementwise_chain
from gemsbok.ppl._density.rules.gaussian import Gaussian
from gemsbok.ppl._density.rules.mixtures import Mixture
from gemsbok.ppl._tfp.support import Measure


def derive(region: Subgraph, *, may_be_fixed: bool = False) -> Law:
    """The law of a region's outputs.

    Where a step loses information about draws that nothing else reads, it and they become one
    draw. What is left is one-to-one, or has a finite draw to sum out, or is refused.
    """
    first_refusal = None
    for step in list(region.steps):
        private = _private_to(step, region) if _may_lose(step, region) else None
        if private is None or not _is_worth_folding(step, private, region):
            continue
        try:
            region = _folded(region, step, private)
        except NoDensityError as refusal:
            # A limit met later is the cause, where an earlier step alone had no density.
            first_refusal = (
                refusal if isinstance(refusal, FinalRefusal) else first_refusal or refusal
            )
    try:
        return _law(region, may_be_fixed=may_be_fixed)
    except NoDensityError as refusal:
        raise first_refusal or refusal from None


def as_one_draw(region: Subgraph, step: ModelNode) -> Subgraph:
    """The region, with a step and the draws that only it reads folded, if they have a law."""
    private = _private_to(step, region)
    try:
        return _folded(region, step, private) if private.laws else region
    except NoDensityError:
        return region


def _with_atoms_folded(region: Subgraph) -> Subgraph:
    """Leave to the rules for one draw what the planner can't undo exactly at an atom."""
    casts = [
        step
        for step in region.steps
        if step.name == "convert_element_type"
        and isinstance(region.producers.get(step.inputs[0]), RandomNode)
        and not is_inexact(step.inputs[0])
        and is_inexact(step.outputs[0])
    ]
    for node in [*reversed(irregular_nodes(region)), *casts]:
        if node in region.steps and len(_private_to(node, region).steps) < len(region.steps):
            region = as_one_draw(region, node)
    return region


def _folded(region: Subgraph, step: ModelNode, private: Subgraph) -> Subgraph:
    law = _law(private, may_be_fixed=False)
    if law.measure is not Measure.CONTINUOUS:
        region.context.discrete.update(law.outputs)
    folded = {id(each) for each in private.steps}
    steps = [
        RandomNode(law, step.location) if each is step else each
        for each in region.steps
        if each is step or id(each) not in folded
    ]
    return Subgraph(region.context, steps, region.outputs, region.kept)


def _may_lose(step: ModelNode, region: Subgraph) -> bool:
    random = [value for value in step.inputs if region.is_random(value)]
    if isinstance(step, RandomNode) or not random:
        return bool(random)
    shrinks = sum(v.size for v in random) > sum(v.size for v in step.outputs if region.readers[v])
    return shrinks or rules.loses_information(step, region.context, region.producers)


def _private_to(step: ModelNode, region: Subgraph) -> Subgraph:
    """The step, with every step that reaches the rest of the program only through it."""
    read: Counter[Value] = Counter()
    private, pending = {id(step)}, [step]
    while pending:
        for value in pending.pop().inputs:
            read[value] += 1
            source = region.producers.get(value)
            if (
                source
                and id(source) not in private
                and all(read[v] == region.readers[v] for v in source.outputs)
            ):
                private.add(id(source))
                pending.append(source)
    outputs = [value for value in step.outputs if region.readers[value]]
    return region.among((each for each in region.steps if id(each) in private), outputs)


def _is_worth_folding(step: ModelNode, private: Subgraph, region: Subgraph) -> bool:
    # Finite draws are summed out together, where they meet something else.
    if all(law.values is not None for law in private.laws) and step.name != "reduce_max":
        return False
    if step.name in ("add", "sub") and region.readers[step.outputs[0]] == 1:
        reader = next((each for each in region.steps if step.outputs[0] in each.inputs), None)
        if reader and reader.name in ("add", "sub") and all(law.is_normal for law in private.laws):
            return False  # a long sum is folded once, at its end
    drawn = sum(value.size for law in private.laws for value in law.outputs)
    if drawn > sum(value.size for value in private.outputs):
        return True
    return isinstance(step, Node) and rules.loses_information(
        step, region.context, region.producers
    )


def _law_of(region: Subgraph, value: Value) -> Law:
    if not region.is_random(value):
        return Constant(region.context, value)
    return _law(region.behind([value]), may_be_fixed=False)


def _law(region: Subgraph, *, may_be_fixed: bool, budget: int = MOST_TERMS) -> Law:
    refusals = []
    for attempt in _attempts(region, may_be_fixed, budget):
        try:
            if (law := attempt()) is not None:
                return law
        except NoDensityError as refusal:
            if isinstance(refusal, FinalRefusal) and refusal.outputs in (None, region.outputs):
                refusal.outputs = region.outputs
                raise
            refusals.append(refusal)
    raise refusals[0]  # the rule for the operation itself says more than the planner can


def _attempts(
    region: Subgraph, may_be_fixed: bool, budget: int
) -> Iterator[Callable[[], Law | None]]:
    def solved() -> Law:
        return Solved(_with_atoms_folded(region), may_be_fixed=may_be_fixed)

    def rest(region: Subgraph) -> Law:
        return _law(region, may_be_fixed=may_be_fixed, budget=budget)

    is_transformed = any(step.name not in (*MOVES, "draw") for step in region.steps)
    if (region.kept or len(region.outputs) > 1) and has_atoms(region) and is_transformed:
        yield lambda: InTurn.find(region, rest)
    if region.kept:
        yield solved
        return
    if len(region.steps) == 1 and region.laws and region.laws[0].outputs == region.outputs:
        yield lambda: region.laws[0]
    if may_be_fixed and not region.steps and len(region.outputs) == 1:
        yield lambda: Constant(region.context, region.outputs[0])
    if len(region.outputs) == 1 and isinstance(region.producers.get(region.outputs[0]), Node):
        yield lambda: rules.by_last_node(region, _law_of)
        yield lambda: by_elementwise_chain(region, _law_of)
    yield solved
    if region.laws:
        yield lambda: Gaussian.find(region)
    mixtures = [law for law in region.laws if isinstance(law, Mixture)]
    if mixtures and len(region.laws) > 1:
        # Summed out later, what is left of a mixture may be a normal that adds to another.
        steps: list[ModelNode] = []
        for step in region.steps:
            steps += (
                step.law.region.steps
                if isinstance(step, RandomNode) and step.law in mixtures
                else [step]
            )
        unfolded = Subgraph(region.context, steps, region.outputs)
        yield lambda: _law(unfolded, may_be_fixed=may_be_fixed, budget=budget)
    for law in region.laws:
        if not any(map(region.is_random, law.inputs)) and len(law.outputs) == 1:
            if law.values is not None:
                yield lambda law=law: _mixture(region, law, budget)  # type: ignore[misc]
                return
            if hasattr(law, "summed_out"):
                yield lambda law=law: law.summed_out(
                    region, _law(region.given(law), may_be_fixed=True)
                )  # type: ignore[misc]
                return


def _mixture(region: Subgraph, hidden: Law, budget: int) -> Law:
    assert hidden.values is not None
    if len(hidden.values) > budget:
        advice = "Put a chain of hidden draws in a scan, where it costs time linear in its length."
        count = MOST_TERMS // max(budget, 1) * len(hidden.values)
        raise too_many(f"Summing out {names([hidden])}", count, MOST_TERMS, advice)
    rest = _law(region.given(hidden), may_be_fixed=True, budget=budget // len(hidden.values))
    return Mixture(region, hidden, rest)
