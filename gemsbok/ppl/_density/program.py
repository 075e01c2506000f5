"""The density of a whole program: trace it, check its keys, and find its law."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from gemsbok._analysis import fission_scans
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import (
    Traced,
    discharged,
    is_inexact,
    own_settings,
    select,
    trace,
    under_users_settings,
    without_dead_code,
)
from gemsbok.effects._internal import activating, active_handlers
from gemsbok.ppl._density.body import Body
from gemsbok.ppl._density.control import CONTROL_FLOW
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.draws.find_draws import replay
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.keys import KeyReuse, check_keys, default_key_type
from gemsbok.ppl._density.law import Law
from gemsbok.ppl._density.rounding import Slack, rounding
from gemsbok.ppl._density.rules import RULES
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._sites.draws import DERIVING, Draw

_MOST_UNROLLED = 32


@own_settings()
def trace_program(program: Callable[[Array], object], key: Array | None = None) -> Traced:
    """Trace a function of a key, with its draws left whole."""
    key_type = default_key_type() if key is None else jax.typeof(key)
    with activating(active_handlers() | DERIVING):
        return trace(under_users_settings(program), key_type)


def replayed(jaxpr: ClosedJaxpr, unroll: int = 0) -> ClosedJaxpr:
    """The program with each sampler as one draw, and scans of up to `unroll` steps written out."""
    with activating(DERIVING):
        whole = jax.make_jaxpr(partial(replay, jaxpr, unroll=unroll))(*jaxpr.in_avals)
        return without_dead_code(whole)


@dataclass(frozen=True)
class Density:
    """The density of a flat list of outputs: `Density.of(jaxpr).score(values)`."""

    law: Law

    @classmethod
    @own_settings()
    def of(cls, jaxpr: ClosedJaxpr, *, may_be_fixed: bool = False) -> "Density":
        """From a jaxpr made by `trace_program`, whose constants may be tracers."""
        jaxpr = discharged(jaxpr, NoDensityError)

        def attempt(split_draws: bool, unroll: int) -> "Density":
            with activating(DERIVING):
                whole = replayed(jaxpr, unroll)
                if not split_draws:
                    check_keys(whole, lambda operation: isinstance(operation, Draw))
                body = Body.of(whole, [0], CONTROL_FLOW, split_draws)
                return cls(Deriver(RULES, may_be_fixed).derive(body.subgraph(body.graph.outputs)))

        try:
            return attempt(split_draws=False, unroll=0)
        except NoDensityError as refusal:
            # The slower ways in: draws taken apart or moved into a scan, then short scans unrolled.
            for unroll in [] if isinstance(refusal, KeyReuse) else [0, _MOST_UNROLLED]:
                try:
                    return attempt(split_draws=True, unroll=unroll)
                except NoDensityError:
                    continue
            raise NoDensityError(*refusal.args) from None

    @own_settings()
    def score(self, values: Sequence[Array], keep: Array | None = None) -> Score:
        """The score of each cell. Where `keep`, over leading axes, is false, any value will do."""
        values = list(map(jnp.asarray, values))
        if keep is not None:
            filler = np.asarray(self.law.support.filler)
            values = [select(keep, y, filler.astype(y.dtype)) for y in values]
        slack: Slack = 0.0
        for place, (y, output) in enumerate(zip(values, self.law.outputs, strict=True)):
            if is_inexact(y) and is_inexact(output) and y.dtype != output.dtype:
                values[place] = y.astype(output.dtype)
                slack = jnp.asarray(rounding(y), output.dtype) / 4 if len(values) == 1 else 0.0
        score = fission_scans(lambda: self.law.score(Env({}), values, slack))
        cells = self.law.shape[: self.law.cell_ndims] if values else ()
        logp = jnp.broadcast_to(score.logp, cells)
        for y in filter(is_inexact, values):
            logp = jnp.where(jnp.isnan(y).any(tuple(range(len(cells), y.ndim))), np.nan, logp)
        return replace(score, logp=logp)
