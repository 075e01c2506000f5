"""Record a release's public signatures and a posterior that it saved, beside this file.

Run it from the root of a checkout of the release: `PYTHONPATH=. python path/to/record.py`.
"""

import ast
import importlib
import inspect
import json
from pathlib import Path

import jax
import numpy as np

import gemsbok
from gemsbok import harvest, infer, ppl

HERE = Path(__file__).parent
X = np.array([-1.0, 0.0, 0.5, 2.0])
tfd = ppl.distributions


def pair(key):
    first, second = jax.random.normal(key, (2,))
    return {"shift": first, "tilt": (second,)}


@ppl.seed
def model(x):
    """It has nested scopes, a structured site, and a covariate with a gap to impute."""
    slope = harvest.nest(
        harvest.nest(lambda: ppl.sample("slope", tfd.Normal(0, 1)), scope="inner"), scope="outer"
    )()
    parts = ppl.sample("pair", pair)
    z = ppl.sample("z", tfd.Normal(x, 1))
    mean = ppl.deterministic("mean", slope * x + parts["shift"] + parts["tilt"][0] * x**2)
    ppl.sample("y", tfd.Normal(mean + z, 0.5))


def plain(tree):
    """A tree of arrays as JSON holds it, with each array's dtype and each container's kind."""
    if isinstance(tree, dict):
        return {name: plain(value) for name, value in tree.items()}
    if isinstance(tree, tuple):
        return [plain(value) for value in tree]
    return f"{tree.dtype} {tree.tolist()}"


def contents(posterior):
    return {
        "method": posterior.method,
        "log_evidence": posterior.log_evidence,
        "samples": plain(posterior.samples),
        "stats": plain(posterior.stats),
        "log_likelihood": plain(posterior.log_likelihood()),
    }


class Spelled(str):
    __repr__ = str.__str__


def spelled(default):
    """A default as source: a literal, the name of a function or class, or `...` for a sentinel."""
    try:
        ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return Spelled(getattr(default, "__name__", "..."))
    return Spelled(repr(default))


def signature(value):
    """The parameters of one of our functions or classes, as source. Anything else has none."""
    is_ours = str(getattr(value, "__module__", "")).startswith("gemsbok")
    if not callable(value) or not is_ours or hasattr(value, "tfp_class"):
        return ""
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception that keeps the built-in constructor
        return ""
    bare = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else spelled(p.default)
        )
        for p in parameters
    ]
    return str(inspect.Signature(bare))


def public_lines():
    root = Path(gemsbok.__file__).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        if "._" in (name := name.removesuffix(".__init__")):
            continue
        try:
            module = importlib.import_module(name)
        except ImportError:  # a part of Oryx that is left out on purpose
            continue
        for member in getattr(module, "__all__", None) or dir(module):
            if member.startswith("_"):
                continue
            value = getattr(module, member)
            home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
            if not hasattr(module, "__all__") and not home.startswith(("gemsbok", "tensorflow")):
                continue  # the module imported it for its own use
            yield f"{name}.{member}{signature(value)}"
            if inspect.isclass(value) and not hasattr(value, "tfp_class"):
                own = [vars(c) for c in value.__mro__ if c.__module__.startswith("gemsbok")]
                for method in sorted({each for names in own for each in names if each[0] != "_"}):
                    yield f"{name}.{member}.{method}{signature(getattr(value, method))}"


if __name__ == "__main__":
    (HERE / "signatures.txt").write_text("\n".join(dict.fromkeys(public_lines())) + "\n")
    observed = {"y": [0.3, 1.0, 1.5, 4.0], "z": np.ma.masked_invalid([-0.5, np.nan, 1.0, 2.5])}
    sizes = {"num_chains": 2, "num_warmup": 50, "num_samples": 3}
    fit = infer.nuts(model, jax.random.key(0), X, observed=observed, progress=False, **sizes)
    fit.save(HERE / "posterior.nc", dims={"mean": ["row"]}, coords={"row": list("abcd")})
    (HERE / "posterior.json").write_text(json.dumps(contents(fit), indent=1) + "\n")
