"""Check the assumptions under which a joint density is the product of its sites' terms."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax import Array

from gemsbok._jaxpr import KEYLESS_SAMPLERS, NEEDS_VALUES, Location, PyTree, trace, used_inputs
from gemsbok.effects._internal import ActiveHandlers, HandlerResult, Operation, Request, activating
from gemsbok.ppl._density.keys import check_keys, check_repeatable, default_key_type
from gemsbok.ppl._handlers.score import Record, Scorer, ScoringRun
from gemsbok.ppl._sites.handler import paths_of
from gemsbok.ppl._sites.operations import RandomSite, Site


@dataclass(frozen=True, eq=False, kw_only=True)
class _KeyUse(Operation):
    """Marks where a site would have used its key."""

    site: Site

    def __str__(self) -> str:
        return str(self.site)

    def describe(self) -> str:
        return self.site.describe()


@dataclass(frozen=True)
class _KeyMarker(Scorer):
    """Substitutes values as the scorer does, but marks keys and scores nothing."""

    def apply(self, request: Request[Site]) -> HandlerResult:
        if isinstance(site := request.operation, RandomSite):
            use = _KeyUse(location=Location.here(), kind=_KeyUse, out_types=(), site=site)
            request.perform_instead(use, request.operands[:1], [])
        return super().apply(request)

    def score(
        self, site: RandomSite, params: Sequence[Array], read: PyTree, weight: Array | None
    ) -> Record:
        return Record(read, jax.numpy.zeros(()))


def has_hidden_draws(
    model: Callable[[Array], PyTree], values: Mapping[Hashable, PyTree], scored: ScoringRun
) -> bool:
    """Whether draws without a name bear on the sites' terms. A key used twice is refused."""
    key = default_key_type()
    unnamed = [each for each in scored.done.seen if not isinstance(each, Site)]

    def total(handler: Scorer, key: Array) -> Array:
        run = ScoringRun(handler, values)
        run.call(lambda: model(key))
        return run.total()

    try:
        with activating(ActiveHandlers(frozenset([_KeyUse]))):
            marked = trace(lambda key: total(_KeyMarker(paths_of(values)), key), key)
        check_keys(
            marked.jaxpr, lambda operation: isinstance(operation, _KeyUse), every_key_is_random=True
        )
        if not unnamed:
            return False
        density = trace(lambda key: total(Scorer(paths_of(values)), key), key).jaxpr
        check_repeatable(density, KEYLESS_SAMPLERS)
        return used_inputs(density, [True])[0]
    except NEEDS_VALUES as error:
        if unnamed:
            raise NotImplementedError(
                "The program has draws without a name, and Python control flow on arrays, so it "
                "can't be traced to see whether they matter. Name the draws, or use lax.cond."
            ) from error
        return False
