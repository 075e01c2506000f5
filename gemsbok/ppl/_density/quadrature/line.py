"""Map a finite interval onto the support of a scalar draw."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import logical_and, pick
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._tfp.load import tfd
from gemsbok.ppl._tfp.support_table import support_of

_FURTHEST = 1e12  # in units of the draw's scale


@dataclass(frozen=True)
class Line:
    """A change of variables from t to a draw's elements, whose bounds may be infinite.

    First u = sinh(t), so that even heavy tails fall off exponentially in t. A bound is then
    approached as exp(u) approaches zero, which flattens a density that is infinite there.
    """

    low: Array
    high: Array
    centre: Array
    scale: Array
    has_low: Array | bool
    has_high: Array | bool

    @classmethod
    def of(cls, law: Law, env: Env) -> "Line":
        """For an elementwise law. Each array has an entry for each of its elements, in a row."""
        zeros = jnp.zeros(law.shape, law.outputs[0].dtype)
        found: list[object] = [*law.support.bounds, 0.0, 1.0]
        is_bounded = [bool(np.isfinite(bound)) for bound in law.support.bounds]

        def entry(place: int, distribution: tfd.Distribution, like: Array) -> Array:
            support = support_of(distribution)
            is_bounded[:] = support.low is not None, support.high is not None
            usual = [_number(distribution, "loc", 0.0), _number(distribution, "scale", 1.0)]
            return jnp.full_like(like, [*support.ends, *usual][place])

        if isinstance(law, Drawn):
            found = [law.per_cell(env, partial(entry, i), [zeros]) for i in range(4)]
        low, high, centre, scale = (jnp.full_like(zeros, x).ravel() for x in found)  # type: ignore[arg-type]
        ends = zip(is_bounded, (low, high), strict=True)
        has_low, has_high = (may and jnp.isfinite(end) for may, end in ends)
        low, high = pick(has_low, low, zeros.ravel()), pick(has_high, high, zeros.ravel())
        return cls(low, high, *lax.stop_gradient((centre, scale)), has_low, has_high)

    def _by_kind(self, neither: Array, low: Array, high: Array, both: Array) -> Array:
        one = pick(self.has_low, low, pick(self.has_high, high, neither))
        return pick(logical_and(self.has_low, self.has_high), both, one)

    def point(self, t: Array) -> tuple[Array, Array]:
        """The draw's value, and log |d value / dt|."""
        u, width = jnp.sinh(t), self.high - self.low
        near = self._by_kind(jnp.zeros_like(u), u, -u, u)  # no branch that isn't taken overflows
        gap, share = jnp.exp(jnp.minimum(near, _largest(t))), jax.nn.sigmoid(-abs(near))
        between = jnp.where(near < 0, self.low + width * share, self.high - width * share)
        z = self._by_kind(self.centre + self.scale * u, self.low + gap, self.high - gap, between)
        logistic = jnp.log(jnp.where(width > 0, width, 1)) - abs(near) + 2 * jnp.log1p(-share)
        return z, self._by_kind(jnp.log(abs(self.scale)), near, near, logistic) + jnp.log(
            jnp.cosh(t)
        )

    def limits(self) -> tuple[Array, Array]:
        """The range of t in which the value stays off its bounds, and nothing overflows."""
        largest, both = _largest(self.low), logical_and(self.has_low, self.has_high)
        width = pick(both, self.high - self.low, 1.0)

        def reach(bound: Array, has_own: Array | bool, has_other: Array | bool) -> Array:
            closest = -jnp.log(2 * jnp.finfo(bound.dtype).eps * abs(bound) / width)
            u = pick(
                has_own, jnp.clip(closest, 1, 2 * largest), pick(has_other, largest, _FURTHEST)
            )
            return lax.stop_gradient(jnp.arcsinh(jnp.full_like(bound, u)))

        has_low, has_high = self.has_low, self.has_high
        return -reach(self.low, has_low, has_high), reach(self.high, has_high, has_low)


def _largest(like: Array) -> float:
    """The logarithm of a number that can still be squared."""
    return 0.45 * float(np.log(jnp.finfo(like.dtype).max))


def _number(distribution: tfd.Distribution, name: str, otherwise: float) -> Array | float:
    value = getattr(distribution, name, None)
    return value if isinstance(value, jax.Array | np.ndarray) else otherwise  # type: ignore[return-value]
