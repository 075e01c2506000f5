"""Effects and their handlers, carried through JAX's control flow as through Python's."""

from gemsbok.effects._effect import effect
from gemsbok.effects._handle import handle, make_effect_handler
from gemsbok.effects._rules import vmap_control_flow as _vmap_control_flow  # noqa: F401

__all__ = ["effect", "handle", "make_effect_handler"]
