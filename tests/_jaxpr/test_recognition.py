"""Whose line an equation has, which jits are the same, and what is random."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend.core import Primitive

from gemsbok import NoDensityError, NonInvertibleError, ppl
from gemsbok._jaxpr.fingerprint import is_same_jit
from gemsbok._jaxpr.graph import Graph
from gemsbok._jaxpr.randomness import is_random
from gemsbok.harvest import call_and_reap, sow
from gemsbok.inverse import inverse
from tests.checks import line_of


def first(x):
    return jnp.round(jnp.where(x > 0, x, 2 * x))


def second(x):
    return jnp.round(jnp.where(x > 0, x, 2 * x))


@jax.jit
def helper(x):
    return jnp.round(jnp.where(x > 0, x, 2 * x))


def calls_helper(x):
    return helper(x)


CITED = {first: line_of(first, 1), second: line_of(second, 1), calls_helper: line_of(helper, 2)}


@pytest.mark.parametrize("function", CITED)
def test_a_cached_jit_has_its_callers_line(function):
    jax.make_jaxpr(lambda x: jnp.round(jnp.where(x > 0, x, 2 * x)))(jnp.ones(3))
    graph = Graph.of(jax.make_jaxpr(function)(jnp.ones(3)))
    replayed = Graph.of(jax.make_jaxpr(lambda x: graph(x))(jnp.ones(3)))
    assert {str(node.location) for node in graph.nodes + replayed.nodes} == {CITED[function]}


@pytest.mark.parametrize("function", CITED)
def test_refusals_cite_the_program_at_hand(function):
    with pytest.raises(NonInvertibleError, match=CITED[function]):
        inverse(function)(jnp.ones(3))
    harvested = call_and_reap(jax.jit(lambda x: function(sow(x, tag=0, name=0))), tag=0)
    with pytest.raises(NonInvertibleError, match=CITED[function]):
        inverse(lambda x: harvested(x)[0])(jnp.ones(3))


def median_of_normals(key):
    return jnp.sort(random.normal(key, (3,)) * jnp.arange(1.0, 4))[1]


def median_of_others(key):
    return jnp.sort(random.normal(key, (3,)) * jnp.arange(2.0, 5))[1]


@pytest.mark.parametrize("program", [median_of_normals, median_of_others])
def test_a_missing_density_cites_the_program_at_hand(program):
    with pytest.raises(NoDensityError) as refusal:
        ppl.log_prob(program)(0.0)
    others = {line_of(median_of_normals, 1), line_of(median_of_others, 1)} - {line_of(program, 1)}
    assert line_of(program, 1) in str(refusal.value)
    assert others.pop() not in str(refusal.value)


def test_jits_with_other_constants_differ():
    def scaled(table):
        return jax.jit(lambda x: x * table)

    (call,) = jax.make_jaxpr(scaled(np.array([1.0, 2.0])))(np.ones(2)).eqns
    if len(call.invars) == 1:  # else JAX passes the table in, and the body is of two arguments
        assert is_same_jit(scaled(np.array([1.0, 2.0])), call.params["jaxpr"])
    assert not is_same_jit(scaled(np.array([1.0, 3.0])), call.params["jaxpr"])
    assert not is_same_jit(lambda x: x.missing, call.params["jaxpr"])


def test_whatever_reads_a_key_is_random():
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda key: jax.typeof(0.0))

    def is_draw(function):
        graph = Graph.of(jax.make_jaxpr(function)(random.key(0)))
        return any(is_random(node.eqn) for node in graph.nodes)

    assert is_draw(unknown.bind)
    assert is_draw(random.normal)
    assert is_draw(lambda _: lax.rng_uniform(0.0, 1.0, ()))
    assert is_draw(lambda _: lax.rng_bit_generator(np.zeros(4, np.uint32), (2,)))
    assert not is_draw(lambda key: random.split(random.fold_in(key, 1))[::-1][0])


def test_samplers_are_recognised_with_jit_disabled():
    with jax.disable_jit():
        got = ppl.log_prob(lambda key: 2 * random.gamma(key, 2.0))(2.0)
    np.testing.assert_allclose(got, -1 - np.log(2))
