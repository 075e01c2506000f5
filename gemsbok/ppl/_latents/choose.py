"""Choose a few of a simulator's continuous draws, given which it has a density."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import Graph, Node, bits_of, is_inexact, only_outputs, union, without_dead_code
from gemsbok.ppl._density.influence import Influence
from gemsbok.ppl._density.keys import check_keys
from gemsbok.ppl._density.law import Law
from gemsbok.ppl._density.program import Density
from gemsbok.ppl._density.rules.distribution import is_draw
from gemsbok.ppl._latents.columns import in_columns
from gemsbok.ppl._latents.split import Split, has_noise_form, numbered
from gemsbok.ppl._sites.draws import Draw

_MOST_CANDIDATES = 64  # each costs one derivation
_MOST_STARTS = 4


class Search:
    """Looks for latents among the draws of a program, which takes a key and then some arrays.

    It starts with as many draws as leave some noise in every output, and prefers those that are
    furthest from the outputs. It then gives back each draw that the rules can integrate out. So it
    derives about one density for each draw. The order goes by structure, and never by size.

    Its first `count` outputs are the result, and any others are names inside it. A program that
    uses a key twice is refused, as splitting it would hide that.
    """

    def __init__(self, jaxpr: ClosedJaxpr, count: int) -> None:
        check_keys(jaxpr, lambda operation: isinstance(operation, Draw))
        self.jaxpr, self.count = without_dead_code(in_columns(numbered(jaxpr))), count
        self.influence = Influence()
        self.graph = Graph.of(self._result_of(self.jaxpr), lambda _: False)
        self.nodes: dict[Draw, Node] = {}
        self.ancestors: dict[Draw, int] = {}  # a bit for each draw behind its parameters
        self.influence.spread(self.graph.nodes, {}, self._note_ancestors)
        self.obstacle = ""  # why a draw that may have helped can't be a latent

    def _result_of(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        return only_outputs(jaxpr, [i < self.count for i in range(len(jaxpr.out_avals))])

    def _note_ancestors(self, node: Node, marks: list[int]) -> int:
        if not is_draw(node):
            return union(marks)
        draw = node.params["call"].operation
        self.nodes[draw], self.ancestors[draw] = node, union(marks)
        return union(marks) | 1 << list(self.nodes).index(draw)

    @cached_property
    def candidates(self) -> list[Draw]:
        """The continuous draws, with those that make the best latents first."""
        influence, graph = self.influence, self.graph
        laws = {draw: influence.law_of(node) for draw, node in self.nodes.items()}
        floats = [d for d in laws if all(map(is_inexact, d.out_types)) and not laws[d].has_atoms]
        return sorted(floats, key=lambda d: influence.rank(laws[d], graph.nodes, graph.outputs))

    def _starts(self) -> Iterator[set[Draw]]:
        """Sets that can't grow without leaving an output that only they move."""
        found: list[set[Draw]] = []
        for spared in [None, *reversed(self.candidates)]:
            if found and spared not in found[0]:
                continue
            chosen: set[Draw] = set()
            for draw in (each for each in self.candidates if each is not spared):
                wider, graph = {*chosen, draw}, self.graph
                if not self.influence.follow_alone(
                    graph.nodes, graph.outputs, wider, with_zeros=False
                ):
                    chosen = wider
            if chosen and chosen not in found and len(found) < _MOST_STARTS:
                found.append(chosen)
                yield chosen

    def _split(self, chosen: Collection[Draw]) -> Split:
        draws = list(self.nodes)
        # A site can't depend on a draw that stays inside the simulator, but its noise doesn't.
        tied = {
            d for d in chosen if any(draws[i] not in chosen for i in bits_of(self.ancestors[d]))
        }
        return Split(self.jaxpr, [draw for draw in draws if draw in chosen], tied)

    def _tried(self, chosen: Collection[Draw]) -> tuple[Split, Law] | None:
        split = self._split(chosen)
        for draw in split.as_noise:
            if not has_noise_form(self.nodes[draw]):
                self.obstacle = (
                    f"A fit can't take {draw} as a latent, as its parameters depend on draws that "
                    "aren't latents, such as earlier results, and it has no quantile function. "
                    "Write it as a function of draws with fixed parameters."
                )
                return None

        def derive(arrays: Sequence[Array]) -> Law:
            given = jax.make_jaxpr(lambda key: split.given(key, *arrays))(self.jaxpr.in_avals[0])
            # Only short scans can be unrolled, and the choice mustn't depend on their length.
            return Density.of(self._result_of(given), may_unroll=False).law

        try:
            law = abstractly(derive, [*self.jaxpr.in_avals[1:], *split.types])
        except NoDensityError:
            return None
        is_unsound = self.influence.may_move_atoms(
            law, self.graph.nodes, self.graph.outputs, chosen
        )
        return None if is_unsound else (split, law)

    def run(self) -> tuple[Split, Law] | None:
        """The program split at its latents, and its law given them. None if no choice was found."""
        if not 0 < len(self.candidates) <= _MOST_CANDIDATES:
            return None
        for chosen in self._starts():
            if (best := self._tried(chosen)) is None:
                continue
            for draw in reversed(self.candidates):
                if draw in chosen and len(chosen) > 1 and (fewer := self._tried(chosen - {draw})):
                    chosen, best = chosen - {draw}, fewer
            return best
        return None


def abstractly(derive: Callable[[Sequence[Array]], Law], types: Sequence[object]) -> Law:
    """The law that is derived from arrays of which only the types are known."""
    found: list[Law] = []
    jax.make_jaxpr(lambda arrays: found.append(derive(arrays)))(list(types))
    return found[0]
