"""Simulators, each with a value and its log-density from SciPy or a closed form."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax import random as r
from scipy import special, stats

from gemsbok import ppl
from gemsbok.ppl import bijectors as tfb
from gemsbok.ppl import distributions as tfd

N, lse, log, INF = stats.norm, special.logsumexp, np.log, np.inf
Y = np.array([0.4, -0.9, 1.6, 0.1])
MU, SD, W = np.array([-1.0, 0.5, 2.0]), np.array([0.5, 1.0, 0.7]), np.array([0.5, 0.2, 0.3])
MOVE = np.array([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4], [0.1, 0.1, 0.8]])
COV = np.array([[2.0, 0.6], [0.6, 1.0]])
mu, sd, move = map(jnp.asarray, (MU, SD, MOVE))


def keyed(count):
    """Give a function that many keys in place of one."""
    return lambda f: lambda key: f(*r.split(key, count))


two, three = keyed(2), keyed(3)


def draw(distribution, key):
    return ppl.rv(distribution)(key)


def mixed(y):
    return lse(N.logpdf(np.asarray(y)[..., None], MU, SD), -1, b=W)


def by_every_path(
    ys, first, emit=lambda t, path: N.logpdf(Y[t], MU[path[t]], SD[path[t]]), move=MOVE
):
    """An HMM's likelihood, summed over all state paths."""
    terms = [
        log(first[path[0]])
        + sum(log(move[a, b]) for a, b in itertools.pairwise(path))
        + sum(emit(t, path) for t in range(len(ys)))
        for path in itertools.product(range(len(first)), repeat=len(ys))
    ]
    return lse(terms)


def hmm(key, start=0):
    def step(z, key):
        pick, noise = r.split(key)
        z = r.categorical(pick, jnp.log(move[z]))
        return z, mu[z] + sd[z] * r.normal(noise)

    return lax.scan(step, start, r.split(key, 4))[1]


def hmm_of_tfp_draws(key):
    def step(carry, _):
        key, pick, noise = r.split(carry[0], 3)
        z = draw(tfd.Categorical(probs=move[carry[1]]), pick)
        return (key, z), draw(tfd.Normal(mu[z], sd[z]), noise)

    return lax.scan(step, (key, jnp.int32(0)), length=4)[1]


@two
def path_then_emissions(first, second):
    def step(z, key):
        z = r.categorical(key, jnp.log(move[z]))
        return z, z

    path = lax.scan(step, 0, r.split(first, 4))[1]
    return mu[path] + sd[path] * r.normal(second, (4,))


def flipping_regime(key):
    def step(z, key):
        flip, noise = r.split(key)
        z = jnp.where(r.bernoulli(flip, jnp.array([0.1, 0.3])[z]), 1 - z, z)
        return z, mu[z] + sd[z] * r.normal(noise)

    return lax.scan(step, 0, r.split(key, 4))[1]


def switching_autoregression(key):
    def step(carry, key):
        pick, noise = r.split(key)
        z = r.categorical(pick, jnp.log(move[carry[0]]))
        y = mu[z] * carry[1] + r.normal(noise)
        return (z, y), y

    return lax.scan(step, (0, 1.0), r.split(key, 4))[1]


def censored_autoregression(key, draw_inside):
    def step(last, item):
        y = jnp.maximum(0.5 * last + (r.normal(item) if draw_inside else item), 0.0)
        return y, y

    return lax.scan(step, 0.0, r.split(key, 3) if draw_inside else 1.0 * r.normal(key, (3,)))[1]


def walk_by_fold_in(key):
    def step(x, t):
        x = x + r.normal(r.fold_in(key, t))
        return x, x

    return lax.scan(step, 0.0, jnp.arange(4))[1]


def walk_then_one_more(key):
    def step(carry, _):
        key, own = r.split(carry[0])
        return (key, carry[1] + r.normal(own)), None

    def emitting(carry, _):
        carry = step(carry, None)[0]
        return carry, carry[1]

    (key, last), path = lax.scan(emitting, (key, 0.0), length=3)
    return path, last + r.normal(key)


def hidden_state(key):
    def step(x, key):
        first, second = r.split(key)
        x = jnp.tanh(x) + r.normal(first)
        return x, x + r.normal(second)

    return lax.scan(step, 0.0, r.split(key, 40))[1]


def lane_with_a_branch(key, x):
    return lax.cond(x > 0, lambda: 2 * r.normal(key), lambda: r.laplace(key))


WALK = N.logpdf(np.diff(Y, prepend=0)).sum()
CENSORED_PATH = np.array([0.8, 0.0, 0.3]), N.logpdf(0.8) + N.logcdf(-0.4) + N.logpdf(0.3)

