"""Turn refs into plain values, so that an analysis can follow data from inputs to outputs.

A write to a ref has no output, so whatever reads only the flow of values would miss it. Here a
jaxpr is replayed with a `_Cell` in place of each ref. A read takes the cell's value, a write
replaces it, and a loop or a branch carries the values of the cells that it writes.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from gemsbok._jaxpr import equations
from gemsbok._jaxpr.dependence import used_inputs, vary_only
from gemsbok._jaxpr.equations import Scan, ShardMap, While, bodies, run, with_consts
from gemsbok._jaxpr.interpret import interpret, rebind
from gemsbok._jaxpr.refs import indexing
from gemsbok._jaxpr.source import Location
from gemsbok._jaxpr.types import Arrays, PyTree, is_inexact, is_ref, select, zeros_of

_HOLDS_REFS: WeakKeyDictionary[Jaxpr, bool] = WeakKeyDictionary()


def holds_refs(jaxpr: ClosedJaxpr) -> bool:
    """Whether a ref is made, read or written anywhere in a jaxpr."""
    body = jaxpr.jaxpr
    if body not in _HOLDS_REFS:
        _HOLDS_REFS[body] = any(map(_uses_refs, body.eqns))
    return _HOLDS_REFS[body]


def _uses_refs(eqn: JaxprEqn) -> bool:
    atoms = (*eqn.invars, *eqn.outvars)
    return any(is_ref(atom.aval) for atom in atoms) or any(map(holds_refs, bodies(eqn.params)))


def discharged(jaxpr: ClosedJaxpr, refusal: type[Exception] = NotImplementedError) -> ClosedJaxpr:
    """The same function of the same inputs, with no ref. Without refs, the very same jaxpr.

    A ref that the jaxpr closes over is read now, and its value becomes a constant of the result.
    So call this each time that the user's function is called, before looking in any cache.

    The result writes to no ref from outside. That is harmless for a counter or a scratch array.
    But a function that changes a ref whose old value it uses is another function at each call,
    and `refusal` is raised for it.
    """
    if not holds_refs(jaxpr):
        return jaxpr
    pure = Discharged.of(jaxpr, refusal)
    pure.check_repeatable(refusal)
    values = pure.read_refs()
    return jax.make_jaxpr(lambda *args: pure(values, args)[0])(*jaxpr.in_avals)


@dataclass(frozen=True, eq=False)
class Discharged:
    """A jaxpr as a pure function, with the refs from outside it as more inputs and outputs.

    `jaxpr` takes the values of `refs`, then the arguments. It gives the results, then the last
    value of each ref that it writes. `writes` says where each of those is first written, by its
    position among `refs` and the arguments.
    """

    jaxpr: ClosedJaxpr
    refs: Sequence[Any]
    writes: Mapping[int, Location]

    @classmethod
    def of(cls, jaxpr: ClosedJaxpr, refusal: type[Exception] = NotImplementedError) -> "Discharged":
        refs = list({id(ref): ref for ref in _closed_over_refs(jaxpr)}.values())
        writes: dict[int, Location] = {}

        def pure(*inputs: jax.Array) -> list[Any]:
            values, args = inputs[: len(refs)], inputs[len(refs) :]
            cells = {id(ref): _Cell(value) for ref, value in zip(refs, values, strict=True)}
            given = [_Cell(x[...]) if is_ref(jax.typeof(x)) else x for x in args]
            out = _Replay(cells, refusal).run(jaxpr, given)
            outside: list[Any] = [*cells.values(), *given]
            for place, cell in enumerate(outside):
                if isinstance(cell, _Cell) and cell.written:
                    writes[place] = cell.written
            return [*out, *(outside[place].value for place in writes)]

        types = [jax.typeof(ref).inner_aval for ref in refs]
        return cls(jax.make_jaxpr(pure)(*types, *jaxpr.in_avals), refs, writes)

    def read_refs(self) -> list[Any]:
        return [ref[...] for ref in self.refs]

    def __call__(self, values: Arrays, args: Sequence[object]) -> tuple[list[Any], list[Any]]:
        """The results, and the last values of the refs that are written. Nothing is written."""
        out = run(self.jaxpr, *values, *args)
        count = len(out) - len(self.writes)
        return out[:count], out[count:]

    def check_repeatable(self, refusal: type[Exception]) -> None:
        """Refuse a function whose results would be changed by its own writes."""
        if not self.writes:
            return
        count = len(self.jaxpr.out_avals) - len(self.writes)
        used = used_inputs(self.jaxpr, [True] * count + [False] * len(self.writes))
        for place, location in self.writes.items():
            if used[place]:
                raise refusal(
                    f"The write at {location} changes a ref from outside the function, whose "
                    "value the function also uses, so each call would give another result. Make "
                    "the ref inside the function, or pass its value in and return the new one."
                )


def write_refs(pure: Discharged, last_values: Arrays, values: Arrays, args: Arrays) -> None:
    """Write to the refs the `last_values` that `pure(values, args)` gave inside a custom_vjp.

    A custom_vjp gives each of its results a derivative, and JAX refuses to write such a value to
    a ref that has none. So a value keeps its derivative only if the jaxpr would have given it one.
    """
    targets, inputs = [*pure.refs, *args], [*pure.jaxpr.consts, *values, *args]
    first = len(pure.jaxpr.out_avals) - len(pure.writes)
    for output, (place, value) in enumerate(zip(pure.writes, last_values, strict=True), first):
        sources = _differentiable_in(pure.jaxpr, output, inputs)
        targets[place][...] = _moving_with(value, sources)


def _differentiable_in(jaxpr: ClosedJaxpr, output: int, inputs: Arrays) -> list[Any]:
    """The tracers, among a jaxpr's constants and arguments, whose tangents reach an output."""
    places = [i for i, x in enumerate(inputs) if isinstance(x, jax.core.Tracer) and is_inexact(x)]
    if not (places and is_inexact(jaxpr.out_avals[output])):
        return []

    def result(full: Arrays) -> Any:
        count = len(jaxpr.consts)
        return run(with_consts(jaxpr, full[:count]), *full[count:])[output]

    moved, point = vary_only(result, inputs, places), [inputs[i] for i in places]
    tangent = jax.make_jaxpr(lambda *tangents: jax.linearize(moved, *point)[1](*tangents))(*point)
    return list(itertools.compress(point, used_inputs(tangent, [True])))


