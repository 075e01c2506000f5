"""Charts for sites, whether they are given as distributions or as simulators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gemsbok.effects._call import Call
from gemsbok.effects._handler import Handler, Layout, Outcome, Shards, Slot, Written
from gemsbok.effects._interpreter import Run
from gemsbok.effects._operation import Interest
from gemsbok.effects._summary import Summary
from gemsbok.effects._writes import finished
from gemsbok.infer._charts import Chart, NoChartError, box, chart_of, scored
from gemsbok.inverse import inverse
from gemsbok.ppl._draw import DistributionSource, Draw
from gemsbok.ppl._families import support_of
from gemsbok.ppl._support import Measure, Support
from gemsbok.ppl._tfp import tfd


def support_for(source: Any, params: Sequence[Any]) -> Support:
    if isinstance(source, DistributionSource):
        return support_of(source.distribution(params))
    return source.support(params)


def chart_for(source: Any, params: Sequence[Any]) -> Chart:
    """A chart whose values are lists of arrays, as a site's are."""
    if not isinstance(source, DistributionSource):
        try:
            return noise_chart(source, params)
        except NoChartError:
            pass
    if len(source.out_types) != 1:
        raise NoChartError("its value is several arrays. Give each a site of its own")
    (aval,) = source.out_types
    is_smooth = False
    if isinstance(source, DistributionSource):
        d = source.distribution(params)
        chart = chart_of(d, aval.shape)
        is_smooth = getattr(d, "reparameterization_type", None) != tfd.NOT_REPARAMETERIZED
    elif (support := source.support(params)).measure is Measure.CONTINUOUS:
        chart = scored(
            box(support, aval.shape),
            lambda x: source.log_prob([x], params),
            lambda key: source.sample(key, params)[0],
        )
    else:
        raise NoChartError(
            "it has point masses and draws a discrete value. Give its draws sites of their own"
        )

    def place(u: Any) -> tuple[Any, Any]:
        value, density = chart.place(u.astype(aval.dtype))
        return [value], density

    return Chart(chart.shape, place, lambda values: chart.locate(values[0]), chart.draw, is_smooth)


def noise_chart(source: Any, params: Sequence[Any]) -> Chart:
    """A simulator's coordinates are those of its draws, so it needs no inverse and no density."""
    sizes = []

    def measure(key: Any) -> None:
        run = _NoiseRun(None)
        run.call(lambda: source.sample(key, params))
        sizes.append(run.used)

    jax.eval_shape(lambda: measure(jax.random.key(0)))

    def place(u: Any) -> tuple[Any, Any]:
        run = _NoiseRun(u)
        values = run.call(lambda: source.sample(jax.random.key(0), params))
        terms = [jnp.sum(term) + pseudo_prior(free, ran) for term, ran, free in run.entries()]
        return list(values), sum(terms, jnp.zeros(()))

    def draw(key: Any) -> Any:
        key, other = jax.random.split(key)
        run = _NoiseRun(jax.random.normal(other, (sizes[0],)), draws=True)
        run.call(lambda: source.sample(key, params))
        return jnp.concatenate([jnp.zeros(0), *(free.ravel() for _, _, free in run.entries())])

    def locate(values: Any) -> Any:
        return inverse(lambda u: place(u)[0], jnp.zeros(sizes[0]))(list(values))

    return Chart((sizes[0],), place, locate, draw, is_reparameterised=True)


def pseudo_prior(free: Any, ran: Any) -> Any:
    """A standard normal density for the coordinates of draws in a branch that wasn't taken."""
    if ran is None:
        return 0.0
    terms = jax.scipy.stats.norm.logpdf(free).sum(tuple(range(ran.ndim, free.ndim)))
    return jnp.sum(jnp.where(ran, 0, terms))


def _draw_chart(draw: Any, operands: Sequence[Any]) -> Chart:
    return chart_for(draw.source, operands[1:])


@dataclass(frozen=True)
class _NoisePlacer(Handler):
    draws: bool  # take the coordinates from the key, and not from what is read

    @property
    def interest(self) -> Interest:
        return Interest(frozenset([Draw]), frozenset([Draw]))

    def slot(self, operation: Any) -> Slot:
        return Slot(operation, Layout.APPEND)

    def apply(
        self, call: Call, operands: Sequence[Any], state: Any, read: Any, shards: Shards | None
    ) -> Outcome:
        def one_lane(*inputs: Any) -> Any:
            chart = _draw_chart(call.operation, inputs[:-1])
            free = chart.draw(inputs[0]) if self.draws else inputs[-1]
            values, term = chart.place(free)
            return values, (term.astype(float), jnp.ones((), bool), free.astype(float))

        own, live = call.split(operands)
        values, entry = call.vmap(one_lane, 1)(*own, read)
        return Outcome(values, written=Written(entry, live, jax.tree.map(jnp.zeros_like, entry)))

    def advice(self, problem: str, operation: Any) -> str:
        return "A latent simulator needs a fixed number of draws: use lax.scan."


class _NoiseRun(Run):
    """Hands each draw the next stretch of one vector."""

    def __init__(self, vector: Any, draws: bool = False) -> None:
        super().__init__(_NoisePlacer(draws))
        self.vector, self.used = vector, 0
        self.given: list[tuple[Any, int, Any]] = []

    def read(self, name: Any, summary: Summary) -> Any:
        use = summary.uses[name]
        call = use.call
        zeros = call.vmap(lambda *lane: jnp.zeros(_draw_chart(name, lane).shape))
        lanes = jax.eval_shape(zeros, *call.split(call.in_types)[0]).shape
        shape = (use.count, *use.axes, *lanes[len(call.lanes) :])
        start, self.used = self.used, self.used + math.prod(shape)
        part = jnp.zeros(shape) if self.vector is None else self.vector[start : self.used]
        self.given.append((name, self.done.uses[name].count - use.count, part.reshape(shape)))
        return part.reshape(shape)

    def entries(self) -> list[tuple[Any, Any, Any]]:
        """For each stretch in order: its terms, where it ran, and its coordinates."""
        entries = []
        for name, first, given in self.given:
            term, ran, free = (x[first : first + len(given)] for x in finished(self.writes[name]))
            if self.writes[name].ran is None:
                entries.append((term, None, free))
            else:
                spread = ran.reshape(ran.shape + (1,) * (free.ndim - ran.ndim))
                entries.append((term, ran, jnp.where(spread, free, given)))
        return entries
