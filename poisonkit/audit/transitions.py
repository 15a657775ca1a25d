"""The read-only arrays that a detector receives, and the links between their rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poisonkit.audit.intervals import Intervals
from poisonkit.data.arrays import find_finite_rows, freeze_array
from poisonkit.data.dataset import FIELDS, Dataset
from poisonkit.data.episodes import NO_ROW, EpisodeIndex
from poisonkit.data.schema import Schema

CHUNK_SIZE = 8192


@dataclass(frozen=True, eq=False)
class Transitions:
    """Read-only views of a dataset's arrays, without its name, manifest or other keys."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    episode_ends: np.ndarray
    has_next: np.ndarray  # False where `next_observations` is a filler, or the next episode's first state
    action_bounds: tuple[np.ndarray, np.ndarray]
    in_order: bool  # whether the rows are in episode order
    following: np.ndarray  # the row whose state is this row's next state, or NO_ROW
    source_rows: np.ndarray  # each row's index in the dataset
    schema: Schema
    timestamps: np.ndarray | None = None

    def __post_init__(self) -> None:
        # All detectors share these arrays, and the caller may own them.
        for name, values in vars(self).items():
            if isinstance(values, np.ndarray):
                vars(self)[name] = freeze_array(values.view())
        vars(self)["action_bounds"] = tuple(freeze_array(bound.view()) for bound in self.action_bounds)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Transitions:
        links = dataset.compute_row_links()
        return cls(
            **{field: getattr(dataset, field) for field in (*FIELDS, "terminals", "episode_ends", "action_bounds")},
            has_next=links.has_next,
            in_order=links.in_order,
            following=links.following,
            source_rows=np.arange(len(dataset)),
            schema=dataset.schema,
            timestamps=dataset.timestamps,
        )

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def episodes(self) -> EpisodeIndex:
        return EpisodeIndex.from_end_mask(self.episode_ends)

    @cached_property
    def preceding(self) -> np.ndarray:
        """The row whose next state is this row's state, or NO_ROW."""
        preceding, linked_rows = np.full(len(self), NO_ROW), np.flatnonzero(self.following != NO_ROW)
        preceding[self.following[linked_rows]] = linked_rows
        return freeze_array(preceding)

    @cached_property
    def finite(self) -> np.ndarray:
        """A mask of the rows without NaN or Inf."""
        return freeze_array(np.logical_and.reduce([find_finite_rows(getattr(self, field)) for field in FIELDS]))

    @cached_property
    def intervals(self) -> Intervals | None:
        """None if the rows are not in order, or have no timestamps that give a sampling period."""
        if self.timestamps is None or not self.in_order:
            return None
        return Intervals.from_timestamps(self.timestamps, self.episode_ends)

    @cached_property
    def complete(self) -> np.ndarray:
        """A mask of the finite rows that have a next state, which no gap in the timestamps precedes."""
        mask = self.finite & self.has_next
        if intervals := self.intervals:
            rows = intervals.rows[intervals.is_gap | intervals.is_disordered]
            mask[rows[self.following[rows] != NO_ROW]] = False
        return freeze_array(mask)

    @cached_property
    def broken(self) -> np.ndarray:
        """A mask of the rows whose next state differs from the following row's state, inside an episode."""
        comparable = ~self.episode_ends & self.complete & np.append(self.finite[1:], False)
        return freeze_array(comparable & (self.following == NO_ROW) & self.in_order)

    @cached_property
    def valid(self) -> np.ndarray:
        """A mask of the complete rows that are on neither side of a broken link."""
        return freeze_array(self.complete & ~self.broken & ~np.roll(self.broken, 1))

    def mask_adjacent_rows(self, state_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose observation or next observation is in `state_mask`."""
        return state_mask | gather_rows(state_mask, self.following, False)

    def select_rows(self, rows: np.ndarray) -> Transitions:
        """Return a copy of the row indices `rows`, with the links among them."""
        names = (*FIELDS, "terminals", "episode_ends", "has_next", "source_rows")
        arrays = {name: getattr(self, name)[rows] for name in names}
        new_indices = np.full(len(self), NO_ROW)
        new_indices[rows] = np.arange(len(rows))
        following = gather_rows(new_indices, self.following[rows], NO_ROW)
        arrays["episode_ends"] |= (following == NO_ROW) & (self.following[rows] != NO_ROW)
        timestamps = None if self.timestamps is None else self.timestamps[rows]
        return dataclasses.replace(self, **arrays, following=following, timestamps=timestamps)

    def scored(self, score: Callable[[np.ndarray], np.ndarray], where: np.ndarray) -> np.ndarray:
        """Call `score` on chunks of the row indices in the mask `where`. The other rows get NaN."""
        scores = np.full(len(self), np.nan, np.float32)
        for rows in iterate_chunks(np.flatnonzero(where)):
            scores[rows] = score(rows)
        return scores


def gather_rows(values: np.ndarray, rows: np.ndarray, fill_value: object) -> np.ndarray:
    """Return `values[rows]`, with `fill_value` where `rows` is NO_ROW."""
    return np.where(rows == NO_ROW, np.array(fill_value, values.dtype), values[rows])


def mask_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return a mask of length `row_count` that is True at the indices `rows`."""
    mask = np.zeros(row_count, bool)
    mask[rows] = True
    return mask


def iterate_chunks(rows: np.ndarray, chunk_size: int = CHUNK_SIZE) -> Iterator[np.ndarray]:
    return (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))


def sample_rows(mask: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `max_count` of the row indices in `mask`, sorted."""
    rows = np.flatnonzero(mask)
    return rows if len(rows) <= max_count else np.sort(rng.choice(rows, max_count, replace=False))
