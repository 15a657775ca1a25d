"""The base class of `.npz` formats whose arrays are concatenated episodes."""

import itertools
import zipfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from poisonkit.data.column_map import MapConfig
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.format import EpisodicFormat
from poisonkit.data.formats.episodic.store import COPY_RECORD_KEYS, TIMEOUTS_KEY, EpisodeStore
from poisonkit.data.formats.npz import list_archive_keys, read_headers, read_member, write_archive
from poisonkit.data.formats.signatures import read_first_bytes
from poisonkit.data.layout import WRITER_COMMENT, Column
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

ArrayReader = Callable[[str], np.ndarray]


class EpisodicNpzFormat(EpisodicFormat):
    suffixes = (".npz",)

    @abstractmethod
    def has_layout(self, keys: set[str], read_array: ArrayReader) -> bool:
        """Return whether an archive with `keys` is in this format."""

    @abstractmethod
    def create_store(self, name: str, columns: Mapping[str, Column], read_array: ArrayReader) -> EpisodeStore:
        """`columns` has every member that is neither a record nor pickled."""

    @abstractmethod
    def encode_episodes(self, copy: EpisodeCopy) -> dict[str, np.ndarray]:
        """Return the new values of the keys that describe the episodes."""

    def can_read(self, path: Path) -> bool:
        if not path.is_file() or not read_first_bytes(path).startswith(b"PK"):
            return False
        with zipfile.ZipFile(path) as archive:
            if archive.comment == WRITER_COMMENT:  # a flat copy
                return False
            return self.has_layout(set(read_headers(archive, path)), lambda key: read_member(archive, key))

    def is_own_output(self, path: Path, config: MapConfig) -> bool:
        return TIMEOUTS_KEY in list_archive_keys(path)

    @contextmanager
    def open_store(self, path: Path) -> Iterator[EpisodeStore]:
        with zipfile.ZipFile(path) as archive:
            headers = read_headers(archive, path)
            records = {key: str(read_member(archive, key)) for key in COPY_RECORD_KEYS if headers.pop(key, None)}
            errors = {
                key: f"{path.name} holds pickled objects in {key!r}, which can run code and are never read. "
                "Load the file where you trust it, and save each array of numbers under its own key with numpy.savez."
                for key, header in headers.items()
                if header.dtype.hasobject
            }
            columns = {key: header for key, header in headers.items() if key not in errors}

            def read_array(key: str) -> np.ndarray:
                if key in errors:
                    raise PoisonkitError(errors[key])
                return read_member(archive, key)

            store = self.create_store(path.name, columns, read_array)
            yield replace(store, records=records, key_errors=errors)

    def write_copy(self, copy: EpisodeCopy, source_path: Path, path: Path) -> None:
        new_arrays = copy.arrays | self.encode_episodes(copy)
        records = ((key, np.array(text)) for key, text in copy.encode_records().items())
        with zipfile.ZipFile(source_path) as archive:
            headers = read_headers(archive, source_path)
            members = (
                (key, _build_member(copy, archive, header, new_arrays.get(key)))
                for key, header in headers.items()
                if key not in COPY_RECORD_KEYS and not copy.is_dropped(key)
            )
            compress = any(header.compressed for header in headers.values())
            write_archive(path, itertools.chain(members, records), compress=compress)


def _build_member(
    copy: EpisodeCopy, archive: zipfile.ZipFile, header: Column, values: np.ndarray | None
) -> np.ndarray | bytes:
    rows = copy.find_source_rows(header.shape[0]) if header.shape else None
    if values is not None:
        if rows is not None and len(values) < len(rows):  # keep the source's values at final states
            final_rows = rows[copy.episodes.stops + np.arange(len(copy.episodes))]
            return copy.append_final_rows(values, read_member(archive, header.key)[final_rows])
        return values if header.key in copy.arrays else values.astype(header.dtype).reshape(-1, *header.shape[1:])
    if rows is None or copy.has_same_episodes:
        return archive.read(f"{header.key}.npy")
    if header.dtype.hasobject:
        logger.warning("%r is pickled, so its rows cannot be dropped. The copy has zeros in its place.", header.key)
        return np.zeros(len(rows), np.int8)
    return read_member(archive, header.key)[rows]
