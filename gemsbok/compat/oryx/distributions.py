"""`gemsbok.ppl.distributions`, under Oryx's path."""

from typing import Any

from gemsbok.compat._absent import absent
from gemsbok.ppl import distributions as _distributions

__all__ = dir(_distributions)
__dir__ = _distributions.__dir__


def __getattr__(name: str) -> Any:
    if name == "distribution_extensions":
        raise absent(f"distributions.{name}")
    return _distributions.__getattr__(name)
