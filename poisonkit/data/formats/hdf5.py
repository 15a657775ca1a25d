"""Flat HDF5 files, as D4RL and d3rlpy 1.x write them."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np

from poisonkit.data import limits
from poisonkit.data.arrays import hash_values
from poisonkit.data.column_map import ColumnMap, MapConfig
from poisonkit.data.dataset import Dataset
from poisonkit.data.flat.parser import parse_table
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.encoding import encode_column, export_arrays, get_field_values, get_output_columns
from poisonkit.data.formats.hdf5_access import (
    create_hdf5,
    list_links,
    open_hdf5,
    read_array,
    read_headers,
    require_written,
    write_like,
)
from poisonkit.data.formats.hdf5_metadata import copy_attributes, copy_references, has_large_attribute
from poisonkit.data.formats.preallocation import require_no_zero_tail
from poisonkit.data.formats.signatures import has_hdf5_signature
from poisonkit.data.layout import WRITER_COMMENT, Column, Layout, SourceFile, is_per_row
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.records import RECORD_KEYS
from poisonkit.settings import Settings


class Hdf5Format(Format):
    suffixes = (".hdf5", ".h5", ".hdf")
    config_type = MapConfig
    verify_after_write = False

    def read(self, path: Path, config: MapConfig) -> Dataset:
        return read_hdf5(path, config.map)

    def write(self, dataset: Dataset, path: Path, config: Settings) -> None:
        write_hdf5(dataset, path)

    def can_read(self, path: Path) -> bool:
        return has_hdf5_signature(path)

    def is_own_output(self, path: Path, config: Settings) -> bool:
        with open_hdf5(path) as file:
            return file.id.get_comment(b".") == WRITER_COMMENT or any(key in file.attrs for key in RECORD_KEYS)


def read_hdf5(path: Path, column_map: ColumnMap | None = None) -> Dataset:
    with translate_read_errors(path), open_hdf5(path) as file:
        source_file = SourceFile.from_path(path, read_hdf5_extra_keys)
        headers = _read_array_headers(file, path)
        records = {key: file.attrs[key] for key in RECORD_KEYS if key in file.attrs}
        source = parse_table(headers, lambda key: read_array(file[key], path), records, path.name, column_map)
        columns = source.layout.columns
        for field in ("observations", "actions", "next_observations"):
            if field in columns:
                require_written(file[columns[field].key], path)
        require_no_zero_tail(source, path.name)
        has_only_transitions = set(file) == {column.key for column in columns.values()} and len(file.attrs) == len(
            records
        )
        has_only_transitions = has_only_transitions and not any(file[key].attrs or file[key].chunks for key in headers)
    return Dataset.from_parsed(source.with_file("hdf5", None if has_only_transitions else source_file), path.name)


def read_hdf5_extra_keys(path: Path, skip: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    with translate_read_errors(path), open_hdf5(path) as file:
        for key in sorted(_read_array_headers(file, path).keys() - set(skip)):
            yield key, read_array(file[key], path)


def write_hdf5(dataset: Dataset, path: Path) -> None:
    """If the source is itself HDF5, its other objects are copied as they are."""
    layout = dataset.layout
    source_file = layout.file if layout is not None and layout.format == "hdf5" else None
    opened_source = open_hdf5(source_file.require_unchanged_path()) if source_file else nullcontext()
    with opened_source as source, create_hdf5(path, source) as file:
        if source is not None and layout is not None:
            _copy_changed(source, file, dataset, layout)
        else:
            for key, values in export_arrays(dataset):
                file[key] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
        file.attrs.update(dataset.encode_records())
        file.id.set_comment(b".", WRITER_COMMENT)


def _copy_changed(source: h5py.File, target: h5py.File, dataset: Dataset, layout: Layout) -> None:
    columns = get_output_columns(dataset)
    column_keys = {column.key for column in columns.values()}
    links = {key: kind for key, kind in list_links(source, limits.MAX_KEYS).items() if not layout.is_dropped(key)}
    for field, column in columns.items():
        if column.compressed and layout.digests.get(field) == hash_values(get_field_values(dataset, field)):
            source.copy(source[column.key], target, column.key)
        else:
            write_like(source.get(column.key), target, column.key, encode_column(dataset, field, column))
    copy_attributes(source, target)
    first_names = {source["/"]: "/"}  # an object may have several names
    for key, kind in links.items():
        if key in column_keys:
            continue
        if kind == h5py.h5l.TYPE_SOFT:
            target[key] = source.get(key, getlink=True)
            continue
        item = source[key]
        if first_names.setdefault(item, key) != key:
            target[key] = target[first_names[item]]
        elif isinstance(item, h5py.Group):
            copy_attributes(
                item, target[key] if key in target else target.create_group(key, track_order=has_large_attribute(item))
            )
        elif isinstance(item, h5py.Dataset) and layout.is_outdated(key, item.shape):
            values = read_array(item, Path(source.filename))
            write_like(item, target, key, layout.update_extra_key(key, values, dataset.episode_ends))
        else:
            source.copy(item, target, key)
    for key in [*first_names.values(), *sorted(column_keys & links.keys())]:
        item = source[key]
        kept_rows = layout.kept if is_per_row(key, getattr(item, "shape", None), layout.rows) else None
        copy_references(item, target[key], kept_rows)


def _read_array_headers(file: h5py.File, path: Path) -> dict[str, Column]:
    headers = {key: header for key, header in read_headers(file, path, limits.MAX_KEYS).items() if header}
    limits.require_plausible_size(limits.count_bytes(headers.values()), path.stat().st_size, path.name)
    return headers
