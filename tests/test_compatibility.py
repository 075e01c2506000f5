"""Programs written against the release keep working, and the files that it saved still open.

The data in tests/release/ was written by tests/release/record.py, run on the code of commit 4c82617
with ArviZ 0.23. `signatures.txt` lists that release's public names. `posterior.nc` is a fit that it
saved, and `posterior.json` is what that fit held in memory. Never remake them from newer code.
"""

import ast
import json
import pkgutil
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy import stats

from gemsbok import infer
from tests.release import record

RELEASED = (record.HERE / "signatures.txt").read_text().splitlines()


class Parameters(NamedTuple):
    positional: list[str]
    by_keyword: set[str]
    defaults: dict[str, str | None]  # None for a required parameter
    stars: set[str]

    @classmethod
    def parse(cls, signature):
        args = ast.parse(f"def f{signature}: ...").body[0].args
        positional = [each.arg for each in (*args.posonlyargs, *args.args)]
        names = positional + [each.arg for each in args.kwonlyargs]
        values = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
        return cls(
            positional,
            set(names[len(args.posonlyargs) :]),
            {name: x and ast.unparse(x) for name, x in zip(names, values, strict=True)},
            {star for star, arg in (("*args", args.vararg), ("**kwargs", args.kwarg)) if arg},
        )


def breaks(released, current):
    """The ways in which a call that fitted one signature may fail or change under another."""
    old, new = Parameters.parse(released), Parameters.parse(current)
    found = [
        f"{name} is lost" for name in (old.by_keyword - new.by_keyword) | (old.stars - new.stars)
    ]
    kept = new.positional if "*args" in old.stars else new.positional[: len(old.positional)]
    if kept != old.positional:
        found.append("the positional parameters differ")
    for name, default in new.defaults.items():
        if name not in old.defaults and default is None:
            found.append(f"{name} is new and required")
        elif old.defaults.get(name) not in (None, default):
            found.append(f"the default of {name} has changed")
    return found


def test_every_released_name_takes_what_it_took():
    problems = {}
    for line in RELEASED:
        name = line.partition("(")[0]
        try:
            value = pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            problems[name] = ["it is lost"]
            continue
        if line != name and (found := breaks(line[len(name) :], record.signature(value) or "()")):
            problems[name] = found
    assert problems == {}
    packages = {"effects", "harvest", "inverse", "ppl", "infer", "compat"}
    assert packages <= {line.split(".")[1] for line in RELEASED if "(" in line}


@pytest.mark.parametrize(
    ("released", "current", "is_break"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", False),
        ("(a, *, b, c=1)", "(a, b=0, *, c=1)", False),
        ("(a, b=1)", "(a)", True),
        ("(a, b)", "(b, a)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, /, b=1)", True),
        ("(a)", "(a, *, b)", True),
        ("(a, *args)", "(a, b=1, *args)", True),
        ("(a, **options)", "(a)", True),
    ],
)
def test_a_break_is_told_from_an_addition(released, current, is_break):
    assert bool(breaks(released, current)) == is_break


@pytest.fixture(scope="module")
def saved():
    return infer.load(record.HERE / "posterior.nc")


def test_a_posterior_saved_by_the_release_opens_whole(saved):
    assert record.contents(saved) == json.loads((record.HERE / "posterior.json").read_text())
    assert list(saved.summary("mean").index) == ["mean[a]", "mean[b]", "mean[c]", "mean[d]"]
    observed = saved.to_arviz()["observed_data"]
    np.testing.assert_allclose(observed["y"], [0.3, 1.0, 1.5, 4.0], rtol=1e-6)
    np.testing.assert_allclose(observed["z"], [-0.5, np.nan, 1.0, 2.5])


def test_a_posterior_saved_by_the_release_predicts(saved):
    x, samples = np.linspace(-2, 2, 200), saved.samples
    new = infer.predict(record.model, jax.random.key(0), x, posterior=saved)
    slope, shift = samples["outer"]["inner"]["slope"], samples["pair"]["shift"]
    mean = slope[..., None] * x + shift[..., None] + samples["pair"]["tilt"][0][..., None] * x**2
    np.testing.assert_allclose(new["mean"], mean, atol=1e-5)
    assert stats.kstest(((new["y"] - new["z"] - mean) / 0.5).ravel(), "norm").pvalue > 1e-3
