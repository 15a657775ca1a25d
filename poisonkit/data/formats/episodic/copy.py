"""Maps the episodes of a changed dataset to the rows of its source, and encodes its fields as the source does."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from poisonkit.data.arrays import is_representable
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.encoding import get_field_values
from poisonkit.data.formats.episodic.reader import SourceEpisodes
from poisonkit.data.formats.episodic.store import TIMEOUTS_KEY, get_flat_key
from poisonkit.data.layout import Column
from poisonkit.progress import logger


class EpisodeCopy:
    """Each episode of `dataset` becomes one episode of the copy, be it a whole source episode, a part or several."""

    def __init__(self, dataset: Dataset) -> None:
        assert dataset.layout is not None
        self.dataset, self.layout, self.episodes = dataset, dataset.layout, dataset.episodes
        self.source: SourceEpisodes = self.layout.details
        self.rows = self.layout.source_rows
        # For each row, its episode and step in the source.
        self.row_episodes, self.row_steps = self.source.episodes.locate_rows(self.rows)
        self.origins = self.row_episodes[self.episodes.starts]  # the source episode of each episode's first row

    @cached_property
    def is_intact(self) -> np.ndarray:
        """A mask of the episodes that have exactly the steps of one source episode."""
        is_moved = self.rows != self.source.episodes.starts[self.origins][self.episodes.row_episodes] + (
            self.episodes.row_steps
        )
        has_same_length = self.episodes.lengths == self.source.episodes.lengths[self.origins]
        return has_same_length & (self.episodes.sum_by_episode(is_moved) == 0)

    @property
    def has_same_episodes(self) -> bool:
        return bool(self.is_intact.all()) and np.array_equal(self.origins, np.arange(len(self.source.episodes)))

    def is_dropped(self, key: str) -> bool:
        """Whether the copy omits `key`. It never omits a field, or a group that holds one."""
        is_named = self.layout.is_dropped(key) or self.layout.is_dropped(get_flat_key(key))
        return is_named and not any(f"{field_key}/".startswith(f"{key}/") for field_key in self.arrays)

    def assign_episode_numbers(self, source_numbers: list[int]) -> list[int]:
        """Keep the numbers if the episodes are the same. Otherwise leave no gap: many loaders count upwards."""
        first = source_numbers[0]
        return source_numbers if self.has_same_episodes else list(range(first, first + len(self.episodes)))

    def iterate_parts(self, episode: int) -> Iterator[tuple[int, slice]]:
        """Yield the source episode and its steps for each run of consecutive source rows in `episode`."""
        rows = slice(self.episodes.starts[episode], self.episodes.stops[episode])
        episodes, steps = self.row_episodes[rows], self.row_steps[rows]
        starts = [0, *np.flatnonzero((np.diff(steps) != 1) | (np.diff(episodes) != 0)) + 1]
        for start, stop in zip(starts, [*starts[1:], len(steps)], strict=True):
            yield int(episodes[start]), slice(int(steps[start]), int(steps[stop - 1]) + 1)

    def find_source_rows(self, row_count: int) -> np.ndarray | None:
        """Return the rows that the copy takes from a source array of `row_count` rows, or None for all."""
        if row_count == self.layout.rows:
            return self.rows
        if row_count == self.layout.rows + len(self.source.episodes):
            state_rows = self.rows + self.row_episodes
            return self.append_final_rows(state_rows, state_rows[self.episodes.last_rows] + 1)
        return self.origins if row_count == len(self.source.episodes) else None

    def append_final_rows(self, values: np.ndarray, final_values: np.ndarray | int) -> np.ndarray:
        """Turn per-step `values` into per-state values."""
        return np.insert(values, self.episodes.stops, final_values, axis=0)

    def get_episode_values(self, key: str, episode: int) -> np.ndarray:
        """Return the part of `arrays[key]` that belongs to `episode`."""
        values, start, stop = self.arrays[key], self.episodes.starts[episode], self.episodes.stops[episode]
        if len(values) == len(self.dataset):
            return values[start:stop]
        return values[start + episode : stop + episode + 1] if len(values) > len(self.dataset) else values[[episode]]

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The new values of each key that holds a field. Only observations have rows for final states."""
        arrays: dict[str, np.ndarray] = {}
        for field, columns in self.source.columns.items():
            if (values := self._get_field(field)) is not None:
                arrays |= {column.key: self._encode_part(values, column) for column in columns}
        return arrays

    def encode_records(self) -> dict[str, str]:
        is_timeout = ~self.dataset.terminals[self.episodes.last_rows]
        timeouts = {TIMEOUTS_KEY: "".join(np.where(is_timeout, "1", "0"))}
        return self.dataset.encode_records(self.source.column_map) | timeouts

    def _get_field(self, field: str) -> np.ndarray | None:
        if field == "observations" and self.source.has_final_states:
            return join_states(self.dataset)
        if field not in self.source.stored_flags:
            return get_field_values(self.dataset, field)
        # Flags that mark no episode end, such as robomimic's `dones`, keep their values.
        is_changed = np.logical_or.reduce(
            [getattr(self.dataset, name) != flags[self.rows] for name, flags in self.source.read_flags.items()]
        )
        flags = np.where(is_changed, getattr(self.dataset, field), self.source.stored_flags[field][self.rows])
        is_per_episode = self.source.columns[field][0].shape[0] < self.layout.rows
        return flags[self.episodes.last_rows] if is_per_episode else flags

    def _encode_part(self, values: np.ndarray, column: Column) -> np.ndarray:
        column = dataclasses.replace(column, shape=(len(values), *column.shape[1:]))
        part = values.reshape(len(values), -1)[:, column.start : column.start + int(np.prod(column.shape[1:]))]
        if is_representable(part, column.dtype):
            return part.astype(column.dtype, copy=False).reshape(column.shape)
        logger.warning("%r is written as %s, because %s cannot hold its values.", column.key, part.dtype, column.dtype)
        return part.reshape(column.shape)


def join_states(dataset: Dataset) -> np.ndarray:
    """Return each episode's observations and its final one, each from the field that has the higher precision."""
    states, next_states, episodes = dataset.observations, dataset.restore_next_observations(), dataset.episodes
    if next_states.itemsize > states.itemsize:
        return np.insert(next_states, episodes.starts, states[episodes.starts], axis=0)
    return np.insert(states, episodes.stops, next_states[episodes.last_rows], axis=0)
