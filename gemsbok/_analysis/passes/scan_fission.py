"""Leave in a scan only what one step needs from the last, and do the rest for all steps at once.

Once its values are observed, a time series often has no recurrence left at all. A carry that only
holds the last few of some values is none either, and `Lags` builds it without a loop.
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive

from gemsbok._analysis.elements.movement import is_relabel, move, numbered
from gemsbok._analysis.limits import MOST_LAG_SLICES, MOST_LAGGED_ELEMENTS, MOST_STACKED_ELEMENTS
from gemsbok._analysis.primitives.table import moved_operands, primitive_info
from gemsbok._analysis.static_info import StaticInfo
from gemsbok._jaxpr import (
    EFFECT,
    KEYLESS_SAMPLERS,
    Graph,
    Scan,
    Value,
    ancestors,
    bind,
    bodies,
    evaluate,
    holds_refs,
    intercept,
    is_on_mesh,
    run,
)

T = TypeVar("T")

# vmap runs every branch, undoes a checkpoint's saving, or can't be trusted with these.
_STEP_BY_STEP = {"cond", "while", "remat2", "pure_callback", "ffi_call", "shard_map"}
_STEP_BY_STEP |= {EFFECT, "custom_vmap_call", *KEYLESS_SAMPLERS}
# A backward rule need not be linear, as clipping isn't, so it must see each step's cotangent.
_STEP_BY_STEP |= {"custom_vjp_call"}


def fission_scans(function: Callable[[], T]) -> T:
    """Call a function, and take apart each scan that it runs."""

    def on_primitive(primitive: Primitive, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if primitive.name == "scan":
            scan = Scan.of(params)
            if _can_be_mapped(scan.body) and _fits(scan, graph := Graph.of(scan.body)):
                try:
                    return jax.jit(lambda args: _Steps(scan, graph, args).results())(args)
                except NotImplementedError:  # some primitive has no batching rule
                    pass
        return bind(primitive, args, params)

    return intercept(function, on_primitive, lambda jaxpr, args: run(jaxpr, *args))


def _can_be_mapped(body: ClosedJaxpr) -> bool:
    if body.effects or holds_refs(body) or any(map(is_on_mesh, body.in_avals)):
        return False
    return all(
        eqn.primitive.name not in _STEP_BY_STEP and all(map(_can_be_mapped, bodies(eqn.params)))
        for eqn in body.eqns
    )


def _fits(scan: Scan, graph: Graph) -> bool:
    """Whether the values for all steps are small, or not much larger than the scan's own."""
    _, carry, xs = scan.split_inputs(graph.inputs)
    changing = graph.downstream([*carry, *xs])
    nodes = [node for node in graph.nodes if not changing.isdisjoint(node.inputs)]
    eqns = [eqn for node in nodes for body in bodies(node.params) for eqn in body.eqns]
    inner = [getattr(var.aval, "size", 0) for eqn in eqns for var in eqn.outvars]
    largest = max([*(value.size for value in changing), *inner], default=0)
    own = sum(value.size for value in [*xs, *scan.split_outputs(graph.outputs)[1]])
    is_small = scan.length * largest <= MOST_STACKED_ELEMENTS
    return scan.length > 1 and (is_small or largest <= 16 * own)


