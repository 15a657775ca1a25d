"""The keys of a source that are no part of its transitions, such as `infos/qpos`."""

import dataclasses
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.layout import Layout
from poisonkit.progress import logger
from poisonkit.settings import require_known


def read_extra_keys(layout: Layout) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the extra keys with their stored values, except `layout.dropped_keys`."""
    if layout.file is None:
        arrays = iter(layout.extra_arrays.items())
    else:
        column_keys = [column.key for column in layout.columns.values()]
        arrays = layout.file.read_extra_keys(layout.file.require_unchanged_path(), column_keys)
    return ((key, values) for key, values in arrays if not layout.is_dropped(key))


def convert_extra_keys(dataset: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the extra keys for a copy: in types that every format stores, and updated for dropped rows."""
    layout = dataset.layout
    if layout is None:
        return
    for key, values in read_extra_keys(layout):
        if values.dtype.hasobject and values.size and all(isinstance(value, bytes | str) for value in values.flat):
            texts = [value.encode() if isinstance(value, str) else value for value in values.flat]
            values = np.array(texts).reshape(values.shape)
        if values.dtype.hasobject:
            logger.warning("%r is not a plain array of numbers or text, and is left out.", key)
            continue
        if layout.is_outdated(key, values.shape):
            values = layout.update_extra_key(key, values, dataset.episode_ends)
        # HDF5 has no time type. h5py reads this one back as NumPy's.
        yield key, values.astype(h5py.opaque_dtype(values.dtype)) if values.dtype.kind in "mM" else values


def drop_extra_keys(dataset: Dataset, keys: Sequence[str]) -> Dataset:
    """Return `dataset` such that a copy omits `keys`, each an extra key or a group of them."""
    if not keys:
        return dataset
    layout = dataset.layout or Layout("arrays", len(dataset))
    paths = [key.split("/") for key, _ in read_extra_keys(layout)]
    known = sorted({"/".join(path[: depth + 1]) for path in paths for depth in range(len(path))})
    for key in keys:
        require_known(key, known, "extra key")
    return dataset.replace(layout=dataclasses.replace(layout, dropped_keys=(*layout.dropped_keys, *keys)))
