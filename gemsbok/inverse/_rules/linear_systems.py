"""Solve several linear operations together, where none can be undone alone.

Walk back from the stuck results until they are an affine function of just as many unknown
elements. Axes that every operation treats as a batch stay one, so the matrices are small.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok import _analysis
from gemsbok._analysis import MOST_MATRIX_ENTRIES, MOST_UNKNOWNS, InlinedNode, is_real_float
from gemsbok._jaxpr import Node, Value, is_on_mesh, typed_like
from gemsbok.inverse._execution.run import ElementInfo, Execution, InverseResult
from gemsbok.inverse._planning.plan import Parts
from gemsbok.inverse._planning.state import PlannerState
from gemsbok.inverse._rules import matrices
from gemsbok.inverse._rules.affine import AffineDependence, apply_squared, linear_in, passages
from gemsbok.inverse._rules.linear import SINGULAR, singular, triangle


@dataclass(eq=False)
class _System:
    """Linear nodes that together map the unknown elements `sources` to the pending `targets`."""

    terms: dict[Node, AffineDependence] = field(default_factory=dict)
    targets: Parts = field(default_factory=dict)
    sources: Parts = field(default_factory=dict)


def backward(state: PlannerState, stuck: Sequence[Node]) -> None:
    # One result that also holds a nonlinear term mustn't keep the others from being solved.
    sizes = range(len(stuck), 0, -1) if len(stuck) <= 6 else [len(stuck)]
    for seeds in (seeds for size in sizes for seeds in itertools.combinations(stuck, size)):
        if any(_add(state, system) for system in _square_systems(state, seeds)):
            return


def _square_systems(state: PlannerState, seeds: Sequence[Node]) -> Iterator[_System]:
    heap = sorted((-state.order[node], node) for node in seeds)
    queued, owner = set(seeds), dict[Value, _System]()
    while heap:
        _, node = heapq.heappop(heap)
        pending = [y for y in node.outputs if y in state.pending and node in seeds]
        targets = {y: part for y in pending if (part := state.pending[y] - state.facts.zeros(y))}
        wanted = {y: owner[y].sources[y] for y in node.outputs if y in owner}
        wanted |= {y: part | wanted.get(y, part) for y, part in targets.items()}
        if not wanted or (term := linear_in(state, node, wanted)) is None or not term.needs:
            continue
        system = _System({node: term}, targets)
        for other in {owner[v]: None for v in (*node.outputs, *term.needs) if v in owner}:
            system.terms |= other.terms
            system.targets |= other.targets
            system.sources |= other.sources
        for y in node.outputs:
            system.sources.pop(y, None)
            owner.pop(y, None)
        for x, part in term.needs.items():
            system.sources[x] = part | system.sources.get(x, part)
            if x.node is not None and x.node not in queued:
                queued.add(x.node)
                heapq.heappush(heap, (-state.order[x.node], x.node))
        owner.update(dict.fromkeys(system.sources, system))
        sides = system.targets, system.sources
        sizes = [sum(part.size for part in side.values()) for side in sides]
        if sizes[0] == sizes[1] and all(map(is_real_float, (*system.targets, *system.sources))):
            yield system


def _batch_axes(state: PlannerState, system: _System) -> list[tuple[dict[Value, int], bool]]:
    """Each batch axis: its position in every value, and whether one matrix serves all of it."""
    inside = {x for term in system.terms.values() for x in term.needs} | system.targets.keys()
    links = [
        passage
        for node, term in system.terms.items()
        for passage in passages(state, node, term)
        if passage.source in term.needs and passage.target in inside
    ]
    first, found = next(iter(system.targets)), []
    for axis in range(len(first.shape)):
        where, count = {first: axis}, 0
        while len(where) > count:
            count = len(where)
            for x, y, axes, _ in links:
                for a, b in axes.items():
                    if where.get(x) == a or where.get(y) == b:
                        where.setdefault(x, a)
                        where.setdefault(y, b)
        ends = (*system.targets.items(), *system.sources.items())
        if (
            where.keys() == inside
            and all(axes.get(where[x]) == where[y] for x, y, axes, _ in links)
            and all(part.mask.shape[where[value]] == 1 for value, part in ends)
        ):
            found.append((where, not any(where[y] in uneven for _, y, _, uneven in links)))
    return found


class _Vector:
    """Packs chosen elements of several arrays as (*batch, n, columns), and unpacks them."""

    def __init__(self, parts: Parts, axes: list[tuple[dict[Value, int], bool]]) -> None:
        self.parts, self.orders, self.picks = parts, {}, {}
        for value, part in parts.items():
            own, shared = ([w[value] for w, flag in axes if flag is kind] for kind in (False, True))
            rest = [axis for axis in range(len(value.shape)) if axis not in own + shared]
            self.orders[value] = own + rest + shared
            self.batch = tuple(value.shape[axis] for axis in own)
            self.columns = math.prod(value.shape[axis] for axis in shared)
            lengths = [n if axis in rest else 1 for axis, n in enumerate(value.shape)]
            self.picks[value] = np.broadcast_to(part.mask, lengths).ravel()
        self.length = sum(int(pick.sum()) for pick in self.picks.values())
        self.shape = (*self.batch, self.length, self.columns)

    def pack(self, arrays: Sequence[Array]) -> Array:
        rows = []
        for (value, pick), array in zip(self.picks.items(), arrays, strict=True):
            array = array.transpose(self.orders[value])
            array = array.reshape(*self.batch, len(pick), self.columns)
            rows.append(array if pick.all() else array[..., np.flatnonzero(pick), :])
        return jnp.concatenate(rows, -2)

    def unpack(self, vector: ArrayLike) -> list[Array]:
        """Whole arrays, in which the elements that weren't chosen are arbitrary."""
        ends = np.cumsum([pick.sum() for pick in self.picks.values()])[:-1]
        arrays, blocks = [], jnp.split(jnp.broadcast_to(vector, self.shape), ends, -2)
        for (value, pick), rows in zip(self.picks.items(), blocks, strict=True):
            rows = rows if pick.all() else rows[..., np.maximum(np.cumsum(pick) - 1, 0), :]
            order = self.orders[value]
            rows = rows.reshape([value.shape[axis] for axis in order])
            arrays.append(rows.transpose(np.argsort(order).tolist()))
        return arrays


