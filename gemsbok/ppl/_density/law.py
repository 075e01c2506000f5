"""A law is the distribution of some values of a graph, given the values that it takes as inputs."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import Interval
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Location, Node, Value, is_inexact
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.env import Context, Env
from gemsbok.ppl._density.observation import Mask, Observation
from gemsbok.ppl._density.recovery import Found, draw_within
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.scores import Score, certain
from gemsbok.ppl._density.spans import Span, real, signed
from gemsbok.ppl._sites.draws import Draw
from gemsbok.ppl._tfp.log_arithmetic import log_sum
from gemsbok.ppl._tfp.support import Measure

MOST_TERMS = 2**14  # that are added up for one cell

Noise = Callable[[tuple[int, ...]], Array]


class FinalRefusal(NoDensityError):
    """A refusal that no other rule for the same outputs should overrule, such as a size limit."""

    outputs: list[Value] | None = None


class GapRefusal(NoDensityError):
    """A law can't leave out the entries that are missing. Another rule's law may."""


@dataclass(eq=False)
class RandomNode:
    """A step of a graph whose outputs are drawn from a law."""

    law: "Law"
    location: Location
    folded: Sequence["ModelNode"] = ()  # the steps that it stands for, if it was made by folding
    name = "draw"

    @property
    def inputs(self) -> list[Value]:
        return self.law.inputs

    @property
    def outputs(self) -> list[Value]:
        return self.law.outputs


ModelNode = Node | RandomNode


@dataclass(eq=False)
class Subgraph:
    """Some draws and the nodes that depend on them, in order, with the values to find a law for.

    A value that one of the steps makes is *random*. Any other value that they read is an *input*,
    which will be known when the outputs are scored. `kept` holds random values that aren't
    observed but must be revealed by the outputs, as a scan's next carry must.
    """

    context: Context
    steps: list[ModelNode]
    outputs: list[Value]
    kept: list[Value] = field(default_factory=list)

    @cached_property
    def producers(self) -> dict[Value, ModelNode]:
        return {value: step for step in self.steps for value in step.outputs}

    @cached_property
    def laws(self) -> list["Law"]:
        return [step.law for step in self.steps if isinstance(step, RandomNode)]

    @cached_property
    def inputs(self) -> list[Value]:
        read = [value for step in self.steps for value in step.inputs] + self.outputs
        return [value for value in dict.fromkeys(read) if value not in self.producers]

    @cached_property
    def readers(self) -> Counter[Value]:
        counts = Counter(value for step in self.steps for value in step.inputs)
        return counts + Counter(self.outputs) + Counter(self.kept)

    def is_random(self, value: Value) -> bool:
        return value in self.producers

    @property
    def last_node(self) -> Node:
        """The node that makes the first output, for a rule that has said it ends in one."""
        node = self.producers[self.outputs[0]]
        assert isinstance(node, Node)
        return node

    @property
    def operand(self) -> Value | None:
        """The last node's only random input, if there is just one and the output has its size."""
        first, *others = dict.fromkeys(filter(self.is_random, self.last_node.inputs))
        return first if not others and first.size == self.outputs[0].size else None

    def are_independent(self, values: Sequence[Value]) -> bool:
        """Whether no two of the values share a draw."""
        owned = [law for value in values for law in self.behind([value]).laws]
        return len(owned) == len(set(owned))

    def behind(self, outputs: Sequence[Value], kept: Sequence[Value] = ()) -> "Subgraph":
        """The part that those values depend on."""
        needed, steps = {*outputs, *kept}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(step.inputs)
        return Subgraph(self.context, steps[::-1], list(outputs), list(kept))

    def among(self, steps: Iterable[ModelNode], outputs: Sequence[Value]) -> "Subgraph":
        """Those steps, less the nodes that depend on none of their draws."""
        random: set[Value] = set()
        chosen = []
        for step in steps:
            if isinstance(step, RandomNode) or not random.isdisjoint(step.inputs):
                chosen.append(step)
                random.update(step.outputs)
        return Subgraph(self.context, chosen, list(outputs))

    def given(self, law: "Law") -> "Subgraph":
        """The subgraph, once one law's values are known."""
        others = (step for step in self.steps if getattr(step, "law", None) is not law)
        return self.among(others, self.outputs)


