"""The base class of formats that store whole episodes."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np

from poisonkit.data.column_map import MapConfig
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.encoding import find_first_broken_link
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.reader import parse_episodes
from poisonkit.data.formats.episodic.store import EpisodeStore
from poisonkit.data.layout import SourceFile
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger


class EpisodicFormat(Format):
    """It writes only copies of its own sources, from which it takes everything but the transitions."""

    name: str  # in the registry
    config_type = MapConfig
    metadata_file = ""  # in a directory, the file that identifies the format

    @abstractmethod
    def open_store(self, path: Path) -> AbstractContextManager[EpisodeStore]:
        """Describe the source from its headers and metadata."""

    @abstractmethod
    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        """Store `copy.arrays`, `copy.encode_records()` and the rest of the source at `path`."""

    def read(self, path: Path, config: MapConfig) -> Dataset:
        with translate_read_errors(path), self.open_store(path) as store:
            parsed = parse_episodes(store, self.name, config.map)
        field_keys = {column.key for columns in parsed.layout.details.columns.values() for column in columns}
        file = SourceFile.from_path(path / self.metadata_file, partial(self._read_extra_keys, field_keys))
        for note in parsed.layout.notes:
            logger.info("%s: %s", store.name, note)
        dataset = Dataset.from_parsed(parsed.with_file(self.name, file), store.name)
        return _apply_action_bounds(dataset, store)

    def write(self, dataset: Dataset, path: Path, config: MapConfig) -> None:
        self.write_copy(EpisodeCopy(dataset), self.get_source_path(dataset), path)

    def is_source_of(self, dataset: Dataset) -> bool:
        return dataset.layout is not None and dataset.layout.format == self.name

    def get_source_path(self, dataset: Dataset) -> Path:
        assert dataset.layout is not None
        assert dataset.layout.file is not None
        return self._find_root(dataset.layout.file.require_unchanged_path())

    def check_dataset(self, dataset: Dataset, *, per_transition: bool) -> None:
        if reason := self.find_write_error(dataset, per_transition=per_transition):
            raise PoisonkitError(
                f'The format {self.name} cannot store {dataset.name}: {reason}. Use --format hdf5 (format="hdf5").'
            )

    def find_write_error(self, dataset: Dataset, *, per_transition: bool) -> str | None:
        """Return why a copy would lose part of `dataset`."""
        if not self.is_source_of(dataset):
            return "it writes only copies of a source in that format"
        copy = EpisodeCopy(dataset)
        columns, has_final_states = copy.source.columns, copy.source.has_final_states
        widths = (sum(np.prod(part.shape[1:]) for part in columns[field]) for field in ("observations", "actions"))
        if dataset.schema.sizes != tuple(widths):
            return "its observation or action size differs from the source's"
        for field in ("rewards", "terminals"):
            if field not in columns and getattr(dataset, field).any():
                return f"the source has no key for {field}"
        if copy.layout.requires_whole_episodes and not copy.is_intact.all():
            return f"its rows align with video frames, and episode {copy.is_intact.argmin()} is not a whole episode"
        if "next_observations" in columns or has_final_states:
            if "next_observations" not in dataset.schema.fields:
                return "it needs a next state for every row"
        elif (dataset.has_next == dataset.episode_ends).any():
            return "the source has no key for next states, so each episode's last row has none and every other has one"
        return None if "next_observations" in columns else find_link_error(dataset, per_transition=per_transition)

    def _find_root(self, file_path: Path) -> Path:
        depth = len(Path(self.metadata_file).parts)
        return file_path.parents[depth - 1] if depth else file_path

    def _read_extra_keys(
        self, field_keys: Collection[str], file_path: Path, column_keys: list[str]
    ) -> Iterator[tuple[str, np.ndarray]]:
        path = self._find_root(file_path)
        with translate_read_errors(path), self.open_store(path) as store:
            yield from store.iterate_extra_keys(field_keys)


def find_link_error(dataset: Dataset, *, per_transition: bool) -> str | None:
    """Return why a format that stores each state once would lose next states."""
    if per_transition:
        return "it keeps each state once, so --per-transition changes do not fit"
    if (row := find_first_broken_link(dataset)) is not None:
        return f"it keeps each state once, and the next state of row {row} is not the state of row {row + 1}"
    return None


def _apply_action_bounds(dataset: Dataset, store: EpisodeStore) -> Dataset:
    """Take the bounds that the source declares for every action key."""
    assert dataset.layout is not None
    spaces = [store.action_spaces.get(column.key) for column in dataset.layout.details.columns["actions"]]
    if dataset.categories or not all(isinstance(space, tuple) for space in spaces):
        return dataset
    low, high = (np.concatenate(side, dtype=float) for side in zip(*spaces, strict=True))
    if not low.shape == high.shape == dataset.actions.shape[1:] or (low > high).any():
        raise PoisonkitError(f"{store.name} states action bounds that do not fit its actions. Export it again.")
    return dataset.replace(task_declaration=dataclasses.replace(dataset.task_declaration, declared_bounds=(low, high)))