SAMPLERS = {
    "ball": (lambda k: r.ball(k, 2), [0.1, 0.2], -log(np.pi)),
    "outside_the_ball": (lambda k: r.ball(k, 2), [0.9, 0.9], -INF),
    "bernoulli": (
        lambda k: r.bernoulli(k, W, (2, 3)),
        [[1, 0, 1], [0, 0, 1]],
        log(0.25 * 0.64 * 0.09),
    ),
    "beta": (lambda k: r.beta(k, SD, 2), W, stats.beta(SD, 2).logpdf(W).sum()),
    "binomial": (lambda k: r.binomial(k, 10, 0.3), 4, stats.binom(10, 0.3).logpmf(4)),
    "binomials": (
        lambda k: r.binomial(k, 9, W),
        [4, 0, 9],
        stats.binom(9, W).logpmf([4, 0, 9]).sum(),
    ),
    "categorical": (
        lambda k: r.categorical(k, MU, shape=(2,)),
        [2, 0],
        special.log_softmax(MU)[[2, 0]].sum(),
    ),
    "categorical_by_column": (
        lambda k: r.categorical(k, log(MOVE.T), 0),
        [0, 2, 1],
        log(0.7 * 0.4 * 0.1),
    ),
    "cauchy": (lambda k: r.cauchy(k, (4,)), Y, stats.cauchy.logpdf(Y).sum()),
    "chisquare": (lambda k: r.chisquare(k, 3), 1.2, stats.chi2(3).logpdf(1.2)),
    "choice": (lambda k: r.choice(k, mu, (2,)), [0.5, 2.0], -2 * log(3)),
    "weighted_choice": (lambda k: r.choice(k, mu, (2,), p=W), [0.5, 2.0], log(0.2 * 0.3)),
    "choice_without_replacement": (lambda k: r.choice(k, 5, (2,), False), [3, 1], -log(20)),
    "choice_repeated": (lambda k: r.choice(k, 5, (2,), False), [3, 3], -INF),
    "weighted_without_replacement": (
        lambda k: r.choice(k, 3, (2,), False, W),
        [2, 0],
        log(0.3 * 0.5 / 0.7),
    ),
    "categories_without_replacement": (
        lambda k: r.categorical(k, log(W), shape=(2,), replace=False),
        [2, 0],
        log(0.3 * 0.5 / 0.7),
    ),
    "dirichlet": (lambda k: r.dirichlet(k, SD), W, stats.dirichlet(SD).logpdf(W)),
    "double_sided_maxwell": (
        lambda k: r.double_sided_maxwell(k, 1.0, 2.0),
        -2.0,
        stats.maxwell(0, 2).logpdf(3) - log(2),
    ),
    "exponential": (r.exponential, 80.0, -80.0),
    "f": (lambda k: r.f(k, 3.0, 5.0), 1.2, stats.f(3, 5).logpdf(1.2)),
    "generalized_normal": (
        lambda k: r.generalized_normal(k, 1.5),
        0.7,
        stats.gennorm(1.5).logpdf(0.7),
    ),
    "geometric": (lambda k: r.geometric(k, 0.3), 3, stats.geom(0.3).logpmf(3)),
    "gumbel": (r.gumbel, 0.7, stats.gumbel_r.logpdf(0.7)),
    "laplace": (r.laplace, 0.7, stats.laplace.logpdf(0.7)),
    "loggamma": (lambda k: r.loggamma(k, 2.5), 0.7, stats.loggamma(2.5).logpdf(0.7)),
    "logistic": (r.logistic, 0.7, stats.logistic.logpdf(0.7)),
    "lognormal": (lambda k: r.lognormal(k, 0.5), 0.7, stats.lognorm(0.5).logpdf(0.7)),
    "maxwell": (r.maxwell, 0.7, stats.maxwell.logpdf(0.7)),
    "multinomial": (
        lambda k: r.multinomial(k, 6, W),
        [3, 1, 2],
        stats.multinomial(6, W).logpmf([3, 1, 2]),
    ),
    "multivariate_normal": (
        lambda k: r.multivariate_normal(k, MU[:2], COV, (2,)),
        Y.reshape(2, 2),
        stats.multivariate_normal(MU[:2], COV).logpdf(Y.reshape(2, 2)).sum(),
    ),
    "normal_float32": (lambda k: r.normal(k, dtype=jnp.float32), 0.5, N.logpdf(0.5)),
    "pareto": (lambda k: r.pareto(k, 3.0), 1.7, stats.pareto(3).logpdf(1.7)),
    "permutation": (lambda k: r.permutation(k, 4), [2, 0, 3, 1], -log(24)),
    "permutation_with_ties": (lambda k: r.permutation(k, jnp.array([1, 1, 2])), [1, 2, 1], -log(3)),
    "poisson": (lambda k: r.poisson(k, SD), [0, 2, 1], stats.poisson(SD).logpmf([0, 2, 1]).sum()),
    "rademacher": (r.rademacher, -1, -log(2)),
    "randint": (lambda k: r.randint(k, (2,), 2, 7), [2, 6], -2 * log(5)),
    "randint_at_its_stop": (lambda k: r.randint(k, (), 2, 7), 7, -INF),
    "rayleigh": (lambda k: r.rayleigh(k, 2.0), 0.7, stats.rayleigh(0, 2).logpdf(0.7)),
    "t": (lambda k: r.t(k, 4.0, (4,)), Y, stats.t(4).logpdf(Y).sum()),
    "triangular": (
        lambda k: r.triangular(k, 0.0, 1.0, 4.0),
        2.0,
        stats.triang(0.25, 0, 4).logpdf(2),
    ),
    "truncated_normal": (
        lambda k: r.truncated_normal(k, -1, 2),
        0.7,
        stats.truncnorm(-1, 2).logpdf(0.7),
    ),
    "wald": (lambda k: r.wald(k, 2.0), 0.7, stats.invgauss(2).logpdf(0.7)),
    "weibull": (
        lambda k: r.weibull_min(k, 2.0, 1.5),
        0.7,
        stats.weibull_min(1.5, 0, 2).logpdf(0.7),
    ),
    "raw_key": (lambda k: r.normal(r.split(r.key_data(k))[1]), 0.7, N.logpdf(0.7)),
    "vmapped": (lambda k: jax.vmap(r.gamma)(r.split(k, 3), sd), W, stats.gamma(SD).logpdf(W).sum()),
    "vmapped_categorical": (
        lambda k: jax.vmap(r.categorical)(r.split(k, 3), log(MOVE)),
        [0, 2, 1],
        log(0.7 * 0.4 * 0.1),
    ),
    "vmapped_binomial": (
        lambda k: jax.vmap(r.binomial, (0, None, 0))(r.split(k, 3), 9, W),
        [4, 0, 9],
        stats.binom(9, W).logpmf([4, 0, 9]).sum(),
    ),
    "vmapped_twice": (
        lambda k: jax.vmap(jax.vmap(r.normal))(r.split(k, (2, 2))),
        Y.reshape(2, 2),
        N.logpdf(Y).sum(),
    ),
}

