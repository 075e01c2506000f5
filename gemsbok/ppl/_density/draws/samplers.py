"""The distribution behind each of jax.random's samplers, and how a call of one is recognised.

Most samplers leave a jit with a name such as `_normal` in the jaxpr. A user's jit may have that
name too, so the name only picks the candidates: each is traced, and must give the very same jaxpr.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from gemsbok._jaxpr import (
    Function,
    Graph,
    Node,
    Value,
    is_inexact,
    is_key,
    is_same_jit,
    match,
    reference,
)
from gemsbok.ppl import distributions
from gemsbok.ppl._density.draws import arguments
from gemsbok.ppl._density.draws.arguments import Stray, Strays, if_negative
from gemsbok.ppl._sites.draws import DistributionSource, Draw
from gemsbok.ppl._tfp import extra_distributions as extra
from gemsbok.ppl._tfp.load import Distribution
from gemsbok.ppl._tfp.parameters import default_float
from gemsbok.ppl._tfp.templates import DistributionBuilder

d: Any = distributions  # whose classes are made on demand, so a type checker can't see them


@dataclass(frozen=True, eq=False)
class Sampler:
    """A function of jax.random, and its distribution given the arrays that follow the key.

    `options` lists the static keywords with which it may have been called.
    """

    name: str
    distribution: Callable[..., Any]
    options: tuple[Mapping[str, Any], ...] = ({},)
    event_ranks: tuple[int, ...] = ()  # of the parameters, if any isn't 0
    keywords: tuple[str, ...] = ()  # the parameters' names, if they don't follow the key
    event_ndims: int = 0
    # These take the draw's dtype and the parameters. The first gives them as JAX reads them.
    reads: Callable[..., Sequence[Array]] = lambda dtype, *params: params
    strays: Strays | None = None

    def calls(self, aval: ShapedArray) -> Iterator[Callable[..., Any]]:
        """The ways in which the function may have been called to give that type."""
        batch = aval.shape[: aval.ndim - self.event_ndims]
        # The empty shape, and the one that double_sided_maxwell extends, give other jaxprs.
        shapes = [batch, None, *(batch[:n] for n in range(len(batch)))]
        for shape, options in itertools.product(shapes, self.options):
            yield functools.partial(self._call, shape, aval, options)

    def _call(
        self,
        shape: tuple[int, ...] | None,
        aval: ShapedArray,
        options: Mapping[str, object],
        key: Array,
        *params: Array,
    ) -> Array:
        named = {"shape": shape, **options, **dict(zip(self.keywords, params, strict=False))}
        if self.name != "bernoulli":
            named["dtype"] = aval.dtype
        if self.name == "permutation":
            named = {}
        if self.name == "ball":
            named["d"] = aval.shape[-1]
        return getattr(random, self.name)(key, *params[len(self.keywords) :], **named)


def _multivariate_normal(mean: Array, cov: Array) -> Distribution:
    return d.MultivariateNormalTriL(mean, jnp.linalg.cholesky(cov))


_MODES: tuple[dict[str, Any], ...] = ({}, {"mode": "high"}, {"mode": "highest"}, {"mode": "low"})

# By the name of the jit that each one binds. The name only says what to compare with.
_IN_A_JIT = {
    f"_{sampler.name}": [sampler]
    for sampler in [
        Sampler("ball", extra.ball, keywords=("p",), event_ndims=1),
        Sampler(
            "bernoulli",
            lambda p: d.Bernoulli(probs=arguments.chance(p)),
            _MODES,
            strays=arguments.of_bernoulli,
        ),
        Sampler("beta", lambda a, b: d.Beta(a, b), strays=if_negative("a", "b")),
        Sampler("cauchy", lambda: d.Cauchy(0, 1)),
        Sampler("chisquare", lambda df: d.Chi2(df), strays=if_negative("df")),
        Sampler("dirichlet", lambda alpha: d.Dirichlet(alpha), event_ranks=(1,), event_ndims=1),
        Sampler("double_sided_maxwell", lambda loc, scale: d.DoublesidedMaxwell(loc, abs(scale))),
        Sampler("exponential", lambda: d.Exponential(1)),
        Sampler("f", extra.fisher, strays=if_negative("dfnum", "dfden")),
        Sampler("gamma", lambda a: d.Gamma(a, 1), strays=if_negative("shape")),
        Sampler(
            "generalized_normal",
            lambda p: d.GeneralizedNormal(0, 1, p),
            strays=if_negative("power"),
        ),
        Sampler("geometric", extra.trials_until_success, strays=arguments.of_geometric),
        Sampler("gumbel", lambda: d.Gumbel(0, 1), _MODES),
        Sampler("laplace", lambda: d.Laplace(0, 1)),
        Sampler("logistic", lambda: d.Logistic(0, 1)),
        Sampler("maxwell", lambda: d.Chi(3)),
        Sampler(
            "multivariate_normal",
            _multivariate_normal,
            ({"method": "cholesky"}, {"method": "eigh"}),
            event_ranks=(1, 2),
            event_ndims=1,
        ),
        Sampler("normal", lambda: d.Normal(0, 1)),
        Sampler("pareto", lambda b: d.Pareto(b, 1), strays=if_negative("exponent")),
        Sampler("poisson", lambda rate: d.Poisson(rate), strays=arguments.of_poisson),
        Sampler(
            "rademacher",
            lambda: d.FiniteDiscrete([-1.0, 1.0], probs=[0.5, 0.5]),
            strays=arguments.of_rademacher,
        ),
        Sampler(
            "randint", extra.integers, keywords=("minval", "maxval"), reads=arguments.integer_bounds
        ),
        Sampler(
            "rayleigh",
            lambda scale: d.Weibull(2, scale * np.sqrt(2).item()),
            strays=if_negative("scale"),
        ),
        Sampler("t", lambda df: d.StudentT(df, 0, 1), strays=if_negative("df")),
        Sampler(
            "truncated_normal",
            lambda low, high: d.TruncatedNormal(0, 1, low, high),
            strays=arguments.of_truncated_normal,
        ),
        Sampler(
            "uniform",
            lambda low, high: d.Uniform(low, high),
            keywords=("minval", "maxval"),
            strays=arguments.of_uniform,
        ),
        Sampler("wald", lambda mean: d.InverseGaussian(mean, 1), strays=if_negative("mean")),
        Sampler(
            "weibull_min",
            lambda scale, power: d.Weibull(power, scale),
            strays=if_negative("scale", "concentration"),
        ),
    ]
}
_IN_A_JIT["_gamma"].append(
    Sampler("loggamma", lambda a: d.ExpGamma(a, 1), strays=if_negative("shape"))
)
_IN_A_JIT["_multivariate_normal"].append(
    replace(
        _IN_A_JIT["_multivariate_normal"][0],
        options=({"method": "svd"},),
        reads=arguments.symmetric_only,
    )
)
_IN_A_JIT["_shuffle"] = [Sampler("permutation", extra.shuffles, event_ranks=(1,), event_ndims=1)]

# JAX inlines these, so they are found by their structure, given the number of parameters.
_INLINED = {
    "_binomial": (
        Sampler("binomial", lambda n, p: d.Binomial(n, probs=p), reads=arguments.trials_and_chance),
        2,
    ),
    "_triangular": (
        Sampler(
            "triangular",
            lambda a, peak, b: d.Triangular(a, b, peak),
            strays=arguments.of_triangular,
        ),
        3,
    ),
}
JIT_NAMES = frozenset([*_IN_A_JIT, *_INLINED])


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

    def __init__(
        self, recipe: _SamplerBuilder, call: Callable[..., Any], aval: ShapedArray
    ) -> None:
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
        return SamplerSource(smaller, next(recipe.sampler.calls(row)), row)


def _draw(
    sampler: Sampler, call: Callable[..., Any], aval: ShapedArray, key: Array, *params: Array
) -> Array:
    is_traced = [isinstance(param, jax.core.Tracer) for param in params]
    fixed = tuple(None if t else np.asarray(p) for p, t in zip(params, is_traced, strict=True))
    recipe = _SamplerBuilder(
        sampler, fixed, aval.shape[: aval.ndim - sampler.event_ndims], aval.dtype
    )
    traced = list(itertools.compress(params, is_traced))
    return SamplerSource(recipe, call, aval).sample(key, traced)[0]


def recognise_jit(params: Mapping[str, Any]) -> Callable[..., Any] | None:
    """If a jit is one of the samplers, a function that makes the same draw as one operation."""
    body: ClosedJaxpr = params["jaxpr"]
    if params["name"] not in _IN_A_JIT or len(body.out_avals) != 1 or not body.in_avals:
        return None
    key, aval = body.in_avals[0], body.out_avals[0]
    if not is_key(key) or key.shape or jnp.issubdtype(aval.dtype, jnp.complexfloating):
        return None
    for sampler in _IN_A_JIT[params["name"]]:
        for call in sampler.calls(aval) if aval.ndim >= sampler.event_ndims else ():
            if (sampler.name != "permutation" or aval.ndim == 1) and is_same_jit(call, body):
                return functools.partial(_draw, sampler, call, aval)
    return None


def fold_inlined(graph: Graph) -> Graph:
    """The graph, with each use of an inlined sampler as one node."""
    seeds = [node for node in graph.nodes if any(map(is_key, node.inputs))]
    wanted = {
        "_binomial": [node for node in seeds if node.name == "while"],
        "_triangular": [node for node in seeds if node.params.get("name") == "_uniform"],
    }
    if not any(node.name == "sqrt" for node in graph.nodes):
        return graph
    for name, (sampler, arity) in _INLINED.items():
        for key_type in {key.aval for node in wanted[name] for key in node.inputs if is_key(key)}:
            reached = graph.downstream(v for node in wanted[name] for v in node.outputs)
            for index, node in enumerate(graph.nodes):
                if node.outputs and node.outputs[0] in reached and not key_type.shape:
                    graph.nodes[index] = _folded(node, sampler, arity, key_type) or node
    return graph


def _folded(node: Node, sampler: Sampler, arity: int, key_type: ShapedArray) -> Node | None:
    value: Value = node.outputs[0]
    if node.name not in ("select_n", "jit") or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    call = next(sampler.calls(value.aval))
    # Python numbers are weakly typed, and leave other casts behind than arrays do.
    for dtype, is_weak in itertools.product({value.dtype, default_float()}, (False, True)):
        like = jax.ShapeDtypeStruct(value.shape, dtype, weak_type=is_weak)
        pattern = _pattern(sampler, arity, key_type, value.aval, like, jax.config.jax_enable_x64)
        if found := match(pattern, value):
            function = Function(sampler.name, functools.partial(_draw, sampler, call, value.aval))
            return Node(function, {}, found, [value], node.location)
    return None


@functools.lru_cache(maxsize=64)
def _pattern(
    sampler: Sampler,
    arity: int,
    key_type: ShapedArray,
    aval: ShapedArray,
    like: jax.ShapeDtypeStruct,
    x64: bool,
) -> Graph:
    return reference(next(sampler.calls(aval)), key_type, *[like] * arity, inline=lambda _: False)


def sampler_name(draw: Draw) -> str | None:
    """The function of jax.random behind a draw, if there is one."""
    return draw.source.recipe.sampler.name if isinstance(draw.source, SamplerSource) else None
