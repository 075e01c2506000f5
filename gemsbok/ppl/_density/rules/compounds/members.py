"""Which family a law belongs to, and with what parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemsbok._analysis import always, is_affine
from gemsbok._jaxpr import Graph, Node, Value, is_inexact, is_plain_call, match, primal, reference
from gemsbok.ppl._density.draws.arguments import chance
from gemsbok.ppl._density.draws.samplers import sampler_name
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, Subgraph
from gemsbok.ppl._density.observation import Observation
from gemsbok.ppl._density.rounding import Slack, rounding
from gemsbok.ppl._density.rules.compounds import families as f
from gemsbok.ppl._density.rules.compounds.links import Dependence, Form
from gemsbok.ppl._density.rules.distribution import Drawn, without_broadcast
from gemsbok.ppl._density.rules.elementwise import Mapped
from gemsbok.ppl._density.rules.orders.gumbel_and_shuffles import Softmax
from gemsbok.ppl._density.rules.rearranged import Picked, Rearranged
from gemsbok.ppl._density.scores import Score
from gemsbok.ppl._density.spans import Span, log_mass
from gemsbok.ppl._density.unbroadcast import unbroadcast
from gemsbok.ppl._tfp.corrections.families import chances, is_given
from gemsbok.ppl._tfp.load import Distribution, tfd
from gemsbok.ppl._tfp.parameters import default_float
from gemsbok.ppl._tfp.support import concrete
from gemsbok.ppl._tfp.support_table import parameter

COUNTS = f.Poisson, f.Binomial, f.NegativeBinomial


@dataclass(frozen=True)
class Member:
    """A law's place in a family. Its value is `offset + transform(x)`, where x is the family's."""

    family: type[f.Family]
    parameters: Callable[[Env], f.Family]
    offset: int = 0  # jax.random.geometric starts at one
    transform: Callable[[Array], Array] | None = None  # an inverse gamma is a gamma's reciprocal

    def variate(self, y: Array, slack: Slack = 0.0) -> Array:
        """The family's value behind the law's. What rounding kept from being a count is one."""
        x = jnp.asarray(y).astype(default_float()) - self.offset
        if not (issubclass(self.family, COUNTS) and is_inexact(y)):
            return x
        is_near = jnp.abs(x - jnp.round(x)) <= jnp.minimum(slack + rounding(y), 0.25)
        return jnp.where(is_near, jnp.round(x), x)

    def mass(self, env: Env, span: Span) -> Array:
        if self.offset:
            first, last = (x if x is None else x - self.offset for x in span.integer_ends())
            span = Span(first, last)
        family = self.parameters(env)
        return jnp.where(family.is_valid, log_mass(family.distribution(), span), np.nan)


class Compound(Law):
    """A law from one of the tables, which knows its own family if it has one."""

    member: Member | None = None


class InFamily(Compound):
    """An elementwise law that is scored as its family is. Invalid parameters give NaN."""

    member: Member
    has_mass = True

    def score(self, env: Env, ys: Sequence[Array], slack: Slack = 0.0) -> Score:
        def log_prob() -> Array:
            family = self.member.parameters(env.with_())
            logp = family.distribution().log_prob(self.member.variate(ys[0], slack))
            return jnp.where(family.is_valid, logp, np.nan)

        return Score(unbroadcast(log_prob), 0 if self.has_atoms else 1)

    def mass(self, env: Env, span: Span) -> Array:
        return jnp.broadcast_to(self.member.mass(env, span), self.shape)

    def seen_variate(self, given: Observation) -> Array:
        return self.member.variate(jnp.broadcast_to(given.ys[0], self.shape), given.slack)


def member_of(law: Law) -> Member | None:
    """A law's family, if the tables know it."""
    if isinstance(law, Compound):
        return law.member
    if isinstance(law, Drawn) and (member := _of_draw(law)):
        return member
    if isinstance(law, Mapped):
        return _of_function(law)
    if isinstance(law, Picked | Rearranged) and (member := _of_moved(law)):
        return member
    if isinstance(law, Softmax):
        return Member(f.Categorical, partial(_classes, law))
    return _of_threshold(law) or _of_choice(law) or _of_normal(law)


