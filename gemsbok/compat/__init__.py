"""Run programs that were written for Oryx: `gemsbok.compat.oryx` has its names.

The folder `oryx/` has the shape of Oryx's package, and no interpreter of its own. The private
modules here adapt Gemsbok's harvest, sites, densities and inverses to Oryx's defaults. Start with
`oryx/core/interpreters/harvest.py`, and then `_harvest.py`, which it calls.
"""

import importlib
from types import ModuleType

from gemsbok.compat._install import install_as_oryx

__all__ = ["install_as_oryx", "oryx"]


def __getattr__(name: str) -> ModuleType:
    # The layer imports TFP, so it loads on first use.
    if name == "oryx":
        return importlib.import_module(f"{__name__}.oryx")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
