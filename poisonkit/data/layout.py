"""The keys, dtypes and shapes in which a source stores its data, so that a copy can use the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.episode_keys import is_named_like_boundaries, update_boundaries
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

# The zip comment or HDF5 root comment of every flat output. Loaders that list keys do not see it.
WRITER_COMMENT = b"Written by poisonkit."

# Takes a file and the keys of its transitions, and yields its other keys with their values.
ExtraKeyReader = Callable[[Path, list[str]], Iterator[tuple[str, np.ndarray]]]


@dataclass(frozen=True)
class Column:
    """One array of a source, as its header describes it."""

    key: str
    dtype: np.dtype
    shape: tuple[int, ...]
    compressed: bool = False
    start: int = 0  # the index of its first column in its field, if several arrays hold that field


@dataclass(frozen=True, eq=False)
class Layout:
    format: str  # the name of the format that reads `file`, or "arrays"
    rows: int  # in the source
    # By field, or "ends" for a flag that is set at both terminals and timeouts. Further arrays of one field are
    # under "FIELD:1", "FIELD:2" and so on.
    columns: dict[str, Column] = field(default_factory=dict)
    # Of the compressed columns as read. One that is unchanged is copied instead of being compressed again.
    digests: dict[str, bytes] = field(default_factory=dict)
    inferred_timeouts: np.ndarray | None = None  # row indices, if the source has no flag for them
    kept: np.ndarray | None = None  # each row's index in the source, once rows are dropped, repeated or reordered
    extra_arrays: dict[str, Any] = field(default_factory=dict)  # extra keys of arrays given in memory
    # Extra keys of a file stay on disk until a copy is written. None if the copy needs nothing from there.
    file: SourceFile | None = None
    source_episode_ends: np.ndarray | None = None  # (source rows,) bool, once rows have been dropped
    dropped_keys: tuple[str, ...] = ()  # extra keys, or groups of them, that a copy omits
    column_map: dict[str, tuple[str, ...]] = field(default_factory=dict)  # which a copy records, to find `columns`
    timestamp_key: str | None = None  # the extra key that holds the dataset's timestamps
    has_episode_ends: bool = False  # whether ids or the source's structure mark every episode end, whatever the flags
    requires_whole_episodes: bool = False  # rows align with other data, such as video, so only episodes may be dropped
    details: Any = None  # what `format` needs to write a copy; picklable
    notes: tuple[str, ...] = ()  # sentences about what the reader inferred
    source_keys: dict[str, list[str]] | None = None  # the source's keys by field, if they are not those of `columns`
    ignored_keys: tuple[str, ...] = ()  # keys of the source that are not read
    episode_names: tuple[str, ...] = ()  # the file name or id of each episode of the source, if it is a table

    def take_rows(self, rows: np.ndarray, episode_ends: np.ndarray) -> Layout:
        """Return the layout of the row indices `rows` of data with `episode_ends`."""
        if self.kept is None:
            return replace(self, kept=rows, source_episode_ends=episode_ends)
        return replace(self, kept=self.kept[rows])

    @property
    def source_rows(self) -> np.ndarray:
        """Each row's index in the source as it was read. Indices may be missing, repeated or out of order."""
        return np.arange(self.rows) if self.kept is None else self.kept

    @property
    def missing_flags(self) -> set[str]:
        """Those of `terminals` and `timeouts` that the source does not store."""
        has_terminals = not self.columns or "terminals" in self.columns or {"ends", "timeouts"} <= self.columns.keys()
        is_stored = {"terminals": has_terminals, "timeouts": self.inferred_timeouts is None}
        return {flag for flag in is_stored if not is_stored[flag]}

    def is_dropped(self, key: str) -> bool:
        """`next_infos/KEY` is dropped with `infos/KEY`, whose values it holds one row earlier."""
        names = {key, key.replace("next_infos/", "infos/", 1)}
        return any(f"{name}/".startswith(f"{dropped}/") for name in names for dropped in self.dropped_keys)

    @property
    def kept_row_count(self) -> int:
        return self.rows if self.kept is None else len(self.kept)

    def is_outdated(self, key: str, shape: tuple[int, ...] | None) -> bool:
        """Whether an extra key may no longer describe the data, because rows were dropped."""
        if self.source_episode_ends is None or not shape:
            return False
        is_per_episode = shape[0] == self.source_episode_ends.sum() and not key.startswith("metadata/")
        return is_per_row(key, shape, self.rows) or is_per_episode or is_named_like_boundaries(key)

    def update_extra_key(self, key: str, values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
        """Return the values of an outdated key for the remaining rows, which have `episode_ends`."""
        assert self.source_episode_ends is not None
        rebuilt = update_boundaries(key, values, self.source_episode_ends, episode_ends)
        if rebuilt is not None:
            return rebuilt
        if is_per_row(key, values.shape, self.rows):
            return values[self.kept]
        logger.warning("Rows were dropped, and %r is copied unchanged: it may describe the source's episodes.", key)
        return values


def is_per_row(key: str, shape: tuple[int, ...] | None, rows: int) -> bool:
    # D4RL keeps policy weights under metadata/, and their first axis can equal the number of rows.
    return (shape or ())[:1] == (rows,) and not key.startswith("metadata/")


@dataclass(frozen=True)
class SourceFile:
    """A file whose extra keys stay on disk until a copy is written."""

    path: Path
    size: int
    modified_ns: int
    read_extra_keys: ExtraKeyReader

    @classmethod
    def from_path(cls, path: Path, read_extra_keys: ExtraKeyReader) -> SourceFile:
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, read_extra_keys)

    def is_unchanged(self) -> bool:
        return self.path.exists() and self == SourceFile.from_path(self.path, self.read_extra_keys)

    def require_unchanged_path(self) -> Path:
        if not self.is_unchanged():
            raise PoisonkitError(
                f"{self.path} has changed or was deleted since it was loaded, so its extra keys cannot be copied. "
                "Load it again."
            )
        return self.path
