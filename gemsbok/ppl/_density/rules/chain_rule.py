"""Score several outputs one after another, each given the draws that those before it reveal."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import jax
from jax import Array

from gemsbok._analysis import MOVES
from gemsbok._errors import NoDensityError
from gemsbok.ppl._density.atoms import is_switched
from gemsbok.ppl._density.derive import Deriver, Rule
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, LawSupport, RandomNode, Subgraph
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.recovery import Found, merged
from gemsbok.ppl._density.rounding import Slack
from gemsbok.ppl._density.rules.change_of_variables import Solved, independent_ndims
from gemsbok.ppl._density.rules.elementwise import Mapped
from gemsbok.ppl._density.rules.elementwise_chains import last_chain, mapped, on_reals
from gemsbok.ppl._density.scores import Score, joined


class InTurn(Law):
    """The chain rule, p(a, b) = p(a) p(b | a), where the output a reveals a draw.

    The planner could invert the outputs together, but only almost everywhere. Taken one at a time,
    each output gets the rules for elementwise functions, which are exact at atoms too.
    `places` says which outputs each part scores.
    """

    def __init__(
        self, subgraph: Subgraph, parts: Sequence[Law], places: Sequence[list[int]]
    ) -> None:
        super().__init__(subgraph, *parts)
        self.places = places
        self.cell_ndims = min(independent_ndims(subgraph), *(part.cell_ndims for part in parts))
        self.support = LawSupport.union(parts, is_elementwise=self.is_elementwise)

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        return self.reveal(env, ys)[0]

    def reveal(self, env: Env, ys: Sequence[Array]) -> tuple[Score, Env]:
        scores = []
        for part, places in zip(self.parts, self.places, strict=True):
            score, env = _revealed(part, env, [ys[place] for place in places])
            scores.append(score)
        return joined(scores, self.cell_ndims), env

    def recover(self, env: Env, key: Array, given: Observation) -> Found:
        seen, founds = self.seen_cells(given), []
        keys = jax.random.split(key, len(self.parts))
        for part, places, own in zip(self.parts, self.places, keys, strict=True):
            ys = [given.ys[place] for place in places]
            founds.append(part.recover(env, own, Observation(ys, [seen] * len(ys))))
            _, env = _revealed(part, env, ys)
        return merged(*founds)


def _revealed(part: Law, env: Env, ys: Sequence[Array]) -> tuple[Score, Env]:
    is_function = isinstance(part, Mapped) and part.reveals_base
    return cast(Mapped, part).reveal_base(env, ys) if is_function else part.reveal(env, ys)


def _find(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    is_transformed = any(step.name not in (*MOVES, "draw") for step in subgraph.steps)
    has_several = subgraph.kept or len(subgraph.outputs) > 1
    if not (is_transformed and has_several and any(law.has_atoms for law in subgraph.laws)):
        return None
    rest, left, parts, places = subgraph, list(range(len(subgraph.outputs))), [], []
    while (found := _first_revealing(rest)) is not None:
        place, law, draw = found
        parts.append(law)
        places.append([left.pop(place)])
        given = rest.given(draw)
        kept = [value for value in rest.kept if given.is_random(value)]
        rest = given.behind([subgraph.outputs[i] for i in left], kept)
    if not parts or (rest.kept and not left):
        return None
    if left:
        parts.append(deriver.first_fit(rest))
        places.append(left)
    return InTurn(subgraph, parts, places)


def _first_revealing(subgraph: Subgraph) -> tuple[int, Law, Law] | None:
    """An output that is a draw, or one-to-one in it: its place, its law, and the draw's law."""
    for place, output in enumerate(subgraph.outputs):
        own = subgraph.behind([output])
        if len(own.laws) != 1 or len(own.laws[0].outputs) != 1:
            continue
        (draw,) = own.laws
        if draw.outputs[0] is output:
            return place, draw, draw
        has_switch = any(is_switched(step, own.producers, own.context) for step in own.steps)
        entry, nodes = last_chain(own)
        if entry is draw.outputs[0] and draw.is_elementwise and not has_switch:
            with suppress(NoDensityError):
                if (law := mapped(own, draw, on_reals(entry, nodes))).reveals_base:
                    return place, law, draw
    return None


def _function_of_part_seen(subgraph: Subgraph, deriver: Deriver) -> Law | None:
    """An elementwise function has gaps where its input does, whose own law may leave them out."""
    (output,), (entry, nodes) = subgraph.outputs, last_chain(subgraph)
    if entry is None or deriver.seen.get(output) is None:
        return None
    inner = replace(deriver, seen={entry: deriver.seen[output]})
    draw = RandomNode(inner.first_fit(subgraph.behind([entry])), nodes[0].location)
    return Solved(replace(subgraph, steps=[draw, *nodes]))


FUNCTION_OF_PART_SEEN = Rule(_function_of_part_seen, ends_in=lambda node, subgraph: True)
IN_TURN = Rule(_find, reveals_draws=True)
