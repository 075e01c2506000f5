"""Make a `Curve` of a primitive that a user promises is elementwise and strictly monotone.

The user supplies only the inverse and its log-slope. The rest of a curve is found by running the
primitive itself: its direction from a few points of the domain, and its image from the domain's
ends. The same points catch the plainest ways of breaking the promise.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gemsbok._analysis.nodes import is_real_float
from gemsbok._analysis.numerics import Numbers, is_static, like, logical_and, pick, xp
from gemsbok._analysis.primitives.curves import Curve
from gemsbok._jaxpr import Node

# rule(result, *other operands, **params) gives the operand and log|d operand / d result|.
UndoRule = Callable[..., tuple[ArrayLike, ArrayLike]]

_SAMPLES = np.array([-2.7, -0.9, 0.1, 1.1, 3.1])


@dataclass(frozen=True)
class MonotonePromise:
    """What `register_inverse(..., monotone=True)` was told. Call it with a node for its curve."""

    rule: UndoRule
    operand: int
    domain: tuple[float, float]
    image: tuple[float, float] | None

    def __call__(self, node: Node) -> Curve | None:
        x, y = node.inputs[self.operand], node.outputs[0]
        return _PromisedCurve(self, node).curve() if is_real_float(x) and is_real_float(y) else None

    @property
    def points(self) -> list[float]:
        """The ends of the domain, with a few points between them, in order."""
        low, high = self.domain
        if math.isfinite(low) and math.isfinite(high):
            inner = low + (high - low) / (1 + np.exp(-_SAMPLES))
        elif math.isfinite(low) or math.isfinite(high):
            inner = low + np.exp(_SAMPLES) if math.isfinite(low) else high - np.exp(-_SAMPLES)
        else:
            inner = _SAMPLES
        return [low, *inner.tolist(), high]


class _PromisedCurve:
    """The functions of a curve, for one node. Like all curves', they take NumPy or JAX arrays."""

    def __init__(self, promise: MonotonePromise, node: Node) -> None:
        self.promise, self.node = promise, node
        self.x, self.y = node.inputs[promise.operand], node.outputs[0]
        self.others = [x for i, x in enumerate(node.inputs) if i != promise.operand]
        self.eps = float(jnp.finfo(self.y.dtype).eps)

    def curve(self) -> Curve:
        curve = Curve(self.forward, self.inverse, self.log_slope, self.promise.domain, turn=None)
        if self.others:
            return replace(curve, image=self.image, rising=self.rising, valid=self.is_monotone)
        if not self.is_monotone():
            raise ValueError(
                f"`{self.node.name}` at {self.node.location} was registered as monotone on "
                f"{self.promise.domain}, but at {np.round(self.promise.points, 3)} it gives "
                f"{np.array(self._samples())}. Pass register_inverse the `domain` on which it is "
                "defined, or leave out monotone=True."
            )
        low, high = map(float, self.image())
        return replace(curve, image=(low, high), rising=bool(self.rising()))

    def _call(self, f: Callable[..., Sequence[Array]], *args: Numbers) -> list[Numbers]:
        """Call f on operands of one shape, which have the types of the node's own."""
        dtypes = [value.dtype for value in (self.x, *self.others)]
        if not is_static(*args):
            return list(f(*jnp.broadcast_arrays(*map(jnp.asarray, args, dtypes))))
        with jax.core.eval_context(), np.errstate(all="ignore"):
            arrays = np.broadcast_arrays(*map(np.asarray, args, dtypes))
            return [np.asarray(result, np.float64) for result in f(*map(jnp.asarray, arrays))]

    def _apply(self, x: Numbers, others: Sequence[Numbers]) -> Numbers:
        i, apply = self.promise.operand, self.node.apply
        return self._call(lambda x, *rest: apply([*rest[:i], x, *rest[i:]]), x, *others)[0]

    def _undo(self, y: Numbers, others: Sequence[Numbers]) -> list[Numbers]:
        def undo(y: Array, *rest: Array) -> list[Array]:
            x, term = self.promise.rule(y, *rest, **self.node.params)
            if not jnp.shape(x) == jnp.shape(term) == y.shape:
                raise ValueError(
                    f"The rule for the monotone `{self.node.name}` must return an operand and a "
                    f"log-det term for each element of a result of shape {y.shape}, but it "
                    f"returned shapes {jnp.shape(x)} and {jnp.shape(term)}."
                )
            return [jnp.asarray(x), jnp.asarray(term)]

        return self._call(undo, y, *others)

    @functools.cached_property
    def _static_samples(self) -> list[Numbers]:
        return list(np.asarray(self._apply(np.array(self.promise.points), ())))

    def _samples(self, *others: Numbers) -> list[Numbers]:
        """The primitive's results at the promise's points."""
        if not others:
            return self._static_samples
        fixed = [other if is_static(other) else lax.stop_gradient(other) for other in others]
        return [self._apply(np.float64(point), fixed) for point in self.promise.points]

    def _trend(self, samples: Sequence[Numbers]) -> list[Numbers]:
        """Whether the samples rise anywhere, and whether they fall, by more than rounding."""
        with np.errstate(all="ignore"):
            steps = [
                (after - before, 16 * self.eps * xp.minimum(abs(before), abs(after)))
                for before, after in itertools.pairwise(samples)
            ]
        rises = functools.reduce(xp.logical_or, [step > noise for step, noise in steps])
        return [rises, functools.reduce(xp.logical_or, [-step > noise for step, noise in steps])]

    def rising(self, *others: Numbers) -> Numbers:
        return self._trend(self._samples(*others))[0]

    def is_monotone(self, *others: Numbers) -> Numbers:
        samples = self._samples(*others)
        defined = functools.reduce(logical_and, [~xp.isnan(value) for value in samples[1:-1]])
        return logical_and(defined, xp.logical_xor(*self._trend(samples)))

    def _limits(self, *others: Numbers) -> list[Numbers]:
        """The limits at the lower and the upper end of the domain.

        A formula may give NaN there, as inf / inf does. Then the stated image takes over, or else
        the whole line, which is too wide but never too narrow.
        """
        samples, (low, high) = self._samples(*others), self.promise.image or (-np.inf, np.inf)
        rising = self._trend(samples)[0]
        stated = pick(rising, low, high), pick(rising, high, low)
        ends = zip((samples[0], samples[-1]), stated, strict=True)
        return [pick(xp.isnan(found), fallback, found) for found, fallback in ends]

    def image(self, *others: Numbers) -> tuple[Numbers, Numbers]:
        limits = self._limits(*others)
        return xp.minimum(*limits), xp.maximum(*limits)

    def forward(self, x: Numbers, *others: Numbers) -> Numbers:
        y = self._apply(x, others)
        for end, limit in zip(self.promise.domain, self._limits(*others), strict=True):
            y = pick(x == end, like(limit, y), y)
        return y

    def log_slope(self, x: Numbers, y: Numbers, *others: Numbers) -> Numbers:
        return -self._undo(y, others)[1]

    def inverse(self, y: Numbers, *others: Numbers) -> Numbers:
        x = self._undo(y, others)[0]
        if self.promise.image or not (self.others or any(map(np.isnan, self._static_samples))):
            return x
        # The image may be too wide, so only the primitive can tell whether it gives this result.
        tolerance = self.eps ** (1 / 3)
        again = self._apply(x if is_static(x) else lax.stop_gradient(x), others)
        return pick(xp.isclose(again, y, tolerance, tolerance), x, np.nan)
