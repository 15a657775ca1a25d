"""Episode bounds and the links between rows. No other module derives them from the arrays."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poisonkit.data.arrays import find_differing_states, find_finite_rows, freeze_array, get_narrower_dtype, hash_rows

NO_ROW = -1
MIN_LINKED_FRACTION = 0.02  # with fewer links between adjacent rows, the rows are not in episode order


@dataclass(frozen=True, eq=False)
class EpisodeIndex:
    """The row range of each episode. All arrays are read-only, and have one entry per episode unless stated."""

    stops: np.ndarray  # one past each episode's last row

    @classmethod
    def from_end_mask(cls, end_mask: np.ndarray) -> EpisodeIndex:
        """`end_mask` is True at each episode's last row. The final row always ends an episode."""
        return cls(freeze_array(np.append(np.flatnonzero(end_mask[:-1]) + 1, len(end_mask))))

    def __len__(self) -> int:
        return len(self.stops)

    @cached_property
    def starts(self) -> np.ndarray:
        return freeze_array(np.append(0, self.stops[:-1]))

    @cached_property
    def last_rows(self) -> np.ndarray:
        return freeze_array(self.stops - 1)

    @cached_property
    def lengths(self) -> np.ndarray:
        return freeze_array(self.stops - self.starts)

    @cached_property
    def row_episodes(self) -> np.ndarray:
        """For each row, the index of its episode."""
        return freeze_array(np.repeat(np.arange(len(self)), self.lengths))

    @cached_property
    def row_steps(self) -> np.ndarray:
        """For each row, its zero-based step within its episode."""
        return freeze_array(np.arange(self.stops[-1]) - np.repeat(self.starts, self.lengths))

    def list_slices(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), self.stops.tolist()))

    def locate_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the episode index and the zero-based step of each of the row indices `rows`."""
        episodes = np.searchsorted(self.stops, rows, side="right")
        return episodes, rows - self.starts[episodes]

    def sum_by_episode(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, which has one entry per row, in float64."""
        return np.add.reduceat(values, self.starts, dtype=float)


@dataclass(frozen=True, eq=False)
class RowLinks:
    """Which row continues which, also in shuffled data. A non-finite state links no adjacent rows."""

    following: np.ndarray  # for each row, the row whose observation is its next observation, or NO_ROW
    has_next: np.ndarray  # False where the next observation is a filler, or the next episode's first observation
    in_order: bool  # whether the rows are in episode order

    @classmethod
    def from_arrays(
        cls,
        observations: np.ndarray,
        next_observations: np.ndarray,
        terminals: np.ndarray,
        end_mask: np.ndarray,
        has_next: np.ndarray,
    ) -> RowLinks:
        continues = ~find_breaks(observations, next_observations) & find_finite_rows(next_observations)
        continues[-1] = False
        linked = continues & ~end_mask
        in_order = bool(linked.sum() >= MIN_LINKED_FRACTION * (~end_mask).sum())
        has_next = has_next & ~(continues & end_mask)
        if in_order:
            following = np.where(linked, np.arange(1, len(linked) + 1), NO_ROW)
        else:
            following = _link_shuffled_rows(observations, next_observations, has_next & ~terminals)
        return cls(following, has_next, in_order)


def find_breaks(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """Return a mask of the rows t with `next_observations[t] != observations[t + 1]`; False for the last row."""
    return np.append(find_differing_states(next_observations[:-1], observations[1:]), False)


def _link_shuffled_rows(observations: np.ndarray, next_observations: np.ndarray, can_link: np.ndarray) -> np.ndarray:
    """Link rows through each state that occurs exactly once in each of the two arrays."""
    dtype = get_narrower_dtype(observations, next_observations)
    hashes, rows = _find_unique_rows(observations.astype(dtype, copy=False))
    next_hashes, next_rows = _find_unique_rows(next_observations.astype(dtype, copy=False))
    _, indices, next_indices = np.intersect1d(hashes, next_hashes, assume_unique=True, return_indices=True)
    following = np.full(len(observations), NO_ROW)
    following[next_rows[next_indices]] = rows[indices]
    return np.where(can_link & (following != np.arange(len(observations))), following, NO_ROW)


def _find_unique_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and the indices of the rows that occur once."""
    hashes, rows, counts = np.unique(hash_rows(values), return_index=True, return_counts=True)
    return hashes[counts == 1], rows[counts == 1]
