"""The law of rows that share normal effects by group, and each have normal noise of their own."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import Graph, Node, Value, ancestors, select
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Subgraph, check_size, names
from gemsbok.ppl._density.normals.affine import AffineInNoise, flat
from gemsbok.ppl._density.normals.coefficients import firsts
from gemsbok.ppl._density.normals.design import Design, design_of, outputs_at
from gemsbok.ppl._density.normals.elimination import Fit, fit, groups_of_effects
from gemsbok.ppl._density.normals.row_by_row import terms_by_row
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.scores import Score

MOST_NESTED_COLUMNS = 64
MOST_UNNESTED_EFFECTS = 4096  # dense and crossed ones, which share one matrix
MOST_ENTRIES = 2**27  # of the matrices that tie those to the rows, and to the nested effects
# Up to this many entries, crossed effects get dense columns, which lose fewer digits.
_MOST_WRITTEN_OUT = 2**16


class Counts(NamedTuple):
    """The sizes in a design, which decide its cost."""

    columns: int  # of nested effects
    nested: int  # effects
    dense: int
    crossed: int


class RandomEffects(AffineInNoise):
    """A linear mixed model, with its effects integrated out. No matrix of rows by rows is made.

    Each element of the outputs is a *row*. The structure is found in the program's arithmetic, so
    it doesn't matter how the effects are spelt: `normals/` has the steps. `counts` is None if some
    row has no noise of its own, and the law can't be used then.
    """

    how = "random effects integrated"

    def __init__(
        self, subgraph: Subgraph, noise_shapes: list[tuple[int, ...]], cell_ndims: int
    ) -> None:
        super().__init__(subgraph, noise_shapes)
        self.graph = self._graph()
        self.counts = subgraph.context.probe(self.inputs, self._count)
        if self.counts and not (self.counts.dense or self.counts.crossed or self.outputs[1:]):
            self.cell_ndims = cell_ndims

    def _graph(self) -> Graph:
        """The outputs from the noise. It reads the law's own inputs, so their origins are known."""

        def function(arrays: list[Array], noise: list[Array]) -> list[Array]:
            return self._function(Env(dict(zip(self.inputs, arrays, strict=True))))(noise)

        def is_noisy(node: Node) -> bool:
            earlier = (x for each in ancestors(node.inputs, self.inputs) for x in each.inputs)
            return any(x in graph.inputs for x in (*node.inputs, *earlier))

        types = [jax.ShapeDtypeStruct(shape, self._dtype) for shape in self.noise_shapes]
        jaxpr = jax.make_jaxpr(function)([value.aval for value in self.inputs], types)
        graph = Graph(list(map(Value, jaxpr.in_avals[len(self.inputs) :])))
        graph.outputs = graph.splice(jaxpr, [*self.inputs, *graph.inputs], is_noisy)
        return graph.pruned()

    def _design(self, env: Env) -> Design | None:
        return design_of(self.graph, self.subgraph.context, env.with_(), self._dtype)

    def _count(self, env: Env) -> Counts | None:
        if (design := self._design(env)) is None:
            return None
        columns = [level.size for level in design.levels for _ in level.columns]
        dense, crossed = len(design.dense_places), len(design.crossed_places)
        return Counts(len(columns), sum(columns), dense, crossed)

    def check_limits(self) -> None:
        assert self.counts is not None
        (columns, nested, dense, crossed), draws = self.counts, names(self.parts)
        advice = "Make the smaller of the shared draws a named site and infer it."
        what = f"Integrating out the varying slopes in {draws}"
        check_size(what, columns, advice, MOST_NESTED_COLUMNS)
        if crossed:
            advice += (
                " If the groups are nested, show it: write a[school[classroom]] with a table of "
                "each classroom's school, or give the indices as NumPy arrays that aren't traced."
            )
        what = f"Integrating out the crossed or dense effects in {draws}"
        check_size(what, dense + crossed, advice, MOST_UNNESTED_EFFECTS)
        entries = nested * crossed + (self.size * dense if dense > MOST_NESTED_COLUMNS else 0)
        check_size(what, entries, advice, MOST_ENTRIES)

    def _whitened(self, env: Env, given: Observation, noise: list[Array] | None) -> "_Whitened":
        design = self._design(env)
        assert design is not None
        if design.rows * len(design.crossed_places) <= _MOST_WRITTEN_OUT:
            design = design.without_crossed()
        at = {} if noise is None else dict(zip(self.graph.inputs, noise, strict=True))
        r = flat(given.filled(0)) - outputs_at(self.graph, self.subgraph.context, env, at)
        variance, seen = design.variance, None
        if not given.is_whole:
            # A missing row has the weight zero, so it bears on nothing.
            seen = flat(self._seen_entries(given))
            design, r = design.only(seen), jnp.where(seen, r, 0)
            variance = jnp.where(seen, variance, 1)
        weights = jax.lax.rsqrt(jnp.where(variance > 0, variance, np.nan))
        # The fit is linear in r, so a weight that all rows share can wait, which saves some passes.
        r, unit = (weights * r, jnp.ones((), r.dtype)) if weights.ndim else (r, weights)
        return _Whitened(design.times(weights), r.astype(self._dtype), unit, variance, seen)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.score_with_gaps(env, Observation.of(ys))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        design, r, unit, variance, seen = self._whitened(env, given, None)
        constants = -0.5 * jnp.log(2 * np.pi * variance)
        dims: Array | int = self.size // math.prod(self.cells)
        if seen is not None:
            constants, dims = jnp.where(seen, constants, 0), self._sums_of_rows(seen)
        residuals, effects, log_dets = fit(design, r)
        squares, by_cell = (unit * effects) ** 2, self._sums_of_effects(design)
        misfit = unit**2 * self._sums_of_rows(residuals**2) + by_cell(squares)
        logp = self._sums_of_rows(constants) - 0.5 * (misfit + by_cell(log_dets))
        # Where the rows' own noise is lost in the rounding of the effects, nothing is known.
        rounding = by_cell(squares * jnp.exp(log_dets + 2 * math.log(16 * jnp.finfo(r.dtype).eps)))
        is_unknown = rounding > misfit + dims
        if (terms := terms_by_row(design, unit * r)) is not None:
            terms = (terms + constants).reshape(-1 if self.outputs[1:] else self.shape)
            terms = select(is_unknown, np.nan, terms)
        return Score(jnp.where(is_unknown, np.nan, logp), dims, terms)

    def _sums_of_rows(self, x: Array) -> Array:
        """For each cell, the sum of something that each row has, or that all rows share."""
        if x.ndim:
            return x.reshape(*self.cells, -1).sum(-1)
        return jnp.full(self.cells, x * (self.size // math.prod(self.cells)))

    def _sums_of_effects(self, design: Design) -> Callable[[Array], Array]:
        """A function that sums, for each cell, something that each effect has."""
        if (count := math.prod(self.cells)) == 1:
            return lambda x: x.sum().reshape(self.cells)
        of_rows = np.arange(count, dtype=np.int32).repeat(self.size // count)
        cells = groups_of_effects(design.levels, of_rows)
        return lambda x: jax.ops.segment_sum(x, cells, count).reshape(self.cells)

    def _move(self, env: Env, noise: list[Array], given: Observation) -> list[Array]:
        design, r, unit, _, _ = self._whitened(env, given, noise)
        ends = firsts(self.graph.inputs)
        parts = jnp.split(_as_noise(design, fit(design, unit * r), ends[-1]), ends[1:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.noise_shapes, strict=True)]


class _Whitened(NamedTuple):
    """The rows less their mean, and their design, both over the scale of each row's own noise."""

    design: Design
    r: Array  # which is still to be multiplied by `unit`
    unit: Array
    variance: Array  # of each row's own noise
    seen: Array | None


def _as_noise(design: Design, fitted: Fit, size: int) -> Array:
    """Put the fitted effects, and what they leave of each row, in their places in the noise."""
    # The place -1, of a row that reads nothing, is one past the end.
    noise, start = jnp.zeros(size + 1, fitted.effects.dtype), 0
    for places, coefficients in design.own:
        noise = noise.at[places].set(coefficients * fitted.residuals)
    for groups, count, columns in design.levels:
        for places, _ in columns:
            noise, start = noise.at[places].set(fitted.effects[start + groups]), start + count
    places = np.concatenate([design.dense_places, design.crossed_places])
    return noise.at[places].set(fitted.effects[start:])[:-1]