def _classes(law: Softmax, env: Env) -> f.Categorical:
    return f.Categorical(jnp.exp(jnp.moveaxis(law._logits(env), law.axis, -1)))


def _given_or_exp(d: Distribution, name: str, log_name: str) -> Array:
    if is_given(d, log_name):
        return jnp.exp(parameter(d, log_name))
    return parameter(d, name) if is_given(d, name) else jnp.ones(())


def _weights(d: Distribution) -> Array:
    return _given_or_exp(d, "probs", "logits")


def _gamma(d: Distribution) -> tuple[Array, ...]:
    return parameter(d, "concentration"), _given_or_exp(d, "rate", "log_rate")


def _inverse_gamma(d: Distribution) -> tuple[Array, ...]:
    return parameter(d, "concentration"), _given_or_exp(d, "scale", "log_scale")


def _chi_square(d: Distribution) -> tuple[Array | float, ...]:
    return parameter(d, "df") / 2, 0.5


def _named(*names: str) -> Callable[[Distribution], tuple[Array, ...]]:
    return lambda d: tuple(parameter(d, name) for name in names)


_Reader = Callable[[Distribution], Sequence[Array | float]]
# By the name of TFP's class: the family, and how to read its parameters.
_DISTRIBUTIONS: dict[str, tuple[type[f.Family], _Reader]] = {
    "Bernoulli": (f.Binomial, lambda d: (1, *chances(d))),
    "Beta": (f.Beta, _named("concentration1", "concentration0")),
    "Binomial": (f.Binomial, lambda d: (parameter(d, "total_count"), *chances(d))),
    "Categorical": (f.Categorical, lambda d: [_weights(d)]),
    "Chi": (f.Gamma, _chi_square),
    "Chi2": (f.Gamma, _chi_square),
    "Dirichlet": (f.Dirichlet, _named("concentration")),
    "ExpGamma": (f.Gamma, _gamma),
    "ExpInverseGamma": (f.Gamma, _inverse_gamma),
    "Exponential": (f.Gamma, lambda d: (1, parameter(d, "rate"))),
    "Gamma": (f.Gamma, _gamma),
    "Geometric": (f.Geometric, lambda d: (1, *chances(d)[::-1])),
    "InverseGamma": (f.Gamma, _inverse_gamma),
    "Multinomial": (f.Multinomial, lambda d: (d.total_count[..., None], _weights(d))),
    "NegativeBinomial": (f.NegativeBinomial, lambda d: (parameter(d, "total_count"), *chances(d))),
    "Normal": (f.Normal, _named("loc", "scale")),
    "OneHotCategorical": (f.Multinomial, lambda d: (1, _weights(d))),
    "Poisson": (f.Poisson, lambda d: [_given_or_exp(d, "rate", "log_rate")]),
    "Uniform": (f.Beta, lambda d: (1, 1)),
}
_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "Chi": jnp.sqrt,
    "ExpGamma": jnp.log,
    "ExpInverseGamma": lambda x: -jnp.log(x),
    "InverseGamma": jnp.reciprocal,
}


def _of_draw(law: Drawn) -> Member | None:
    counts_trials = sampler_name(law.operation) == "geometric"
    name = "Geometric" if counts_trials else getattr(law.family, "__name__", "")
    if name not in _DISTRIBUTIONS or any(map(_is_narrow, [*law.inputs, *law.outputs])):
        return None
    if name == "Uniform" and not _is_standard_uniform(law):
        return None
    family, read = _DISTRIBUTIONS[name]

    def in_full(d: Distribution, like: Array) -> f.Family:
        arrays = [jnp.asarray(x, default_float()) for x in read(without_broadcast(d))]
        shape = (*like.shape, arrays[0].shape[-1]) if family is f.Categorical else like.shape
        return family(*(jnp.broadcast_to(x, shape) for x in arrays))

    def parameters(env: Env) -> f.Family:
        return law.per_cell(env, in_full, [jnp.zeros(law.shape)])

    return Member(family, parameters, int(counts_trials), _TRANSFORMS.get(name))


def _is_narrow(value: Value) -> bool:
    """A sampler rounds in a narrow float and wraps in a narrow integer, which no formula has."""
    return value.dtype != bool and value.dtype.itemsize < 4