MEASURES = {
    "tenths_of_a_count": (lambda k: 0.1 * r.poisson(k, 3.0), 0.1 * 3, stats.poisson(3).logpmf(3)),
    "odd_numbers": (lambda k: 2 * r.poisson(k, 3.0) + 1, 5, stats.poisson(3).logpmf(2)),
    "an_even_number": (lambda k: 2 * r.poisson(k, 3.0) + 1, 4, -INF),
    "log_of_a_count": (
        lambda k: jnp.log1p(draw(tfd.Poisson(3), k)),
        log(6),
        stats.poisson(3).logpmf(5),
    ),
    "running_counts": (
        lambda k: jnp.cumsum(r.poisson(k, 2.0, (3,))),
        [1, 1, 4],
        stats.poisson(2).logpmf([1, 0, 3]).sum(),
    ),
    "count_scaled_by_a_draw": (
        two(lambda a, b: (x := r.normal(a), jnp.exp(x) * r.poisson(b, 2.0))),
        (0.5, 3 * np.exp(0.5)),
        N.logpdf(0.5) + stats.poisson(2).logpmf(3),
    ),
    "counts_beside_reals": (
        two(lambda a, b: 2 * jnp.stack([r.normal(a), r.poisson(b, 2.0)])),
        [1.0, 6.0],
        N.logpdf(1, 0, 2) + stats.poisson(2).logpmf(3),
    ),
    "scaled_simplex": (
        lambda k: 100 * r.dirichlet(k, SD),
        100 * W,
        stats.dirichlet(SD).logpdf(W) - 2 * log(100),
    ),
    "simplex_less_one": (lambda k: r.dirichlet(k, SD)[:-1], W[:-1], stats.dirichlet(SD).logpdf(W)),
    "scaled_cholesky": (
        lambda k: 3 * draw(tfd.CholeskyLKJ(2, 1), k),
        [[3, 0], [1.8, 2.4]],
        -log(2 * 3),
    ),
    "wishart_factor": (
        lambda k: draw(tfd.WishartTriL(3, np.eye(1), input_output_cholesky=True), k),
        [[1.3]],
        stats.chi(3).logpdf(1.3),
    ),
    "bijector_chain": (
        lambda k: tfb.Chain([tfb.Exp(), tfb.Scale(2)])(r.normal(k)),
        3.0,
        stats.lognorm(2).logpdf(3),
    ),
    "square_bijector": (lambda k: tfb.Square()(r.normal(k)), 0.7, stats.chi2(1).logpdf(0.7)),
    "logistic_normal": (
        lambda k: tfb.SoftmaxCentered()(r.normal(k, (2,))),
        W,
        N.logpdf(log(W[:2] / W[2])).sum() - log(W).sum(),
    ),
    "root_of_a_count": (
        lambda k: jnp.sqrt(r.poisson(k, 2.0, (2,))),
        [0, 2.0],
        stats.poisson(2).logpmf([0, 4]).sum(),
    ),
    "certain_coin": (lambda k: r.bernoulli(k, 1.4), True, 0.0),
    "softplus": (
        lambda k: jax.nn.softplus(r.normal(k)),
        np.logaddexp(0, 0.3),
        N.logpdf(0.3) - log(special.expit(0.3)),
    ),
    "signed_square": (lambda k: (x := r.normal(k)) * jnp.abs(x), -4.0, N.logpdf(2) - log(4)),
    "unused_elements": (
        lambda k: jnp.exp(r.normal(k, (9,))[2:5]),
        W,
        stats.lognorm(1).logpdf(W).sum(),
    ),
    "unused_draw": (two(lambda a, b: (r.normal(a), r.normal(b))[0]), 0.3, N.logpdf(0.3)),
    "fixed_key": (
        lambda k: r.normal(k) + r.normal(r.key(1), (), jnp.float32),
        0.3,
        N.logpdf(0.3, float(r.normal(r.key(1), (), jnp.float32))),
    ),
}

