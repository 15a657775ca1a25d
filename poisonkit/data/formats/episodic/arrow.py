"""Reads and replaces the leaves of Arrow tables. A leaf's key is its path through structs, such as `obs/goal`.

Import it lazily: it imports pyarrow.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from poisonkit.data.arrow import (
    convert_to_array,
    get_element_type,
    is_list_type,
    is_numeric_type,
    read_parquet,
    replace_values,
)
from poisonkit.data.formats.episodic.directory import require_file
from poisonkit.data.formats.episodic.store import is_image
from poisonkit.data.layout import Column
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError


def read_schema(path: Path) -> pa.Schema:
    with translate_read_errors(path):
        return pq.read_schema(require_file(path))


def iterate_leaves(table: pa.Table, prefix: str = "") -> Iterator[tuple[str, pa.ChunkedArray]]:
    for field, column in zip(table.schema, table.columns, strict=True):
        if pa.types.is_struct(field.type):
            yield from iterate_leaves(_unpack_struct(column), f"{prefix}{field.name}/")
        else:
            yield f"{prefix}{field.name}", column


def describe_leaf(key: str, column: pa.ChunkedArray) -> Column:
    """Return a header with the shape of the first row. A leaf that is not numeric has dtype object."""
    if not is_numeric_type(column.type) or pa.types.is_null(column.type):
        return Column(key, np.dtype(object), (len(column),))
    shape, values = [len(column)], column.slice(0, 1).combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while is_list_type(values.type) and len(values):
        values = values.slice(0, 1).flatten()
        shape.append(len(values))
    return Column(key, np.dtype(get_element_type(column.type).to_pandas_dtype()), tuple(shape))


def list_leaf_keys(parquet_path: Path) -> list[str]:
    return [key for key, _ in iterate_leaves(read_schema(parquet_path).empty_table())]


def read_leaves(parquet_path: Path, keys: Sequence[str] | None) -> pa.Table:
    """Read only the leaves `keys`, or all if that is None."""
    return read_parquet(parquet_path, keys and [key.replace("/", ".") for key in keys])


def find_image_keys(parquet_path: Path) -> list[str]:
    """Return the keys that hold images, judging by the first row."""
    with translate_read_errors(parquet_path), pq.ParquetFile(parquet_path) as file:
        first_rows = pa.Table.from_batches(itertools.islice(file.iter_batches(1), 1), file.schema_arrow)
    columns = (describe_leaf(key, leaf) for key, leaf in iterate_leaves(first_rows))
    return [column.key for column in columns if is_image(column.shape[1:], column.dtype)]


def convert_leaf(column: pa.ChunkedArray, label: str) -> np.ndarray:
    """Return numbers as `convert_to_array` does, and anything else as Python objects."""
    return convert_to_array(column, label) if is_numeric_type(column.type) else column.to_numpy()


def concatenate_tables(tables: Sequence[pa.Table], paths: Sequence[Path]) -> pa.Table:
    """`tables` were read from `paths`, and must have the same columns."""
    expected = tables[0].schema
    for table, path in zip(tables, paths, strict=True):
        if differing := set(table.column_names).symmetric_difference(expected.names):
            raise PoisonkitError(
                f"Only one of {paths[0]} and {path} has the column {min(differing)!r}. Export both again."
            )
    return pa.concat_tables(tables, promote_options="permissive")


def update_leaves(
    table: pa.Table, arrays: Mapping[str, np.ndarray], is_dropped: Callable[[str], bool], prefix: str = ""
) -> pa.Table:
    """Return `table` with `arrays` in place of the leaves with those keys, and without the dropped keys."""
    for field in table.schema:
        key, index = f"{prefix}{field.name}", table.schema.get_field_index(field.name)
        if is_dropped(key):
            table = table.remove_column(index)
        elif key in arrays:
            table = replace_values(table, field.name, arrays[key])
        elif pa.types.is_struct(field.type):
            old_children = _unpack_struct(table[field.name])
            children = update_leaves(old_children, arrays, is_dropped, f"{key}/")
            if not children.num_columns:
                table = table.remove_column(index)
            elif children is not old_children:
                struct = children.to_struct_array()
                table = table.set_column(index, field.with_type(struct.type), struct)
    return table


def _unpack_struct(column: pa.ChunkedArray) -> pa.Table:
    return pa.Table.from_arrays(column.flatten(), schema=pa.schema(list(column.type)))
