"""The law of any affine function of normal draws."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from gemsbok._analysis import is_affine
from gemsbok._jaxpr import Graph, is_inexact, select
from gemsbok.ppl import distributions
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import (
    FinalRefusal,
    Law,
    LawSupport,
    Noise,
    Subgraph,
    check_size,
    names,
)
from gemsbok.ppl._density.normals.affine import AffineInNoise
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.rounding import Slack, rounding, with_tolerance
from gemsbok.ppl._density.rules.gaussian_sums.random_effects import RandomEffects
from gemsbok.ppl._density.scores import Score, certain
from gemsbok.ppl._density.spans import Span, log_mass
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.support import Measure

_MOST_COVARIANCE_ENTRIES = 2**24  # for one cell
_MOST_IN_ALL_CELLS = 2**27
_MOST_CHECKED = 256
# For so few outputs a dense covariance is as fast as any, and it allows a row to have no noise.
_MOST_ALWAYS_DENSE = 32


class NormalSum(AffineInNoise):
    """An affine function of normal draws, which is normal again.

    Each part is written as a function of standard normal noise, so the outputs are m + J noise,
    and their covariance is J J'. The cells are along the leading axes that no noise reaches across,
    and each is one dense multivariate normal. If no noise reaches two elements at all, the law is
    *separable*, and each element is a plain normal.
    """

    how = "normals added"

    def __init__(self, subgraph: Subgraph, *, has_gaps: bool = False) -> None:
        super().__init__(subgraph, [])
        self.graph = graph = subgraph.context.probe(self.inputs, self._trace)
        is_real = all(jnp.issubdtype(value.dtype, jnp.floating) for value in self.outputs)
        self.is_affine = is_real and is_affine(graph, graph.inputs)
        self.noise_size = sum(map(math.prod, self.noise_shapes))
        # The terms of several small, whole outputs come in one row, which runs with no cells.
        has_cells = len(self.outputs) == 1 or self.size > _MOST_CHECKED or has_gaps
        most = min(len(value.shape) for value in self.outputs) if has_cells else 0
        self.cell_ndims, self.cell_axes = _cell_axes(graph, most)
        self.is_separable = self.has_mass = self.is_elementwise
        # Noise that is multiplied by a draw may vanish, and leave a point mass.
        if all(law.has_atoms for law in subgraph.laws):
            self.support = LawSupport(Measure.MIXED)

    @property
    def cell_size(self) -> int:
        """How many elements of the outputs are in one cell."""
        return sum(math.prod(value.shape[self.cell_ndims :]) for value in self.outputs)

    @property
    def cell_noise(self) -> int:
        """How many elements of noise may reach one cell."""
        reaching = sum(math.prod(self.noise_shapes[place]) for place in self.cell_axes)
        return reaching // max(math.prod(self.cells), 1)

    def _trace(self, env: Env) -> Graph:
        def record(shape: tuple[int, ...]) -> Array:
            self.noise_shapes.append(shape)
            return jnp.zeros(shape, self._dtype)

        Law.from_noise(self, env, record)
        return Graph.of(jax.make_jaxpr(self._function(env))(self._zeros()), lambda _: True).pruned()

    def _with_parameters(self, env: Env) -> Env:
        """Computed ahead of `primal`, parameters keep the derivatives that the user gave them."""
        return env.with_(self.inputs, [env[value] for value in self.inputs])

    def _rounding_of_scale(self, env: Env) -> Slack:
        """The scale that rounding alone can give each output, where terms of one noise cancel."""
        noisy = self.graph.downstream(self.graph.inputs)
        reads = [value for node in self.graph.nodes for value in node.inputs if value in noisy]
        if len(reads) == len(set(reads)):
            return 0.0
        linear = jax.linearize(self._function(env), self._zeros())[1]

        def response(size: Array) -> Array:
            return self._by_cell(linear([zero + size for zero in self._zeros()]))

        return 4 * with_tolerance(response, [jnp.asarray(0.7, self._dtype)])[1]

    def _elementwise(self, env: Env) -> tuple[tfd.Distribution, Array]:
        """The distribution, and where it has no variance."""
        env = self._with_parameters(env)
        (mean,), linear = jax.linearize(self._function(env), self._zeros())
        # Each noise element has one coefficient, so J (J' 1) is the sum of their squares.
        (coefficients,) = jax.linear_transpose(linear, self._zeros())([jnp.ones_like(mean)])
        (variance,) = linear(coefficients)
        is_point = (variance == 0) & (self.is_mixed)
        if np.ndim(least := self._rounding_of_scale(env)):
            variance = jnp.where(variance > jnp.reshape(least, self.shape) ** 2, variance, np.nan)
        return distributions.Normal(mean, jnp.sqrt(jnp.where(is_point, 1, variance))), is_point

    def from_noise(self, env: Env, noise: Noise) -> list[Array]:
        if not self.is_separable:
            return super().from_noise(env, noise)
        normal, is_point = self._elementwise(env)
        return [normal.loc + jnp.where(is_point, 0, normal.scale) * noise(self.shape)]

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        if not self.is_separable:
            return self._dense(env, Observation.of(ys))
        normal, is_point = self._elementwise(env)
        if not self.has_atoms:
            return Score(normal.log_prob(ys[0]), 1)
        at_point = certain(jnp.abs(ys[0] - normal.loc) <= slack + rounding(normal.loc))
        logp = jnp.where(is_point, at_point, normal.log_prob(ys[0]))
        return Score(logp, 1 - is_point.astype(int))

    def mass(self, env: Env, span: Span) -> Array:
        normal, is_point = self._elementwise(env)
        return jnp.where(is_point, certain(span.contains(normal.loc)), log_mass(normal, span))

    def score_with_gaps(self, env: Env, given: Observation) -> Score:
        return self._dense(env, given)

    def _by_cell(self, arrays: Sequence[ArrayLike]) -> Array:
        """Arrays of the outputs' shapes, as a vector for each cell."""
        sizes = (math.prod(value.shape[self.cell_ndims :]) for value in self.outputs)
        pairs = zip(arrays, sizes, strict=True)
        return jnp.concatenate([jnp.reshape(x, (*self.cells, size)) for x, size in pairs], -1)

    def _noise_by_cell(self, noise: Sequence[Array]) -> Array:
        """Arrays of the noise's shapes, as a vector for each cell."""
        moved = (
            jnp.moveaxis(noise[i], axes, range(len(axes))) for i, axes in self.cell_axes.items()
        )
        return jnp.concatenate([x.reshape(*self.cells, -1) for x in moved], -1)

    def _whitened(self, env: Env, given: Observation) -> "_Whitened":
        function = self._function(self._with_parameters(env))
        mean, pull_back = jax.vjp(lambda noise: self._by_cell(function(noise)), self._zeros())

        def row(unit: Array) -> Array:  # cells share no noise, so one pass serves them all
            return self._noise_by_cell(*pull_back(jnp.zeros_like(mean) + unit))

        units = jnp.eye(self.cell_size, dtype=mean.dtype)
        jacobian = jax.vmap(row, out_axes=-2)(units)
        residual, seen = self._by_cell(given.filled(0)) - mean, None
        if not given.is_whole:
            # A missing entry becomes noise of its own, which then bears on nothing else.
            seen = self._by_cell(self._seen_entries(given))
            own = select(seen, 0, jnp.broadcast_to(units, (*self.cells, *units.shape)))
            jacobian = jnp.concatenate([select(seen, jacobian, 0), own], -1)
            residual = jnp.where(seen, residual, 0)
        # A QR factor of the Jacobian keeps the digits that forming the covariance would lose.
        factor = jnp.linalg.qr(jacobian.mT, mode="r").mT
        z = solve_triangular(factor, residual[..., None], lower=True)[..., 0]
        return _Whitened(jacobian, factor, z, seen)

    def _dense(self, env: Env, given: Observation) -> Score:
        jacobian, factor, z, seen = self._whitened(env, given)
        scales = jnp.abs(jnp.linalg.diagonal(factor))
        terms = -0.5 * (z**2 + np.log(2 * np.pi)) - jnp.log(scales)
        least = 16 * rounding(jnp.linalg.norm(jacobian, axis=-1))
        least += self._rounding_of_scale(self._with_parameters(env))
        terms = jnp.where(scales > least, terms, np.nan)
        dims = self.cell_size if seen is None else seen.sum(-1)
        terms = terms if seen is None else jnp.where(seen, terms, 0)
        return Score(terms.sum(-1), dims, terms if self.outputs[1:] else terms.reshape(self.shape))

    def _move(self, env: Env, noise: list[Array], given: Observation) -> list[Array]:
        return (self._elementwise_move if self.is_separable else self._dense_move)(
            env, noise, given
        )

    def _elementwise_move(self, env: Env, fresh: list[Array], given: Observation) -> list[Array]:
        normal, is_point = self._elementwise(env)
        (drawn,), pull_back = jax.vjp(self._function(env), fresh)
        shortfall = jnp.where(is_point, 0, (given.ys[0] - drawn) / normal.scale**2)
        return pull_back(given.instead(shortfall.astype(drawn.dtype)).filled(0))[0]

    def _dense_move(self, env: Env, fresh: list[Array], given: Observation) -> list[Array]:
        jacobian, factor, z, _ = self._whitened(env, given)
        basis = solve_triangular(factor, jacobian[..., : self.cell_noise], lower=True)
        noise, put_back = jax.vjp(self._noise_by_cell, fresh)
        shortfall = z - jnp.einsum("...ij,...j->...i", basis, noise)
        return put_back(jnp.einsum("...i,...ij->...j", shortfall, basis).astype(noise.dtype))[0]


