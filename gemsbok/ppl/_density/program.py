"""The density of a whole program: trace it, check its keys, and find its law."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import fission_scans
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import (
    Skeleton,
    Traced,
    all_eqns,
    discharged,
    is_inexact,
    own_settings,
    trace,
    under_users_settings,
    without_dead_code,
)
from gemsbok.effects._internal import activating, active_handlers, effect_p
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.control import CONTROL_FLOW
from gemsbok.ppl._density.derive import Approximated, Deriver, approximating
from gemsbok.ppl._density.draws.find_draws import replay
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.keys import check_keys, default_key_type
from gemsbok.ppl._density.law import Law, Subgraph, typed
from gemsbok.ppl._density.observation import Mask, Observation, coarsest
from gemsbok.ppl._density.recovery import Known, merged
from gemsbok.ppl._density.rounding import Slack, rounding
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._sites.draws import DERIVING, Draw, current_tolerance

T = TypeVar("T")

_MOST_UNROLLED = 32


@own_settings()
def trace_program(program: Callable[[Array], object], key: Array | None = None) -> Traced:
    """Trace a function of a key, with its draws left whole."""
    key_type = default_key_type() if key is None else jax.typeof(key)
    program = under_users_settings(program)
    with activating(active_handlers() | DERIVING):
        if current_tolerance() is None:
            return trace(program, key_type)
        return trace(lambda key: with_draws_marked(partial(program, key)), key_type)


def with_draws_marked(function: Callable[[], T]) -> T:
    """Call a function so that its calls of jax.random become draws now, with the tolerance."""
    skeletons = []

    def arrays() -> list[Array]:
        leaves, skeleton = Skeleton.partition(function(), lambda x: isinstance(x, jax.Array))
        skeletons.append(skeleton)
        return leaves

    results = replay(jax.make_jaxpr(arrays)())
    return skeletons[0].combine(results)


def replayed(jaxpr: ClosedJaxpr, unroll: int = 0) -> ClosedJaxpr:
    """The program with each sampler as one draw, and scans of up to `unroll` steps written out."""
    with activating(DERIVING):
        whole = jax.make_jaxpr(partial(replay, jaxpr, unroll=unroll))(*jaxpr.in_avals)
        return without_dead_code(whole)


@dataclass(frozen=True)
class Density:
    """The density of a flat list of outputs: `Density.of(jaxpr).score(values)`.

    Attributes:
        laws: One law for all the outputs that are scored, or one for each independent group.
        places: For each law, the places of its outputs among those.
        seen: For each output, a mask of the entries that are given. The others are left out.
    """

    body: Body
    laws: Sequence[Law]
    places: Sequence[Sequence[int]]
    seen: Sequence[Mask]

    @classmethod
    @own_settings()
    def of(
        cls,
        jaxpr: ClosedJaxpr,
        *,
        may_be_fixed: bool = False,
        seen: Sequence[Mask] | None = None,
        in_groups: bool = False,
        may_unroll: bool = True,
        approximated: Approximated = "marked",
    ) -> "Density":
        """From a jaxpr made by `trace_program`, whose constants may be tracers.

        `seen` has a NumPy mask, or None, for each of the first outputs. Any further outputs aren't
        scored, and `recover` draws them. Quadrature is a last resort, for the `approximated` draws.
        With "all", which only asks whether it would help, the exact ways aren't tried first.
        """
        jaxpr, count = discharged(jaxpr, NoDensityError), len(jaxpr.out_avals)
        masks = [None] * count if seen is None else list(map(coarsest, seen))
        is_wanted = None if len(masks) == count else [i < len(masks) for i in range(count)]

        def attempt(split_draws: bool, unroll: int) -> "Density":
            whole = replayed(jaxpr, unroll) if unroll else rolled
            body = Body.of(whole, [0], CONTROL_FLOW, split_draws, is_wanted)
            subgraph = body.subgraph(body.outputs)
            gaps = {v: m for v, m in zip(body.outputs, masks, strict=True) if m is not None}
            deriver = Deriver(RULES, may_be_fixed, seen=gaps)
            if not in_groups:
                return cls(body, [deriver.derive(subgraph)], [range(len(masks))], masks)
            groups = _independent_groups(subgraph)
            parts = (subgraph.behind([body.outputs[i] for i in group]) for group in groups)
            return cls(body, list(map(deriver.derive, parts)), groups, masks)

        # The slower ways in: draws taken apart or moved into a scan, then short scans unrolled.
        ways, refusals = [(False, 0), (True, 0), (True, _MOST_UNROLLED)][: 2 + may_unroll], {}
        with activating(DERIVING):
            rolled = replayed(jaxpr)
            check_keys(rolled, lambda operation: isinstance(operation, Draw))
            if is_wanted and any(eqn.primitive.name == "scan" for eqn in all_eqns(rolled)):
                # Run again from recovered noise, a chaotic scan would drift away from the data.
                ways[:2] = ways[1::-1]
            for way in [] if approximated == "all" else ways:
                try:
                    return attempt(*way)
                except NoDensityError as refusal:
                    refusals[way] = refusal
            if approximated == "all" or (approximated and _has_marked_draws(rolled)):
                for way in ways[:2]:
                    try:
                        with approximating(approximated):
                            return attempt(*way)
                    except NoDensityError as refusal:
                        refusals[way] = refusal  # what quadrature mends is no longer the cause
        raise NoDensityError(*refusals[False, 0].args) from None

    @property
    def law(self) -> Law:
        (law,) = self.laws
        return law

    def _given(self, values: Sequence[Array]) -> Iterator[tuple[Law, Observation]]:
        for law, places in zip(self.laws, self.places, strict=True):
            ys, slack = [jnp.asarray(values[i]) for i in places], cast(Slack, 0.0)
            for place, (y, output) in enumerate(zip(ys, law.outputs, strict=True)):
                if is_inexact(y) and is_inexact(output) and y.dtype != output.dtype:
                    ys[place] = y.astype(output.dtype)
                    slack = jnp.asarray(rounding(y), output.dtype) / 4 if len(ys) == 1 else 0.0
            yield law, Observation.of(ys, [self.seen[i] for i in places], slack)

    @own_settings()
    def scores(self, values: Sequence[Array]) -> list[Score]:
        """For each law, the score of each of its cells."""
        return [_score(law, given) for law, given in self._given(values)]

    @own_settings()
    def score(self, values: Sequence[Array], keep: Array | None = None) -> Score:
        """The one law's score. Where `keep`, over leading axes, is false, any value will do."""
        if keep is not None:
            whole = Observation(list(map(jnp.asarray, values)), [keep] * len(values))
            values = whole.filled(self.law.support.filler)
        return self.scores(values)[0]

    @own_settings()
    def recover(self, key: Array, values: Sequence[Array]) -> tuple[list[Array], Array]:
        """Draw all the outputs, given the entries that were seen, and say if those are possible.

        The laws recover the draws that the values bear on. The program is then run with those, and
        makes all its other draws afresh.
        """
        founds, is_possible = [], jnp.asarray(True)
        for place, (law, given) in enumerate(self._given(values)):
            given = replace(given, ys=given.filled(law.support.filler))
            found, score = law.recover_and_score(Env({}), jax.random.fold_in(key, place + 1), given)
            each = zip(law.outputs, typed(given.ys, law.outputs), given.seen, strict=True)
            founds += [found, {value: Known(y, seen) for value, y, seen in each}]
            is_possible &= (_by_cell(score, law, given).logp > -np.inf).all()
        return self.body.rerun([jax.random.fold_in(key, 0)], merged(*founds)), is_possible


