"""The registry entry for Minari directories."""

import json
import re
from contextlib import AbstractContextManager
from pathlib import Path

from poisonkit.data.column_map import MapConfig
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.format import EpisodicFormat, find_link_error
from poisonkit.data.formats.episodic.hdf5 import copy_episodes
from poisonkit.data.formats.episodic.store import EpisodeStore
from poisonkit.data.formats.minari.metadata import update_episode_attributes, write_metadata
from poisonkit.data.formats.minari.reader import HDF5_PATTERN, apply_metadata, open_minari_store
from poisonkit.data.formats.minari.storage import (
    HDF5_FILE,
    METADATA_FILE,
    MINARI_ID,
    get_metadata_path,
    get_minari_root,
    read_metadata,
)
from poisonkit.data.formats.minari.writer import write_minari
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.records import RECORD_KEYS
from poisonkit.errors import PoisonkitError
from poisonkit.settings import Settings

_OWN_ENTRY = re.compile(r"data(/main_data\.hdf5|(/[0-9]+)?(/metadata\.json|/part-0\.(arrow|parquet))?)")


class MinariFormat(EpisodicFormat):
    """Unlike other episodic formats, it also writes a dataset from any other source."""

    name = "minari"
    metadata_file = METADATA_FILE
    is_directory = True
    verify_after_write = False
    default_suffix = "-v0"

    def open_store(self, path: Path) -> AbstractContextManager[EpisodeStore]:
        return open_minari_store(path)

    def read(self, path: Path, config: MapConfig) -> Dataset:
        """`path` may also be the dataset's `data` directory, or the HDF5 file in that."""
        directory = _find_dataset_directory(path)
        dataset = super().read(directory, config)
        with translate_read_errors(get_metadata_path(directory)):
            return apply_metadata(dataset, read_metadata(directory)).replace(path=directory)

    def write(self, dataset: Dataset, path: Path, config: MapConfig) -> None:
        if self.is_source_of(dataset):
            super().write(dataset, path, config)
        else:
            write_minari(dataset, path)

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        metadata = read_metadata(source_path)
        (path / "data").mkdir(parents=True)
        if metadata["data_format"] == "hdf5":
            with copy_episodes(copy, source_path / HDF5_FILE, HDF5_PATTERN, path / HDF5_FILE) as (_, target):
                for episode in range(len(copy.episodes)):
                    attributes = target[f"episode_{episode}"].attrs
                    updated = update_episode_attributes(dict.fromkeys(attributes), copy, episode)
                    for key in set(attributes).difference(updated):
                        del attributes[key]
                    attributes.update({key: value for key, value in updated.items() if value is not None})
        else:
            from poisonkit.data.formats.minari.arrow import write_arrow_copy

            write_arrow_copy(copy, source_path, path, metadata["data_format"])
        write_metadata(copy.dataset, metadata, copy.source.column_map, path)

    def is_output_name(self, path: Path) -> bool:
        return MINARI_ID.fullmatch(path.name) is not None

    def can_read(self, path: Path) -> bool:
        directory = _find_dataset_directory(path)
        is_candidate = path.is_dir() or (path.name == "main_data.hdf5" and directory != path.parent)
        return is_candidate and any((directory / name).is_file() for name in (METADATA_FILE, HDF5_FILE))

    def is_own_output(self, path: Path, config: Settings) -> bool:
        return _has_own_metadata(path)

    def check_output_path(self, path: Path) -> None:
        if not self.is_output_name(path):
            raise PoisonkitError(
                f"{path.name!r} is not a Minari name. Name the output directory NAME-vK, like poisoned-v0."
            )
        if not path.exists():
            return
        if not _has_own_metadata(path):
            problem = "is not a Minari dataset that poisonkit wrote"
        else:
            entries = (entry.relative_to(path).as_posix() for entry in path.rglob("*"))
            foreign_entry = next((entry for entry in entries if not _OWN_ENTRY.fullmatch(entry)), None)
            if foreign_entry is None:
                return
            problem = f"holds {foreign_entry!r}, which poisonkit did not write"
        raise PoisonkitError(f"{path} exists and {problem}, so it is never replaced. Choose another output path.")

    def find_write_error(self, dataset: Dataset, *, per_transition: bool) -> str | None:
        if self.is_source_of(dataset):
            return super().find_write_error(dataset, per_transition=per_transition)
        if "next_observations" not in dataset.schema.fields:
            return "it needs the state after each episode's last step, which the source lacks"
        return find_link_error(dataset, per_transition=per_transition)

    def record_final_path(self, path: Path, final_path: Path) -> None:
        """Minari finds a dataset by its id, which is its path relative to Minari's root."""
        directory, root = final_path.resolve(), get_minari_root().resolve()
        relative_path = directory.relative_to(root).as_posix() if directory.is_relative_to(root) else ""
        dataset_id = relative_path if MINARI_ID.fullmatch(relative_path) else directory.name
        metadata = json.loads(get_metadata_path(path).read_bytes()) | {"dataset_id": dataset_id}
        get_metadata_path(path).write_text(json.dumps(metadata), encoding="utf-8")


def _find_dataset_directory(path: Path) -> Path:
    directory = path if path.is_dir() else path.parent
    is_data_directory = (directory / "metadata.json").is_file() and directory.resolve().name == "data"
    return directory.resolve().parent if is_data_directory else directory


def _has_own_metadata(directory: Path) -> bool:
    try:
        return any(key in json.loads(get_metadata_path(directory).read_bytes()) for key in RECORD_KEYS)
    except (OSError, ValueError, TypeError, RecursionError):
        return False
