"""Arrays that are written a piece at a time, and read back with slices and concatenation."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import NDSlice, cut, place, within
from gemsbok._jaxpr import Value, typed_like

# Which elements of a block are meant. None stands for all.
Mask = Array | np.ndarray | None


class ElementRegion(Protocol):
    """Some elements: those of the block `frame` at which `pattern`, if there is one, is true."""

    @property
    def frame(self) -> NDSlice: ...
    @property
    def pattern(self) -> Mask: ...


class _Piece(NamedTuple):
    frame: NDSlice
    pattern: Mask
    array: Array


class Store:
    """The pieces written so far of each value. Elements that were never written read as `filler`.

    Pieces stay apart until they are read. So an inverse that splits and joins arrays compiles to
    slices and one concatenation, with no scatter into an array of zeros.
    """

    def __init__(self, filler: float) -> None:
        self.filler = filler
        self._pieces: dict[Value, list[_Piece]] = {}
        self._exact: dict[tuple[Value, NDSlice], Array] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._pieces

    def write(self, value: Value, region: ElementRegion, array: Array) -> None:
        frame, pattern = region.frame, region.pattern
        if jnp.shape(array) != frame.shape:
            array = jnp.broadcast_to(array, frame.shape)
        array = typed_like(array, value.aval)
        self._pieces.setdefault(value, []).append(_Piece(frame, pattern, array))
        self._exact.pop((value, NDSlice.whole(value.shape)), None)
        if pattern is None:
            self._exact[value, frame] = array

    def replace(self, value: Value, array: Array) -> None:
        """Forget the pieces in favour of a full array that holds them."""
        for piece in self._pieces.get(value, ()):
            self._exact.pop((value, piece.frame), None)
        full = NDSlice.whole(value.shape)
        self._pieces[value], self._exact[value, full] = [_Piece(full, None, array)], array

    def read(self, value: Value, frame: NDSlice) -> Array | None:
        """A block of the array. None if no piece touches it."""
        if (value, frame) in self._exact:
            return self._exact[value, frame]
        pieces = []
        for piece in self._pieces.get(value, ()):
            if (shared := piece.frame & frame).size:
                local = within(shared, piece.frame)
                pattern = None if piece.pattern is None else cut(piece.pattern, local)
                if isinstance(pattern, np.ndarray) and not pattern.any():
                    continue
                if isinstance(pattern, np.ndarray) and pattern.all():
                    pattern = None
                pieces.append(_Piece(within(shared, frame), pattern, cut(piece.array, local)))
        if not pieces:
            return None
        array = self._assemble(pieces, frame.shape)
        if frame.shape == value.shape:
            self._exact[value, frame] = array
        return array

    def fill(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        if jnp.issubdtype(dtype, jax.dtypes.extended):
            return jnp.zeros(shape, dtype)
        return jnp.full(shape, np.asarray(self.filler).astype(dtype))

    def _assemble(self, pieces: list[_Piece], shape: tuple[int, ...]) -> Array:
        are_blocks = all(piece.pattern is None for piece in pieces)
        if are_blocks and (tiled := self._tile(pieces, NDSlice.whole(shape))) is not None:
            return tiled
        array = None
        for frame, pattern, part in pieces:
            if pattern is None and frame.shape == shape:
                array = part
                continue
            if pattern is None or frame.shape != shape:
                covered = jnp.broadcast_to(True if pattern is None else pattern, frame.shape)
                pattern = place(typed_like(covered, jax.typeof(part)), frame, shape)
            below = self.fill((), part.dtype) if array is None else array
            array = jnp.where(pattern, place(part, frame, shape), below)
        assert array is not None
        return array

    def _tile(self, pieces: list[_Piece], frame: NDSlice) -> Array | None:
        """Join contiguous pieces by concatenation alone, if straight cuts separate them."""
        if len(pieces) == 1 and pieces[0].frame == frame:
            return pieces[0].array
        if any(span.step > 1 for piece in pieces for span in piece.frame.ranges):
            return None
        for axis, full in enumerate(frame.ranges):
            runs: list[tuple[range, list[_Piece]]] = []
            end = full.start
            for piece in sorted(pieces, key=lambda piece: piece.frame.ranges[axis].start):
                span = piece.frame.ranges[axis]
                if span.start > end:
                    runs.append((range(end, span.start), []))
                if span.start >= end:
                    runs.append((span, []))
                end = max(end, span.stop)
                runs[-1][1].append(piece)
                runs[-1] = range(runs[-1][0].start, end), runs[-1][1]
            if end < full.stop:
                runs.append((range(end, full.stop), []))
            if len(runs) > 1:
                tiles, like = [], jax.typeof(pieces[0].array)
                for span, members in runs:
                    block = NDSlice(*frame.ranges[:axis], span, *frame.ranges[axis + 1 :])
                    if not members:
                        tiles.append(typed_like(self.fill(block.shape, like.dtype), like))
                    elif (tile := self._tile(members, block)) is not None:
                        tiles.append(tile)
                return lax.concatenate(tiles, axis) if len(tiles) == len(runs) else None
        return None