def _has_marked_draws(jaxpr: ClosedJaxpr) -> bool:
    calls = (eqn.params["call"] for eqn in all_eqns(jaxpr) if eqn.primitive is effect_p)
    return any(isinstance(c.operation, Draw) and c.operation.source.tolerance for c in calls)


def _score(law: Law, given: Observation) -> Score:
    return _by_cell(fission_scans(lambda: law.score_seen(Env({}), given)), law, given)


def _by_cell(score: Score, law: Law, given: Observation) -> Score:
    """The score with an entry for each cell, which is NaN if the cell's value is."""
    cells = law.cells if given.ys else ()
    logp = jnp.broadcast_to(score.logp, cells)
    for y in filter(is_inexact, given.filled(0)):
        logp = jnp.where(jnp.isnan(y).any(tuple(range(len(cells), y.ndim))), np.nan, logp)
    return replace(score, logp=logp)


def _independent_groups(subgraph: Subgraph) -> list[list[int]]:
    """The places of the outputs, in groups that share no draw."""
    groups: list[tuple[set[Law], list[int]]] = []
    for place, output in enumerate(subgraph.outputs):
        laws, places = set(subgraph.behind([output]).laws), [place]
        for group in [group for group in groups if not laws.isdisjoint(group[0])]:
            groups.remove(group)
            laws, places = laws | group[0], group[1] + places
        groups.append((laws, sorted(places)))
    return [places for _, places in groups]
