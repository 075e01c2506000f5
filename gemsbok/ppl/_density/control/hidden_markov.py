"""Sum out a finite state that a scan carries, by the forward algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Value, ancestors, is_inexact
from gemsbok.ppl._density.axes import arrives, follow
from gemsbok.ppl._density.control.loop import Loop, LoopLaw, Rows, StepByStep
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import MOST_TERMS, Law, LawSupport, Subgraph, check_size, names, typed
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
    pick,
    pick_by_sums,
    running_shares,
)
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.rules.mixtures import Summable, shared_ndims
from gemsbok.ppl._density.scores import Score, certain, joined, leading_terms
from gemsbok.ppl._density.spans import real
from gemsbok.ppl._tfp.log_arithmetic import log_sum

Result = TypeVar("Result")
Row = TypeVar("Row")


class _Filter(NamedTuple):
    """What the forward algorithm carries from step to step."""

    belief: Array  # the log-probability of each state, given the emissions so far
    states: list[Array]  # the hidden part of the carry, in each state
    carry: list[Array]  # the whole carry, of which only the revealed part is read


class _Filtered(NamedTuple):
    """What the forward algorithm gives for each step and cell."""

    steps: Score  # of the emission, given those before
    moves: Array  # the log-weight of each state before and each choice, given the emissions so far


class _States:
    """The values that a scan's hidden carry can take, and how one finite draw moves among them.

    If the draw alone sets the next carry, a state is the draw's last value. Otherwise the carry
    is one integer or flag, and the states are all that it can reach from its start.
    """

    def __init__(self, loop: Loop, draw: Law, hidden: list[int], given: Sequence[Value]) -> None:
        self.loop, self.draw, self.hidden = loop, draw, hidden
        (self.z,) = draw.outputs
        self.choices = np.asarray(draw.support.values, self.z.dtype)
        before = [loop.carried[i] for i in hidden]
        after = [loop.next_carry[i] for i in hidden]
        nodes = (node for node in ancestors(after, [self.z, *given]) if self.z not in node.outputs)
        read = {value for node in nodes for value in node.inputs}
        self.remembers = not read.union(after).isdisjoint(before)
        self.values = self._reachable(before, after) if self.remembers else None

    def _reachable(self, before: list[Value], after: list[Value]) -> np.ndarray:
        start = self.loop.context.info.static(self.loop.carry[self.hidden[0]].outer)
        is_flag = before[0].dtype == bool
        if len(before) != 1 or is_inexact(before[0]) or before[0].shape != self.z.shape:
            raise self.unreadable()
        values = np.unique(np.array([0, 1] if is_flag or start is None else start, before[0].dtype))
        while len(values) * len(self.choices) <= MOST_TERMS // 16:
            reached = self._table(values, before[0], after[0])
            if np.isin(reached, values).all():
                self.moves = np.searchsorted(values, reached)
                return values
            values = np.union1d(values, reached)
        raise self.unreadable()

    def _table(self, values: np.ndarray, before: Value, after: Value) -> np.ndarray:
        info = self.loop.body.context.info
        consts = [pair.inner for pair in self.loop.consts if info.is_static(pair.inner)]
        fixed: dict[Value, Any] = {v: np.broadcast_to(info.static(v), v.shape) for v in consts}

        def next_value(state: ArrayLike, choice: ArrayLike) -> Array:
            arrays = jnp.broadcast_to(state, before.shape), jnp.broadcast_to(choice, self.z.shape)
            return Env(fixed).with_([before, self.z], arrays)[after].ravel()

        try:
            with jax.core.eval_context():
                table = np.asarray(
                    _for_each_pair(next_value)(*map(jnp.asarray, (values, self.choices)))
                )
        except KeyError:  # it reads something that is traced
            raise self.unreadable() from None
        if (table != table[..., :1]).any():
            raise self.unreadable()
        return table[..., 0]

    def unreadable(self) -> NoDensityError:
        return NoDensityError(
            f"The scan at {self.loop.location} carries a hidden state that {names([self.draw])} "
            "moves, and its possible values can't be listed. Draw the next state itself, as a "
            "category whose probabilities depend on the last."
        )

    def forward(
        self,
        env: Env,
        ndims: int,
        emit: Callable[[Env, Row], tuple[Score, Env]],
        columns: Row,
        in_play: Mask = None,
        *,
        is_for_draws: bool = False,
    ) -> "_Filtered":
        """Run the filter. `emit` scores a step's row, and adds what that reveals to the env.

        At each step, every state is tried with every value of the draw. The sum over those moves,
        weighted by the belief, is the emission's density, and where they land is the next belief.
        """
        loop, cells = self.loop, self.z.shape[:ndims]
        # Draws are made many at a time, under a vmap, where a reduction is the faster form.
        add_up = partial(log_sum, may_unroll=not is_for_draws)
        start = loop.start(env)
        count = len(self.choices if self.values is None else self.values)
        first = [jnp.broadcast_to(start[i], (count, *start[i].shape)) for i in self.hidden]
        if self.values is None:
            belief = certain(np.arange(count) == 0).reshape(-1, *[1] * ndims)
        else:
            (begin,) = first
            column = self.values.reshape(-1, *[1] * len(self.z.shape))
            first = [jnp.broadcast_to(column, begin.shape)]
            belief = certain(first[0] == begin).reshape(count, *cells)
            # A start that isn't among the states would silently score -inf.
            belief = jnp.where((belief == 0).any(0), belief, np.nan)

        def step(inside: Env, state: _Filter, rows: tuple[Row, Mask]) -> tuple[_Filter, object]:
            (belief, states, carry), (row, is_in_play) = state, rows

            def move(hidden: list[Array], choice: ArrayLike) -> tuple[Score, list[Array]]:
                own = dict(zip(self.hidden, hidden, strict=True))
                before = inside.with_(loop.carried, [own.get(i, x) for i, x in enumerate(carry)])
                z = jnp.broadcast_to(choice, self.z.shape)
                emission, after = emit(before.with_([self.z], [z]), row)
                score = joined([self.draw.score(before, [z]), emission], ndims)
                new = typed([after[value] for value in loop.next_carry], loop.next_carry)
                return Score(score.logp, score.dims).spread(cells), new

            ways, new = _for_each_pair(move)(states, jnp.asarray(self.choices))
            logp, dims = ways.logp, ways.dims
            if is_in_play is not None:  # any way to move will do, since nothing later was seen
                playing = spread(any_within(is_in_play, ndims), cells)
                logp = jnp.where(playing, logp, -np.log(len(self.choices)))
                dims = jnp.where(playing, jnp.broadcast_to(dims, logp.shape), 0)
            logp = logp + belief[:, None]
            if not isinstance(dims, int):  # a move that gives a mass outweighs any density
                leading = leading_terms(Score(logp.reshape(-1, *cells), dims.reshape(-1, *cells)))
                logp, dims = leading.logp.reshape(logp.shape), leading.dims
            belief = add_up(self._by_landing(logp))
            whole = Score(add_up(belief), dims)
            belief -= jnp.where(jnp.isfinite(whole.logp), whole.logp, 0)
            if self.values is None:
                states = [new[i][0] for i in self.hidden]
            return _Filter(belief, states, [x[0, 0] for x in new]), _Filtered(whole, logp)

        belief = jnp.broadcast_to(belief, (len(belief), *cells)).astype(float)
        return loop.run(env, step, _Filter(belief, first, start), (columns, in_play))[1]

    def _by_landing(self, moves: Array) -> Array:
        """One step's moves, with an axis for the ways to land in a state and one for that state."""
        if self.values is None:
            return moves
        cells, count = moves.shape[2:], len(self.values)
        lands = (self.moves[..., None] == np.arange(count)).reshape(-1, count, *[1] * len(cells))
        return jnp.where(lands, moves.reshape(-1, 1, *cells), -np.inf)

    def backward(self, key: Array, moves: Array) -> tuple[Array, Array]:
        """Draw a whole path: the place of each step's choice, and of the state that it lands in.

        The last state is drawn from its belief. Each earlier one is drawn from its own belief,
        weighted by the chance of the move to the state after it.
        """
        scan, (first, second), choices = self.loop.scan, jax.random.split(key), len(self.choices)
        ways = jax.vmap(self._by_landing)(moves)
        last = pick(first, Score(log_sum(ways[0 if scan.reverse else -1]), 0))

        def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            weights, uniform = row
            column = jnp.take_along_axis(weights, state[None, None], 1, mode="clip")[:, 0]
            way = pick_by_sums(uniform, running_shares(column))
            before, choice = (way, state) if self.values is None else divmod(way, choices)
            return before, (choice, state)

        uniforms = jax.random.uniform(second, (scan.length, *moves.shape[3:]), moves.dtype)
        return scan.loop(step, last, (ways, uniforms), backwards=True)[1]

    def cell_ndims(self, rest: Law | None) -> int:
        """All of the draw's axes, if each element is a chain of its own. Otherwise a refusal."""
        ndims, loop = self.draw.cell_ndims, self.loop
        before = [loop.carried[i] for i in self.hidden]
        for axis in range(ndims):
            leading = self.z.shape[: axis + 1]
            start = {v: axis if v.shape[: axis + 1] == leading else None for v in before}
            axes = follow(loop.body.steps, {**start, self.z: axis})
            reached = [self.z, *(loop.next_carry[i] for i in self.hidden)]
            is_own = arrives(axes, [*reached, *(loop.observed if rest else ())], axis)
            if not is_own or (rest and axis >= rest.cell_ndims):
                advice = "Let each chain depend only on its own state."
                count = max(len(self.choices) ** (2 * min(self.z.size, 512)), MOST_TERMS + 1)
                check_size(f"Summing out {names([self.draw])}", count, advice)
        what = f"Each step of {names([self.draw])}"
        check_size(what, len(self.choices) ** 2, "Use fewer states.", 16 * MOST_TERMS)
        return ndims


