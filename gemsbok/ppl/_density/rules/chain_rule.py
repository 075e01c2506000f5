"""Score several outputs one after another, each given the draws that those before reveal."""

from collections.abc import Callable, Sequence
from typing import Any

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Value
from gemsbok.ppl._density.atoms import is_switched
from gemsbok.ppl._density.law import Env, Law, RandomNode, Subgraph, joint_measure
from gemsbok.ppl._density.rules.change_of_variables import independent_ndims
from gemsbok.ppl._density.rules.elementwise import Mapped
from gemsbok.ppl._density.rules.elementwise_chains import by_elementwise_chain
from gemsbok.ppl._density.scores import Score, joined
from gemsbok.ppl._tfp.support import Measure


class InTurn(Law):
    """The chain rule, p(a, b) = p(a) p(b | a), where the output a reveals a draw.

    The planner could invert the outputs together, but only almost everywhere. Taken one at a time,
    each output gets the rules for elementwise functions, which are exact at atoms too.
    """

    how = ""

    def __init__(self, region: Subgraph, parts: Sequence[Law], places: Sequence[list[int]]) -> None:
        super().__init__(region, *parts)
        self.places, self.measure = places, joint_measure(parts)
        self.cell_ndims = min(independent_ndims(region), *(part.cell_ndims for part in parts))
        self.is_integer = all(part.is_integer for part in parts)
        is_plain = self.measure is not Measure.MIXED and all(part.free is True for part in parts)
        self.free = True if is_plain or self.is_elementwise else None

    @classmethod
    def find(cls, region: Subgraph, law_of_rest: Callable[[Subgraph], Law]) -> "InTurn | None":
        rest, left, parts, places = region, list(range(len(region.outputs))), [], []
        while (found := _first_revealing(rest)) is not None:
            place, law, draw = found
            parts.append(law)
            places.append([left.pop(place)])
            given = rest.given(draw)
            kept = [value for value in rest.kept if given.is_random(value)]
            rest = given.behind([region.outputs[i] for i in left], kept)
        if not parts or (rest.kept and not left):
            return None
        if left:
            parts.append(law_of_rest(rest))
            places.append(left)
        return cls(region, parts, places)

    def score(self, env: Env, ys: Sequence[Any], slack: Any = 0.0) -> Score:
        return self.recover(env, ys)[0]

    def recover(self, env: Env, ys: Sequence[Any]) -> tuple[Score, Env]:
        scores = []
        for part, places in zip(self.parts, self.places, strict=True):
            own = [ys[place] for place in places]
            reveals = isinstance(part, Mapped) and part.reveals_base
            score, env = part.reveal(env, *own) if reveals else part.recover(env, own)
            scores.append(score)
        return joined(scores, self.cell_ndims), env


def _first_revealing(region: Subgraph) -> tuple[int, Law, Law] | None:
    """An output that is a draw, or one-to-one in it: its place, its law, and the draw's law."""
    for place, output in enumerate(region.outputs):
        own = region.behind([output])
        if len(own.laws) != 1 or len(own.laws[0].outputs) != 1:
            continue
        (draw,) = own.laws
        if draw.outputs[0] is output:
            return place, draw, draw
        is_function = draw.is_elementwise and not any(
            is_switched(step, own.producers, own.context) for step in own.steps
        )
        if is_function and (law := _as_function_of(draw, own)) is not None:
            return place, law, draw
    return None


def _as_function_of(draw: Law, region: Subgraph) -> Law | None:
    def only_the_draw(region: Subgraph, value: Value) -> Law:
        if not isinstance(region.producers[value], RandomNode):
            raise NoDensityError("The output isn't an elementwise function of the draw.")
        return draw

    try:
        law = by_elementwise_chain(region, only_the_draw)
    except NoDensityError:
        return None
    return law if isinstance(law, Mapped) and law.reveals_base else None