MANY_TO_ONE = {
    "fourth_power": (lambda k: (r.normal(k) + 1) ** 4, 16.0, lse(N.logpdf([2, -2], 1)) - log(32)),
    "product_with_itself": (lambda k: (x := r.normal(k)) * x, 0.7, stats.chi2(1).logpdf(0.7)),
    "negative_square": (lambda k: r.normal(k) ** 2, -1.0, -INF),
    "abs_of_a_count": (
        lambda k: jnp.abs(r.poisson(k, 2.0, (2,)) - 2),
        [0, 1],
        stats.poisson(2).logpmf(2) + lse(stats.poisson(2).logpmf([1, 3])),
    ),
    "tobit": (
        lambda k: jnp.maximum(Y + 2 * r.normal(k, (4,)), 0),
        [0, 1, 0, 2.0],
        N.logcdf(0, Y[::2], 2).sum() + N.logpdf([1, 2], Y[1::2], 2).sum(),
    ),
    "below_the_censor": (lambda k: jnp.maximum(r.normal(k), 0), -0.1, -INF),
    "relu": (lambda k: jax.nn.relu(r.normal(k) - 1), 0.0, N.logcdf(1)),
    "far_censor": (lambda k: jnp.minimum(r.normal(k), 40), 40.0, N.logsf(40)),
    "far_gamma_censor": (lambda k: jnp.minimum(r.gamma(k, 2.0), 900), 900.0, log(901) - 900),
    "far_student_censor": (lambda k: jnp.minimum(r.t(k, 5.0), 1e5), 1e5, stats.t(5).logsf(1e5)),
    "survival": (
        lambda k: jnp.minimum(r.exponential(k, (2,)) / 2, 30),
        [30, 1.0],
        -60 + log(2) - 2,
    ),
    "scaled_after_censoring": (
        lambda k: 3 * jnp.maximum(r.normal(k, (2,)), 0.1) + 1,
        [3 * 0.1 + 1, 4],
        N.logcdf(0.1) + N.logpdf(1) - log(3),
    ),
    "decreasing_then_censored": (lambda k: jnp.minimum(jnp.exp(-r.gumbel(k)), 2), 2.0, -2.0),
    "censored_count": (
        lambda k: jnp.minimum(r.poisson(k, 2.0, (2,)), 3),
        [3, 1],
        stats.poisson(2).logsf(2) + stats.poisson(2).logpmf(1),
    ),
    "clamp": (
        lambda k: lax.clamp(-1.0, r.normal(k, (3,)), 2.0),
        [-1, 2, 0.0],
        N.logcdf(-1) + N.logsf(2) + N.logpdf(0),
    ),
    "censored_by_where": (
        lambda k: jnp.where((x := r.normal(k, (2,))) > 1, x, 0.0),
        [0, 2.0],
        N.logcdf(1) + N.logpdf(2),
    ),
    "gap_left_by_where": (lambda k: jnp.where((x := r.normal(k)) > 1, x, 0.0), 0.5, -INF),
    "folded_by_where": (
        lambda k: jnp.where((x := r.normal(k)) > 0, x, -2 * x),
        1.0,
        lse([N.logpdf(1), N.logpdf(1, 0, 2)]),
    ),
    "floor": (lambda k: jnp.floor(r.exponential(k) * 2), 3.0, log(np.exp(-1.5) - np.exp(-2))),
    "ceil": (lambda k: jnp.ceil(r.normal(k)), -1.0, log(N.cdf(-1) - N.cdf(-2))),
    "far_round": (
        lambda k: jnp.round(r.normal(k)),
        30.0,
        N.logsf(29.5) + np.log1p(-np.exp(N.logsf(30.5) - N.logsf(29.5))),
    ),
    "one_decimal": (lambda k: jnp.round(r.normal(k), 1), 0.3, log(N.cdf(0.35) - N.cdf(0.25))),
    "between_roundings": (lambda k: jnp.round(r.normal(k)), 0.5, -INF),
    "likert": (
        lambda k: jnp.clip(jnp.round(3 + r.normal(k, (2,))), 1, 5).astype(int),
        [5, 2],
        N.logsf(1.5) + log(N.cdf(-0.5) - N.cdf(-1.5)),
    ),
    "rounded_abs": (lambda k: jnp.floor(jnp.abs(r.normal(k))), 1.0, log(2 * (N.cdf(2) - N.cdf(1)))),
    "sign": (lambda k: jnp.sign(r.normal(k) + 1), -1.0, N.logcdf(-1)),
    "coin_from_a_uniform": (
        lambda k: r.uniform(k, (3,)) < W,
        [True, False, True],
        log(0.5 * 0.8 * 0.3),
    ),
    "any_events": (lambda k: r.poisson(k, 2.0) > 0, True, log(1 - np.exp(-2))),
    "no_events": (lambda k: r.poisson(k, 2.0) == 0, True, -2.0),
    "ordinal": (
        lambda k: jnp.digitize(r.logistic(k, (2,)), mu),
        [0, 2],
        log(special.expit(-1) * (special.expit(2) - special.expit(0.5))),
    ),
    "race": (
        two(lambda a, b: jnp.minimum(r.exponential(a) / 2, r.exponential(b) / 3)),
        0.4,
        log(5) - 2,
    ),
    "row_minima": (
        lambda k: (r.exponential(k, (2, 3)) / SD).min(1),
        [0.4, 0.1],
        stats.expon(0, 1 / SD.sum()).logpdf([0.4, 0.1]).sum(),
    ),
    "largest_of_a_stack": (
        two(lambda a, b: jnp.max(jnp.array([r.uniform(a), r.beta(b, 2, 1)]))),
        0.5,
        log(0.75),
    ),
    "largest_die": (lambda k: r.randint(k, (3,), 1, 7).max(), 4, log((64 - 27) / 216)),
    "root_of_a_censored_draw": (
        lambda k: jnp.sqrt(jnp.maximum(r.normal(k) + 1, 0)),
        0.0,
        N.logcdf(-1),
    ),
    "censored_by_a_product": (
        lambda k: (x := r.normal(k, (2,))) * (x > 0),
        [0, 1.0],
        log(0.5) + N.logpdf(1),
    ),
    "threshold_as_signs": (
        lambda k: jnp.where(r.normal(k, (4,)) + Y > 0, 1.0, -1.0),
        np.sign(Y),
        N.logcdf(np.abs(Y)).sum(),
    ),
    "float32_value_at_the_bound": (
        lambda k: jnp.maximum(r.normal(k), 0.1),
        np.float32(0.1),
        N.logcdf(0.1),
    ),
    "far_beta_censor": (lambda k: jnp.maximum(r.beta(k, 400.0, 1.0), 0.01), 0.01, 400 * log(0.01)),
    "larger_of_two_elements": (
        lambda k: jnp.maximum((x := 2 * r.normal(k, (2,)))[0], x[1]),
        0.3,
        log(2) + N.logpdf(0.3, 0, 2) + N.logcdf(0.3, 0, 2),
    ),
    "censored_by_cond": (
        lambda k: lax.cond((x := r.normal(k)) > 1, lambda: x, lambda: 0.0),
        0.0,
        N.logcdf(1),
    ),
    "pieces_of_one_draw": (
        lambda k: ((x := r.normal(k, (2,)))[0], jnp.abs(x[1])),
        (0.3, 0.4),
        N.logpdf([0.3, 0.4]).sum() + log(2),
    ),
}

