"""The law of any affine function of normal draws."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from gemsbok._analysis import is_affine
from gemsbok._jaxpr import Graph, Value, is_inexact, primal, select
from gemsbok.ppl import distributions
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Noise, Subgraph, check_size, names
from gemsbok.ppl._density.observation import Mask, Observation, any_within, spread
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack, rounding, with_tolerance
from gemsbok.ppl._density.scores import Score, certain
from gemsbok.ppl._density.spans import Span, log_mass
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.support import Measure

_MOST_COVARIANCE_ENTRIES = 2**24
_MOST_CHECKED = 256


class NormalSum(Law):
    """An affine function of normal draws, which is normal again.

    Each part is written as a function of standard normal noise, so the outputs are m + J noise,
    and their covariance is J J'. If no noise reaches two elements, the law is elementwise and
    takes linear time. Otherwise it is one dense multivariate normal.
    """

    how = "normals added"
    is_normal = True

    def __init__(self, subgraph: Subgraph) -> None:
        super().__init__(subgraph, *subgraph.laws)
        self.noise_shapes: list[tuple[int, ...]] = []
        self.graph = graph = subgraph.context.probe(self.inputs, self._trace)
        is_real = all(jnp.issubdtype(value.dtype, jnp.floating) for value in self.outputs)
        self.is_affine = is_real and is_affine(graph, graph.inputs)
        is_single = len(self.outputs) == 1
        self.is_separable = is_single and all(_separates(graph, x) for x in graph.inputs)
        self.size = sum(value.size for value in self.outputs)
        self.noise_size = sum(map(math.prod, self.noise_shapes))
        if self.is_separable:
            self.cell_ndims, self.has_mass = len(self.shape), True
        # Noise that is multiplied by a draw may vanish, and leave a point mass.
        if all(law.has_atoms for law in subgraph.laws):
            self.support = LawSupport(Measure.MIXED)

    def _trace(self, env: Env) -> Graph:
        def record(shape: tuple[int, ...]) -> Array:
            self.noise_shapes.append(shape)
            return jnp.zeros(shape, self._dtype)

        Law.from_noise(self, env, record)
        return Graph.of(jax.make_jaxpr(self._function(env))(self._zeros()), lambda _: True).pruned()

    @property
    def _dtype(self) -> np.dtype:
        return jnp.result_type(*(v.dtype for v in self.outputs), jnp.float32)

    def _zeros(self) -> list[Array]:
        return [jnp.zeros(shape, self._dtype) for shape in self.noise_shapes]

    def _function(self, env: Env) -> Callable[[list[Array]], list[Array]]:
        def of_noise(noise: list[Array]) -> list[Array]:
            supply = iter(noise)
            return Law.from_noise(self, env.with_(), lambda _: next(supply))

        return primal(of_noise)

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
            outputs = linear([zero + size for zero in self._zeros()])
            return jnp.concatenate([y.ravel() for y in outputs])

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

    def _whitened(self, env: Env, given: Observation) -> "_Whitened":
        env = self._with_parameters(env)

        def flat(noise: list[Array]) -> tuple[Array, Array]:
            values = _flat(self._function(env)(noise))
            return values, values

        blocks, mean = jax.jacrev(flat, has_aux=True)(self._zeros())
        jacobian = jnp.concatenate([block.reshape(self.size, -1) for block in blocks], 1)
        residual, seen = _flat(given.filled(0)) - mean, None
        if not given.is_whole:
            # A missing entry becomes noise of its own, which then bears on nothing else.
            seen = _flat(
                [spread(m, v.shape) for m, v in zip(given.seen, self.outputs, strict=True)]
            )
            own = jnp.diag(~seen).astype(jacobian.dtype)
            jacobian = jnp.concatenate([select(seen, jacobian, 0), own], 1)
            residual = jnp.where(seen, residual, 0)
        # A QR factor of the Jacobian keeps the digits that forming the covariance would lose.
        factor = jnp.linalg.qr(jacobian.T, mode="r").T
        return _Whitened(jacobian, factor, solve_triangular(factor, residual, lower=True), seen)

    def _dense(self, env: Env, given: Observation) -> Score:
        jacobian, factor, z, seen = self._whitened(env, given)
        scales = jnp.abs(jnp.diag(factor))
        terms = -0.5 * (z**2 + np.log(2 * np.pi)) - jnp.log(scales)
        least = 16 * rounding(jnp.linalg.norm(jacobian, axis=1))
        least += self._rounding_of_scale(self._with_parameters(env))
        terms = jnp.where(scales > least, terms, np.nan)
        terms, dims = (
            (terms, self.size) if seen is None else (jnp.where(seen, terms, 0), seen.sum())
        )
        return Score(terms.sum(), dims, terms.reshape(self.shape) if len(given.ys) == 1 else terms)

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        """By Matheron's rule: draw the noise afresh, and move it the least that fits the data."""
        keys = iter(jax.random.split(key, len(self.noise_shapes) + len(self.parts)))
        fresh = [jax.random.normal(next(keys), shape, self._dtype) for shape in self.noise_shapes]
        move = self._elementwise_move if self.is_separable else self._dense_move
        supply = iter(map(jnp.add, fresh, move(env, fresh, given)))
        founds = []
        for law, seen in zip(self.parts, self._bearing(env, given), strict=True):
            xs = law.from_noise(env, lambda _: next(supply))
            founds.append(law.recover(env, next(keys), Observation(xs, [seen] * len(xs))))
            env = env.with_(law.outputs, xs)
        return merged(*founds)

    def _elementwise_move(self, env: Env, fresh: list[Array], given: Observation) -> list[Array]:
        normal, is_point = self._elementwise(env)
        (drawn,), pull_back = jax.vjp(self._function(env), fresh)
        shortfall = jnp.where(is_point, 0, (given.ys[0] - drawn) / normal.scale**2)
        return pull_back(given.instead(shortfall.astype(drawn.dtype)).filled(0))[0]

    def _dense_move(self, env: Env, fresh: list[Array], given: Observation) -> list[Array]:
        jacobian, factor, z, _ = self._whitened(env, given)
        basis = solve_triangular(factor, jacobian[:, : self.noise_size], lower=True)
        move = (z - basis @ _flat(fresh)) @ basis
        parts = jnp.split(move, np.cumsum([noise.size for noise in fresh])[:-1])
        return [part.reshape(noise.shape) for part, noise in zip(parts, fresh, strict=True)]

    def _bearing(self, env: Env, given: Observation) -> list[Mask]:
        """For each part, the entries that reach an output that was seen."""
        if given.is_whole or not self.is_separable:
            return [given.any_seen(0)] * len(self.parts)

        def shifted(shifts: list[Array]) -> Array:
            inner, supply = env.with_(), iter(self._zeros())
            for law, shift in zip(self.parts, shifts, strict=True):
                (x,) = law.from_noise(inner, lambda _: next(supply))
                inner = inner.with_(law.outputs, [x + shift])
            return inner[self.outputs[0]]

        # A NaN goes wherever a slope does, even one that is zero.
        zeros = [jnp.zeros(law.shape, law.outputs[0].dtype) for law in self.parts]
        marks = jnp.where(spread(given.seen[0], self.shape), np.nan, 0)
        (reached,) = jax.vjp(primal(shifted), zeros)[1](marks.astype(self.outputs[0].dtype))
        pairs = zip(self.parts, reached, strict=True)
        return [any_within(jnp.isnan(x), law.cell_ndims) for law, x in pairs]