class _Steps:
    """The values inside a scan. `rows` holds those that are known for every step, as they ran."""

    def __init__(self, scan: Scan, graph: Graph, args: Sequence[Any]) -> None:
        self.scan, self.graph = scan, graph
        consts, carry, xs = scan.split_inputs(list(zip(graph.inputs, args, strict=True)))
        self.fixed, self.start = dict(consts), dict(carry)
        self.rows = {value: self._in_order(x) for value, x in xs}
        following, self.ys = scan.split_outputs(graph.outputs)
        self.next = dict(zip(self.start, following, strict=True))

    def results(self) -> list[Any]:
        pending = list(self.next)
        while known := next(filter(lambda old: self._unroll(old, pending), pending), None):
            pending.remove(known)
        finals = self._loop(pending) if pending else {}
        last = self.fixed | {value: rows[-1] for value, rows in self.rows.items()}
        finals |= {x: evaluate([new], last)[0] for x, new in self.next.items() if x not in finals}
        return [*map(finals.get, self.next), *map(self._in_order, self._each_step(self.ys))]

    def _in_order(self, rows: Array) -> Any:
        return rows[::-1] if self.scan.reverse else rows

    def _each_step(self, values: Sequence[Value]) -> list[Any]:
        def one_step(*row: Array) -> list[Any]:
            return evaluate(values, self.fixed | dict(zip(self.rows, row, strict=True)))

        if not self.rows:
            return jax.vmap(lambda _: one_step())(jnp.zeros(self.scan.length))
        return jax.vmap(one_step)(*self.rows.values())

    def _unroll(self, old: Value, pending: list[Value]) -> bool:
        """Compute a carry for all steps at once, if it depends only on the last few steps."""
        new, recurrent = self.next[old], self.graph.downstream(pending)
        if new not in recurrent:
            (rows,) = self._each_step([new])
            self.rows[old] = jnp.concatenate([self.start[old][None], rows[:-1]])
        elif lags := Lags.of(old, new, recurrent):
            self.rows[old] = lags.at_each_step(self.start[old], self._each_step(lags.fresh))
        return old in self.rows

    def _loop(self, carry: list[Value]) -> dict[Value, Any]:
        """Run the recurrence alone, and keep for every step what the rest reads of it."""
        recurrent, following = self.graph.downstream(carry), [self.next[old] for old in carry]
        nodes = {n for n in ancestors(following, self.rows) if not recurrent.isdisjoint(n.inputs)}
        inside = {*carry, *(value for node in nodes for value in node.outputs)}
        reads = [v for node in self.graph.nodes if node in nodes for v in node.inputs] + following
        changing = self.graph.downstream(self.rows) - inside
        xs = [value for value in dict.fromkeys(reads) if value in changing]
        later = [*self.ys, *(new for old, new in self.next.items() if old not in carry)]
        wanted = [v for node in ancestors(later, inside) for v in node.inputs] + later
        kept = [value for value in dict.fromkeys(wanted) if value in inside]

        def step(state: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            env = self.fixed | dict(zip([*carry, *xs], [*state, *row], strict=True))
            return evaluate(following, env), evaluate(kept, env)

        start = [self.start[old] for old in carry]
        finals, rows = replace(self.scan, reverse=False).loop(step, start, self._each_step(xs))
        self.rows.update(zip(kept, rows, strict=True))
        return dict(zip(carry, finals, strict=True))


@dataclass(frozen=True)
class Lags:
    """Element i of the carry is what element `origins[i]` of `fresh` was, `ages[i]` steps ago."""

    fresh: list[Value]  # counted through, as if ravelled and joined
    origins: np.ndarray
    ages: np.ndarray

    @classmethod
    def of(cls, old: Value, new: Value, recurrent: Container[Value]) -> "Lags | None":
        """`recurrent` holds whatever depends on a carry that isn't known for every step."""
        if new not in recurrent or not 0 < old.size <= MOST_LAGGED_ELEMENTS:
            return None
        fresh: list[Value] = []
        if (sources := _sources(old, new, recurrent, fresh)) is None:
            return None
        if sources.min() < 0 or len(np.unique(sources)) < old.size:
            return None
        origins, ages = sources.copy(), np.ones(old.size, int)
        for _ in range(MOST_LAG_SLICES):
            if not (is_old := origins < old.size).any():
                lags = cls(fresh, origins - old.size, ages)
                return lags if len(lags._runs()) <= MOST_LAG_SLICES else None
            origins[is_old], ages[is_old] = sources[origins[is_old]], ages[is_old] + 1
        return None  # some element stays in the carry for ever

    def at_each_step(self, start: Array, fresh: Sequence[Any]) -> Any:
        """The carry before each step, from its first value and the fresh values of every step."""
        length, oldest = len(fresh[0]), int(self.ages.max())
        table = jnp.concatenate([x.reshape(length, -1) for x in fresh], 1)
        earlier = np.zeros((oldest, table.shape[1]), int)
        earlier[oldest - self.ages, self.origins] = np.arange(start.size)
        table = jnp.concatenate([start.ravel()[earlier], table])
        parts = [
            table[oldest - age : oldest - age + length, first : first + count]
            for age, first, count in self._runs()
        ]
        return jnp.concatenate(parts, 1).reshape(length, *start.shape)

    def _runs(self) -> list[tuple[int, int, int]]:
        """The age, first origin and count of each stretch of elements that is one slice."""
        cuts = np.flatnonzero((np.diff(self.ages) != 0) | (np.diff(self.origins) != 1)) + 1
        return [
            (int(self.ages[start]), int(self.origins[start]), int(stop - start))
            for start, stop in itertools.pairwise([0, *cuts, len(self.ages)])
        ]


def _sources(
    old: Value, new: Value, recurrent: Container[Value], fresh: list[Value]
) -> np.ndarray | None:
    """Where each new element is copied from, counting through `old` and then `fresh`, or None."""
    labels, facts = {old: numbered(old)}, StaticInfo()

    def label(value: Value) -> np.ndarray | None:
        if value not in labels and value not in recurrent and value.size <= MOST_LAGGED_ELEMENTS:
            labels[value] = numbered(value, old.size + sum(each.size for each in fresh))
            fresh.append(value)
        return labels.get(value)

    for node in ancestors([new], through=lambda n: filter(recurrent.__contains__, n.inputs)):
        moved = range(1) if is_relabel(node) else moved_operands(node)
        is_barrier = primitive_info(node).moves == "barrier"
        if not moved or is_barrier or node.params.get("fill_value") is not None:
            return None
        arrays = []
        for i, x in enumerate(node.inputs):
            if (array := label(x) if i in moved else facts.static(x)) is None:
                return None
            arrays.append(np.broadcast_to(array, x.shape))
        results = arrays if is_relabel(node) else move(node, arrays)
        labels.update(zip(node.outputs, results, strict=True))
    return labels[new].ravel() if new in labels else None