def _is_standard_uniform(law: Law) -> bool:
    if not isinstance(law, Drawn) or law.family is not tfd.Uniform or _is_narrow(law.outputs[0]):
        return False
    answers = []

    def inspect(d: Distribution, like: Array) -> Array:
        low, high = (concrete(parameter(without_broadcast(d), end)) for end in ("low", "high"))
        answers.append(always(low == 0) and always(high == 1))
        return like

    law.subgraph.context.probe(
        law.inputs, lambda env: law.per_cell(env, inspect, [jnp.zeros(law.shape)])
    )
    return all(answers)


def _of_moved(law: Picked | Rearranged) -> Member | None:
    """Elements of one family, in another layout."""
    members = [member for part in law.parts if (member := member_of(part))]
    kinds = {(member.family, member.offset, member.transform) for member in members}
    if len(members) < len(law.parts) or len(kinds) > 1 or members[0].family is f.Categorical:
        return None
    if isinstance(law, Picked) and not law.is_static:  # its indices may collide
        return None

    def parameters(env: Env) -> f.Family:
        each = (member.parameters(env) for member in members)
        return jax.tree.map(lambda *arrays: law.forth(env, arrays), *each)

    return replace(members[0], parameters=parameters)


def _of_function(law: Mapped) -> Member | None:
    """A count that was cast or shifted, a gamma that was scaled, or an affine map of a normal."""
    base = member_of(law.base)
    is_in_graph = law.base.outputs != law.outputs  # a sum's known terms may be added last
    if base is None or base.transform or not is_in_graph or _is_narrow(law.outputs[0]):
        return None
    if issubclass(base.family, COUNTS):
        shift = _integer_shift(law.subgraph, law.base.outputs[0])
        return None if shift is None else replace(base, offset=base.offset + shift)
    (x,) = law.base.outputs

    def function(env: Env) -> Callable[[Array], Array]:
        known = env.with_(law.inputs, [env[value] for value in law.inputs])
        return primal(lambda y: law.function(known.with_(), y.astype(x.dtype)).astype(y.dtype))

    def scaled(env: Env) -> f.Gamma:
        gamma = cast(f.Gamma, base.parameters(env))
        return f.Gamma(gamma.shape, gamma.rate / function(env)(jnp.ones_like(gamma.rate)))

    def moved(env: Env) -> f.Normal:
        normal = cast(f.Normal, base.parameters(env))
        return f.Normal(*jax.jvp(function(env), [normal.loc], [normal.scale]))

    if base.family not in (f.Gamma, f.Normal):
        return None
    traced = law.subgraph.context.probe(law.inputs, lambda env: Dependence.of(function(env), x))
    if base.family is f.Normal:
        return Member(f.Normal, moved) if is_affine(traced.graph, traced.graph.inputs) else None
    link = traced.link(0)
    is_linear = link is not None and link.form is Form.POWER and link.power == 1
    return Member(f.Gamma, scaled) if is_linear and law.support.bounds[1] > 0 else None


def _integer_shift(subgraph: Subgraph, count: Value) -> int | None:
    """The constant that a subgraph adds to a count, if it does nothing else but cast it."""
    (value,), shift = subgraph.outputs, 0
    while value is not count:
        node = subgraph.producers[value]
        random = [x for x in node.inputs if subgraph.is_random(x)]
        if len(random) != 1 or _is_narrow(value):
            return None
        if node.name in ("add", "sub"):
            (known,) = (subgraph.context.info.static(x) for x in node.inputs if x is not random[0])
            is_added = node.name == "add" or node.inputs[0] is random[0]
            if known is None or known.size != 1 or known % 1 or abs(known) > 2**16 or not is_added:
                return None
            shift += int(known.item()) * (1 if node.name == "add" else -1)
        elif node.name not in ("convert_element_type", "copy") or value.dtype == bool:
            return None
        (value,) = random
    return shift


