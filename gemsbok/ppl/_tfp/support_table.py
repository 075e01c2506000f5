"""The support of each of TFP's families. Those that wrap others are in `wrapper_supports`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import always
from gemsbok._jaxpr import own_settings
from gemsbok.ppl._tfp.load import Bijector, Distribution, is_from_tfp
from gemsbok.ppl._tfp.support import REAL, Measure, Support, concrete, integer_range

# By class name: a distribution's support. A subclass inherits its parent's rule.
SUPPORTS: dict[str, Callable[[Distribution], Support]] = {}


@own_settings()
def support_of(distribution: Distribution) -> Support:
    """Where a distribution lives."""
    if hasattr(distribution, "known_support"):
        return distribution.known_support
    for name in lineage(type(distribution)):
        if rule := SUPPORTS.get(name):
            return rule(distribution)
    return _unlisted(distribution)


def lineage(cls: type) -> list[str]:
    """The names of TFP's classes that a class inherits from, the nearest first."""
    return [each.__name__.lstrip("_") for each in cls.__mro__ if is_from_tfp(each)]


def is_structure(distribution: Distribution) -> bool:
    """Whether its value is several arrays."""
    return not hasattr(distribution.event_shape, "rank")


def event_ndims(distribution: Distribution) -> int:
    rank = distribution.event_shape.rank  # which a few classes leave unknown
    return len(distribution.event_shape_tensor()) if rank is None else rank


def parameter(distribution: Distribution, name: str) -> Any:
    """A parameter as it was given, which is still concrete under jit where TFP's copy isn't."""
    value = distribution.parameters.get(name)
    return value if isinstance(value, np.ndarray | jax.Array) else getattr(distribution, name)


def _enter(names: str, rule: Support | Callable[[Distribution], Support]) -> None:
    SUPPORTS.update(dict.fromkeys(names.split(), rule if callable(rule) else lambda _: rule))


def _size(distribution: Distribution) -> int:
    return distribution.event_shape[-1]


def sampled(d: Distribution, measure: Measure, shape: str | None = "other") -> Support:
    """A support with no bounds, for a distribution whose own log_prob is trusted everywhere."""
    return Support(measure, example=lambda: d.sample(seed=jax.random.key(0)), shape=shape)