@dataclass(frozen=True, eq=False)
class LawSupport:
    """Where a law's values lie, whatever its inputs are."""

    measure: Measure = Measure.CONTINUOUS
    bounds: Interval = (-math.inf, math.inf)
    is_integer: bool = False
    # All the values that one cell can hold, if they are few. Such a law can be summed out.
    values: np.ndarray | None = None
    # The elements of a cell that a Jacobian counts: all (True), a mask, or unknown (None).
    free: bool | np.ndarray | None = True

    @classmethod
    def union(cls, laws: Sequence["Law"], *, is_elementwise: bool = True) -> "LawSupport":
        """The support of values whose elements each come from one of the laws."""
        each = [law.support for law in laws]
        measures = {support.measure for support in each}
        measure = measures.pop() if len(measures) == 1 else Measure.MIXED
        lows, highs = zip(*(support.bounds for support in each), strict=True)
        is_solid = measure is not Measure.MIXED and all(support.free is True for support in each)
        is_integer = all(support.is_integer for support in each)
        free = True if is_solid or is_elementwise else None
        return cls(measure, (min(lows), max(highs)), is_integer, free=free)

    @property
    def filler(self) -> float:
        """A number near zero and inside the bounds, to score in place of one that is dropped."""
        low, high = self.bounds
        margin = min(1.0, (high - low) / 2)
        return np.clip(0.0, low + margin, high - margin)


