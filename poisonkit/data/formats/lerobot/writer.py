"""Writes a changed copy of a LeRobot dataset, in the source's version. Import it lazily: it imports pyarrow."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from poisonkit.data.arrow import convert_to_array, is_numeric_type, read_parquet
from poisonkit.data.column_map import format_keys
from poisonkit.data.formats.episodic.arrow import update_leaves
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.directory import (
    copy_file,
    copy_other_files,
    join_inside,
    read_json,
    resolve_inside,
    write_records,
)
from poisonkit.data.formats.lerobot.metadata import EPISODES_DIRECTORY, EPISODES_FILE, INFO_FILE, Metadata
from poisonkit.data.formats.lerobot.statistics import update_statistics
from poisonkit.progress import logger

STATISTICS_FILE = "meta/stats.json"
EPISODE_STATISTICS_FILE = "meta/episodes_stats.jsonl"  # version 2.1
_LOADED_FILE = re.compile(rf"(data|{EPISODES_DIRECTORY})/.*\.parquet")  # LeRobot loads these, listed or not


class LeRobotWriter:
    def __init__(self, copy: EpisodeCopy, source: Metadata, directory: Path) -> None:
        self.copy, self.source, self.directory = copy, source, directory
        self.latest_origins = np.maximum.accumulate(copy.origins)  # differs only for repeated or moved episodes
        self.entries = [self._build_entry(episode) for episode in range(len(copy.episodes))]
        self.values: dict[str, list[np.ndarray]] = defaultdict(list)  # of each numeric column, for each episode
        self._read_file = lru_cache(1)(self._read_indexed_file)

    def write_dataset(self) -> None:
        self.directory.mkdir()
        self._write_frames()
        video_count = self._copy_videos()
        if self.source.is_version_3:
            self._write_episode_table()
        else:
            self._write_episode_lines()
        if (self.source.directory / STATISTICS_FILE).is_file():
            old = read_json(resolve_inside(self.source.directory, STATISTICS_FILE))
            self._write_json(STATISTICS_FILE, [self._update_statistics(old, slice(None))], indent=4)
        self._write_json(INFO_FILE, [self._build_info(video_count)], indent=4)
        source, entries = self.source, self.source.episodes
        replaced = {source.format_video_path(entry, key) for entry in entries for key in source.video_keys}
        replaced |= set(map(source.format_data_path, entries))
        copied = copy_other_files(
            source.directory, self.directory, lambda name: name in replaced or bool(_LOADED_FILE.fullmatch(name))
        )
        if not self.copy.has_same_episodes and (outdated := [name for name in copied if "episode" in name]):
            logger.warning("Episodes were renumbered, and %s is copied unchanged.", format_keys(outdated[:5]))
        write_records(self.directory, self.copy.encode_records())

    def _build_entry(self, episode: int) -> dict[str, Any]:
        start, stop = int(self.copy.episodes.starts[episode]), int(self.copy.episodes.stops[episode])
        entry = self.source.episodes[self.copy.origins[episode]] | {"episode_index": episode, "length": stop - start}
        if not self.source.is_version_3:
            return entry
        entry |= {"dataset_from_index": start, "dataset_to_index": stop}
        entry |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        # LeRobot concatenates the files in the order of their names, so a repeated episode cannot return to its file.
        last_file = self.source.episodes[self.latest_origins[episode]]
        return entry | {key: last_file[key] for key in ("data/chunk_index", "data/file_index")}

    def _read_indexed_file(self, relative_path: str) -> tuple[pa.Table, np.ndarray]:
        table = read_parquet(resolve_inside(self.source.directory, relative_path))
        table = table.sort_by("episode_index") if np.any(np.diff(table["episode_index"].to_numpy()) < 0) else table
        return table, table["episode_index"].to_numpy()

    def _write_frames(self) -> None:
        paths = [self.source.format_data_path(entry) for entry in self.entries]
        for relative_path, episodes in itertools.groupby(range(len(paths)), paths.__getitem__):
            path = join_inside(self.directory, relative_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            tables = [self._build_frames(episode) for episode in episodes]
            with pq.ParquetWriter(path, tables[0].schema) as writer:
                for table in tables:  # one row group for each episode, as LeRobot writes them
                    writer.write_table(table)

    def _build_frames(self, episode: int) -> pa.Table:
        copy, parts = self.copy, []
        for origin, steps in copy.iterate_parts(episode):
            entry = self.source.episodes[origin]
            table, indices = self._read_file(self.source.format_data_path(entry))
            start = np.searchsorted(indices, entry["episode_index"]) + steps.start
            parts.append(table.slice(start, steps.stop - steps.start))
        frame_indices = np.arange(copy.episodes.lengths[episode])
        arrays = {key: copy.get_episode_values(key, episode) for key in copy.arrays}
        arrays |= {
            "episode_index": np.full_like(frame_indices, episode),
            "index": frame_indices + copy.episodes.starts[episode],
        }
        if not copy.is_intact[episode]:
            arrays["frame_index"] = frame_indices
            if "timestamp" in arrays:  # as LeRobot computes them
                arrays["timestamp"] = (frame_indices / self.source.info.fps).astype(arrays["timestamp"].dtype)
        table = update_leaves(pa.concat_tables(parts), arrays, copy.is_dropped)
        for field in table.schema:
            if is_numeric_type(field.type):
                values = arrays.get(field.name)
                self.values[field.name].append(
                    convert_to_array(table[field.name], field.name) if values is None else values
                )
        return table

    def _copy_videos(self) -> int:
        """Return the number of files. A version 3 file keeps the frames of dropped episodes, unreferenced."""
        source = self.source
        old_paths = {
            source.format_video_path(entry, key): source.format_video_path(source.episodes[origin], key)
            for entry, origin in zip(self.entries, self.copy.origins, strict=True)
            for key in source.video_keys
            if not self.copy.is_dropped(key)
        }
        missing_count = 0
        for new_path, old_path in old_paths.items():
            if (path := resolve_inside(source.directory, old_path)).is_file():
                copy_file(path, join_inside(self.directory, new_path))
            else:
                missing_count += 1
        if missing_count:
            logger.warning("%s lacks %d of its video files, and so does the copy.", source.name, missing_count)
        return len(old_paths)

    def _update_statistics(self, old: dict[str, Any], episodes: slice) -> dict[str, Any]:
        """Those of images and video are kept."""
        return {
            key: update_statistics(each, np.concatenate(self.values[key][episodes])) if key in self.values else each
            for key, each in old.items()
            if not self.copy.is_dropped(key)
        }

    def _write_episode_lines(self) -> None:
        self._write_json(EPISODES_FILE, self.entries)
        if (self.source.directory / EPISODE_STATISTICS_FILE).is_file():
            old = {line["episode_index"]: line["stats"] for line in self.source.read_lines(EPISODE_STATISTICS_FILE)}
            indices = [self.source.episodes[origin]["episode_index"] for origin in self.copy.origins]
            lines = (
                {"episode_index": episode, "stats": self._update_statistics(old[index], slice(episode, episode + 1))}
                for episode, index in enumerate(indices)
                if index in old
            )
            self._write_json(EPISODE_STATISTICS_FILE, lines)

    def _write_episode_table(self) -> None:
        table = self.source.read_episode_table(with_statistics=True).take(self.copy.origins)
        rows = table.to_pylist()
        for episode, row in enumerate(rows):
            old: dict[str, dict[str, Any]] = defaultdict(dict)
            for column, value in row.items():
                if match := re.fullmatch(r"stats/(.+)/([^/]+)", column):
                    old[match[1]][match[2]] = value
            row.update(self.entries[episode])
            for key, statistics in self._update_statistics(old, slice(episode, episode + 1)).items():
                row.update({f"stats/{key}/{name}": value for name, value in statistics.items()})
        dropped = [key for key in self.source.info.features if self.copy.is_dropped(key)]
        prefixes = tuple(f"{group}/{key}/" for key in dropped for group in ("stats", "videos"))
        path = self.directory / EPISODES_DIRECTORY / "chunk-000" / "file-000.parquet"
        path.parent.mkdir(parents=True)
        schema = pa.schema([field for field in table.schema if not field.name.startswith(prefixes)])
        pq.write_table(pa.Table.from_pylist(rows, schema), path)

    def _build_info(self, video_count: int) -> dict[str, Any]:
        copy, info = self.copy, dict(self.source.document)
        info["features"] = {
            key: feature | {"dtype": copy.arrays[key].dtype.name} if _is_widened(copy, key) else feature
            for key, feature in info["features"].items()
            if not copy.is_dropped(key)
        }
        if copy.has_same_episodes and self.source.episodes[-1]["episode_index"] == len(self.entries) - 1:
            return info
        counts = {"total_episodes": len(self.entries), "total_frames": len(copy.dataset), "total_videos": video_count}
        counts["total_chunks"] = -(-len(self.entries) // self.source.info.chunks_size)
        indices = np.array([entry["episode_index"] for entry in self.source.episodes])[self.latest_origins]
        splits = {
            name: re.sub(r"[0-9]+", lambda bound: str(np.count_nonzero(indices < int(bound[0]))), str(bounds))
            for name, bounds in (info.get("splits") or {}).items()
        }
        return info | {key: value for key, value in (counts | {"splits": splits}).items() if key in info}

    def _write_json(self, relative_path: str, documents: Iterable[Any], indent: int | None = None) -> None:
        path = self.directory / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{json.dumps(document, indent=indent)}\n" for document in documents), encoding="utf-8")


def _is_widened(copy: EpisodeCopy, key: str) -> bool:
    """Whether the stored dtype of `key` cannot hold its new values."""
    columns = (column for parts in copy.source.columns.values() for column in parts)
    return any(
        column.key == key and key in copy.arrays and column.dtype != copy.arrays[key].dtype for column in columns
    )
