"""Fold the steps of a subgraph into one law, by a table of rules."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Value
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import (
    MOST_TERMS,
    Constant,
    FinalRefusal,
    Law,
    ModelNode,
    RandomNode,
    Subgraph,
    names,
)
from gemsbok.ppl._density.observation import Mask, Observation
from gemsbok.ppl._sites.draws import DEFAULT_TOLERANCE

NodeTest = Callable[[Node, Subgraph], bool]

# The draws that may be integrated out approximately: those in `ppl.integrate`, or all.
Approximated = Literal["marked", "all"] | None
_APPROXIMATED: ContextVar[Approximated] = ContextVar("approximated", default=None)


@contextmanager
def approximating(draws: Approximated) -> Iterator[None]:
    """Allow approximate rules in a block, or with None forbid them, for nested derivations too."""
    token = _APPROXIMATED.set(draws)
    try:
        yield
    finally:
        _APPROXIMATED.reset(token)


def tolerance_for(law: Law) -> float | None:
    """The tolerance to which a law may be integrated out, or None if it must be done exactly."""
    if _APPROXIMATED.get() == "all":
        return DEFAULT_TOLERANCE
    each = [draw.source.tolerance for draw in law.draws]
    return None if None in each or not each else min(filter(None, each))


@dataclass(frozen=True)
class Rule:
    """One way to find a subgraph's law.

    `find(subgraph, deriver)` returns a law, or None if the rule doesn't apply. It may also raise
    `NoDensityError` to say why not, which is shown if no later rule fits. It gets the laws of
    simpler values from `deriver.law_of`.
    """

    find: Callable[[Subgraph, "Deriver"], Law | None]
    # If given, the rule is tried only for one output, made by a node that passes this test.
    ends_in: NodeTest | None = None
    # Such a node is many-to-one, so its law is found as soon as it is met, even mid-program.
    is_lossy: bool = False
    # The law's `reveal` gives the draws behind the outputs, which a subgraph with `kept` needs.
    reveals_draws: bool = False
    # The law isn't exact, so the rule is tried only inside `approximating`. No limit that an exact
    # rule has met rules it out.
    is_approximate: bool = False

    def applies_to(self, subgraph: Subgraph) -> bool:
        if self.is_approximate and _APPROXIMATED.get() is None:
            return False
        if subgraph.kept:
            return self.reveals_draws
        if self.ends_in is None:
            return True
        node = subgraph.producers.get(subgraph.outputs[0]) if len(subgraph.outputs) == 1 else None
        return isinstance(node, Node) and self.ends_in(node, subgraph)


def named(*names: str) -> NodeTest:
    """A test for the nodes of those primitives."""
    return lambda node, _: node.name in names


@dataclass(frozen=True)
class Deriver:
    """Finds laws by trying a table's rules in order.

    Take `2 * floor(z) + w`. No rule fits it whole. But `floor` loses information about `z`, and
    nothing else reads `z`, so the two are *folded* into one draw, whose law is that of `floor(z)`.
    `derive` folds each such step in turn, and then tries the rules on what is left.
    """

    rules: Sequence[Rule]
    may_be_fixed: bool = False  # an output that depends on no draw counts as an atom
    budget: int = MOST_TERMS  # how many more joint values of hidden draws may be summed over
    # For the outputs that have missing entries, the masks of the others. A law that can't leave
    # those entries out doesn't fit.
    seen: Mapping[Value, Mask] = field(default_factory=dict)

    def derive(self, subgraph: Subgraph) -> Law:
        first_refusal = None
        for step in list(subgraph.steps):
            private = _private_to(step, subgraph) if self._may_lose(step, subgraph) else None
            if private is None or not self._is_worth_folding(step, private, subgraph):
                continue
            try:
                subgraph = self._folded(subgraph, step, private)
            except NoDensityError as refusal:
                # A limit met later is the cause, where an earlier step alone had no density.
                is_cause = first_refusal is None or isinstance(refusal, FinalRefusal)
                first_refusal = refusal if is_cause else first_refusal
        try:
            return self.first_fit(subgraph)
        except NoDensityError as refusal:
            raise first_refusal or refusal from None

    def first_fit(self, subgraph: Subgraph) -> Law:
        """The law from the first rule that fits the subgraph as it is."""
        refusals = []
        for rule in self.rules:
            try:
                if rule.applies_to(subgraph) and (law := rule.find(subgraph, self)) is not None:
                    self._check_gaps(law)
                    return law
            except NoDensityError as refusal:
                outputs = subgraph.outputs
                if isinstance(refusal, FinalRefusal) and refusal.outputs in (None, outputs):
                    refusal.outputs = outputs
                    if not rule.is_approximate and (law := self._approximate(subgraph)):
                        return law
                    raise
                refusals.append(refusal)
        raise refusals[0]  # an earlier rule is more specific, and so says more

    def _approximate(self, subgraph: Subgraph) -> Law | None:
        rules = (rule for rule in self.rules if rule.is_approximate and rule.applies_to(subgraph))
        return next(filter(None, (rule.find(subgraph, self) for rule in rules)), None)

    def _check_gaps(self, law: Law) -> None:
        masks = [self.seen.get(value) for value in law.outputs]
        types = [value.aval for value in law.outputs]

        def score(env: Env, ys: list[Array]) -> None:
            law.score_seen(env, Observation.of(ys, masks))

        if self.seen and not Observation.of(types, masks).keeps_whole(law.cell_ndims):
            law.subgraph.context.probe(law.inputs, score, types)

    def law_of(self, subgraph: Subgraph, value: Value) -> Law:
        """The law of one of a subgraph's values, whether that is random or not."""
        if not subgraph.is_random(value):
            return Constant(subgraph.context, value)
        return Deriver(self.rules).first_fit(subgraph.behind([value]))

    def fold(self, subgraph: Subgraph, step: Node) -> Subgraph:
        """Make one draw of a step and the draws that only it reads, if they have a law."""
        private = _private_to(step, subgraph)
        if private.laws and len(private.steps) < len(subgraph.steps):
            with suppress(NoDensityError):
                return self._folded(subgraph, step, private)
        return subgraph

    def loses_information(self, step: ModelNode, subgraph: Subgraph) -> bool:
        """Whether a node may map several values of a random input to one."""
        tests = (rule.ends_in for rule in self.rules if rule.is_lossy and rule.ends_in)
        return isinstance(step, Node) and any(test(step, subgraph) for test in tests)

    def _folded(self, subgraph: Subgraph, step: ModelNode, private: Subgraph) -> Subgraph:
        law = Deriver(self.rules, seen=self.seen).first_fit(private)
        if law.has_atoms:
            subgraph.context.discrete.update(law.outputs)
        folded = set(private.steps) - {step}
        draw = RandomNode(law, step.location, private.steps)
        steps = [draw if each is step else each for each in subgraph.steps if each not in folded]
        return replace(subgraph, steps=steps)

    def _may_lose(self, step: ModelNode, subgraph: Subgraph) -> bool:
        random = [value for value in step.inputs if subgraph.is_random(value)]
        if isinstance(step, RandomNode) or not random:
            return bool(random)
        used = sum(value.size for value in step.outputs if subgraph.readers[value])
        return sum(value.size for value in random) > used or self.loses_information(step, subgraph)

    def _is_worth_folding(self, step: ModelNode, private: Subgraph, subgraph: Subgraph) -> bool:
        # Finite draws are summed out together, where they meet something else.
        are_finite = all(law.support.values is not None for law in private.laws)
        if are_finite and (step.name != "reduce_max" or not private.laws):
            return False
        if step.name in ("add", "sub") and subgraph.readers[step.outputs[0]] == 1:
            reader = next((each for each in subgraph.steps if step.outputs[0] in each.inputs), None)
            if reader and reader.name in ("add", "sub") and all(x.is_normal for x in private.laws):
                return False  # a long sum is folded once, at its end
        drawn = sum(value.size for law in private.laws for value in law.outputs)
        shrinks = drawn > sum(value.size for value in private.outputs)
        return shrinks or self.loses_information(step, subgraph)


def _private_to(step: ModelNode, subgraph: Subgraph) -> Subgraph:
    """The step, with every step that reaches the rest of the program only through it."""
    read: Counter[Value] = Counter()
    private, pending = {step}, [step]
    while pending:
        for value in pending.pop().inputs:
            read[value] += 1
            source = subgraph.producers.get(value)
            is_new = source is not None and source not in private
            if source and is_new and all(read[v] == subgraph.readers[v] for v in source.outputs):
                private.add(source)
                pending.append(source)
    outputs = [value for value in step.outputs if subgraph.readers[value]]
    return subgraph.among((each for each in subgraph.steps if each in private), outputs)


def with_mass(law: Law, node: Node) -> Law:
    """The law of a node's input, which is refused unless its distribution function is known."""
    if not (law.is_elementwise and law.has_mass):
        raise NoDensityError(
            f"`{node.params.get('name', node.name)}` at {node.location} needs the distribution "
            f"function of its input, which comes from {names([law])}. That is known only if its "
            "elements are independent, and monotone functions of draws that have one. Return the "
            "input instead."
        )
    return law
