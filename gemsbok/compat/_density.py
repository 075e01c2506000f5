"""Gemsbok's derived density, with Oryx's plates, and its variables that others may fix."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax

import gemsbok.ppl as native
from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import RANDOM_PRIMITIVES, PyTree, used_inputs
from gemsbok.compat._harvest import RANDOM_VARIABLE, Settings, run_harvest, without_variables
from gemsbok.effects import _internal as effects
from gemsbok.effects._internal import Arrays, HandlerResult, Operation, Path, Request
from gemsbok.ppl._internal import Draw, derived_log_prob, trace_program, without_names

Model = Callable[[Array], PyTree]
Values = Mapping[Any, PyTree]  # by name or by path


class _Unplate(effects.Handler[Draw]):
    """Takes the plates off the draws, and notes each one's outer axes."""

    is_relay = True
    primitives = RANDOM_PRIMITIVES

    def __init__(self) -> None:
        self.axes: set[frozenset[Hashable]] = set()

    def sees(self, operation: Operation) -> bool:
        return isinstance(operation, Draw)

    def forward(self, request: Request[Draw]) -> Arrays:
        draw, call = request.operation, request.call
        self.axes.add(frozenset(draw.plates) - {lanes.axis_name for lanes in call.lanes})
        return request.pass_on(operation=replace(draw, plates=()))

    def apply_primitive(self, request: effects.PrimitiveRequest) -> HandlerResult:
        self.axes.add(frozenset())
        return super().apply_primitive(request)


def plated_log_prob(program: Model, value: PyTree) -> Array:
    """Draws that differ in their outer plates are refused: their terms can't be told apart."""
    try:
        return derived_log_prob(program, value, may_be_fixed=True)
    except NotImplementedError:
        traced, handler = trace_program(lambda key: without_names(lambda: program(key))), _Unplate()

        def unplated(key: Array) -> Any:
            # Only the draws that the result needs are run, and so noted.
            return effects.HandlerRun(handler).call(lambda: traced.part(lambda out: out, key))

        own = derived_log_prob(unplated, value, may_be_fixed=True)
        if len(handler.axes) != 1:
            raise
        return lax.psum(own, tuple(handler.axes.pop()))


_EVERY_VARIABLE = Settings.of(RANDOM_VARIABLE, None, (), exclusive=False, reaps=True)


def traced_log_prob(model: Model, out: PyTree, values: Values) -> Array:
    """The log-density of what `trace(model)` returns. With `out=None`, of the values alone."""

    def traced(key: Array) -> Any:
        result, run = run_harvest(lambda: model(key), _EVERY_VARIABLE, {})
        return run.reaps() if out is None else (result, run.reaps())

    try:
        return plated_log_prob(traced, values if out is None else (out, values))
    except NoDensityError as refusal:
        return _with_point_masses(model, out, values, refusal)
    except NotImplementedError:
        # Scored site by site, some draws can be summed over a plate and others not.
        if out is None:
            return without_variables(native.joint_log_prob(model))(values)
        return without_variables(native.trace_log_prob(model))(out, values)


def _with_point_masses(model: Model, out: PyTree, values: Values, refusal: NoDensityError) -> Array:
    """Split off what the other variables fix: it has probability 1 if it matches, and 0 if not."""
    paths: list[Path] = []
    jax.eval_shape(lambda key: paths.extend(_run(model, key, {})[1]), jax.random.key(0))
    by_path = dict(effects.entries(values))
    if any(path not in by_path for path in paths):
        raise refusal
    given = {path: by_path[path] for path in paths}

    def is_fixed(path: Path | None) -> bool:
        others = {other: value for other, value in given.items() if other != path}
        jaxpr = jax.make_jaxpr(lambda key: _pick(model, key, others, [path]))(jax.random.key(0))
        return not used_inputs(jaxpr, [True] * len(jaxpr.out_avals))[0]

    wanted: dict[Any, Any] = given if out is None else {**given, None: out}
    fixed = [path for path in wanted if is_fixed(path)]
    free = [path for path in wanted if path not in fixed]
    if not fixed:
        raise refusal
    plants = {path: given[path] for path in free if path is not None}

    def score(part: list[Path | None], known: Values) -> Any:
        observed = [wanted[path] for path in part]
        return plated_log_prob(lambda key: _pick(model, key, known, part), observed)

    return score(free, {}) + score(fixed, plants)


def _pick(model: Model, key: Array, plants: Values, paths: Sequence[Path | None]) -> list[Array]:
    """Some variables of a run. The path None stands for the result."""
    result, found = _run(model, key, plants)
    return [result if path is None else found[path] for path in paths]


def _run(model: Model, key: Array, plants: Values) -> tuple[Any, dict[Path, PyTree]]:
    """The result and the unplanted variables, by path."""
    result, run = run_harvest(lambda: model(key), _EVERY_VARIABLE, effects.nested(plants))
    reaped = effects.entries(run.reaps())
    return result, {path: value for path, value in reaped if path in run.writes}
