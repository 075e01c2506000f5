"""Cut a program in two at some of its draws."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.scipy.special import ndtr

from gemsbok._jaxpr import (
    Node,
    Scan,
    Value,
    all_eqns,
    bind,
    bodies,
    interpret,
    is_key,
    map_bodies,
    only_outputs,
)
from gemsbok.effects._internal import Arrays, EffectCall, bind_call, effect_p
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.influence import law_alone
from gemsbok.ppl._sites.draws import DistributionSource, Draw
from gemsbok.ppl._tfp.distributions import checked_class
from gemsbok.ppl._tfp.load import tfd

# The arrays of some draws. Each has an axis for every scan around it, and then those of its vmaps.
Draws = dict[Draw, Arrays]
# Gives a draw's results from its call and operands, and says what to record for it.
OnDraw = Callable[[EffectCall, Arrays, Arrays | None], tuple[Arrays, Arrays]]


@dataclass(frozen=True)
class Split:
    """A program of a key and some arrays, as one that makes the `latents` and one that reads them.

    For a latent in `as_noise`, the first makes standard normal noise, and the second works out the
    draw from that. Its parameters then needn't be known to the first.
    """

    jaxpr: ClosedJaxpr
    latents: Sequence[Draw]
    as_noise: Collection[Draw]

    @cached_property
    def draws(self) -> ClosedJaxpr:
        """The part that makes the latents, and returns their arrays. It makes no other draw."""

        def on_draw(call: EffectCall, operands: Arrays, _: object) -> tuple[Arrays, Arrays]:
            if call.operation not in self.as_noise:
                return (values := bind_call(call, operands)), values
            noise = _noise_for(call, operands)
            return _from_noise(call, operands, noise), noise

        def program(*args: Array) -> list[Array]:
            _, made = _run(self.jaxpr, args, dict.fromkeys(self.latents), on_draw)
            return [x for draw in self.latents for x in made[draw]]

        whole = jax.make_jaxpr(program)(*self.jaxpr.in_avals)
        return only_outputs(whole, [True] * len(whole.out_avals))

    @property
    def types(self) -> list[object]:
        return list(self.draws.out_avals)

    def given(self, *args: Array) -> list[Array]:
        """The program's outputs, from its arguments followed by the latents' arrays."""

        def on_draw(
            call: EffectCall, operands: Arrays, own: Arrays | None
        ) -> tuple[Arrays, Arrays]:
            assert own is not None
            return _from_noise(call, operands, own) if call.operation in self.as_noise else own, []

        count = len(self.jaxpr.in_avals)
        supply = iter(args[count:])
        given = {draw: [next(supply) for _ in draw.out_types] for draw in self.latents}
        return _run(self.jaxpr, args[:count], given, on_draw)[0]


def draw_of(eqn: JaxprEqn) -> Draw | None:
    operation = eqn.params["call"].operation if eqn.primitive is effect_p else None
    return operation if isinstance(operation, Draw) else None


def draws_within(eqn: JaxprEqn) -> Iterator[Draw]:
    """The draws in an equation's bodies, in order."""
    inner = (each for body in bodies(eqn.params) for each in all_eqns(body))
    return filter(None, map(draw_of, inner))


