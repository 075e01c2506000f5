"""Integrate out a normal state that a scan carries, by the Kalman filter."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import is_affine
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Function, Node, Value
from gemsbok.ppl._density.control.loop import Loop, LoopLaw
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import ModelNode, RandomNode, Subgraph, typed
from gemsbok.ppl._density.observation import Mask, Observation, both
from gemsbok.ppl._density.recovery import Found, Known
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.gaussian_sums.kalman import NoiseFunction, StateSpace
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.state_space.noise import (
    NoiseArrays,
    NoiseTypes,
    NormalSteps,
    Run,
    ScanLaw,
)


class _Unscored(ScanLaw):
    """A scan of normal draws that can be run, but has no density of its own.

    `data` has a stand-in for each of the ys whose observed value the carry is computed from.
    """

    def __init__(
        self, loop: Loop, outputs: list[Value], data: Mapping[Value, Value], reason: str = ""
    ) -> None:
        super().__init__(Subgraph(loop.context, [], outputs))
        assert loop.normal_steps is not None
        self.loop, self.data, self.reason = loop, data, reason
        self.inputs = [*loop.inputs, *data.values()]
        self.parts = tuple(loop.normal_steps.noise_types)
        self.draws = [draw for law in self.parts for draw in law.draws]

    @property
    def noise_types(self) -> NoiseTypes | None:
        return self.loop.noise_types

    def run(self, env: Env, noise: NoiseArrays) -> Run:
        return self.loop.from_noise(env, noise, {y: env[data] for y, data in self.data.items()})

    def refuse(self, *_: object) -> NoReturn:
        raise NoDensityError(self.reason)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        self.refuse()

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        self.refuse()

    def axis_of(self, value: Value, axis: int) -> int | None:
        return None

    def alone(self) -> tuple[Subgraph, NormalSteps]:
        subgraph = Subgraph(self.loop.context, [RandomNode(self, self.loop.location)], self.outputs)
        return subgraph, NormalSteps(subgraph.steps, self.noise_types or {})


class HiddenNormal(LoopLaw):
    """A scan that carries a hidden normal state, and emits its ys from it.

    An earlier observation in the carry is one more state, so it may be missing. If the step isn't
    linear in it, as where a drifting coefficient multiplies it, its observed value is read instead.
    """

    def __init__(self, loop: Loop, series: StateSpace, data: Mapping[Value, Value]) -> None:
        super().__init__(loop, series)
        self.data = data

    @classmethod
    def find(cls, loop: Loop, revealed: Sequence[Value]) -> "HiddenNormal | None":
        size = sum(pair.outer.size for pair in loop.ys)
        if loop.derived or not size or loop.normal_steps is None:
            return None
        if loop.normal_steps.noise_size * loop.scan.length < size:
            return None
        read = {v for value in loop.next_carry for v in loop.reads(value, revealed)}
        fed = {y: Value(whole.aval) for y, whole in loop.ys if y in read and y in revealed}
        for data in [{}, fed] if fed else [{}]:
            scan = _Unscored(loop, [pair.outer for pair in loop.ys], data)
            if (series := StateSpace.of(*scan.alone())) is not None:
                return cls(loop, series, data)
        return None

    @property
    def fed(self) -> list[bool]:
        return [y in self.data for y in self.loop.observed]

    def _with_data(self, env: Env, given: Observation, in_play: Mask) -> Env:
        for mask in compress(given.seen, self.fed) if in_play is not None else ():
            if mask is not None and np.any(both(in_play, ~mask)):
                raise self.gap_refusal()
        # Past the end of the data, a one is safe in a logarithm or a quotient.
        data = list(self.data.values())
        return env.with_(data, typed(list(compress(given.filled(1), self.fed)), data))

    def score_steps(self, env: Env, given: Observation, in_play: Mask) -> Score:
        return self.step.score_with_gaps(self._with_data(env, given, in_play), given)

    def recover_steps(self, env: Env, key: Array, given: Observation, in_play: Mask) -> Found:
        found = self.step.recover(self._with_data(env, given, in_play), key, given)
        if self.data and given.keeps_whole(0):
            in_play = given.seen[0]
        return {value: Known(array, in_play) for value, (array, _) in found.items()}


def left_for_later(loop: Loop, refusal: NoDensityError) -> list[ModelNode]:
    """Steps for a linear scan whose results have no density, until later noise is added to them.

    Only the Kalman filter's rule runs such a scan. Any other has to compute a result from a value
    that stands for all its draws, and so meets the refusal.
    """
    if loop.normal_steps is None:
        return []
    results = [*(pair.outer for pair in loop.ys), *(value for _, value in loop.derived)]
    function = NoiseFunction(*_Unscored(loop, results, {}).alone())
    if not is_affine(function.graph, function.noise):
        return []
    size = loop.normal_steps.noise_size * loop.scan.length
    draws = Value(jax.core.ShapedArray((size,), jnp.result_type(float)))
    law = _Unscored(loop, [draws], {}, str(refusal))
    law.inputs = []  # the nodes read them, so that nothing is folded before it reaches a result
    unknown, inputs = Function("scan", law.refuse), [draws, *loop.inputs]
    nodes = [Node(unknown, {}, inputs.copy(), [value], loop.location) for value in results]
    return [RandomNode(law, loop.location), *nodes]
