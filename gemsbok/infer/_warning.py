"""The warning that every method gives."""

import inspect
import warnings
from typing import Any


class InferenceWarning(UserWarning):
    """A fit finished, but its result may not be trustworthy."""

    __module__ = "gemsbok.infer"


def warn(message: str) -> None:
    """Warn at the user's line, and every time: Python would show a repeated text only once."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("gemsbok.", "jax.")):
        frame = frame.f_back
    where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
    warnings.warn_explicit(message, InferenceWarning, *where)
