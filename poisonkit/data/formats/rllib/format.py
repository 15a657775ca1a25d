"""RLlib's offline data: Parquet files with one row for each step, or for each packed chunk of an episode."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from poisonkit.data.column_map import MapConfig, get_natural_sort_key
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.directory import EpisodicDirectoryFormat, list_files, read_records, write_records
from poisonkit.data.formats.episodic.format import EpisodicFormat
from poisonkit.data.formats.episodic.store import COPY_RECORD_KEYS, TIMEOUTS_KEY, EpisodeStore
from poisonkit.data.formats.signatures import read_first_bytes

MAX_DETECTION_FILES = 100
ROWS_PER_FILE = 1_000_000


class RllibFormat(EpisodicDirectoryFormat):
    name = "rllib"

    def can_read(self, path: Path) -> bool:
        first_path = next(_iterate_parquet_files(path, MAX_DETECTION_FILES), None) if path.is_dir() else None
        return first_path is not None and _has_rllib_columns(first_path)

    @contextmanager
    def open_store(self, path: Path) -> Iterator[EpisodeStore]:
        yield _open_recording(path, with_images=False).create_store(path.resolve().name, read_records(path))

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        from poisonkit.data.arrow import write_parquet

        table = _open_recording(source_path, with_images=True).build_copy(copy)
        path.mkdir()
        for index, start in enumerate(range(0, len(table), ROWS_PER_FILE)):
            write_parquet(table.slice(start, ROWS_PER_FILE), path / f"part-{index:05d}.parquet")
        write_records(path, copy.encode_records())


class RllibFileFormat(EpisodicFormat):
    name = "rllib-file"
    suffixes = (".parquet",)

    def can_read(self, path: Path) -> bool:
        return path.is_file() and _has_rllib_columns(path)

    def is_own_output(self, path: Path, config: MapConfig) -> bool:
        return TIMEOUTS_KEY in _read_file_records(path)

    @contextmanager
    def open_store(self, path: Path) -> Iterator[EpisodeStore]:
        yield _open_recording(path, with_images=False).create_store(path.name, _read_file_records(path))

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        from poisonkit.data.arrow import write_parquet

        table = _open_recording(source_path, with_images=True).build_copy(copy)
        metadata = {key.decode(): value for key, value in (table.schema.metadata or {}).items()}
        metadata = {key: value for key, value in metadata.items() if key not in COPY_RECORD_KEYS}
        write_parquet(table.replace_schema_metadata(metadata | copy.encode_records()), path)


def _iterate_parquet_files(directory: Path, max_file_count: int | None = None) -> Iterator[Path]:
    names = itertools.islice(list_files(directory, include_hidden=False), max_file_count)
    return (directory / name for name in names if name.endswith(".parquet") and Path(name).name[0] not in "._")


def _has_rllib_columns(path: Path) -> bool:
    if not read_first_bytes(path).startswith(b"PAR1"):
        return False
    from poisonkit.data.formats.episodic.arrow import read_schema

    names = set(read_schema(path).names)
    return names == {"item"} or names >= {"eps_id", "obs", "actions", "new_obs"}


def _read_file_records(path: Path) -> dict[str, str]:
    from poisonkit.data.formats.episodic.arrow import read_schema

    metadata = read_schema(path).metadata or {}
    return {key: metadata[key.encode()].decode() for key in COPY_RECORD_KEYS if key.encode() in metadata}


def _open_recording(path: Path, *, with_images: bool) -> Any:
    from poisonkit.data.formats.episodic.arrow import concatenate_tables, find_image_keys, list_leaf_keys, read_leaves
    from poisonkit.data.formats.rllib.packed import PackedRecording
    from poisonkit.data.formats.rllib.steps import StepRecording

    paths = list(_iterate_parquet_files(path)) if path.is_dir() else [path]
    paths.sort(key=lambda each: get_natural_sort_key(str(each)))
    image_keys = [] if with_images else find_image_keys(paths[0])
    keys = [key for key in list_leaf_keys(paths[0]) if key not in image_keys] if image_keys else None
    table = concatenate_tables([read_leaves(each, keys) for each in paths], paths)
    if table.column_names == ["item"]:
        return PackedRecording(table, str(path))
    return StepRecording(table, str(path), image_keys)
