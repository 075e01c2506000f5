"""Users' handlers, and their cells of the table in docs/composition.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gemsbok.effects import effect, handle, make_effect_handler
from gemsbok.harvest import reap, sow
from tests.checks import assert_trees_close, line_of
from tests.effects.wrappers import BY_ROWS, EVERY, LOOPS, X, by_shard_map


@effect
def emit(x):
    return x


def double_and_record(log, x):
    """The state remembers the order: each call shifts the earlier ones along."""
    return 2 * x, 10 * log + x.sum()


def recorded(rows):
    log = 0.0
    for row in np.asarray(rows):
        log = 10 * log + row.sum()
    return log


RULES = {emit: double_and_record}


def rows_of(name):
    if name in LOOPS:
        return X[LOOPS[name][1]]
    return X.reshape(BY_ROWS[name][1]) if name in BY_ROWS else X[None]


@pytest.mark.parametrize("name", EVERY)
def test_around(name):
    f = EVERY[name](lambda x: emit(x) + 1)
    assert_trees_close(f(X), X + 1)
    assert_trees_close(handle(f, RULES)(0.0, X), (2 * X + 1, recorded(rows_of(name))))


@pytest.mark.parametrize("name", EVERY)
def test_inside(name):
    def f(x):
        out, count = handle(jax.jit(lambda v: emit(emit(v))), {emit: lambda n, v: (2 * v, n + 1)})(
            0, x
        )
        return out + count

    assert_trees_close(EVERY[name](f)(X), 4 * X + 2)


@pytest.mark.parametrize("name", [name for name in EVERY if name not in ("vmap", "grad", "jvp")])
def test_primitive_around(name):
    rules = {lax.exp_p: lambda log, x, **_: double_and_record(log, x)}
    handled = make_effect_handler(rules)(EVERY[name](jnp.exp))
    assert_trees_close(handled(0.0, X), (2 * X, recorded(rows_of(name))))


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp"])
def test_primitive_is_seen_once_after_the_transformation(name):
    rules = {
        lax.exp_p: lambda shapes, x, **params: (lax.exp_p.bind(x, **params), [*shapes, x.shape])
    }
    out, shapes = handle(EVERY[name](lax.exp), rules)([], X)
    assert_trees_close(out, np.exp(X))
    assert shapes == [(4,)]


@pytest.mark.parametrize(
    "name", [n for n in EVERY if n not in ("while", "custom_linear_solve", "linear_call")]
)
def test_gradient_of_the_state(name):
    f = handle(EVERY[name](emit), {emit: lambda total, x: (x, total + (x * x).sum())})
    assert_trees_close(jax.grad(lambda x: f(0.0, x)[1])(X), 2 * X)


def test_derivatives_inside_follow_the_rule():
    cube = {emit: lambda n, x: (x**3, n + 1)}

    def loss(x):
        return lax.map(jax.checkpoint(emit), x).sum()

    assert_trees_close(handle(jax.grad(loss), cube)(0, X), (3 * X**2, 4))
    assert_trees_close(handle(jax.jacrev(jax.grad(loss)), cube)(0, X)[0], np.diag(6 * X))


def test_linear_transpose():
    def transposed(f):
        return lambda y: jax.linear_transpose(f, X)(y)[0]

    assert_trees_close(transposed(emit)(X), X)
    assert_trees_close(handle(transposed(emit), RULES)(0.0, X), (2 * X, 0.0))
    assert_trees_close(transposed(lambda x: handle(emit, RULES)(0.0, x)[0])(X), 2 * X)


def test_backward_rule():
    f = jax.custom_vjp(lambda x: emit(x))
    f.defvjp(lambda x: (emit(x), None), lambda _, ct: (emit(3 * ct),))
    assert_trees_close(handle(jax.value_and_grad(f), RULES)(0.0, 1.0), ((2.0, 6.0), 13.0))
    with pytest.raises(NotImplementedError, match="backward rule"):
        jax.grad(lambda x: handle(f, RULES)(0.0, x)[0])(1.0)


def test_pullback_that_outlives_its_handler_is_refused():
    pullback, _ = handle(lambda x: jax.vjp(emit, x)[1], RULES)(0.0, X)
    with pytest.raises(NotImplementedError, match="has returned"):
        pullback(X)


def test_derivative_through_the_state_of_an_outer_handler_is_refused():
    get = effect(lambda: 0.0)
    with pytest.raises(NotImplementedError, match="depends on the state"):
        handle(jax.grad(emit), {emit: lambda total, x: (total + x, total + x)})(0.0, 1.0)
    with pytest.raises(NotImplementedError, match="through the state"):
        handle(
            jax.grad(lambda x: 0 * emit(x) + get()),
            {emit: lambda _, x: (x, x), get: lambda s: (s, s)},
        )(0.0, 1.0)


def test_pytrees_keywords_and_static_arguments():
    @effect
    def ask(question, *, size, scale=1.0):
        return {"answer": scale * jnp.zeros(size), "asked": question["x"]}

    def rule(state, question, *, size, scale):
        assert question["label"] == "text"
        return {"answer": jnp.full(size, scale), "asked": question["x"]}, {
            "calls": state["calls"] + 1
        }

    f = jax.vmap(jax.jit(lambda x: ask({"x": x, "label": "text"}, size=2, scale=x)))
    expected = {"answer": np.stack([X, X], 1), "asked": X}, {"calls": 4}
    assert_trees_close(handle(f, {ask: rule})({"calls": 0}, X), expected)


def test_each_lane_gets_its_own_call_without_batched_arguments():
    tick = effect(lambda: 0)
    assert_trees_close(
        handle(jax.vmap(lambda _: tick()), {tick: lambda n: (n, n + 1)})(0, X), (np.arange(4), 4)
    )


def test_state_is_widened_and_python_state_works_outside_control_flow():
    assert_trees_close(
        handle(LOOPS["scan"][0](emit), {emit: lambda s, x: (x, s + x)})(0, X)[1], X.sum()
    )
    assert handle(lambda: emit(1.0) + emit(2.0), {emit: lambda s, x: (x, [*s, x])})([]) == (
        3.0,
        [1.0, 2.0],
    )


def test_body_that_closes_over_a_tracer():
    def f(a):
        return lax.map(effect(lambda x: a * x), X).sum()

    assert_trees_close(jax.jit(jax.grad(f))(2.0), X.sum())


def test_unhandled_body_is_open_to_other_handlers():
    noted = effect(lambda x: sow(x, tag="t", name="v", mode="append"))
    assert_trees_close(reap(LOOPS["scan"][0](noted), tag="t")(X), {"v": X})


def test_loop_in_a_lane_that_is_not_live_ends():
    def f(x):
        return lax.cond(x > 0, lambda: lax.while_loop(lambda v: v < 3, emit, x), lambda: x)

    assert_trees_close(handle(jax.vmap(f), RULES)(0.0, X)[0], np.array([4.0, -0.5, 3, 4]))


def test_state_in_a_branch_inside_shard_map_is_refused():
    f = by_shard_map(lambda x: lax.cond(x[0] > 1, emit, lambda v: v, x))
    with pytest.raises(NotImplementedError, match="shard_map"):
        handle(f, RULES)(0.0, X)
    assert_trees_close(
        handle(f, {emit: lambda _, x: (-x, None)})(None, X)[0], X * np.array([1, 1, -1, -1])
    )


def test_bad_rule_names_the_effect_and_the_line():
    def f(x):
        return lax.map(lambda v: emit(v), x)

    for rule, word in [
        (lambda s, x: x, r"\(out, state\)"),
        (lambda s, x: ((x, x), s), "PyTreeDef"),
        (lambda s, x: (jnp.ones(2), s), r"\(2,\).*\(\)"),
        (lambda s, x: (x, jnp.append(s, x)), "state changes shape"),
    ]:
        with pytest.raises(TypeError, match=word) as error:
            handle(f, {emit: rule})(jnp.zeros(1), X)
        assert line_of(f, 1) in str(error.value)


def test_rule_for_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="@effect"):
        handle(emit, {jnp.exp: double_and_record})
