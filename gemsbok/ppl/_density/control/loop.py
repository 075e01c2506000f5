"""The law of a scan whose ys reveal its draws, step by step."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, repeat
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Location, Scan, Value, ancestors, carry_fixpoint, is_key, used_inputs
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import GapRefusal, Law, Subgraph, names, typed
from gemsbok.ppl._density.observation import (
    Mask,
    Observation,
    any_within,
    spread,
)
from gemsbok.ppl._density.recovery import (
    Found,
    Known,
    merged,
)
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.state_space.noise import (
    NoiseArrays,
    NoiseTypes,
    NormalSteps,
    Run,
    ScanLaw,
)

Carry = TypeVar("Carry")


class Pair(NamedTuple):
    """A value of a scan's body, and the value outside the scan that it stands for."""

    inner: Value
    outer: Value


class ScanCall(NamedTuple):
    """A scan with its operands and results. Its body also returns a row of each `moved` draw."""

    scan: Scan
    inputs: list[Value]
    outputs: list[Value]
    location: Location
    moved: Sequence[Value] = ()

    def wanted_by(self, outer: Body) -> list[bool] | None:
        """Which of the body's outputs a law needs, or None if it is all of them."""
        if outer.is_wanted is None and not self.moved:
            return None
        scan, is_read = self.scan, [outer.readers[value] > 0 for value in self.outputs]
        finals, ys = scan.split_outputs(is_read + [False] * len(self.moved))

        def read_by(carry: list[bool]) -> list[bool]:
            return scan.split_inputs(used_inputs(scan.body, [*carry, *ys]))[1]

        return [*carry_fixpoint(read_by, finals), *ys]


# Finds the law of a scan whose carry is hidden, if only those of its ys may be read as known.
Solver = Callable[["Loop", Sequence[Value]], "LoopLaw | None"]