class _Whitened(NamedTuple):
    """In each cell, the outputs less their mean are `jacobian @ noise`, and also `factor @ z`."""

    jacobian: Array
    factor: Array  # lower triangular
    z: Array
    seen: Array | None


def _is_singular(graph: Graph, size: int) -> bool:
    """Whether a small affine map fixes some outputs by others, at arbitrary traced parameters."""
    read = [value for node in graph.nodes for value in node.inputs] + graph.outputs
    traced = [value for value in dict.fromkeys(read) if isinstance(value.const, jax.core.Tracer)]
    are_small = all(is_inexact(v) and v.size <= _MOST_COVARIANCE_ENTRIES for v in traced)
    if size > _MOST_CHECKED or not are_small:
        return False
    generator = np.random.default_rng(0)
    arbitrary = [generator.uniform(0.5, 0.9, value.shape).astype(value.dtype) for value in traced]

    def flat(noise: list[Array], parameters: list[Array]) -> Array:
        env = Env(dict(zip([*graph.inputs, *traced], [*noise, *parameters], strict=True)))
        return jnp.concatenate([jnp.ravel(env[value]) for value in graph.outputs])

    zeros = [np.zeros(value.shape, value.dtype) for value in graph.inputs]
    with jax.core.eval_context():
        blocks = jax.jit(jax.jacrev(flat))(zeros, arbitrary)
    jacobian = np.concatenate([np.asarray(block).reshape(size, -1) for block in blocks], 1)
    if not np.isfinite(jacobian).all():
        return False
    scales = np.abs(np.diag(np.linalg.qr(jacobian.T, mode="r")))
    least = 64 * np.finfo(jacobian.dtype).eps * np.linalg.norm(jacobian, axis=1)
    return bool((scales <= least).any())


