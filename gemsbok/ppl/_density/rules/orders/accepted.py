"""The law of some values, given that they pass a test. That is what a rejection loop returns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Value, is_inexact
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.conditions import Condition, conditions
from gemsbok.ppl._density.derive import Deriver
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph, names, typed
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.paths import keeps_axes
from gemsbok.ppl._density.recovery import Found, Known
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.many_to_one.piecewise import Restricted
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span


class Accepted(Law):
    """The density of `base` where a flag of its values `holds`, over the chance of that.

    The subgraph's outputs are those values and then the flag, which has an element for each cell.
    """

    how = "drawn again until it passes"

    def __init__(self, subgraph: Subgraph, base: Law, of_flag: Law | None, holds: bool) -> None:
        super().__init__(subgraph, base, *filter(None, [of_flag]))
        *self.outputs, self.flag = subgraph.outputs
        self.base, self.holds, self.support = base, holds, base.support
        self.cell_ndims, self.derivation = len(self.flag.shape), [*base.derivation, self.how]

    def _rounded(self, ys: Sequence[Array]) -> list[Array]:
        is_integer = self.support.is_integer
        return typed(
            [jnp.round(y) if is_integer and is_inexact(y) else y for y in ys], self.outputs
        )

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        chance = self.parts[1].score(env, [jnp.full(self.flag.shape, self.holds)]).logp
        passes = env.with_(self.outputs, self._rounded(ys))[self.flag] == self.holds
        score = self.base.score(env, ys, slack).reduced(self.cell_ndims)
        return score.plus(-jnp.where(chance == -np.inf, 0, chance)).only(passes)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        """Nothing inside a loop has a name, so only the values themselves are needed."""
        seen, pairs = (
            self.seen_cells(given),
            zip(self.outputs, self._rounded(given.ys), strict=True),
        )
        return {value: Known(jnp.broadcast_to(x, value.shape), seen) for value, x in pairs}

    def axis_of(self, value: Value, axis: int) -> int | None:
        axes = follow(self.subgraph.steps, {value: axis})
        first, *others = {axes[v] for v in self.subgraph.outputs if v in axes} or {None}
        return first if first is not None and first < self.cell_ndims and not others else None


class Truncated(Accepted):
    """The same, where the test is of bounds on the value itself, so that it has `mass`."""

    how = "truncated"
    has_mass = True

    def __init__(self, subgraph: Subgraph, base: Law, condition: Condition, holds: bool) -> None:
        super().__init__(subgraph, base, None, holds)
        bounds = condition.bounds(holds, subgraph.context.info, base.support.bounds)
        self.inside = Restricted(base, partial(condition.spans, holds), bounds)
        self.inside.is_normalised, self.support = True, replace(base.support, bounds=bounds)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.inside.score(env, ys, slack)

    def mass(self, env: Env, span: Span) -> Array:
        return self.inside.mass(env, span)


def law_given(
    subgraph: Subgraph, values: Sequence[Value], flag: Value, holds: bool, deriver: Deriver
) -> Law:
    """The law of some values, given that a flag which they determine holds, or that it doesn't."""
    base, whole = deriver.derive(subgraph.behind(values)), subgraph.behind([*values, flag])
    if base.is_elementwise and base.has_mass:
        for condition in conditions(whole, flag):
            if condition.x is values[0]:
                return Truncated(whole, base, condition, holds)
    of_flag, ndims = deriver.derive(subgraph.behind([flag])), len(flag.shape)
    are_apart = min(base.cell_ndims, of_flag.cell_ndims) >= ndims
    if not (are_apart and keeps_axes(whole, values, [flag], ndims)):
        raise NoDensityError(f"The elements of {names([base])} aren't drawn and tested apart.")
    if base.has_atoms and not base.support.is_integer:  # rounding could decide the test
        raise NoDensityError(
            f"{names([base])} has point masses, and isn't itself what is compared."
        )
    return Accepted(whole, base, of_flag, holds)
