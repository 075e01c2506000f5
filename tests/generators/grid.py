"""A rough law fitted to simulated draws, which can be both sampled and scored exactly.

Each number in a result has an `Axis` of slots. A slot is an atom, or a bin between two quantiles,
and a box is one slot of each axis. The law picks a box as often as the simulation did, or now and
then any box at all, and is uniform within it. Like a derived density, it scores a mass along an
axis where the value is on an atom, and a density along the others.
"""

import numpy as np

from tests.generators.simulation import Draws

_BINS = {1: 96, 2: 24, 3: 8}  # for results of that many numbers
_SHARE_OF_ANY_BOX = 0.15


def closeness(values: np.ndarray, dtype) -> np.ndarray:
    """How far rounding might take a value, generously: a program may add 100 and take it away."""
    if not np.issubdtype(dtype, np.floating):
        return np.zeros_like(values)
    return np.finfo(dtype).eps * (1000 + 30 * abs(values))


def _place(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value's index, or -1 if it is absent."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    index = np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)
    return np.where(sorted_values[index] == values, index, -1)


class Axis:
    """The slots of one number: first its atoms, then its bins."""

    def __init__(self, values: np.ndarray, moves: np.ndarray, dtype, bins: int) -> None:
        self.atoms, self.edges = np.unique(values[~moves]), np.zeros(0)
        self.is_discrete = not moves.any()
        if self.is_discrete:
            self.atoms = np.union1d(self.atoms, _near_misses(self.atoms, dtype))
        else:
            inner = np.quantile(values[moves], np.linspace(0, 1, bins + 1))
            reach = np.array([0.01, 0.03, 0.1, 0.3]) * (np.ptp(values) + 1)
            self.edges = np.unique([*(inner[0] - reach), *inner, *(inner[-1] + reach)])
        self.starts = np.append(self.atoms, self.edges[:-1])
        self.widths = np.append(np.zeros(len(self.atoms)), np.diff(self.edges))
        # Atoms this close may be one real number that was rounded in two ways.
        is_tight = np.diff(self.atoms) <= closeness(self.atoms[1:], dtype)
        self.is_crowded = np.zeros(len(self.starts), bool)
        self.is_crowded[np.flatnonzero(is_tight)] = True
        self.is_crowded[np.flatnonzero(is_tight) + 1] = True
        # "Any box" keeps off the atoms of a mixed axis, where a score could be a mass or not.
        self.first_open = 0 if self.is_discrete else len(self.atoms)

    def slots(self, values: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Each value's slot, or -1 if it has none."""
        bins = np.searchsorted(self.edges, values, "right") - 1
        in_a_bin = np.where((bins >= 0) & (bins < len(self.edges) - 1), len(self.atoms) + bins, -1)
        return np.where(moves, in_a_bin, _place(self.atoms, values))

    def describe(self, slots: np.ndarray) -> str:
        low, high = self.starts[slots].min(), (self.starts + self.widths)[slots].max()
        return f"at {low:.9g}" if low == high else f"from {low:.4g} to {high:.4g}"


def _near_misses(atoms: np.ndarray, dtype) -> np.ndarray:
    """Values that a discrete number never took, but that a faulty rule might give mass."""
    if dtype == np.bool_:
        return np.array([0.0, 1.0])
    some = atoms[np.unique(np.linspace(0, len(atoms) - 1, 8).astype(int))]
    gaps = np.diff(atoms)
    beyond = [atoms[0] - gaps[:1], atoms[-1] + gaps[-1:], some - 1, some + 1, some + 0.37]
    tried = np.concatenate([*beyond, (atoms[:-1] + gaps / 2)[:8], np.arange(-1.0, 4)])
    tried = np.unique(tried.astype(dtype).astype(float))
    distance = abs(tried[:, None] - atoms).min(1)
    return tried[distance > 10 * closeness(tried, dtype)]


class Grid:
    def __init__(self, draws: Draws) -> None:
        self.dtypes = draws.dtypes
        columns = zip(draws.values.T, draws.moves.T, self.dtypes, strict=True)
        self.axes = [Axis(*column, _BINS[len(self.dtypes)]) for column in columns]
        self.shape = [len(axis.starts) for axis in self.axes]
        self.draws = draws.rows(~draws.is_singular)
        slots = self.slots(self.draws.values, self.draws.moves)
        self.boxes, counts = np.unique(self.box(slots), return_counts=True)
        self.shares = counts / counts.sum()

    def slots(self, values: np.ndarray, moves: np.ndarray) -> np.ndarray:
        columns = zip(self.axes, values.T, moves.T, strict=True)
        return np.stack([axis.slots(*column) for axis, *column in columns], axis=1)

    def box(self, slots: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(slots.T, self.shape, mode="clip")

    def look_up(self, field: str, slots: np.ndarray) -> np.ndarray:
        """An array of each axis, read at each point's slots."""
        columns = zip(self.axes, slots.T, strict=True)
        return np.stack([getattr(axis, field)[column] for axis, column in columns], axis=1)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Values, and their slots."""
        seen = np.unravel_index(rng.choice(self.boxes, count, p=self.shares), self.shape)
        anywhere = [rng.integers(axis.first_open, len(axis.starts), count) for axis in self.axes]
        slots = np.where(rng.random(count) < _SHARE_OF_ANY_BOX, anywhere, seen).T
        within = self.look_up("widths", slots) * rng.random(slots.shape)
        return self.look_up("starts", slots) + within, slots

    def density(self, slots: np.ndarray) -> np.ndarray:
        place = _place(self.boxes, self.box(slots))
        first_open = np.array([axis.first_open for axis in self.axes])
        seen = np.where(place >= 0, self.shares[place], 0)
        anywhere = (slots >= first_open).all(1) / np.prod(self.shape - first_open)
        mass = (1 - _SHARE_OF_ANY_BOX) * seen + _SHARE_OF_ANY_BOX * anywhere
        widths = self.look_up("widths", slots)
        return np.where((slots >= 0).all(1), mass / np.where(widths > 0, widths, 1).prod(1), 0)

    def may_score_more(self, values: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Where a right score can exceed what the simulation shows.

        A crowded atom may get its neighbour's mass too. And where one number is on an atom and
        another moves, the draws may fill only part of a box. In the rest of it the right score is
        a density in both numbers, so only points with such draws on every side are safe.
        """
        moves = self.look_up("widths", slots) > 0
        is_mixed = np.array([not axis.is_discrete for axis in self.axes])
        is_partial = moves.any(1) & (is_mixed & ~moves).any(1)
        is_surrounded = np.zeros(len(values), bool)
        if is_partial.any():
            drawn_slots = self.slots(self.draws.values, self.draws.moves)
            filled = np.unique(self._fine_box(self.draws.values, drawn_slots, 0))
            sides = [0, *np.eye(len(self.axes), dtype=int), *-np.eye(len(self.axes), dtype=int)]
            around = [self._fine_box(values[is_partial], slots[is_partial], s) for s in sides]
            is_surrounded[is_partial] = np.all([_place(filled, box) >= 0 for box in around], axis=0)
        return self.look_up("is_crowded", slots).any(1) | (is_partial & ~is_surrounded)

    def _fine_box(self, values: np.ndarray, slots: np.ndarray, shift, parts: int = 6) -> np.ndarray:
        """The box in a grid whose bins are cut in parts, shifted along the axes that move."""
        starts, widths = self.look_up("starts", slots), self.look_up("widths", slots)
        part = (parts * (values - starts) / np.where(widths > 0, widths, 1)).astype(int)
        fine = parts * slots + np.where(widths > 0, part + shift, 0)
        return np.ravel_multi_index(fine.T, parts * np.array(self.shape), mode="clip")
