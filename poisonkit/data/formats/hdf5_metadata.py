"""Copies HDF5 attributes and references, which are valid only in their own file, into another file."""

from typing import Any

import h5py
import numpy as np

from poisonkit.data.records import RECORD_KEYS
from poisonkit.progress import logger

MAX_COMPACT_ATTRIBUTE_BYTES = 60_000  # a header message holds 64 KiB, the name and the type included


def has_large_attribute(source: h5py.HLObject) -> bool:
    """Whether a copy of `source` must be created with `track_order=True`, which allows attributes of any size."""
    attributes = (source.attrs.get_id(name) for name in source.attrs)
    return any(
        attribute.shape is not None and attribute.get_storage_size() > MAX_COMPACT_ATTRIBUTE_BYTES
        for attribute in attributes
        if attribute.get_space().get_simple_extent_npoints()
    )


def copy_attributes(source: h5py.HLObject, target: h5py.HLObject) -> None:
    """Copy the attributes that hold no reference; `copy_references` does the rest once their targets exist."""
    for name in source.attrs:
        attribute = source.attrs.get_id(name)
        if name in RECORD_KEYS or _has_references(attribute):
            continue
        if attribute.dtype.kind == "S" and attribute.shape is not None:
            # With its exact type: HDF5 recognises a dimension scale only by a null-terminated CLASS attribute.
            file_type, text = attribute.get_type(), np.empty(attribute.shape, attribute.dtype)
            attribute.read(text, file_type)
            copy = h5py.h5a.create(target.id, attribute.name, file_type.copy(), attribute.get_space())
            copy.write(text, file_type)
        else:
            target.attrs.create(name, source.attrs[name], dtype=attribute.dtype)


def copy_references(source: h5py.HLObject, target: h5py.HLObject, rows: np.ndarray | None) -> None:
    """Point each reference of `source` at the object of the same name in the copy. `rows` are those that it kept."""
    for name in source.attrs:
        attribute = source.attrs.get_id(name)
        if _has_references(attribute) and attribute.shape is not None:
            values = np.empty(attribute.shape, attribute.dtype)
            attribute.read(values)
            target.attrs.create(name, _map_references(values, source, target.file), dtype=attribute.dtype)
    if isinstance(source, h5py.Dataset) and _has_references(source.id) and source.size:
        values = source[...] if rows is None else source[...][rows]
        target[...] = _map_references(values, source, target.file)


def _has_references(object_id: Any) -> bool:
    return object_id.get_type().detect_class(h5py.h5t.REFERENCE)


def _map_references(value: Any, owner: h5py.HLObject, target: h5py.File) -> Any:
    """Replace the references in `value`, which may be nested in compound and variable-length arrays."""
    if isinstance(value, h5py.Reference):
        return _map_reference(value, owner, target)
    if not isinstance(value, np.ndarray) or not value.dtype.hasobject:
        return value
    remapped = value.copy()
    for key in value.dtype.names or np.ndindex(value.shape):
        remapped[key] = _map_references(value[key], owner, target)
    return remapped


def _map_reference(reference: h5py.Reference, owner: h5py.HLObject, target: h5py.File) -> h5py.Reference:
    null_reference = type(reference)()
    if not reference:
        return null_reference
    name = h5py.h5r.get_name(reference, owner.id)
    if name is not None and name in target:
        if not isinstance(reference, h5py.RegionReference):
            return target[name].ref
        region = h5py.h5r.get_region(reference, owner.id)
        if region.shape == target[name].shape:
            return h5py.h5r.create(target.id, name, h5py.h5r.DATASET_REGION, region)
    logger.warning("A reference in %r is null in the copy: its target was dropped or lost rows.", owner.name)
    return null_reference
