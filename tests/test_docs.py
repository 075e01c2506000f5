"""Every snippet, docstring example and example script runs, as for a user: in float32."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Starting processes is slow, so infer/runtime/test_processes.py alone runs that example.
SCRIPTS = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/two_processes.py"})
BESIDE_ANOTHER_FIT = ("garch", "gdp_regimes", "mixed_model", "survival", "tobit")


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(path):
    return path.stem


@pytest.fixture(autouse=True)
def as_for_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=name_of)
def test_page_runs(page, capsys):
    """The snippets hold their own assertions, and the README shows what it prints."""
    namespace = {}
    for number, snippet in enumerate(snippets(page), 1):
        exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)
    if page.name == "README.md":
        (shown,) = re.findall(r"^```text\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        texts = shown, capsys.readouterr().out
        shown, printed = ([line.split() for line in text.splitlines()] for text in texts)
        assert shown[0] == printed[0]
        moments = (np.array([row[1:5] for row in rows[1:]], float) for rows in (shown, printed))
        np.testing.assert_allclose(*moments, atol=0.015)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_built_from_the_docstrings():
    built = runpy.run_path(str(ROOT / "docs/build_reference.py"))["build"]()
    assert (ROOT / "docs/api.md").read_text() == built, "Run `make reference`."


@pytest.mark.parametrize(
    "path", [p for p in sorted(ROOT.glob("gemsbok/**/*.py")) if ">>>" in p.read_text()], ids=name_of
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    results = doctest.testmod(module, verbose=False)
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_example_runs(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert not re.search(r"\bnan\b", printed, re.IGNORECASE)
    if script.stem in BESIDE_ANOTHER_FIT:
        ours, theirs = np.array([line.split()[-2:] for line in printed.splitlines()[1:]], float).T
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
