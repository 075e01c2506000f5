"""Data in the forms that people hold it, with gaps, and with mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax, random
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.infer._model.log_density import Target
from gemsbok.infer._model.model import Model
from gemsbok.ppl import distributions as tfd
from tests.checks import line_of
from tests.infer.models import KEY, NOISE, PRIOR_SD, line

X, Y, U = [1, 2, 3], [4, 0, 2], np.array([0.3, -0.2])
MASKED = np.ma.array([4, np.nan, 2], mask=[0, 1, 0])


def density(program, u, *args, **observed):
    value, gradient = Target(Model(program, args, observed)).gradient.run(np.asarray(u, float))
    assert np.isfinite(gradient).all()
    return value


def line_density(rows):
    terms = stats.norm(U[0] + U[1] * np.array(X), NOISE).logpdf(Y)
    return stats.norm(0, PRIOR_SD).logpdf(U).sum() + terms[rows].sum()


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.array,
        lambda v: jnp.array(v, float),
        lambda v: pd.Series(v, index=[7, 5, 9]),
        lambda v: pd.Series(v, dtype="Int64"),
        lambda v: pd.Series(v, dtype="Float64"),
        lambda v: pd.Series(v, dtype=object),
        lambda v: pd.Series(v, dtype="category"),
        np.ma.array,
    ],
)
def test_every_form_gives_the_same_density(form):
    np.testing.assert_allclose(density(line, U, form(X), y=form(Y)), line_density([0, 1, 2]))


def test_a_data_frame_is_an_argument():
    frame = pd.DataFrame({"x": X, "note": list("abc"), "y": Y})
    for read in (lambda table: table["x"], lambda table: table.x):
        value = density(lambda key, table, read=read: line(key, read(table)), U, frame, y=frame.y)
        np.testing.assert_allclose(value, line_density([0, 1, 2]))
    with pytest.raises(ValueError, match=r"'note'.*real numbers"):
        density(lambda key, table: line(key, table["note"]), U, frame, y=Y)


def test_a_program_may_read_an_arguments_value():
    @ppl.seed
    def model(group):
        effects = ppl.sample("effects", tfd.Normal(np.zeros(group.max() + 1), 1))
        ppl.sample("y", tfd.Normal(effects[group], 1))

    expected = stats.norm.logpdf([*U, *(Y - U[[0, 1, 1]])]).sum()
    np.testing.assert_allclose(density(model, U, [0, 1, 1], y=Y), expected)


@pytest.mark.parametrize(
    "y", [MASKED, [4, None, 2], pd.Series([4, None, 2], dtype="Int64"), pd.array([4.0, pd.NA, 2.0])]
)
def test_a_missing_entry_is_left_out(y):
    np.testing.assert_allclose(density(line, U, X, y=y), line_density([0, 2]))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda s: tfd.Sample(tfd.LogNormal(0, s), 3), stats.lognorm(1).logpdf),
        (lambda s: tfd.Independent(tfd.Poisson(s * np.ones(3)), 1), stats.poisson(1).logpmf),
        (lambda s: lambda key: jnp.exp(s * random.normal(key, (3,))), stats.lognorm(1).logpdf),
    ],
)
def test_a_missing_entry_of_other_sites_is_left_out(make, expected):
    model = ppl.seed(lambda: ppl.sample("y", make(ppl.sample("s", tfd.Exponential(1)))))
    np.testing.assert_allclose(density(model, [0], y=MASKED), expected([4, 2]).sum() - 1)


def series(family):
    @ppl.seed
    def model():
        rho = ppl.sample("rho", tfd.Normal(0, 1))
        lax.scan(lambda y, _: (ppl.sample("y", family(rho * y)), None), 0.0, length=3)

    return model


@ppl.seed
def simulated_series():
    rho = ppl.sample("rho", tfd.Normal(0, 1))
    step = lambda y, noise: (rho * y + noise,) * 2  # noqa: E731
    ppl.sample("y", lambda key: lax.scan(step, 0.0, random.normal(key, (3,)))[1])


@pytest.mark.parametrize("model", [series(lambda loc: tfd.Normal(loc, 1)), simulated_series])
def test_a_gap_in_a_series_is_imputed(model):
    problem = infer.unconstrain(model, KEY, observed={"y": MASKED})
    expected = stats.norm.logpdf([0.5, 4, 1.5 - 0.5 * 4, 2 - 0.5 * 1.5]).sum()
    np.testing.assert_allclose(problem.log_density([0.5, 1.5]), expected)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(problem.constrain([0.5, 1.5]))) == {
        "rho": 0.5,
        "y_imputed": [1.5],
    }


def test_part_of_a_joint_value_is_imputed():
    factor = np.array([[1, 0, 0], [0.5, 1, 0], [0.2, 0.3, 1]])
    model = ppl.rv(tfd.MultivariateNormalTriL(0, factor), "y")
    expected = stats.multivariate_normal(cov=factor @ factor.T).logpdf([4, 0.7, 2])
    np.testing.assert_allclose(density(model, [0.7], y=MASKED), expected)


def test_a_filler_never_reaches_a_deterministic_site():
    model = ppl.seed(lambda: ppl.deterministic("sum", ppl.sample("y", tfd.Gamma(X, 1)).sum()))
    problem = infer.unconstrain(model, KEY, observed={"y": MASKED})
    np.testing.assert_allclose(problem.constrain([1.0])["sum"], 6 + np.e)
    expected = stats.gamma(X).logpdf([4, np.e, 2]).sum() + 1
    np.testing.assert_allclose(problem.log_density([1.0]), expected)


def test_a_gap_in_a_series_of_counts_is_refused():
    with pytest.raises(ValueError, match=r"'y'.*missing at index 1.*depend"):
        infer.nuts(
            series(lambda log_rate: tfd.Poisson(log_rate=log_rate)), KEY, observed={"y": MASKED}
        )


@ppl.seed
def mixed():
    p = ppl.sample("p", tfd.Dirichlet(np.ones(3)))
    ppl.sample("label", tfd.Sample(tfd.Categorical(probs=p), 3))
    ppl.sample("wait", tfd.Exponential(p))
    ppl.sample("share", tfd.Dirichlet(p))
    ppl.deterministic("first", p[0])


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        ({"label": [1, 3, 2]}, f"'label' at {line_of(mixed.__closure__[0].cell_contents, 3)}"),
        ({"label": [1, 3, 2]}, "is 3 at index 1.*subtract 1"),
        ({"label": [0, 1, 1.5]}, "1.5 at index 2.*whole"),
        ({"wait": [1, 2, -1]}, "'wait'.*-1 at index 2, outside the support"),
        ({"wait": [1, np.nan, np.nan]}, "NaN at index 1"),
        ({"wait": pd.Series([1, None, 2])}, "NaN at index 1.*Float64"),
        ({"wait": [np.inf, 1, 1]}, "inf at index 0"),
        ({"wait": [[1], [2], [3]]}, r"\(3, 1\).*\(3,\)"),
        ({"wait": pd.DataFrame({"a": X})}, r"\(3, 1\)"),
        ({"wait": ["1", "2", "3"]}, "real numbers.*index 0"),
        ({"share": [0.2, 0.2, 0.2]}, "sums to 0.6"),
        ({"waits": X}, "Did you mean 'wait'"),
        ({"first": 0.5}, "isn't random"),
        (X, "dict by site"),
    ],
)
def test_bad_data_is_refused_before_compiling(observed, message, compiled):
    with pytest.raises((ValueError, TypeError), match=message):
        infer.nuts(mixed, KEY, observed=observed)
    assert compiled == []


def test_data_beyond_a_bound_from_an_argument_is_named():
    @ppl.seed
    def model(n):
        ppl.sample("k", tfd.Binomial(n, probs=ppl.sample("p", tfd.Beta(1, 1))))

    with pytest.raises(ValueError, match=r"'k'.*index 2.*outside the support"):
        infer.nuts(model, KEY, [5, 5, 1], observed={"k": Y})


def test_gaps_in_an_argument_are_named():
    with pytest.raises(ValueError, match="Argument 1 is missing at index 1"):
        infer.nuts(line, KEY, MASKED, observed={"y": Y})
    with pytest.raises(ValueError, match="Argument 1 is NaN at index 1"):
        infer.nuts(line, KEY, MASKED.data, observed={"y": Y})
