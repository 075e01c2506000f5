"""What we assume of TFP holds, and a newer TFP on which it doesn't is refused at first use."""

import jax
import pytest

from gemsbok.ppl._tfp import assumptions
from gemsbok.ppl._tfp.assumptions import TFP
from gemsbok.ppl._tfp.bijectors import invertible_class
from gemsbok.ppl._tfp.distributions import checked_class
from gemsbok.ppl._tfp.load import tfb, tfd


@pytest.mark.parametrize("check", TFP.checks, ids=lambda check: check.__name__)
def test_tfp_assumption(check):
    assert check()


@pytest.fixture
def newer_tfp(monkeypatch):
    monkeypatch.setattr(TFP, "version", "0.26.0-dev29990101")
    monkeypatch.setattr(TFP, "is_checked", False)
    assumptions._quirks.cache_clear()
    yield monkeypatch
    assumptions._quirks.cache_clear()


def test_the_checks_pass_inside_a_users_transformation(newer_tfp):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(TFP.check_if_untested)
    assert TFP.is_checked


def test_a_renamed_class_is_refused(newer_tfp):
    newer_tfp.setitem(assumptions.SUPPORTS, "RenamedAway", None)
    with pytest.raises(RuntimeError, match="has that name in TFP"):
        checked_class(type("Unused", (tfd.Normal,), {}))


def test_a_mended_log_det_is_not_corrected_twice(newer_tfp):
    def mended(self, y):
        return -jax.numpy.log(y).sum(-1)

    newer_tfp.setattr(tfb.SoftmaxCentered, "_inverse_log_det_jacobian", mended)
    with pytest.raises(RuntimeError, match="measures area"):
        invertible_class(type("Unused", (tfb.Exp,), {}))
