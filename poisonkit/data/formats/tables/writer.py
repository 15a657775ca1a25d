"""Writes a dataset as a table: a copy of its source table if it has one, else a new table with the usual names."""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from poisonkit.data.arrays import is_representable
from poisonkit.data.arrow import convert_to_array, get_element_type, is_list_type, write_parquet
from poisonkit.data.column_map import ACTION_FIELDS, MAP_FIELDS
from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import EpisodeIndex
from poisonkit.data.extra_keys import convert_extra_keys
from poisonkit.data.flat.flags import find_id_changes
from poisonkit.data.formats.encoding import get_field_values
from poisonkit.data.formats.tables.boundaries import assign_file_names
from poisonkit.data.formats.tables.cells import escape_formulas, format_cells, is_text_type
from poisonkit.data.formats.tables.columns import FieldColumns
from poisonkit.data.formats.tables.copying import copy_source_table
from poisonkit.data.formats.tables.delimited import write_delimited
from poisonkit.data.formats.tables.dialect import Dialect
from poisonkit.data.formats.tables.files import SIDECAR_NAME, TABLE_SUFFIXES, write_sidecar
from poisonkit.data.formats.tables.source import TableSource
from poisonkit.data.formats.tables.stored import StoredTable
from poisonkit.data.layout import is_per_row
from poisonkit.data.records import RECORD_KEYS
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

_VECTOR_PREFIXES = {"observations": "obs", "actions": "action", "next_observations": "next_obs"}


def write_parquet_file(dataset: Dataset, path: Path) -> None:
    table, columns, stored = _build_table(dataset, as_text=False)
    metadata = (stored and stored.schema.metadata) or {}
    metadata = {key: value for key, value in metadata.items() if key.decode() not in RECORD_KEYS}
    table = _restore_structs(table, stored).replace_schema_metadata(metadata | _encode_records(dataset, columns))
    write_parquet(table, path, _get_compression(stored))


def write_text_file(dataset: Dataset, path: Path, format_name: str, delimiter: str, encoding: str) -> None:
    table, columns, stored = _build_table(dataset, as_text=True)
    if stored and stored.dialects and dataset.layout:
        dialect = dataclasses.replace(stored.dialects[0], encoding=encoding)
        if (format_name == "tsv") != (dialect.delimiter == "\t") and dataset.layout.format != format_name:
            dialect = Dialect(delimiter, (), "", encoding=encoding)
        table = _convert_to_text(table, stored.decimal, escape=False)
    else:
        dialect = Dialect(delimiter, (), "", encoding=encoding)
        names = dict(zip(table.column_names, escape_formulas(pa.array(table.column_names)).to_pylist(), strict=True))
        table = _convert_to_text(table, ".", escape=True).rename_columns(names)
        columns = {field: [names[key] for key in keys] for field, keys in columns.items()}
    write_delimited(table, path, dialect)
    write_sidecar(path, _encode_records(dataset, columns))


def write_directory(dataset: Dataset, directory: Path, encoding: str) -> None:
    """Write the files of a dataset that was read from a directory, and copy the other files that are directly in it."""
    copy = copy_source_table(dataset, as_text=True, as_directory=True)
    stored, names = copy.stored, copy.file_names
    assert names is not None
    directory.mkdir()
    runs = EpisodeIndex.from_end_mask(find_id_changes(names))
    file_names = assign_file_names(names[runs.starts].tolist(), names[runs.starts].tolist())
    file_indices, compression = stored.get_file_indices()[copy.rows[runs.starts]], _get_compression(stored)
    if stored.dialects:
        table = _convert_to_text(copy.table, stored.decimal, escape=False)
    else:
        table = _restore_structs(copy.table, stored)
    for name, file_index, rows in zip(file_names, file_indices, runs.list_slices(), strict=True):
        if stored.dialects:
            write_delimited(
                table[rows], directory / name, dataclasses.replace(stored.dialects[file_index], encoding=encoding)
            )
        else:
            metadata = pq.read_schema(stored.paths[file_index]).metadata
            write_parquet(table[rows].replace_schema_metadata(metadata), directory / name, compression)
    for path in stored.paths[0].parent.iterdir():
        is_other = path.suffix.lower() not in TABLE_SUFFIXES and not path.name.endswith(SIDECAR_NAME)
        if is_other and path.is_file() and not path.is_symlink():
            shutil.copyfile(path, directory / path.name)
    write_sidecar(directory, _encode_records(dataset, copy.columns))