def _unlisted(distribution: Distribution) -> Support:
    dtypes = jax.tree.leaves(distribution.dtype)
    is_declared = "DiscreteDistributionMixin" in lineage(type(distribution))
    if is_declared or not any(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return sampled(distribution, Measure.DISCRETE)
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except NotImplementedError:
        bijector = None
    if bijector is None or len(dtypes) > 1:
        return sampled(distribution, Measure.MIXED)
    return reached(distribution, bijector, sampled(distribution, Measure.CONTINUOUS))


def reached(distribution: Distribution, bijector: Bijector, support: Support) -> Support:
    """A support, cut down to what a bijector reaches."""
    if is_structure(distribution):
        return support

    def condition(value: Array) -> Array:
        back = bijector.inverse(jnp.copy(value))
        again = bijector.forward(jax.tree.map(jnp.copy, back))
        tolerance = np.sqrt(jnp.finfo(jnp.result_type(again, float)).eps)
        fits = jnp.isclose(again, value, rtol=tolerance, atol=tolerance)
        if getattr(back, "shape", None) == fits.shape:
            fits &= jnp.isfinite(back)
        return fits.all(tuple(range(-event_ndims(distribution), 0)))

    return replace(support, condition=condition)


def _atoms(values: Array, d: Distribution, nearest: Callable[[Array], Array]) -> Support:
    is_known = not isinstance(values, jax.core.Tracer) and not d.event_shape.rank
    known = np.unique(np.asarray(values)) if is_known else None
    return replace(sampled(d, Measure.DISCRETE), values=known, nearest=nearest)


def closest(candidates: Array, value: Array, axis: int, event_ndims: int) -> Array:
    """Of the events along a negative axis of the candidates, the one closest to each value."""
    gaps = jnp.abs(candidates * 1.0 - jnp.expand_dims(value, axis))
    distance = gaps.sum(tuple(range(-event_ndims, 0)), keepdims=True)
    best = jnp.argmin(jnp.nan_to_num(distance, nan=np.inf), axis, keepdims=True)
    return jnp.take_along_axis(jnp.broadcast_to(candidates, gaps.shape), best, axis).squeeze(axis)


def _one_point(d: Distribution) -> Support:
    loc = parameter(d, "loc")
    return _atoms(loc, d, lambda x: jnp.broadcast_arrays(loc, x)[0])


def _listed(d: Distribution, name: str) -> Support:
    points, ndims = parameter(d, name), event_ndims(d)
    return _atoms(points, d, lambda x: closest(points, x, -1 - ndims, ndims))


def _extreme_value(d: Distribution) -> Support:
    edge = d.loc - d.scale / jnp.where(d.concentration == 0, 1, d.concentration)
    low = jnp.where(d.concentration > 0, edge, -np.inf)
    high = jnp.where(d.concentration < 0, edge, np.inf)
    return Support(low=low, high=high, is_open=True, example=lambda: d.loc)


def _generalized_pareto(d: Distribution) -> Support:
    is_endless = always(concrete(parameter(d, "concentration")) >= 0)
    return Support(low=parameter(d, "loc"), high=None if is_endless else _extreme_value(d).high)


def _named(shape: str, example: np.ndarray, condition: Callable[[Array], Array]) -> Support:
    return Support(condition=condition, example=lambda: example, shape=shape)


def _simplex(size: int, *, is_open: bool = False) -> Support:
    plane = _named("simplex", np.full(size, 1 / size), lambda x: _is_near(x.sum(-1), 1))
    return replace(plane, low=0, is_open=is_open, free=np.arange(size) < size - 1)


def _log_simplex(size: int) -> Support:
    centre = np.full(size, -np.log(size))
    return _named("log_simplex", centre, lambda x: _is_near(jax.nn.logsumexp(x, -1), 0))


def _sphere(size: int) -> Support:
    return _named("sphere", np.full(size, size**-0.5), lambda x: _is_near(jnp.sum(x * x, -1), 1))


def _counts(size: int, total: Array | int) -> Support:
    """Whole numbers that sum to the total."""
    return replace(
        integer_range(),
        condition=lambda x: x.sum(-1) == total,
        example=lambda: jnp.expand_dims(total, -1) * (np.arange(size) == 0),
        shape="counts",
    )


def _permutations(size: int) -> Support:
    places = np.arange(size)
    orders = _named("permutation", places, lambda x: (jnp.sort(x, -1) == places).all(-1))
    return replace(orders, measure=Measure.DISCRETE, low=0, is_integer=True)


def _matrices(d: Distribution, *, is_correlation: bool, is_cholesky: bool = False) -> Support:
    """Positive-definite matrices or their Cholesky factors, perhaps with a unit diagonal."""
    size, is_cholesky = _size(d), is_cholesky or d.input_output_cholesky

    def condition(x: Array) -> Array:
        if is_cholesky:
            factor, fits = x, (jnp.triu(x, 1) == 0).all((-2, -1))
            variances = jnp.sum(x * x, -1)
        else:
            factor, variances = jnp.linalg.cholesky(x), jnp.linalg.diagonal(x)
            size = jnp.abs(x).max((-2, -1), keepdims=True)
            fits = _is_near((x - x.mT) / size, 0).all((-2, -1))
        fits &= (jnp.linalg.diagonal(factor) > 0).all(-1)
        return fits & _is_near(variances, 1).all(-1) if is_correlation else fits

    name = "correlation" if is_correlation else "covariance"
    support = _named(f"{name}_cholesky" if is_cholesky else name, np.eye(size), condition)
    return replace(support, free=np.tri(size, k=-int(is_correlation), dtype=bool))


def _is_near(value: Array, target: float) -> Array:
    # Wide enough for values that were once float32.
    return jnp.abs(value - target) <= 2e-5


def _between_its_bounds(d: Distribution) -> Support:
    return Support(low=parameter(d, "low"), high=parameter(d, "high"))


def _classes(d: Distribution) -> Support:
    given = d.parameters["probs" if d.parameters["logits"] is None else "logits"]
    return integer_range(0, np.shape(given)[-1] - 1)


_enter(
    """Cauchy DoublesidedMaxwell ExpGamma ExpInverseGamma ExponentiallyModifiedGaussian
    GaussianProcess GeneralizedNormal Gumbel Horseshoe JohnsonSU LambertWNormal Laplace
    LinearGaussianStateSpaceModel Logistic MatrixNormalLinearOperator MatrixTLinearOperator Moyal
    MultivariateNormalDiagPlusLowRankCovariance MultivariateNormalLinearOperator
    MultivariateStudentTLinearOperator Normal NormalInverseGaussian SigmoidBeta SinhArcsinh
    StudentT StudentTProcess TwoPieceNormal TwoPieceStudentT""",
    REAL,
)
_enter("Chi Chi2 Exponential Gamma GammaGamma NoncentralChi2", Support(low=0))
_enter("BetaQuotient HalfNormal Weibull", Support(low=0))
_enter("InverseGamma InverseGaussian LogLogistic LogNormal", Support(low=0, is_open=True))
_enter("HalfCauchy HalfStudentT", lambda d: Support(low=parameter(d, "loc")))
_enter("Pareto", lambda d: Support(low=parameter(d, "scale")))
_enter("Beta ContinuousBernoulli Kumaraswamy", Support(low=0, high=1))
_enter("LogitNormal RelaxedBernoulli", Support(low=0, high=1, is_open=True))
_enter("Bates PERT Triangular TruncatedCauchy TruncatedNormal Uniform", _between_its_bounds)
_enter("VonMises", Support(low=-np.pi, high=np.pi))
_enter("GeneralizedExtremeValue", _extreme_value)
_enter("GeneralizedPareto", _generalized_pareto)

_enter("Bernoulli ProbitBernoulli", integer_range(0, 1))
_enter("BetaBinomial Binomial", lambda d: integer_range(0, parameter(d, "total_count")))
_enter("Categorical", _classes)
_enter("OrderedLogistic StoppingRatioLogistic", lambda d: integer_range(0, d.cutpoints.shape[-1]))
_enter("Geometric NegativeBinomial Poisson PoissonLogNormalQuadratureCompound", integer_range())
_enter("Zipf", integer_range(1))
_enter("Skellam", integer_range(None))
_enter("QuantizedDistribution", lambda d: integer_range(parameter(d, "low"), parameter(d, "high")))
_enter("Deterministic VectorDeterministic", _one_point)
_enter("Empirical", lambda d: _listed(d, "samples"))
_enter("FiniteDiscrete", lambda d: _listed(d, "outcomes"))
_enter("DirichletMultinomial Multinomial", lambda d: _counts(_size(d), d.total_count))
_enter("OneHotCategorical", lambda d: replace(_counts(_size(d), 1), values=np.eye(_size(d))))
_enter("DeterminantalPointProcess", integer_range(0, 1))
_enter("PlackettLuce", lambda d: _permutations(_size(d)))

_enter("Dirichlet FlatDirichlet", lambda d: _simplex(_size(d)))
_enter("RelaxedOneHotCategorical", lambda d: _simplex(_size(d), is_open=True))
_enter("ExpRelaxedOneHotCategorical", lambda d: _log_simplex(_size(d)))
_enter("PowerSpherical SphericalUniform VonMisesFisher", lambda d: _sphere(_size(d)))
_enter("LKJ", lambda d: _matrices(d, is_correlation=True))
_enter("CholeskyLKJ", lambda d: _matrices(d, is_correlation=True, is_cholesky=True))
_enter("WishartLinearOperator", lambda d: _matrices(d, is_correlation=False))
