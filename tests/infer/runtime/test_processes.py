"""Two processes on loopback. They are started once, since that is slow."""

import contextlib
import io
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from examples import two_processes as example

X, Y = map(np.concatenate, zip(*(example.read_rows(i, 1000) for i in (0, 1)), strict=True))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outcomes")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(sys, "argv", ["two_processes.py"])
        patch.setenv("OUTCOMES", str(folder))
        patch.setenv("JAX_NUM_CPU_DEVICES", "1")
        example.main(Path(__file__).with_name("in_two_processes.py"))
    outcomes = [pickle.loads((folder / index).read_bytes()) for index in "01"]
    return {"printed": out.getvalue()} | {k: (outcomes[0][k], outcomes[1][k]) for k in outcomes[0]}


def test_the_example_has_the_density_and_gradient_of_all_the_rows(run):
    def printed(label):
        return np.array(re.search(f"{label}: (.*)", run["printed"])[1].split(), float)

    beta, sigma = example.POINT.values()
    errors = Y - X @ beta
    prior = stats.norm(0, 10).logpdf(beta).sum() + stats.halfnorm(0, 5).logpdf(sigma)
    by_beta = errors @ X / sigma**2 - beta / 100
    by_sigma = errors @ errors / sigma**3 - len(Y) / sigma - sigma / 25
    assert "2 processes, each with 1000 of 2000 rows" in run["printed"]
    expected = prior + stats.norm(0, sigma).logpdf(errors).sum()
    np.testing.assert_allclose(printed("log-density"), expected)
    np.testing.assert_allclose(printed("gradient"), [*by_beta, by_sigma])


def test_processes_that_share_the_rows_make_one_fit(run):
    (samples, groups, terms), (others, _, other_terms) = run["shared rows"]
    assert samples["beta"].shape == (3, 7, 2)
    np.testing.assert_equal((samples, terms), (others, other_terms))
    assert sorted(groups) == ["posterior", "sample_stats"]
    expected = stats.norm(samples["beta"][:, 0] @ X.T, samples["sigma"][:, :1]).logpdf(Y)
    np.testing.assert_allclose(terms[:, 0], expected)


def test_chains_spread_over_processes_and_draw_what_one_would(run):
    (samples, counts, bars), alone = (zip(*run[k], strict=True) for k in ("spread", "alone"))
    own_samples, own_counts, _ = alone
    assert (counts, own_counts) == ((2, 1), (3, 3))
    assert len(np.unique(samples[0]["sigma"][:, -1])) == 3
    np.testing.assert_equal(samples, own_samples)
    np.testing.assert_equal(*samples)
    assert ("100%" in bars[0], bars[1]) == (True, "")


def test_ctrl_c_in_one_process_returns_the_same_draws_in_all(run):
    (first, _, _), (second, _, _) = run["interrupted"]
    assert 0 < first["sigma"].shape[1] < 1000
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("nan", "NaN at index 1007"),
        ("error", "ZeroDivisionError"),
        ("keys", "different keys"),
        ("options", "different options"),
        ("rows", "different data.*make_array_from_process_local_data"),
        ("methods", "starting vi, but process 1 is starting mle"),
    ],
)
def test_what_is_wrong_in_one_process_is_raised_in_all(run, case, message):
    assert all(re.search(message, outcome) for outcome in run[case])
