"""Converts between Arrow columns and arrays, and reads and writes Parquet. Import it lazily: it imports pyarrow."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from poisonkit.data import limits
from poisonkit.data.arrays import is_representable
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

BYTES_PER_VALUE = 8
_VIEW_REPLACEMENTS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def read_parquet(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    """Read `columns`, by default all, after checking the footer against the limits."""
    with translate_read_errors(path), pq.ParquetFile(path) as file:
        metadata = file.metadata
        limits.require_at_most(metadata.num_rows, limits.MAX_ROWS, "rows", path.name)
        limits.require_at_most(metadata.num_columns, limits.MAX_KEYS, "columns", path.name)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        chunks = (group.column(index) for group in groups for index in range(metadata.num_columns))
        prefixes = ("",) if columns is None else tuple(f"{column}." for column in columns)
        byte_count = sum(
            max(chunk.num_values * BYTES_PER_VALUE, chunk.total_uncompressed_size)
            for chunk in chunks
            if f"{chunk.path_in_schema}.".startswith(prefixes)
        )
        limits.require_at_most(byte_count, limits.MAX_BYTES, "bytes of arrays", path.name)
        limits.require_memory_for(byte_count, path.name)
        return replace_view_types(file.read(columns))


def replace_view_types(table: pa.Table) -> pa.Table:
    """Cast Polars' string and binary views to the large types, since Arrow's `take` and `filter` reject views."""
    fields = list(map(_replace_field_views, table.schema))
    for index, field in enumerate(fields):
        if field.type != table.field(index).type:
            table = table.set_column(index, field, table.column(index).cast(field.type))
    return table


def _replace_field_views(field: pa.Field) -> pa.Field:
    kind = field.type
    if pa.types.is_dictionary(kind):
        value_type = _VIEW_REPLACEMENTS.get(kind.value_type.id, kind.value_type)
        return field.with_type(pa.dictionary(kind.index_type, value_type, kind.ordered))
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(_replace_field_views, kind)))
    if is_list_type(kind):
        element = _replace_field_views(kind.value_field)
        is_large = pa.types.is_large_list(kind)
        return field.with_type(
            pa.large_list(element) if is_large else pa.list_(element, getattr(kind, "list_size", -1))
        )
    return field.with_type(_VIEW_REPLACEMENTS.get(kind.id, kind))


def write_parquet(table: pa.Table, path: Path, compression: str = "snappy") -> None:
    pq.write_table(table, path, compression=compression)


def is_list_type(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def get_element_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of the scalars in a column of type `kind`."""
    if isinstance(kind, pa.BaseExtensionType):
        return get_element_type(kind.storage_type)
    return get_element_type(kind.value_type) if is_list_type(kind) or pa.types.is_dictionary(kind) else kind


def is_numeric_type(kind: pa.DataType) -> bool:
    """Return whether `convert_to_array` accepts a column of type `kind`."""
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
    return any(check(get_element_type(kind)) for check in checks)


def convert_to_array(column: pa.ChunkedArray | pa.Array, label: str) -> np.ndarray:
    """Return a column of numbers as (rows,), or of nested lists as (rows, width). A null becomes NaN.

    The result may share memory with `column`. `label` names the file and the column in errors.
    """
    if not is_numeric_type(column.type):
        raise PoisonkitError(f"{label} has type {column.type}; expected numbers or lists of numbers.")
    values, shape = _flatten_lists(column, label)
    if values.null_count or pa.types.is_decimal(values.type):
        values = values if pa.types.is_floating(values.type) else values.cast(pa.float64(), safe=False)
    array = values.to_numpy(zero_copy_only=False)
    return array.reshape(len(column), math.prod(shape)) if shape else array


def replace_values(table: pa.Table, key: str, values: np.ndarray) -> pa.Table:
    """Return `table` with `values` in the column `key`, in that column's type unless it cannot hold them."""
    index = table.schema.get_field_index(key)
    field = table.field(index)
    old_elements, shape = _flatten_lists(table[key], repr(key))
    elements = np.ascontiguousarray(values).reshape(-1)
    is_null = old_elements.is_null().to_numpy(zero_copy_only=False) & (elements != elements)
    element_type, array = old_elements.type, pa.array(elements, mask=is_null)
    is_exact = not (pa.types.is_decimal(element_type) or pa.types.is_null(element_type))
    if is_exact := is_exact and is_representable(elements[~is_null], element_type.to_pandas_dtype()):
        array = array.cast(element_type, safe=False)
    for size in reversed(shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    if is_exact:
        return table.set_column(index, field, array.cast(field.type))
    logger.warning("%r is written as %s, because %s cannot hold its values.", key, values.dtype, element_type)
    return table.set_column(index, field.with_type(array.type), array)


def _flatten_lists(column: pa.ChunkedArray | pa.Array, label: str) -> tuple[pa.ChunkedArray, list[int]]:
    """Return the scalars of `column` in row-major order, and the list size at each level of nesting."""
    values = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    shape: list[int] = []
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            values = pa.chunked_array([chunk.storage for chunk in values.chunks], values.type.storage_type)
        elif pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        elif not is_list_type(values.type):
            return values, shape
        else:
            lengths = pc.list_value_length(values)
            size = pc.mode(lengths)[0]["mode"].as_py() if lengths.null_count < len(lengths) else 0
            if (index := pc.index(pc.not_equal(lengths, size), True).as_py()) >= 0:
                raise PoisonkitError(
                    f"{label} has a list of {lengths[index].as_py()} values at row {index // math.prod(shape)}, and of "
                    f"{size} in most rows. Give every row the same number of values."
                )
            if values.null_count:
                values = values.fill_null(pa.scalar([None] * size, values.type))
            values = pc.list_flatten(values)
            shape.append(size)
