"""What the packages above may use of `harvest`, beyond its public names. It is no public API."""

# ruff: noqa: F401
from gemsbok.harvest._handler import Harvester, HarvestRun, Selection, plant_arrays
from gemsbok.harvest._sow import Sow, Tag, perform_sow