def _for_each_pair(function: Callable[..., Result]) -> Callable[..., Result]:
    """A function of a state and a choice, for every state and every choice."""
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))


def _state_draw(loop: Loop, given: Sequence[Value]) -> tuple[Law, list[int]] | None:
    """The one finite draw that the carry depends on besides the given values, and where."""
    lost = loop.unrevealed(loop.next_carry, given)
    behind = {v for node in ancestors(lost, given) for v in node.outputs}
    whole = loop.body.subgraph([], lost)
    choosers = ("argmax", "lt", "le", "gt", "ge", "jit")
    categories = [v for step in whole.steps if step.name in choosers for v in step.outputs]
    drawn = [v for law in whole.laws if law.support.values is not None for v in law.outputs]
    for z in (v for v in [*drawn, *categories] if v in behind):
        if not loop.unrevealed(loop.next_carry, [z, *given]):
            try:
                draw = Deriver(RULES).derive(loop.body.subgraph([z]))
            except NoDensityError:
                continue
            if draw.support.values is not None and len(draw.outputs) == 1:
                return draw, loop.made_from(lost, [z, *given])
    return None


class HiddenChain(LoopLaw):
    """A scan that carries a hidden finite state, and emits its ys from it."""

    def __init__(self, loop: Loop, states: _States, rest: Law, revealed: Sequence[Value]) -> None:
        super().__init__(loop, rest)
        self.states, self.ndims, self.revealed = states, states.cell_ndims(rest), revealed
        self.how = f"{', '.join(states.draw.derivation)} summed out by the forward algorithm"
        self.draws = [*states.draw.draws, *rest.draws]
        self.support = replace(self.support, bounds=Law.support.bounds)

    @classmethod
    def find(cls, loop: Loop, revealed: Sequence[Value]) -> "HiddenChain | None":
        if loop.derived or not loop.ys or (found := _state_draw(loop, revealed)) is None:
            return None
        draw, hidden = found
        whole = loop.body.subgraph(loop.observed)
        own = loop.body.subgraph(draw.outputs)
        others = [step for step in whole.steps if own.producers.keys().isdisjoint(step.outputs)]
        if any(own.is_random(v) and v not in draw.outputs for step in others for v in step.inputs):
            return None
        loop.body.context.discrete.update(draw.outputs)
        rest = Deriver(RULES, may_be_fixed=True).derive(whole.among(others, loop.observed))
        return cls(loop, _States(loop, draw, hidden, revealed), rest, revealed)

    @property
    def fed(self) -> list[bool]:
        given = [self.states.z, *self.revealed]
        read = {v for value in self.loop.next_carry for v in self.loop.reads(value, given)}
        return [y in read and y in self.revealed for y in self.loop.observed]

    def _after(self, env: Env, row: Rows) -> Env:
        observed, fed = self.loop.observed, self.fed
        ys = typed(row.given.filled(self.step.support.filler), observed)
        return env.with_(compress(observed, fed), compress(ys, fed))

    def _filtered(
        self, env: Env, given: Observation, in_play: Mask, *, is_for_draws: bool = True
    ) -> _Filtered:
        def emit(known: Env, row: Rows) -> tuple[Score, Env]:
            return self.step.score_seen(known, row.given), self._after(known, row)

        rows = self.loop.rows(given)
        return self.states.forward(env, self.ndims, emit, rows, in_play, is_for_draws=is_for_draws)

    def score_steps(self, env: Env, given: Observation, in_play: Mask) -> Score:
        return _total(self._filtered(env, given, in_play, is_for_draws=False).steps, self, given)

    def recover_steps(self, env: Env, key: Array, given: Observation, in_play: Mask) -> Found:
        return self._drawn(env, key, given, in_play, self._filtered(env, given, in_play).moves)

    def recover_and_score(self, env: Env, key: Array, given: Observation) -> tuple[Found, Score]:
        solver, in_play = self._solver_for(given)
        if solver is not self:
            return super().recover_and_score(env, key, given)
        steps, moves = self._filtered(env, given, in_play)
        return self._drawn(env, key, given, in_play, moves), _total(steps, self, given)

    def _drawn(
        self, env: Env, key: Array, given: Observation, in_play: Mask, moves: Array
    ) -> Found:
        """A path, by backward sampling, and the draws behind its states and its emissions."""
        states, (first, second) = self.states, jax.random.split(key)
        places, _ = states.backward(first, moves)
        rows = self.loop.rows(given)
        # A state that nothing seen bears on is left for the program to draw.
        bears = rows.masks[0] if given.keeps_whole(0) and rows.masks else in_play

        def step(before: Env, key: Array, row: tuple[Array, Mask, Rows]) -> tuple[Found, Env]:
            (z, is_known, own), (first, second) = row, jax.random.split(key)
            known = before.with_([states.z], [z])
            drawn = states.draw.recover(before, first, Observation([z], [is_known]))
            # With the state itself in place, the noise behind it is drawn only if it is wanted.
            drawn = merged(drawn, {states.z: Known(z, is_known)})
            emitted = self.step.recover(known, second, own.given)
            return merged(drawn, emitted, self.loop.pinned(own.given)), self._after(known, own)

        path = jnp.asarray(states.choices)[places]
        bears = any_within(bears, 1 + self.ndims)
        return self.loop.recovered(env, second, step, (path, bears, rows))


