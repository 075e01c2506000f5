"""The entries of the table of primitives that are elementwise and strictly monotone.

To add one, put its `Curve` in `_UNARY`, or in `MONOTONE` if it has several operands. Nothing else
has to be told.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import jax.scipy.special as jsp
import numpy as np

from gemsbok._analysis.numerics import Numbers, is_static, pick, xp
from gemsbok._jaxpr import Function, LibraryFunction

Bounds = tuple[Any, Any]
INF = math.inf
REALS, POSITIVE, UNIT, SIGNED_UNIT = (-INF, INF), (0.0, INF), (0.0, 1.0), (-1.0, 1.0)
_LOG_2, _LOG_PI, _HALF_PI = math.log(2), math.log(math.pi), math.pi / 2
_HALF_TURN, _NEGATIVE = (-_HALF_PI, _HALF_PI), (-INF, 0.0)
_LOG_ERF_SLOPE = _LOG_2 - _LOG_PI / 2
_LOG_NORMAL_PEAK = -(_LOG_2 + _LOG_PI) / 2


@dataclass(frozen=True)
class Curve:
    """A strictly monotone map from `domain` onto `image`.

    Each function takes the node's other operands after its own arguments. Without an `inverse`
    the curve is solved numerically. The functions are written with `xp`, so that they run in NumPy
    while planning and in JAX on data. This is `exp`, whose log-slope is x:

        Curve(xp.exp, xp.log, lambda x, y: x, image=POSITIVE)
    """

    forward: Callable[..., Any]
    inverse: Callable[..., Any] | None
    log_slope: Callable[..., Any]  # log |dy/dx| from (x, y), using whichever is more accurate
    domain: Bounds = REALS
    image: Bounds | Callable[..., Bounds] = REALS
    rising: bool | Callable[..., Any] = True
    # |slope| is monotone on each side of this point, which gives bounds on it. None if no
    # such point is known, and then only the slope's sign is used.
    turn: float | Callable[..., Any] | None = 0.0
    # How the function goes on outside its domain: f(-x) = f(x), f(-x) = -f(x), or with folds.
    beyond: Literal["undefined", "even", "odd", "folds"] = "undefined"
    # Whether the other operands leave the curve strictly monotone.
    valid: Callable[..., Any] | None = None
    # Whether inverse and log_slope already give NaN outside the image.
    self_checking: bool = False
    # Whether the slope is zero or infinite at some finite input. By default, it is taken to be so
    # just if the domain has a finite end.
    singular: bool | None = None

    @property
    def is_singular(self) -> bool:
        return self.domain != REALS if self.singular is None else self.singular

    def image_for(self, *others: Numbers) -> Bounds:
        return self.image(*others) if callable(self.image) else self.image

    def closed_ends(self) -> list[int]:
        """The finite ends of the image that an input gives: 0 is the lower, and 1 the upper."""
        if callable(self.rising):
            return []
        inputs = self.domain if self.rising else self.domain[::-1]
        results = (0.0, INF) if callable(self.image) else self.image
        return [i for i in (0, 1) if math.isfinite(inputs[i]) and math.isfinite(results[i])]

    def rising_for(self, *others: Numbers) -> Any:
        return self.rising(*others) if callable(self.rising) else np.bool_(self.rising)


def _log_one_minus_square(x: Numbers) -> Any:
    return xp.log1p(-x) + xp.log1p(x)


def _log_cosh(x: Numbers) -> Any:
    return xp.logaddexp(x, -x) - _LOG_2


def _log1mexp(x: Numbers) -> Any:
    """log(1 - exp(-x)), accurate at both ends."""
    near = x < _LOG_2
    small, large = xp.where(near, x, _LOG_2), xp.where(near, _LOG_2, x)
    return xp.where(near, xp.log(-xp.expm1(-small)), xp.log1p(-xp.exp(-large)))


def _log_beta_density(x: Numbers, y: Numbers, a: Numbers, b: Numbers) -> Any:
    return xp.xlogy(a - 1, x) + xp.xlog1py(b - 1, -x) - xp.betaln(a, b)


def _erfcx_slope(x: Numbers, y: Numbers) -> Any:
    # For large x the two terms of the slope cancel, so its asymptotic series takes over.
    far = x > 12
    near, t = xp.where(far, 0.0, x), 1 / (2 * xp.where(far, x, 12.0) ** 2)
    series = t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t * (1 - 9 * t * (1 - 11 * t)))))
    exact = 1 - math.sqrt(math.pi) * near * xp.erfcx(near)
    return _LOG_ERF_SLOPE + xp.log(xp.where(far, series, exact))


def _erfcinv(y: Numbers) -> Any:
    return -xp.ndtri(y / 2) / math.sqrt(2)


def _beta_turn(a: Numbers, b: Numbers) -> Any:
    return pick(a + b == 2, 0.5, (a - 1) / (a + b - 2))


def _flipped(curve: Curve, **changes: Any) -> Curve:
    """The curve's inverse, as a curve."""
    assert curve.inverse is not None
    assert not callable(curve.image)
    flipped = Curve(curve.inverse, curve.forward, lambda x, y, *cs: -curve.log_slope(y, x, *cs))
    return replace(flipped, domain=curve.image, image=curve.domain, rising=curve.rising, **changes)


