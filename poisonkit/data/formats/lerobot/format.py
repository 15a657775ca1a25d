"""Reads LeRobot's frames. A video has no column, and the column of an image is never read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.directory import (
    EpisodicDirectoryFormat,
    read_records,
    require_file,
    resolve_inside,
)
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.data.formats.lerobot.metadata import INFO_FILE, Metadata
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError

_INDEX_KEYS = ("episode_index", "frame_index", "index")


class LeRobotFormat(EpisodicDirectoryFormat):
    name = "lerobot"
    metadata_file = INFO_FILE

    @contextmanager
    def open_store(self, path: Path) -> Iterator[EpisodeStore]:
        from poisonkit.data.formats.episodic.arrow import read_schema

        metadata = Metadata(path)
        if not metadata.episodes:
            raise PoisonkitError(f"{path} has no episodes. Give a dataset with at least one.")
        features, lengths = metadata.info.features, np.array([entry["length"] for entry in metadata.episodes])
        stored_keys = read_schema(resolve_inside(path, metadata.format_data_path(metadata.episodes[0]))).names
        image_keys = [key for key, feature in features.items() if feature.dtype in ("image", "video")]
        columns = {
            key: Column(key, _parse_dtype(feature.dtype), (int(lengths.sum()), *feature.shape))
            for key, feature in features.items()
            if key in stored_keys and key not in (*image_keys, *_INDEX_KEYS)
        }
        missing_keys = features.keys() - {*stored_keys, *image_keys, *_INDEX_KEYS}
        keys = [*(key for key, column in columns.items() if not column.dtype.hasobject), *missing_keys]
        observations = find_keys(keys, "observation", "state")
        default_keys = {
            # `observation.state.arm` repeats a part of `observation.state`.
            "observations": [key for key in observations if key.rpartition(".")[0] not in observations],
            "actions": find_keys(keys, "action", "actions"),
            "rewards": find_keys(keys, "next.reward", "reward"),
            "terminals": find_keys(keys, "next.done", "done"),
            "timeouts": find_keys(keys, "next.truncated"),
            "timestamps": find_keys(keys, "timestamp"),
        }
        yield EpisodeStore(
            metadata.name,
            lengths,
            columns,
            partial(_read_arrays, metadata, columns),
            default_keys,
            read_records(path),
            image_keys,
            {key: f"{path / INFO_FILE} declares {key!r}, which its data files lack." for key in missing_keys},
            {key: names for key, feature in features.items() if (names := feature.list_names())},
            has_done_flag=True,
            requires_whole_episodes=bool(metadata.video_keys),
        )

    def check_dataset(self, dataset: Dataset, *, per_transition: bool) -> None:
        super().check_dataset(dataset, per_transition=per_transition)
        metadata = Metadata(self.get_source_path(dataset))
        for video_key in metadata.video_keys:
            for relative_path in {metadata.format_video_path(entry, video_key) for entry in metadata.episodes}:
                resolve_inside(metadata.directory, relative_path)

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        from poisonkit.data.formats.lerobot.writer import LeRobotWriter

        LeRobotWriter(copy, Metadata(source_path), path).write_dataset()


def _parse_dtype(name: str) -> np.dtype:
    return np.dtype(name if name.startswith(("float", "int", "uint", "bool")) else object)


def _read_arrays(metadata: Metadata, columns: dict[str, Column], keys: Sequence[str]) -> dict[str, np.ndarray]:
    from poisonkit.data.arrow import read_parquet
    from poisonkit.data.formats.episodic.arrow import concatenate_tables, convert_leaf

    entries_by_file = defaultdict(list)
    for entry in metadata.episodes:
        entries_by_file[metadata.format_data_path(entry)].append(entry)
    paths, tables = [require_file(resolve_inside(metadata.directory, name)) for name in entries_by_file], []
    for path, entries in zip(paths, entries_by_file.values(), strict=True):
        tables.append(read_parquet(path, [*keys, "episode_index"]))
        _check_episode_indices(tables[-1]["episode_index"].to_numpy(), entries, path)
    table = concatenate_tables(tables, paths)
    if np.any(np.diff(table["episode_index"].to_numpy()) < 0):
        table = table.sort_by("episode_index")  # stable
    arrays = {key: convert_leaf(table[key], f"{key!r} of {metadata.name}") for key in keys}
    for key, values in arrays.items():
        if not values.dtype.hasobject and values.size != np.prod(columns[key].shape):
            raise PoisonkitError(
                f"{metadata.name} has {values[0].size} values a row in {key!r}, but {INFO_FILE} declares the shape "
                f"{list(columns[key].shape[1:])}. Correct the metadata."
            )
    return arrays


def _check_episode_indices(indices: np.ndarray, entries: list[dict[str, int]], path: Path) -> None:
    expected = {entry["episode_index"]: entry["length"] for entry in entries}
    actual = dict(zip(*(values.tolist() for values in np.unique(indices, return_counts=True)), strict=True))
    for index in expected | actual:
        if actual.get(index, 0) != expected.get(index, 0):
            raise PoisonkitError(
                f"{path} has {actual.get(index, 0):,} rows of episode {index}, but the metadata lists "
                f"{expected.get(index, 0):,} there. Download the dataset again, or correct its metadata."
            )
