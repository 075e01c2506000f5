"""The support of each of TFP's distributions."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemsbok.ppl._support import (
    REAL,
    Measure,
    Support,
    counts,
    log_simplex,
    matrices,
    permutations,
    simplex,
    sphere,
    whole,
)
from gemsbok.ppl._tfp import is_from_tfp, tfb

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_SUPPORTS: dict[str, Callable[[Any], Support]] = {}


def support_of(distribution: Any) -> Support:
    """Where a distribution lives."""
    if hasattr(distribution, "known_support"):
        return distribution.known_support
    for cls in type(distribution).__mro__:
        if is_from_tfp(cls) and (rule := _SUPPORTS.get(cls.__name__.lstrip("_"))):
            return rule(distribution)
    return _unlisted(distribution)


def event_ndims(distribution: Any) -> int:
    rank = distribution.event_shape.rank  # which a few classes leave unknown
    return len(distribution.event_shape_tensor()) if rank is None else rank


def parameter(distribution: Any, name: str) -> Any:
    """A parameter as it was given, which is still concrete under jit where TFP's copy isn't."""
    value = distribution.parameters.get(name)
    return value if isinstance(value, np.ndarray | jax.Array) else getattr(distribution, name)


def correction(distribution: Any, value: Any) -> Any:
    """What TFP's log_prob lacks to be the density of TFP's own samples, if anything."""
    probs = distribution.parameters.get("probs")
    if probs is not None and type(distribution).__name__ == "Multinomial":
        return -distribution.total_count * jnp.log(probs.sum(-1))
    if probs is not None and distribution.parameter_properties()["probs"].event_ndims == 0:
        return jnp.where((probs < 0) | (probs > 1), np.nan, 0)
    # When asked for Cholesky factors, it still gives the density of the whole matrix.
    if not distribution.parameters.get("input_output_cholesky"):
        return None
    size, is_correlation = value.shape[-1], "dimension" in distribution.parameters
    powers = size - np.arange(size) - is_correlation
    return jnp.log(jnp.linalg.diagonal(value)) @ powers + (not is_correlation) * size * np.log(2)


def normal_log_prob(distribution: Any, value: Any) -> Any:
    """TFP divides twice for each element, and loses digits where the mean is far from zero."""
    loc, scale = (parameter(distribution, name) for name in ("loc", "scale"))
    gap = value if _is_just(loc, 0) else value - loc
    if _is_just(scale, 1):
        return -0.5 * gap**2 - _LOG_ROOT_TWO_PI
    standard = gap * (1 / scale) if scale.size < gap.size else gap / scale
    return -0.5 * standard**2 - (jnp.log(scale) + _LOG_ROOT_TWO_PI)


def _is_just(array: Any, number: float) -> bool:
    return not (isinstance(array, jax.core.Tracer) or array.ndim) and array.item() == number


def _register(names: str, rule: Support | Callable[[Any], Support]) -> None:
    _SUPPORTS.update(dict.fromkeys(names.split(), rule if callable(rule) else lambda _: rule))


def _size(distribution: Any) -> int:
    return distribution.event_shape[-1]


def _sampled(distribution: Any, measure: Measure, shape: str | None = "other") -> Support:
    """For a distribution whose own log_prob is trusted everywhere."""
    return Support(
        measure, example=lambda: distribution.sample(seed=jax.random.key(0)), shape=shape
    )


def _unlisted(distribution: Any) -> Support:
    dtypes = jax.tree.leaves(distribution.dtype)
    if not any(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return _sampled(distribution, Measure.DISCRETE)
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except NotImplementedError:
        bijector = None
    if bijector is None or len(dtypes) > 1:
        return _sampled(distribution, Measure.MIXED)
    return _image(distribution, bijector, _sampled(distribution, Measure.CONTINUOUS))


def _image(distribution: Any, bijector: Any, support: Support) -> Support:
    """A support, cut down to what a bijector reaches."""
    if not hasattr(distribution.event_shape, "rank"):  # a structure of arrays
        return support

    def condition(value: Any) -> Any:
        back = bijector.inverse(jnp.copy(value))
        again = bijector.forward(jax.tree.map(jnp.copy, back))
        tolerance = np.sqrt(jnp.finfo(jnp.result_type(again, float)).eps)
        fits = jnp.isclose(again, value, rtol=tolerance, atol=tolerance)
        if getattr(back, "shape", None) == fits.shape:
            fits &= jnp.isfinite(back)
        return fits.all(tuple(range(-event_ndims(distribution), 0)))

    return replace(support, condition=condition)


def parts_of(bijector: Any) -> list[Any]:
    """A bijector, and all that it is composed of."""
    inner = (
        [bijector.bijector]
        if isinstance(bijector, tfb.Invert)
        else getattr(bijector, "bijectors", ())
    )
    inner = inner.values() if isinstance(inner, dict) else inner
    return [bijector, *(part for each in inner for part in parts_of(each))]


def assumes_a_sign(bijector: Any) -> bool:
    """TFP inverts some bijectors as if no input were negative."""
    names = {type(part).__name__ for part in parts_of(bijector)}
    return not bijector._is_injective or not names.isdisjoint(["Power", "Square"])


def _transformed(d: Any) -> Support:
    base = support_of(d.distribution)
    is_forward = not isinstance(d.bijector, tfb.Invert)
    if is_forward and assumes_a_sign(d.bijector) and base.static_bounds()[0] < 0:
        raise NotImplementedError(
            f"{d.bijector.name} isn't one-to-one on negative numbers, where TFP would miss their "
            "mass. Write it as a simulator, whose density is derived."
        )
    shapes = jax.tree.leaves([d.event_shape, d.distribution.event_shape])
    if len(shapes) != 2 and not hasattr(d.distribution.event_shape, "rank"):
        return _sampled(d, Measure.MIXED)
    same_size = d.event_shape.num_elements() == d.distribution.event_shape.num_elements()

    def example() -> Any:
        shape = tuple(d.distribution.batch_shape + d.distribution.event_shape)
        return d.bijector.forward(
            jnp.broadcast_to(base.point(), shape).astype(d.distribution.dtype)
        )

    is_plain = same_size and base.shape in (None, "image")
    return _image(
        d,
        d.bijector,
        Support(base.measure, example=example, shape="image" if is_plain else "other"),
    )


def _regrouped(d: Any) -> Support:
    """Independent: the same values, with more axes in an event."""
    base = support_of(d.distribution)
    axes = tuple(range(event_ndims(d.distribution) - event_ndims(d), 0))
    if (condition := base.condition) is None:
        return base
    return replace(base, condition=lambda x: condition(x).all(axes))


def _repeated(d: Any) -> Support:
    """Sample: new axes between the batch's and the event's."""
    inner = d.distribution
    base, added = support_of(inner), event_ndims(d) - event_ndims(inner)

    def spread(array: Any) -> Any:
        array = jnp.broadcast_to(array, tuple(inner.batch_shape + inner.event_shape))
        first = len(inner.batch_shape)
        return jnp.expand_dims(array, tuple(range(first, first + added)))

    example = base.example and (lambda: spread(base.point()))
    return replace(base.mapped(spread), condition=None, example=example)


def _hull(supports: list[Support], d: Any) -> Support:
    """A box around several supports. Their own log_probs rule out the gaps."""
    if len({support.measure for support in supports}) > 1:
        raise NotImplementedError(
            f"{type(d).__name__} joins discrete and continuous parts, and TFP would add a mass to "
            "a density. Write it as a simulator with jnp.where, or use Inflated."
        )
    first = supports[0]
    if any(support.shape for support in supports):
        same = all(support.shape == first.shape != "other" for support in supports)
        return replace(
            _sampled(d, first.measure, first.shape if same else "other"), free=first.free
        )

    def extreme(bounds: list[Any], pick: Any) -> Any:
        if any(bound is None for bound in bounds):
            return None
        xp = jnp if any(isinstance(bound, jax.Array) for bound in bounds) else np
        return getattr(xp, pick)(xp.stack(xp.broadcast_arrays(*bounds)), axis=0)

    return Support(
        first.measure,
        extreme([support.low for support in supports], "min"),
        extreme([support.high for support in supports], "max"),
        is_open=all(support.is_open for support in supports),
        is_whole=all(support.is_whole for support in supports),
        example=first.point,
    )


def _same_family(d: Any) -> Support:
    parts = d.components_distribution
    base, axis = support_of(parts), -1 - event_ndims(parts)
    shape = tuple(parts.batch_shape + parts.event_shape)

    def component(index: int) -> Support:
        def take(array: Any) -> Any:
            return jnp.take(jnp.broadcast_to(array, shape), index, axis)

        return replace(base.mapped(take), example=lambda: take(base.point()))

    is_uniform = all(bound is None or np.ndim(bound) == 0 for bound in (base.low, base.high))
    return _hull([component(i) for i in range(1 if is_uniform else shape[axis])], d)


def _inflated(d: Any) -> Support:
    base = support_of(d.distribution)
    if base.measure is Measure.DISCRETE and base.is_whole and base.shape is None:
        return replace(whole(None), example=base.point)
    measure = Measure.DISCRETE if base.measure is Measure.DISCRETE else Measure.MIXED
    return Support(measure, example=base.point, shape="other")


def _like(part: Callable[[Any], Any]) -> Callable[[Any], Support]:
    """For a distribution that scores its values by a part, which checks them itself."""

    def rule(d: Any) -> Support:
        base = support_of(part(d))
        if base.shape is None and all(np.ndim(bound) == 0 for bound in (base.low, base.high)):
            return replace(base, example=None)
        return _sampled(d, base.measure)

    return rule


def _atoms(values: Any, d: Any) -> Support:
    is_known = not isinstance(values, jax.core.Tracer) and not d.event_shape.rank
    known = np.unique(np.asarray(values)) if is_known else None
    return replace(_sampled(d, Measure.DISCRETE), values=known)


def _extreme_value(d: Any) -> Support:
    edge = d.loc - d.scale / jnp.where(d.concentration == 0, 1, d.concentration)
    low, high = (
        jnp.where(d.concentration > 0, edge, -np.inf),
        jnp.where(d.concentration < 0, edge, np.inf),
    )
    return Support(low=low, high=high, is_open=True, example=lambda: d.loc)


def _generalized_pareto(d: Any) -> Support:
    return Support(low=parameter(d, "loc"), high=_extreme_value(d).high)


def _matrices(is_correlation: bool, is_cholesky: bool = False) -> Callable[[Any], Support]:
    def rule(d: Any) -> Support:
        as_factor = is_cholesky or d.input_output_cholesky
        return matrices(_size(d), is_cholesky=as_factor, is_correlation=is_correlation)

    return rule


def _classes(d: Any) -> Support:
    given = d.parameters["probs" if d.parameters["logits"] is None else "logits"]
    return whole(0, np.shape(given)[-1] - 1)


_register(
    """Cauchy DoublesidedMaxwell ExpGamma ExpInverseGamma ExponentiallyModifiedGaussian
    GaussianProcess GeneralizedNormal Gumbel Horseshoe JohnsonSU LambertWNormal Laplace
    LinearGaussianStateSpaceModel Logistic MatrixNormalLinearOperator MatrixTLinearOperator Moyal
    MultivariateNormalDiagPlusLowRankCovariance MultivariateNormalLinearOperator
    MultivariateStudentTLinearOperator Normal NormalInverseGaussian SigmoidBeta SinhArcsinh
    StudentT StudentTProcess TwoPieceNormal TwoPieceStudentT""",
    REAL,
)
_register(
    "BetaQuotient Chi Chi2 Exponential Gamma GammaGamma HalfNormal NoncentralChi2 Weibull",
    Support(low=0),
)
_register("InverseGamma InverseGaussian LogLogistic LogNormal", Support(low=0, is_open=True))
_register("HalfCauchy HalfStudentT", lambda d: Support(low=parameter(d, "loc")))
_register("Pareto", lambda d: Support(low=parameter(d, "scale")))
_register("Beta ContinuousBernoulli Kumaraswamy", Support(low=0, high=1))
_register("LogitNormal RelaxedBernoulli", Support(low=0, high=1, is_open=True))
_register(
    "Bates PERT Triangular TruncatedCauchy TruncatedNormal Uniform",
    lambda d: Support(low=parameter(d, "low"), high=parameter(d, "high")),
)
_register("VonMises", Support(low=-np.pi, high=np.pi))
_register("GeneralizedExtremeValue", _extreme_value)
_register("GeneralizedPareto", _generalized_pareto)

_register("Bernoulli ProbitBernoulli", whole(0, 1))
_register("BetaBinomial Binomial", lambda d: whole(0, parameter(d, "total_count")))
_register("Categorical", _classes)
_register("OrderedLogistic StoppingRatioLogistic", lambda d: whole(0, d.cutpoints.shape[-1]))
_register("Geometric NegativeBinomial Poisson PoissonLogNormalQuadratureCompound", whole())
_register("Zipf", whole(1))
_register("Skellam", whole(None))
_register("QuantizedDistribution", lambda d: whole(parameter(d, "low"), parameter(d, "high")))
_register("Deterministic VectorDeterministic", lambda d: _atoms(parameter(d, "loc"), d))
_register("Empirical", lambda d: _atoms(parameter(d, "samples"), d))
_register("FiniteDiscrete", lambda d: _atoms(parameter(d, "outcomes"), d))
_register("DirichletMultinomial Multinomial", lambda d: counts(_size(d), d.total_count))
_register("OneHotCategorical", lambda d: replace(counts(_size(d), 1), values=np.eye(_size(d))))
_register("DeterminantalPointProcess", whole(0, 1))
_register("PlackettLuce", lambda d: permutations(_size(d)))

_register("Dirichlet FlatDirichlet", lambda d: simplex(_size(d)))
_register("RelaxedOneHotCategorical", lambda d: simplex(_size(d), is_open=True))
_register("ExpRelaxedOneHotCategorical", lambda d: log_simplex(_size(d)))
_register("PowerSpherical SphericalUniform VonMisesFisher", lambda d: sphere(_size(d)))
_register("LKJ", _matrices(is_correlation=True))
_register("CholeskyLKJ", _matrices(is_correlation=True, is_cholesky=True))
_register("WishartLinearOperator", _matrices(is_correlation=False))

_register("TransformedDistribution", _transformed)
_register("Independent", _regrouped)
_register("Sample", _repeated)
_register("BatchBroadcast Masked", lambda d: support_of(d.distribution))
_register("BatchReshape", _like(lambda d: d.distribution))
_register("HiddenMarkovModel", _like(lambda d: d.observation_distribution))
_register("MarkovChain", lambda d: _sampled(d, support_of(d.initial_state_prior).measure))
_register("Autoregressive", lambda d: _sampled(d, support_of(d.distribution0).measure))
_register("Mixture", lambda d: _hull([support_of(part) for part in d.components], d))
_register("MixtureSameFamily", _same_family)
_register("BatchConcat Blockwise", lambda d: _sampled(d, Measure.MIXED))
_register("Inflated", _inflated)
