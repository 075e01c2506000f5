"""Effects and their handlers, carried through JAX's control flow as through Python's."""

# Importing these registers their rules.
from gemsbok.effects import _control_flow, _custom_rules, _lockstep, _sharding  # noqa: F401
from gemsbok.effects._effect import effect
from gemsbok.effects._handle import handle, make_effect_handler

__all__ = ["effect", "handle", "make_effect_handler"]