def _total(steps: Score, law: Law, given: Observation) -> Score:
    """The score of all the steps. Its count of dimensions is an int again, where it can't vary."""
    if law.is_mixed or not given.is_whole:
        return steps.reduced(0)
    size = sum(value.size for value in law.outputs) // max(steps.logp.size, 1)
    return Score(steps.logp, 0 if law.has_atoms else size).reduced(0)


class MarkovPath(StepByStep, Summable):
    """A scan whose ys are its finite states. They can be scored, or summed out by what follows."""

    states: _States
    labels: np.ndarray

    @classmethod
    def find(cls, loop: Loop) -> "MarkovPath | None":
        is_label = len(loop.ys) == 1 and not is_inexact(loop.observed[0])
        if not is_label or (found := _state_draw(loop, [])) is None:
            return None
        draw, hidden = found
        try:
            states = _States(loop, draw, hidden, [])
            states.cell_ndims(None)
            path = cls(loop, loop.law().step)
        except NoDensityError:
            return None
        (y,) = loop.observed
        if y is states.z or (states.values is not None and y is loop.next_carry[hidden[0]]):
            path.states, path.labels = states, states.choices if y is states.z else states.values  # type: ignore[assignment]
            return path
        return None

    def summed_out(self, subgraph: Subgraph, rest: Law) -> Law | None:
        fits = shared_ndims(self.outputs[0], len(self.shape), rest) == len(self.shape)
        return _Emissions(subgraph, self, rest) if fits else None