def _in_half_turns(curve: Curve) -> Curve:
    """f(pi x), for a trigonometric f."""
    return replace(
        curve,
        forward=lambda x: curve.forward(math.pi * x),
        inverse=lambda y: curve.inverse(y) / math.pi,  # type: ignore[misc]
        log_slope=lambda x, y: curve.log_slope(math.pi * x, y) + _LOG_PI,
        domain=(curve.domain[0] / math.pi, curve.domain[1] / math.pi),
        turn=curve.turn / math.pi,  # type: ignore[operator]
    )


def _root(y: Numbers, p: Numbers) -> Any:
    if is_static(p) and np.size(p) == 1:
        exact = {2: xp.sqrt, 0.5: xp.square, 3: xp.cbrt, -1: xp.reciprocal}
        if (function := exact.get(np.asarray(p).item())) is not None:
            return function(y)
    return xp.power(y, 1 / p)


def _power_slope(x: Numbers, y: Numbers, p: Numbers) -> Any:
    return xp.log(abs(p)) + (p - 1) * xp.log(abs(x))


# For the many curves that map the positive numbers onto themselves.
_positive = partial(Curve, domain=POSITIVE, image=POSITIVE)
# For curves whose inverse and log-slope give NaN outside the image.
_checking = partial(Curve, self_checking=True)

POWER = _positive(xp.power, _root, _power_slope, rising=lambda p: p > 0, valid=lambda p: p != 0)


def power(p: float) -> Curve:
    """x ** p for a static p, which is defined for negative x if p is an integer."""
    curve = _positive(
        lambda x: x ** (int(p) if p % 1 == 0 else p),
        lambda y: _root(y, p),
        lambda x, y: _power_slope(x, y, p) if p != 1 else 0.0,
        rising=p > 0,
        beyond="even" if p % 2 == 0 else "odd" if p % 2 == 1 else "undefined",
    )
    if p > 0 and p % 2 == 1:
        inverse = {1: lambda y: y, 3: xp.cbrt}.get(int(p), lambda y: xp.sign(y) * _root(abs(y), p))
        return Curve(curve.forward, inverse, curve.log_slope, singular=p != 1)
    return curve


