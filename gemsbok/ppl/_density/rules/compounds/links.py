"""How a value depends on a hidden draw, where that is simple enough for a pair to be conjugate.

In `exposure * hidden[group]`, each element is a known factor times one hidden element. `Dependence`
finds such facts by one pass over a graph. It proves only the form: the factor is then whatever the
graph computes from a hidden draw of ones.
"""

import enum
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import (
    IDENTITIES,
    Interval,
    StaticInfo,
    is_elementwise,
    linear_operands,
    moved_operands,
)
from gemsbok._jaxpr import Graph, Node, PyTree, Value
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.rules.compounds.routes import Groups, Route


class Form(enum.Enum):
    POWER = "factor * hidden ** power"
    LOG = "term + power * log(hidden)"
    COMPLEMENT = "1 - hidden"


class Link(NamedTuple):
    """Each element of a value is that function of one hidden element."""

    route: Route
    form: Form = Form.POWER
    power: float = 1
    is_scaled: bool = False  # the factor may not be one, or the term not zero

    @property
    def is_copy(self) -> bool:
        return self.form is Form.POWER and self.power == 1 and not self.is_scaled


# For each value that depends on the hidden draw, its link, or None if it has no such form.
Links = dict[Value, Link | None]


@jax.jit
def nan_unless(array: Array, is_valid: Array) -> Array:
    """A check of some parameters. Links pass through it, as it only ever makes a score NaN."""
    return array * jnp.where(is_valid, 1, np.nan)


def _is_check(node: Node) -> bool:
    return node.name == "jit" and node.params["name"] == "nan_unless"


def _has_filler(node: Node) -> bool:
    """Whether a gather may give a number of its own. A NaN is harmless, as the score is NaN too."""
    filler = node.params.get("fill_value")
    return filler is not None and not np.isnan(filler)


_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_COMPARISONS: dict[str, Callable[[float, float], bool]] = {"gt": operator.gt, "lt": operator.lt}