HIDDEN = {
    "by_index": (
        two(lambda a, b: mu[z := r.categorical(a, log(W), shape=(4,))] + sd[z] * r.normal(b, (4,))),
        Y,
        mixed(Y).sum(),
    ),
    "one_class_for_all": (
        two(lambda a, b: mu[r.categorical(a, log(W))] + r.normal(b, (4,))),
        Y,
        lse(N.logpdf(Y[:, None], MU).sum(0), b=W),
    ),
    "one_class_a_row": (
        two(lambda a, b: mu[r.categorical(a, log(W), shape=(2,)), None] + r.normal(b, (2, 2))),
        Y.reshape(2, 2),
        lse(N.logpdf(Y.reshape(2, 2, 1), MU).sum(1), 1, b=W).sum(),
    ),
    "as_parameters": (
        two(
            lambda a, b: draw(
                tfd.Normal(mu[z := draw(tfd.Categorical(probs=np.tile(W, (4, 1))), a)], sd[z]), b
            )
        ),
        Y,
        mixed(Y).sum(),
    ),
    "vmapped": (
        lambda k: jax.vmap(two(lambda a, b: mu[z := r.choice(a, 3, p=W)] + sd[z] * r.normal(b)))(
            r.split(k, 4)
        ),
        Y,
        mixed(Y).sum(),
    ),
    "one_hot": (
        two(
            lambda a, b: (
                (h := jax.nn.one_hot(r.categorical(a, log(W), shape=(4,)), 3)) @ mu
                + h @ sd * r.normal(b, (4,))
            )
        ),
        Y,
        mixed(Y).sum(),
    ),
    "picked_from_draws": (
        two(lambda a, b: (mu + sd * r.normal(b, (3,)))[r.categorical(a, log(W))]),
        0.3,
        mixed(0.3),
    ),
    "picked_in_each_row": (
        two(
            lambda a, b: (mu + sd * r.normal(b, (4, 3)))[
                jnp.arange(4), r.categorical(a, log(W), shape=(4,))
            ]
        ),
        Y,
        mixed(Y).sum(),
    ),
    "by_where": (
        three(
            lambda a, b, c: jnp.where(
                r.bernoulli(a, 0.3, (4,)), r.normal(b, (4,)), r.exponential(c, (4,))
            )
        ),
        Y,
        log(0.3 * N.pdf(Y) + 0.7 * stats.expon.pdf(Y)).sum(),
    ),
    "by_arithmetic": (
        three(
            lambda a, b, c: (z := r.bernoulli(a, 0.3)) * r.normal(b) + (1 - z) * r.exponential(c)
        ),
        0.4,
        log(0.3 * N.pdf(0.4) + 0.7 * np.exp(-0.4)),
    ),
    "by_cond": (
        two(lambda a, b: lax.cond(r.bernoulli(a, 0.3), r.normal, r.laplace, b)),
        0.4,
        log(0.3 * N.pdf(0.4) + 0.7 * stats.laplace.pdf(0.4)),
    ),
    "by_cond_in_lanes": (
        lambda k: jax.vmap(two(lambda a, b: lax.cond(r.bernoulli(a, 0.3), r.normal, r.laplace, b)))(
            r.split(k, 4)
        ),
        Y,
        log(0.3 * N.pdf(Y) + 0.7 * stats.laplace.pdf(Y)).sum(),
    ),
    "zero_inflated": (
        two(lambda a, b: jnp.where(r.bernoulli(a, 0.3, (2,)), 0, r.poisson(b, 2.0, (2,)))),
        [0, 3],
        log(0.3 + 0.7 * np.exp(-2)) + log(0.7) + stats.poisson(2).logpmf(3),
    ),
    "zero_inflated_by_product": (
        two(lambda a, b: r.bernoulli(a, 0.7, (2,)) * r.poisson(b, 2.0, (2,))),
        [0, 3],
        log(0.3 + 0.7 * np.exp(-2)) + log(0.7) + stats.poisson(2).logpmf(3),
    ),
    "spike_and_slab": (
        two(lambda a, b: draw(tfd.Bernoulli(probs=[0.7, 0.7]), a) * r.normal(b, (2,))),
        [0, 0.4],
        log(0.3 * 0.7) + N.logpdf(0.4),
    ),
    "censored_mixture": (
        two(lambda a, b: jnp.maximum(mu[z := r.categorical(a, log(W))] + sd[z] * r.normal(b), 0)),
        0.0,
        lse(N.logcdf(0, MU, SD), b=W),
    ),
    "occupancy": (
        two(lambda a, b: r.bernoulli(a, 0.3, (2, 1)) * r.bernoulli(b, 0.4, (2, 2))),
        [[False, False], [True, False]],
        log(0.7 + 0.3 * 0.36) + log(0.3 * 0.24),
    ),
    "jumps": (
        three(
            lambda a, b, c: r.normal(a, (40,)) + r.bernoulli(b, 0.3, (40,)) * 3 * r.normal(c, (40,))
        ),
        np.tile(Y, 10),
        10 * log(0.7 * N.pdf(Y) + 0.3 * N.pdf(Y, 0, 10**0.5)).sum(),
    ),
    "two_dice": (two(lambda a, b: r.randint(a, (), 1, 7) + r.randint(b, (), 1, 7)), 5, log(4 / 36)),
    "heads": (lambda k: r.bernoulli(k, 0.3, (8,)).sum(), 3, stats.binom(8, 0.3).logpmf(3)),
    "shared_by_two_outputs": (
        three(lambda a, b, c: ((m := mu[r.categorical(a, log(W))]) + r.normal(b), m + r.normal(c))),
        (0.3, 1.0),
        lse(N.logpdf(0.3, MU) + N.logpdf(1, MU), b=W),
    ),
    "hmm": (hmm, Y, by_every_path(Y, MOVE[0])),
    "hmm_of_tfp_draws": (hmm_of_tfp_draws, Y, by_every_path(Y, MOVE[0])),
    "hmm_with_a_random_start": (
        two(lambda a, b: hmm(b, r.categorical(a, log(W)))),
        Y,
        by_every_path(Y, W @ MOVE),
    ),
    "hmm_for_each_subject": (
        lambda k: jax.vmap(hmm)(r.split(k, 2)),
        np.stack([Y, Y]),
        2 * by_every_path(Y, MOVE[0]),
    ),
    "path_then_emissions": (path_then_emissions, Y, by_every_path(Y, MOVE[0])),
    "flipping_regime": (
        flipping_regime,
        Y,
        by_every_path(Y, [0.9, 0.1], move=np.array([[0.9, 0.1], [0.3, 0.7]])),
    ),
    "switching_autoregression": (
        switching_autoregression,
        Y,
        by_every_path(Y, MOVE[0], lambda t, z: N.logpdf(Y[t], MU[z[t]] * np.append(1, Y)[t])),
    ),
}

