"""Integrate out a hidden continuous draw by quadrature, where `ppl.integrate` allows that."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import ancestors, is_inexact
from gemsbok.ppl._density.derive import Deriver, Rule, approximating, tolerance_for
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.influence import Influence
from gemsbok.ppl._density.law import Law, ModelNode, RandomNode, Subgraph, check_size, names
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.quadrature.integral import draw, log_integral
from gemsbok.ppl._density.quadrature.integrand import Integrand, Logs
from gemsbok.ppl._density.quadrature.line import Line
from gemsbok.ppl._density.quadrature.panels import Refined, refine
from gemsbok.ppl._density.quadrature.parts import Parts, Tangled
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span

_USUAL_NODES = 400  # at which an integrand is evaluated
_MOST_CANDIDATES = 8
_MOST_INTEGRALS = 2**20
# A smooth integrand takes about 15 panels, a kink 15 more, and a jump 20. Each cell of a group may
# add its own. Very many integrals get fewer, to save memory.
_MOST_PANELS, _MOST_PANELS_OF_A_GROUP, _FEWEST_PANELS = 256, 1024, 64
_MOST_KEPT_PANELS = 2**20

# The score of each cell of the law given the hidden draw, from an env that knows that draw.
Likelihood = Callable[[Env], Score]


class Integrated(Law):
    """The integral over a continuous draw z of p(z) p(y | z), where `rest` is the law of y given z.

    Each cell of `rest` depends on one element of z, so there is one integral for each element.
    An integral that doesn't meet its tolerance is NaN.
    """

    def __init__(self, subgraph: Subgraph, hidden: Law, rest: Law, tolerance: float) -> None:
        super().__init__(subgraph, rest)
        self.hidden, self.rest, self.tolerance, (self.z,) = hidden, rest, tolerance, hidden.outputs
        find_parts = partial(Parts.of, self.z, rest)
        self.cell_ndims = subgraph.context.probe(self.inputs, lambda env: find_parts(env).ndims)
        self.support = rest.support if self.is_elementwise else replace(rest.support, values=None)
        self.how = f"{', '.join(hidden.derivation)} integrated by quadrature, to {tolerance:g}"
        self.cost = _USUAL_NODES * hidden.cost * rest.cost
        what = f"Integrating out {names([hidden])}"
        check_size(what, self.z.size, "Score the rows in batches.", _MOST_INTEGRALS)
        check_size(what, self.cost, "Sum out fewer draws beside it.", 16 * 2**14)

    @cached_property
    def has_mass(self) -> bool:
        return self.is_elementwise and self.z.shape == self.shape and self.rest.has_mass

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_seen(env, Observation.of(ys, slack=slack))

    def score_seen(self, env: Env, given: Observation) -> Score:
        return _Problem(self, env, lambda known: self.rest.score_seen(known, given)).score()

    def mass(self, env: Env, span: Span) -> Array:
        return _Problem(self, env, lambda known: Score(self.rest.mass(known, span), 0)).score().logp

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        first, second, third = jax.random.split(key, 3)
        z = _Problem(self, env, lambda known: self.rest.score_seen(known, given)).draw(first)
        rest = self.rest.recover(env.with_([self.z], [z]), third, given)
        return merged(self.hidden.recover(env, second, Observation.of([z])), rest)


class _Problem:
    """A law's integrals for one value, with an entry for each element of the hidden draw."""

    def __init__(self, law: Integrated, env: Env, likelihood: Likelihood) -> None:
        self.law, self.env, self.likelihood = law, env, likelihood
        self.parts, self.line = Parts.of(law.z, law.rest, env), Line.of(law.hidden, env)
        self.limits = self.line.limits()
        self.dims = self._fewest_dims()
        self.integrand, self.params = Integrand.of(self._logs, self.limits[0])

    def _scores(self, t: Array) -> tuple[Array, Score]:
        """The log-density of t, and the likelihood."""
        law, (z, log_slope) = self.law, self.line.point(t)
        z = z.reshape(law.z.shape)
        prior = jnp.broadcast_to(law.hidden.score(self.env.with_(), [z]).logp, z.shape)
        score = self.likelihood(self.env.with_([law.z], [z]))
        dims = score.dims if isinstance(score.dims, int) else self.parts.total(score.dims)
        return prior.ravel() + log_slope, Score(self.parts.total(score.logp), dims)

    def _fewest_dims(self) -> Array | int:
        """A value may be an atom for some z and not for others. Only the first then count."""
        if not self.law.rest.is_mixed:
            dims = jax.eval_shape(self._scores, self.limits[0])[1].dims
            if isinstance(dims, int):
                return dims
        grid = jnp.linspace(-3, 3, 64, dtype=self.limits[0].dtype)[:, None]
        scores = jax.vmap(self._scores)(jnp.clip(grid, *self.limits))[1]
        if isinstance(scores.dims, int):
            return scores.dims
        return jnp.where(scores.logp > -np.inf, scores.dims, scores.dims.max(0)).min(0)

    def _logs(self, t: Array) -> Logs:
        prior, score = self._scores(t)
        if not isinstance(self.dims, int):
            is_unknown = (score.dims < self.dims) & (score.logp > -np.inf)
            score = score.only((score.dims <= self.dims) | jnp.isnan(score.logp)).unless(is_unknown)
        return Logs(prior, score.logp)

    def _total_by_integral(self, array: Array) -> Array | None:
        """An array in the integrand is taken to run with the cells where its shape does."""
        cells, count = self.parts.cells, self.parts.count
        if count == 1:
            return array.sum()[None]
        for start in range(array.ndim - len(cells) + 1):
            if array.shape[start : start + len(cells)] == cells:
                others = [*range(start), *range(start + len(cells), array.ndim)]
                return self.parts.total(array.sum(others))
        return array.ravel() if array.size == count else None

    def _refined(self) -> Refined:
        count = self.parts.count
        is_grouped = math.prod(self.law.shape) > count
        most = _MOST_PANELS_OF_A_GROUP if is_grouped else _MOST_PANELS
        most = max(min(most, _MOST_KEPT_PANELS >> (count - 1).bit_length()), _FEWEST_PANELS)
        how = self._total_by_integral, self.law.tolerance, most
        # Outside a jit, each of its many small operations would be compiled by itself.
        run = jax.jit(lambda params, limits: refine(self.integrand, params, limits, *how))
        return run(lax.stop_gradient(self.params), self.limits)

    def score(self) -> Score:
        law, refined = self.law, self._refined()
        value = jnp.where(self.parts.is_valid, refined.log_integral, np.nan)
        logp = log_integral(self.integrand, refined._replace(log_integral=value), self.params)
        ndims, dims = law.cell_ndims, self.dims
        if isinstance(dims, int):
            total = Score(logp.reshape(law.z.shape), 0).reduced(ndims)
            return replace(total, dims=dims * math.prod(law.rest.cells[ndims:]))
        return Score(logp.reshape(law.z.shape), dims.reshape(law.z.shape)).reduced(ndims)

    def draw(self, key: Array) -> Array:
        t = draw(key, self.integrand, self._refined(), lax.stop_gradient(self.params))
        return self.line.point(t)[0].reshape(self.law.z.shape)