def _build_table(dataset: Dataset, as_text: bool) -> tuple[pa.Table, FieldColumns, StoredTable | None]:
    if dataset.layout and isinstance(dataset.layout.details, TableSource):
        copy = copy_source_table(dataset, as_text, as_directory=False)
        return copy.table, copy.columns, copy.stored
    arrays: dict[str, np.ndarray] = {}
    columns: FieldColumns = {}
    for field, key, values in _iterate_new_columns(dataset):
        arrays[key] = values
        columns.setdefault(field, []).append(key)
    for key, values in convert_extra_keys(dataset):
        if dataset.layout and key == dataset.layout.timestamp_key:
            continue
        if is_per_row(key, values.shape, len(dataset)) and values.size and values.dtype.kind in "biufSUM":
            arrays[f"infos/{key}" if key in arrays else key] = values
        else:
            logger.warning("%r does not have one value or list for each row, and is left out of the table.", key)
    return pa.table({key: _convert_to_column(values) for key, values in arrays.items()}), columns, None


def _iterate_new_columns(dataset: Dataset) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the field, name and values of each column of a table that has no source table."""
    yield "episode_ids", "episode_id", dataset.episodes.row_episodes
    if dataset.timestamps is not None:
        yield "timestamps", "timestamp", dataset.timestamps
    for field, prefix in _VECTOR_PREFIXES.items():
        if field in dataset.schema.fields:
            values = get_field_values(dataset, field)
            if field == "actions" and dataset.categories and is_representable(values, np.int64):
                values = values.astype(np.int64)
            yield from ((field, f"{prefix}_{index}", column) for index, column in enumerate(values.T))
    if "rewards" in dataset.schema.fields:
        yield "rewards", "reward", dataset.rewards
    yield "terminals", "terminated", dataset.terminals
    yield "timeouts", "truncated", dataset.timeouts


def _encode_records(dataset: Dataset, columns: FieldColumns) -> dict[str, str]:
    """The recorded map states every field, so that the copy is read the same way whatever its names are."""
    column_map = {field: tuple(columns.get(field, ())) for field in MAP_FIELDS if field not in ACTION_FIELDS}
    column_map["discrete_actions" if dataset.categories else "continuous_actions"] = tuple(columns["actions"])
    return dataset.encode_records(column_map)


def _convert_to_column(values: np.ndarray) -> pa.Array:
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="backslashreplace")
    column = pa.array(values.reshape(-1))
    return pa.FixedSizeListArray.from_arrays(column, values.size // len(values)) if values.ndim > 1 else column


def _convert_to_text(table: pa.Table, decimal: str | None, escape: bool) -> pa.Table:
    """With `escape`, text that a spreadsheet would evaluate gets an apostrophe."""
    columns = {}
    for key, column in zip(table.column_names, table.columns, strict=True):
        try:
            if is_text_type(column.type):
                columns[key] = escape_formulas(column) if escape else column
            elif pa.types.is_floating(get_element_type(column.type)) or is_list_type(column.type):
                columns[key] = format_cells(convert_to_array(column, key), decimal)
            else:
                columns[key] = escape_formulas(column) if "binary" in str(column.type) else column.cast(pa.string())
        except (PoisonkitError, pa.ArrowException):
            logger.warning("%r has type %s, which a text file cannot hold, and is left out.", key, column.type)
    return pa.table(columns)


def _restore_structs(table: pa.Table, stored: StoredTable | None) -> pa.Table:
    """Join the columns `NAME.FIELD` into the struct columns of the source."""
    if stored is None or not any(map(pa.types.is_struct, stored.schema.types)):
        return table
    remaining = {key: table[key].combine_chunks() for key in table.column_names}

    def collect_children(fields: pa.Schema | pa.StructType, prefix: str) -> dict[str, pa.Array]:
        children = {}
        for field in fields:
            key = prefix + field.name
            if key in remaining:
                children[field.name] = remaining.pop(key)
            elif pa.types.is_struct(field.type) and (nested := collect_children(field.type, f"{key}.")):
                children[field.name] = pa.StructArray.from_arrays(list(nested.values()), list(nested))
        return children

    return pa.table(collect_children(stored.schema, "") | remaining)


def _get_compression(stored: StoredTable | None) -> str:
    if stored is None or not stored.paths or stored.dialects:
        return "snappy"
    metadata = pq.read_metadata(stored.paths[0])
    codec = metadata.row_group(0).column(0).compression.lower() if metadata.num_row_groups else "snappy"
    return {"uncompressed": "none", "lz4_raw": "lz4"}.get(codec, codec)
