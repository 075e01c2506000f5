"""Write api.md from the docstrings of the public names. Run `make reference`."""

import functools
import inspect
import re
from pathlib import Path

import gemsbok

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ["effects", "harvest", "inverse", "ppl", "infer", "compat"]
# Users are given these, and never make one.
NOT_CONSTRUCTED = {"InferenceWarning", "Posterior", "Unconstrained"}
OPENING = """# API reference

Every public name. `make reference` builds this page from the docstrings, so edit those.
`gemsbok.NonInvertibleError` and `gemsbok.NoDensityError` are `ValueError`s."""


def signature(value):
    """The parameters, without annotations, which print differently in each Python."""
    whole = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def prose(value):
    """A docstring as Markdown."""
    text = inspect.getdoc(value)
    if not text:
        raise ValueError(f"{value!r} is public, and has no docstring.")
    text = re.sub(
        r"(?m)^    (\w+): ", r"- `\1`: ", re.sub(r"(?m)^(Args|Attributes):", r"\1:\n", text)
    )
    text = re.sub(r"(?m)^ {8}", "  ", text)
    return re.sub(r"(?ms)^(>>> .*?)(?=\n\n|\Z)", r"```pycon\n\1\n```", text)


def entries(name, value, level):
    is_called = callable(value) and name not in NOT_CONSTRUCTED
    yield f"{'#' * level} `{name}{signature(value) if is_called else ''}`"
    yield prose(value)
    for member, item in vars(value).items() if inspect.isclass(value) else ():
        is_method = inspect.isroutine(item) or isinstance(item, property)
        if is_method and not member.startswith("_"):
            yield from entries(f"{name}.{member}", getattr(value, member), level + 1)


def build():
    parts = [OPENING]
    for package in map(functools.partial(getattr, gemsbok), PACKAGES):
        # The rest of a package's docstring is a guide to its private files.
        parts += [f"## {package.__name__}", prose(package).partition("\n\n")[0]]
        for name in sorted(package.__all__, key=str.lower):
            parts += entries(name, getattr(package, name), 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build())