SUMS = {
    "two_normals": (
        two(lambda a, b: r.normal(a) - 2 * r.normal(b) + 1),
        0.3,
        N.logpdf(0.3, 1, 5**0.5),
    ),
    "mean": (lambda k: r.normal(k, (5, 4)).mean(0), Y, N.logpdf(Y, 0, 5**-0.5).sum()),
    "dot": (lambda k: mu @ r.normal(k, (3,)), 0.3, N.logpdf(0.3, 0, np.linalg.norm(MU))),
    "python_sum": (
        lambda k: sum(r.normal(own) for own in r.split(k, 6)),
        0.3,
        N.logpdf(0.3, 0, 6**0.5),
    ),
    "hidden_location": (
        two(lambda a, b: draw(tfd.Normal(3 * r.normal(a), 4), b)),
        0.3,
        N.logpdf(0.3, 0, 5),
    ),
    "random_effect": (
        two(lambda a, b: r.normal(a) + r.normal(b, (4,))),
        Y,
        stats.multivariate_normal(cov=1 + np.eye(4)).logpdf(Y),
    ),
    "noisy_walk": (
        two(lambda a, b: jnp.cumsum(r.normal(a, (4,))) + r.normal(b, (4,))),
        Y,
        stats.multivariate_normal(cov=np.tri(4) @ np.tri(4).T + np.eye(4)).logpdf(Y),
    ),
    "with_a_multivariate": (
        two(lambda a, b: r.multivariate_normal(a, jnp.zeros(2), COV) + r.normal(b, (2,))),
        Y[:2],
        stats.multivariate_normal(cov=COV + np.eye(2)).logpdf(Y[:2]),
    ),
    "beside_what_it_scales": (
        three(lambda a, b, c: (x := r.normal(a) + r.normal(b), jnp.exp(x) * r.normal(c))),
        (0.3, 1.0),
        N.logpdf(0.3, 0, 2**0.5) + N.logpdf(1, 0, np.exp(0.3)),
    ),
    "then_exp": (
        two(lambda a, b: jnp.exp(r.normal(a) + r.normal(b))),
        2.0,
        stats.lognorm(2**0.5).logpdf(2),
    ),
    "compared": (two(lambda a, b: r.normal(a) + 1 > r.normal(b)), True, N.logcdf(2**-0.5)),
    "walk_from_a_hidden_start": (
        two(
            lambda a, b: lax.scan(
                lambda x, k: (y := x + r.normal(k), y), r.normal(a), r.split(b, 4)
            )[1]
        ),
        Y,
        N.logpdf(Y[0], 0, 2**0.5) + N.logpdf(np.diff(Y)).sum(),
    ),
    "end_of_a_loop": (
        lambda k: lax.fori_loop(0, 4, lambda i, x: x + r.normal(r.fold_in(k, i)), 0.0),
        0.3,
        N.logpdf(0.3, 0, 2),
    ),
}

