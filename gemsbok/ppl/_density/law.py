"""A law is the distribution of some values of a graph, given the values that it takes as inputs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._analysis import StaticInfo
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Location, Node, Value, evaluate, is_inexact
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.rounding import tolerance_of
from gemsbok.ppl._density.scores import Score, Span, certain, log_sum, real, signed
from gemsbok.ppl._tfp.support import Measure

MOST_TERMS = 2**14  # that are added up for one cell


class FinalRefusal(NoDensityError):
    """A refusal that no other rule for the same values should overrule."""

    outputs: list[Value] | None = None


class Env:
    """The arrays given for some values. Others are computed from them when asked for.

    `errors` bounds the rounding in those given arrays that an inverse has recovered.
    """

    def __init__(
        self, given: Mapping[Value, Any], errors: Mapping[Value, Any] | None = None
    ) -> None:
        self._given, self.errors = given, errors or {}
        self._computed = dict(given)

    def __getitem__(self, value: Value) -> Any:
        return evaluate([value], self._computed)[0]

    def with_(self, values: Iterable[Value] = (), arrays: Iterable[Any] = ()) -> "Env":
        """An env that knows more, and has computed nothing: it is safe in another trace."""
        return Env({**self._given, **dict(zip(values, arrays, strict=True))}, self.errors)

    def with_error(self, value: Value, error: Any) -> "Env":
        return Env(self._given, {**self.errors, value: error})

    def without(self, values: Sequence[Value]) -> "Env":
        return Env({v: x for v, x in self._given.items() if v not in values}, self.errors)

    def assign(self, values: Iterable[Value], arrays: Iterable[Any]) -> None:
        """Use these arrays for values that haven't been computed yet."""
        self._computed.update(zip(values, arrays, strict=True))

    def tolerance(self, value: Value) -> Any:
        """How far rounding may put another run's result from this one's."""
        return tolerance_of(value, self.__getitem__, self._given, self.errors)


@dataclass(eq=False)
class Context:
    """What is known about one graph before it runs."""

    facts: StaticInfo = field(default_factory=StaticInfo)
    open: set[Value] = field(default_factory=set)  # computed from inputs or draws
    discrete: set[Value] = field(default_factory=set)  # drawn from a law with point masses

    def probe(self, inputs: Iterable[Value], function: Callable[..., Any], *types: Any) -> Any:
        """Trace `function(env, *arrays)` for what it raises or works out, and compute nothing."""
        unknown, found = [value for value in inputs if value in self.open], []

        def traced(arrays: Any, *rest: Any) -> None:
            found.append(function(Env(dict(zip(unknown, arrays, strict=True))), *rest))

        jax.make_jaxpr(traced)([value.aval for value in unknown], *types)
        return found[0]


@dataclass(eq=False)
class RandomNode:
    """A step of a graph whose outputs are drawn from a law."""

    law: "Law"
    location: Location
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
    """Draws and the nodes that depend on them, in order. Any other value is a known parameter."""

    context: Context
    steps: list[ModelNode]
    outputs: list[Value]
    kept: list[Value] = field(default_factory=list)  # also needed, but not observed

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
        """The region, once one law's values are known."""
        others = (step for step in self.steps if getattr(step, "law", None) is not law)
        return self.among(others, self.outputs)


