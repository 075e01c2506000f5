"""A simulator as the source of a site."""

from collections.abc import Callable, Hashable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import KEPT, Location, PyTree, Skeleton, Traced
from gemsbok.effects._internal import Arrays, active_handlers
from gemsbok.ppl._density.draws.find_draws import replay
from gemsbok.ppl._density.program import Density, trace_program
from gemsbok.ppl._handlers.intervene import without_names
from gemsbok.ppl._sites.draws import Draw, Source, weighted
from gemsbok.ppl._tfp.support import Support


class SimulatorSource(Source):
    """A traced function of a key. Its params are the tracers that it closed over."""

    label = "simulator"

    def __init__(self, traced: Traced, name: Hashable) -> None:
        self.traced, self.name, self.location = traced, name, Location.here()
        types, self.skeleton = Skeleton.partition(traced.out_types, lambda _: True)
        self.out_types = tuple(aval.update(weak_type=False) for aval in types)

    @classmethod
    def of(
        cls, simulator: Callable[[Array], PyTree], key: Array, name: Hashable
    ) -> tuple["SimulatorSource", list[Array]]:
        traced = trace_program(lambda key: without_names(lambda: simulator(key)), key)
        if KEPT in traced.jaxpr.effects:
            raise NotImplementedError(
                f"The simulator of the site {name!r} at {Location.here()} holds a sow, an "
                "effect or a ppl.sample that a handler outside is waiting for, and a simulator "
                "doesn't run when it is scored. Move that out, or wrap the simulator in ppl.seed."
            )
        return cls(traced.detached(), name), traced.captured

    def sample(self, key: Array, params: Arrays, name: Hashable = None) -> list[Array]:
        if Draw in active_handlers().watched:
            return replay(self.traced.with_captured(params), key)
        return jax.tree.leaves(self.traced(key, captured=params))

    def density(self, params: Arrays) -> Density:
        try:
            return Density.of(self.traced.with_captured(params))
        except NoDensityError as error:
            raise NoDensityError(
                f"The site {self.name!r} at {self.location} has no density. {error}"
            ) from None

    def log_prob(self, values: Arrays, params: Arrays, weight: Array | None = None) -> Array:
        logp = self.density(params).score(values, None if weight is None else weight != 0).logp
        return logp if weight is None else weighted(logp, weight)

    def pointwise_log_prob(self, values: Arrays, params: Arrays) -> Array:
        """The finest terms that sum to the log-density, each conditional on those before."""
        terms = self.density(params).score(values).finest
        return terms if terms.shape == jnp.shape(values[0])[: terms.ndim] else terms.ravel()

    def support(self, params: Arrays) -> Support:
        """The measure, and a box that holds every value whatever the params are."""
        law = self.density(params).law.support
        low, high = (None if np.isinf(bound) else bound for bound in law.bounds)
        shape: Literal["other"] | None = None if law.free is True else "other"
        return Support(law.measure, low, high, is_integer=law.is_integer, shape=shape)
