"""Opens, lists, reads and writes HDF5 objects, for every format that is stored as HDF5."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from poisonkit.data import limits
from poisonkit.data.formats.hdf5_metadata import copy_attributes, has_large_attribute
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import FLOCK_UNSUPPORTED_ERRNOS


def open_hdf5(path: Path, mode: str = "r") -> h5py.File:
    """HDF5 locks a file even to read it, and fails on most filesystems that have no locks."""
    try:
        return h5py.File(path, mode)
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
            raise
    return h5py.File(path, mode, locking=False)


@contextmanager
def create_hdf5(path: Path, source: h5py.File | None) -> Iterator[h5py.File]:
    """Create a file that can take the root attributes of `source`."""
    track_order = source is not None and has_large_attribute(source)
    # With its own file handle or a chunk cache, HDF5 defers writes until closing, and a full disk then crashes it.
    with path.open("w+b") as stream, h5py.File(stream, "w", rdcc_nbytes=0, track_order=track_order) as file:
        yield file


def read_headers(file: h5py.File, path: Path, max_keys: int) -> dict[str, Column | None]:
    """Return each array's header, and None for any other name. Raises if the file refers to other files."""
    links = list_links(file, max_keys)
    limits.require_at_most(len(links), max_keys, "or more keys", path.name)
    for key, kind in links.items():
        if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise _make_external_data_error(path, key, "an external link")
    headers: dict[str, Column | None] = dict.fromkeys(links)
    for key, kind in links.items():
        if kind == h5py.h5l.TYPE_SOFT and file.get(key) is None:  # dangling
            continue
        item = h5py.h5o.open(file.id, key.encode())  # several times faster than `file[key]`
        if isinstance(item, h5py.h5d.DatasetID):
            properties = item.get_create_plist()
            is_virtual = properties.get_layout() == h5py.h5d.VIRTUAL
            if is_virtual or properties.get_external_count():
                raise _make_external_data_error(path, key, "a virtual dataset" if is_virtual else "external storage")
            headers[key] = Column(key, item.dtype, item.shape or (), properties.get_nfilters() > 0)
    return headers


def list_links(file: h5py.File, max_keys: int) -> dict[str, int]:
    """Return the link type of each name, parents first. No link is followed out of the file."""
    links: dict[str, int] = {}

    def record_link(name: bytes, info: Any) -> bool | None:
        links[name.decode()] = info.type
        return True if len(links) > max_keys else None  # anything but None stops the walk

    file.id.links.visit(record_link, info=True)
    return links


def read_array(array: h5py.Dataset, path: Path, rows: Any = Ellipsis) -> np.ndarray:
    try:
        return array[rows]
    except OSError as error:
        properties = array.id.get_create_plist()
        for filter_id, *_ in map(properties.get_filter, range(properties.get_nfilters())):
            if not h5py.h5z.filter_avail(filter_id):
                raise PoisonkitError(
                    f"{path.name} compresses {array.name[1:]!r} with HDF5 filter {filter_id}, which is not installed. "
                    "Set HDF5_PLUGIN_PATH to a directory with its plugin (the hdf5plugin package has the common "
                    "ones), or export the file with gzip."
                ) from error
        raise


def require_written(array: h5py.Dataset, path: Path) -> None:
    """HDF5 reads unwritten space as a fill value. That is valid for flags and rewards, not for states or actions."""
    name = array.name[1:]
    if array.id.get_space_status() == h5py.h5d.SPACE_STATUS_NOT_ALLOCATED:
        raise PoisonkitError(f"{path.name} declares {name!r}, but it was never written. Export it again.")
    if array.chunks:
        expected_chunks = math.prod(
            math.ceil(size / step) for size, step in zip(array.shape, array.chunks, strict=True)
        )
        if (written_chunks := array.id.get_num_chunks()) < expected_chunks:
            raise PoisonkitError(
                f"{path.name} is only partly written: {name!r} has {written_chunks:,} of its {expected_chunks:,} "
                "chunks. Export the rows that were written."
            )


def write_like(template: h5py.Dataset | None, target: h5py.File, key: str, values: np.ndarray) -> None:
    options: dict[str, Any] = {}
    if template is not None and template.chunks is not None:
        # Never scale-offset, which is lossy.
        options = {name: getattr(template, name) for name in ("shuffle", "fletcher32")}
        options["chunks"] = tuple(max(1, min(pair)) for pair in zip(template.chunks, values.shape, strict=True))
        options["maxshape"] = tuple(
            max_size and size for max_size, size in zip(template.maxshape, values.shape, strict=True)
        )
        if template.compression in ("gzip", "lzf"):
            options |= {"compression": template.compression, "compression_opts": template.compression_opts}
    track_order = template is not None and has_large_attribute(template)
    written = target.create_dataset(key, data=values, dtype=values.dtype, track_order=track_order, **options)
    if template is not None:
        copy_attributes(template, written)


def _make_external_data_error(path: Path, key: str, what: str) -> PoisonkitError:
    return PoisonkitError(
        f"{path.name} has {what} at {key!r}, which would read other files. Save a copy that holds its own data."
    )
