"""What a bijector does, found from the simple bijectors that it is composed of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import PyTree
from gemsbok.ppl._tfp.load import Bijector, is_from_tfp, tfb, unwrapped_class, with_static_shapes
from gemsbok.ppl._tfp.support import Support

# These only move elements about, or combine other bijectors.
REARRANGING = frozenset(
    """Blockwise Chain Identity Invert JointMap Permute Reshape Restructure Split
    Transpose""".split()  # noqa: SIM905
)
# Functions of one number that are monotone wherever they are one-to-one. A test walks them.
MONOTONE = frozenset(
    """Exp Expm1 FrechetCDF GeneralizedExtremeValueCDF GeneralizedPareto GompertzCDF GumbelCDF
    Identity KumaraswamyCDF LambertWTail Log Log1p MoyalCDF NormalCDF Power PowerTransform
    RationalQuadraticSpline RayleighCDF Scale Shift ShiftedGompertzCDF Sigmoid Sinh SinhArcsinh
    SoftClip Softfloor Softplus Softsign Square Tanh WeibullCDF""".split()  # noqa: SIM905
)


class BijectorStep(NamedTuple):
    """A bijector that is no chain, in one of its directions."""

    bijector: Any
    is_inverted: bool

    @property
    def name(self) -> str | None:
        return name_of(self.bijector)

    def forward(self, x: PyTree) -> PyTree:
        return (inverse if self.is_inverted else forward)(self.bijector, x)

    def inverse(self, y: PyTree) -> PyTree:
        return (forward if self.is_inverted else inverse)(self.bijector, y)

    def is_rising(self) -> Array | bool:
        """For a monotone step, whether it is increasing. Only a few may be otherwise."""
        if self.name == "Scale":
            return self.bijector.scale is None or self.bijector.scale > 0
        if self.name == "Power":
            return self.bijector.power > 0
        return self.name in MONOTONE or self.bijector._internal_is_increasing()

    def image(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Where a monotone step or a reciprocal sends an interval. An end may be NaN: unknown."""
        if self.name == "Reciprocal":
            is_split = (low < 0) & (high > 0)
            start = jnp.where(is_split | (high == 0), -np.inf, 1 / high)
            return start, jnp.where(is_split | (low == 0), np.inf, 1 / low)
        # Some bijectors give NaN at infinity, and their limit at a large number.
        most = jnp.finfo(low.dtype).max ** 0.45

        def at(end: Array) -> Array:
            exact = self.forward(end)
            nearly = self.forward(jnp.clip(end, -most, most))
            return jax.lax.stop_gradient(jnp.where(jnp.isnan(exact), nearly, exact))

        first, second = at(low), at(high)
        is_swapped = first > second
        return jnp.where(is_swapped, second, first), jnp.where(is_swapped, first, second)


def ends_of(support: Support, dtype: np.dtype) -> tuple[Array, Array]:
    """The bounds of a support as arrays, infinite where there is none."""
    (low, high), dtype = support.ends, jnp.result_type(dtype, float)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(low, dtype), jnp.asarray(high, dtype)


def forward(bijector: Bijector, x: PyTree) -> PyTree:
    # A copy misses TFP's cache, which would hand back what an earlier call was given.
    return with_static_shapes(bijector.forward, jax.tree.map(jnp.copy, x))


def inverse(bijector: Bijector, y: PyTree) -> PyTree:
    x = with_static_shapes(bijector.inverse, jax.tree.map(jnp.copy, y))
    return x if bijector._is_injective else x[-1]  # the one that isn't negative


def name_of(bijector: Bijector) -> str | None:
    """TFP's name for a bijector's class, or None if it is a user's."""
    cls = unwrapped_class(bijector)
    return cls.__name__.lstrip("_") if is_from_tfp(cls) else None


def steps_of(bijector: Bijector) -> list[BijectorStep]:
    """The steps of a bijector, in the order in which they are applied."""
    if name_of(bijector) == "Invert":
        inner = reversed(steps_of(bijector.bijector))
        return [BijectorStep(step.bijector, not step.is_inverted) for step in inner]
    if name_of(bijector) == "Chain":
        return [step for part in reversed(bijector.bijectors) for step in steps_of(part)]
    return [BijectorStep(bijector, False)]


def parts_of(bijector: Bijector) -> list[Any]:
    """A bijector, and all that it is composed of."""
    is_inverted = isinstance(bijector, tfb.Invert) or name_of(bijector) == "Invert"
    inner = [bijector.bijector] if is_inverted else getattr(bijector, "bijectors", ())
    inner = inner.values() if isinstance(inner, dict) else inner
    return [bijector, *(part for each in inner for part in parts_of(each))]


def assumes_a_sign(bijector: Bijector) -> bool:
    """TFP inverts some bijectors as if no input were negative."""
    names = {type(part).__name__ for part in parts_of(bijector)}
    return not bijector._is_injective or not names.isdisjoint(["Power", "Square"])


def keeps_elements_apart(bijector: Bijector) -> bool:
    """Whether each element of the result is a function of one element of the input."""
    return all(name_of(part) in REARRANGING or part._is_scalar for part in parts_of(bijector))


def only_moves(bijector: Bijector) -> bool:
    return all(name_of(part) in REARRANGING for part in parts_of(bijector))


def floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), tree)


def jvp(bijector: Bijector, x: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """A bijector's result at floats, and its derivative along the tangents."""
    return jax.jvp(lambda x: floats(forward(bijector, x)), [x], [tangents])


def moved_like(bijector: Bijector, x: PyTree, marks: PyTree) -> PyTree:
    """Marks on the elements of x, moved to where a bijector puts those elements."""
    if bijector._is_scalar:
        return marks
    x = floats(x)
    tangents = jax.tree.map(lambda mark, x: jnp.where(mark, np.nan, 0 * x), marks, x)
    return jax.tree.map(jnp.isnan, jvp(bijector, x, tangents)[1])


def folds(step: BijectorStep) -> bool:
    """Whether a step would send a negative number where it sends a positive one."""
    return not step.is_inverted and assumes_a_sign(step.bijector)
