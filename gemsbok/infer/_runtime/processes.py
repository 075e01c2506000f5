"""Keep the processes of a `jax.distributed` job in step.

A collective that one process skips would leave the others waiting. So whatever a process alone
can know (bad data in its shard, an error, Ctrl-C) travels in messages of one form, and any such
message pairs with whichever one the others are waiting for.
"""

import hashlib
import pickle
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from tqdm.auto import tqdm

from gemsbok._jaxpr import PyTree, is_key

T = TypeVar("T")

_HEADER = 256  # bytes: the length of a message, and all of a short one
_PATIENCE = 60  # seconds of waiting before saying so
_ADVICE = (
    "Every process must make this call, and on CPUs they must first meet within 30 s of each "
    "other. To run nuts in one process alone, pass devices=jax.local_devices()."
)


class OutOfStepError(RuntimeError):
    """Another process has failed, or is doing something else."""


@dataclass
class _Team:
    """What this process knows while all take part in one call."""

    is_interrupted: bool = False
    is_stopped: bool = False  # all have heard of a failure, so nobody waits for a message


class _Local(threading.local):
    team: _Team | None = None


_local = _Local()


def is_global(array: object) -> bool:
    """Whether other processes hold parts or copies of an array."""
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def is_together() -> bool:
    return _local.team is not None


def progress_bar(total: int | float, shown: bool, description: str | None = None) -> tqdm:
    """A bar that only the first of the processes in a call shows."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    is_hidden = not shown or (is_together() and jax.process_index() > 0)
    return tqdm(total=total, desc=description, disable=is_hidden, bar_format=layout)


@contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """A block that every process runs. An error or a Ctrl-C in one of them ends it in all."""
    if not wanted or jax.process_count() == 1 or is_together():
        yield
        return
    _local.team = team = _Team()
    try:
        with _deferring_interrupts(team):
            yield
            exchange(None, "finishing")
    except Exception as error:
        if not team.is_stopped:
            with suppress(OutOfStepError):
                _gather(("failed", False, f"{type(error).__name__}: {error}"))
        raise
    finally:
        _local.team = None


@contextmanager
def _deferring_interrupts(team: _Team) -> Iterator[None]:
    def note(*_: object) -> None:
        if team.is_interrupted:  # a second one doesn't wait for the others
            raise KeyboardInterrupt
        team.is_interrupted = True

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def exchange(value: T, doing: str) -> list[T]:
    """Every process's value, in their order. All must be `doing` the same."""
    team = _local.team or _Team()
    messages = _gather((doing, team.is_interrupted, value))
    for index, (theirs, _, text) in enumerate(messages):
        if theirs == "failed":
            _stop()
            raise OutOfStepError(f"Process {index} failed, so all stop. It raised {text}")
    for index, (theirs, _, _) in enumerate(messages):
        if theirs != messages[0][0]:
            _stop()
            raise OutOfStepError(
                f"Process 0 is {messages[0][0]}, but process {index} is {theirs}. Every process "
                "must make the same calls, in the same order and with the same options."
            )
    if any(is_interrupted for _, is_interrupted, _ in messages):
        team.is_interrupted = False
        raise KeyboardInterrupt
    return [value for _, _, value in messages]


def check_same(doing: str, parts: Mapping[str, PyTree], advice: str) -> None:
    """Refuse, in every process, to go on if any of these pytrees differs between them."""
    everyone = exchange([digest(part) for part in parts.values()], doing)
    for name, digests in zip(parts, zip(*everyone, strict=True), strict=True):
        for index in (i for i, each in enumerate(digests) if each != digests[0]):
            _stop()
            raise ValueError(f"Processes 0 and {index} have different {name}. {advice}")


def agreed(tree: PyTree, doing: str) -> PyTree:
    """Process 0's copy of the inputs to a collective, which the host may have rounded otherwise."""
    if len(set(exchange(digest(tree), doing))) == 1:
        return tree
    return exchange(None if jax.process_index() else jax.device_get(tree), doing)[0]


def slowest(seconds: float) -> float:
    return max(exchange(seconds, "timing")) if is_together() else seconds


def digest(tree: PyTree) -> bytes:
    """A short hash of the values in a pytree. Of a global array it takes only the type."""
    state = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if is_global(leaf):
            state.update(repr((leaf.shape, leaf.dtype, getattr(leaf.sharding, "spec", 0))).encode())
        elif isinstance(leaf, jax.Array) and is_key(leaf):
            state.update(digest(jax.random.key_data(leaf)))
        elif isinstance(leaf, jax.Array | np.ndarray | np.generic):
            state.update(repr((leaf.shape, leaf.dtype)).encode())
            state.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8))
        else:
            state.update(repr(leaf).encode())
    return state.digest()[:8]


def _gather(message: object) -> list[Any]:
    own = pickle.dumps(message)
    own = len(own).to_bytes(8, "little") + own
    reminder = threading.Timer(_PATIENCE, _remind, [jax.process_index()])
    reminder.daemon = True
    reminder.start()
    try:
        rows = _rows(own[:_HEADER], _HEADER)
        longest = max(8 + int.from_bytes(row[:8], "little") for row in rows)
        if longest > _HEADER:  # each width compiles, so there are only a few
            rows = _rows(own, 8 ** -(-longest.bit_length() // 3))
    except jax.errors.JaxRuntimeError as error:
        _stop()
        raise OutOfStepError(f"Another process didn't answer, or has ended. {_ADVICE}") from error
    finally:
        reminder.cancel()
    return [pickle.loads(row[8:]) for row in rows]


def _rows(own: bytes, width: int) -> list[bytes]:
    padded = np.frombuffer(own.ljust(width, b"\0"), np.uint8)
    with jax.set_mesh(None):
        return [row.tobytes() for row in process_allgather(padded)]


def _remind(index: int) -> None:
    print(f"Process {index} has waited {_PATIENCE} s for the others. {_ADVICE}", file=sys.stderr)


def _stop() -> None:
    if _local.team:
        _local.team.is_stopped = True


def fetch(tree: PyTree) -> PyTree:
    """Results as NumPy arrays, complete in every process."""

    def gathered(x: jax.Array) -> Any:
        is_split = is_global(x) and not x.is_fully_replicated
        return process_allgather(x, tiled=True) if is_split else x

    return jax.device_get(jax.tree.map(gathered, tree))
