"""Recognise the law of a region with one output, from the operation that ends it."""

from collections.abc import Container, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from jax import lax

from gemsbok._analysis import JOINS, REARRANGEMENTS, SELECTIONS
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Node, Value, is_inexact
from gemsbok.ppl._density.atoms import is_switched
from gemsbok.ppl._density.draws.samplers import sampler_name
from gemsbok.ppl._density.law import Constant, Context, Env, Law, RandomNode, Subgraph, names
from gemsbok.ppl._density.rules import binning as bins
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._density.rules.elementwise import mapped
from gemsbok.ppl._density.rules.elementwise_chains import LawOf, by_elementwise_chain, on_reals
from gemsbok.ppl._density.rules.extremes import Censored, Extreme, Folded, Softmax
from gemsbok.ppl._density.rules.gumbel_and_shuffles import FirstShuffled, Ranked
from gemsbok.ppl._density.rules.mixtures import Chosen, Piecewise, Restricted
from gemsbok.ppl._density.rules.rearranged import Completed, Picked, Rearranged
from gemsbok.ppl._density.rules.switches import gated, gated_sum
from gemsbok.ppl._density.scores import Span, signed
from gemsbok.ppl._tfp.support import Measure

_EXTREMES = {
    "max": 1,
    "min": -1,
    "reduce_max": 1,
    "reduce_min": -1,
    "reduce_or": 1,
    "reduce_and": -1,
}
_LOSSY = {
    *_EXTREMES,
    *bins.FLIPPED,
    "abs",
    "argmax",
    "ceil",
    "floor",
    "round",
    "select_n",
    "sign",
    "top_k",
}


def loses_information(node: Node, context: Context, random: Container[Value] = ()) -> bool:
    """Whether a node may map several values of a random input to one."""
    if node.name == "convert_element_type":
        before, after = node.inputs[0], node.outputs[0]
        return not is_inexact(after) and (is_inexact(before) or after.dtype == bool != before.dtype)
    if is_switched(node, random, context):
        return True
    return (
        node.name in _LOSSY or _is_even(node, context) or node.params.get("name") == "searchsorted"
    )


def by_last_node(region: Subgraph, law_of: LawOf) -> Law | None:
    """None if no rule fits."""
    node = region.producers[region.outputs[0]]
    assert isinstance(node, Node)
    random = list(dict.fromkeys(value for value in node.inputs if region.is_random(value)))
    if node.name in JOINS or node.name in _EXTREMES:
        return _of_independent_parts(region, node, law_of)
    if node.name == "select_n":
        return _selected(region, node, law_of)
    if node.name in ("argmax", "top_k"):
        return _largest_with_gumbel_noise(region, node)
    if node.name in ("add", "sub") and len(random) == 2:
        return gated_sum(region, node)
    if node.name in bins.FLIPPED and len(random) == 2 and is_inexact(random[0]):
        gap = Value(random[0].aval.update(shape=node.outputs[0].shape))
        steps = [*region.steps[:-1], Node(lax.sub_p, {}, node.inputs, [gap], node.location)]
        base = law_of(Subgraph(region.context, steps, [gap]), gap)
        return bins.compared(region, _with_mass(base, node), node.name, None)
    if len(random) != 1:
        return None
    (u,) = random
    if node.name in SELECTIONS and u is node.inputs[0]:
        return _picked(region, node, _table(region, u, law_of))
    if u.size != node.outputs[0].size:
        return None
    if node.name in REARRANGEMENTS:
        base = law_of(region, u)
        return Rearranged(region, node, base) if base.is_elementwise else None
    return (
        _many_to_one(region, node, u, law_of)
        if loses_information(node, region.context, random)
        else None
    )


def _with_mass(law: Law, node: Node) -> Law:
    if not (law.is_elementwise and law.has_mass):
        raise NoDensityError(
            f"`{node.name}` at {node.location} needs the distribution function of its input, and "
            f"none is known for what is made there from {names([law])}: its elements must be "
            "independent, and monotone functions of draws that have one. Return the input instead."
        )
    return law


