"""`gemsbok.ppl.bijectors`, under Oryx's path."""

from gemsbok.ppl import bijectors as _bijectors

__all__ = dir(_bijectors)
__dir__ = _bijectors.__dir__
__getattr__ = _bijectors.__getattr__
