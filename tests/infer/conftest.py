"""Fixtures for the inference tests."""

import jax
import pytest

from gemsbok import infer
from tests.infer.models import KEY, line, line_data


@pytest.fixture(scope="session")
def line_fit():
    x, y = line_data()
    return infer.nuts(line, KEY, x, observed={"y": y}, progress=False)


@pytest.fixture
def compiled():
    """The names of the functions that are compiled while the test runs."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
