"""What the fitting methods assume of BlackJAX and of JAX, each under its own name."""

import jax
import numpy as np
import pytest

from gemsbok import infer
from gemsbok.infer._data import index_checks
from gemsbok.infer._methods import assumptions
from tests.infer.models import KEY, line, line_data

CHECKS = [*assumptions.BLACKJAX.checks, *index_checks.INDEXING.checks]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_assumption(check, x64):
    with jax.enable_x64(x64):
        assert check()


def upgrade(monkeypatch, library, check):
    for name, value in {"version": "999", "is_checked": False, "checks": [check]}.items():
        monkeypatch.setattr(library, name, value)


@pytest.mark.parametrize("method", [infer.nuts, infer.smc])
def test_a_newer_blackjax_that_resamples_by_log_weights_is_refused(method, monkeypatch):
    plain = assumptions.systematic
    monkeypatch.setattr(assumptions, "systematic", lambda k, w, n: plain(k, jax.nn.softmax(w), n))
    upgrade(monkeypatch, assumptions.BLACKJAX, assumptions.resampling_takes_plain_weights)
    x, y = line_data()
    with pytest.raises(RuntimeError, match=r"blackjax 999.*resampling takes weights"):
        method(line, KEY, x, observed={"y": y}, progress=False)


def test_a_newer_jax_whose_indexing_is_not_recognised_is_refused(monkeypatch):
    monkeypatch.setattr(index_checks, "_is_plain_indexing", lambda gather: False)
    check = index_checks.indexing_wraps_negative_indices_as_we_read_it
    upgrade(monkeypatch, index_checks.INDEXING, check)
    with pytest.raises(RuntimeError, match=r"JAX 999.*Indexing is a gather"):
        infer.predict(line, KEY, np.arange(3.0))
