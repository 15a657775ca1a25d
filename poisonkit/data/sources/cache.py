"""The cache of files that are slow to build and safe to delete: built-in datasets, downloads and critics."""

import atexit
import glob
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import PARTIAL_SUFFIX, acquire_lock, check_output, remove_path, write_atomically
from poisonkit.progress import logger

EntryT = TypeVar("EntryT")


def get_cache_root() -> Path:
    configured_directory = os.environ.get("POISONKIT_CACHE")
    # A dedicated subdirectory, so that `clear_cache` cannot delete the user's files.
    return (
        Path(configured_directory).expanduser() / "poisonkit-cache"
        if configured_directory
        else platformdirs.user_cache_path("poisonkit", False)
    )


def load_cached(relative_name: str, build: Callable[[Path], None], read: Callable[[Path], EntryT]) -> EntryT:
    """Read an entry, building it first if it is absent or damaged.

    `build` makes a file or a directory at the path that it is given. One process builds while the others wait.
    If `read` raises PoisonkitError, the entry counts as damaged only if its bytes have changed since it was built.
    """
    entry = get_cache_root() / relative_name
    if os.access(entry, os.R_OK):
        with suppress(PoisonkitError):
            return read(entry)
    entry = _find_writable_path(relative_name)
    with _lock_entry(entry):
        if entry.exists():
            try:
                return read(entry)
            except PoisonkitError as error:
                if not _is_damaged(entry):
                    raise _add_cache_remedy(error, entry) from error
                logger.warning("The cached %s is damaged; rebuilding it.", relative_name)
        for partial_path in entry.parent.glob(
            f".{glob.escape(entry.stem)}.????????{PARTIAL_SUFFIX}{glob.escape(entry.suffix)}"
        ):
            remove_path(partial_path)  # from a process that was killed
        with write_atomically(entry) as temporary:
            build(temporary)
            _get_checksum_path(entry).write_bytes(_compute_checksum(temporary))
        try:
            return read(entry)
        except PoisonkitError as error:
            raise _add_cache_remedy(error, entry) from error


def get_cache_size() -> int:
    """Return the size of the cache in bytes."""
    size = 0
    for path in get_cache_root().rglob("*"):
        with suppress(OSError):  # another process may be renaming it
            size += path.stat().st_size if path.is_file() else 0
    return size


def clear_cache() -> int:
    """Remove every entry, and return the bytes freed."""
    size = get_cache_size()
    for path in get_cache_root().glob("*"):
        remove_path(path)
    if get_cache_size():
        raise PoisonkitError(
            f"Cannot clear all of {get_cache_root()}. Check its permissions, and that no run is using it."
        )
    return size


def _lock_entry(entry: Path) -> AbstractContextManager[Any]:
    path = Path(f"{entry}.lock")
    try:
        return acquire_lock(path, timeout=1)
    except TimeoutError:
        logger.info("Waiting for another process to finish %s. If none is running, delete %s*.", entry.name, path)
        return acquire_lock(path)


def _get_checksum_path(entry: Path) -> Path:
    return Path(f"{entry}.sha256")


def _compute_checksum(entry: Path) -> bytes:
    hasher = hashlib.sha256()
    for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
        if path.is_file():
            with path.open("rb") as stream:
                hasher.update(hashlib.file_digest(stream, "sha256").digest())
    return hasher.hexdigest().encode()


def _is_damaged(entry: Path) -> bool:
    """Return whether `entry` differs from its checksum; False if either cannot be read."""
    try:
        return _get_checksum_path(entry).read_bytes() != _compute_checksum(entry)
    except OSError:
        return False


def _add_cache_remedy(error: PoisonkitError, entry: Path) -> PoisonkitError:
    return PoisonkitError(f"{error}\nThe cached copy is kept; delete {entry} to rebuild it.")


def _find_writable_path(relative_name: str) -> Path:
    entry = get_cache_root() / relative_name
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        check_output(entry, force=True, is_directory=True)
    except (OSError, PoisonkitError):
        entry = _create_temporary_cache(get_cache_root()) / relative_name
        entry.parent.mkdir(parents=True, exist_ok=True)
    return entry


@cache
def _create_temporary_cache(root: Path) -> Path:
    logger.warning(
        "Cannot write to %s, so nothing is kept after this run. Set POISONKIT_CACHE to a writable directory.", root
    )
    directory = Path(tempfile.mkdtemp(prefix="poisonkit-"))
    atexit.register(remove_path, directory)
    return directory
