"""Refuse a sampler's draws where its arguments make JAX draw from some other law."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import StaticInfo
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Value, ancestors
from gemsbok.ppl._density.draws.samplers import SamplerSource
from gemsbok.ppl._density.env import Context, Env
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.distribution import Drawn, is_draw
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span


def law_of_draw(context: Context, node: Node) -> Drawn:
    call = node.params["call"]
    source, inputs = call.operation.source, call.split(node.inputs)[0][1:]
    if not isinstance(source, SamplerSource) or source.recipe.sampler.strays is None:
        return Drawn(context, node)
    if all(map(context.info.is_static, inputs)) and not call.lanes:
        for stray in source.strays([context.info.static(value) for value in inputs]):
            if np.any(stray.happens):
                raise NoDensityError(
                    f"{source.label} at {node.location} has {stray.cause}, so JAX doesn't draw "
                    "from the distribution of that name. Change the argument."
                )
        return Drawn(context, node)
    may_stray = any(
        np.any(stray.happens)
        for corner in itertools.product(*_extremes(context, inputs))
        for stray in source.strays(corner)
    )
    return (MayStray if may_stray else Drawn)(context, node)


def _extremes(context: Context, values: Sequence[Value]) -> list[list[np.ndarray]]:
    """The least and the most that each value can be, given the supports of earlier draws."""
    info = StaticInfo()
    for node in ancestors(values, through=lambda node: () if is_draw(node) else node.inputs):
        if is_draw(node):
            info.assume(node.outputs[0], Drawn(context, node).support.bounds)
    # A range shows nothing about narrow floats, where a small probability strays and 0 doesn't.
    return [
        [np.asarray(x, float) for x in info.range(value)]
        + [np.asarray(jnp.finfo(value.dtype).tiny) for _ in range(_is_narrow_float(value))]
        for value in values
    ]


def _is_narrow_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4)


class MayStray(Drawn):
    """Where the arguments stray, a value that JAX could then draw scores NaN, and others -inf."""

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        score = super().score(env, ys, slack)
        return replace(score, logp=self._checked(env, score.logp, Span(ys[0], ys[0])))

    def mass(self, env: Env, span: Span) -> Array:
        return self._checked(env, super().mass(env, span), span)

    def _checked(self, env: Env, logp: Array, span: Span) -> Array:
        arguments = [self._aligned(env[value], place) for place, value in enumerate(self.inputs)]
        for stray in cast(SamplerSource, self.operation.source).strays(arguments):
            is_met = Span(span.low).contains(stray.high) & Span(high=span.high).contains(stray.low)
            logp = jnp.where(stray.happens, jnp.where(is_met, np.nan, -np.inf), logp)
        return logp

    def _aligned(self, argument: Array, place: int) -> Array:
        """An argument with new axes for the lanes that share it, to broadcast against the draw."""
        shared = [axis for axis, lanes in enumerate(self.lanes) if not lanes.batched_in[place + 1]]
        argument, first = jnp.expand_dims(argument, shared), len(self.lanes)
        return jnp.expand_dims(argument, range(first, first + len(self.shape) - argument.ndim))
