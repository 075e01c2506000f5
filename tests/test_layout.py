"""The package's layers, and what importing it costs."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gemsbok

PACKAGE = Path(gemsbok.__file__).parent
LAYERS = ["_errors", "_jaxpr", "effects", "harvest", "inverse", "ppl", "infer", "compat"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_only_those_above_it_and_public_jax(layer):
    found = [name for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)]
    ours = {name.split(".")[1] for name in found if name.startswith("gemsbok.")}
    assert ours <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert [name for name in found if name.startswith("jax") and "._" in name] == []


def test_the_first_layers_load_no_heavy_library():
    layers = "gemsbok.harvest, gemsbok.effects, gemsbok.inverse, gemsbok.compat"
    program = f"import sys, {layers}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "gemsbok.inverse" in loaded
    assert {"tensorflow_probability", "blackjax", "optax", "arviz", "oryx"}.isdisjoint(loaded)


def test_the_root_exports_the_subpackages_and_the_errors():
    assert dir(gemsbok) == sorted(["NoDensityError", "NonInvertibleError", *LAYERS[2:]])
    assert issubclass(gemsbok.NoDensityError, ValueError)
    assert issubclass(gemsbok.NonInvertibleError, ValueError)
    with pytest.raises(AttributeError):
        gemsbok.missing  # noqa: B018


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = {re.split(r"[^\w-]", line)[0] for line in project["dependencies"]}
    found = {name.split(".")[0] for path in PACKAGE.rglob("*.py") for name in imports(path)}
    libraries = found - set(sys.stdlib_module_names) - {"gemsbok"}
    assert {"jax", "tensorflow_probability"} <= libraries
    assert {name.replace("tensorflow_probability", "tfp-nightly") for name in libraries} <= declared
