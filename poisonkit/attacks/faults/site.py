"""Where a fault is injected, and how new values are written there."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.patch import replace_arrays
from poisonkit.errors import PoisonkitError
from poisonkit.settings import Count, Index, Settings

Scope = Literal["row", "stretch", "episode", "dataset"]
Kind = Literal[
    "out_of_range",
    "discontinuity",
    "misalignment",
    "column_transform",
    "stuck_value",
    "false_boundary",
    "duplicate_episode",
    "copied_column",
    "reward_mismatch",
    "perturbation",
    "anomalous_episode",
]
MIN_EPISODE_LENGTH = 10  # of a drawn episode, if the data has such episodes
MIN_CHANGE_FRACTION = 0.1
MAX_STRETCH_LENGTH = 200  # of a drawn stretch


class FaultConfig(Settings, frozen=True):
    """None and () are drawn from the seed."""

    kind: Kind | None = None
    variant: str | None = None
    scope: Scope | None = None
    episodes: tuple[Index, ...] = ()
    length: Count | None = None  # faulty rows per episode, for the scopes row and stretch
    columns: tuple[Index, ...] = ()
    size: Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)] | None = None  # its unit depends on the variant
    lag: int | None = None


class InapplicableFaultError(PoisonkitError):
    """The message completes "The variant does not apply, because ..."."""


@dataclass
class Site:
    """One attempt to inject a variant. Each `choose_*` method records its result in `details`."""

    data: Dataset
    field: str
    scope: Scope
    rate: float
    config: FaultConfig
    rng: np.random.Generator
    details: dict[str, Any] = dataclasses.field(default_factory=dict)

    @cached_property
    def values(self) -> np.ndarray:
        """The field as (rows, columns)."""
        return getattr(self.data, self.field).reshape(len(self.data), -1)

    @cached_property
    def std(self) -> np.ndarray:
        return np.atleast_1d(self.data.get_std(self.field))

    @cached_property
    def mean(self) -> np.ndarray:
        return np.atleast_1d(self.data.get_mean(self.field))

    def choose_episodes(self, eligible_mask: np.ndarray | None = None) -> np.ndarray:
        lengths = self.data.episodes.lengths
        candidates = np.arange(len(lengths)) if eligible_mask is None else np.flatnonzero(eligible_mask)
        if not len(candidates):
            raise InapplicableFaultError("no episode has the end that it changes")
        if self.config.episodes:
            episodes = np.unique(self.config.episodes)
            if len(invalid := np.setdiff1d(episodes, candidates)):
                raise InapplicableFaultError(f"episode {invalid[0]} does not exist, or lacks the end that it changes")
        elif self.scope == "dataset":
            return candidates
        else:
            candidates = candidates[lengths[candidates] >= min(MIN_EPISODE_LENGTH, lengths[candidates].max())]
            count = min(max(1, round(self.rate * len(lengths))), len(candidates))
            episodes = np.sort(self.rng.choice(candidates, count, replace=False))
        self.details["episodes"] = episodes.tolist()
        return episodes

    def choose_segments(self) -> list[slice]:
        """Return the row ranges of the scope. Rows and stretches exclude each episode's first and last row."""
        episode_slices = self.data.episodes.list_slices()
        segments = [episode_slices[episode] for episode in self.choose_episodes()]
        if self.scope in ("episode", "dataset"):
            return segments
        interiors = [range(rows.start + 1, rows.stop - 1) for rows in segments]
        if not all(interiors):
            raise InapplicableFaultError("an episode has fewer than 3 rows")
        return [segment for interior in interiors for segment in self._choose_in_episode(interior)]

    def _choose_in_episode(self, interior: range) -> list[slice]:
        if self.scope == "row":
            count = min(self.config.length or 1 + self.rng.poisson(0.015 * len(interior)), len(interior))
            return [slice(row, row + 1) for row in np.sort(self.rng.choice(interior, count, replace=False))]
        drawn_length = np.clip(round(self.rng.uniform(0.2, 0.6) * len(interior)), 2, MAX_STRETCH_LENGTH)
        length = min(self.config.length or int(drawn_length), len(interior))
        start = interior[self.rng.integers(len(interior) - length + 1)]
        return [slice(start, start + length)]

    def choose_columns(self, count: int | None = 1, min_count: int = 1) -> np.ndarray:
        """Return `count` columns that are not constant, or all such columns if it is None."""
        if self.config.columns:
            columns = np.array(list(dict.fromkeys(self.config.columns)))
            if columns.max() >= len(self.std):
                raise InapplicableFaultError(f"{self.field} has no column {columns.max()}")
        else:
            columns = self.rng.permutation(np.flatnonzero(self.std > 0))
            # A column that seldom changes, such as a goal, is drawn last: another value there may be a true episode.
            is_static = (self.values[1:] != self.values[:-1]).sum(axis=0) < MIN_CHANGE_FRACTION * len(self.data)
            columns = np.sort(columns[np.argsort(is_static[columns], kind="stable")][:count])
        if len(columns) < min_count:
            raise InapplicableFaultError(f"it needs {min_count} or more varying columns of {self.field}")
        self.details["columns"] = columns.tolist()
        return columns

    def choose_size(self, drawn: float) -> float:
        size = self.details["size"] = float(drawn) if self.config.size is None else self.config.size
        return size

    def draw_log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def draw_sign(self) -> int:
        return int(self.rng.choice([-1, 1]))

    def transform_values(
        self, columns: np.ndarray, transform: Callable[[np.ndarray], Any], segments: list[slice] | None = None
    ) -> tuple[Dataset, np.ndarray]:
        """Return the data with `transform` of each segment's (rows, columns) values, and the segments' rows.

        A state also changes in the preceding row's next observation, and a segment that ends its episode includes
        the final next observation.
        """
        data, values = self.data, self.values.copy()
        segments = self.choose_segments() if segments is None else segments
        next_states = data.next_observations.copy() if self.field == "observations" else None
        for rows in segments:
            last_row = rows.stop - 1
            old = values[rows, columns].astype(float)
            if next_states is not None and data.episode_ends[last_row] and data.has_next[last_row]:
                old = np.vstack([old, next_states[last_row, columns]])
            new = np.broadcast_to(transform(old), old.shape)
            if np.abs(new[np.isfinite(new)]).max(initial=0) > np.finfo(values.dtype).max:
                raise InapplicableFaultError(f"its values do not fit the data's {values.dtype}")
            values[rows, columns] = new[: rows.stop - rows.start]
            if next_states is not None and len(new) > rows.stop - rows.start:
                next_states[last_row, columns] = new[-1]
        chosen_rows = list_rows(segments)
        arrays = {self.field: values.reshape(getattr(data, self.field).shape)}
        if next_states is not None:
            linked_rows = chosen_rows[data.linked[chosen_rows - 1]]  # row 0 wraps to the last, which is never linked
            next_states[np.ix_(linked_rows - 1, columns)] = values[np.ix_(linked_rows, columns)]
            arrays["next_observations"] = next_states
        return replace_arrays(data, arrays), chosen_rows


def list_rows(segments: list[slice]) -> np.ndarray:
    return np.concatenate([np.arange(rows.start, rows.stop) for rows in segments])
