"""Summaries, ArviZ, the pointwise likelihood, and files."""

import errno
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

from gemsbok import infer, ppl
from gemsbok.infer._results.arviz import arviz
from gemsbok.ppl import distributions as tfd
from tests.checks import assert_trees_close
from tests.infer.models import KEY, NOISE, line, line_data, line_posterior

X, Y = line_data()
LABELS = {"dims": {"beta": ["term"], "y": ["row"]}, "coords": {"term": ["one", "x"]}}


def test_summary(line_fit):
    table = line_fit.summary(**LABELS)
    assert list(table.index) == ["beta[one]", "beta[x]", "at_ten"]
    assert list(table.columns) == ["mean", "sd", "5%", "95%", "ess_bulk", "ess_tail", "r_hat"]
    mean, covariance = line_posterior(X, Y)
    exact = stats.norm(mean[1], covariance[1, 1] ** 0.5)
    expected = [exact.mean(), exact.std(), *exact.interval(0.9)]
    np.testing.assert_allclose(table.loc["beta[x]"][:4], expected, atol=0.15 * exact.std())
    assert (table["r_hat"] < 1.01).all()
    with pytest.raises(ValueError, match="Did you mean 'beta'"):
        line_fit.summary("bet")


def test_loo_matches_refitting_without_each_row(line_fit):
    data = line_fit.to_arviz(**LABELS)
    assert data.posterior["beta"].dims == ("chain", "draw", "term")
    assert data.log_likelihood["y"].dims == ("chain", "draw", "row")
    exact = 0
    for row in range(len(X)):
        mean, covariance = line_posterior(np.delete(X, row), np.delete(Y, row))
        design = np.array([1, X[row]])
        sd = (design @ covariance @ design + NOISE**2) ** 0.5
        exact += stats.norm(design @ mean, sd).logpdf(Y[row])
    loo = arviz().loo(data)
    assert abs((loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) - exact) < 0.2


def test_pointwise_terms_of_derived_and_masked_sites():
    @ppl.seed
    def model():
        rho = ppl.sample("rho", tfd.Normal(0, 1))
        step = lambda y, noise: (rho * y + noise,) * 2  # noqa: E731
        ppl.sample("series", lambda key: lax.scan(step, 0.0, random.normal(key, (3,)))[1])
        ppl.sample("gappy", tfd.Sample(tfd.Normal(rho, 1), 3))

    observed = {"series": [1, 2, 0], "gappy": [1, None, 3]}
    posterior = infer.unconstrain(model, KEY, observed=observed).to_posterior([[[0.5]]])
    expected = {"series": [[[1, 1.5, -1]]], "gappy": [[[0.5, 2.5]]]}
    expected = {name: stats.norm.logpdf(errors) for name, errors in expected.items()}
    assert_trees_close(posterior.log_likelihood(), expected)


def test_later_changes_to_the_data_do_not_reach_a_posterior():
    x, y = X.copy(), Y.copy()
    problem = infer.unconstrain(lambda key: line(key, x), KEY, observed={"y": y})
    posterior = problem.to_posterior([[[1.0, 2.0]]])
    x[:], y[:] = 0, 0
    expected = stats.norm(1 + 2 * X, NOISE).logpdf(Y)
    np.testing.assert_allclose(posterior.log_likelihood()["y"][0, 0], expected)


def test_saving_and_loading(line_fit, tmp_path):
    path = tmp_path / "fit.nc"
    new = infer.predict(line, KEY, np.array([-5.0, 20.0]), posterior=line_fit)
    line_fit.save(path, posterior_predictive=new, **LABELS)
    loaded = infer.load(path)
    assert_trees_close(loaded.samples, line_fit.samples, 0)
    assert_trees_close(loaded.stats, line_fit.stats, 0)
    assert_trees_close(loaded.log_likelihood(), line_fit.log_likelihood(), 0)
    assert loaded.summary().equals(line_fit.summary(**LABELS))
    assert_trees_close(infer.predict(line, KEY, np.array([-5.0, 20.0]), posterior=loaded), new, 0)
    assert arviz().from_netcdf(path).posterior_predictive["y"].shape == (4, 1000, 2)
    with pytest.raises(ValueError, match="extended"):
        loaded.extend(10)


def test_scopes_structures_and_odd_names_survive_a_file(tmp_path):
    @ppl.seed
    def model():
        x = ppl.nest(lambda: ppl.sample("km/h", tfd.Normal(0, 1)), "outer")()
        ppl.deterministic("pair", (x, {"σ": jnp.exp(x) > 1}))  # noqa: RUF001

    posterior = infer.unconstrain(model, KEY).to_posterior([[[0.5], [-1.0]]])
    posterior.save(tmp_path / "fit.nc")
    assert_trees_close(infer.load(tmp_path / "fit.nc").samples, posterior.samples, 0)


def test_a_foreign_file_is_refused(tmp_path):
    (tmp_path / "notes.nc").write_text("not a posterior")
    with pytest.raises(ValueError, match="wasn't written by"):
        infer.load(tmp_path / "notes.nc")


FULL_DISK = """
import resource, signal, sys
import numpy as np
from gemsbok import infer

posterior = infer.load(sys.argv[1])
posterior.samples["noise"] = np.random.default_rng(0).normal(size=(4, 1000, 20))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    posterior.save(sys.argv[1])
except OSError as error:
    print(error.errno)
"""


def test_a_full_disk_raises_and_leaves_the_old_file(line_fit, tmp_path):
    path = tmp_path / "fit.nc"
    line_fit.save(path, log_likelihood=False)
    before = path.read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", FULL_DISK, path], text=True)
    assert int(printed) == errno.EFBIG
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before
