"""Observations, actions and rewards as one table of columns, and the transformations that may repair them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poisonkit.audit.columns import MAX_MAGNITUDE, ColumnProfiles, get_table
from poisonkit.audit.transitions import Transitions

SHORT_LAGS = (1, -1, 2, -2, 3, -3)


class Sample(NamedTuple):
    """Rows of a `Table`, in float64. A leading axis, if there is one, indexes candidate transforms."""

    values: np.ndarray  # (..., rows, columns)
    next_observations: np.ndarray


@dataclass(frozen=True, eq=False)
class Transform:
    """`repaired[t] = logged[t + lag][sources] * gains + shifts`. The arrays may have a leading axis of candidates."""

    sources: np.ndarray
    gains: np.ndarray
    shifts: np.ndarray
    lag: int = 0  # of the model's `lag_field` alone

    @classmethod
    def create_identity(cls, column_count: int, lag: int = 0) -> Transform:
        return cls(np.arange(column_count), np.ones(column_count), np.zeros(column_count), lag)

    @classmethod
    def stack_candidates(cls, candidates: Sequence[Transform]) -> Transform:
        sources, gains, shifts = zip(*((each.sources, each.gains, each.shifts) for each in candidates), strict=True)
        return cls(np.array(sources), np.array(gains), np.array(shifts))

    @property
    def moved_columns(self) -> np.ndarray:
        return np.flatnonzero(self.sources != np.arange(len(self.sources)))

    @property
    def affine_columns(self) -> np.ndarray:
        return np.flatnonzero((self.gains != 1) | (self.shifts != 0))

    @property
    def changed_columns(self) -> np.ndarray:
        return np.union1d(self.moved_columns, self.affine_columns)

    def apply_to(self, sample: Sample) -> Sample:
        """`sample` must have been gathered with `lag`."""

        def transform_values(values: np.ndarray) -> np.ndarray:
            sources, gains, shifts = (each[..., : values.shape[1]] for each in (self.sources, self.gains, self.shifts))
            return np.moveaxis(values[:, sources], 0, -2) * gains[..., None, :] + shifts[..., None, :]

        return Sample(*map(transform_values, sample))

    def append_permutation(self, columns: np.ndarray, sources: np.ndarray) -> Transform:
        order = np.arange(len(self.sources))
        order[columns] = sources
        return Transform(self.sources[order], self.gains[order], self.shifts[order])

    def append_affine(self, columns: np.ndarray, gains: np.ndarray | float, shifts: np.ndarray | float) -> Transform:
        return self.replace_affine(columns, self.gains[columns] * gains, self.shifts[columns] * gains + shifts)

    def replace_affine(self, columns: np.ndarray, gains: np.ndarray | float, shifts: np.ndarray | float) -> Transform:
        result = Transform(self.sources, self.gains.copy(), self.shifts.copy())
        result.gains[columns], result.shifts[columns] = gains, shifts
        return result


class Table:
    """The columns `field_columns` of each field, side by side, with observations first."""

    def __init__(
        self, data: Transitions, profiles: Mapping[str, ColumnProfiles], field_columns: Mapping[str, np.ndarray]
    ) -> None:
        self.data, self.field_columns = data, field_columns
        self.column_fields = np.repeat(list(field_columns), list(map(len, field_columns.values())))
        self.column_indices = np.concatenate(list(field_columns.values()))  # within each column's field
        self.profile = ColumnProfiles(
            *(
                np.concatenate([vars(profiles[field])[name][columns] for field, columns in field_columns.items()])
                for name in vars(profiles["observations"])
            )
        )
        self.observation_profile = ColumnProfiles(
            *(values[field_columns["observations"]] for values in vars(profiles["observations"]).values())
        )

    @property
    def column_count(self) -> int:
        return len(self.column_fields)

    def list_columns(self, *fields: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.column_fields, fields))

    def shift_rows(self, rows: np.ndarray, lag: int) -> np.ndarray:
        """Return the rows that are `lag` later, or the nearest ones of the same episodes."""
        episodes = self.data.episodes
        indices = episodes.row_episodes[rows]
        return (rows + lag).clip(episodes.starts[indices], episodes.last_rows[indices])

    def gather_sample(self, rows: np.ndarray, lag_field: str = "", lag: int = 0) -> Sample:
        """`lag_field` is read `lag` rows later."""
        lagged_rows = self.shift_rows(rows, lag) if lag else rows
        parts = [
            get_table(self.data, field)[lagged_rows if field == lag_field else rows][:, columns]
            for field, columns in self.field_columns.items()
        ]
        next_observations = self.data.next_observations[rows][:, self.field_columns["observations"]]
        return Sample(*map(_limit_magnitude, (np.concatenate(parts, axis=1), next_observations)))


def _limit_magnitude(values: np.ndarray) -> np.ndarray:
    return np.fmax(np.fmin(values, MAX_MAGNITUDE, dtype=float), -MAX_MAGNITUDE)  # these also replace NaN