class Law(ABC):
    """The distribution of a subgraph's outputs, given its inputs.

    A law scores values cell by cell. A *cell* is indexed by the first `cell_ndims` axes of each
    output, and cells are independent given the inputs. A law is *elementwise* if each element is a
    cell. Most laws are built from simpler ones, their `parts`.

    To write one:

    - In `__init__`, pass on the subgraph and the parts, then set `cell_ndims` and `support`.
      Only shapes and constants are known there. Raise `NoDensityError` to refuse.
    - Set `how`, the words that `describe` shows for it.
    - Define `score`, in ordinary JAX, and `recover`, which reads the same factorisation backwards.
      Whole cells can then be missing. To leave out part of a cell, define `score_with_gaps`.
    - If it is elementwise and has a distribution function, set `has_mass` and define `mass`.
      Censoring, rounding, comparisons and extremes of it then work too.
    """

    how = ""
    cell_ndims = 0
    support = LawSupport()
    is_normal = False  # it is affine in standard normal noise, so `from_noise` works
    has_ordered_terms = False  # each of its score's terms is given just those before, row by row
    is_symmetric = False  # its negative has the same law

    def __init__(self, subgraph: Subgraph, *parts: "Law") -> None:
        self.subgraph, self.parts = subgraph, parts
        self.inputs, self.outputs = subgraph.inputs, subgraph.outputs

    @abstractmethod
    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        """The log-density of each cell of `ys`, which has an array for each output.

        `env[value]` gives any input. An impossible value scores -inf, with a finite gradient.
        A value within `slack` of an atom counts as that atom, since rounding may have moved it.
        """

    @abstractmethod
    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        """Draw the program's draws behind the outputs, given the entries that were seen.

        Most laws work out or draw their parts' values, and then ask the parts to recover from
        those. Where `score` adds up several ways, this picks one, by its share of the sum. It is
        given only the gaps that `score_seen` accepts, and a cell that is missing needs no care.
        """

    def recover_and_score(self, env: Env, key: Array, given: Observation) -> tuple[Found, Score]:
        """Both at once, for a law that would otherwise do the same work twice."""
        return self.recover(env, key, given), self.score_seen(env, given)

    def score_seen(self, env: Env, given: Observation) -> Score:
        """The log-density of the entries that were seen, with the others integrated out."""
        if given.is_whole:
            return self.score(env, given.ys, given.slack)
        if not given.keeps_whole(self.cell_ndims):
            return self.score_with_gaps(env, given)
        score = self.score(env, given.filled(self.support.filler), given.slack)
        return score.spread(self.cells).kept(given.seen[0])

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        """`score_seen`, where a cell is only partly seen. It may raise `GapRefusal`."""
        raise self.gap_refusal()

    def gap_refusal(self) -> GapRefusal:
        return GapRefusal(
            f"The missing entries of what comes from {names([self])} are tied to entries that were "
            "seen, and no rule integrates them out. Give them values, cut the data off at the "
            "first gap, or make them a named site of their own and infer it."
        )

    def seen_cells(self, given: Observation) -> Mask:
        """The mask of the cells that were seen, for a law that can't leave out part of one."""
        if not given.keeps_whole(self.cell_ndims):
            raise self.gap_refusal()
        return given.seen[0]

    def draw_within(self, env: Env, key: Array, spans: Sequence[Span]) -> Array:
        """For a law with `mass`, draw each element given that it lies in one of the spans."""
        return draw_within(lambda span: self.mass(env.with_(), span), self.outputs[0], key, spans)

    @cached_property
    def has_mass(self) -> bool:
        """Whether `mass` works."""
        return False

    def mass(self, env: Env, span: Span) -> Array:
        """Each element's log-probability of lying in the span. By default, values are added up."""

        def one(value: Array) -> Array:
            score = self.score(env.with_(), [jnp.broadcast_to(value, self.shape)])
            return score.only(span.contains(signed(value))).logp

        return log_sum(jax.vmap(one)(jnp.asarray(self.support.values, self.outputs[0].dtype)))

    def reveal(self, env: Env, ys: Sequence[Array]) -> tuple[Score, Env]:
        """The score, and an env that knows the outputs and whichever draws they determine."""
        return self.score(env, ys), env.with_(self.outputs, typed(ys, self.outputs))

    def axis_of(self, value: Value, axis: int) -> int | None:
        """The cell axis that runs with an axis of an input, if each cell sees only its own part."""
        axes = follow(self.subgraph.steps, {value: axis})
        reached = {axes[output] for output in self.outputs if output in axes}
        found = reached.pop() if len(reached) == 1 else None
        return found if found is not None and found < self.cell_ndims else None

    def from_noise(self, env: Env, noise: Noise) -> list[Array]:
        """For a normal law, its outputs as a function of the arrays that `noise(shape)` gives."""
        for law in self.subgraph.laws:
            env = env.with_(law.outputs, law.from_noise(env, noise))
        return [env[value] for value in self.outputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    @property
    def cells(self) -> tuple[int, ...]:
        return self.shape[: self.cell_ndims]

    @property
    def is_elementwise(self) -> bool:
        return len(self.outputs) == 1 and self.cell_ndims == len(self.shape)

    @property
    def has_atoms(self) -> bool:
        return self.support.measure is not Measure.CONTINUOUS

    @property
    def is_mixed(self) -> bool:
        return self.support.measure is Measure.MIXED

    @cached_property
    def draws(self) -> list[Draw]:
        """The draws in the user's program that it comes from."""
        return list(dict.fromkeys(draw for law in self.subgraph.laws for draw in law.draws))

    @cached_property
    def cost(self) -> int:
        """How many terms are added up for one cell."""
        return max((part.cost for part in self.parts), default=1)

    @cached_property
    def derivation(self) -> list[str]:
        """How it was found, from the draws outward."""
        lines = [line for part in self.parts for line in part.derivation]
        return list(dict.fromkeys([*lines, self.how] if self.how else lines))


class Constant(Law):
    """A value that isn't random, and so has all its mass at one point."""

    has_mass = is_normal = True

    def __init__(self, context: Context, value: Value) -> None:
        super().__init__(Subgraph(context, [], [value]))
        self.cell_ndims, bounds = len(value.shape), context.info.range(value)
        self.support = LawSupport(Measure.DISCRETE, bounds, is_integer=not is_inexact(value))

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        point = jnp.asarray(env[self.outputs[0]])
        if not jnp.issubdtype(jnp.result_type(point, ys[0]), jnp.inexact):
            return Score(certain(ys[0] == point), 0)
        is_near = jnp.abs(real(ys[0]) - real(point)) <= slack + env.tolerance(self.outputs[0])
        return Score(certain(is_near | (ys[0] == point)), 0)

    def mass(self, env: Env, span: Span) -> Array:
        return certain(span.contains(signed(env[self.outputs[0]])))

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        return {}


def typed(arrays: Sequence[Array], values: Sequence[Value]) -> list[Array]:
    return [jnp.asarray(x).astype(value.dtype) for x, value in zip(arrays, values, strict=True)]


def names(laws: Iterable[Law]) -> str:
    """The draws behind some laws, as a message lists them."""
    return listed(draw for law in laws for draw in law.draws)


def listed(each: Iterable[Draw]) -> str:
    draws = list(dict.fromkeys(map(str, each)))
    shown = [*draws[:3], f"{len(draws) - 3} more"] if len(draws) > 4 else draws
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def check_size(what: str, count: int, advice: str, limit: int = MOST_TERMS) -> None:
    """Refuse work that takes more terms than its limit."""
    if count > limit:
        size = f"{count:,}" if count < 10**12 else f"about 10^{len(str(count)) - 1}"
        raise FinalRefusal(f"{what} takes {size} terms, and the limit is {limit:,}. {advice}")
