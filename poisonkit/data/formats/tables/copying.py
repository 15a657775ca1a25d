"""Builds the copy of a source table: its rows and other columns, with the dataset's values where they differ."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from poisonkit.data.arrays import find_differing_rows
from poisonkit.data.arrow import is_numeric_type, replace_values
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.encoding import get_field_values
from poisonkit.data.formats.tables import boundaries
from poisonkit.data.formats.tables.cells import format_cells, format_flags, is_text_type
from poisonkit.data.formats.tables.columns import FieldColumns, get_units_per_second
from poisonkit.data.formats.tables.fields import read_flags
from poisonkit.data.formats.tables.source import EXTRA_KEY_PREFIX, TableSource
from poisonkit.data.formats.tables.stored import StoredTable
from poisonkit.data.formats.tables.structure import encode_ids
from poisonkit.data.layout import Layout
from poisonkit.progress import logger

ADDED_COLUMN_NAMES = {
    "rewards": "reward",
    "terminals": "terminated",
    "timeouts": "truncated",
    "timestamps": "timestamp",
    "episode_ids": "episode_id",
}


@dataclass
class TableCopy:
    """A table under construction. If the source is text and so is the copy, every column is text."""

    stored: StoredTable  # the source, with inferred types
    table: pa.Table
    columns: FieldColumns
    rows: np.ndarray  # the row in `stored` of each row of `table`
    transitions: np.ndarray  # the dataset's row of each row of `table`
    is_final: np.ndarray  # a mask of the rows that hold only a final observation
    file_names: np.ndarray | None = None  # of each row, if the copy is a directory

    def set_column(self, key: str, values: pa.Array | pa.ChunkedArray) -> None:
        index = self.table.schema.get_field_index(key)
        self.table = self.table.set_column(index, self.table.field(index).with_type(values.type), values)

    def add_column(self, field: str, values: pa.Array) -> None:
        key = ADDED_COLUMN_NAMES[field]
        while key in self.table.column_names:
            key += "_"
        self.table, self.columns[field] = self.table.append_column(key, values), [key]

    def update_values(self, key: str, old: np.ndarray, new: np.ndarray) -> None:
        """Write the cells of `new` that differ from `old`. The other cells keep their text."""
        if not (changed := find_differing_rows(old, new)).any():
            return
        column = self.table[key].combine_chunks()
        if is_text_type(column.type):
            column = column.cast(pa.string())
            cells = (
                format_flags(new[changed], column)
                if new.dtype == bool
                else format_cells(new[changed], self.stored.decimal)
            )
            self.set_column(key, pc.replace_with_mask(column, pa.array(changed), cells))
        elif is_numeric_type(column.type):
            self.table = replace_values(self.table, key, new)
        else:
            self.set_column(key, pa.array(new))


def copy_source_table(dataset: Dataset, as_text: bool, as_directory: bool) -> TableCopy:
    layout = dataset.layout
    assert layout is not None
    source: TableSource = layout.details
    stored = source.read_table()
    transitions, is_final = np.arange(len(dataset)), np.zeros(len(dataset), bool)
    rows = layout.source_rows if source.rows is None else source.rows[layout.source_rows]
    if source.final_rows is not None:
        transitions = np.repeat(transitions, 1 + dataset.episode_ends)
        is_final = np.append(False, np.diff(transitions) == 0)
        rows = np.where(is_final, source.final_rows[layout.source_rows][transitions], rows[transitions])
    table = source.read_table(as_text=True).table if as_text and stored.dialects else stored.table
    copy = TableCopy(stored, table.take(rows), dict(source.columns), rows, transitions, is_final)
    _write_values(copy, dataset)
    has_segments = _write_ids(copy, dataset, layout, as_directory)
    flags, added_flags = boundaries.compute_flags(dataset, layout, has_segments)
    for key, values in flags.items():
        copy.update_values(
            key, read_flags(stored, key)[rows], boundaries.expand_flags(values, stored, key, source, is_final)
        )
    for field, values in added_flags.items():
        copy.add_column(
            field, pa.array(boundaries.expand_flags(values, stored, None, source, is_final).astype(np.int8))
        )
    used = {key for keys in copy.columns.values() for key in keys}
    unused = [key for key in stored.table.column_names if key not in used]
    copy.table = copy.table.drop_columns([key for key in unused if layout.is_dropped(EXTRA_KEY_PREFIX + key)])
    return copy


def _write_values(copy: TableCopy, dataset: Dataset) -> None:
    for field in ("observations", "actions", "rewards", "next_observations"):
        if field not in copy.columns:
            continue
        values, start = get_field_values(dataset, field).reshape(len(dataset), -1), 0
        if copy.is_final.any():
            values = values[copy.transitions]
            is_state = field == "observations"
            values[copy.is_final] = dataset.next_observations[dataset.episode_ends] if is_state else np.nan
        for key in copy.columns[field]:
            old = copy.stored.read_numbers(key)[copy.rows]
            width = old.size // len(old)
            new = values[:, start : start + width].reshape(old.shape)
            copy.update_values(
                key, old, np.where(copy.is_final, old, new) if field == "rewards" and old.ndim == 1 else new
            )
            start += width
    if "rewards" in dataset.schema.fields and "rewards" not in copy.columns:
        copy.add_column("rewards", pa.array(dataset.rewards[copy.transitions], mask=copy.is_final))
    if dataset.timestamps is not None and "timestamps" not in copy.columns:
        copy.add_column("timestamps", pa.array(dataset.timestamps[copy.transitions], mask=copy.is_final))
    elif dataset.timestamps is not None:
        [key] = copy.columns["timestamps"]
        seconds = copy.stored.read_seconds(key)
        assert seconds is not None
        old, unit = seconds[copy.rows], get_units_per_second(key)
        new = np.where(copy.is_final, old, dataset.timestamps[copy.transitions])
        if find_differing_rows(old, new).any() and not copy.stored.is_numeric(key):
            old = np.full_like(old, np.inf)  # dates and numbers cannot share a column
        copy.update_values(key, old * unit, new * unit)


def _write_ids(copy: TableCopy, dataset: Dataset, layout: Layout, as_directory: bool) -> bool:
    """Give each part of a cut or repeated episode an id or a file of its own. Return whether either marks the ends."""
    source: TableSource = layout.details
    stored, step_rows = copy.stored, copy.rows[~copy.is_final]
    if as_directory:
        copy.file_names = np.array([path.name for path in stored.paths])[stored.get_file_indices()[copy.rows]]
    if not source.has_episode_files and "episode_ids" not in copy.columns:
        return False
    codes = stored.get_file_indices() if source.has_episode_files else encode_ids(stored, copy.columns["episode_ids"])
    segments = boundaries.find_segments(dataset, layout, codes[step_rows])
    row_segments, first_rows = segments.row_episodes[copy.transitions], step_rows[segments.starts]
    if source.has_episode_files and not as_directory:
        copy.add_column("episode_ids", pa.array(row_segments))
    elif source.has_episode_files:
        names = [path.name for path in stored.paths]
        copy.file_names = np.array(boundaries.assign_file_names([names[code] for code in codes[first_rows]], names))[
            row_segments
        ]
    elif layout.kept is not None or not np.array_equal(
        segments.last_rows[:-1], np.flatnonzero(np.diff(codes[step_rows]))
    ):
        key = copy.columns["episode_ids"][-1]
        column = stored.table[key].combine_chunks()
        column = pc.fill_null_forward(column.dictionary_decode() if pa.types.is_dictionary(column.type) else column)
        ids = pa.array(boundaries.assign_ids(column, first_rows, codes[first_rows])).take(row_segments)
        try:
            ids = ids.cast(copy.table[key].type)
        except pa.ArrowException:  # the new ids do not fit the type, such as int8 or a date
            logger.warning("%r is written as %s, because %s cannot hold its values.", key, ids.type, column.type)
        copy.set_column(key, ids)
    return True
