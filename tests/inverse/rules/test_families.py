"""Each family of rules, held against the forward function and its dense Jacobian."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import jax.scipy.special as special
import numpy as np
import pytest
from jax import lax, nn

from gemsbok.inverse import inverse_and_ildj
from tests.checks import assert_trees_close
from tests.inverse.layers import (
    compiled,
    coupling,
    draw,
    garch,
    jacobian_ildj,
    made,
    masked_coupling,
)

REAL = np.array([-1.3, 0.4, 2.1, -0.2])
UNIT = np.array([0.05, 0.3, 0.55, 0.9])
LONG, TABLE = draw(0, 8), draw(1, 3, 4)
MATRIX, SMALL = draw(2, 4, 4) + 3 * np.eye(4), draw(3, 2, 2)
CENTRES = np.array([-1.0, 0.0, 2.0])
RAGGED = np.array([1.0, 0, 0, 1, 1, 0, 1, 0])


def side_by_side(*functions):
    """One function of a row for each, so that they compile together."""
    return lambda x, p: [f(row) for f, row in zip(functions, x, strict=True)]


def rows(values, *functions):
    return side_by_side(*functions), [values] * len(functions)


def autoregression(noise, p):
    def step(past, e):
        value = past @ jnp.array([p, -0.2]) + e
        return jnp.append(value, past[:-1]), value

    return lax.scan(step, jnp.zeros(2), noise)[1]


def sticks(x, p):
    share = nn.sigmoid(x)
    return share * jnp.append(1.0, jnp.cumprod(1 - share)[:-1])


def stack(layer, x, xs, **options):
    return lax.scan(lambda h, item: (layer(h, item), None), x, xs, **options)[0]


# Each function also takes a traced parameter, p = 0.6.
CASES = {
    "exponentials": rows(REAL, jnp.exp, jnp.expm1, jnp.exp2, jnp.sinh, lambda x: 0.3**x),
    "squashes": rows(REAL, jnp.tanh, jnp.arctan, jnp.arcsinh, special.erf, special.erfc),
    "on the unit interval": rows(
        UNIT, jnp.log, jnp.log1p, jnp.log2, jnp.arcsin, jnp.arccos, jnp.arctanh, special.erfinv
    ),
    "powers": rows(
        REAL, jnp.cbrt, jnp.reciprocal, lambda x: x**5, lambda x: x**-3, lambda x: x**3.0
    ),
    "roots": rows(UNIT, jnp.sqrt, lax.rsqrt, lambda x: x**2.5, lambda x: jnp.arccosh(1 + x)),
    "nn": rows(REAL, nn.sigmoid, nn.softplus, nn.log_sigmoid, nn.soft_sign, nn.squareplus),
    "nn pieces": rows(REAL, nn.elu, nn.selu, nn.celu, nn.leaky_relu),
    "normal cdf": rows(REAL, special.ndtr, jax.vmap(special.ndtr), special.log_ndtr),
    "quantiles": rows(UNIT, special.ndtri, special.logit, nn.log1mexp),
    "gamma cdf": (lambda x, p: special.gammainc(2.5, p * x), UNIT),
    "beta cdf": (lambda x, p: special.betainc(2.0, 3.0, p * x), UNIT),
    "squareplus alone": (lambda x, p: nn.squareplus(x, p), REAL),
    "two operands": (lambda x, p: jnp.arctan2(jnp.logaddexp(p, x) ** p, p), REAL),
    "folds on one side": rows(
        REAL,
        lambda x: nn.softplus(x) ** 2,
        lambda x: jnp.abs(-jnp.exp(x)),
        lambda x: jnp.sin(jnp.tanh(x)),
        lambda x: nn.relu(jnp.exp(x)),
    ),
    "pieces": rows(
        REAL,
        lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)),
        lambda x: jnp.where(x > 0, x + 1, x),
        lambda x: jnp.where(x > 0, -jnp.exp(x), jnp.exp(x)),
        lambda x: jnp.maximum(x, 0.1 * x),
        lambda x: x + jnp.clip(x, -1, 1),
        lambda x: jnp.select([x < 0, x < 1], [2 * x, x], x**2),
        lambda x: jnp.piecewise(x, [x < 0], [jnp.expm1, lambda v: 3 * v]),
    ),
    "traced pieces": (lambda x, p: nn.leaky_relu(jnp.where(x > p, x, p * (x - p) + p), p), REAL),
    "fractions": rows(
        UNIT, lambda x: jnp.log(x / (1 - x)), lambda x: jnp.exp(x) / (1 + jnp.exp(x))
    ),
    "monotone sum": (lambda x, p: x + p * jnp.sin(x), REAL),
    "cubic": (lambda x, p: x**3 + x**2 + x, REAL),
    "mixture": (lambda x, p: nn.sigmoid(x[:, None] - p * CENTRES) @ nn.softmax(CENTRES), REAL),
    "movement": rows(
        TABLE,
        lambda x: jnp.exp(x).reshape(3, 2, 2).transpose(2, 0, 1).ravel("F"),
        lambda x: jnp.exp(jnp.rot90(x))[np.array([2, 0, 3, 1])],
        lambda x: jnp.pad(jnp.exp(x), 1)[1:-1, 1:-1],
        lambda x: jnp.take_along_axis(2 * x, np.argsort(TABLE, 1), 1),
        lambda x: jnp.tril(2 * x) + jnp.triu(jnp.exp(x), 1),
        lambda x: jnp.tile(jnp.exp(x), 2)[:, 2:6],
    ),
    "updates": rows(
        LONG,
        lambda x: x.at[1::2].multiply(jnp.exp(x[::2])),
        lambda x: x.reshape(2, 4).at[1:, ::2].multiply(jnp.exp(x[:2])),
        lambda x: x.at[RAGGED > 0].add(jnp.sin(x[RAGGED == 0])),
        lambda x: lax.dynamic_update_slice(x, x[1:3] * jnp.exp(x[0]), (1,)),
        lambda x: jnp.stack([x[0], *(v * jnp.exp(x[0]) for v in jnp.unstack(x)[1:])]),
    ),
    "traced permutation": (lambda x, p: jnp.exp(x)[jnp.argsort(p * LONG)], LONG),
    "pytree": (
        lambda t, p: {"u": t["b"] * jnp.exp(t["a"]), "v": [p * t["a"]]},
        {"a": 0.2, "b": REAL},
    ),
    "coupling": (lambda x, p: jax.checkpoint(coupling)(coupling(x, p * SMALL), SMALL), TABLE),
    "masks": (lambda x, p: masked_coupling(x, RAGGED, p * draw(4, 8, 8)), LONG),
    "autoregressive": (made, draw(5, 2, 8)),
    "products": (lambda x, p: MATRIX[:3, :3] @ x @ (p * MATRIX), TABLE),
    "batched product": (lambda x, p: jnp.einsum("bij,bj->bi", p * draw(6, 3, 4, 4), x), TABLE),
    "solve": (lambda x, p: jnp.linalg.solve(p * MATRIX, x.T), TABLE),
    "triangles": (
        lambda x, p: jnp.triu(p * MATRIX) @ linalg.cho_solve((p * MATRIX, True), x),
        REAL,
    ),
    "running totals": rows(
        TABLE, lambda x: lax.cumsum(x, 1, True), lambda x: jnp.cumprod(x, 1), lax.cumlogsumexp
    ),
    "stick breaking": (sticks, LONG),
    "residual matrix": (lambda x, p: x + x @ MATRIX, TABLE),
    "rotation": (lambda t, p: (t[0] + p * jnp.exp(t[1]), jnp.exp(t[1]) - t[0]), (REAL, UNIT)),
    "convolution": (lambda x, p: jnp.convolve(x, p * np.array([0.2, 1, 0.3]), "same"), LONG),
    "scan of layers": (lambda x, p: stack(coupling, x, p * draw(7, 3, 2, 2), reverse=True), TABLE),
    "scan of masks": (
        lambda x, p: stack(lambda h, m: masked_coupling(h, m, p * MATRIX), x, np.eye(4)[:2]),
        REAL,
    ),
    "garch": (garch, LONG),
    "autoregression": (autoregression, LONG),
    "carry and outputs": (
        lambda t, p: lax.scan(lambda c, e: (p * jnp.sinh(c), e * jnp.exp(c)), *t),
        (0.3, REAL),
    ),
    "counter": (lambda x, p: lax.fori_loop(1, 4, lambda i, h: jnp.arcsinh(h) * i * p, x), REAL),
    "switch": (lambda x, p: lax.switch(jnp.int32(2 * p), [jnp.exp, lambda v: MATRIX @ v], x), REAL),
    "cond in each lane": (
        lambda x, p: jax.vmap(
            lambda flag, v: lax.cond(
                flag > p, lambda: jnp.exp(coupling(v, SMALL)), lambda: p * MATRIX @ v
            )
        )(CENTRES, x),
        TABLE,
    ),
    "cond on its operand": (
        lambda x, p: jax.vmap(lambda v: lax.cond(v > 0, lambda: 2 * v, lambda: jnp.expm1(v)))(x),
        REAL,
    ),
}
DIFFERENTIATED = [
    "coupling",
    "masks",
    "autoregressive",
    "solve",
    "monotone sum",
    "garch",
    "beta cdf",
    "rotation",
]


def found_and_expected(f, x, p):
    def forward(v):
        return f(v, p)

    return inverse_and_ildj(forward, x)(forward(x)), (x, jacobian_ildj(forward, x))


@pytest.mark.parametrize("name", [name for name in CASES if name not in DIFFERENTIATED])
def test_inverse_and_log_det(name):
    f, x = CASES[name]
    assert_trees_close(*compiled(lambda x, p: found_and_expected(f, x, p), x, 0.6))


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_values_and_gradients(name):
    f, x = CASES[name]

    def side(which):
        def score(x, p):
            point, log_det = result = found_and_expected(f, x, p)[which]
            return log_det + sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(point)), result

        return jax.grad(score, (0, 1), has_aux=True)

    assert_trees_close(*compiled(lambda *args: (side(0)(*args), side(1)(*args)), x, 0.6), 1e-7)


def test_loop_with_a_traced_number_of_steps():
    def f(x, n):
        return lax.fori_loop(1, n, lambda i, h: jnp.sinh(h) / (i + 1), x)

    found = compiled(lambda n: inverse_and_ildj(lambda x: f(x, n))(f(REAL, n)), 4)
    assert_trees_close(found, (REAL, jacobian_ildj(lambda x: f(x, 4), REAL)))


@pytest.mark.parametrize(
    ("f", "points"),
    [
        (nn.softplus, [-80, 1e30]),
        (nn.log_sigmoid, [-200, 60]),
        (special.ndtr, [-12, 2]),
        (special.logit, [1e-30, 0.999]),
        (jnp.arcsinh, [1e30, -1e-30]),
        (nn.elu, [-1e-20, 1e30]),
        (lambda x: 0.4 * nn.sigmoid(x - 1) + 0.6 * nn.sigmoid(3 * x), [-70, 3]),
    ],
)
def test_float32_tails(f, points):
    def both(x):
        slopes = jax.vmap(jax.grad(f))(x.astype(jnp.float64))
        return inverse_and_ildj(f, reduce_ildj=False)(f(x)), -jnp.log(slopes)

    (x, terms), expected = compiled(both, np.float32(points))
    assert x.dtype == terms.dtype == np.float32
    np.testing.assert_allclose(x, points, rtol=1e-3)
    assert_trees_close(terms, expected, 1e-3)


def test_a_broadcast_that_reorders_axes():
    x = jnp.arange(6.0).reshape(2, 3)
    found, _ = inverse_and_ildj(lambda x: lax.broadcast_in_dim(x, (3, 1, 2), (2, 0)), x)(
        x.T[:, None]
    )
    np.testing.assert_array_equal(found, x)