class _Finder:
    def __init__(self, graph: Graph, bounds: Interval, is_count: bool) -> None:
        (hidden,) = graph.inputs
        self.info, self.bounds, self.is_count = StaticInfo(), bounds, is_count
        self.links: Links = {hidden: Link(Route.start(hidden))}
        self.zeros: set[Value] = (
            set()
        )  # whatever the hidden draw is, as a standard normal's mean is
        for node in graph.nodes:
            if _is_check(node):
                if node.inputs[0] in self.links:
                    self.links[node.outputs[0]] = self.links[node.inputs[0]]
            elif self._gives_zeros(node):
                self.zeros.update(node.outputs)
            elif any(value in self.links for value in node.inputs):
                self.links.update({value: self._link(node, value) for value in node.outputs})

    def _gives_zeros(self, node: Node) -> bool:
        groups = [] if _has_filler(node) else linear_operands(node)
        return any(all(self._is_zero(node.inputs[i]) for i in group) for group in groups)

    def _is_zero(self, value: Value) -> bool:
        return value in self.zeros or (value.node is None and self._number(value) == 0)

    def _number(self, value: Value) -> float | None:
        """The number that every element of a constant is."""
        array = self.info.static(value)
        is_uniform = array is not None and array.size and (array == array.flat[0]).all()
        return float(array.flat[0]) if is_uniform else None

    def _operand(self, node: Node, value: Value) -> Link | None:
        link, ndim = self.links.get(value), len(node.outputs[0].shape)
        return link and link._replace(route=link.route.widened(ndim))

    def _link(self, node: Node, output: Value) -> Link | None:
        if node.name == "select_n" and len(node.inputs) == 3 and (link := self._chosen(node)):
            return link
        if any(value in self.links and self.links[value] is None for value in node.inputs):
            return None
        if node.name in IDENTITIES:
            return self.links.get(node.inputs[node.outputs.index(output)])
        if moved_operands(node):
            return self._moved(node, output)
        if not is_elementwise(node):
            return self._homogeneous(node)
        first, *others = (self._operand(node, value) for value in node.inputs)
        if not others:
            return first and self._unary(node, first)
        if first and others[0]:
            return _of_two(node.name, first, others[0])
        if first or others[0]:
            link, other = (first, node.inputs[1]) if first else (others[0], node.inputs[0])
            return link and self._with_known(node.name, link, other, is_first=bool(first))
        return None

    def _homogeneous(self, node: Node) -> Link | None:
        """A linear map or a matrix's root, along axes whose elements share one hidden element."""
        place, *others = (i for i, value in enumerate(node.inputs) if value in self.links)
        is_root, link = node.name == "cholesky", self.links[node.inputs[place]]
        is_linear = range(place, place + 1) in linear_operands(node)
        if others or link is None or link.form is not Form.POWER or not (is_linear or is_root):
            return None
        route, power = link.route.kept_by(node, place), link.power / 2 if is_root else link.power
        return route and Link(route, Form.POWER, power, is_scaled=True)

    def _moved(self, node: Node, output: Value) -> Link | None:
        places = moved_operands(node)
        links = [self.links.get(node.inputs[place]) for place in places]
        indices = [value for place, value in enumerate(node.inputs) if place not in places]
        known = [link for link in links if link is not None]
        if len(known) < len(links) or any(value in self.links for value in indices):
            return None
        if len({(link.form, link.power) for link in known}) > 1 or _has_filler(node):
            return None
        route = Route.after(node, output, [link.route for link in known])
        return known[0]._replace(route=route, is_scaled=any(link.is_scaled for link in known))

    def _chosen(self, node: Node) -> Link | None:
        """A choice that the hidden draw's bounds decide, or one between a link and zero."""
        which, *cases = node.inputs
        if which in self.links:
            return self._operand(node, cases[0]) if self._is_never(which) else None
        for case, other in (cases, cases[::-1]):
            link = self._operand(node, case)
            is_masked = other not in self.links and self._number(other) == 0
            if link and link.form is Form.POWER and is_masked:
                return link._replace(is_scaled=True)
        return None

    def _is_never(self, flag: Value) -> bool:
        node = flag.node
        while node and node.name == "broadcast_in_dim":
            node = node.inputs[0].node
        if node is None or node.name not in _COMPARISONS:
            return False
        link, bound = self.links.get(node.inputs[0]), self._number(node.inputs[1])
        if link is None or bound is None or not (link.is_copy or link.form is Form.COMPLEMENT):
            return False
        ends = self.bounds if link.is_copy else [1 - end for end in self.bounds]
        return not any(_COMPARISONS[node.name](end, bound) for end in ends)

    def _unary(self, node: Node, link: Link) -> Link | None:
        name, dtype = node.name, node.outputs[0].dtype
        is_whole_number = self.is_count and link.is_copy
        if name == "convert_element_type":
            holds_it = is_whole_number or jnp.issubdtype(dtype, jnp.floating)
            return link if holds_it and dtype.itemsize >= 4 else None
        if name in ("floor", "round"):
            return link if is_whole_number else None
        if link.form is Form.LOG:
            negated = link._replace(power=-link.power)
            return {"exp": link._replace(form=Form.POWER), "neg": negated}.get(name)
        if link.form is Form.COMPLEMENT:
            return None
        if name == "integer_pow" or name in _POWERS:
            return link._replace(power=link.power * (_POWERS.get(name) or node.params["y"]))
        logged, negated = link._replace(form=Form.LOG), link._replace(is_scaled=True)
        return {"abs": link, "log": logged, "neg": negated}.get(name)

    def _with_known(self, name: str, link: Link, other: Value, *, is_first: bool) -> Link | None:
        number = self._number(other)
        is_zero = number == 0 or other in self.zeros
        if name == "add" or (name == "sub" and is_first):
            if is_zero:
                return link
            return link._replace(is_scaled=True) if link.form is Form.LOG else None
        if name == "sub":
            if link.form is Form.LOG:
                return link._replace(power=-link.power, is_scaled=True)
            if number == 1 and (link.is_copy or link.form is Form.COMPLEMENT):
                return link._replace(form=Form.COMPLEMENT if link.is_copy else Form.POWER)
            return None
        is_product = name == "mul" or (name == "div" and is_first)
        if is_product and number == 1:
            return link
        if link.form is Form.LOG and is_product and number:
            return link._replace(power=link.power * (number if name == "mul" else 1 / number))
        if link.form is not Form.POWER:
            return None
        if name in ("div", "mul"):
            return link._replace(power=link.power if is_product else -link.power, is_scaled=True)
        if name == "pow" and is_first and number is not None:
            return link._replace(power=link.power * number)
        return None


def _of_two(name: str, first: Link, second: Link) -> Link | None:
    """The link of arithmetic on two links, which must come from the same hidden elements."""
    if first.route != second.route or first.form is not second.form:
        return None
    both = first._replace(is_scaled=first.is_scaled or second.is_scaled)
    signs = {Form.POWER: {"mul": 1, "div": -1}, Form.LOG: {"add": 1, "sub": -1}}.get(first.form, {})
    if name in signs:
        return both._replace(power=first.power + signs[name] * second.power)
    is_sum = first.form is Form.POWER and name in ("add", "sub") and first.power == second.power
    return both._replace(is_scaled=True) if is_sum else None


class Dependence(NamedTuple):
    """How each array that a function returns depends on its argument, which isn't negative."""

    graph: Graph
    links: Links

    @classmethod
    def of(
        cls,
        function: Callable[[Array], PyTree],
        hidden: Value,
        bounds: Interval = (0, np.inf),
        *,
        is_count: bool = False,
    ) -> "Dependence":
        like = jax.ShapeDtypeStruct(hidden.shape, hidden.dtype)
        graph = Graph.of(jax.make_jaxpr(function)(like), lambda node: not _is_check(node)).pruned()
        return cls(graph, _Finder(graph, bounds, is_count).links)

    def link(self, place: int) -> Link | None:
        return self.links.get(self.graph.outputs[place])

    def reaches(self, place: int) -> bool:
        return self.graph.outputs[place] in self.links

    def groups(self, place: int) -> Groups:
        """The groups of a result that has a link."""
        (hidden,), link = self.graph.inputs, self.link(place)
        assert link is not None
        env = Env({hidden: jnp.ones(hidden.shape, hidden.dtype)})
        return Groups(link.route, hidden.shape, self.graph.outputs[place].shape, env.__getitem__)
