"""Effects and their handlers, carried through JAX's control flow as through Python's."""

# Importing these registers their rules.
from gemsbok.effects._effect import effect
from gemsbok.effects._handle import handle, make_effect_handler
from gemsbok.effects._rules import control_flow as _control_flow  # noqa: F401
from gemsbok.effects._rules import custom_derivatives as _custom_rules  # noqa: F401
from gemsbok.effects._rules import shard_map as _sharding  # noqa: F401
from gemsbok.effects._rules import vmap_control_flow as _lockstep  # noqa: F401

__all__ = ["effect", "handle", "make_effect_handler"]
