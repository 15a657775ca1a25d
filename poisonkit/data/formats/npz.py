"""NumPy's `.npz` archives. Nothing is ever unpickled."""

import itertools
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from poisonkit.data import limits
from poisonkit.data.column_map import MapConfig
from poisonkit.data.dataset import Dataset
from poisonkit.data.flat.parser import parse_table
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.encoding import export_arrays, get_output_columns
from poisonkit.data.formats.preallocation import require_no_zero_tail
from poisonkit.data.formats.signatures import read_first_bytes
from poisonkit.data.layout import WRITER_COMMENT, Column, SourceFile
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.records import RECORD_KEYS
from poisonkit.errors import PoisonkitError
from poisonkit.settings import Settings


class NpzFormat(Format):
    suffixes = (".npz",)
    config_type = MapConfig
    verify_after_write = False

    def read(self, path: Path, config: MapConfig) -> Dataset:
        with translate_read_errors(path), zipfile.ZipFile(path) as archive:
            source_file = SourceFile.from_path(path, read_npz_extra_keys)
            headers = read_headers(archive, path)
            records = {key: str(read_member(archive, key)) for key in RECORD_KEYS if key in headers}
            source = parse_table(headers, lambda key: read_member(archive, key), records, path.name, config.map)
        require_no_zero_tail(source, path.name)
        has_only_transitions = len(headers) == len(source.layout.columns) + len(records)
        return Dataset.from_parsed(source.with_file("npz", None if has_only_transitions else source_file), path.name)

    def write(self, dataset: Dataset, path: Path, config: Settings) -> None:
        records = ((key, np.array(text)) for key, text in dataset.encode_records().items())
        compress = any(column.compressed for column in get_output_columns(dataset).values())
        write_archive(path, itertools.chain(export_arrays(dataset), records), compress=compress, comment=WRITER_COMMENT)

    def can_read(self, path: Path) -> bool:
        return read_first_bytes(path).startswith(b"PK")

    def is_own_output(self, path: Path, config: Settings) -> bool:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == WRITER_COMMENT or not list_archive_keys(path).isdisjoint(RECORD_KEYS)


def read_headers(archive: zipfile.ZipFile, path: Path) -> dict[str, Column]:
    """Return each member's header, within the limits. A member that is not an array has dtype object."""
    limits.require_at_most(len(archive.infolist()), limits.MAX_KEYS, "keys", path.name)
    headers = {}
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        if key in headers:
            raise PoisonkitError(f"{path.name} holds {key!r} twice. Export it again.")
        shape: tuple[int, ...] = ()
        dtype = np.dtype(object)
        if key != member.filename:
            with archive.open(member) as stream:
                is_version_1 = npy.read_magic(stream) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)
                stored_bytes = member.file_size - stream.tell()
            # The checksum is verified only on reaching a member's end, which a shorter shape would never do.
            if not dtype.hasobject and limits.count_bytes([Column(key, dtype, shape)]) != stored_bytes:
                raise ValueError(f"{key!r} declares shape {shape} but holds {stored_bytes:,} bytes")
        headers[key] = Column(key, dtype, shape, member.compress_type != zipfile.ZIP_STORED)
    limits.require_plausible_size(limits.count_bytes(headers.values()), path.stat().st_size, path.name)
    return headers


def read_member(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as stream:
        return npy.read_array(stream, allow_pickle=False)


def read_npz_extra_keys(path: Path, skip: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the members outside `skip`. A pickled one is not read, and is yielded as a 0-d object array."""
    skipped = {*skip, *RECORD_KEYS}
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        for key, header in read_headers(archive, path).items():
            if key not in skipped:
                yield key, np.empty((), object) if header.dtype.hasobject else read_member(archive, key)


def list_archive_keys(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def write_archive(
    path: Path, arrays: Iterable[tuple[str, np.ndarray | bytes]], *, compress: bool = False, comment: bytes = b""
) -> None:
    """As `np.savez`, but one array at a time and with any key. Members have no timestamp, for equal bytes.

    Bytes are an encoded `.npy` member.
    """
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as archive:
        archive.comment = comment
        for key, values in arrays:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as stream:
                if isinstance(values, bytes):
                    stream.write(values)
                else:
                    npy.write_array(stream, values.view(npy.drop_metadata(values.dtype)), allow_pickle=False)
