"""A table as its files store it, and the values of its columns."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from poisonkit.data import limits
from poisonkit.data.arrow import convert_to_array, is_numeric_type, read_parquet
from poisonkit.data.formats.tables.cells import InvalidCellError, is_text_type, parse_cells, trim_cells
from poisonkit.data.formats.tables.columns import get_units_per_second
from poisonkit.data.formats.tables.config import TextConfig
from poisonkit.data.formats.tables.delimited import find_line_number, read_delimited
from poisonkit.data.formats.tables.dialect import DECIMAL_COMMA, SAMPLE_RECORDS, Dialect, detect_decimal, is_value
from poisonkit.data.formats.tables.files import has_parquet_signature
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError


@dataclass(frozen=True, eq=False)
class StoredTable:
    name: str
    table: pa.Table  # the rows of all files. A struct column is split into `NAME.FIELD`.
    schema: pa.Schema  # with the struct columns
    paths: Sequence[Path] = ()
    row_counts: Sequence[int] = ()  # of each file
    dialects: Sequence[Dialect] = ()  # of each file, if they are text
    decimal: str | None = None

    def get_file_indices(self) -> np.ndarray:
        """Return the index in `paths` of each row's file."""
        return np.repeat(np.arange(len(self.paths)), self.row_counts)

    def describe_row(self, row: int) -> str:
        if not self.paths:
            return f"row {row} of {self.name}"
        index = int(np.searchsorted(np.cumsum(self.row_counts), row, side="right"))
        path, file_row = self.paths[index], row - sum(self.row_counts[:index])
        if not self.dialects:
            return f"row {file_row} of {path.name}"
        return f"row {file_row} (line {find_line_number(path, self.dialects[index], file_row)}) of {path.name}"

    def is_numeric(self, key: str) -> bool:
        """A text column counts if its first value is a number."""
        column = self.table[key]
        if is_text_type(column.type):
            return all(map(is_value, trim_cells(column.slice(0, SAMPLE_RECORDS)).drop_null()[:1].to_pylist()))
        return is_numeric_type(column.type)

    def read_numbers(self, key: str) -> np.ndarray:
        """Return the column as (rows,), or as (rows, width) if it holds lists. An empty cell is NaN."""
        column = self.table[key]
        try:
            column = parse_cells(column, self.decimal) if is_text_type(column.type) else column
        except InvalidCellError as error:
            raise self.make_cell_error(key, error.row, "a number or an empty cell") from None
        return convert_to_array(column, f"The column {key!r} of {self.name}")

    def read_seconds(self, key: str) -> np.ndarray | None:
        """Return None if the column holds neither numbers nor ISO 8601 times."""
        if self.is_numeric(key):
            return self.read_numbers(key).astype(float) / get_units_per_second(key)
        column = self.table[key]
        if is_text_type(column.type):
            text = pc.replace_substring(trim_cells(column), "/", "-")
            has_offset = pc.any(pc.match_substring_regex(text, r":\d\d(\.\d+)?(Z|[-+][\d:]+)$")).as_py()
            try:
                column = text.cast(pa.timestamp("ns", "UTC" if has_offset else None))
            except pa.ArrowInvalid:
                return None
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        if not hasattr(column.type, "unit"):
            return None
        counts = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
        return convert_to_array(counts, key) / get_units_per_second(column.type.unit)

    def make_cell_error(self, key: str, row: int, expected: str) -> PoisonkitError:
        value = self.table[key][row].as_py()
        found = "an empty cell" if value is None else f"{value!r:.60}"
        return PoisonkitError(f"The column {key!r} has {found} in {self.describe_row(row)}; expected {expected}.")


def wrap_table(table: pa.Table, name: str, **file_details: Any) -> StoredTable:
    schema = table.schema
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    if len(set(table.column_names)) < table.num_columns:
        raise PoisonkitError(f"{name} has two columns of the same name. Rename one.")
    if not table.num_rows:
        raise PoisonkitError(f"{name} has no rows. Export it again.")
    return StoredTable(name, table, schema, **file_details)


def read_files(paths: Sequence[Path], name: str, config: TextConfig, as_text: bool = False) -> StoredTable:
    """Read Parquet files, or delimited text files, that all have the same columns."""
    tables: list[pa.Table] = []
    dialects: list[Dialect] = []
    is_parquet, decimal, row_count, byte_count = has_parquet_signature(paths[0]), config.decimal, 0, 0
    for path in paths:
        with translate_read_errors(path):
            if is_parquet:
                table = read_parquet(path)
            else:
                table, dialect = read_delimited(
                    path, config.encoding, decimal, dialects[-1] if dialects else None, as_text
                )
                dialects.append(dialect)
                decimal = decimal or dialect.decimal  # type: ignore[assignment]
        if tables and (differing := set(table.schema.names) ^ set(tables[0].schema.names)):
            raise PoisonkitError(
                f"Only one of {paths[0].name} and {path.name} in {name} has the column {min(differing)!r}. "
                "Give every file the same columns, or move the other files out of the directory."
            )
        tables.append(table)
        row_count, byte_count = row_count + table.num_rows, byte_count + table.get_total_buffer_size()
        limits.require_at_most(row_count, limits.MAX_ROWS, "rows", name)
        limits.require_at_most(byte_count, limits.MAX_BYTES, "bytes of arrays", name)
        if len(tables) % 100 == 0:
            limits.require_memory_for(byte_count, name)
    row_counts = [table.num_rows for table in tables]
    stored = wrap_table(
        _concatenate_tables(tables, decimal), name, paths=paths, row_counts=row_counts, dialects=dialects
    )
    return dataclasses.replace(stored, decimal=decimal or (_find_late_decimal(stored) if dialects else None))


def _concatenate_tables(tables: list[pa.Table], decimal: str | None) -> pa.Table:
    """A column that is text in one file becomes text in all, so that its invalid cell can be named."""
    if len(tables) == 1:
        return tables[0]
    schemas = {tuple(table.schema.types): table.schema for table in tables}.values()
    text_keys = {field.name for schema in schemas for field in schema if is_text_type(field.type)}
    for index, table in enumerate(tables if len(schemas) > 1 else ()):
        for key in text_keys:
            if not is_text_type(table[key].type):
                text = pc.replace_substring(table[key].cast(pa.string()), ".", decimal or ".")
                tables[index] = tables[index].set_column(table.schema.get_field_index(key), key, text)
    return pa.concat_tables(tables, promote_options="permissive").combine_chunks()


def _find_late_decimal(stored: StoredTable) -> str | None:
    """Return "," if decimal commas occur only after the lines from which the dialect was detected."""
    columns = [stored.table[key] for key in stored.table.column_names if is_text_type(stored.table[key].type)]
    matches = (column.filter(pc.match_substring_regex(column, DECIMAL_COMMA))[:SAMPLE_RECORDS] for column in columns)
    return detect_decimal((cell for column in matches for cell in column.to_pylist()), stored.name)
