"""The quick look at mixing agrees with ArviZ, which gives the numbers that users see."""

import numpy as np
import pytest
import xarray
from scipy import signal

from gemsbok.infer._results import quick_check
from gemsbok.infer._results.arviz import arviz, diagnostics


def chains(correlation, count=20, seed=0):
    """Four autoregressive chains of 1000 draws, for that many elements."""
    noise = np.random.default_rng(seed).normal(size=(4, 1200, count))
    return signal.lfilter([1], [1, -correlation], noise, axis=1)[:, 200:]


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.5, 0.9])
@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_ess_and_r_hat_are_arvizs(correlation, offset):
    draws = chains(correlation)
    draws[0] += offset
    data = xarray.Dataset({"x": (("chain", "draw", "element"), draws)})
    halves = np.moveaxis(draws, -1, 0).reshape(-1, 8, 500)
    r_hat, ess = arviz().rhat(data, method="split"), arviz().ess(data, method="mean")
    np.testing.assert_allclose(quick_check._r_hat(halves), r_hat["x"], rtol=1e-6)
    # ArviZ adds one more lag, which matters where draws alternate. Suspects have a margin of 30%.
    tolerance = 0.1 if correlation < 0 else 0.05
    np.testing.assert_allclose(quick_check._ess(halves), ess["x"], rtol=tolerance)


SPOILERS = {
    "slow": lambda x: signal.lfilter([1], [1, -0.85], x, axis=1),
    "shifted": lambda x: x + np.array([0.35, 0, 0, 0])[:, None, None],
    "wider": lambda x: x * np.array([1.5, 1, 1, 1])[:, None, None],
    "drifting": lambda x: x + np.linspace(0, 0.6, 1000)[:, None],
    "discrete": lambda x: (signal.lfilter([1], [1, -0.9], x, axis=1) > 0).astype(float),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_whatever_arviz_would_warn_of_is_a_suspect(spoiler):
    draws = SPOILERS[spoiler](chains(0.0))
    table = diagnostics(draws)
    is_bad = (table["r_hat"] > 1.01) | (np.fmin(table["ess_bulk"], table["ess_tail"]) < 400)
    assert is_bad.any()
    for element in np.flatnonzero(is_bad):
        assert list(quick_check.suspects(draws[..., [element]], 400, 1.01)) == [0]


def test_healthy_chains_have_no_suspect():
    assert not len(quick_check.suspects(chains(0.2), 400, 1.01))
