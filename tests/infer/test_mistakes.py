"""The usual slips are refused or warned of, with the line and the way out."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax, random

from gemsbok import infer, ppl
from gemsbok.infer._model.model import Model
from gemsbok.ppl import distributions as tfd

KEY, Y = random.key(0), np.zeros(5)
GROUPS = np.array([0, 1, 2, 1, 0])


def observe(mean):
    return ppl.sample("y", tfd.Normal(mean, 1))


LOOKUPS = {
    "array": lambda u, g: observe(u[g]),
    "matrix": lambda u, g: observe(jnp.outer(u, u)[0 * g, g]),
    "vmap": lambda u, g: jax.vmap(lambda i: observe(u[i]))(g),
    "scan": lambda u, g: lax.map(lambda i: observe(u[i]), g),
    "simulator": lambda u, g: ppl.sample("y", lambda key: u[g] + random.normal(key, (5,))),
    "simulators": lambda u, g: jax.vmap(
        lambda i: ppl.sample("y", lambda key: u[i] + random.normal(key))
    )(g),
}


def grouped(lookup):
    return ppl.seed(lambda g: lookup(ppl.sample("u", tfd.Normal(np.zeros(3), 1)), g))


@pytest.mark.parametrize("name", LOOKUPS)
def test_codes_that_start_at_one_are_refused(name):
    assert Model(grouped(LOOKUPS[name]), (GROUPS,), {"y": Y}).size == 3
    with pytest.raises(IndexError, match=r"index 3 at .*test_mistakes.py:\d+ .*subtract 1"):
        Model(grouped(LOOKUPS[name]), (GROUPS + 1,), {"y": Y})


def test_codes_that_are_closed_over_or_given_to_predict():
    closed = grouped(lambda u, _: observe(u[GROUPS + 1]))
    for model, codes in ((closed, GROUPS), (grouped(LOOKUPS["array"]), GROUPS + 1)):
        with pytest.raises(IndexError, match="index 3"):
            infer.predict(model, KEY, codes)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda u, g: observe(u[jnp.clip(g, 0, 2)]),
        lambda u, g: observe(u.at[g].get(mode="clip")),
        lambda u, g: observe(jax.vmap(lambda i: lax.cond(i < 3, lambda: u[i], lambda: 0.0))(g)),
    ],
)
def test_an_index_that_is_guarded_is_accepted(lookup):
    assert Model(grouped(lookup), (GROUPS + 1,), {"y": Y}).size == 3


def test_integers_that_would_wrap_are_refused():
    model = grouped(lambda u, income: observe(u[0] * income**2))
    assert Model(model, (np.full(5, 40_000, np.int32),), {"y": Y}).size == 3
    with pytest.raises(ValueError, match=r"test_mistakes.py:\d+ reaches 3.6e\+09.*int32"):
        Model(model, (np.full(5, 60_000, np.int32),), {"y": Y})


def line(x):
    return observe(ppl.sample("slope", tfd.Normal(0, 1)) * x)


@pytest.mark.parametrize(
    ("model", "x", "y", "words"),
    [
        (grouped(LOOKUPS["array"]), GROUPS - 1, Y, "missing label"),
        (ppl.seed(line), 1.7e9 + np.arange(5.0), Y, "Subtract its mean"),
        (ppl.seed(line), pd.Series(Y), pd.Series(Y)[::-1], "different orders"),
        (ppl.seed(line), Y, None, "Nothing is observed"),
    ],
)
def test_doubtful_data_is_warned_of(model, x, y, words):
    with jax.enable_x64(False), pytest.warns(infer.InferenceWarning, match=words) as caught:
        Model(model, (x,), None if y is None else {"y": y})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("in_simulator", [False, True])
def test_an_array_that_is_changed_in_place_is_read_anew(in_simulator):
    x = np.ones(5)

    def model():
        slope = ppl.sample("slope", tfd.Normal(0, 1))
        if in_simulator:
            return ppl.sample("y", lambda key: slope * x + random.normal(key, (5,)))
        return observe(slope * x)

    with jax.enable_x64(False):
        first = infer.unconstrain(ppl.seed(model), KEY, observed={"y": Y})
        x *= 3
        second = infer.unconstrain(ppl.seed(model), KEY, observed={"y": Y})
        slopes = [jax.jit(jax.grad(each.log_density))(np.ones(1)) for each in (first, second)]
    np.testing.assert_allclose(np.ravel(slopes), [-1 - 5, -1 - 5 * 9], rtol=1e-6)


def test_columns_in_another_order_are_refused_also_after_loading(tmp_path):
    model = ppl.seed(lambda frame: line(frame.values[:, 0]))
    frame = pd.DataFrame({"a": np.arange(5.0), "b": Y})
    problem = infer.unconstrain(model, KEY, frame, observed={"y": Y})
    problem.to_posterior(np.ones((1, 2, 1))).save(tmp_path / "fit.nc", log_likelihood=False)
    with pytest.raises(ValueError, match=r"the fit had them as \['a', 'b'\]"):
        infer.predict(model, KEY, frame[["b", "a"]], posterior=infer.load(tmp_path / "fit.nc"))


def fit(model, *args, **options):
    return infer.nuts(model, KEY, Y, *args, observed={"y": Y}, **options)


def in_model(body):
    return lambda: fit(ppl.seed(lambda x: body(ppl.sample("m", tfd.Normal(0, 1)))))


HERE = r"test_mistakes.py:\d+"
SLIPS = {
    "no seed": (lambda: fit(line), "@ppl.seed"),
    "data by position": (lambda: fit(ppl.seed(line), Y), "observed="),
    "argument by keyword": (lambda: fit(ppl.seed(line), x=Y), "by position"),
    "misspelt option": (lambda: fit(ppl.seed(line), num_sample=5), "'num_samples'"),
    "obs": (in_model(lambda m: ppl.sample("y", tfd.Normal(m, 1), obs=Y)), f"{HERE}.*observed="),
    "plate": (in_model(lambda m: ppl.plate("rows", 5)), f"{HERE}.*tfd.Sample"),
    "own sample": (in_model(lambda m: tfd.Normal(m, 1).sample()), f"{HERE}.*ppl.sample"),
    "if": (in_model(lambda m: 1 if m > 0 else 0), f"{HERE}. Use jnp.where"),
    "numpy": (in_model(lambda m: np.exp(m)), f"{HERE}.*jax.numpy in place"),
    "negative scale": (in_model(lambda m: tfd.Normal(m, -1)), f"{HERE} has a negative scale"),
    "one name": (in_model(lambda m: [observe(m) for _ in range(2)]), "earlier pass"),
    "misspelt family": (lambda: tfd.Student_T, "'StudentT'"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_told_with_the_way_out(name):
    slip, words = SLIPS[name]
    with pytest.raises((TypeError, ValueError, AttributeError), match=words):
        slip()


def test_a_probability_by_position_is_warned_of():
    with pytest.warns(UserWarning, match="logits= or probs=") as caught:
        tfd.Binomial(10, 0.3)
    assert caught[0].filename == __file__