ABS = _positive(lambda x: x, lambda y: y, lambda x, y: 0 * y, beyond="even")
EXP = _checking(xp.exp, xp.log, lambda x, y: x, image=POSITIVE)
LOG = _flipped(EXP)
_EXPM1 = _checking(xp.expm1, xp.log1p, lambda x, y: x, image=(-1.0, INF))
_EXP2 = Curve(xp.exp2, xp.log2, lambda x, y: x * _LOG_2 + math.log(_LOG_2), image=POSITIVE)
_EXP2M1 = replace(
    _EXP2,
    forward=lambda x: xp.expm1(x * _LOG_2),
    inverse=lambda y: xp.log1p(y) / _LOG_2,
    image=(-1.0, INF),
)
_SIGMOID = _checking(xp.expit, xp.logit, lambda x, y: -2 * xp.logaddexp(x / 2, -x / 2), image=UNIT)
_TANH = _checking(xp.tanh, xp.arctanh, lambda x, y: -2 * _log_cosh(x), image=SIGNED_UNIT)
_SINH = Curve(xp.sinh, xp.arcsinh, lambda x, y: _log_cosh(x))
_COSH = Curve(xp.cosh, xp.arccosh, lambda x, y: x + _log1mexp(2 * x) - _LOG_2, POSITIVE, (1.0, INF))
_SIN = Curve(xp.sin, xp.arcsin, lambda x, y: _log_one_minus_square(y) / 2, _HALF_TURN, SIGNED_UNIT)
_COS = Curve(
    xp.cos, xp.arccos, _SIN.log_slope, (0.0, math.pi), SIGNED_UNIT, rising=False, turn=_HALF_PI
)
_TAN = Curve(xp.tan, xp.arctan, lambda x, y: 2 * xp.log(xp.hypot(1.0, y)), _HALF_TURN)
_ERF = Curve(xp.erf, xp.erfinv, lambda x, y: _LOG_ERF_SLOPE - x * x, image=SIGNED_UNIT)
_ERFC = Curve(xp.erfc, _erfcinv, _ERF.log_slope, image=(0.0, 2.0), rising=False)
_NDTR = Curve(xp.ndtr, xp.ndtri, lambda x, y: _LOG_NORMAL_PEAK - x * x / 2, image=UNIT)
LOGADDEXP = _checking(
    xp.logaddexp,
    lambda y, c: y + _log1mexp(y - c),
    lambda x, y, c: -xp.logaddexp(0.0, c - x),
    image=lambda c: (c, INF),
)
_LOGADDEXP2 = Curve(
    xp.logaddexp2,
    lambda y, c: y + _log1mexp((y - c) * _LOG_2) / _LOG_2,
    lambda x, y, c: -xp.logaddexp(0.0, (c - x) * _LOG_2),
    image=lambda c: (c, INF),
)
_HYPOT = Curve(
    xp.hypot,
    lambda y, c: xp.sqrt(y - c) * xp.sqrt(y + c),
    lambda x, y, c: -xp.log(xp.hypot(1.0, c / x)),
    POSITIVE,
    lambda c: (abs(c), INF),
    beyond="even",
)
_GAMMA_CDF = Curve(
    lambda x, a: xp.gammainc(a, x),
    None,
    lambda x, y, a: xp.where(x == INF, -INF, xp.xlogy(a - 1, x) - x - xp.gammaln(a)),
    POSITIVE,
    UNIT,
    turn=lambda a: a - 1,
)
_GAMMA_TAIL = replace(_GAMMA_CDF, forward=lambda x, a: xp.gammaincc(a, x), rising=False)
_BETA_CDF = Curve(lambda x, a, b: xp.betainc(a, b, x), None, _log_beta_density, UNIT, UNIT)
_DIGAMMA = Curve(xp.digamma, None, lambda x, y: xp.log(xp.polygamma(1, x)), POSITIVE)


def _gamma_quantile(curve: Curve, inverse: Callable[..., Any]) -> Curve:
    """The inverse of a gamma CDF or tail. Its slope turns at the image of the mode."""
    solved = replace(curve, inverse=lambda y, a: inverse(a, y))
    return _flipped(solved, turn=lambda a: curve.forward(xp.maximum(a - 1, 0), a))


_UNARY = {
    "acos": _flipped(_COS),
    "acosh": _flipped(_COSH),
    "acospi": _flipped(_in_half_turns(_COS)),
    "asin": _flipped(_SIN),
    "asinh": _flipped(_SINH),
    "asinpi": _flipped(_in_half_turns(_SIN)),
    "atan": _flipped(_TAN),
    "atanh": _flipped(_TANH),
    "atanpi": _flipped(_in_half_turns(_TAN)),
    "cbrt": _flipped(power(3), singular=True),
    "cos": replace(_COS, beyond="folds"),
    "cosh": replace(_COSH, beyond="even"),
    "cospi": replace(_in_half_turns(_COS), beyond="folds"),
    "digamma": replace(_DIGAMMA, beyond="folds", singular=False),
    "erf": _ERF,
    "erf_inv": _flipped(_ERF),
    "erfc": _ERFC,
    "erfcinv": _flipped(_ERFC, turn=1.0),
    "erfcx": Curve(xp.erfcx, None, _erfcx_slope, image=POSITIVE, rising=False),
    "exp": EXP,
    "exp2": _EXP2,
    "exp2m1": _EXP2M1,
    "expm1": _EXPM1,
    "log": LOG,
    "log1mexp": Curve(
        _log1mexp, lambda y: -_log1mexp(-y), lambda x, y: -x - y, POSITIVE, _NEGATIVE
    ),
    "log1p": _flipped(_EXPM1),
    "log2": _flipped(_EXP2),
    "log2p1": _flipped(_EXP2M1),
    "log_ndtr": Curve(
        xp.log_ndtr,
        None,
        lambda x, y: xp.where(x == -INF, INF, _LOG_NORMAL_PEAK - x * x / 2 - y),
        image=_NEGATIVE,
    ),
    "logistic": _SIGMOID,
    "logit": _flipped(_SIGMOID, turn=0.5),
    "ndtr": _NDTR,
    "ndtri": _flipped(_NDTR, turn=0.5),
    "ndtri_exp": Curve(
        xp.ndtri_exp, xp.log_ndtr, lambda x, y: x + y * y / 2 - _LOG_NORMAL_PEAK, _NEGATIVE
    ),
    "one_minus_square": Curve(
        lambda x: (1 - x) * (1 + x),
        lambda y: xp.sqrt(1 - y),
        lambda x, y: xp.log(2 * x),
        POSITIVE,
        (-INF, 1.0),
        rising=False,
        beyond="even",
    ),
    "rsqrt": power(-0.5),
    "sin": replace(_SIN, beyond="folds"),
    "sinh": _SINH,
    "sinpi": replace(_in_half_turns(_SIN), beyond="folds"),
    "soft_sign": Curve(
        lambda x: xp.where(xp.isinf(x), xp.sign(x), x / (1 + abs(x))),
        lambda y: y / (1 - abs(y)),
        lambda x, y: -2 * xp.log1p(abs(x)),
        image=SIGNED_UNIT,
    ),
    "sqrt": _positive(xp.sqrt, xp.square, lambda x, y: -xp.log(2 * y)),
    "square": power(2),
    "tan": replace(_TAN, beyond="folds", singular=False),
    "tanh": _TANH,
    "tanpi": replace(_in_half_turns(_TAN), beyond="folds", singular=False),
}

