"""The state of one execution of a plan: the values so far, and the log-det ledger."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from gemsbok._analysis import (
    Elements,
    NDSlice,
    NormalisedGraph,
    always,
    cut,
    logical_and,
    never,
    xp,
)
from gemsbok._jaxpr import Value, evaluate, typed_like
from gemsbok.inverse._execution.partial_arrays import ElementRegion, Store


@dataclass(frozen=True)
class ExecutionMode:
    """What to work out beside the inverse.

    A value outside the range becomes NaN, unless `safe`: then it is flagged, and a value inside
    stands in for it.
    """

    log_det: Literal["total", "elements"] | None
    safe: bool
    dtype: np.dtype
    # An integer's term is then how far it was rounded, for `integers.py` to judge.
    measures_rounding: bool = False


class ElementInfo(NamedTuple):
    """What travels with each element on its way back. None stands for zeros, and for all true."""

    terms: Any = None
    inside: Any = None

    def map(self, f: Any) -> "ElementInfo":
        return ElementInfo(*(None if mark is None else f(mark) for mark in self))


class InverseResult(NamedTuple):
    """One step's input. Where `valid` is false the step wasn't one-to-one after all."""

    x: Any
    term: Any = None
    inside: Any = True
    valid: Any = True


def blanked(x: Any, valid: Any, dtype: Any) -> Any:
    """NaN where `x` isn't valid, or an integer type's most extreme value."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return jnp.where(valid, x.astype(dtype), dtype.type(limits.min or limits.max))
    return jnp.where(valid, x, jnp.nan) if jnp.issubdtype(dtype, jnp.inexact) else x


class Execution:
    def __init__(
        self, program: NormalisedGraph, mode: ExecutionMode, given: dict[Value, Any]
    ) -> None:
        self.program, self.mode, self.given = program, mode, given
        self.values, self.terms, self.flags = Store(0.5), Store(0), Store(True)
        self.total: Any = None

    def block(self, value: Value, frame: NDSlice) -> Any:
        """A block of a value, with a harmless number for each element that isn't known yet."""
        if value not in self.program.varying:
            return cut(evaluate([value], self.given)[0], frame)
        self._start(value)
        array = self.values.read(value, frame)
        array = self.values.fill(frame.shape, value.dtype) if array is None else array
        return typed_like(array, value.aval)

    def _start(self, value: Value) -> None:
        if value not in self.values:
            for part in self.program.facts.zeros(value).parts():
                self.values.write(value, part, jnp.zeros((), value.dtype))

    def read(self, value: Value, region: ElementRegion | None = None) -> Any:
        """Elements outside the region are cut off, so that a NaN there reaches no gradient."""
        if region is None:
            return self.block(value, NDSlice.whole(value.shape))
        array = self.block(value, region.frame)
        if region.pattern is None:
            return array
        return jnp.where(region.pattern, array, self.values.fill((), value.dtype))

    def write(self, value: Value, region: ElementRegion, array: Any) -> None:
        self._start(value)
        if getattr(array, "dtype", None) != value.dtype or isinstance(array, np.ndarray):
            array = jnp.asarray(array, value.dtype)
        self.values.write(value, region, array)

    def info(self, value: Value, region: ElementRegion | None = None) -> ElementInfo:
        frame = NDSlice.whole(value.shape) if region is None else region.frame
        return ElementInfo(self.terms.read(value, frame), self.flags.read(value, frame))

    def full_info(self, marks: ElementInfo, shape: tuple[int, ...]) -> ElementInfo:
        """Marks of a fixed structure, as a loop or a branch needs."""
        terms, inside = marks
        if terms is None and self.mode.log_det == "elements":
            terms = jnp.zeros(shape, self.mode.dtype)
        return ElementInfo(
            terms, jnp.ones(shape, bool) if inside is None and self.mode.safe else inside
        )

    def record(
        self, value: Value, region: ElementRegion, undone: InverseResult, marks: ElementInfo
    ) -> None:
        """Record recovered elements, with the marks of the elements that they came from."""
        x, term, inside, valid = undone
        terms, flags = marks
        if self.mode.safe:
            flags = (
                flags if always(inside) else logical_and(inside, True if flags is None else flags)
            )
        else:
            valid = logical_and(valid, inside)
        if not always(valid):
            x = blanked(x, valid, value.dtype)
            term = jnp.where(valid, 0.0 if term is None else term, jnp.nan)
        if term is not None and self.mode.log_det == "total":
            if region.pattern is not None:
                term = jnp.where(region.pattern, term, 0)
            copies = region.frame.size // max(math.prod(jnp.shape(term)), 1)
            term = jnp.sum(term, dtype=self.mode.dtype) if jnp.ndim(term) else term
            self.add_log_det(term if copies == 1 else copies * term)
        elif term is not None and self.mode.log_det == "elements":
            term = jnp.asarray(term, self.mode.dtype)
            terms = term if terms is None else terms + term
        self.write(value, region, x)
        for store, mark in ((self.terms, terms), (self.flags, flags)):
            if mark is not None:
                store.write(value, region, jnp.asarray(mark))

    def record_full(self, value: Value, undone: InverseResult, marks: ElementInfo) -> None:
        self.record(value, Elements.whole(value.shape), undone, marks)

    def add_log_det(self, term: Any) -> None:
        if term is not None:
            term = jnp.asarray(term, self.mode.dtype)
            self.total = term if self.total is None else self.total + term

    def guard(self, y: Any, low: Any, high: Any, stand_in: Any) -> tuple[Any, Any]:
        """Keep `y` from a nonlinear step where it lies outside the bounds. Says where it didn't."""
        # The slope at a bound is zero or infinite, so in safe mode a bound counts as outside.
        below, above = (
            (xp.less_equal, xp.greater_equal) if self.mode.safe else (xp.less, xp.greater)
        )
        tests = [
            compare(y, bound)
            for compare, bound, end in ((below, low, -math.inf), (above, high, math.inf))
            if not (isinstance(bound, float) and bound == end)
        ]
        outside = functools.reduce(xp.logical_or, tests) if tests else False
        if never(outside):
            return y, True
        if self.mode.safe:
            return jnp.where(outside, jnp.asarray(stand_in(), y.dtype), y), ~outside
        return jnp.where(outside, jnp.nan, y), True
