import sys

import jax
import pytest

from gemsbok.compat import install_as_oryx


@pytest.fixture(autouse=True, scope="module")
def unoptimised(quick_compiles):
    jax.config.update("jax_disable_most_optimizations", True)


def forget_oryx():
    for name in [name for name in sys.modules if name.partition(".")[0] == "oryx"]:
        del sys.modules[name]


@pytest.fixture
def no_oryx():
    forget_oryx()
    yield
    forget_oryx()


@pytest.fixture
def installed(no_oryx):
    install_as_oryx()
