"""Reads a table as transitions."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from poisonkit.data.arrow import replace_view_types
from poisonkit.data.column_map import ACTION_FIELDS, ColumnMap
from poisonkit.data.dataset import Dataset
from poisonkit.data.flat.parser import parse_table
from poisonkit.data.formats.tables.columns import FieldColumns, assign_columns
from poisonkit.data.formats.tables.config import TextConfig
from poisonkit.data.formats.tables.fields import (
    get_flag_keys,
    has_integer_actions,
    read_flags,
    read_timestamps,
    read_vectors,
)
from poisonkit.data.formats.tables.source import TableSource, list_episode_names
from poisonkit.data.formats.tables.stored import StoredTable, read_files, wrap_table
from poisonkit.data.formats.tables.structure import find_final_rows, find_structure
from poisonkit.data.layout import Column, SourceFile
from poisonkit.data.records import RECORD_KEYS, has_recorded_categories, select_column_map
from poisonkit.data.schema import FIELDS, ColumnNames
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger


def read_table_files(
    path: Path, paths: list[Path], format_name: str, config: TextConfig, records: Mapping[str, Any]
) -> Dataset:
    """Read `paths`, which are the file `path` or the tables in the directory `path`."""
    files = [SourceFile.from_path(each, _read_no_keys) for each in paths]
    dataset = parse_stored_table(
        read_files(paths, path.resolve().name if path.is_dir() else path.name, config), config.map, records
    )
    assert dataset.layout
    source = dataclasses.replace(dataset.layout.details, files=files, config=config)
    file = SourceFile.from_path(paths[0], source.read_extra_keys)
    return dataset.replace(layout=dataclasses.replace(dataset.layout, format=format_name, file=file, details=source))


def read_frame(frame: Any, column_map: ColumnMap) -> Dataset:
    """Read a pandas or Polars DataFrame, or any other object with the Arrow stream interface."""
    try:
        table = replace_view_types(pa.table(frame))
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise PoisonkitError(
            f"The DataFrame cannot be converted to Arrow: {error}. Give each column one type."
        ) from error
    dataset = parse_stored_table(wrap_table(table, "DataFrame"), column_map, {})
    assert dataset.layout
    source = dataclasses.replace(dataset.layout.details, frame=table)
    extra_arrays = dict(source.read_extra_keys())
    return dataset.replace(layout=dataclasses.replace(dataset.layout, details=source, extra_arrays=extra_arrays))


def parse_stored_table(stored: StoredTable, column_map: ColumnMap, records: Mapping[str, Any]) -> Dataset:
    name, names, metadata = stored.name, stored.table.column_names, stored.schema.metadata or {}
    records = {key: metadata[key.encode()].decode() for key in RECORD_KEYS if key.encode() in metadata} | dict(records)
    column_map, records = select_column_map(column_map, records, name)
    columns = assign_columns(names, set(filter(stored.is_numeric, names)), column_map, name)
    arrays, column_names = _read_arrays(stored, columns, column_map)
    if "timestamps" not in arrays:
        columns.pop("timestamps", None)
    arrays, source, notes = _select_transitions(stored, columns, arrays)
    for note in notes:
        logger.info("%s: %s", name, note)

    headers = {key: Column(key, values.dtype, values.shape) for key, values in arrays.items()}
    integer_actions = Column("actions", np.dtype(np.int64), arrays["actions"].shape)
    action_field = next((field for field in ACTION_FIELDS if field in column_map), "actions")
    if has_recorded_categories(records, name):
        action_field = "continuous_actions"  # nothing is inferred, and `from_parsed` applies the record
    flat_map: ColumnMap = {action_field: ("actions",)} | ({} if get_flag_keys(columns) else {"terminals": ()})
    is_absent = {"rewards": "rewards" not in arrays, "terminals": "done" not in arrays and "terminals" not in arrays}
    flat_map |= {field: () for field in is_absent if is_absent[field] and field in column_map}  # no notice then
    typed = {"actions": integer_actions} if has_integer_actions(stored, columns["actions"], arrays["actions"]) else {}
    parsed = parse_table(headers | typed, arrays.__getitem__, {}, name, flat_map, source.ends)
    dataset = Dataset.from_parsed(dataclasses.replace(parsed, records=records, column_names=column_names), name)

    used = {key for keys in columns.values() for key in keys}
    layout = dataclasses.replace(
        parsed.layout,
        columns=parsed.layout.columns | {"actions": integer_actions if dataset.categories else headers["actions"]},
        column_map={},
        timestamp_key=None,
        details=source,
        episode_names=list_episode_names(stored, source, dataset.episodes.starts),
        source_keys=columns,
        notes=tuple(notes),
        ignored_keys=tuple(key for key in names if key not in used),
    )
    return dataset.replace(layout=layout)


def _read_arrays(
    stored: StoredTable, columns: FieldColumns, column_map: ColumnMap
) -> tuple[dict[str, np.ndarray], ColumnNames]:
    """Return a new array for each field under its flat key, and the names of the observation and action columns."""
    vectors = {field: read_vectors(stored, columns[field]) for field in FIELDS if field in columns}
    arrays = {field: values for field, (values, _) in vectors.items()}
    if "rewards" in arrays and arrays["rewards"].shape[1] == 1:
        arrays["rewards"] = arrays["rewards"][:, 0]
    for key in columns.get("timestamps", ()):
        if (seconds := read_timestamps(stored, key, "timestamps" in column_map)) is not None:
            arrays["timestamps"] = seconds
    arrays |= {flat_key: read_flags(stored, key) for flat_key, key in get_flag_keys(columns).items()}
    return arrays, {field: vectors[field][1] for field in ("observations", "actions")}


def _select_transitions(
    stored: StoredTable, columns: FieldColumns, arrays: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], TableSource, list[str]]:
    """Return `arrays` with one row for each transition in episode order, their origin, and notes on the reading."""
    starts = read_flags(stored, columns["episode_starts"][0]) if "episode_starts" in columns else None
    structure, flag_keys = find_structure(stored, columns, starts), get_flag_keys(columns)
    rows, ends, final_rows, notes = structure.order, structure.ends, None, [structure.note] if structure.note else []
    if rows is not None:
        arrays = {key: values[rows] for key, values in arrays.items()}
    flagged = np.any([np.zeros(len(arrays["actions"]), bool), *(arrays[key] for key in flag_keys)], axis=0)
    is_final = None if "next_observations" in arrays else find_final_rows(arrays["actions"], ends, flagged)
    if ends is None and not flag_keys and "next_observations" not in arrays:
        ends = flagged
        notes.append("No column marks episodes, so all rows are one episode. If one does, give --map episode_ids=NAME.")
    if is_final is not None:
        steps, table_rows = np.flatnonzero(~is_final), np.arange(len(is_final)) if rows is None else rows
        rows, final_rows, ends = table_rows[steps], table_rows[steps + 1], is_final[steps + 1]
        changes = {key: arrays[key][steps] | (arrays[key][steps + 1] & ends) for key in flag_keys}
        changes["next_observations"] = arrays["observations"][steps + 1]
        arrays = {key: values[steps] for key, values in arrays.items()} | changes
        flagged = flagged[steps] | (flagged[steps + 1] & ends)
        notes.append("The last row of an episode has no action, and is read as its final observation.")
    return (
        arrays,
        TableSource(stored.name, columns, rows, final_rows, ends, flagged, structure.has_episode_files),
        notes,
    )


def _read_no_keys(path: Path, keys: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    return iter(())
