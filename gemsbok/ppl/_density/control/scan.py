"""The law of a scan whose ys reveal its draws, step by step."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Scan, Value, ancestors, is_key
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.derive import derive
from gemsbok.ppl._density.law import Env, Law, Subgraph, names
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._tfp.support import Measure


class Loop:
    """A scan that draws, with its keys left out. Each pair is a value inside, and outside."""

    def __init__(
        self, outer: Body, scan: Scan, inputs: list[Value], node: Node, read: Collection[Value]
    ) -> None:
        self.scan, self.context, self.location = scan, outer.context, node.location
        consts, init, _ = scan.split_inputs(inputs)
        keyed = [
            i
            for i, value in enumerate(inputs)
            if value in outer.keyed or (is_key(value) and value in init)
        ]
        self.body = Body.of(scan.body, keyed, outer.loosely, (outer.context, consts), node.location)
        graph, is_number = self.body.graph, lambda pair: pair[0] not in self.body.keyed
        self.consts, carry, self.xs = scan.split_inputs(
            list(zip(graph.inputs, inputs, strict=True))
        )
        finals, ys = scan.split_outputs(list(zip(graph.outputs, node.outputs, strict=True)))
        self.consts, self.xs = (
            list(filter(is_number, self.consts)),
            list(filter(is_number, self.xs)),
        )
        self.carry = list(filter(is_number, carry))
        self.next_carry = [
            final[0] for final, pair in zip(finals, carry, strict=True) if is_number(pair)
        ]
        outer.keyed.update(out for own, out in [*finals, *ys] if own in self.body.keyed)
        random = self.body.region([], [v for v in graph.outputs if v not in self.body.keyed])
        self.ys = [pair for pair in ys if pair[1] in read and random.is_random(pair[0])]
        # What else is read: by its place among the next carry, then among the other ys.
        self.others = [
            pair for pair in filter(is_number, ys) if pair[1] in read and pair not in self.ys
        ]
        results = [
            *(f[1] for f, pair in zip(finals, carry, strict=True) if is_number(pair)),
            *(p[1] for p in self.others),
        ]
        self.derived = [(place, value) for place, value in enumerate(results) if value in read]
        self.inputs = list(dict.fromkeys(pair[1] for pair in [*self.consts, *self.carry, *self.xs]))
        if not self.ys:
            raise NoDensityError(
                f"The scan at {self.location} returns none of the steps of {names(random.laws)}, "
                "so they stay hidden. Return each step's value among the scan's ys."
            )

    @property
    def observed(self) -> list[Value]:
        return [own for own, _ in self.ys]

    def region(self) -> Subgraph:
        """The scan, as a region outside it."""
        return Subgraph(self.context, [], [out for _, out in self.ys])

    def unrevealed(self, values: Sequence[Value], given: Sequence[Value]) -> list[Value]:
        """Those of the values that depend on a draw other than through the given ones."""
        drawn = {value for law in self.body.region([], values).laws for value in law.outputs} - set(
            given
        )
        return [
            v
            for v in values
            if v not in given
            and (v in drawn or any(drawn.intersection(n.outputs) for n in ancestors([v], given)))
        ]

    def law(self) -> "Steps":
        kept = self.unrevealed([*self.next_carry, *(own for own, _ in self.others)], self.observed)
        return Steps(self, derive(self.body.region(self.observed, kept)))

    def run(self, env: Env, step: Callable[..., Any], carry: Any, columns: Any) -> tuple[Any, Any]:
        """Scan `step(env inside, carry, row)`, where the env knows the constants and the xs."""
        consts = {own: env[out] for own, out in self.consts}

        def one_step(carry: Any, row: Any) -> Any:
            inside = Env({**consts, **dict(zip((own for own, _ in self.xs), row[0], strict=True))})
            return step(inside, carry, row[1])

        return self.scan.loop(one_step, carry, ([env[out] for _, out in self.xs], columns))

    def start(self, env: Env) -> list[Any]:
        return [jnp.asarray(env[out], own.dtype) for own, out in self.carry]

    def rebuilt(self, law: Any, place: int, *arrays: Any) -> Any:
        env = Env(dict(zip(law.inputs, arrays, strict=False)))
        return law.rebuilt(env, arrays[len(law.inputs) :])[place]


class LoopLaw(Law):
    """A law of a scan's ys, made from a law of one step's."""

    def __init__(self, loop: Loop, step: Law) -> None:
        super().__init__(loop.region(), step)
        self.loop, self.step, self.inputs = loop, step, loop.inputs
        self.measure, self.is_integer, self.bounds = step.measure, step.is_integer, step.bounds
        self.free = step.free if step.measure is not Measure.MIXED else None

    @property
    def draws(self) -> list[Any]:
        return self.step.draws

    def axis_of(self, value: Value, axis: int) -> int | None:
        return None


class Steps(LoopLaw):
    """Each step is scored given the carry, which the steps before it have revealed."""

    how = "step by step"

    def __init__(self, loop: Loop, step: Law) -> None:
        super().__init__(loop, step)
        random = loop.body.region([], loop.next_carry)
        if not any(map(random.is_random, loop.next_carry)):  # a map: its steps are independent
            self.cell_ndims = 1 + step.cell_ndims
            self.free = True if self.is_elementwise else self.free

    def _run(self, env: Env, ys: Sequence[Any]) -> tuple[list[Any], Score]:
        loop, static_dims = self.loop, []

        def step(inside: Env, carry: Any, row: Any) -> Any:
            score, inside = self.step.recover(
                inside.with_((own for own, _ in loop.carry), carry), row
            )
            static_dims.append(score.dims if isinstance(score.dims, int) else None)
            dims = (
                jnp.broadcast_to(score.dims, score.logp.shape) if static_dims[-1] is None else None
            )
            carry = [
                jnp.asarray(inside[v], old.dtype)
                for v, old in zip(loop.next_carry, carry, strict=True)
            ]
            return carry, (
                [inside[own] for own, _ in loop.others],
                Score(score.logp, dims, score.terms),
            )

        carry, (others, score) = loop.run(env, step, loop.start(env), list(ys))
        return [*carry, *others], score if static_dims[0] is None else score._replace(
            dims=static_dims[0]
        )

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        return self._run(env, ys)[1].reduced(self.cell_ndims)

    def rebuilt(self, env: Env, ys: Sequence[Any]) -> list[Any]:
        return self._run(env, ys)[0]

    def axis_of(self, value: Value, axis: int) -> int | None:
        loop = self.loop
        if not self.cell_ndims or any(out is value for _, out in [*loop.consts, *loop.carry]):
            return None
        start = {own: axis - 1 if axis else None for own, out in loop.xs if out is value}
        axes = follow(loop.body.steps, start)
        if any(each in axes for each in loop.next_carry):
            return None
        return (
            axis
            if axis == 0 or (axis < self.cell_ndims and arrives(axes, loop.observed, axis - 1))
            else None
        )
