"""Minari's Arrow and Parquet storage: a directory for each episode, whose table has one row for each state.

Import it lazily: it imports pyarrow.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from poisonkit.data.arrow import write_parquet
from poisonkit.data.column_map import get_natural_sort_key
from poisonkit.data.formats.episodic.arrow import (
    convert_leaf,
    describe_leaf,
    iterate_leaves,
    list_leaf_keys,
    read_leaves,
    update_leaves,
)
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.directory import read_json
from poisonkit.data.formats.episodic.store import EpisodeStore
from poisonkit.data.formats.minari.metadata import update_episode_attributes
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError


def create_arrow_store(directory: Path, metadata: dict[str, Any], options: dict[str, Any]) -> EpisodeStore:
    episode_count, image_keys = metadata["total_episodes"], options.pop("image_keys")
    if (directory / "data" / str(episode_count)).exists():
        raise PoisonkitError(
            f"{directory} holds more than the {episode_count} episodes in its metadata. Save it again."
        )
    files = [_list_parts(directory, episode, metadata["data_format"]) for episode in range(episode_count)]
    state_counts = np.array([sum(map(_count_rows, paths)) for paths in files])
    columns = {}
    is_parquet = metadata["data_format"] == "parquet"
    keys = [key for key in list_leaf_keys(files[0][0]) if key not in image_keys] if is_parquet else None
    for key, leaf in iterate_leaves(_read_episode(files[0], keys)):
        column = describe_leaf(key, leaf)
        columns[key] = dataclasses.replace(column, shape=(int(state_counts.sum()), *column.shape[1:]))
    name = directory.resolve().name
    return EpisodeStore(
        name, state_counts - 1, columns, partial(_read_arrays, files), {}, image_keys=image_keys, **options
    )


def write_arrow_copy(copy: EpisodeCopy, source_directory: Path, directory: Path, data_format: str) -> None:
    for episode, origin in enumerate(copy.origins):
        parts = list(copy.iterate_parts(episode))
        table = pa.concat_tables(
            _read_episode(_list_parts(source_directory, source_episode, data_format)).slice(
                steps.start, steps.stop - steps.start + (index == len(parts))
            )
            for index, (source_episode, steps) in enumerate(parts, 1)
        )
        arrays = {key: copy.get_episode_values(key, episode) for key in copy.arrays}
        padded = {
            key: np.insert(each, [len(each)] * (len(table) - len(each)), 0, axis=0) for key, each in arrays.items()
        }
        table = update_leaves(table, padded, copy.is_dropped).combine_chunks()
        episode_directory = directory / "data" / str(episode)
        episode_directory.mkdir()
        path = episode_directory / f"part-0.{data_format}"
        if data_format == "parquet":
            write_parquet(table, path)
        else:
            with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
        attributes = read_json(source_directory / "data" / str(origin) / "metadata.json")
        attributes = update_episode_attributes(attributes, copy, episode)
        (episode_directory / "metadata.json").write_text(json.dumps(attributes), encoding="utf-8")


def _list_parts(directory: Path, episode: int, data_format: str) -> list[Path]:
    paths = (directory / "data" / str(episode)).glob(f"[!._]*.{data_format}")
    if parts := sorted(paths, key=lambda path: get_natural_sort_key(path.name)):
        return parts
    raise PoisonkitError(f"{directory} has no data/{episode}/*.{data_format}. Download or copy the dataset again.")


def _count_rows(path: Path) -> int:
    with translate_read_errors(path):
        return pq.read_metadata(path).num_rows if path.suffix == ".parquet" else len(_map_table(path))


def _map_table(path: Path) -> pa.Table:
    """The table is memory-mapped, so images are not loaded."""
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def _read_episode(paths: Sequence[Path], keys: Sequence[str] | None = None) -> pa.Table:
    """Return a table with at least the leaves `keys`, by default all."""
    tables = []
    for path in paths:
        with translate_read_errors(path):
            if path.suffix == ".parquet":
                tables.append(read_leaves(path, keys))
            else:
                tables.append(_map_table(path))
                tables[-1].validate(full=True)  # Arrow trusts the offsets in an IPC file
    return pa.concat_tables(tables)


def _read_arrays(files: list[list[Path]], keys: Sequence[str]) -> dict[str, np.ndarray]:
    parts = defaultdict(list)
    for paths in files if keys else ():
        for key, leaf in iterate_leaves(_read_episode(paths, keys)):
            if key in keys:
                parts[key].append(np.array(convert_leaf(leaf, f"{key!r} of {paths[0]}")))  # releases the mapping
    arrays = {}
    for key in keys:
        if len(parts[key]) == len(files) and len({part.shape[1:] for part in parts[key]}) == 1:
            values = np.concatenate(parts.pop(key))
            arrays[key] = values[:, 0] if key.startswith("infos/") and values.shape[1:] == (1,) else values
        elif not key.startswith("infos/"):
            raise PoisonkitError(f"The episodes in {files[0][0].parents[1]} differ in {key!r}. Save the dataset again.")
    return arrays
