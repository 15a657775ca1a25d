"""The arrays of a dataset, and what follows from them alone."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from poisonkit.data.arrays import freeze_array, hash_values
from poisonkit.data.episodes import EpisodeIndex, RowLinks, find_breaks
from poisonkit.data.rounding import compute_mean_and_std
from poisonkit.data.schema import FIELDS, FLAG_FIELDS

ARRAY_FIELDS = (*FIELDS, *FLAG_FIELDS, "has_next")
HASHED_FIELDS = (*FIELDS, "terminals", "has_next")


@dataclass(frozen=True, eq=False, repr=False)
class TransitionArrays:
    """Transitions in the order of their source. The arrays are read-only, and a writable argument is copied.

    Values keep the source's float dtype. A row that ends an episode has `terminals` or `timeouts` set.
    """

    observations: np.ndarray  # (rows, observation size)
    actions: np.ndarray  # (rows, action size)
    rewards: np.ndarray  # (rows,)
    next_observations: np.ndarray  # (rows, observation size)
    terminals: np.ndarray  # (rows,) bool
    timeouts: np.ndarray  # (rows,) bool
    has_next: np.ndarray  # (rows,) bool: False where the source has no next observation, and the observation fills in
    # (rows without `has_next`, observation size): the NaN or Inf that the source stores after a terminal, for copies
    terminal_placeholders: np.ndarray | None = None
    timestamps: np.ndarray | None = None  # (rows,) float64, in seconds. They are not part of `content_hash`.

    def __post_init__(self) -> None:
        # `content_hash` is cached, so no caller may keep a writable reference.
        for field in ARRAY_FIELDS:
            if (values := getattr(self, field)).flags.writeable:
                vars(self)[field] = freeze_array(values.copy())
        if self.timestamps is not None and self.timestamps.flags.writeable:
            vars(self)["timestamps"] = freeze_array(self.timestamps.astype(float))

    def __len__(self) -> int:
        return len(self.rewards)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {field: freeze_array(state[field]) for field in ARRAY_FIELDS})

    def replace(self, **changes: Any) -> Self:
        changed = dataclasses.replace(self, **changes)
        if changes.keys().isdisjoint(HASHED_FIELDS) and "content_hash" in vars(self):
            vars(changed)["content_hash"] = self.content_hash
        return changed

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the rows at the indices `rows`, which may repeat. An episode that is cut ends there with a timeout."""
        arrays = {field: getattr(self, field)[rows] for field in ARRAY_FIELDS}
        cuts = (np.append(rows[1:], len(self)) != rows + 1) & ~arrays["terminals"]
        arrays["timeouts"] |= cuts
        if not self.stores_next_observations:  # only the dropped row held the next observation
            arrays["has_next"] &= ~cuts
            arrays["next_observations"][cuts] = arrays["observations"][cuts]
        placeholders = self.terminal_placeholders
        if placeholders is not None:
            placeholders = placeholders[(np.cumsum(~self.has_next) - 1)[rows[~self.has_next[rows]]]]
        return self.replace(
            **{field: freeze_array(values) for field, values in arrays.items()},
            terminal_placeholders=placeholders,
            timestamps=None if self.timestamps is None else self.timestamps[rows],
        )

    @property
    def stores_next_observations(self) -> bool:
        """False if the next observations were rebuilt from the following rows."""
        return self.terminal_placeholders is not None or bool(self.has_next.all())

    def restore_next_observations(self) -> np.ndarray:
        """Return `next_observations` as a copy stores them: with the source's placeholders instead of fillers."""
        if self.terminal_placeholders is None:
            return self.next_observations
        next_observations = self.next_observations.copy()
        next_observations[~self.has_next] = self.terminal_placeholders
        return next_observations

    @cached_property
    def episode_ends(self) -> np.ndarray:
        """A mask of each episode's last row."""
        end_mask = self.terminals | self.timeouts
        end_mask[-1] = True
        return freeze_array(end_mask)

    @cached_property
    def episodes(self) -> EpisodeIndex:
        return EpisodeIndex.from_end_mask(self.episode_ends)

    @cached_property
    def episode_returns(self) -> np.ndarray:
        return self.episodes.sum_by_episode(self.rewards)

    @cached_property
    def linked(self) -> np.ndarray:
        """A mask of the rows whose next observation is the following row's observation, within one episode."""
        return ~find_breaks(self.observations, self.next_observations) & ~self.episode_ends

    def compute_row_links(self) -> RowLinks:
        states = self.observations, self.next_observations
        return RowLinks.from_arrays(*states, self.terminals, self.episode_ends, self.has_next)

    @property
    def learnable(self) -> np.ndarray:
        """A mask of the rows with a TD target: those that are terminal or have a next observation."""
        return self.has_next | self.terminals

    @cached_property
    def content_hash(self) -> str:
        """The SHA-256 of the transitions' values, independent of key names, dtypes and file format.

        It omits `timeouts`, which change no transition and are inferred for some files.
        """
        parts = [hash_values(values) for values in (self.observations, self.actions, self.rewards, self.terminals)]
        parts += [hash_values(self.has_next), hash_values(self.next_observations, self.has_next)]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def get_mean(self, field: str) -> np.ndarray:
        """Return the mean of each column in float64. `next_observations` gives that of `observations`."""
        return self._get_moments(field)[0]

    def get_std(self, field: str) -> np.ndarray:
        """Return the standard deviation, with the conventions of the mean; exactly 0 for a constant column."""
        return self._get_moments(field)[1]

    @cached_property
    def _moments(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {}

    def _get_moments(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        field = field.removeprefix("next_")
        if field not in self._moments:
            self._moments[field] = compute_mean_and_std(getattr(self, field))
        return self._moments[field]
