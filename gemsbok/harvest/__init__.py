"""Name intermediate values, then collect or replace them from outside the function."""

from gemsbok.effects._internal import nest
from gemsbok.harvest._api import call_and_reap, harvest, plant, reap, reap_grads
from gemsbok.harvest._sow import sow, sow_cond

__all__ = ["call_and_reap", "harvest", "nest", "plant", "reap", "reap_grads", "sow", "sow_cond"]