CONTROL = {
    "walk_by_fold_in": (walk_by_fold_in, Y, WALK),
    "final_carry": (walk_then_one_more, (Y[:3], Y[3]), WALK),
    "scan_in_vmap": (
        lambda k: jax.vmap(walk_by_fold_in)(r.split(k, 2)),
        np.stack([Y, Y]),
        2 * WALK,
    ),
    "scan_in_scan": (lambda k: lax.map(walk_by_fold_in, r.split(k, 2)), np.stack([Y, Y]), 2 * WALK),
    "then_exp": (lambda k: jnp.exp(walk_by_fold_in(k)), np.exp(Y), WALK - Y.sum()),
    "censored_steps": (lambda k: censored_autoregression(k, True), *CENSORED_PATH),
    "censored_steps_of_early_noise": (lambda k: censored_autoregression(k, False), *CENSORED_PATH),
    "checkpoint": (jax.checkpoint(lambda k: 2 * r.normal(k)), 0.3, N.logpdf(0.3, 0, 2)),
    "branch_in_lanes": (
        lambda k: jax.vmap(lane_with_a_branch)(r.split(k, 4), Y),
        Y,
        np.where(Y > 0, N.logpdf(Y, 0, 2), stats.laplace.logpdf(Y)).sum(),
    ),
    "where_on_data": (
        two(lambda a, b: jnp.where(Y > 0, r.normal(a, (4,)), r.laplace(b, (4,)))),
        Y,
        np.where(Y > 0, N.logpdf(Y), stats.laplace.logpdf(Y)).sum(),
    ),
}

