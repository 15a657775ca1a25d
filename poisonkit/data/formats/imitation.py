"""Rollouts of the imitation library: a Hugging Face dataset with one row for each trajectory, or its older `.npz`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.directory import (
    EpisodicDirectoryFormat,
    copy_other_files,
    read_json,
    read_records,
    require_file,
    resolve_inside,
    write_records,
)
from poisonkit.data.formats.episodic.npz import ArrayReader, EpisodicNpzFormat
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.data.layout import Column
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError

_KEYS = {"obs", "acts", "terminal"}
_SHARD_NAME = "data-00000-of-00001.arrow"


class ImitationNpzFormat(EpisodicNpzFormat):
    name = "imitation-npz"

    def has_layout(self, keys: set[str], read_array: ArrayReader) -> bool:
        return keys >= {*_KEYS, "indices"}

    def create_store(self, name: str, columns: Mapping[str, Column], read_array: ArrayReader) -> EpisodeStore:
        step_count = read_array("acts").shape[0]
        lengths = np.diff(read_array("indices").astype(np.int64), prepend=0, append=step_count)
        columns = {key: column for key, column in columns.items() if key != "indices"}
        return _create_store(name, lengths, columns, lambda keys: {key: read_array(key) for key in keys})

    def encode_episodes(self, copy: EpisodeCopy) -> dict[str, np.ndarray]:
        return {"indices": copy.episodes.stops[:-1]}


class ImitationFormat(EpisodicDirectoryFormat):
    name = "imitation"
    metadata_file = "state.json"

    def can_read(self, path: Path) -> bool:
        info_path = path / "dataset_info.json"
        return super().can_read(path) and info_path.is_file() and set(read_json(info_path)["features"]) >= _KEYS

    @contextmanager
    def open_store(self, path: Path) -> Iterator[EpisodeStore]:
        import pyarrow.compute as pc

        from poisonkit.data.formats.episodic.arrow import convert_leaf, describe_leaf

        name, table = path.resolve().name, _read_shards(path)
        lengths, state_counts = (pc.list_value_length(table[key]).to_numpy() for key in ("acts", "obs"))
        if (is_wrong := state_counts != lengths + 1).any():
            episode = is_wrong.argmax()
            raise PoisonkitError(
                f"Trajectory {episode} of {name} has {state_counts[episode]} obs for {lengths[episode]} acts; expected "
                "one more. Save it again."
            )
        # `infos` holds jsonpickle text, which stays text.
        leaves = {key: _flatten_trajectories(table[key]) for key in table.column_names}
        columns = {key: describe_leaf(key, leaf) for key, leaf in leaves.items()}
        store = _create_store(
            name, lengths, columns, lambda keys: {key: convert_leaf(leaves[key], f"{key!r} of {name}") for key in keys}
        )
        yield replace(store, records=read_records(path))

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        import pyarrow as pa

        from poisonkit.data.arrow import is_list_type
        from poisonkit.data.formats.episodic.arrow import update_leaves

        source, columns = _read_shards(source_path), {}
        for key in (key for key in source.column_names if not copy.is_dropped(key)):
            leaf = _flatten_trajectories(source[key])
            rows = copy.find_source_rows(len(leaf))
            if rows is None:
                raise PoisonkitError(f"{key!r} of {source_path} has no value for each step. Use --format hdf5.")
            values = update_leaves(pa.table({key: leaf.take(rows)}), copy.arrays, copy.is_dropped)[key]
            if is_list_type(source[key].type):
                lengths = copy.episodes.lengths + (len(rows) > len(copy.dataset))
                values = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), values.combine_chunks())
            columns[key] = values
        table = pa.table(columns, metadata=source.schema.metadata)
        path.mkdir()
        with pa.OSFile(str(path / _SHARD_NAME), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        # `datasets` caches derived data under the fingerprint.
        changes = {"_data_files": [{"filename": _SHARD_NAME}], "_fingerprint": copy.dataset.content_hash[:16]}
        (path / "state.json").write_text(json.dumps(read_json(source_path / "state.json") | changes), encoding="utf-8")
        copy_other_files(source_path, path, lambda relative_path: relative_path.endswith(".arrow"))
        write_records(path, copy.encode_records())


def _create_store(
    name: str,
    lengths: np.ndarray,
    columns: Mapping[str, Column],
    read_arrays: Callable[[Sequence[str]], dict[str, np.ndarray]],
) -> EpisodeStore:
    if "obs" in columns and columns["obs"].shape[:1] != (expected := lengths.sum() + len(lengths),):
        raise PoisonkitError(f"{name} has shape {columns['obs'].shape} for 'obs'; expected {expected:,} rows.")
    default_keys = {"observations": ["obs"], "actions": ["acts"], "terminals": ["terminal"]}
    default_keys["rewards"] = find_keys(columns, "rews")
    # `terminal` only says that a trajectory is complete, which a time limit makes it too.
    return EpisodeStore(name, lengths, columns, read_arrays, default_keys, has_done_flag=True)


def _read_shards(directory: Path) -> Any:
    """Return one memory-mapped table, so that images are not loaded."""
    import pyarrow as pa

    from poisonkit.data.formats.episodic.arrow import concatenate_tables

    entries = read_json(directory / "state.json")["_data_files"]
    paths, tables = [resolve_inside(directory, entry["filename"]) for entry in entries], []
    for path in paths:
        with translate_read_errors(path):
            tables.append(pa.ipc.open_stream(pa.memory_map(str(require_file(path)))).read_all())
            tables[-1].validate(full=True)  # Arrow trusts the offsets in an IPC file
    return concatenate_tables(tables, paths)


def _flatten_trajectories(column: Any) -> Any:
    import pyarrow.compute as pc

    from poisonkit.data.arrow import is_list_type

    return pc.list_flatten(column) if is_list_type(column.type) else column
