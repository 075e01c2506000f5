"""The distribution behind each of jax.random's samplers, and how a call of one is recognised.

Most samplers leave a jit with a name such as `_normal` in the jaxpr. A user's jit may have that
name too, so the name only picks the candidates: each is traced, and must give the very same jaxpr.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr import Function, Graph, Node, is_inexact, is_key, is_same_jit, match, reference
from gemsbok.ppl import distributions
from gemsbok.ppl._density.draws import arguments
from gemsbok.ppl._density.draws.arguments import Stray, Strays, chance, if_negative
from gemsbok.ppl._sites.draws import DistributionSource, Draw
from gemsbok.ppl._tfp import extra_distributions as extra
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.parameters import default_float
from gemsbok.ppl._tfp.templates import DistributionBuilder

Call = Callable[..., Any]
d: Any = distributions  # whose classes are made on demand, so a type checker can't see them
# The name of the jit that a sampler binds, where that isn't its own after an underscore
_OTHER_JITS = {"loggamma": "_gamma", "permutation": "_shuffle"}


@dataclass(frozen=True, eq=False)
class Sampler:
    """A function of jax.random, and its distribution given the arrays that follow the key.

    `options` lists the static keywords with which it may have been called.
    """

    name: str
    distribution: Call
    strays: Strays | None = None
    options: tuple[Mapping[str, Any], ...] = ({},)
    event_ranks: tuple[int, ...] = ()  # of the parameters, if any isn't 0
    keywords: tuple[str, ...] = ()  # the parameters' names, if they don't follow the key
    event_ndims: int = 0
    # Like `strays`, this takes the draw's dtype and the parameters. It reads them as JAX does.
    reads: Callable[..., Sequence[Array]] = lambda dtype, *params: params

    @property
    def jit_name(self) -> str:
        return _OTHER_JITS.get(self.name, f"_{self.name}")

    def calls(self, aval: ShapedArray) -> Iterator[Call]:
        """The ways in which the function may have been called to give that type."""
        batch = aval.shape[: aval.ndim - self.event_ndims]
        # The empty shape, and the one that double_sided_maxwell extends, give other jaxprs.
        shapes = [batch, None, *(batch[:n] for n in range(len(batch)))]
        for shape, options in itertools.product(shapes, self.options):
            named: dict[str, Any] = {"shape": shape, **options}
            if self.name != "bernoulli":
                named["dtype"] = aval.dtype
            if self.name == "ball":
                named["d"] = aval.shape[-1]
            yield functools.partial(self._call, {} if self.name == "permutation" else named)

    def _call(self, named: dict[str, Any], key: Array, *params: Array) -> Array:
        named = named | dict(zip(self.keywords, params, strict=False))
        return getattr(random, self.name)(key, *params[len(self.keywords) :], **named)


def _truncated_normal(low: Array, high: Array) -> Distribution:
    return d.TruncatedNormal(0, 1, low, high)


def _signs() -> Distribution:
    return d.FiniteDiscrete([-1.0, 1.0], probs=[0.5, 0.5])


def _vector_normal(mean: Array, cov: Array) -> Distribution:
    return d.MultivariateNormalTriL(mean, jnp.linalg.cholesky(cov))


_MODES: tuple[dict[str, Any], ...] = ({}, {"mode": "high"}, {"mode": "highest"}, {"mode": "low"})
_METHODS = {"method": "cholesky"}, {"method": "eigh"}
_BOUNDS = "minval", "maxval"
_VECTOR_NORMAL = Sampler("multivariate_normal", _vector_normal, event_ranks=(1, 2), event_ndims=1)

_IN_A_JIT = [
    Sampler("ball", extra.ball, keywords=("p",), event_ndims=1),
    Sampler("bernoulli", lambda p: d.Bernoulli(probs=chance(p)), arguments.of_bernoulli, _MODES),
    Sampler("beta", lambda a, b: d.Beta(a, b), if_negative("a", "b")),
    Sampler("cauchy", lambda: d.Cauchy(0, 1)),
    Sampler("chisquare", lambda df: d.Chi2(df), if_negative("df")),
    Sampler("dirichlet", lambda alpha: d.Dirichlet(alpha), event_ranks=(1,), event_ndims=1),
    Sampler("double_sided_maxwell", lambda loc, scale: d.DoublesidedMaxwell(loc, abs(scale))),
    Sampler("exponential", lambda: d.Exponential(1)),
    Sampler("f", extra.fisher, if_negative("dfnum", "dfden")),
    Sampler("gamma", lambda a: d.Gamma(a, 1), if_negative("shape")),
    Sampler("generalized_normal", lambda p: d.GeneralizedNormal(0, 1, p), if_negative("power")),
    Sampler("geometric", extra.trials_until_success, arguments.of_geometric),
    Sampler("gumbel", lambda: d.Gumbel(0, 1), options=_MODES),
    Sampler("laplace", lambda: d.Laplace(0, 1)),
    Sampler("loggamma", lambda a: d.ExpGamma(a, 1), if_negative("shape")),
    Sampler("logistic", lambda: d.Logistic(0, 1)),
    Sampler("maxwell", lambda: d.Chi(3)),
    replace(_VECTOR_NORMAL, options=_METHODS),
    replace(_VECTOR_NORMAL, options=({"method": "svd"},), reads=arguments.symmetric_only),
    Sampler("normal", lambda: d.Normal(0, 1)),
    Sampler("pareto", lambda b: d.Pareto(b, 1), if_negative("exponent")),
    Sampler("permutation", extra.shuffles, event_ranks=(1,), event_ndims=1),
    Sampler("poisson", lambda rate: d.Poisson(rate), arguments.of_poisson),
    Sampler("rademacher", _signs, arguments.of_rademacher),
    Sampler("randint", extra.integers, keywords=_BOUNDS, reads=arguments.integer_bounds),
    Sampler("rayleigh", lambda scale: d.Weibull(2, scale * math.sqrt(2)), if_negative("scale")),
    Sampler("t", lambda df: d.StudentT(df, 0, 1), if_negative("df")),
    Sampler("truncated_normal", _truncated_normal, arguments.of_truncated_normal),
    Sampler("uniform", lambda *ends: d.Uniform(*ends), arguments.of_uniform, keywords=_BOUNDS),
    Sampler("wald", lambda mean: d.InverseGaussian(mean, 1), if_negative("mean")),
    Sampler("weibull_min", lambda a, k: d.Weibull(k, a), if_negative("scale", "concentration")),
]

# JAX inlines these, so they are found by their structure.
_BINOMIAL = Sampler("binomial", lambda n, p: d.Binomial(n, probs=p), reads=arguments.whole_trials)
_TRIANGULAR = Sampler("triangular", lambda a, m, b: d.Triangular(a, b, m), arguments.of_triangular)
_MULTINOMIAL = Sampler(
    "multinomial",
    lambda n, p: d.Multinomial(n, probs=p),
    event_ranks=(0, 1),
    event_ndims=1,
    reads=arguments.whole_trials,
)
JIT_NAMES = frozenset(sampler.jit_name for sampler in (*_IN_A_JIT, _BINOMIAL, _TRIANGULAR))


@dataclass(frozen=True, eq=False)
class _SamplerBuilder(DistributionBuilder):
    """Holds the concrete parameters. The traced ones are given to `make`."""

    sampler: Sampler
    fixed: tuple[Any, ...]
    batch_shape: tuple[int, ...]
    dtype: Any

    def arguments(self, arrays: Sequence[Array | np.ndarray]) -> list[Any]:
        supply = iter(arrays)
        return [next(supply) if value is None else value for value in self.fixed]

    def compact(self, arrays: Sequence[Array]) -> Distribution:
        # A sampler may work in float32 whatever the default is. Its density needn't.
        wide = (x.astype(default_float()) if is_inexact(x) else x for x in self.arguments(arrays))
        return self.sampler.distribution(*self.sampler.reads(self.dtype, *wide))

    def make(self, arrays: Sequence[Array]) -> Distribution:
        distribution = self.compact(arrays)
        if tuple(distribution.batch_shape) == self.batch_shape:
            return distribution
        return d.BatchBroadcast(distribution, to_shape=self.batch_shape)

    def has_scalar_parameters(self, traced: Sequence[Array]) -> bool:
        return not self.sampler.event_ndims and not any(p.shape for p in self.arguments(traced))

    def event_ranks(self) -> list[int]:
        ranks = self.sampler.event_ranks or (0,) * len(self.fixed)
        return [rank for rank, value in zip(ranks, self.fixed, strict=True) if value is None]


class SamplerSource(DistributionSource):
    """Scores as a distribution, and samples as the function that the user called."""

    recipe: _SamplerBuilder

    def __init__(self, recipe: _SamplerBuilder, call: Call, aval: ShapedArray) -> None:
        super().__init__(recipe, f"random.{recipe.sampler.name}", aval)
        self.call = call

    def compact(self, params: Sequence[Array]) -> Distribution:
        return self.recipe.compact(params)

    def strays(self, params: Sequence[Array | np.ndarray]) -> Sequence[Stray]:
        if (strays := self.recipe.sampler.strays) is None:
            return []
        with np.errstate(invalid="ignore"):  # a bound may be infinite
            return strays(self.recipe.dtype, *self.recipe.arguments(params))

    def draw(self, key: Array, params: Sequence[Array]) -> Array:
        return self.call(key, *self.recipe.arguments(params))

    def row(self) -> "SamplerSource":
        """The source of one row, where the parameters are the same in all."""
        (aval,) = self.out_types
        row, recipe = aval.update(shape=aval.shape[1:]), self.recipe
        smaller = replace(recipe, batch_shape=recipe.batch_shape[1:])
        source = SamplerSource(smaller, next(recipe.sampler.calls(row)), row)
        source.tolerance = self.tolerance
        return source


def _draw(sampler: Sampler, call: Call, aval: ShapedArray, key: Array, *params: Array) -> Array:
    is_traced = [isinstance(param, jax.core.Tracer) for param in params]
    fixed = tuple(None if t else np.asarray(p) for p, t in zip(params, is_traced, strict=True))
    batch_shape = aval.shape[: aval.ndim - sampler.event_ndims]
    recipe = _SamplerBuilder(sampler, fixed, batch_shape, aval.dtype)
    traced = list(itertools.compress(params, is_traced))
    return SamplerSource(recipe, call, aval).sample(key, traced)[0]


def recognise_jit(params: Mapping[str, Any]) -> Call | None:
    """If a jit is one of the samplers, a function that makes the same draw as one operation."""
    body: ClosedJaxpr = params["jaxpr"]
    candidates = [sampler for sampler in _IN_A_JIT if sampler.jit_name == params["name"]]
    if not candidates or len(body.out_avals) != 1 or not body.in_avals:
        return None
    key, aval = body.in_avals[0], body.out_avals[0]
    if not is_key(key) or key.shape or jnp.issubdtype(aval.dtype, jnp.complexfloating):
        return None
    for sampler in candidates:
        for call in sampler.calls(aval) if aval.ndim >= sampler.event_ndims else ():
            if (sampler.name != "permutation" or aval.ndim == 1) and is_same_jit(call, body):
                return functools.partial(_draw, sampler, call, aval)
    return None


def fold_inlined(graph: Graph) -> Graph:
    """The graph, with each use of an inlined sampler as one node."""
    _fold_multinomials(graph)
    if not any(node.name == "sqrt" for node in graph.nodes):
        return graph
    keyed = [node for node in graph.nodes if any(map(is_key, node.inputs))]
    loops = [node for node in keyed if node.name == "while"]
    uniforms = [node for node in keyed if node.params.get("name") == "_uniform"]
    for sampler, arity, seeds in (_BINOMIAL, 2, loops), (_TRIANGULAR, 3, uniforms):
        for key_type in {key.aval for node in seeds for key in node.inputs if is_key(key)}:
            reached = graph.downstream(v for node in seeds for v in node.outputs)
            for index, node in enumerate(graph.nodes):
                if node.outputs and node.outputs[0] in reached and not key_type.shape:
                    graph.nodes[index] = _folded(node, sampler, arity, key_type) or node
    return graph


def _folded(node: Node, sampler: Sampler, arity: int, key_type: ShapedArray) -> Node | None:
    value = node.outputs[0]
    if node.name not in ("select_n", "jit") or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    call, x64 = next(sampler.calls(value.aval)), jax.config.jax_enable_x64
    # Python numbers are weakly typed, and leave other casts behind than arrays do.
    for dtype, is_weak in itertools.product({value.dtype, default_float()}, (False, True)):
        like = jax.ShapeDtypeStruct(value.shape, dtype, weak_type=is_weak)
        pattern = _pattern(sampler, value.aval, x64, key_type, *[like] * arity)
        if found := match(pattern, value):
            function = Function(sampler.name, functools.partial(_draw, sampler, call, value.aval))
            return Node(function, {}, found, [value], node.location)
    return None


def _fold_multinomials(graph: Graph) -> None:
    """Make one draw of each multinomial whose chances come from a Dirichlet, to pair it with that.

    Any other stays a scan of binomials, of which a program may also return just the first few.
    """
    shares = graph.downstream(
        v for node in filter(_is_dirichlet, graph.nodes) for v in node.outputs
    )
    for index, node in enumerate(graph.nodes):
        value = node.outputs[0] if node.outputs else None
        scan = (
            node
            if node.name == "scan"
            else node.inputs[0].node
            if node.name == "transpose"
            else None
        )
        if value is None or value not in shares or scan is None or scan.name != "scan":
            continue
        value = node.outputs[-1]
        keys = [x for x in scan.inputs if is_key(x)]
        if len(keys) != 1 or not value.shape or not is_inexact(value):
            continue
        key_type, whole = keys[0].aval.update(shape=()), value.aval.update(weak_type=False)
        counts = whole.update(shape=whole.shape[:-1])
        pattern = reference(_multinomial, key_type, counts, whole, inline=lambda _: False)
        if found := match(pattern, value):
            call = functools.partial(_multinomial, shape=value.shape)
            function = Function("multinomial", functools.partial(_draw, _MULTINOMIAL, call, whole))
            graph.nodes[index] = Node(function, {}, found, [value], node.location)


def _multinomial(key: Array, n: Array, p: Array, shape: tuple[int, ...] | None = None) -> Array:
    return random.multinomial(key, n, jnp.broadcast_to(p, shape or p.shape), dtype=p.dtype)


def _is_dirichlet(node: Node) -> bool:
    source = getattr(getattr(node.params.get("call"), "operation", None), "source", None)
    return node.params.get("name") == "_dirichlet" or getattr(source, "label", "") == "Dirichlet"


@functools.lru_cache(maxsize=64)
def _pattern(sampler: Sampler, aval: ShapedArray, x64: bool, *inputs: Hashable) -> Graph:
    return reference(next(sampler.calls(aval)), *inputs, inline=lambda _: False)


def sampler_name(draw: Draw) -> str | None:
    """The function of jax.random behind a draw, if there is one."""
    return draw.source.recipe.sampler.name if isinstance(draw.source, SamplerSource) else None
