"""Oryx's random variables, which are sows with one tag, and its transformations of them."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax

import gemsbok.ppl as native
from gemsbok._jaxpr import PyTree
from gemsbok.compat._density import traced_log_prob
from gemsbok.compat._harvest import RANDOM_VARIABLE, Names, as_list, without_variables
from gemsbok.compat.oryx.core.interpreters import log_prob as derived
from gemsbok.compat.oryx.core.interpreters.harvest import call_and_reap, nest, plant, sow
from gemsbok.effects._internal import Operation, active_handlers, entries, relabel
from gemsbok.ppl._internal import RandomSite, Site, adopt, check_exist, is_distribution
from gemsbok.ppl._internal import log_prob as distribution_log_prob

__all__ = [
    "RANDOM_VARIABLE",
    "LogProbFunction",
    "Program",
    "block",
    "conditional",
    "graph_replace",
    "intervene",
    "joint_log_prob",
    "joint_sample",
    "log_prob",
    "nest",
    "plate",
    "random_variable",
    "rv",
    "trace",
    "trace_log_prob",
]

Program = Callable[..., Any]
LogProbFunction = Callable[..., Any]


@functools.singledispatch
def random_variable(obj: Any, *, name: Hashable = None, plate: Hashable = None) -> Any:
    """Name a value, or make a program whose draw from a distribution or a function has a name.

    `plate` names an axis along which the draws are independent. Other types are added with
    `random_variable.register`.
    """
    if not (is_distribution(obj) or (callable(obj) and jax.tree_util.all_leaves([obj]))):
        if name is None or plate is not None:
            raise ValueError(
                f"A {type(obj).__name__} is a value, not a distribution or a function, so "
                "random_variable needs a name for it, and can't put it in a plate."
            )
        return sow(obj, tag=RANDOM_VARIABLE, name=name)
    if name is None:
        program = native.random_variable(obj) if is_distribution(obj) else obj
    else:
        program = _named(obj, name)
    return program if plate is None else native.plate(program, plate)


rv = random_variable


def _named(source: Any, name: Hashable) -> Program:
    if not is_distribution(source):
        source = nest(without_variables(source), name)
    site = native.random_variable(source, name)

    def draw(*args: object, **kwargs: object) -> Any:
        # Gemsbok's own transformations see the variable as a site.
        if Site.kind in active_handlers().watched:
            return relabel(lambda: site(*args, **kwargs), _shared)
        return (site if is_distribution(source) else source)(*args, **kwargs)

    return lambda *args, **kwargs: sow(draw(*args, **kwargs), tag=RANDOM_VARIABLE, name=name)


def _shared(operation: Operation, _: Hashable) -> Operation | None:
    """A site marked as `shared`: in Oryx, a vmap that maps none of a draw's inputs adds no axis."""
    return replace(operation, shared=True) if isinstance(operation, RandomSite) else None


def plate(f: Program | None = None, name: Hashable = None) -> Any:
    """Give a program its own key at each index of a named axis, and sum its density over that.

    Without `f` it is a decorator.
    """
    if name is None:
        raise TypeError('A plate needs the name of an axis, as in plate(name="data").')
    return functools.partial(native.plate, name=name) if f is None else native.plate(f, name)


@functools.singledispatch
def log_prob(obj: object) -> LogProbFunction:
    """The log-density of a distribution, or of a program's result.

    Other types are added with `log_prob.register`.
    """
    if is_distribution(obj):
        return lambda value: distribution_log_prob(adopt(obj), value)
    if not callable(obj):
        raise NotImplementedError(
            f"log_prob takes a distribution or a function of a key, but got {obj!r}. Add a type "
            "with log_prob.register."
        )
    return derived.log_prob(obj)


@dataclass(frozen=True, eq=False)
class _Traced:
    """A program that returns the random variables of another, after its result or alone."""

    program: Program
    has_result: bool

    def __call__(self, *args: object, **kwargs: object) -> Any:
        out, values = call_and_reap(self.program, tag=RANDOM_VARIABLE)(*args, **kwargs)
        return (out, values) if self.has_result else values


@log_prob.register
def _log_prob_of_traced(traced: _Traced) -> LogProbFunction:
    def log_density(sample: PyTree, *args: object, **kwargs: object) -> Any:
        out, values = sample if traced.has_result else (None, sample)
        return traced_log_prob(lambda key: traced.program(key, *args, **kwargs), out, values)

    return log_density


def joint_sample(f: Program) -> Program:
    """Make a program return a dict of its named random variables."""
    return _Traced(f, has_result=False)


def joint_log_prob(f: Program) -> LogProbFunction:
    """The log-density of that dict: `joint_log_prob(f)(values, *args)`.

    A value that the others fix adds 0 if it matches them, and -inf if not.
    """
    return log_prob(joint_sample(f))


def trace(f: Program) -> Program:
    """Make a program return `(out, values)`."""
    return _Traced(f, has_result=True)


def trace_log_prob(f: Program) -> LogProbFunction:
    """The log-density of both: `trace_log_prob(f)(out, values, *args)`."""
    both = log_prob(trace(f))
    return lambda obs, latents, *args, **kwargs: both((obs, latents), *args, **kwargs)


def block(f: Program, names: Names) -> Program:
    """Hide some names from the transformations outside."""
    return functools.partial(plant(f, tag=RANDOM_VARIABLE, blocklist=names), {})


def intervene(f: Program, /, **observations: PyTree) -> Program:
    """Fix random variables at values. A name that the program lacks is ignored."""
    return functools.partial(plant(f, tag=RANDOM_VARIABLE), observations)


def conditional(f: Program, names: Names) -> Program:
    """Take the values of some random variables as a program's last arguments."""
    names, planted = as_list(names), plant(f, tag=RANDOM_VARIABLE)

    def conditioned(*args: object, **kwargs: object) -> Any:
        split = len(args) - len(names)
        if split < 1:
            raise TypeError(f"Expected a key, and then a value for each of {names}.")
        return planted(dict(zip(names, args[split:], strict=True)), *args[:split], **kwargs)

    return conditioned


def graph_replace(f: Program, input_names: Names, output_names: Names) -> Program:
    """A program from some random variables to others. The rest keep their names.

    It returns one value for one output name, and a list for a list of them.
    """
    wanted, sample = as_list(output_names), joint_sample(conditional(f, input_names))

    def replaced(*args: object, **kwargs: object) -> Any:
        values = sample(*args, **kwargs)
        check_exist([(name,) for name in wanted], [path for path, _ in entries(values)])
        for name, value in values.items():
            if name not in wanted:
                sow(value, tag=RANDOM_VARIABLE, name=name)
        outputs = [values[name] for name in wanted]
        return outputs[0] if isinstance(output_names, str) else outputs

    return replaced