# For each primitive, a curve for each operand in which it is monotone.
MONOTONE = {name: {0: curve} for name, curve in _UNARY.items()} | {
    "atan2": {
        0: Curve(
            xp.arctan2,
            lambda y, c: c * xp.tan(y),
            lambda x, y, c: xp.log(c) - 2 * xp.log(xp.hypot(x, c)),
            image=_HALF_TURN,
            valid=lambda c: c > 0,
        ),
        1: Curve(
            lambda x, c: xp.arctan2(c, x),
            lambda y, c: c / xp.tan(y),
            lambda x, y, c: xp.log(abs(c)) - 2 * xp.log(xp.hypot(x, c)),
            image=lambda c: (pick(c > 0, 0.0, -math.pi), pick(c > 0, math.pi, 0.0)),
            rising=lambda c: c < 0,
            valid=lambda c: c != 0,
        ),
    },
    "gammaincinv": {1: _gamma_quantile(_GAMMA_CDF, xp.gammaincinv)},
    "gammainccinv": {1: _gamma_quantile(_GAMMA_TAIL, xp.gammainccinv)},
    "hypot": {0: _HYPOT, 1: _HYPOT},
    "igamma": {1: _GAMMA_CDF},
    "igammac": {1: _GAMMA_TAIL},
    "logaddexp": {0: LOGADDEXP, 1: LOGADDEXP},
    "logaddexp2": {0: _LOGADDEXP2, 1: _LOGADDEXP2},
    "pow": {
        0: POWER,
        1: Curve(
            lambda x, base: xp.power(base, x),
            lambda y, base: xp.log(y) / xp.log(base),
            lambda x, y, base: x * xp.log(base) + xp.log(abs(xp.log(base))),
            image=POSITIVE,
            rising=lambda base: base > 1,
            valid=lambda base: (base > 0) & (base != 1),
        ),
    },
    "regularized_incomplete_beta": {2: replace(_BETA_CDF, turn=_beta_turn)},
    "squareplus": {
        0: Curve(
            lambda x, b: xp.sqrt(b) / 2 * xp.exp(xp.arcsinh(x / xp.sqrt(b))),
            lambda y, b: y - b / (4 * y),
            lambda x, y, b: -2 * xp.log(xp.hypot(1.0, xp.sqrt(b) / (2 * y))),
            image=POSITIVE,
            valid=lambda b: b > 0,
        )
    },
}

# Library functions that JAX spells out in many primitives, with their numbers of arguments.
# A function comes before any that it is built from. Older JAX versions lack some.
LIBRARY = [
    LibraryFunction(Function(name, getattr(module, name)), arity, slow)
    for module, arity, slow, names in [
        (jsp, 2, True, "gammaincinv gammainccinv"),
        (jsp, 1, True, "ndtri_exp erfcinv"),
        (jsp, 1, False, "erfcx log_ndtr ndtr ndtri logit"),
        (jax.nn, 1, False, "log1mexp soft_sign"),
        (jax.nn, 2, False, "squareplus"),
        (jnp, 2, False, "hypot logaddexp logaddexp2 copysign"),
    ]
    for name in names.split()
    if hasattr(module, name)
]
