"""Run programs that were written for Oryx: `gemsbok.compat.oryx` has its names."""

import importlib
from types import ModuleType

from gemsbok.compat._install import install_as_oryx

__all__ = ["install_as_oryx", "oryx"]


def __getattr__(name: str) -> ModuleType:
    # The layer imports TFP, so it loads on first use.
    if name == "oryx":
        return importlib.import_module(f"{__name__}.oryx")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
