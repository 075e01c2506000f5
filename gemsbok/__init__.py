"""Probabilistic programming on JAX: write the simulator, get the likelihood."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gemsbok._errors import NoDensityError, NonInvertibleError

if TYPE_CHECKING:
    from gemsbok import compat, effects, harvest, infer, inverse, ppl

__all__ = [
    "NoDensityError",
    "NonInvertibleError",
    "compat",
    "effects",
    "harvest",
    "infer",
    "inverse",
    "ppl",
]


def __getattr__(name: str) -> ModuleType:
    # Subpackages load on first use, so that only ppl and infer pay for importing TFP.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