@jax.custom_jvp
def _moving_with(value: jax.Array, sources: list[jax.Array]) -> jax.Array:
    """The value, with a tangent only if one of the sources has one."""
    return value


@partial(_moving_with.defjvp, symbolic_zeros=True)
def _(primals: PyTree, tangents: PyTree) -> Any:
    if all(type(tangent) is SymbolicZero for tangent in tangents[1]):
        return lax.stop_gradient(primals[0]), SymbolicZero(jax.typeof(primals[0]).to_tangent_aval())
    return _moving_with(*primals), tangents[0]


def _closed_over_refs(jaxpr: ClosedJaxpr) -> list[Any]:
    pairs = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
    own = [const for var, const in pairs if is_ref(var.aval)]
    inner = (body for eqn in jaxpr.eqns for body in bodies(eqn.params) if holds_refs(body))
    return own + [ref for body in inner for ref in _closed_over_refs(body)]


@dataclass(eq=False)
class _Cell:
    """Stands for a ref, and holds its value at this point of the replay."""

    value: jax.Array
    written: Location | None = None


class _Replay:
    """One replay of a jaxpr. `outside` has the cells of the refs that it closes over, by id."""

    def __init__(self, outside: Mapping[int, _Cell], refusal: type[Exception]) -> None:
        self.outside, self.refusal = outside, refusal

    def run(self, body: ClosedJaxpr, args: Sequence[object]) -> list[Any]:
        return interpret(body, args, self.equation, lambda x: self.outside.get(id(x), x))

    def equation(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if not _uses_refs(eqn):
            return rebind(eqn, args)
        match eqn.primitive.name:
            case "new_ref":
                return [_Cell(jnp.asarray(args[0]))]
            case "empty_ref":
                return [_Cell(zeros_of(eqn.outvars[0].aval.inner_aval))]  # type: ignore[attr-defined]
            case "freeze":
                return [args[0].value]
            case "free_ref":
                return []
            case "get" | "swap" | "addupdate":
                return self.access(eqn, *args)
            case "scan":
                return self.scan(eqn, args)
            case "while":
                return self.while_loop(eqn, args)
            case "cond":
                return self.one_body(eqn, args[1:], partial(lax.switch, args[0]))
            case "remat2":
                return self.checkpoint(eqn, args)
            case "shard_map" if not self.cells_of(eqn, args):
                mapped = ShardMap.of(eqn)
                specs = mapped.in_specs, mapped.out_specs
                return mapped.wrap(lambda *xs: tuple(self.run(mapped.body, xs)), *specs)(*args)
            case "custom_jvp_call" | "custom_vjp_call" if not self.cells_of(eqn, args):
                body = discharged(equations.closed(eqn.params["call_jaxpr"]), self.refusal)
                return rebind(eqn.replace(params={**eqn.params, "call_jaxpr": body}), args)
        has_handler = eqn.primitive.name == equations.EFFECT and eqn.effects
        if has_handler or (called := equations.call_body(eqn.primitive, eqn.params)) is None:
            what = equations.effect_call(eqn.params) if has_handler else eqn.primitive.name
            raise self.refusal(
                f"A ref is used inside {what} at {Location.here()}, where its value can't be "
                "followed. Read the ref before that line, and write to it after."
            )
        return self.run(called, args)

    def cells_of(self, eqn: JaxprEqn, args: Sequence[object]) -> list[_Cell]:
        """The cells that an equation's bodies can reach, each once."""
        refs = (ref for body in bodies(eqn.params) for ref in _closed_over_refs(body))
        inner = [self.outside[id(ref)] for ref in refs]
        return list(dict.fromkeys(x for x in (*args, *inner) if isinstance(x, _Cell)))

    def access(self, eqn: JaxprEqn, cell: _Cell, *operands: jax.Array) -> list[Any]:
        name = eqn.primitive.name
        indexers = eqn.params["tree"].unflatten(operands if name == "get" else operands[1:])
        if not all(map(indexing.is_supported, indexers)):
            raise self.refusal(
                f"The ref at {Location.here()} is viewed in a way that can't be followed. "
                "Read it whole, with ref[...], and index or reshape that value."
            )
        out = [] if name == "addupdate" else [indexing.read(cell.value, indexers)]
        if name != "get":
            new = jnp.asarray(operands[0])
            cell.value = indexing.write(cell.value, indexers, new, add=name == "addupdate")
            cell.written = cell.written or Location.here()
        return out

    def written_by(self, cells: Sequence[_Cell], *trials: Callable[[], object]) -> list[_Cell]:
        """The cells that some body changes. The others need not be carried through it."""
        before, changed = _values(cells), set[_Cell]()
        for trial in trials:
            jax.make_jaxpr(trial)()
            changed |= {c for c, old in zip(cells, before, strict=True) if c.value is not old}
            _set(cells, before)
        return [cell for cell in cells if cell in changed]

    def carrying(
        self, cells: Sequence[_Cell], body: ClosedJaxpr, args: Sequence[object], values: Arrays
    ) -> tuple[list[Any], list[Any]]:
        """A body's results and the cells' last values, if the cells start with those values."""
        _set(cells, values)
        return self.run(body, args), _values(cells)

    def one_body(self, eqn: JaxprEqn, args: list[Any], call: Callable[..., PyTree]) -> list[Any]:
        """Apply an equation that runs one of its bodies once, by `call(functions, values)`.

        There is a function for each body, from the values of the cells that any body writes.
        """
        arms = list(bodies(eqn.params))
        trials = [partial(self.run, arm, args) for arm in arms]
        cells = self.written_by(self.cells_of(eqn, args), *trials)
        out, values = call([partial(self.carrying, cells, a, args) for a in arms], _values(cells))
        _set(cells, values)
        return out

    def checkpoint(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        cse, policy = eqn.params["prevent_cse"], eqn.params["policy"]
        cse = any(cse) if isinstance(cse, tuple) else cse
        wrap = partial(jax.checkpoint, prevent_cse=cse, policy=policy)
        return self.one_body(eqn, args, lambda functions, values: wrap(functions[0])(values))

    def scan(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        scan = Scan.of(eqn.params)
        consts, init, xs = scan.split_inputs(args)
        scanned = [x for x in xs if isinstance(x, _Cell)]  # each step gets one row of these

        def rows_of(arrays: Arrays) -> list[Any]:
            pairs = zip(xs, arrays, strict=True)
            return [_Cell(row) if isinstance(x, _Cell) else row for x, row in pairs]

        def trial() -> Any:
            types = [getattr(t, "inner_aval", t) for t in scan.split_inputs(scan.body.in_avals)[2]]
            return self.run(scan.body, [*consts, *init, *rows_of(list(map(zeros_of, types)))])

        cells = self.written_by(self.cells_of(eqn, consts), trial)

        def step(state: PyTree, arrays: list[jax.Array]) -> tuple[Any, Any]:
            (carry, values), rows = state, rows_of(arrays)
            out, values = self.carrying(cells, scan.body, [*consts, *carry, *rows], values)
            carry, ys = scan.split_outputs(out)
            own = [row for row in rows if isinstance(row, _Cell)]
            for cell, row in zip(scanned, own, strict=True):
                cell.written = cell.written or row.written
            return (carry, values), (ys, _values(own))

        columns = [x.value if isinstance(x, _Cell) else x for x in xs]
        (carry, values), (ys, stacked) = scan.loop(step, (init, _values(cells)), columns)
        _set([*cells, *scanned], [*values, *stacked])
        return [*carry, *ys]

    def while_loop(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        loop = While.of(eqn.params)
        for_test, for_body, init = loop.split_inputs(args)
        first_test = partial(self.run, loop.test, [*for_test, *init])
        first_step = partial(self.run, loop.body, [*for_body, *init])
        cells = self.written_by(self.cells_of(eqn, args), first_test, first_step)

        # The test may write too, so it runs at the end of each step, where its writes are kept.
        def step(state: PyTree) -> Any:
            going, carry, values = state
            new, values = self.carrying(cells, loop.body, [*for_body, *carry], values)
            if jnp.ndim(going):  # under vmap, elements that have ended keep their carry
                new = list(map(partial(select, going), new, carry))
            (going,), values = self.carrying(cells, loop.test, [*for_test, *new], values)
            return going, new, values

        (going,) = first_test()
        if jnp.ndim(going) and cells:
            raise self.refusal(
                f"The while loop at {Location.here()} writes to a ref, and under vmap its lanes "
                "end at different steps. Keep the value in the loop's carry instead."
            )
        start = going, init, _values(cells)
        _, carry, values = lax.while_loop(lambda state: jnp.any(state[0]), step, start)
        _set(cells, values)
        return carry


def _values(cells: Sequence[_Cell]) -> list[Any]:
    return [cell.value for cell in cells]


def _set(cells: Sequence[_Cell], values: Arrays) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.value = value
