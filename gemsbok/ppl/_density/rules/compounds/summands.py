"""The independent terms of a sum, whether it is written with `+` or with `.sum(axis)`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._jaxpr import Node, Value, is_inexact
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph
from gemsbok.ppl._density.observation import Observation, spread
from gemsbok.ppl._density.recovery import Found, merged

RandomTerms = list[tuple[Value, tuple[int, ...]]]  # each with its summed axes


@dataclass(frozen=True)
class Summand:
    """An elementwise law, and the axes along which its elements are added up."""

    law: Law
    axes: tuple[int, ...]

    @property
    def count(self) -> int:
        """How many of its elements go into one of the sum's."""
        return math.prod(self.law.shape[axis] for axis in self.axes)

    def stacked(self, array: Array) -> Array:
        """An array of the law's shape, with the summed axes made into one in front."""
        moved = jnp.moveaxis(array, self.axes, range(len(self.axes)))
        return moved.reshape(self.count, *moved.shape[len(self.axes) :])

    def unstacked(self, array: Array) -> Array:
        lengths = [self.law.shape[axis] for axis in self.axes]
        return jnp.moveaxis(
            array.reshape((*lengths, *array.shape[1:])), range(len(lengths)), self.axes
        )


class Terms(NamedTuple):
    """The values that a sum adds up."""

    random: RandomTerms
    known: list[Value]


def terms_of(subgraph: Subgraph, total: Value) -> Terms:
    terms, pending = Terms([], []), [total]
    while pending:
        value = pending.pop()
        node = subgraph.producers.get(value)
        if node is None:
            terms.known.append(value)
        elif not isinstance(node, Node) or value.dtype.itemsize < 4:  # a narrow sum may overflow
            terms.random.append((value, ()))
        elif node.name == "reduce_sum":
            terms.random.append((node.inputs[0], tuple(node.params["axes"])))
        elif node.name == "add" and not _only_shifts(subgraph, node, is_last=value is total):
            pending += node.inputs[::-1]
        else:
            terms.random.append((value, ()))
    return terms


def _only_shifts(subgraph: Subgraph, node: Node, *, is_last: bool) -> bool:
    """Whether a known term is better left to its partner's law, which may keep its family."""
    known = [value for value in node.inputs if not subgraph.is_random(value)]
    if not known or is_last:
        return bool(known)
    number = subgraph.context.info.static(known[0])
    if number is None or number.size > 1:
        return False
    return not is_inexact(known[0]) or number.item() == 0


def recover_summands(
    summands: Sequence[Summand], env: Env, key: Array, given: Observation, terms: Array
) -> Found:
    """The draws behind the summands, from a value for each of their elements along a first axis."""
    ends, founds = np.cumsum([summand.count for summand in summands]), []
    each = zip(summands, jnp.split(terms, ends[:-1]), jax.random.split(key, len(ends)), strict=True)
    for summand, own, own_key in each:
        seen = given.seen[0]
        if seen is not None and summand.axes:
            seen = summand.unstacked(jnp.broadcast_to(spread(seen, own.shape[1:]), own.shape))
        x = summand.unstacked(own).astype(summand.law.outputs[0].dtype)
        founds.append(summand.law.recover(env, own_key, Observation([x], [seen])))
    return merged(*founds)