def _is_approximate(law: Law) -> bool:
    return isinstance(law, Integrated) or any(map(_is_approximate, law.parts))


def _unfolded(steps: Sequence[ModelNode], is_opened: Callable[[Law], bool]) -> list[ModelNode]:
    """The steps, with those that were folded into some of the draws put back."""
    result: list[ModelNode] = []
    for step in steps:
        is_fold = isinstance(step, RandomNode) and step.folded and is_opened(step.law)
        result += _unfolded(step.folded, is_opened) if is_fold else [step]  # type: ignore[union-attr]
    return result


def _candidates(subgraph: Subgraph) -> Iterator[tuple[Subgraph, Law]]:
    """The draws that might be integrated out, each with the subgraph that it stands in.

    The program's own draws come first. Then come those that exact rules have folded into one, such
    as a sum of normals.
    """
    tried: set[Law] = set()
    for is_opened in (lambda _: True, _is_approximate):
        view = replace(subgraph, steps=_unfolded(subgraph.steps, is_opened))
        if len(view.laws) < 2 or any(map(_is_approximate, view.laws)):
            continue
        laws = [
            law
            for law in view.laws
            if (law.is_elementwise and not law.has_atoms and is_inexact(law.outputs[0]))
            and not any(map(view.is_random, law.inputs))
            and law.outputs[0] not in view.outputs
            and law.outputs[0].size
        ]
        nodes, influence = ancestors(view.outputs, view.inputs), Influence()
        laws.sort(key=lambda law: (law.outputs[0].size, influence.rank(law, nodes, view.outputs)))
        if not tried.issuperset(view.laws):
            yield from ((view, law) for law in laws[:_MOST_CANDIDATES])
        tried.update(view.laws)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    for view, hidden in _candidates(subgraph):
        if (tolerance := tolerance_for(hidden)) is None:
            continue
        given = view.given(hidden)
        if not all(given.is_random(v) for v in view.outputs if view.is_random(v)):
            continue
        nodes, influence = ancestors(view.outputs, {*view.inputs, *hidden.outputs}), Influence()
        if influence.follow_alone(nodes, view.outputs, hidden.outputs, with_zeros=False):
            continue  # which is quicker to see than that the rest has no density
        try:
            with approximating(None):
                rest = deriver.derive(given)
            if not influence.may_move_atoms(rest, nodes, view.outputs, hidden.outputs):
                return Integrated(view, hidden, rest, tolerance)
        except (NoDensityError, Tangled):
            continue
    return None


INTEGRATED = Rule(_find, is_approximate=True)
