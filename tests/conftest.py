"""Settings for every test: float64, two CPU devices, and repeatable property tests."""

import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)

# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000, 50, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def quick_compiles(request):
    """These tests compile many programs and run each once, so optimising them is wasted."""
    folder = request.path.parent.name
    is_quick = folder in ("_jaxpr", "effects", "ppl") or request.path.name == "test_composition.py"
    is_quick &= request.path.name != "test_generated.py"  # which scores large grids
    jax.config.update("jax_disable_most_optimizations", is_quick)
    yield
    if is_quick:
        jax.clear_caches()
