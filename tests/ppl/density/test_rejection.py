"""A `while_loop` that draws until a test passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats
from scipy.stats import norm

from gemsbok import ppl
from gemsbok.ppl import distributions as tfd
from tests.ppl.density.closed_forms import (
    assert_density,
    assert_density_and_slope,
    assert_recovered,
    assert_refused,
)
from tests.ppl.density.test_recover import named

X = np.array([1.3, 2.2, 1.1])


def until(key, draw, is_bad, start=0.0):
    def again(state):
        key, own = random.split(state[0])
        return key, draw(own)

    return lax.while_loop(lambda state: is_bad(state[1]), again, (key, start))[1]


def until_none_is_bad(key, draw, start, update=lambda x, new: jnp.where(x > 1, x, new)):
    def again(state):
        key, own = random.split(state[0])
        return key, update(state[1], draw(own))

    return lax.while_loop(lambda state: jnp.any(state[1] <= 1), again, (key, start))[1]


def around(p, shape=()):
    return lambda key: p + random.normal(key, shape)


def above_one(p, x=X):
    return norm.logpdf(x, p) - norm.logsf(1, p)


def with_a_flag(a, b, p):
    def again(state):
        key, own = random.split(state[0])
        z = around(p)(own)
        return key, jnp.exp(z), z > 1

    return lax.while_loop(lambda state: ~state[2], again, (a, 5.0, False))[1]


def counted(key, p, is_bad=lambda tries, x: x < 1, step=1):
    def again(state):
        return state[0] + step, around(p)(random.fold_in(key, state[0]))

    return lax.while_loop(lambda state: is_bad(*state), again, (0, 0.0))


def rows(one):
    return lambda a, b, p: jax.vmap(lambda a, b: one(a, b, p))(
        random.split(a, 3), random.split(b, 3)
    )


def drawn_first(a, b, p):
    return until(a, around(p), lambda x: (x < 1) | (x > 3), around(p)(b))


def rising(a, b, p):
    def step(last, key):
        return (until(key, around(p), lambda x: x <= last, last),) * 2

    return lax.scan(step, 1.0, random.split(a, 2))[1]


def then_another(a, b, p):
    def again(state):
        key, own = random.split(state[0])
        return key, around(p)(own)

    key, x = lax.while_loop(lambda state: state[1] < 1, again, (random.key_data(a), 0.0))
    return x, x + random.normal(key)


def with_flags(a, b, p, is_bad=lambda x: x < 1):
    def again(state):
        key, own = random.split(state[0])
        x = jnp.where(state[2], around(p, (3,))(own), state[1])
        return key, x, x < 1

    first = around(p, (3,))(b)
    return lax.while_loop(lambda state: state[2].any(), again, (a, first, is_bad(first)))[1]


EXACT = {
    "traced_bounds": (
        lambda a, b, p: until(a, random.normal, lambda x: ~((x > p - 1) & (x < p)), jnp.inf),
        1.3,
        lambda p: stats.truncnorm.logpdf(1.3, p - 1, p),
    ),
    "first_draw": (rows(drawn_first), X, lambda p: stats.truncnorm.logpdf(X, 1 - p, 3 - p, p)),
    "positive_counts": (
        rows(lambda a, b, p: until(a, ppl.rv(tfd.Poisson(p)), lambda n: n == 0)),
        np.array([1.0, 4.0, 2.0]),
        lambda p: stats.poisson.logpmf([1, 4, 2], p) - np.log(-np.expm1(-p)),
    ),
    "array": (lambda a, b, p: until_none_is_bad(a, around(p, (3,)), jnp.zeros(3)), X, above_one),
    "array_drawn_first": (
        lambda a, b, p: until_none_is_bad(a, around(p, (3,)), around(0.0, (3,))(b)),
        X,
        lambda p: np.logaddexp(norm.logpdf(X), norm.logcdf(1) + above_one(p)),
    ),
    "carried_flags": (with_flags, X, above_one),
    "all_drawn_again": (
        lambda a, b, p: until_none_is_bad(a, around(p, (3,)), jnp.zeros(3), lambda _, new: new),
        X,
        above_one,
    ),
    "a_start_that_passes": (
        lambda a, b, p: until_none_is_bad(a, around(p, (3,)), jnp.array([0.0, 2.2, 0.0])),
        X,
        lambda p: above_one(p)[::2],
    ),
    "carried_flag": (rows(with_a_flag), np.exp(X), lambda p: above_one(p) - X),
    "folded_counter": (rows(lambda a, b, p: counted(a, p)[1]), X, above_one),
    "outside_a_band": (
        lambda a, b, p: until(a, around(p), lambda x: jnp.abs(x) < 1),
        -1.5,
        lambda p: norm.logpdf(-1.5, p) - np.log(norm.cdf(-1, p) + norm.sf(1, p)),
    ),
    "test_of_a_function": (
        lambda a, b, p: until(a, random.normal, lambda z: p + z < 1, -9.0),
        0.2,
        lambda p: above_one(p, p + 0.2),
    ),
    "test_of_a_sum": (
        lambda a, b, p: until(a, around(p, (3,)), lambda x: x.sum() < 4, jnp.zeros(3)),
        X,
        lambda p: norm.logpdf(X, p).sum() - norm.logsf(4, 3 * p, 3**0.5),
    ),
    "then_censored": (
        lambda a, b, p: jnp.minimum(until(a, around(p), lambda x: x < 1), 2.0),
        2.0,
        lambda p: norm.logsf(2, p) - norm.logsf(1, p),
    ),
    "in_a_scan": (rising, X[:2], lambda p: norm.logpdf(X[:2], p) - norm.logsf([1, 1.3], p)),
    "key_used_after": (then_another, (1.3, 2.0), lambda p: above_one(p, 1.3) + norm.logpdf(0.7)),
    "nan_start": (
        lambda a, b, p: until(a, around(p), lambda x: jnp.isnan(x) | (x < 1), jnp.nan),
        1.3,
        lambda p: above_one(p, 1.3),
    ),
    "impossible": (lambda a, b, p: until(a, around(p), lambda x: x < 1), 0.0, lambda p: -np.inf),
}


@pytest.mark.parametrize("name", EXACT)
def test_density(name):
    check = assert_density_and_slope if name in ("traced_bounds", "array") else assert_density
    check(*EXACT[name])


def with_its_tries(a, b):
    tries, x = counted(a, 0.5)
    named("tries", tries)
    return jnp.exp(named("x", x))


def first_then_rows(a, b):
    first = named("first", random.normal(b, (2,)))
    return until_none_is_bad(a, around(1.0, (2,)), first)


@pytest.mark.parametrize(("program", "seen"), [(with_its_tries, None), (first_then_rows, [1, 0])])
def test_recovery(program, seen):
    assert_recovered(program, seen)


def looping(again, start=0.0):
    return lambda a, b: lax.while_loop(lambda s: s[1] < 1, lambda s: again(*s, b), (a, start))[1]


def by_a_second_draw(a, b):
    def again(state):
        key, first, second = random.split(state[0], 3)
        x = random.normal(first)
        return key, x, random.uniform(second) < jax.nn.sigmoid(x)

    return lax.while_loop(lambda state: ~state[2], again, (a, 0.0, False))[1]


def rolled(x, new):
    return jnp.where(x > 1, x, jnp.roll(jnp.where(x > 1, x, new), 1))


def array_loop(update):
    return lambda a, b: until_none_is_bad(a, around(0.0, (3,)), jnp.zeros(3), update)


def below_one(key):
    return until(key, random.normal, lambda x: x < 1)


REFUSED = {
    "key_never_changes": (looping(lambda k, x, b: (k, random.normal(k))), "key"),
    "key_from_outside": (looping(lambda k, x, b: (random.split(k)[0], random.normal(b))), "key"),
    "drawn_from_and_carried": (
        looping(lambda k, x, b: (own := random.split(k)[0], random.normal(own))),
        "used twice",
    ),
    "constant_key_next": (looping(lambda k, x, b: (random.key(0), random.normal(k))), "key"),
    "counter_stands_still": (lambda a, b: counted(a, 0.0, step=0)[1], "key|earlier tries"),
    "key_used_outside_too": (lambda a, b: (below_one(a), random.normal(a)), "used twice"),
    "two_loops_one_key": (lambda a, b: (below_one(a), below_one(a)), "used twice"),
    "lanes_share_a_key": (
        lambda a, b: jax.vmap(lambda p: until(a, around(p), lambda x: x < 1))(X),
        "used twice",
    ),
    "a_walk": (
        looping(lambda k, x, b: (random.split(k)[0], x + random.normal(random.split(k)[1]))),
        "earlier tries",
    ),
    "limited_tries": (
        lambda a, b: counted(a, 0.0, lambda tries, x: (x < 1) & (tries < 3))[1],
        "earlier tries",
    ),
    "tries_returned": (lambda a, b: counted(a, 0.0), "their number"),
    "second_draw": (by_a_second_draw, "doesn't return"),
    "laxer_start": (lambda a, b: with_flags(a, b, 0.0, lambda x: x < 0), "has passed"),
    "stricter_body": (array_loop(lambda x, new: jnp.where(x > 2, x, new)), "has passed"),
    "elements_trade_places": (array_loop(rolled), "earlier tries"),
    "elements_share_a_draw": (array_loop(lambda x, new: jnp.where(x > 1, x, new[0])), "while"),
    "lanes_of_lanes": (
        lambda a, b: jax.vmap(jax.vmap(below_one))(random.split(a, (2, 2))),
        "while",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    assert_refused(*REFUSED[name])
