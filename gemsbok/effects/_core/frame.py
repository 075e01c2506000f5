"""Carry a handler through one body: its reads, its state and its writes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from gemsbok._jaxpr import Params, PyTree, bind, count_vmaps, interpret, vary, varying_axes
from gemsbok.effects._core import writes as _writes
from gemsbok.effects._core.call import EffectCall
from gemsbok.effects._core.handler import (
    Handler,
    PrimitiveRequest,
    Request,
    Shards,
    SlotLayout,
    Written,
)
from gemsbok.effects._core.primitive import effect_p
from gemsbok.effects._core.summary import Summaries, Summary

# Names may not be sortable, which the keys of a plain dict in a pytree must be.
ByName = OrderedDict
Reads = ByName[Hashable, PyTree]
Writes = ByName[Hashable, Written]


class Result(NamedTuple):
    """What comes out of a body or an equation."""

    out: Sequence[Array]
    state: PyTree
    writes: Writes


@dataclass(frozen=True)
class HandlerContext:
    """A handler, and what stands between it and the code that is being run.

    Attributes:
        summaries: The handler's summaries, through which the handler is known too.
        enter: Carries the handler through an equation with bodies. It is passed in, because the
            rules that it chooses from call back into this module.
        vmaps: How many vmaps stand between.
        shards: The shard_map that stands between, if any.
    """

    summaries: Summaries
    enter: Callable[["HandledEqn"], Result]
    vmaps: int = 0
    shards: Shards | None = None

    @property
    def handler(self) -> Handler:
        return self.summaries.handler

    def summary(self, body: ClosedJaxpr) -> Summary:
        return self.summaries.of_body(body, self.vmaps)

    def run(
        self,
        body: ClosedJaxpr,
        args: Sequence[Array],
        state: PyTree,
        reads: Mapping[Hashable, PyTree],
    ) -> Result:
        """Run a body once under the handler, in a frame of its own."""
        frame = Frame(self, state, reads)
        return Result(frame.run(body, args), frame.state, frame.writes)

    def diverging(self) -> "HandlerContext":
        """The context inside a cond or a while, where shards may go different ways."""
        return replace(self, shards=self.shards and replace(self.shards, diverged=True))


@dataclass(frozen=True, kw_only=True)
class HandledEqn:
    """What a rule is given: an equation that holds something for the handler, and its inputs.

    `summary` is that of the whole equation, and `reads` has its part of each given value.
    """

    context: HandlerContext
    primitive: Primitive
    params: Params
    summary: Summary
    args: Sequence[Array]
    state: PyTree
    reads: Reads

    def run(self, body: ClosedJaxpr, args: Sequence[Array]) -> Result:
        """Run one of the equation's bodies once, with the equation's state and reads."""
        return self.context.run(body, args, self.state, self.reads)


class Frame:
    """One run of one body under a handler. This is the interpreter's loop.

    `step` takes the equations in order. It binds one that holds nothing for the handler as it is.
    For any other it picks out the reads, calls `carry`, and adds the writes to those so far.

    Attributes:
        context: The handler, and what stands between it and the body.
        state: The handler's state, after the equations so far.
        reads: The body's part of each value that was given by name.
        done: The summary of the equations so far.
        writes: What they have written under each name.
    """

    def __init__(
        self, context: HandlerContext, state: PyTree, reads: Mapping[Hashable, PyTree]
    ) -> None:
        self.context, self.state, self.reads = context, state, reads
        self.done = Summary()
        self.writes: Writes = ByName()

    def run(self, body: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
        return interpret(body, args, self.equation)

    def run_inside(self, vmaps: int, body: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
        """Run a body that stands inside that many more vmaps."""
        outside = self.context
        self.context = replace(outside, vmaps=outside.vmaps + vmaps)
        try:
            return self.run(body, args)
        finally:
            self.context = outside

    def equation(self, eqn: JaxprEqn, args: Sequence[Array], /) -> Sequence[Array]:
        return self.step(eqn.primitive, args, eqn.params, count_vmaps(eqn))

    def step(
        self, primitive: Primitive, args: Sequence[Array], params: Params, vmaps: int
    ) -> Sequence[Array]:
        """Run one equation, which stands inside that many vmaps within the body."""
        vmaps += self.context.vmaps
        summary = self.context.summaries.of(primitive, params, vmaps)
        if not summary:
            return bind(primitive, args, params)
        earlier = {name: self.done.uses.get(name) for name in summary.uses}
        self.context.summaries.extend(self.done, summary)
        reads = ByName()
        for name in summary.uses:
            if (value := self.read(name, summary)) is not None:
                reads[name] = value
        context = replace(self.context, vmaps=vmaps)
        eqn = HandledEqn(
            context=context,
            primitive=primitive,
            params=params,
            summary=summary,
            args=args,
            state=self.state,
            reads=reads,
        )
        result = self.carry(eqn)
        self.state = result.state
        for name, written in result.writes.items():
            if (use := earlier[name]) and name in self.writes:
                written = _writes.then(self.writes[name], written, use, summary.uses[name])
            self.writes[name] = written
        return result.out

    def read(self, name: Hashable, summary: Summary) -> PyTree:
        """The part of a name's value that belongs to the equation just added to `done`."""
        value, use = self.reads.get(name), summary.uses[name]
        if value is None or use.layout is not SlotLayout.APPEND:
            return value
        stop = self.done.uses[name].count
        if any(len(leaf) < stop for leaf in jax.tree.leaves(value)):
            raise ValueError(
                f"{use.operation} runs more often in a custom derivative's rule than in its "
                "function, so it has no value to read. Give the one in the rule its own name."
            )
        return jax.tree.map(lambda leaf: leaf[stop - use.count : stop], value)

    def carry(self, eqn: HandledEqn) -> Result:
        return carry(eqn)