def _cell_axes(graph: Graph, most: int) -> tuple[int, dict[int, list[int]]]:
    """How many leading axes of the results no noise reaches across, up to `most`.

    Also, by its place, each array of noise that reaches them, with the axes that run with those.
    """
    shape, found = graph.outputs[0].shape, dict[int, dict[int | None, int]]()
    for place, noise in enumerate(graph.inputs):
        if results := graph.downstream([noise]).intersection(graph.outputs):
            found[place] = {}
            for axis in range(len(noise.shape) if most else 0):
                axes = follow(graph.nodes, {noise: axis})
                if len(ends := {axes.get(result) for result in results}) == 1:
                    found[place][ends.pop()] = axis

    def is_apart(axis: int) -> bool:
        is_even = all(value.shape[axis] == shape[axis] for value in graph.outputs)
        return is_even and (shape[axis] == 1 or all(axis in axes for axes in found.values()))

    count = next((axis for axis in range(most) if not is_apart(axis)), most)
    long = [axis for axis in range(count) if shape[axis] != 1]
    return count, {place: [axes[axis] for axis in long] for place, axes in found.items()}


def _as_random_effects(law: NormalSum, may_be_dense: bool) -> RandomEffects | None:
    """The same law as a mixed model, if it is one and that is the cheaper way to score it."""
    if law.size <= _MOST_ALWAYS_DENSE:
        return None
    effects = RandomEffects(law.subgraph, law.noise_shapes, law.cell_ndims)
    if effects.counts is None:
        return None
    columns, _, dense, crossed = effects.counts
    is_cheaper = 2 * (columns + dense + crossed) <= law.cell_size
    loses_small_cells = effects.cell_ndims < law.cell_ndims and law.cell_size <= _MOST_CHECKED
    if may_be_dense and (loses_small_cells or not is_cheaper):
        return None
    try:
        effects.check_limits()
    except FinalRefusal:
        if may_be_dense:
            return None
        raise
    return effects


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    if not (subgraph.laws and all(law.is_normal for law in subgraph.laws)):
        return None
    law = NormalSum(subgraph, has_gaps=bool(deriver.seen))
    if not law.is_affine or law.noise_size < law.size:
        return None
    if law.is_separable:
        return law
    if law.has_atoms or law.cell_noise < law.cell_size:
        return None
    in_one, in_all = law.cell_size * law.cell_noise, law.size * law.cell_noise
    most_in_all = max(_MOST_IN_ALL_CELLS, 64 * law.size)
    may_be_dense = in_one <= _MOST_COVARIANCE_ENTRIES and in_all <= most_in_all
    if effects := _as_random_effects(law, may_be_dense):
        return effects
    what = f"The covariance that {names(subgraph.laws)} give"
    advice = (
        "Make the shared draw a named site and infer it. Random effects have no such limit, "
        "if each element of the result also has noise of its own."
    )
    check_size(what, in_one, advice, _MOST_COVARIANCE_ENTRIES)
    check_size(what, in_all, advice, most_in_all)
    return None if _is_singular(law.graph, law.size) else law


NORMAL_SUM = Rule(_find)