DENSITIES = {
    f"{group}-{name}": case
    for group, cases in {
        "sampler": SAMPLERS,
        "measure": MEASURES,
        "many_to_one": MANY_TO_ONE,
        "hidden": HIDDEN,
        "sum": SUMS,
        "control": CONTROL,
    }.items()
    for name, case in cases.items()
}

# Each with a word that its refusal must hold.
REFUSED = {
    "hidden_scale": (two(lambda a, b: jnp.exp(r.normal(a)) * r.normal(b)), "random.normal"),
    "hidden_rate": (two(lambda a, b: r.poisson(b, 1 + r.gamma(a, 2.0))), "random.gamma"),
    "hidden_count": (two(lambda a, b: r.poisson(a, 2.0) + r.normal(b)), "random.poisson"),
    "hidden_state": (hidden_state, "random.normal"),
    "sum_of_uniforms": (lambda k: r.uniform(k, (3,)).sum(), "random.uniform"),
    "floor_inside_a_sum": (two(lambda a, b: jnp.floor(r.normal(a)) + r.normal(b)), "random.normal"),
    "same_key": (lambda k: r.normal(k) + r.uniform(k), "used twice"),
    "split_twice": (lambda k: (r.normal(r.split(k)[0]), r.normal(r.split(k)[0])), "used twice"),
    "split_after_use": (lambda k: (r.normal(k), r.normal(r.split(k)[0])), "used twice"),
    "same_key_each_step": (lambda k: lax.map(lambda x: x + r.normal(k), Y), "used twice"),
    "same_key_carried": (
        lambda k: lax.scan(lambda k, _: (k, r.normal(k)), k, length=9)[1],
        "used twice",
    ),
    "same_key_each_lane": (lambda k: jax.vmap(lambda a: r.gamma(k, a))(sd), "used twice"),
    "late_row_used_again": (
        lambda k: (lax.map(r.normal, ks := r.split(k, 9)), r.normal(ks[8])),
        "used twice",
    ),
    "repeated_fold": (
        lambda k: lax.map(lambda t: r.normal(r.fold_in(k, t % 5)), jnp.arange(9)),
        "used twice",
    ),
    "sign_beside_its_draw": (lambda k: (x := r.normal(k), x > 0), "fixed"),
    "constant_output": (lambda k: (r.normal(k), 1.0), "no draw"),
    "centred": (lambda k: (x := r.normal(k, (3,))) - x.mean(), "random.normal"),
    "singular_matrix": (lambda k: jnp.ones((2, 3)) @ r.normal(k, (3,)), "random.normal"),
    "sum_repeated": (two(lambda a, b: (r.normal(a) + r.normal(b)) * jnp.ones(2)), "fixed"),
    "element_taken_twice": (lambda k: r.normal(k, (3,))[jnp.array([0, 0])], "twice"),
    "bits": (lambda k: r.bits(k) / 7, "random_bits"),
    "orthogonal": (lambda k: r.orthogonal(k, 2), "orthogonal"),
    "dependent_maximum": (lambda k: jnp.cumsum(r.normal(k, (3,))).max(), "independent"),
    "reciprocal_then_censored": (lambda k: jnp.maximum(1 / r.normal(k), 1.0), "monotone"),
    "too_many_coins": (
        two(lambda a, b: r.bernoulli(a, 0.3, (40,)) @ np.sqrt(np.arange(40)) + r.normal(b)),
        "limit",
    ),
    "mixed_simplex": (lambda k: move @ r.dirichlet(k, sd), "surface"),
}