def carry(eqn: HandledEqn) -> Result:
    """Run one equation that holds something for the handler."""
    handler = eqn.context.handler
    if eqn.primitive is effect_p:
        return _handle_call(eqn)
    if eqn.primitive in handler.primitives:
        request = PrimitiveRequest(
            primitive=eqn.primitive,
            args=eqn.args,
            params=eqn.params,
            state=eqn.state,
            shards=eqn.context.shards,
        )
        outcome = handler.apply_primitive(request)
        return Result(list(outcome.results or ()), outcome.state, ByName())
    return eqn.context.enter(eqn)


def _handle_call(eqn: HandledEqn) -> Result:
    """Take one call of the effect primitive to the handler."""
    call: EffectCall = eqn.params["call"]
    handler, operation = eqn.context.handler, call.operation
    if not handler.takes(operation) or (handler.passes_on and not call.is_performed):
        return Result(handler.forward(call, eqn.args, eqn.state), eqn.state, ByName())
    if not call.is_performed:
        function = handler.stand_in(operation, eqn.state) if call.derivative else operation.default
        return Result(_typed(call.evaluate(function, eqn.args), call), eqn.state, ByName())
    if call.in_custom_derivative:
        handler.note_custom_derivative(operation)
    slot = handler.slot(operation)
    appends = slot is not None and slot.layout is SlotLayout.APPEND
    read = eqn.reads.get(slot.name) if slot else None
    if appends:
        read = jax.tree.map(lambda rows: rows[0], read)
    outcome = handler.apply(
        Request(call=call, args=eqn.args, state=eqn.state, read=read, shards=eqn.context.shards)
    )
    writes = ByName()
    if slot and (written := outcome.written):
        writes[slot.name] = jax.tree.map(lambda x: x[None], written) if appends else written
    if outcome.results is None:
        return Result(call.default(*eqn.args), outcome.state, writes)
    if call.relies_on_default and not (handler.passes_on or outcome.is_default):
        raise NotImplementedError(
            f"{operation} was vmapped or differentiated before its handler began, so its "
            "result can't be replaced. Call the function inside the handler, not its jaxpr."
        )
    return Result(_typed(outcome.results, call), outcome.state, writes)


def _typed(results: Sequence[Array], call: EffectCall) -> list[Array]:
    """Results typed as the equations that follow expect."""
    typed = []
    for result, aval in zip(results, call.out_types, strict=True):
        if varying_axes(jax.typeof(result)) - varying_axes(aval):
            raise NotImplementedError(
                f"{call.operation} is the same on every shard of a shard_map, so each shard "
                "can't be given its own. Move it outside, or apply jax.lax.pcast to it first."
            )
        typed.append(vary(jnp.asarray(result), varying_axes(aval)))
    return typed