class _Emissions(Law):
    """Values drawn, step by step, from the states of a hidden path."""

    def __init__(self, subgraph: Subgraph, path: MarkovPath, rest: Law) -> None:
        super().__init__(subgraph, rest)
        self.path, self.rest = path, rest
        free = None if rest.is_mixed else rest.support.free
        self.support = LawSupport(rest.support.measure, free=free)
        self.how = f"{', '.join(path.states.draw.derivation)} summed out by the forward algorithm"

    def _filtered(self, env: Env, given: Observation) -> _Filtered:
        path, (z,) = self.path, self.path.outputs

        def in_state(label: ArrayLike) -> tuple[Array, Array]:
            known = env.with_([z], [jnp.broadcast_to(label, z.shape).astype(z.dtype)])
            score = self.rest.score_seen(known, given).reduced(len(z.shape))
            return score.logp, jnp.broadcast_to(score.dims, z.shape)

        def emit(known: Env, row: Sequence[Array]) -> tuple[Score, Env]:
            index = jnp.searchsorted(real(path.labels), real(known[path.loop.observed[0]]))
            return Score(
                *(jnp.take_along_axis(x, index[..., None], -1)[..., 0] for x in row)
            ), known

        tables = list(jax.vmap(in_state, out_axes=-1)(jnp.asarray(path.labels)))
        return path.states.forward(env, len(z.shape) - 1, emit, tables)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_with_gaps(env, Observation.of(ys, slack=slack))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        return _total(self._filtered(env, given).steps, self, given)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        path, (first, second, third) = self.path, jax.random.split(key, 3)
        choice, landing = path.states.backward(first, self._filtered(env, given).moves)
        places = choice if path.loop.observed[0] is path.states.z else landing
        (z,) = typed([jnp.asarray(path.labels)[places]], path.outputs)
        drawn = path.recover(env, second, Observation([z], [given.any_seen(0)]))
        return merged(drawn, self.rest.recover(env.with_(path.outputs, [z]), third, given))
