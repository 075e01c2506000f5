"""Oryx's probabilistic programs."""

from gemsbok.compat.oryx.core.ppl import transformations
from gemsbok.compat.oryx.core.ppl.effect_handler import make_effect_handler
from gemsbok.compat.oryx.core.ppl.transformations import *  # noqa: F403

__all__ = ["make_effect_handler"]
__all__ += transformations.__all__
