"""The density of what a function of a key returns."""

from collections.abc import Callable
from typing import Any

from jax import lax

from gemsbok._jaxpr import PyTree
from gemsbok.compat._absent import explain_missing
from gemsbok.compat._density import plated_log_prob
from gemsbok.compat._harvest import without_variables
from gemsbok.ppl._internal import NamedPlate

__all__ = ["log_prob"]


def log_prob(f: Callable[..., PyTree]) -> Callable[..., Any]:
    """Derive the log-density of a program's result: `log_prob(f)(sample, *args)`."""
    if isinstance(f, NamedPlate):
        one = log_prob(f.program)
        return lambda *args, **kwargs: lax.psum(one(*args, **kwargs), f.axis_name)

    def log_density(sample: PyTree, *args: object, **kwargs: object) -> Any:
        program = without_variables(lambda key: f(key, *args, **kwargs))
        return plated_log_prob(program, sample)

    return log_density


__getattr__ = explain_missing(__name__, "log_prob_registry", "log_prob_rules")