class Law:
    """Scores values cell by cell. A cell is indexed by the first `cell_ndims` axes of each output.

    Cells are independent given the inputs. A law is elementwise if each element is a cell.
    """

    how: str  # what was done to find it, for `describe`
    cell_ndims = 0
    measure = Measure.CONTINUOUS
    has_mass = False  # `mass` works
    is_normal = False  # it is affine in standard normal noise
    is_symmetric = False  # its negative has the same law
    is_integer = False
    values: np.ndarray[Any, Any] | None = None  # all that one cell can hold, if they are few
    bounds = (-math.inf, math.inf)
    # Which elements of a cell a Jacobian counts: all (True), a mask, or unknown (None).
    free: Any = True

    def __init__(self, region: Subgraph, *parts: "Law") -> None:
        self.region, self.parts = region, parts
        self.inputs, self.outputs = region.inputs, region.outputs

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    @property
    def is_elementwise(self) -> bool:
        return len(self.outputs) == 1 and self.cell_ndims == len(self.shape)

    @property
    def filler(self) -> float:
        """A number near zero and inside the bounds, to score in place of one that is dropped."""
        low, high = self.bounds
        margin = min(1.0, (high - low) / 2)
        return np.clip(0.0, low + margin, high - margin)

    @cached_property
    def draws(self) -> list[Any]:
        """The operations that it comes from."""
        return list(dict.fromkeys(draw for law in self.region.laws for draw in law.draws))

    @cached_property
    def cost(self) -> int:
        """How many times a cell is scored, to sum out what is hidden."""
        return max((part.cost for part in self.parts), default=1)

    def story(self) -> list[str]:
        """How it was found, from the draws outward."""
        return list(dict.fromkeys([*self._told, self.how] if self.how else self._told))

    @cached_property
    def _told(self) -> list[str]:
        return [line for part in self.parts for line in part.story()]

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        """The score of values, which rounding may have moved off a point mass by the slack."""
        raise NotImplementedError

    def recover(self, env: Env, ys: Sequence[Any]) -> tuple[Score, Env]:
        """The score, and an env that knows whatever the values reveal."""
        return self.score(env, ys), env.with_(self.outputs, typed(ys, self.outputs))

    def mass(self, env: Env, span: Span) -> Any:
        """For an elementwise law, each element's log-probability of lying in the span."""
        assert self.values is not None

        def one(value: Any) -> Any:
            score = self.score(env.with_(), [jnp.broadcast_to(value, self.shape)])
            return score.only(span.contains(signed(value))).logp

        return log_sum(jax.vmap(one)(jnp.asarray(self.values, self.outputs[0].dtype)))

    def axis_of(self, value: Value, axis: int) -> int | None:
        """The cell axis that runs with an axis of an input, if each cell sees only its own part."""
        axes = follow(self.region.steps, {value: axis})
        reached = {axes[output] for output in self.outputs if output in axes}
        found = reached.pop() if len(reached) == 1 else None
        return found if found is not None and found < self.cell_ndims else None

    def from_noise(self, env: Env, noise: Callable[[tuple[int, ...]], Any]) -> list[Any]:
        """For a normal law, its outputs as a function of the arrays that `noise(shape)` gives."""
        for step in self.region.steps:
            if isinstance(step, RandomNode):
                env = env.with_(step.outputs, step.law.from_noise(env, noise))
        return [env[value] for value in self.outputs]


class Constant(Law):
    """A value that isn't random at all."""

    how = ""
    measure = Measure.DISCRETE
    has_mass = True
    is_normal = True

    def __init__(self, context: Context, value: Value) -> None:
        super().__init__(Subgraph(context, [], [value]))
        self.cell_ndims = len(value.shape)
        self.bounds, self.is_integer = context.facts.range(value), not is_inexact(value)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        point = jnp.asarray(env[self.outputs[0]])
        if not jnp.issubdtype(jnp.result_type(point, ys[0]), jnp.inexact):
            return Score(certain(ys[0] == point), 0)
        is_near = jnp.abs(real(ys[0]) - real(point)) <= slack + env.tolerance(self.outputs[0])
        return Score(certain(is_near | (ys[0] == point)), 0)

    def mass(self, env: Env, span: Span) -> Any:
        return certain(span.contains(signed(env[self.outputs[0]])))


def typed(arrays: Sequence[Any], values: Sequence[Value]) -> list[Any]:
    return [jnp.asarray(x).astype(value.dtype) for x, value in zip(arrays, values, strict=True)]


def joint_measure(laws: Iterable[Law]) -> Measure:
    measures = {law.measure for law in laws}
    return measures.pop() if len(measures) == 1 else Measure.MIXED


def joint_bounds(laws: Sequence[Law]) -> tuple[float, float]:
    return min(law.bounds[0] for law in laws), max(law.bounds[1] for law in laws)


def names(laws: Iterable[Law]) -> str:
    """The draws behind some laws, as a message lists them."""
    draws = list(dict.fromkeys(str(draw) for law in laws for draw in law.draws))
    shown = [*draws[:3], f"{len(draws) - 3} more"] if len(draws) > 4 else draws
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def too_many(what: str, count: int, limit: int, advice: str) -> NoDensityError:
    size = f"{count:,}" if count < 10**12 else f"about 10^{len(str(count)) - 1}"
    return FinalRefusal(f"{what} takes {size} terms, and the limit is {limit:,}. {advice}")
