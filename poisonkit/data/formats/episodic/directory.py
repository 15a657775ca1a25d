"""Paths, metadata files and records of a dataset that is a directory."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from poisonkit.data import limits
from poisonkit.data.column_map import MapConfig
from poisonkit.data.formats.episodic.format import EpisodicFormat
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

RECORDS_FILE = "_poisonkit.json"  # Arrow and Ray skip names that start with an underscore
MAX_METADATA_BYTES = 2**30
_LISTING_KEY = "poisonkit_listing_hash"


class EpisodicDirectoryFormat(EpisodicFormat):
    is_directory = True

    def can_read(self, path: Path) -> bool:
        return (path / self.metadata_file).is_file()

    def is_own_output(self, path: Path, config: MapConfig) -> bool:
        """A directory to which files were added is no longer poisonkit's output."""
        return read_records(path).get(_LISTING_KEY) == _hash_listing(path)


def read_metadata_bytes(path: Path) -> bytes:
    require_file(path)
    limits.require_at_most(path.stat().st_size, MAX_METADATA_BYTES, "bytes of metadata", str(path))
    return path.read_bytes()


def read_json(path: Path) -> Any:
    with translate_read_errors(path):
        return json.loads(read_metadata_bytes(path))


def require_file(path: Path) -> Path:
    if not path.is_file():
        raise PoisonkitError(f"{path} is missing. Download or copy the dataset again.")
    return path


def read_records(directory: Path) -> dict[str, Any]:
    return read_json(directory / RECORDS_FILE) if (directory / RECORDS_FILE).is_file() else {}


def write_records(directory: Path, records: Mapping[str, str]) -> None:
    """Call it last: it records which files the directory holds."""
    document = {**records, _LISTING_KEY: _hash_listing(directory)}
    (directory / RECORDS_FILE).write_text(json.dumps(document), encoding="utf-8")


def join_inside(directory: Path, relative_path: str) -> Path:
    """Return `directory / relative_path`, a path from untrusted metadata, unless its text leads elsewhere."""
    windows_path = PureWindowsPath(relative_path)  # splits at both kinds of separator
    if windows_path.anchor or ".." in windows_path.parts or not windows_path.parts:
        raise PoisonkitError(
            f"The metadata of {directory} names the path {relative_path!r:.200}, which is outside that directory. "
            "Correct the metadata."
        )
    return directory / relative_path


def resolve_inside(directory: Path, relative_path: str) -> Path:
    """Like `join_inside`, and also refuse a symbolic link that leaves the dataset."""
    path = join_inside(directory, relative_path)
    if not _is_part_of(directory, path):
        raise PoisonkitError(f"{path} is a link to {path.resolve()}, outside the dataset. Replace it with a copy.")
    return path


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def copy_other_files(source: Path, target: Path, is_skipped: Callable[[str], bool]) -> list[str]:
    """Copy what `target` lacks, such as a licence, but no hidden directory. Return the relative paths."""
    copied = []
    for relative_path in list_files(source, include_hidden=False):
        path = source / relative_path
        if relative_path == RECORDS_FILE or is_skipped(relative_path) or (target / relative_path).exists():
            continue
        if path.is_file() and _is_part_of(source, path):
            copy_file(path, target / relative_path)
            copied.append(relative_path)
        else:
            logger.warning("%s is not a file inside the dataset, and is left out.", path)
    return copied


def list_files(directory: Path, *, include_hidden: bool) -> Iterator[str]:
    """Yield the relative path of everything but directories. A link to a directory is listed, not followed."""
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = sorted(name for name in directory_names if include_hidden or not name.startswith("."))
        links = [name for name in directory_names if Path(parent, name).is_symlink()]
        prefix = Path(parent).relative_to(directory)
        yield from ((prefix / name).as_posix() for name in sorted(file_names + links))


def _is_part_of(directory: Path, path: Path) -> bool:
    """In a Hugging Face cache, `REPOSITORY/snapshots/COMMIT/` links to `REPOSITORY/blobs/` or the shared `blobs/`."""
    root, real_path = directory.resolve(), path.resolve()
    snapshots = [parent for parent in root.parents if parent.name == "snapshots"]
    blob_directories = [owner / "blobs" for parent in snapshots for owner in list(parent.parents)[:2]]
    return any(real_path.is_relative_to(allowed) for allowed in (root, *blob_directories))


def _hash_listing(directory: Path) -> str:
    paths = [path for path in list_files(directory, include_hidden=True) if path != RECORDS_FILE]
    return hashlib.sha256(json.dumps(paths).encode()).hexdigest()
