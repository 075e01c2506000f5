"""The law of a scan whose ys reveal its draws, step by step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Scan, Value, ancestors, is_key
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, names, typed
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.scores import Score

Carry = TypeVar("Carry")


class Pair(NamedTuple):
    """A value of a scan's body, and the value outside the scan that it stands for."""

    inner: Value
    outer: Value


class Loop:
    """A scan that draws, with its keys left out.

    `consts`, `carry` and `xs` are its inputs. `ys` holds the stacked outputs that are random and
    are read, which its law will score. The rest that is read is `derived` from them: each by its
    place in `next_carry` followed by `others`, which are the ys that aren't random.
    """

    def __init__(self, outer: Body, scan: Scan, inputs: list[Value], node: Node) -> None:
        self.scan, self.context, self.location = scan, outer.context, node.location
        consts, init, _ = scan.split_inputs(inputs)
        keyed = [i for i, v in enumerate(inputs) if v in outer.keyed or (is_key(v) and v in init)]
        self.body = body = outer.inner(scan.body, keyed, consts, node.location)

        def numbers(pairs: Iterable[Pair]) -> list[Pair]:
            return [pair for pair in pairs if pair.inner not in body.keyed]

        groups = scan.split_inputs(list(map(Pair, body.graph.inputs, inputs)))
        self.consts, self.carry, self.xs = map(numbers, groups)
        finals, ys = scan.split_outputs(list(map(Pair, body.graph.outputs, node.outputs)))
        outer.keyed.update(pair.outer for pair in [*finals, *ys] if pair.inner in body.keyed)
        finals = list(compress(finals, [pair in self.carry for pair in groups[1]]))
        self.next_carry = [pair.inner for pair in finals]
        random = body.subgraph([], [v for v in body.graph.outputs if v not in body.keyed])
        ys = [pair for pair in numbers(ys) if outer.readers[pair.outer]]
        self.ys = [pair for pair in ys if random.is_random(pair.inner)]
        self.others = [pair for pair in ys if pair not in self.ys]
        results = enumerate(pair.outer for pair in [*finals, *self.others])
        self.derived = [(place, value) for place, value in results if outer.readers[value]]
        self.inputs = list(dict.fromkeys(p.outer for p in [*self.consts, *self.carry, *self.xs]))
        if not self.ys:
            raise NoDensityError(
                f"The scan at {self.location} returns none of the steps of {names(random.laws)}, "
                "so they stay hidden. Return each step's value among the scan's ys."
            )

    @property
    def observed(self) -> list[Value]:
        return [own for own, _ in self.ys]

    def unrevealed(self, values: Sequence[Value], given: Sequence[Value]) -> list[Value]:
        """Those of the values that depend on a draw other than through the given ones."""
        laws = self.body.subgraph([], values).laws
        drawn = {value for law in laws for value in law.outputs}.difference(given)

        def sources(value: Value) -> list[Value]:
            return [value, *(v for node in ancestors([value], given) for v in node.outputs)]

        return [v for v in values if v not in given and not drawn.isdisjoint(sources(v))]

    def law(self) -> "StepByStep":
        kept = self.unrevealed([*self.next_carry, *(own for own, _ in self.others)], self.observed)
        return StepByStep(self, Deriver(RULES).derive(self.body.subgraph(self.observed, kept)))

    def run(
        self, env: Env, step: Callable[..., object], carry: Carry, columns: object
    ) -> tuple[Carry, Any]:
        """Scan `step(env inside, carry, row)`, where the env knows the constants and the xs."""
        consts = {own: env[out] for own, out in self.consts}

        def one_step(carry: Carry, row: tuple[list[Array], object]) -> object:
            inside = Env({**consts, **dict(zip((own for own, _ in self.xs), row[0], strict=True))})
            return step(inside, carry, row[1])

        return self.scan.loop(one_step, carry, ([env[out] for _, out in self.xs], columns))

    def start(self, env: Env) -> list[Array]:
        return [jnp.asarray(env[out], own.dtype) for own, out in self.carry]


class LoopLaw(Law):
    """The law of all of a scan's ys, made from the law of one step's."""

    def __init__(self, loop: Loop, step: Law) -> None:
        super().__init__(Subgraph(loop.context, [], [pair.outer for pair in loop.ys]), step)
        self.loop, self.step, self.inputs, self.draws = loop, step, loop.inputs, step.draws
        free = None if step.is_mixed else step.support.free
        self.support = replace(step.support, values=None, free=free)

    def axis_of(self, value: Value, axis: int) -> int | None:
        return None


class StepByStep(LoopLaw):
    """Each step is scored given the carry, which the steps before it have revealed."""

    how = "step by step"

    def __init__(self, loop: Loop, step: Law) -> None:
        super().__init__(loop, step)
        random = loop.body.subgraph([], loop.next_carry)
        if not any(map(random.is_random, loop.next_carry)):  # a map: its steps are independent
            self.cell_ndims = 1 + step.cell_ndims
            if self.is_elementwise:
                self.support = replace(self.support, free=True)

    def _run(self, env: Env, ys: Sequence[Array]) -> tuple[list[Array], Score]:
        loop = self.loop

        def step(inside: Env, carry: list[Array], row: list[Array]) -> tuple[list[Array], object]:
            before = inside.with_((pair.inner for pair in loop.carry), carry)
            score, inside = self.step.reveal(before, row)
            carry = typed([inside[value] for value in loop.next_carry], loop.next_carry)
            return carry, ([inside[pair.inner] for pair in loop.others], score.spread())

        carry, (others, score) = loop.run(env, step, loop.start(env), list(ys))
        return [*carry, *others], score

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self._run(env, ys)[1].reduced(self.cell_ndims)

    def rebuilt(self, place: int, *arrays: Array) -> Array:
        """One of the scan's derived results, from the law's inputs followed by its outputs."""
        env = Env(dict(zip(self.inputs, arrays, strict=False)))
        return self._run(env, arrays[len(self.inputs) :])[0][place]

    def axis_of(self, value: Value, axis: int) -> int | None:
        loop = self.loop
        if not self.cell_ndims or any(out is value for _, out in [*loop.consts, *loop.carry]):
            return None
        start = {own: axis - 1 if axis else None for own, out in loop.xs if out is value}
        axes = follow(loop.body.steps, start)
        if any(each in axes for each in loop.next_carry):
            return None
        is_apart = axis == 0 or (axis < self.cell_ndims and arrives(axes, loop.observed, axis - 1))
        return axis if is_apart else None
