"""The law of any affine function of normal draws."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from gemsbok._analysis import is_affine
from gemsbok._jaxpr import Graph, Value, is_inexact, primal
from gemsbok.ppl import distributions
from gemsbok.ppl._density.axes import follow
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, Noise, Subgraph, check_size, names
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
            return self._dense(env, ys)
        normal, is_point = self._elementwise(env)
        if not self.has_atoms:
            return Score(normal.log_prob(ys[0]), 1)
        at_point = certain(jnp.abs(ys[0] - normal.loc) <= slack + rounding(normal.loc))
        logp = jnp.where(is_point, at_point, normal.log_prob(ys[0]))
        return Score(logp, 1 - is_point.astype(int))

    def mass(self, env: Env, span: Span) -> Array:
        normal, is_point = self._elementwise(env)
        return jnp.where(is_point, certain(span.contains(normal.loc)), log_mass(normal, span))

    def _dense(self, env: Env, ys: Sequence[Array]) -> Score:
        env = self._with_parameters(env)

        def flat(noise: list[Array]) -> tuple[Array, Array]:
            values = jnp.concatenate([y.ravel() for y in self._function(env)(noise)])
            return values, values

        blocks, mean = jax.jacrev(flat, has_aux=True)(self._zeros())
        jacobian = jnp.concatenate([block.reshape(self.size, -1) for block in blocks], 1)
        # A QR factor of the Jacobian keeps the digits that forming the covariance would lose.
        factor = jnp.linalg.qr(jacobian.T, mode="r").T
        scales = jnp.abs(jnp.diag(factor))
        z = solve_triangular(factor, jnp.concatenate([y.ravel() for y in ys]) - mean, lower=True)
        terms = -0.5 * (z**2 + np.log(2 * np.pi)) - jnp.log(scales)
        least = 16 * rounding(jnp.linalg.norm(jacobian, axis=1)) + self._rounding_of_scale(env)
        is_regular = scales > least
        terms = jnp.where(is_regular, terms, np.nan)
        return Score(terms.sum(), self.size, terms.reshape(self.shape) if len(ys) == 1 else terms)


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