def _add(state: PlannerState, system: _System) -> bool:
    """Add the step that solves a system, unless that is too large or known to be singular.

    The matrix is the Jacobian of the nodes. If its coefficients are static it is found and checked
    now, and otherwise in the step's action.
    """
    nodes = sorted(system.terms, key=state.order.__getitem__)
    ends = *system.targets.items(), *system.sources.items()
    sizes = [(value, part.size, state.known(value).size) for value, part in ends]
    if not state.first_try(frozenset(nodes), frozenset(sizes)):
        return False
    axes = _batch_axes(state, system)
    xs, ys = _Vector(system.sources, axes), _Vector(system.targets, axes)
    if (n := xs.length) > MOST_UNKNOWNS:
        why = f"it needs a dense solve for {n} unknowns, and the limit is {MOST_UNKNOWNS}"
        # A lone operation's own rule has said more.
        if len(nodes) > 1 or nodes[-1] not in state.failures:
            state.fail(nodes[-1], why)
        return False
    if (entries := math.prod(xs.batch) * n * n) > MOST_MATRIX_ENTRIES:
        why = f"its matrices need {entries} entries, and the limit is {MOST_MATRIX_ENTRIES}"
        state.fail(nodes[-1], why, "Invert fewer rows at a time, with jax.lax.map.")
        return False
    dtype = jnp.result_type(*(value.dtype for value in (*xs.parts, *ys.parts)))
    values = (v for node in nodes for v in (*_analysis.sources_of(node), *node.outputs))
    known = {v: state.known(v) for v in values}

    def affine(read: Callable[[Value], ArrayLike], vector: Array, squared: bool = False) -> Array:
        env: dict[Value, Array] = {}

        def define(value: Value, array: Array) -> None:
            array = typed_like(array.astype(value.dtype), value.aval)
            env[value] = jnp.where(known[value].mask, read(value), array) if known[value] else array

        for x, array in zip(xs.parts, xs.unpack(vector), strict=True):
            define(x, array)
        results = {}
        for node in nodes:
            inputs = node.results if isinstance(node, InlinedNode) else node.inputs
            args = [env[x] if x in env else jnp.asarray(read(x)) for x in inputs]
            if not (isinstance(node, InlinedNode) or node.name in _analysis.IDENTITIES):
                term = system.terms[node]
                args = apply_squared(node, term, args) if squared else node.apply(args)
            for y, array in zip(node.outputs, args, strict=True):
                results[y] = array
                define(y, array)
        return ys.pack([results[y].astype(dtype) for y in ys.parts])

    def matrix_of(read: Callable[[Value], ArrayLike], squared: bool = False) -> Array:
        def column(unit: Array) -> Array:
            tangent = jnp.broadcast_to(unit[:, None], xs.shape)
            f = functools.partial(affine, read, squared=squared)
            _, columns = jax.jvp(f, (jnp.zeros_like(tangent),), (tangent,))
            # The columns are all equal, but one can't be sliced from a sharded axis.
            return columns.mean(-1) if is_on_mesh(jax.typeof(columns)) else columns[..., 0]

        return jax.vmap(column, out_axes=-1)(jnp.eye(n, dtype=dtype))

    def with_magnitudes(read: Callable[[Value], ArrayLike]) -> tuple[Array, Array]:
        """The matrix, and for each entry the root sum of squares of the terms that add up to it."""
        matrix = matrix_of(read)
        if any(node.name.endswith("_solve") for node in nodes):  # Its terms can't be told apart.
            return matrix, abs(matrix)
        squares = matrix_of(lambda value: lax.stop_gradient(read(value)), squared=True)
        return matrix, jnp.maximum(abs(matrix), jnp.sqrt(jnp.nan_to_num(abs(squares), posinf=0)))

    static, lower = None, None
    coefficients = {x for term in system.terms.values() for x in term.coefficients}
    on_mesh = any(is_on_mesh(x.aval) for x in xs.parts)
    if all(map(state.facts.is_static, coefficients)) and not on_mesh:

        def constant(x: Value) -> np.ndarray:
            number = state.facts.static(x) if state.facts.is_static(x) else np.zeros((), x.dtype)
            return np.broadcast_to(number, x.shape)

        # Compiled, so that only one column of a long batch is ever computed.
        compiled = jax.jit(lambda: with_magnitudes(constant)).lower().compile()
        static, scales = map(np.asarray, compiled())
        lower = triangle(static == 0)
        if singular(static, lower, dtype) or matrices.cancels(static, scales, lower is not None):
            if len(nodes) > 1 and nodes[-1] not in state.failures:
                state.fail(nodes[-1], "with the operations before it, " + SINGULAR[0], SINGULAR[1])
            return False

    def action(run: Execution) -> None:
        results = ys.pack([run.read(y) for y in ys.parts])
        rhs = results - affine(run.read, jnp.zeros(xs.shape, dtype))
        matrix, magnitudes = with_magnitudes(run.read) if static is None else (static, None)
        info = jax.tree.map(lambda *arrays: ys.pack(arrays), *map(run.full_info, ys.parts))
        if lower is None:
            certain = static is not None
            undone = matrices.solve_dense(matrix, rhs, certain=certain, magnitudes=magnitudes)
            info = matrices.mixed(info)
        else:
            undone = matrices.solve_triangular(matrix, rhs, lower=lower, certain=True)
        fields = [
            [f] * len(xs.parts) if f is True or f is None else xs.unpack(f)
            for f in (*undone, *info)
        ]
        for (x, part), *own in zip(xs.parts.items(), *fields, strict=True):
            own = [f if f is True or f is None else f[part.frame.index] for f in own]
            run.record(x, part, InverseResult(*own[:4]), ElementInfo(*own[4:]))

    text = f"solve {len(nodes)} linear operations as a {n} by {n} system"
    writes, consumes, reads = system.sources.items(), system.targets.items(), known.items()
    step = state.add(nodes[-1], text, action, writes=writes, consumes=consumes, reads=reads)
    step.spreads = lower is None
    return True