class Loop:
    """A scan that draws, with its keys left out.

    `consts`, `carry` and `xs` are its inputs. `ys` holds the stacked outputs that are random and
    are read, which its law will score. The rest that is read is `derived` from them: each by its
    place in `next_carry` followed by `others`, which are the ys that aren't random. `moved` holds
    the draws that the program makes ahead for all steps, and that this body makes one at a time.
    """

    def __init__(self, outer: Body, call: ScanCall, solvers: Sequence[Solver]) -> None:
        self.call, self.scan, self.solvers = call, call.scan, solvers
        self.context, self.location = outer.context, call.location
        scan, inputs, is_wanted = call.scan, call.inputs, call.wanted_by(outer)
        consts, init, _ = scan.split_inputs(inputs)
        keyed = [i for i, v in enumerate(inputs) if v in outer.keyed or (is_key(v) and v in init)]
        self.body = body = outer.inner(scan.body, keyed, consts, call.location, is_wanted)
        results = list(map(Pair, body.graph.outputs, [*call.outputs, *call.moved]))
        self.moved = results[len(call.outputs) :]
        finals, ys = scan.split_outputs(results[: len(call.outputs)])
        outer.keyed.update(pair.outer for pair in [*finals, *ys] if pair.inner in body.keyed)

        def numbers(pairs: Iterable[Pair]) -> list[Pair]:
            return [pair for pair in pairs if pair.inner not in body.keyed]

        fixed, carry, xs = scan.split_inputs(list(map(Pair, body.graph.inputs, inputs)))
        self.consts, self.xs = (
            numbers(pair for pair in pairs if is_wanted is None or body.readers[pair.inner])
            for pairs in (fixed, xs)
        )
        self.carry = numbers(compress(carry, is_wanted or repeat(True)))
        finals = list(compress(finals, [pair in self.carry for pair in carry]))
        self.next_carry = [pair.inner for pair in finals]
        random = body.subgraph([], [v for v in body.outputs if v not in body.keyed])
        ys = [pair for pair in numbers(ys) if outer.readers[pair.outer]]
        self.ys = [pair for pair in ys if random.is_random(pair.inner)]
        self.others = [pair for pair in ys if pair not in self.ys]
        rebuilt = enumerate(pair.outer for pair in [*finals, *self.others])
        self.derived = [(place, value) for place, value in rebuilt if outer.readers[value]]
        self.inputs = list(dict.fromkeys(p.outer for p in [*self.consts, *self.carry, *self.xs]))
        self._laws = random.laws

    @property
    def carried(self) -> list[Value]:
        return [own for own, _ in self.carry]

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

    def reads(self, value: Value, given: Sequence[Value]) -> set[Value]:
        """The value, and all that it is computed from, as far back as the given values."""
        return {value, *(v for node in ancestors([value], given) for v in node.inputs)}

    def made_from(self, sources: Collection[Value], given: Sequence[Value] = ()) -> list[int]:
        """The places in the carry that hold one of the values, or are made from such places."""
        reads = [set() if v in given else self.reads(v, given) for v in self.next_carry]

        def step(marks: list[bool]) -> list[bool]:
            return [not own.isdisjoint(compress(self.carried, marks)) for own in reads]

        marks = carry_fixpoint(step, [value in sources for value in self.next_carry])
        return list(compress(range(len(marks)), marks))

    def solved(self, revealed: Sequence[Value]) -> "LoopLaw | None":
        """The law from the first solver that fits."""
        return next(filter(None, (solver(self, revealed) for solver in self.solvers)), None)

    def law(self) -> "StepByStep":
        if not self.ys:
            raise NoDensityError(
                f"The scan at {self.location} returns none of the steps of {names(self._laws)}, "
                "so they stay hidden. Return each step's value among the scan's ys."
            )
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

    @cached_property
    def normal_steps(self) -> NormalSteps | None:
        """The body's draws and what depends on them, if all the draws are normal."""
        results = [*self.next_carry, *(own for own, _ in [*self.ys, *self.others])]
        return NormalSteps.of(self.body.subgraph([], results).steps)

    @property
    def noise_types(self) -> NoiseTypes | None:
        if self.normal_steps is None:
            return None
        rows, length = self.normal_steps.noise_types.items(), self.scan.length
        return {law: jax.ShapeDtypeStruct((length, *row.shape), row.dtype) for law, row in rows}

    def from_noise(self, env: Env, noise: NoiseArrays, data: Mapping[Value, Array]) -> Run:
        """Run a scan of normal draws. The step reads the `data` for some ys in place of its own."""
        steps = self.normal_steps
        assert steps is not None
        emitted, kept = [own for own, _ in [*self.ys, *self.others]], list[Value]()

        def step(inside: Env, carry: list[Array], row: tuple[list[Array], list[Array]]) -> object:
            own = dict(zip(steps.noise_types, row[0], strict=True))
            given = dict(zip(data, row[1], strict=True))
            before = inside.with_(self.carried, carry)
            run = steps.run(before, own, [*self.next_carry, *emitted], given)
            carry = typed([given.get(v, run.results[v]) for v in self.next_carry], self.next_carry)
            # With each carry kept too, a rerun can't drift away from the path.
            arrays = dict(zip(self.next_carry, carry, strict=True)) | run.kept
            kept[:] = [value for value in arrays if value in self.body.values]
            return carry, ([run.results[v] for v in emitted], [arrays[v] for v in kept])

        columns = [noise[law] for law in steps.noise_types], list(data.values())
        finals, (stacks, rows) = self.run(env, step, self.start(env), columns)
        rebuilt = [*finals, *stacks[len(self.ys) :]]
        results = {pair.outer: stack for pair, stack in zip(self.ys, stacks, strict=False)}
        found = dict(zip(kept, rows, strict=True))
        found |= {out: found[own] for own, out in self.moved if own in found}
        return Run(results | {value: rebuilt[place] for place, value in self.derived}, found)

    def rows(self, given: Observation) -> "Rows":
        """An observation of all the steps, as arrays that can be scanned."""
        distinct = list({id(mask): mask for mask in given.seen if mask is not None}.values())
        places = [
            next((i for i, m in enumerate(distinct) if m is mask), None) for mask in given.seen
        ]
        steps = (self.scan.length,)
        masks = [mask if mask.ndim else spread(mask, steps) for mask in distinct]
        return Rows(list(given.ys), masks, tuple(places))

    def steps_in_play(self, given: Observation, fed: Sequence[bool]) -> Mask:
        """Which steps come no later than one that was seen. `fed` is as in `LoopLaw`.

        A gap in a fed value leaves the carry unknown, so it is refused unless the series ends
        there. Series that run side by side may end at different steps.
        """
        gappy = [mask for mask in compress(given.seen, fed) if mask is not None]
        if not gappy or given.keeps_whole(0):
            return None
        if any(isinstance(mask, jax.Array) for mask in given.seen):
            raise GapRefusal("Where the gaps in a series are must be known before it runs.")
        ndims = 1 + self._lane_ndims()
        shape, order = self.ys[0].outer.shape[:ndims], 1 if self.scan.reverse else -1
        seen = np.asarray(spread(given.any_seen(ndims), shape))
        gaps = np.any([spread(any_within(~mask, ndims), shape) for mask in gappy], 0)
        in_play = np.logical_or.accumulate(seen[::order])
        if (gaps[::order][1:] & in_play[:-1]).any():
            raise GapRefusal(
                f"The scan at {self.location} has a missing value that later steps depend on, and "
                "no rule integrates it out. Give it a value, or cut the data off at the first gap."
            )
        return in_play[::order]

    def _lane_ndims(self) -> int:
        """How many leading axes of a step hold separate series."""
        random = self.body.subgraph(self.observed, self.next_carry)
        places = self.made_from(random.kept)
        drawn = [value for law in random.laws for value in law.outputs]
        starts = [*drawn, *(self.carried[i] for i in places)]
        ends = [*drawn, *self.observed, *(self.next_carry[i] for i in places)]
        most = min(len(value.shape) for value in [*starts, *ends])
        for axis in range(min(most, *(law.cell_ndims for law in random.laws))):
            if len({value.shape[axis] for value in [*starts, *ends]}) > 1:
                return axis
            if not arrives(follow(self.body.steps, dict.fromkeys(starts, axis)), ends, axis):
                return axis
        return min(most, *(law.cell_ndims for law in random.laws))

    def recovered(
        self, env: Env, key: Array, step: Callable[..., tuple[Found, Env]], columns: object
    ) -> Found:
        """Scan `step(env before, key, row)`, which gives what it found and the env after it."""
        values: list[Value] = []

        def one_step(inside: Env, carry: list[Array], row: tuple[Array, object]) -> object:
            found, after = step(inside.with_(self.carried, carry), *row)
            values[:] = [value for value in found if value in self.body.values]
            carry = typed([after[value] for value in self.next_carry], self.next_carry)
            return carry, [found[value] for value in values]

        keys = jax.random.split(key, self.scan.length)
        stacks = self.run(env, one_step, self.start(env), (keys, columns))[1]
        found = dict(zip(values, stacks, strict=True))
        return found | {out: found[own] for own, out in self.moved if own in found}

    def pinned(self, row: Observation) -> Found:
        """A step's ys as they were seen. Computed again, their rounding might grow step by step."""
        each = zip(self.observed, typed(row.ys, self.observed), row.seen, strict=True)
        return {value: Known(y, seen) for value, y, seen in each}

    def rerun(self, read: Callable[[Value], Array], found: Found) -> list[Array]:
        """The scan's results, with what was recovered in place of new draws."""
        found = found | {own: Known(read(out)) for own, out in self.moved}
        values = [value for value in found if value in self.body.values]
        consts, start, xs = self.scan.split_inputs(list(map(read, self.call.inputs)))

        def step(carry: list[Array], row: tuple[list[Array], list[Known]]) -> object:
            own = dict(zip(values, row[1], strict=True))
            return self.scan.split_outputs(self.body.rerun([*consts, *carry, *row[0]], own))

        def for_each_step(known: Known) -> Known:
            is_shared = known.where is not None and not known.where.ndim
            return (
                Known(known.array, spread(known.where, [self.scan.length])) if is_shared else known
            )

        carry, ys = self.scan.loop(step, start, (xs, [for_each_step(found[v]) for v in values]))
        return [*carry, *ys][: len(self.call.outputs)]


