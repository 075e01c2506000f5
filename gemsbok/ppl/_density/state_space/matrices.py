"""Read the matrices of a state-space model off its step, for each separate series.

A vmapped scan carries many series side by side, along axes that are called lanes. Lanes never mix,
so moving one entry of the state in all lanes at once gives a column of every lane's matrix. The
cost is then linear in the number of series.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import Graph, Node, Value, ancestors, evaluate, primal
from gemsbok.ppl._density.state_space.filter import Model
from gemsbok.ppl._density.state_space.step import Step
from gemsbok.ppl._density.state_space.timeline import Link, Links, plain_links

# For each noisy value of a step, the axis that runs along one set of lanes.
Lanes = dict[Value, int]
Arrays = Mapping[Value, Array]


class Layout:
    """Some arrays as one, with a vector for each series. Several series have one leading axis."""

    def __init__(
        self, values: Sequence[Value], lanes: Sequence[Lanes], matrices: "Matrices"
    ) -> None:
        self.values, self.dtype = list(values), matrices.dtype
        self.lengths, self.series = matrices.lengths, matrices.series
        self.axes = [[each[value] for each in lanes] for value in values]
        self.sizes = [value.size // math.prod(self.lengths) for value in values]
        self.size = sum(self.sizes)

    def join(self, arrays: Sequence[Array], dtype: Any = None) -> Array:
        parts = [
            jnp.moveaxis(jnp.asarray(x), axes, range(len(axes))).reshape(*self.series, size)
            for x, axes, size in zip(arrays, self.axes, self.sizes, strict=True)
        ]
        joined = jnp.concatenate(parts, -1) if parts else jnp.zeros((*self.series, 0))
        return joined.astype(dtype or self.dtype)

    def split(self, joined: Array) -> dict[Value, Array]:
        arrays, joined = {}, jnp.broadcast_to(joined, (*self.series, self.size))
        starts = accumulate(self.sizes, initial=0)
        for value, axes, start, size in zip(
            self.values, self.axes, starts, self.sizes, strict=False
        ):
            rest = [length for axis, length in enumerate(value.shape) if axis not in axes]
            part = joined[..., start : start + size].reshape((*self.lengths, *rest))
            arrays[value] = jnp.moveaxis(part, range(len(axes)), axes).astype(value.dtype)
        return arrays


class Matrices:
    """A step's inputs and results as vectors, and the matrices that map the first to the second.

    Attributes:
        lengths: The length of each set of lanes.
        series: The leading axes of a vector: one for all the series, or none if there is just one.
    """

    def __init__(self, step: Step, outputs: Sequence[Value]) -> None:
        self.step, emitted = step, [step.parts[value] for value in outputs]
        self.dtype = jnp.result_type(
            jnp.float32, *(v.dtype for v in [*emitted, *step.graph.inputs])
        )
        lanes = list(_lanes(step, emitted))
        self.lengths = tuple(emitted[0].shape[each[emitted[0]]] for each in lanes)
        self.series = (math.prod(self.lengths),) if lanes else ()
        self.emitted = Layout(emitted, lanes, self)
        self.state = Layout([state.before for state in step.states], lanes, self)
        self.noise = Layout(list(step.noise.values()), lanes, self)
        self.start_noise = Layout(step.start_noise, lanes, self)

    def over_steps(self, function: Callable[..., Any], *stacks: Any) -> Any:
        """Map a function that gives vectors over the steps, whose axis comes after the series'."""
        length = self.step.timeline.length
        return jax.vmap(function, out_axes=len(self.series), axis_size=length)(*stacks)

    def _rows(self, known: dict[Value, Array]) -> list[Array]:
        rows, as_steps = self.step.rows, self.step.timeline.as_steps
        wholes = evaluate([row.whole for row in rows], known)
        return [as_steps(x, row.window, "edge") for x, row in zip(wholes, rows, strict=True)]

    def _affine(
        self, known: Arrays, sources: Sequence[Layout], targets: Sequence[Value]
    ) -> Callable[..., list[Array]]:
        """Some values, as a function of a vector for each of the sources."""
        noisy = self.step.graph.downstream(value for each in sources for value in each.values)
        nodes = ancestors(filter(noisy.__contains__, targets), through=lambda n: _among(n, noisy))
        reads = [v for v in [*(v for n in nodes for v in n.inputs), *targets] if v not in noisy]
        # Computed ahead of `primal`, parameters keep the derivatives that the user gave them.
        fixed = dict(zip(reads, evaluate(reads, dict(known)), strict=True))

        def function(*vectors: Array) -> list[Array]:
            env = dict(fixed)
            for layout, vector in zip(sources, vectors, strict=True):
                env |= layout.split(vector)
            return list(map(jnp.asarray, evaluate(targets, env)))

        return primal(function)

    def _zeros(self, layout: Layout) -> Array:
        return jnp.zeros(layout.size, self.dtype)

    def _linearised(self, function: Callable[..., Array], *sources: Layout) -> list[Array]:
        """A function's value at zero, and its matrix for each argument."""
        zeros = list(map(self._zeros, sources))
        offset = function(*zeros)
        return [offset] + [
            jax.jacfwd(function, place)(*zeros)
            if len(zero)
            else jnp.zeros((*offset.shape, 0), self.dtype)
            for place, zero in enumerate(zeros)
        ]

    def model(self, parameters: Arrays) -> Model:
        """The model of each series. Whatever is the same at every step has no axis for them."""
        step, known, count = self.step, dict(parameters), len(self.emitted.values)
        starts = self._affine(known, [self.start_noise], [state.start for state in step.states])
        start = self._linearised(lambda u: self.state.join(starts(u)), self.start_noise)

        def at_one_step(*rows: Array) -> list[Array]:
            own = known | {row.own: x for row, x in zip(step.rows, rows, strict=True)}
            targets = [*self.emitted.values, *(state.after for state in step.states)]
            function = self._affine(own, [self.state, self.noise], targets)

            def joint(state: Array, noise: Array) -> Array:
                arrays = function(state, noise)
                parts = self.emitted.join(arrays[:count]), self.state.join(arrays[count:])
                return jnp.concatenate(parts, -1)

            return self._linearised(joint, self.state, self.noise)

        rows = self._rows(known)
        graph = Graph.of(jax.make_jaxpr(at_one_step)(*(row.own.aval for row in step.rows)))
        changing, fixed = graph.downstream(graph.inputs), dict[Value, Array]()
        arrays = {v: evaluate([v], fixed)[0] for v in graph.outputs if v not in changing}
        if wanted := [value for value in graph.outputs if value in changing]:

            def changed(*own: Array) -> list[Array]:
                return evaluate(wanted, fixed | dict(zip(graph.inputs, own, strict=True)))

            arrays.update(zip(wanted, self.over_steps(changed, *rows), strict=True))
        return Model(*start, *(jnp.asarray(arrays[value]) for value in graph.outputs))

    def values(
        self, parameters: Arrays, wanted: Sequence[Value], start: Array, states: Array, noise: Array
    ) -> list[Array]:
        """Some values of the timeline's graph, from the start's noise and each step's vectors."""
        step, known, axis = self.step, dict(parameters), len(self.series)
        timed = [value for value in wanted if value in step.parts]
        others = [value for value in wanted if value not in step.parts]

        def at_one_step(rows: list[Array], *vectors: Array) -> list[Array]:
            own = known | {row.own: x for row, x in zip(step.rows, rows, strict=True)}
            parts = [step.parts[value] for value in timed]
            return self._affine(own, [self.state, self.noise], parts)(*vectors)

        stacks = jax.vmap(at_one_step, (0, axis, axis))(self._rows(known), states, noise)
        found = dict(zip(timed, map(step.timeline.from_steps, stacks, timed), strict=True))
        found.update(
            zip(others, self._affine(known, [self.start_noise], others)(start), strict=True)
        )
        return [found[value] for value in wanted]