class _Whitened(NamedTuple):
    """The outputs less their mean are `jacobian @ noise`, and also `factor @ z`."""

    jacobian: Array
    factor: Array  # lower triangular
    z: Array
    seen: Array | None


def _flat(arrays: Sequence[ArrayLike]) -> Array:
    return jnp.concatenate([jnp.ravel(array) for array in arrays])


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


def _separates(graph: Graph, noise: Value) -> bool:
    """Whether each element of one noise array reaches at most one element of the result."""
    (result,) = graph.outputs
    if result not in graph.downstream([noise]):
        return True
    reached = {follow(graph.nodes, {noise: axis}).get(result) for axis in range(len(noise.shape))}
    return all(length == 1 or axis in reached for axis, length in enumerate(result.shape))


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    if not (subgraph.laws and all(law.is_normal for law in subgraph.laws)):
        return None
    law = NormalSum(subgraph)
    if not law.is_affine or law.noise_size < law.size:
        return None
    if law.is_separable:
        return law
    what = f"The covariance that {names(subgraph.laws)} give"
    advice = "Make the shared draw a named site and infer it."
    check_size(what, law.size * law.noise_size, advice, _MOST_COVARIANCE_ENTRIES)
    return None if law.has_atoms or _is_singular(law.graph, law.size) else law


NORMAL_SUM = Rule(_find)