@partial(jax.tree_util.register_dataclass, data_fields=["ys", "masks"], meta_fields=["places"])
@dataclass(frozen=True)
class Rows:
    """An `Observation` as a pytree. `places` says which of the masks each array has, if any."""

    ys: list[Array]
    masks: list[Array | np.ndarray]
    places: tuple[int | None, ...]

    @property
    def given(self) -> Observation:
        return Observation(self.ys, [None if i is None else self.masks[i] for i in self.places])


class LoopLaw(ScanLaw):
    """The law of all of a scan's ys, made from the law of one step's.

    It reads some of the ys as known when it computes the carry. Where one of those has a gap that
    later steps depend on, the carry is hidden after all, and another solver is asked.
    """

    def __init__(self, loop: Loop, step: Law) -> None:
        super().__init__(Subgraph(loop.context, [], [pair.outer for pair in loop.ys]), step)
        self.loop, self.step, self.inputs, self.draws = loop, step, loop.inputs, step.draws
        self.has_ordered_terms = not loop.scan.reverse
        free = None if step.is_mixed else step.support.free
        self.support = replace(step.support, values=None, free=free)

    @property
    @abstractmethod
    def fed(self) -> list[bool]:
        """For each of the ys, whether it is needed to compute the next carry."""

    @abstractmethod
    def score_steps(self, env: Env, given: Observation, in_play: Mask) -> Score:
        """`score_seen`. Steps that aren't in play follow a gap, so their carry is meaningless."""

    @abstractmethod
    def recover_steps(self, env: Env, key: Array, given: Observation, in_play: Mask) -> Found:
        """`recover`, on the same terms."""

    def _solver_for(self, given: Observation) -> tuple["LoopLaw", Mask]:
        try:
            return self, self.loop.steps_in_play(given, self.fed)
        except GapRefusal:
            whole = list(compress(self.loop.observed, [mask is None for mask in given.seen]))
            if (other := self.loop.solved(whole)) is None:
                raise
            return other, self.loop.steps_in_play(given, other.fed)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_steps(env, Observation.of(ys), None)

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        solver, in_play = self._solver_for(given)
        return solver.score_steps(env, given, in_play)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        solver, in_play = self._solver_for(given)
        return solver.recover_steps(env, key, given, in_play)

    def axis_of(self, value: Value, axis: int) -> int | None:
        return None

    @property
    def noise_types(self) -> NoiseTypes | None:
        return self.loop.noise_types

    def run(self, env: Env, noise: NoiseArrays) -> Run:
        return self.loop.from_noise(env, noise, {})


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

    @property
    def fed(self) -> list[bool]:
        subgraph = self.loop.body.subgraph
        carried = set(subgraph([], self.loop.next_carry).laws)
        return [not carried.isdisjoint(subgraph([y]).laws) for y in self.loop.observed]

    def _run(self, env: Env, given: Observation) -> tuple[list[Array], Score]:
        loop = self.loop

        def step(inside: Env, carry: list[Array], row: Rows) -> tuple[list[Array], object]:
            before = inside.with_(loop.carried, carry)
            score, inside = self.step.reveal(before, row.given.filled(self.support.filler))
            if row.given.keeps_whole(self.step.cell_ndims):
                score = score.spread(self.step.cells).kept(row.given.seen[0])
            else:
                score = self.step.score_seen(before, row.given)
            carry = typed([inside[value] for value in loop.next_carry], loop.next_carry)
            return carry, ([inside[pair.inner] for pair in loop.others], score.spread())

        carry, (others, score) = loop.run(env, step, loop.start(env), loop.rows(given))
        return [*carry, *others], score

    def score_steps(self, env: Env, given: Observation, in_play: Mask) -> Score:
        return self._run(env, given)[1].reduced(self.cell_ndims)

    def recover_steps(self, env: Env, key: Array, given: Observation, in_play: Mask) -> Found:
        def step(before: Env, key: Array, row: Rows) -> tuple[Found, Env]:
            found = merged(self.step.recover(before, key, row.given), self.loop.pinned(row.given))
            return found, self.step.reveal(before, row.given.filled(self.support.filler))[1]

        return self.loop.recovered(env, key, step, self.loop.rows(given))

    def rebuilt(self, place: int, *arrays: Array) -> Array:
        """One of the scan's derived results, from the law's inputs followed by its outputs."""
        env = Env(dict(zip(self.inputs, arrays, strict=False)))
        return self._run(env, Observation.of(arrays[len(self.inputs) :]))[0][place]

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