def _of_threshold(law: Law) -> Member | None:
    """`uniform < chance`, which is a coin."""
    steps = law.subgraph.steps
    if len(steps) != 2 or not isinstance(node := steps[1], Node) or not law.is_elementwise:
        return None
    order = {"lt": 1, "le": 1, "gt": -1, "ge": -1}.get(node.name)
    if order is None or not _is_standard_uniform(law.subgraph.laws[0]):
        return None
    drawn, threshold = node.inputs[::order]
    if law.subgraph.is_random(threshold) or drawn.shape != law.shape:
        return None

    def parameters(env: Env) -> f.Binomial:
        p = jnp.broadcast_to(chance(jnp.asarray(env[threshold], default_float())), law.shape)
        return f.Binomial(jnp.ones_like(p), p, 1 - p)

    return Member(f.Binomial, parameters)


def _of_choice(law: Law) -> Member | None:
    """jax.random.choice with replacement, which looks a uniform up among the running weights."""
    node, laws = law.subgraph.producers.get(law.outputs[0]), law.subgraph.laws
    if not isinstance(node, Node) or node.params.get("name") != "searchsorted" or len(laws) != 1:
        return None

    def choose(weights: Array, uniform: Array) -> Array:
        sums = jnp.cumsum(weights)
        return jnp.searchsorted(sums, sums[-1] * (1 - uniform))

    def is_opened(node: Node) -> bool:
        return is_plain_call(node) and node.params.get("name") != "searchsorted"

    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs[-2:])
    found = match(reference(choose, *types, inline=is_opened), law.outputs[0])
    if found is None or found[1:] != laws[0].outputs or not _is_standard_uniform(laws[0]):
        return None
    weights, shape = found[0], (*law.shape, *found[0].shape)
    if found[1].shape != law.shape:
        return None
    return Member(f.Categorical, lambda env: f.Categorical(jnp.broadcast_to(env[weights], shape)))


def _of_normal(law: Law) -> Member | None:
    """Any other normal law whose elements each have one noise of their own, such as a sum."""
    if not (law.is_normal and law.is_elementwise) or law.has_atoms:
        return None
    shapes = []

    def of_noise(env: Env, noise: Array) -> Array:
        def supply(shape: tuple[int, ...]) -> Array:
            shapes.append(shape)
            return noise if shape == law.shape else jnp.zeros(shape, noise.dtype)

        return law.from_noise(env.with_(), supply)[0].astype(noise.dtype)

    def parameters(env: Env) -> f.Normal:
        zeros = jnp.zeros(law.shape, default_float())
        return f.Normal(*jax.jvp(partial(of_noise, env), [zeros], [jnp.ones_like(zeros)]))

    law.subgraph.context.probe(law.inputs, parameters)
    return Member(f.Normal, parameters) if shapes == [law.shape] else None


def as_normal_vectors(law: Law) -> Member | None:
    """A law of any shape of cell, if it is affine in normal noise."""
    laws = law.subgraph.laws
    if law.has_atoms or not (law.is_normal or (laws and all(part.is_normal for part in laws))):
        return None
    shapes: list[tuple[int, ...]] = []

    def function(env: Env) -> Callable[[list[Array]], Array]:
        known = env.with_(law.inputs, [env[value] for value in law.inputs])

        def of_noise(noises: list[Array]) -> Array:
            supply = iter(noises)
            return law.from_noise(known.with_(), lambda _: next(supply))[0]

        return primal(of_noise)

    def inspect(env: Env) -> bool:
        def record(shape: tuple[int, ...]) -> Array:
            shapes.append(shape)
            return jnp.zeros(shape)

        law.from_noise(env.with_(), record)
        jaxpr = jax.make_jaxpr(function(env))(list(map(jnp.zeros, shapes)))
        graph = Graph.of(jaxpr, lambda _: True).pruned()
        return is_affine(graph, graph.inputs)

    def parameters(env: Env) -> f.NormalVector:
        # Only the form of the slope is wanted. Of noise that is NaN, no terms seem to cancel.
        zeros, unknown = ([jnp.full(shape, x) for shape in shapes] for x in (0.0, np.nan))
        mean, effect = jax.jvp(function(env), [zeros], [unknown])
        return f.NormalVector(mean, effect.sum(tuple(range(law.cell_ndims, effect.ndim))))

    is_normal = law.subgraph.context.probe(law.inputs, inspect)
    return Member(f.NormalVector, parameters) if is_normal else None
