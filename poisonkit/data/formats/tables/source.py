"""What a dataset remembers of the table that it was read from."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from poisonkit.data.arrow import convert_to_array, is_numeric_type
from poisonkit.data.formats.tables.cells import is_text_type
from poisonkit.data.formats.tables.columns import FieldColumns
from poisonkit.data.formats.tables.config import TextConfig
from poisonkit.data.formats.tables.stored import StoredTable, read_files, wrap_table
from poisonkit.data.layout import SourceFile
from poisonkit.errors import PoisonkitError

EXTRA_KEY_PREFIX = "infos/"


@dataclass(frozen=True, eq=False)
class TableSource:
    """What a copy needs to know about the table that a dataset was read from: its `Layout.details`."""

    name: str
    columns: FieldColumns
    rows: np.ndarray | None  # the table row of each transition; None if they are the same
    final_rows: np.ndarray | None  # the table row that holds each transition's next observation, if no column does
    ends: np.ndarray | None  # a mask of the transitions that ids, files or a step counter mark as last
    flagged: np.ndarray  # a mask of the transitions at which a flag is set
    has_episode_files: bool
    files: Sequence[SourceFile] = ()
    config: TextConfig = dataclasses.field(default_factory=TextConfig)
    frame: pa.Table | None = None  # if the source is in memory

    def read_table(self, as_text: bool = False) -> StoredTable:
        if self.frame is not None:
            return wrap_table(self.frame, self.name)
        return read_files([file.require_unchanged_path() for file in self.files], self.name, self.config, as_text)

    def read_extra_keys(self, *_: Any) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the episode ids and the columns that belong to no field, as `infos/NAME`."""
        table = self.read_table().table
        used = {key for field, keys in self.columns.items() if field != "episode_ids" for key in keys}
        for key in table.column_names:
            if key not in used:
                values = _convert_extra_column(table[key])
                yield EXTRA_KEY_PREFIX + key, values if self.rows is None else values[self.rows]


def list_episode_names(stored: StoredTable, source: TableSource, starts: np.ndarray) -> tuple[str, ...]:
    """Return the file name or the id of each episode, from its first transition in `starts`.

    The result is empty if the table has neither, or if the ids equal the episode indices.
    """
    rows = starts if source.rows is None else source.rows[starts]
    if source.has_episode_files:
        return tuple(stored.paths[index].name for index in stored.get_file_indices()[rows])
    ids = {key: stored.table[key].take(rows).to_pylist() for key in source.columns.get("episode_ids", ())}
    if list(ids.values()) == [list(range(len(rows)))]:
        return ()
    return tuple(map(" ".join, zip(*([f"{key}={value}" for value in ids[key]] for key in ids), strict=True)))


def _convert_extra_column(column: pa.ChunkedArray) -> np.ndarray:
    if is_text_type(column.type):
        return column.cast(pa.large_string()).fill_null("").to_numpy()
    try:
        return convert_to_array(column, "") if is_numeric_type(column.type) else column.to_numpy()
    except (PoisonkitError, pa.ArrowException):
        return np.empty(len(column), object)  # which a copy in another format omits, with a notice
