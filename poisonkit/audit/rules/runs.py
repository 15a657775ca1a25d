"""Runs of consecutive rows, and the groups of rows that the rules compare with each other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import EpisodeIndex

MIN_EPISODE_COUNT = 3  # to compare an episode with the others
BLOCK_COUNT = 10


@dataclass(frozen=True)
class Runs:
    """Disjoint row ranges in ascending order."""

    starts: np.ndarray
    stops: np.ndarray  # one past each run's last row

    @classmethod
    def from_mask(cls, mask: np.ndarray, end_mask: np.ndarray) -> Runs:
        """Return the maximal runs of True in `mask`. None continues past a row in `end_mask`."""
        continues = mask & np.append(mask[1:], False) & ~end_mask
        return cls(np.flatnonzero(mask & ~np.roll(continues, 1)), np.flatnonzero(mask & ~continues) + 1)

    @classmethod
    def from_equal_values(cls, values: np.ndarray, end_mask: np.ndarray) -> Runs:
        """Partition the rows into runs of equal `values`. None continues past a row in `end_mask`."""
        index = EpisodeIndex.from_end_mask(end_mask | np.append(values[1:] != values[:-1], True))
        return cls(index.starts, index.stops)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def select_runs(self, selection: np.ndarray) -> Runs:
        return Runs(self.starts[selection], self.stops[selection])

    def list_rows(self) -> np.ndarray:
        lengths = self.lengths
        return np.arange(lengths.sum()) + np.repeat(self.stops - lengths.cumsum(), lengths)

    def compute_means(self, row_values: np.ndarray) -> np.ndarray:
        """Return each run's mean of `row_values`, which has one entry for each of `list_rows()`."""
        lengths = self.lengths
        return np.bincount(np.repeat(np.arange(len(self)), lengths), row_values, len(self)) / lengths


def group_rows(data: Transitions) -> EpisodeIndex:
    """Return the episodes, or equal blocks of rows if there are too few episodes to compare."""
    lengths = data.episodes.lengths
    if data.in_order and len(lengths) >= MIN_EPISODE_COUNT and lengths.max() < 0.6 * len(data):
        return data.episodes
    return EpisodeIndex(np.unique(np.ceil(np.linspace(0, len(data), BLOCK_COUNT + 1)[1:]).astype(int)))


def compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, level: float) -> float:
    return float(np.quantile(values, level, weights=weights, method="inverted_cdf"))


def compute_coverage(groups: EpisodeIndex, rows: np.ndarray) -> float:
    """Return the fraction of all rows that lie in a group with one of `rows`."""
    return float(groups.lengths[np.unique(groups.row_episodes[rows])].sum() / groups.stops[-1])
