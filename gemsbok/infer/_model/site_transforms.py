"""Charts for sites, whether they are given as distributions or as simulators."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import (
    ActiveHandlers,
    Handler,
    HandlerResult,
    HandlerRun,
    Operation,
    Request,
    Slot,
    SlotLayout,
    Summary,
    Written,
    finished,
)
from gemsbok.infer._model.support_maps import box
from gemsbok.infer._model.transforms import Chart, NoChartError, chart_of, scored
from gemsbok.inverse import inverse
from gemsbok.ppl._internal import (
    DistributionSource,
    Draw,
    Measure,
    SimulatorSource,
    Source,
    Support,
    support_of,
    tfd,
)


def support_for(source: Source, params: Sequence[jax.Array]) -> Support:
    if isinstance(source, DistributionSource):
        return support_of(source.distribution(params))
    return cast(SimulatorSource, source).support(params)


def chart_for(source: Source, params: Sequence[jax.Array], turn: jax.Array | None = None) -> Chart:
    """A chart whose values are lists of arrays, as a site's are."""
    if not isinstance(source, DistributionSource):
        with suppress(NoChartError):
            return noise_chart(source, params, turn)
    if len(source.out_types) != 1:
        raise NoChartError("its value is several arrays. Give each a site of its own")
    (aval,) = source.out_types
    smooth = False
    if isinstance(source, DistributionSource):
        d = source.distribution(params)
        chart = chart_of(d, aval.shape, turn)
        smooth = getattr(d, "reparameterization_type", None) != tfd.NOT_REPARAMETERIZED
    elif (support := support_for(source, params)).measure is Measure.CONTINUOUS:
        chart = scored(
            box(support, aval.shape, turn),
            lambda x: source.log_prob([x], params),
            lambda key: source.sample(key, params)[0],
        )
        chart = replace(chart, is_loose=support.shape is not None)
    else:
        raise NoChartError(
            "it has point masses and draws a discrete value. Give its draws sites of their own"
        )

    def constrain(u: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        value, density = chart.constrain(u.astype(aval.dtype))
        return [value], density

    def unconstrain(values: Sequence[jax.Array]) -> jax.Array:
        return chart.unconstrain(values[0])

    return replace(chart, constrain=constrain, unconstrain=unconstrain, is_reparameterised=smooth)


def noise_chart(source: Source, params: Sequence[jax.Array], turn: jax.Array | None) -> Chart:
    """A simulator's coordinates are those of its draws, so it needs no inverse and no density."""
    blank = _NoiseRun(None, None)
    jax.eval_shape(lambda: blank.call(lambda: source.sample(jax.random.key(0), params)))
    size = blank.used

    def constrain(u: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        run = _NoiseRun(u, turn)
        values = run.call(lambda: source.sample(jax.random.key(0), params))
        terms = [jnp.sum(term) + pseudo_prior(free, ran) for term, ran, free in run.entries()]
        return list(values), sum(terms, jnp.zeros(()))

    def draw(key: jax.Array) -> jax.Array:
        key, other = jax.random.split(key)
        run = _NoiseRun(jax.random.normal(other, (size,)), turn, draws=True)
        run.call(lambda: source.sample(key, params))
        return jnp.concatenate([jnp.zeros(0), *(each.free.ravel() for each in run.entries())])

    def inner(u: jax.Array) -> list[jax.Array]:
        values = _NoiseRun(u, turn).call(lambda: source.sample_all(jax.random.key(0), params))
        return values[len(source.out_types) :]

    def unconstrain(values: Sequence[jax.Array]) -> jax.Array:
        return inverse(lambda u: constrain(u)[0], jnp.zeros(size))(list(values))

    chart = Chart((size,), constrain, unconstrain, draw, is_reparameterised=True, inner=inner)
    return replace(chart, angles=np.concatenate(blank.angles), is_loose=blank.is_loose)


def where_ran(ran: jax.Array | None, free: jax.Array, other: jax.Array) -> jax.Array:
    """A draw's coordinates where it ran, and the others where its branch wasn't taken."""
    if ran is None:
        return free
    return jnp.where(ran.reshape(ran.shape + (1,) * (free.ndim - ran.ndim)), free, other)


def pseudo_prior(free: jax.Array, ran: jax.Array | None) -> jax.Array | float:
    """A standard normal density for the coordinates of draws in a branch that wasn't taken."""
    if ran is None:
        return 0.0
    terms = jax.scipy.stats.norm.logpdf(free).sum(tuple(range(ran.ndim, free.ndim)))
    return jnp.sum(jnp.where(ran, 0, terms))


@dataclass(frozen=True)
class _NoiseHandler(Handler):
    """Gives each draw inside a simulator its value from that draw's own coordinates."""

    draws: bool  # take the coordinates from the key, and not from what is read

    @property
    def interest(self) -> ActiveHandlers:
        return ActiveHandlers(frozenset([Draw]), frozenset([Draw]))

    def slot(self, operation: Operation) -> Slot:
        return Slot(operation, SlotLayout.APPEND)

    def apply(self, request: Request[Draw]) -> HandlerResult:
        def one_lane(*inputs: PyTree) -> PyTree:
            given, turn = inputs[-1]
            chart = chart_for(request.operation.source, inputs[1:-1], turn)
            free = chart.draw(inputs[0]) if self.draws else given
            values, term = chart.constrain(free)
            return values, (term.astype(float), jnp.ones((), bool), free.astype(float))

        values, entry = request.per_lane(one_lane, request.read)
        blank = jax.tree.map(jnp.zeros_like, entry)
        return HandlerResult(values, written=Written(entry, request.live, blank))

    def advice(self, problem: str, operation: Operation) -> str:
        return "A latent simulator needs a fixed number of draws: use lax.scan."


class _Stretch(NamedTuple):
    term: jax.Array
    ran: jax.Array | None  # None if it always runs
    free: jax.Array


class _NoiseRun(HandlerRun):
    """Hands each draw the next stretch of one vector."""

    def __init__(self, vector: jax.Array | None, turn: jax.Array | None, draws: bool = False):
        super().__init__(_NoiseHandler(draws))
        self.vector, self.turn, self.used = vector, turn, 0
        self.angles, self.is_loose = [np.zeros(0, bool)], False
        self.given: list[tuple[Any, int, Any]] = []

    def read(self, name: Any, summary: Summary) -> tuple[jax.Array, jax.Array | None]:
        use = summary.uses[name]
        call, charts = use.call, []
        note = call.vmap(lambda *lane: charts.append(chart_for(name.source, lane[1:])))
        jax.eval_shape(note, *call.split(call.in_types)[0])
        shape = (use.count, *use.axes, *charts[0].shape)
        self.angles.append(np.broadcast_to(charts[0].angles, shape).ravel())
        self.is_loose |= charts[0].is_loose
        start, self.used = self.used, self.used + math.prod(shape)
        part = jnp.zeros(shape) if self.vector is None else self.vector[start : self.used]
        self.given.append((name, self.done.uses[name].count - use.count, part.reshape(shape)))
        turn = None if self.turn is None else self.turn[start : self.used].reshape(shape)
        return part.reshape(shape), turn

    def entries(self) -> list["_Stretch"]:
        """What became of each stretch of the vector, in order."""
        entries: list[_Stretch] = []
        for name, first, given in self.given:
            term, ran, free = (x[first : first + len(given)] for x in finished(self.writes[name]))
            ran = None if self.writes[name].ran is None else ran
            entries.append(_Stretch(term, ran, where_ran(ran, free, given)))
        return entries
