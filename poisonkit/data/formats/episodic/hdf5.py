"""The base class of formats with one HDF5 group, or one set of numbered arrays, for each episode."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from poisonkit.data.column_map import MapConfig
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.format import EpisodicFormat
from poisonkit.data.formats.episodic.hdf5_episodes import Hdf5Episodes
from poisonkit.data.formats.episodic.store import TIMEOUTS_KEY, EpisodeStore
from poisonkit.data.formats.hdf5_access import create_hdf5, list_links, open_hdf5, read_array, write_like
from poisonkit.data.formats.hdf5_metadata import copy_attributes, has_large_attribute
from poisonkit.data.formats.signatures import has_hdf5_signature
from poisonkit.errors import PoisonkitError

DETECTION_NAME_COUNT = 1000


class EpisodicHdf5Format(EpisodicFormat):
    suffixes = (".hdf5", ".h5", ".hdf")
    pattern: re.Pattern[str]  # see `Hdf5Episodes`

    @abstractmethod
    def create_store(self, episodes: Hdf5Episodes) -> EpisodeStore:
        """Typically `episodes.create_store(default_keys)`."""

    @abstractmethod
    def update_metadata(self, copy: EpisodeCopy, source: Hdf5Episodes, target: h5py.File, path: Path) -> None:
        """Make the counts and indices in `target`, which is stored at `path`, describe its episodes."""

    def can_read(self, path: Path) -> bool:
        if not path.is_file() or not has_hdf5_signature(path):
            return False
        with open_hdf5(path) as file:
            return self.has_layout(file)

    def has_layout(self, file: h5py.File) -> bool:
        matches = map(self.pattern.fullmatch, list_links(file, DETECTION_NAME_COUNT))
        return any(match and match["key"] for match in matches)

    def is_own_output(self, path: Path, config: MapConfig) -> bool:
        with open_hdf5(path) as file:
            return TIMEOUTS_KEY in file.attrs

    @contextmanager
    def open_store(self, path: Path) -> Iterator[EpisodeStore]:
        with open_hdf5(path) as file:
            yield self.create_store(Hdf5Episodes(file, path, self.pattern, path.name))

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        with copy_episodes(copy, source_path, self.pattern, path) as (source, target):
            self.update_metadata(copy, source, target, path)
            target.attrs.update(copy.encode_records())


@contextmanager
def copy_episodes(
    copy: EpisodeCopy, source_path: Path, pattern: re.Pattern[str], path: Path
) -> Iterator[tuple[Hdf5Episodes, h5py.File]]:
    """Write the episodes of `copy` and the source's other objects, then yield both files for metadata updates."""
    with open_hdf5(source_path) as file, create_hdf5(path, file) as target:
        source = Hdf5Episodes(file, source_path, pattern, source_path.name)
        if len(source.numbers) != len(copy.source.episodes):
            raise PoisonkitError(f"{source_path} has changed since it was loaded. Load it again.")
        copy_attributes(file, target)
        for name in source.shared_names:
            _copy_object(source, name, target, name)
        for episode, number in enumerate(copy.assign_episode_numbers(source.numbers)):
            for key, name in source.names[copy.origins[episode]].items():
                if key and copy.is_dropped(key):
                    continue
                values = _get_new_values(copy, source, episode, key)
                if values is None:
                    _copy_object(source, name, target, source.rename_object(name, number))
                else:
                    write_like(file[name], target, source.rename_object(name, number), values)
        yield source, target


def _copy_object(source: Hdf5Episodes, name: str, target: h5py.File, new_name: str) -> None:
    """An array keeps its stored bytes, so images are not decoded."""
    if source.headers[name] is not None:
        h5py.h5o.copy(source.file.id, name.encode(), target.id, new_name.encode())
    elif isinstance(link := source.file.get(name, getlink=True), h5py.SoftLink):
        target[new_name] = link
    elif isinstance(item := source.file[name], h5py.Group):
        copy_attributes(item, target.create_group(new_name, track_order=has_large_attribute(item)))


def _get_new_values(copy: EpisodeCopy, source: Hdf5Episodes, episode: int, key: str) -> np.ndarray | None:
    """Return None for an object that is copied unchanged."""
    origin = copy.origins[episode]
    header = source.get_header(origin, key)
    if header is None:
        return None
    extra_rows = header.shape[0] - copy.source.episodes.lengths[origin] if header.shape else None
    if key in copy.arrays:
        values = copy.get_episode_values(key, episode)
        if extra_rows and len(values) == copy.episodes.lengths[episode]:  # keep the padding at the final state
            return np.concatenate([values, _read_rows(copy, source, episode, key, 1)[-1:]])
        return values if header.shape else values[-1]
    if copy.is_intact[episode] or extra_rows not in (0, 1):
        return None
    return _read_rows(copy, source, episode, key, extra_rows)


def _read_rows(copy: EpisodeCopy, source: Hdf5Episodes, episode: int, key: str, extra_rows: int) -> np.ndarray:
    parts = list(copy.iterate_parts(episode))
    arrays = []
    for index, (origin, steps) in enumerate(parts, 1):
        if key not in source.names[origin]:
            raise PoisonkitError(f"Episode {source.numbers[origin]} of {source.name} has no {key}. Use --format hdf5.")
        rows = slice(steps.start, steps.stop + extra_rows * (index == len(parts)))
        arrays.append(read_array(source.file[source.names[origin][key]], source.path, rows))
    return np.concatenate(arrays).view(arrays[0].dtype) if len(arrays) > 1 else arrays[0]  # keeps h5py's metadata
