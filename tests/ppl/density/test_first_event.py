"""A value that is returned with which draw it was, or with the side of a bound that it lay on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import NoDensityError, ppl
from gemsbok.ppl import distributions as tfd
from tests.ppl.density.closed_forms import (
    assert_density,
    assert_density_and_slope,
    assert_recovered,
    assert_refused,
    of_one_key,
)
from tests.ppl.density.test_recover import named

T, EVENT = np.array([0.3, 1.2, 2.0]), np.array([True, False, False])
LIMIT, N = np.array([1.0, 1.2, 2.0]), np.array([1, 2, 0])
LOST = stats.weibull_min(2, 0, 3)


def times(key, p, shape=(3,)):
    return p * random.exponential(key, shape)


def lost(key, shape=(3,)):
    return random.weibull_min(key, 3.0, 2.0, shape)


def at_a_limit(p):
    return np.where(EVENT, stats.expon(0, p).logpdf(T), stats.expon(0, p).logsf(T))


def at_random(p, event=EVENT):
    own = stats.expon(0, p)
    return np.where(event, own.logpdf(T) + LOST.logsf(T), own.logsf(T) + LOST.logpdf(T))


# name: (the result from a time and a censoring time, its value, the log-Jacobian)
SPELLINGS = {
    "flag_first": (lambda t, c: (c >= t, jnp.minimum(c, t)), (EVENT, T), 0),
    "dict": (
        lambda t, c: {"time": jnp.minimum(t, c), "lost": 1 - (t < c).astype(float)},
        {"time": T, "lost": 1.0 * ~EVENT},
        0,
    ),
    "where": (
        lambda t, c: (jnp.where(~(t > c), t, c), jnp.where(t > c, 2, 5)),
        (T, 2 + 3 * EVENT),
        0,
    ),
    "is_the_time": (lambda t, c: (m := jnp.minimum(t, c), m == t), (T, EVENT), 0),
    "short_of_the_end": (lambda t, c: (m := jnp.minimum(t, c), m < c), (T, EVENT), 0),
    "log_time": (lambda t, c: (jnp.log(jnp.minimum(t, c)), t < c), (np.log(T), EVENT), np.log(T)),
    "in_a_mirror": (lambda t, c: (jnp.maximum(u := -t, v := -c), u > v), (-T, EVENT), 0),
    "one_array": (lambda t, c: jnp.stack([jnp.minimum(t, c), t < c], 1), np.c_[T, EVENT], 0),
    "stacked": (
        lambda t, c: ((both := jnp.stack([t, c], 1)).min(1), both.argmin(1) == 0),
        (T, EVENT),
        0,
    ),
    "looked_up": (
        lambda t, c: (i := (both := jnp.stack([c, t], 1)).argmin(1), both[jnp.arange(3), i]),
        (1 * EVENT, T),
        0,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_random_censoring(name):
    result, value, log_det = SPELLINGS[name]
    assert_density(
        lambda a, b, p: result(times(a, p), lost(b)), value, lambda p: at_random(p) + log_det
    )


@pytest.mark.parametrize("name", ["where", "short_of_the_end", "log_time", "stacked"])
def test_censoring_at_a_limit(name):
    result, value, log_det = SPELLINGS[name]
    assert_density(
        lambda a, b, p: result(times(a, p), LIMIT), value, lambda p: at_a_limit(p) + EVENT * log_det
    )


def row(key, p):
    a, b = random.split(key)
    both = jnp.array([ppl.rv(tfd.Exponential(1 / p))(a), lost(b, ())])
    return both[both.argmin()], both.argmin()


def study(a, b, p):
    t, c = times(a, p), lost(b)
    return jnp.minimum(jnp.minimum(t, c), 2.0), (t < c) & (t < 2.0)


def with_covariate(a, b, p):
    x, (first, second) = 2 * random.normal(a, (3,)), random.split(b)
    t, c = times(first, p * jnp.exp(x)), lost(second)
    return x, jnp.minimum(t, c), t < c


def with_hidden_class(a, b, p):
    first, second = random.split(a)
    t, c = times(first, jnp.where(random.bernoulli(second, 0.3, (3,)), p, 1.0)), lost(b)
    return jnp.minimum(t, c), t < c


def cured(a, b, p):
    t = jnp.where(random.bernoulli(b, 0.3, (3,)), jnp.inf, times(a, p))
    return jnp.minimum(t, LIMIT), t < LIMIT


def recurrent(a, b, p):
    def step(scale, key):
        first, second = random.split(key)
        t, c = times(first, scale, ()), lost(second, ())
        gap = jnp.minimum(t, c)
        return p + gap, (gap, t < c)

    return lax.scan(step, p, random.split(a, 3))[1]


def counts(compare):
    def program(a, b, p):
        n, m = random.poisson(a, p, (3,)), random.poisson(b, 2.0, (3,))
        return jnp.minimum(n, m), compare(n, m)

    return program


def of_counts(p, wins_ties):
    n, m = stats.poisson(p), stats.poisson(2)
    first, second = n.logpmf(N) + m.logsf(N - wins_ties), m.logpmf(N) + n.logsf(N - 1 + wins_ties)
    return np.where(EVENT, first, second)


def interval_censored(a, b, p):
    t = times(a, p)
    return jnp.clip(t, 0.3, 2.0), (t > 0.3).astype(int) + (t > 2.0)


def censored_risks(a, b, p):
    risks = named("risks", times(a, jnp.array([p, 3.0]), (3, 2)))
    first, end = risks.min(1), named("end", lost(b))
    return jnp.minimum(first, end), jnp.where(end < first, 0, 1 + risks.argmin(1))


EXACT = {
    "censored_risks": (
        censored_risks,
        (T, N),
        lambda p: LOST.logsf(T) - T / p - T / 3 + np.log([1 / p, 1 / 3, 2 * T[2] / 9]),
    ),
    "rows": (
        lambda a, b, p: jax.vmap(row, (0, None))(random.split(a, 3), p),
        (T, 1 * ~EVENT),
        at_random,
    ),
    "lost_or_at_the_end": (
        study,
        (T, EVENT),
        lambda p: np.append(at_random(p)[:2], LOST.logsf(2) - 2 / p),
    ),
    "covariate": (
        with_covariate,
        (N - 0.5, T, EVENT),
        lambda p: stats.norm.logpdf(N - 0.5, 0, 2) + at_random(p * np.exp(N - 0.5)),
    ),
    "beside_another": (
        lambda a, b, p: (
            jnp.maximum(random.normal(b), 0),
            jnp.minimum(t := times(a, p), LIMIT),
            t < LIMIT,
        ),
        (0.0, T, EVENT),
        lambda p: np.log(0.5) + at_a_limit(p).sum(),
    ),
    "hidden_class": (
        with_hidden_class,
        (T, EVENT),
        lambda p: np.log(0.3 * np.exp(at_random(p)) + 0.7 * np.exp(at_random(1))),
    ),
    "cured": (cured, (T, EVENT), lambda p: np.log(0.3 * ~EVENT + 0.7 * np.exp(at_a_limit(p)))),
    "recurrent": (recurrent, (T, EVENT), lambda p: at_random(p + np.append(0, T[:2]))),
    "ties_are_censored": (counts(jnp.less), (N, EVENT), lambda p: of_counts(p, 0)),
    "ties_are_events": (counts(jnp.less_equal), (N, EVENT), lambda p: of_counts(p, 1)),
    "whole_days": (
        lambda a, b, p: (jnp.ceil(jnp.minimum(t := times(a, p), 1.5)), t < 1.5),
        (np.array([1.0, 2.0, 2.0]), np.array([True, True, False])),
        lambda p: np.log(np.diff(stats.expon.cdf([0, 1, 1.5, np.inf], 0, p))),
    ),
    "left_and_right": (
        interval_censored,
        (T, np.arange(3)),
        lambda p: np.array([np.log(-np.expm1(-0.3 / p)), -np.log(p) - 1.2 / p, -2 / p]),
    ),
    "only_the_flag_is_known": (
        lambda a, b, p: (jnp.minimum(t := times(a, p), LIMIT), t < LIMIT),
        (np.ma.array(T, mask=[1, 0, 0]), EVENT),
        lambda p: np.append(np.log(-np.expm1(-1 / p)), at_a_limit(p)[1:]),
    ),
    "size_and_sign": (
        lambda a, b, p: (jnp.abs(x := p + random.normal(a, (3,))), x > 0),
        (T, EVENT),
        lambda p: stats.norm.logpdf(np.where(EVENT, T, -T), p),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_density(name):
    check = assert_density_and_slope if name in ("rows", "cured") else assert_density
    check(*EXACT[name])


def test_a_label_that_the_time_rules_out_is_impossible():
    def scores(compare):
        def program(key, p):
            return jnp.minimum(t := times(key, p, ()), 2.0), compare(t, 2.0)

        each = jax.vmap(jax.value_and_grad(ppl.log_prob(program), 1), (0, None))
        return jax.jit(each)((np.array([1.0, 2.5, 2.5, 2.0]), np.arange(4) > 1), 1.0)

    for compare, at_the_limit in [(jnp.less, -np.inf), (jnp.less_equal, -2.0)]:
        logp, slopes = scores(compare)
        assert_allclose(logp, [-np.inf] * 3 + [at_the_limit])
        assert np.isfinite(slopes).all()


def censored(a, b, p=1.7):
    t, c = named("t", times(a, p)), named("c", lost(b))
    return jnp.minimum(t, c), t < c


def test_an_unknown_cause_is_summed_over_and_a_missing_row_left_out():
    value = np.ma.array(T, mask=[0, 0, 1]), np.ma.array(EVENT, mask=[0, 1, 1])
    either = np.logaddexp(at_random(1.7), at_random(1.7, ~EVENT))
    assert_density(censored, value, lambda p: at_random(p)[0] + either[1])
    with pytest.raises(NoDensityError, match="missing entries"):
        ppl.log_prob(of_one_key(censored))((value[0], EVENT))


def competing_counts(a, b):
    n = named("n", random.randint(a, (3,), 0, 4))
    return n.max(), n.argmax()


RECOVERED = {
    "censored": (censored, ([1, 1, 0], [1, 0, 0])),
    "ties": (competing_counts, None),
    "folded": (
        lambda a, b: (jnp.abs(x := named("x", random.normal(a, (2,)))), x < 0.4),
        ([1, 0], [1, 1]),
    ),
}


@pytest.mark.parametrize("name", RECOVERED)
def test_recovery(name):
    assert_recovered(*RECOVERED[name])


def order_of_the_losers(a, b):
    t, c = times(a, 1.0), lost(b)
    return jnp.minimum(jnp.minimum(t, c), 2.0), t < c


REFUSED = {
    "ties_told": (lambda a, b: counts(jnp.equal)(a, b, 1.0), "tie"),
    "order_of_the_losers": (order_of_the_losers, "distribution function|order of the others"),
    "other_rows_flags": (
        lambda a, b: (jnp.minimum(t := times(a, 1.0), c := lost(b)), jnp.cumsum(t < c)),
        "hides",
    ),
    "another_axis": (lambda a, b: ((t := times(a, 1.0, (2, 2))).min(0), t.argmin(1)), "hides"),
    "the_last_instead": (lambda a, b: ((t := times(a, 1.0)).min(), t.argmax()), "hides"),
    "shared_frailty": (
        lambda a, b: ((t := times(a, random.gamma(b, 2.0))).min(), t.argmin()),
        "random.gamma",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    assert_refused(*REFUSED[name])
