"""Predictions that are given data or fitted entries, their traps, and held-out scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd
from tests.infer.models import KEY, NOISE, assert_moments, line

pytestmark = pytest.mark.filterwarnings("error::gemsbok.infer.InferenceWarning")


def at(model, point, *args, **observed):
    """A posterior whose draws all have those coordinates."""
    problem = infer.unconstrain(model, KEY, *args, observed=observed)
    return problem.to_posterior(np.tile(point, (1, 3000, 1)))


@ppl.seed
def named_series(length):
    drift = ppl.sample("drift", tfd.Normal(0, 1))
    lax.scan(lambda y, _: (ppl.sample("y", tfd.Normal(y / 2 + drift, 1)), None), 0.0, length=length)


@ppl.seed
def simulated_series(length):
    drift = ppl.sample("drift", tfd.Normal(0, 1))
    step = lambda y, noise: (y / 2 + drift + noise,) * 2  # noqa: E731
    ppl.sample("y", lambda key: lax.scan(step, 0.0, random.normal(key, (length,)))[1])


@pytest.mark.parametrize("model", [named_series, simulated_series])
def test_a_forecast_continues_the_data_and_a_fresh_start_is_warned_of(model):
    y = [1.0, 4.0, 8.0]
    fit = at(model, [1.0], 3, y=y)
    new = infer.predict(model, KEY, 5, posterior=fit, observed={"y": y})["y"]
    assert (new[..., :3] == y).all()
    assert_moments(new[..., 3:], [5, 3.5], [1, 1.25**0.5])
    infer.predict(model, KEY, 3, posterior=fit)
    with pytest.warns(infer.InferenceWarning, match=r"'y'.*afresh.*observed=\{'y'"):
        infer.predict(model, KEY, 5, posterior=fit)


def test_independent_rows_at_a_new_length_are_no_series():
    @ppl.seed
    def model(x):
        slope = ppl.sample("slope", tfd.Normal(0, 1))
        ppl.sample("y", lambda key: slope * x + random.normal(key, x.shape))

    new = infer.predict(model, KEY, np.ones(2), posterior=at(model, [3.0], np.ones(1), y=[0.0]))
    assert_moments(new["y"], 3, 1)


def test_without_a_posterior_the_latents_are_drawn_given_the_data():
    model = ppl.seed(lambda: ppl.sample("y", tfd.Normal(ppl.sample("x", tfd.Normal(0, 1)), 1)))
    assert_moments(
        infer.predict(model, KEY, observed={"y": 2.0}, num_samples=3000)["x"], 1, 0.5**0.5
    )


@ppl.seed
def walk(length):
    step = lambda h, _: (ppl.sample("h", tfd.Normal(h, 1)),) * 2  # noqa: E731
    ppl.sample("y", tfd.Normal(lax.scan(step, 0.0, length=length)[1], 1))


def test_a_latent_grows_given_its_fitted_entries_and_new_data():
    fit = at(walk, [1.0, 3.0], 2, y=[0.0, 0.0])
    new = infer.predict(walk, KEY, 4, posterior=fit, grow="h")
    assert (new["h"][..., :2] == [1, 3]).all()
    assert_moments(new["y"][..., 2:], 3, [2**0.5, 3**0.5])
    new = infer.predict(walk, KEY, 3, posterior=fit, grow="h", observed={"y": [0.0, 0.0, 5.0]})
    assert_moments(new["h"][..., 2], 4, 0.5**0.5)
    with pytest.warns(infer.InferenceWarning, match=r"afresh.*grow=\['h'\]"):
        infer.predict(walk, KEY, 3, posterior=fit, redraw="h")


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (3, {}, r"grow=\['h'\].*redraw=\['h'\]"),
        (1, {"grow": "h"}, "none may shrink"),
        (3, {"grow": ["h", "y"]}, "grow names 'y'"),
        (3, {"grow": "h", "redraw": "h"}, "only one of"),
        (2, {"observed": {"y": np.zeros(3)}}, r"has shape \(3,\)"),
        (2, {"observed": {"y": [np.nan, 0.0]}}, "masked_invalid"),
        (2, {"observed": {"why": 0.0}}, "no such site"),
    ],
)
def test_mistakes_are_refused(length, options, message):
    with pytest.raises(ValueError, match=message):
        infer.predict(walk, KEY, length, posterior=at(walk, [1.0, 3.0], 2, y=[0.0, 0.0]), **options)


def test_impossible_data_is_refused():
    @ppl.seed
    def model():
        top = ppl.sample("top", tfd.Normal(5, 1))
        ppl.sample("y", lambda key: top * ppl.deterministic("share", random.uniform(key)))

    with pytest.raises(ValueError, match="'y' are impossible at 3000 of the 3000"):
        infer.predict(model, KEY, posterior=at(model, [2.0], y=1.0), observed={"y": 3.0})


@ppl.seed
def mediated():
    x = ppl.deterministic("dose", 2 * ppl.sample("x", tfd.Normal(0, 1)))
    other = ppl.sample("other", tfd.Normal(0, 1))
    ppl.sample("y", tfd.Normal(ppl.sample("middle", tfd.Normal(x, 1)) + other, 1))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda m: ppl.intervene(m, x=5.0), {}, "'x' was intervened on"),
        (lambda m: jax.jit(ppl.intervene(m, dose=5.0)), {}, "'dose' was intervened on"),
        (lambda m: m, {}, "'x' is drawn anew"),
        (lambda m: m, {"observed": {"x": 3.0}}, "'x' is given other values"),
    ],
)
def test_a_change_that_stops_at_a_kept_latent_is_warned_of(change, options, message):
    fit = at(mediated, [0.5, 1.0], x=1.0, y=2.0)
    with pytest.warns(infer.InferenceWarning, match=f"'middle'.*{message}") as caught:
        new = infer.predict(change(mediated), KEY, posterior=fit, **options)
    assert len(caught.list) == 1 + sum(w.category is DeprecationWarning for w in caught.list)
    assert_moments(new["y"], 1.5, 1)


def test_changes_that_pass_no_kept_latent_are_not_warned_of():
    fit = at(mediated, [0.5, 1.0], x=1.0, y=2.0)
    new = infer.predict(ppl.intervene(mediated, other=3.0), KEY, posterior=fit, observed={"x": 1})
    assert_moments(new["y"], 4, 1)
    fixed = ppl.intervene(mediated, x=1.0)
    assert_moments(infer.predict(fixed, KEY, posterior=at(fixed, [0.5, 1.0], y=2.0))["y"], 1.5, 1)


def test_a_factor_is_warned_of_only_where_it_is_left_out():
    @ppl.seed
    def model():
        x = ppl.sample("x", tfd.Normal(0, 1))
        ppl.factor("pull", -((x - 4) ** 2))
        ppl.sample("y", tfd.Normal(x, 1))

    fit = at(model, [2.0], y=0.0)
    assert_moments(infer.predict(model, KEY, posterior=fit)["y"], 2, 1)
    for options in ({}, {"posterior": fit, "redraw": "x"}):
        with pytest.warns(infer.InferenceWarning, match="leaves out the factor 'pull'"):
            infer.predict(model, KEY, **options)


def test_held_out_rows_are_scored_from_a_saved_fit(tmp_path):
    at(line, [1.0, 2.0], [0.0], y=[0.0]).save(tmp_path / "fit.nc")
    fit, y = infer.load(tmp_path / "fit.nc"), np.ma.array([4.0, 0.0, 7.5], mask=[0, 1, 0])
    terms = infer.log_likelihood(line, jnp.array([1.0, 2, 3]), posterior=fit, observed={"y": y})
    assert terms["y"].shape == (1, 3000, 2)
    assert_allclose(terms["y"][0, -1], stats.norm.logpdf([4, 7.5], [3, 7], NOISE))
    with pytest.raises(ValueError, match="no draws for the site 'h'"):
        infer.log_likelihood(walk, 2, posterior=fit, observed={"y": [0.0, 0.0]})
    with pytest.raises(ValueError, match="nothing to score"):
        infer.log_likelihood(line, [1.0], posterior=fit, observed={})