def numbered(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The program with an operation for each draw. Two calls of a jit would share one."""

    def step(eqn: JaxprEqn, args: list[Array]) -> Arrays:
        if (draw := draw_of(eqn)) is not None:
            return bind_call(eqn.params["call"], args, operation=replace(draw))
        if any(draws_within(eqn)):
            return map_bodies(eqn, args, partial(interpret, step=step))
        return bind(eqn.primitive, args, eqn.params)

    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, step))(*jaxpr.in_avals)


def _run(
    body: ClosedJaxpr, args: Arrays, given: Mapping[Draw, Arrays | None], on_draw: OnDraw
) -> tuple[list[Array], Draws]:
    """Run a body with `on_draw` for each draw in `given`, and return what it recorded too.

    Where the draws are being made, every arm of a cond runs, with keys of its own, so that a latent
    exists whichever is taken.
    """
    made: Draws = {}

    def step(eqn: JaxprEqn, args: list[Array]) -> Arrays:
        if (draw := draw_of(eqn)) is not None and draw in given:
            results, made[draw] = on_draw(eqn.params["call"], args, given[draw])
            return results
        inside = [each for each in draws_within(eqn) if each in given]
        if not inside:
            return bind(eqn.primitive, args, eqn.params)
        if eqn.primitive.name == "cond":
            if given[inside[0]] is not None:
                made.update({each: [] for each in inside})
                return map_bodies(eqn, args, lambda arm, xs: _run(arm, xs, given, on_draw)[0])
            arms = [
                _run(arm, [folded(x, number) if is_key(x) else x for x in args[1:]], given, on_draw)
                for number, arm in enumerate(eqn.params["branches"])
            ]
            made.update({draw: x for _, own in arms for draw, x in own.items()})
            columns = zip(*(out for out, _ in arms), strict=True)
            return [lax.select_n(args[0], *column) for column in columns]
        scan = Scan.of(eqn.params)
        consts, start, xs = scan.split_inputs(args)

        def one_step(carry: Arrays, row: tuple[Arrays, list[Arrays | None]]) -> object:
            own = dict(zip(inside, row[1], strict=True))
            out, drawn = _run(scan.body, [*consts, *carry, *row[0]], own, on_draw)
            after, ys = scan.split_outputs(out)
            return after, (ys, [drawn[each] for each in inside])

        carry, (ys, stacks) = scan.loop(one_step, start, (xs, [given[each] for each in inside]))
        made.update(zip(inside, stacks, strict=True))
        return [*carry, *ys]

    return interpret(body, args, step), made


def folded(keys: Array, number: int) -> Array:
    """`random.fold_in`, for an array of keys."""
    if keys.shape:
        return jax.vmap(lambda row: folded(row, number))(keys)
    return jax.random.fold_in(keys, number)


def _noise_for(call: EffectCall, operands: Arrays) -> Arrays:
    """Standard normal noise of a draw's shape, with its key and in its lanes."""
    draw, (aval,) = cast(Draw, call.operation), call.operation.out_types
    source, _ = DistributionSource.of(
        checked_class(tfd.Normal)(np.zeros(aval.shape, aval.dtype), 1)
    )
    keys = operands[0]
    lanes = tuple(replace(each, batched_in=each.batched_in[:1]) for each in call.lanes)
    noise = replace(draw, source=source)
    return bind_call(call, [keys], operation=noise, lanes=lanes, masked=False)


def _from_noise(call: EffectCall, operands: Arrays, noise: Arrays) -> Arrays:
    """A draw's value, as a function of its parameters and of standard normal noise."""
    inputs, outputs = list(map(Value, call.in_types)), list(map(Value, call.out_types))
    law = law_alone(Node(effect_p, {"call": call}, inputs, outputs, call.operation.location))
    env, (standard,) = Env(dict(zip(inputs, operands, strict=True))), noise
    if law.is_normal:
        return law.from_noise(env, lambda _: standard)
    precision = jnp.finfo(standard.dtype)
    share = jnp.clip(ndtr(standard), precision.tiny, 1 - precision.epsneg)
    return [law.per_cell(env, lambda d, x: d.quantile(x), [share]).astype(standard.dtype)]


def has_noise_form(node: Node) -> bool:
    """Whether a draw can be written as a function of standard normal noise."""
    if len(node.outputs) != 1:
        return False
    try:
        types = [value.aval for value in node.inputs], [node.outputs[0].aval]
        jax.make_jaxpr(partial(_from_noise, node.params["call"]))(*types)
    except NotImplementedError:
        return False
    return True
