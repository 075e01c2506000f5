"""What the packages above may use of `inverse`, beyond its public names. It is no public API."""

# ruff: noqa: F401
from gemsbok.inverse._custom.custom_inverse import autodiff_terms
from gemsbok.inverse._custom.primitive import InverseRule, Recovered, Request
from gemsbok.inverse._custom.registry import guarded
from gemsbok.inverse._custom.traced_call import TracedCall, is_dynamic, name_of, traced_call
from gemsbok.inverse._solve import Solution, solve
