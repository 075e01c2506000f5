"""Make a draw of each column of a table of noise, where a program only uses the columns apart.

In `noise = random.normal(key, (steps, 2))`, one column may move a hidden state and the other blur
the result. A fit can then take the first as a latent, and leave the second.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gemsbok._analysis import is_elementwise
from gemsbok._jaxpr import Location, Node, Scan, Value, all_eqns, bind, interpret, map_bodies
from gemsbok.effects._internal import EffectCall, bind_call
from gemsbok.ppl._density.draws.samplers import SamplerSource
from gemsbok.ppl._latents.split import draw_of, draws_within, folded
from gemsbok.ppl._sites.draws import Draw

_MOST_COLUMNS = 16
_MOST_TRIES = 32


@dataclass(frozen=True)
class _Columns:
    """An array as its slices along one axis, each of which keeps that axis."""

    axis: int
    arrays: Sequence[Array]


class _UsedTogether(Exception):
    """Some operation needs several columns at once."""


def in_columns(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A program with the same distribution. Each of its draws must have its own operation."""
    tables = [
        (draw, axis)
        for eqn in all_eqns(jaxpr)
        if (draw := draw_of(eqn)) is not None and _has_equal_entries(draw, eqn)
        for axis, length in enumerate(draw.out_types[0].shape)
        if 1 < length <= _MOST_COLUMNS
    ]
    for draw, axis in tables[:_MOST_TRIES]:
        with suppress(_UsedTogether):
            run = partial(_whole, partial(_step, draw, axis), jaxpr)
            jaxpr = jax.make_jaxpr(lambda *args, run=run: run(args))(*jaxpr.in_avals)
    return jaxpr


def _has_equal_entries(draw: Draw, eqn: JaxprEqn) -> bool:
    call, source = eqn.params["call"], draw.source
    if not isinstance(source, SamplerSource) or call.masked:
        return False
    ranks = (sum(lanes.batched_in[i] for lanes in call.lanes) for i in range(len(call.in_types)))
    own = [aval.update(shape=aval.shape[n:]) for aval, n in zip(call.in_types, ranks, strict=True)]
    return source.recipe.has_scalar_parameters(own[1:])


def _whole(step: Any, body: ClosedJaxpr, args: Sequence[object]) -> list[Array]:
    results = interpret(body, args, step)
    if any(isinstance(result, _Columns) for result in results):
        raise _UsedTogether
    return results


def _step(draw: Draw, axis: int, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    step, name, params = partial(_step, draw, axis), eqn.primitive.name, eqn.params
    if draw_of(eqn) is draw:
        return [_drawn(params["call"], args, axis)]
    tables = [arg for arg in args if isinstance(arg, _Columns)]
    if name == "scan" and (tables or draw in draws_within(eqn)):
        return _scan(Scan.of(params), args, step)
    if not tables:
        is_inside = draw in draws_within(eqn)
        return (
            map_bodies(eqn, args, partial(_whole, step))
            if is_inside
            else bind(eqn.primitive, args, params)
        )
    if name == "jit":
        return interpret(params["jaxpr"], args, step)
    along, arrays = tables[0].axis, tables[0].arrays
    if name == "unstack" and params["axis"] == along:
        return [lax.squeeze(x, [along]) for x in arrays]
    if name == "transpose":
        order = params["permutation"]
        return [_Columns(order.index(along), [x.transpose(order) for x in arrays])]
    if name == "slice" and params["limit_indices"][along] == params["start_indices"][along] + 1:
        starts, limits = list(params["start_indices"]), list(params["limit_indices"])
        column, starts[along], limits[along] = arrays[starts[along]], 0, 1
        return [lax.slice(column, starts, limits, params["strides"])]
    inputs, outputs = ([Value(v.aval) for v in each] for each in (eqn.invars, eqn.outvars))
    if is_elementwise(Node(eqn.primitive, params, inputs, outputs, Location.here())):
        columns = ([_column(arg, along, i) for arg in args] for i in range(len(arrays)))
        return [_Columns(along, [bind(eqn.primitive, each, params)[0] for each in columns])]
    raise _UsedTogether


def _column(array: Array | _Columns, axis: int, index: int) -> Array:
    if isinstance(array, _Columns):
        return array.arrays[index]
    is_broadcast = not jnp.ndim(array) or array.shape[axis] == 1
    return array if is_broadcast else lax.slice_in_dim(array, index, index + 1, axis=axis)


def _drawn(call: EffectCall, operands: Sequence[Array], axis: int) -> _Columns:
    draw = call.operation.as_a(Draw)
    source, (aval,) = draw.source, draw.out_types
    assert isinstance(source, SamplerSource)
    column = aval.update(shape=aval.shape[:axis] + aval.shape[axis + 1 :])
    recipe = replace(source.recipe, batch_shape=column.shape)
    smaller = SamplerSource(recipe, next(recipe.sampler.calls(column)), column)
    smaller.tolerance = source.tolerance
    arrays, place = [], axis + len(call.out_types[0].shape) - aval.ndim
    for index in range(aval.shape[axis]):
        own = replace(draw, source=smaller, out_types=(column,))
        (x,) = bind_call(call, [folded(operands[0], index), *operands[1:]], operation=own)
        arrays.append(lax.expand_dims(x, [place]))
    return _Columns(place, arrays)


def _scan(scan: Scan, args: Sequence[Any], step: Any) -> list[Array]:
    consts, start, xs = scan.split_inputs(args)
    is_mixed = any(isinstance(x, _Columns) and x.axis == 0 for x in xs)
    if is_mixed or any(isinstance(x, _Columns) for x in start):
        raise _UsedTogether

    def one_step(carry: list[Array], row: list[Any]) -> tuple[list[Array], list[Array]]:
        pairs = zip(xs, row, strict=True)
        own = [_Columns(x.axis - 1, y) if isinstance(x, _Columns) else y for x, y in pairs]
        return scan.split_outputs(_whole(step, scan.body, [*consts, *carry, *own]))

    carry, ys = scan.loop(one_step, start, [x.arrays if isinstance(x, _Columns) else x for x in xs])
    return [*carry, *ys]