def _many_to_one(region: Subgraph, node: Node, u: Value, law_of: LawOf) -> Law | None:
    base = law_of(region, u)
    other = next((value for value in node.inputs if value is not u), None)
    if node.name == "abs" or _is_even(node, region.context):
        return _folded(region, node, u, base) if base.is_elementwise else None
    if node.name == "mul":
        assert other is not None
        return gated(region, node, u, other, base) if base.is_elementwise else None
    if side := bins.search_side(node):
        is_sought = u is node.inputs[1]
        return (
            bins.searched(region, _with_mass(base, node), node.inputs[0], side)
            if is_sought
            else None
        )
    if node.name in bins.FLIPPED and other is not None:
        comparison = node.name if u is node.inputs[0] else bins.FLIPPED[node.name]
        return bins.compared(region, _with_mass(base, node), comparison, other)
    if node.name in ("jit", *bins.FLIPPED):
        return None
    if node.outputs[0].dtype == bool:
        return bins.compared(region, _with_mass(base, node), "ne", None)
    if base.is_integer and base.is_elementwise and node.name != "sign":
        return _unchanged(region, base)
    return bins.rounded(region, _with_mass(base, node), node)


def _unchanged(region: Subgraph, base: Law) -> Law:
    law = mapped(region, base, lambda _, x: x)
    law.how, law.is_integer, law.values = "", True, base.values
    return law


def _is_even(node: Node, context: Context) -> bool:
    if node.name == "pow" and context.facts.is_static(node.inputs[1]):
        return bool(np.all(context.facts.static(node.inputs[1]) % 2 == 0))  # type: ignore[operator]
    if node.name == "integer_pow":
        return node.params["y"] % 2 == 0
    return node.name in ("square", "cosh") or (
        node.name == "mul" and node.inputs[0] is node.inputs[1]
    )


def _folded(region: Subgraph, node: Node, u: Value, base: Law) -> Law:
    if node.name == "abs":
        return Folded(region, base)
    return mapped(region, Folded(region.behind([u]), base), on_reals(u, [node]))


def _are_independent(region: Subgraph, values: Sequence[Value]) -> bool:
    owned = [id(law) for value in values for law in region.behind([value]).laws]
    return len(owned) == len(set(owned))


def _of_independent_parts(region: Subgraph, node: Node, law_of: LawOf) -> Law | None:
    shape = node.outputs[0].shape
    is_broadcast = any(region.is_random(v) and v.shape != shape for v in node.inputs)
    if not _are_independent(region, node.inputs) or (node.name in ("max", "min") and is_broadcast):
        return None
    if node.name in JOINS:
        if not all(map(region.is_random, node.inputs)):
            return None
        parts = [law_of(region, value) for value in node.inputs]
        return Rearranged(region, node, *parts) if all(p.is_elementwise for p in parts) else None
    parts = [law_of(region, value) for value in node.inputs]
    parts = [_with_mass(part, node) for part in parts]
    if len(parts) == 2 and any(isinstance(part, Constant) for part in parts):
        base, bound = sorted(parts, key=lambda part: isinstance(part, Constant))
        assert isinstance(bound, Constant)
        return Censored(region, base, bound, _EXTREMES[node.name])
    return Extreme(region, parts, node.params.get("axes", ()), _EXTREMES[node.name])


def _table(region: Subgraph, table: Value, law_of: LawOf) -> Law:
    """The law of an array that is picked from. Unlike a result, it may hold constants."""
    node = region.producers[table]
    if isinstance(node, Node) and node.name in JOINS and _are_independent(region, node.inputs):
        parts = [law_of(region, value) for value in node.inputs]
        if all(part.is_elementwise for part in parts):
            return Rearranged(region.behind([table]), node, *parts)
    return law_of(region, table)


def _picked(region: Subgraph, node: Node, table: Law) -> Law | None:
    if table.is_elementwise:
        return Picked(region, node, table)
    manifold, shape = getattr(table, "manifold", None), region.outputs[0].shape
    if node.name != "slice" or shape[:-1] != table.shape[:-1]:
        return None
    if manifold == "simplex" and shape[-1] == table.shape[-1] - 1:
        return Completed(region, table, at_end=node.params["start_indices"][-1] == 0)
    if isinstance(table, Drawn) and sampler_name(table.operation) == "permutation":
        return FirstShuffled(region, table)
    return None