def _among(node: Node, values: set[Value]) -> Iterator[Value]:
    return filter(values.__contains__, node.inputs)


def _lanes(step: Step, emitted: Sequence[Value]) -> Iterator[Lanes]:
    """Each way to give every noisy value an axis, such that no node mixes entries along it."""
    noisy = step.graph.downstream(step.graph.inputs)
    nodes = [node for node in step.graph.nodes if not noisy.isdisjoint(node.inputs)]
    by_operand = {
        (node, place): list(plain_links(node, place))
        for node in nodes
        for place, value in enumerate(node.inputs)
        if value in noisy
    }
    carried = [
        Link(state.before, axis, value, axis)
        for state in step.states
        for value in noisy.intersection([state.start, state.after])
        for axis in range(len(value.shape))
    ]
    links = Links([*carried, *(link for own in by_operand.values() for link in own)])
    values = [*emitted, *step.graph.inputs, *(value for node in nodes for value in node.outputs)]
    taken = set[tuple[Value, int]]()

    def stays_apart(lanes: Lanes) -> bool:
        return all(
            any(lanes.get(link.source) == link.source_axis for link in own)
            for (node, place), own in by_operand.items()
            if node.inputs[place] in lanes or node.outputs[0] in lanes
        )

    def lanes_through(value: Value, axes: Sequence[int]) -> Lanes | None:
        for axis in (axis for axis in axes if (value, axis) not in taken):
            lanes = {v: window.axis for v, window in (links.spread(value, axis) or {}).items()}
            if lanes and stays_apart(lanes):
                return lanes
        return None

    for first, length in enumerate(emitted[0].shape):
        lanes = lanes_through(emitted[0], [first]) if length > 1 else None
        # Parts of the model that never meet have lanes of their own, and any pairing will do.
        while lanes and (apart := next((v for v in values if v not in lanes), None)):
            more = lanes_through(apart, np.flatnonzero(np.equal(apart.shape, length)).tolist())
            lanes = more and lanes | more
        if lanes and set(emitted) <= noisy:
            taken.update(lanes.items())
            yield lanes
