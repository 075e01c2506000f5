"""The law of a series that is linear in normal draws, by the Kalman filter."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Node, Scan, Value
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, names
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.recovery import Found, Known, merged
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.state_space.filter import draw_path
from gemsbok.ppl._density.state_space.likelihood import log_densities
from gemsbok.ppl._density.state_space.matrices import Matrices
from gemsbok.ppl._density.state_space.noise import NormalSteps, ScanLaw
from gemsbok.ppl._density.state_space.step import NoStep, Step, opening
from gemsbok.ppl._density.state_space.timeline import Timeline

_MOST_ENTRIES = 1024  # of one series' state, emission or noise, at one step
_SMALL_STATE = 32


class NoiseFunction:
    """A subgraph of normal draws, traced as a function of their noise and of its inputs.

    Attributes:
        outputs: The graph's value for each of the subgraph's outputs.
        kept: The graph's value for each value of the program that `recover` draws.
    """

    def __init__(self, subgraph: Subgraph, steps: NormalSteps) -> None:
        self.steps, info = steps, subgraph.context.info
        self.parameters = [value for value in subgraph.inputs if not info.is_static(value)]
        # A constant of an outer graph is an input of this one, and has no node to compute it.
        fixed = [value for value in subgraph.inputs if info.is_static(value)]
        kept = list[Value]()

        def function(noise: list[Array], parameters: list[Array]) -> list[Array]:
            env = Env(dict(zip(self.parameters, parameters, strict=True)))
            env = env.with_(fixed, [jnp.broadcast_to(info.static(v), v.shape) for v in fixed])
            sums = [v for step in steps.steps if isinstance(step, Node) for v in _series_of(step)]
            by_draw = dict(zip(steps.noise_types, noise, strict=True))
            run = steps.run(env, by_draw, [*subgraph.outputs, *sums])
            arrays = {value: run.results[value] for value in sums} | run.kept
            kept.extend(arrays)
            return [*(run.results[value] for value in subgraph.outputs), *arrays.values()]

        types = list(steps.noise_types.values()), [value.aval for value in self.parameters]
        jaxpr = jax.make_jaxpr(function)(*types)
        graph = Graph([Value(aval) for aval in jaxpr.in_avals])
        self.noise = graph.inputs[: len(steps.noise_types)]
        graph.outputs = graph.splice(jaxpr, graph.inputs, opening(graph, self.noise))
        self.graph, count = graph.pruned(), len(subgraph.outputs)
        self.outputs = graph.outputs[:count]
        self.kept = dict(zip(kept, graph.outputs[count:], strict=True))

    def arguments(self, env: Env) -> dict[Value, Array]:
        """The graph's inputs. With the noise at zero, what doesn't depend on it can be computed."""
        zeros = [jnp.zeros(value.shape, value.dtype) for value in self.noise]
        arrays = [*zeros, *(env[value] for value in self.parameters)]
        return dict(zip(self.graph.inputs, arrays, strict=True))


def _series_of(node: Node) -> list[Value]:
    """The results of a node that adds up noise over time. Computed again, rounding would grow."""
    if node.name == "scan" and node.params:
        return Scan.of(node.params).split_outputs(node.outputs)[1]
    return node.outputs if node.name == "cumsum" else []


class StateSpace(Law):
    """A series that is affine in normal draws, each step of which depends on the past by a state.

    The noise may be drawn inside a scan, ahead of it or afterwards, and several scans may take
    part. The `state_space` package turns all of that into one step with one state, and filters it.
    Series that run side by side are cells, if their axes come first.
    """

    how = "Kalman filter"

    def __init__(self, subgraph: Subgraph, function: NoiseFunction, step: Step) -> None:
        super().__init__(subgraph, *function.steps.noise_types)
        self.function, self.step, self.timeline = function, step, step.timeline
        self.matrices = Matrices(step, function.outputs)
        self.windows = [self.timeline.windows[value] for value in function.outputs]
        self.is_normal = all(law.is_normal for law in subgraph.laws)
        lanes = self.matrices.emitted.axes
        while all(axes[self.cell_ndims :][:1] == [self.cell_ndims] for axes in lanes):
            self.cell_ndims += 1

    @classmethod
    def of(cls, subgraph: Subgraph, steps: NormalSteps) -> "StateSpace | None":
        function = NoiseFunction(subgraph, steps)
        for timeline in Timeline.candidates(function.graph, function.noise):
            if all(value in timeline.windows for value in function.outputs):
                with suppress(NoStep):
                    step = Step(timeline, function.noise, function.graph.outputs)
                    return cls(subgraph, function, step)._within_limits()
        return None

    def _within_limits(self) -> "StateSpace":
        own = self.matrices
        size = max(each.size for each in (own.state, own.emitted, own.noise, own.start_noise))
        if size > _MOST_ENTRIES:
            raise NoDensityError(
                f"One step of the Kalman filter for {names([self])} would take {size:,} numbers "
                f"together, and the limit is {_MOST_ENTRIES:,}. Make whatever many series or many "
                "steps share a named site, and infer it."
            )
        return self

    def _data(self, given: Observation) -> tuple[Array, Array | None]:
        """Each step's emission as a vector, and which of its entries were seen."""
        matrices, timeline = self.matrices, self.timeline

        def as_vectors(arrays: Sequence[Any], dtype: Any = None) -> Array:
            rows = list(map(timeline.as_steps, arrays, self.windows))
            return matrices.over_steps(partial(matrices.emitted.join, dtype=dtype), rows)

        ys = as_vectors(given.filled(0))
        if given.is_whole and ys.size == sum(value.size for value in self.outputs):
            return ys, None
        pairs = zip(given.seen, self.outputs, strict=True)
        return ys, as_vectors([spread(mask, value.shape) for mask, value in pairs], bool)

    def _for_each_series(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = partial(function, reverse=self.step.reverse)
        return jax.vmap(function) if self.matrices.series else function

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_with_gaps(env, Observation.of(ys))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        model, (ys, seen) = self.matrices.model(self.function.arguments(env)), self._data(given)
        terms = self._like_output(self._for_each_series(log_densities)(model, ys, seen))
        in_cell = tuple(range(self.cell_ndims, terms.ndim))
        if given.is_whole or seen is None:
            size = sum(value.size for value in self.outputs) // math.prod(self.cells)
            return Score(terms.sum(in_cell), size, terms)
        return Score(terms.sum(in_cell), self._like_output(seen.sum(-1)).sum(in_cell), terms)

    def _like_output(self, by_step: Array) -> Array:
        """A number for each series and step, with those axes in the order of the first output's."""
        pairs = list(zip(self.windows, self.outputs, strict=True))
        first = min(window.first for window, _ in pairs)
        end = max(window.first + value.shape[window.axis] for window, value in pairs)
        array = by_step[..., first:end].reshape(*self.matrices.lengths, end - first)
        axes = [*self.matrices.emitted.axes[0], self.windows[0].axis]
        return array.transpose([axes.index(axis) for axis in sorted(axes)])

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        matrices, arguments = self.matrices, self.function.arguments(env)
        keys = jax.random.split(key, matrices.series) if matrices.series else key
        path = self._for_each_series(draw_path)(matrices.model(arguments), *self._data(given), keys)
        kept = {v: own for v, own in self.function.kept.items() if own in self.timeline.noisy}
        arrays = dict(zip(kept, matrices.values(arguments, [*kept.values()], *path), strict=True))
        founds = [{value: Known(array) for value, array in arrays.items()}]
        for law in (law for law in self.function.steps.laws if not isinstance(law, ScanLaw)):
            if (array := arrays.get(law.outputs[0])) is not None:  # it may be a piece of a draw
                founds.append(law.recover(env, key, Observation.of([array])))
        return merged(*founds)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    steps = NormalSteps.of(subgraph.steps, keeps_pieces=True)
    if steps is None:
        return None
    has_scan = any(isinstance(law, ScanLaw) for law in steps.laws)
    if not (has_scan or any(step.name in ("scan", "cumsum") for step in steps.steps)):
        return None
    masks = [spread(deriver.seen.get(value), value.shape) for value in subgraph.outputs]
    size = sum(int(mask.sum()) for mask in masks)
    # With as much noise as there are entries, the series reveals its draws, and is inverted.
    if steps.noise_size <= size or (law := StateSpace.of(subgraph, steps)) is None:
        return None
    state, emitted = law.matrices.state.size, law.matrices.emitted.size
    is_dense_faster = state > _SMALL_STATE and state**3 > law.timeline.length**2 * emitted**3
    return None if is_dense_faster and law.is_normal and not law.matrices.series else law


KALMAN = Rule(_find)