def _largest_with_gumbel_noise(region: Subgraph, node: Node) -> Law | None:
    """How JAX draws categories, with replacement or without."""
    (logits,), (noise, *between) = node.inputs, region.steps[:-1]
    if not (isinstance(noise, RandomNode) and isinstance(noise.law, Drawn)):
        return None
    is_shift = all(
        step.name in ("add", "transpose") and sum(map(region.is_random, step.inputs)) == 1
        for step in between
    )
    is_gumbel = sampler_name(noise.law.operation) == "gumbel"
    if not (is_shift and is_gumbel and noise.outputs[0].size == logits.size):
        return None
    if node.name == "argmax":
        return Softmax(region, noise.law, logits, *node.params["axes"])
    is_last = node.params.get("axis", -1) in (-1, len(logits.shape) - 1)
    return (
        Ranked(region, noise.law, logits)
        if is_last and region.outputs == node.outputs[1:]
        else None
    )


def _selected(region: Subgraph, node: Node, law_of: LawOf) -> Law | None:
    which, *cases = node.inputs
    if region.is_random(which):
        return _piecewise(region, node, law_of)
    parts = [law_of(region, case) for case in cases]
    # The choice must be the same throughout a cell.
    while len(which.shape) > min(part.cell_ndims for part in parts):
        source = which.node
        if source is None or source.name not in ("broadcast_in_dim", "reshape"):
            return None
        kept = source.inputs[0].shape
        is_leading = source.params.get("broadcast_dimensions", range(len(kept))) in (
            tuple(range(len(kept))),
            range(len(kept)),
        )
        if not is_leading or (source.name == "reshape" and which.shape[: len(kept)] != kept):
            return None
        which = source.inputs[0]
    return Chosen(region, parts, lambda env: env[which])


def _side(comparison: str, bound: Value, holds: bool, env: Env) -> list[Span]:
    return bins.sides(comparison, signed(env[bound]), holds)


def _has_pieces(law: Law) -> bool:
    return isinstance(law, Piecewise) or any(map(_has_pieces, law.parts))


def _piecewise(region: Subgraph, node: Node, law_of: LawOf) -> Law | None:
    test = region.producers[node.inputs[0]]
    random = [value for value in test.inputs if region.is_random(value)]
    if test.name not in bins.FLIPPED or len(random) != 1 or test.inputs[0] is test.inputs[1]:
        return None
    (u,) = random
    (bound,) = [value for value in test.inputs if value is not u]
    inner = region.behind([u])
    after = [step for step in region.steps if step not in inner.steps]
    leaks = any(v is not u and inner.is_random(v) for step in after for v in step.inputs)
    if leaks or u.shape != node.outputs[0].shape or any(isinstance(s, RandomNode) for s in after):
        return None
    base = law_of(region, u)
    is_equality = test.name in ("eq", "ne")
    if is_equality and base.measure is Measure.CONTINUOUS:
        return None  # it never holds, as the planner knows
    if _has_pieces(base):
        # Pieces of pieces multiply, so a function that is one-to-one goes to the planner.
        with suppress(NoDensityError):
            if (law := by_elementwise_chain(region, law_of)) is not None:
                return law
    base = _with_mass(base, node)
    comparison = test.name if u is test.inputs[0] else bins.FLIPPED[test.name]
    low, high = region.context.facts.range(bound)
    pieces, sides = [], []
    for holds, case in enumerate(node.inputs[1:]):
        is_below = holds == (comparison in ("lt", "le"))
        bounds = (
            (base.bounds[0], min(base.bounds[1], high))
            if is_below
            else (max(base.bounds[0], low), base.bounds[1])
        )
        spans = partial(_side, comparison, bound, holds == 1)
        side = Restricted(base, spans, base.bounds if is_equality else bounds)
        piece = Subgraph(region.context, [RandomNode(side, test.location), *after], [case])
        pieces.append(law_of(piece, case))
        sides.append(side)
    return Piecewise(region, pieces, sides) if all(p.is_elementwise for p in pieces) else None
