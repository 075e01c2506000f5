"""TFP's bijectors under TFP's names.

Parameters may be Python numbers, lists and integer arrays. Inside a function that is inverted, or
whose density is derived, each goes through its own inverse and log-det.
"""

from typing import Any

from gemsbok.ppl._tfp.bijectors import invertible_class
from gemsbok.ppl._tfp.load import tfb

_BASES = (tfb.Bijector, tfb.AutoCompositeTensorBijector, tfb.Composition)


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(tfb, name):
        raise AttributeError(f"TFP has no bijector {name!r}.")
    value = getattr(tfb, name)
    if isinstance(value, type) and issubclass(value, tfb.Bijector) and value not in _BASES:
        value = invertible_class(value)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [name for name in dir(tfb) if name[0].isupper()]
