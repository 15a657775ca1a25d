"""Output that is checked before the work starts, and written atomically."""

import errno
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from poisonkit.errors import PoisonkitError

PARTIAL_SUFFIX = ".partial"
RENAME_LOCK_TIMEOUT = 60  # seconds
# From flock on a filesystem that has no locks. 524 is Linux's internal ENOTSUPP, which NFS and Lustre pass on.
FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


@dataclass(frozen=True)
class CheckedOutput:
    path: Path
    identity: tuple[int, ...] | None  # of what was at `path` when it was checked; None if nothing was


def check_output(
    path: str | Path,
    *,
    force: bool,
    inputs: Iterable[str | Path | None] = (),
    is_directory: bool = False,
    is_own_output: Callable[[Path], bool] | None = None,
) -> CheckedOutput:
    """Refuse a path that cannot or must not be written. `is_directory` says that the output is itself a directory.

    With `is_own_output`, `force` replaces only a file for which it returns True, or an empty one.
    """
    path = Path(path)
    try:
        identity = _read_identity(path)
        check_not_input(path, inputs)
        if path.is_dir() and not is_directory:
            raise PoisonkitError(f"{path} is a directory. Give the name of the file to write.")
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise PoisonkitError(f"{path} is a device or a pipe. Give the name of a regular file.")
        if identity and is_own_output and not _is_replaceable(path, is_own_output):
            raise PoisonkitError(
                f"{path} already exists and is not poisonkit's output of this kind, so --force does not replace it. "
                "Choose another output path, or delete the file."
            )
        if identity and not force:
            raise PoisonkitError(
                f"{path} already exists. Choose another output path, or pass --force to replace it (force=True)."
            )
        if not path.parent.is_dir():
            raise PoisonkitError(
                f"The directory {path.parent} does not exist. Create it, or choose another output path."
            )
        # Create a file, because permission bits do not reflect read-only mounts or ACLs.
        probe = _make_temporary_path(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise _make_write_error(path, error) from error
    return CheckedOutput(path, identity)


def check_not_input(path: Path, inputs: Iterable[str | Path | None]) -> None:
    for source in inputs:
        if source is not None and _is_overlapping(path, Path(source)):
            raise PoisonkitError(f"Writing {path} would change the input {source}. Choose another output path.")


@contextmanager
def write_outputs(outputs: Sequence[CheckedOutput], obsolete: Sequence[CheckedOutput] = ()) -> Iterator[list[Path]]:
    """Yield a temporary path for each output. If the block succeeds, rename them all and delete `obsolete`.

    Raises if any path has changed since `check_output`, so that of two concurrent writers exactly one succeeds.
    """
    renames = {output.path: _make_temporary_path(output.path) for output in outputs}
    try:
        yield list(renames.values())
        with ExitStack() as locks:
            for directory in sorted({path.parent.resolve() for path in renames}):
                locks.enter_context(_lock_directory(directory))
            for output in (*outputs, *obsolete):
                if _read_identity(output.path) != output.identity:
                    raise PoisonkitError(
                        f"Another process wrote or removed {output.path} while this command ran, so this one wrote "
                        "nothing. Choose another output path, or repeat the command with --force (force=True)."
                    )
            _rename_all(renames, [output.path for output in obsolete])
    except OSError as error:
        raise _make_write_error(" or ".join(map(str, renames)), error) from error
    finally:
        for temporary in renames.values():
            remove_path(temporary)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a sibling path at which to make a file or a directory. It replaces `path` if the block succeeds."""
    path = Path(path)
    temporary = _make_temporary_path(path)
    try:
        yield temporary
        _rename_all({path: temporary})
    except OSError as error:
        raise _make_write_error(path, error) from error
    finally:
        remove_path(temporary)


def acquire_lock(path: Path, timeout: float = -1) -> AbstractContextManager[Any]:
    """Take an exclusive lock between processes, and return a context manager that releases it.

    Raises `TimeoutError` if another process still holds it after `timeout` seconds; a negative `timeout` has no limit.
    On a filesystem without flock, the lock is the existence of `PATH.soft`.
    """
    from filelock import FileLock, SoftFileLock  # slow to import

    try:
        return FileLock(path).acquire(timeout)
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
            raise
    return SoftFileLock(f"{path}.soft").acquire(timeout)


def encode_json(document: Any, indent: int | None = None) -> bytes:
    """Encode as ASCII JSON, with null for NaN and Inf. `json.loads` restores a file name that is not UTF-8."""
    finite_document = json.loads(json.dumps(document), parse_constant=lambda _: None)
    return json.dumps(finite_document, indent=indent).encode()


def remove_path(path: Path) -> None:
    """Remove a file or a directory, ignoring errors."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _lock_directory(directory: Path) -> AbstractContextManager[Any]:
    """A soft lock, since a flock's file would stay among the user's files."""
    from filelock import SoftFileLock

    path = directory / ".poisonkit-output.lock"
    try:
        return SoftFileLock(path).acquire(RENAME_LOCK_TIMEOUT)
    except TimeoutError:
        raise PoisonkitError(f"{path} is held by another process. If none is running, delete it.") from None


def _rename_all(renames: Mapping[Path, Path], obsolete: Sequence[Path] = ()) -> None:
    """Move each temporary path (value) to its final path (key), and restore the old files on a failure.

    All old files are moved away first, so that not even a killed process leaves a mixture of the two.
    """
    are_directories = [stat.S_ISDIR(temporary.stat().st_mode) for temporary in renames.values()]
    if are_directories == [False] and not obsolete:  # atomic for readers too
        [(path, temporary)] = renames.items()
        temporary.replace(path)
        return
    backups = {path: _make_temporary_path(path) for path in (*renames, *obsolete) if os.path.lexists(path)}
    try:
        for path in reversed(backups):
            path.rename(backups[path])
        for path, temporary in renames.items():
            temporary.rename(path)
    except BaseException:
        for path in reversed(list(renames)):
            if not renames[path].exists():
                remove_path(path)
        for path, backup in backups.items():
            if os.path.lexists(backup):
                backup.rename(path)
        raise
    for backup in backups.values():
        remove_path(backup)


def _read_identity(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_replaceable(path: Path, is_own_output: Callable[[Path], bool]) -> bool:
    try:
        return (path.is_file() and path.stat().st_size == 0) or is_own_output(path)
    except Exception:  # each format's parser has errors of its own
        return False


def _make_temporary_path(path: Path) -> Path:
    # The suffix stays last, because NumPy and matplotlib choose the format by it.
    return path.parent / f".{path.stem[:60]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}{path.suffix}"


def _is_overlapping(output: Path, source: Path) -> bool:
    if not os.path.exists(source):  # noqa: PTH110 - Path's raises on a name that is too long
        return False
    if output.exists() and output.samefile(source):
        return True
    output, source = Path(os.path.realpath(output)), Path(os.path.realpath(source))
    return source in output.parents or output in source.parents


def _make_write_error(path: str | Path, error: OSError) -> PoisonkitError:
    cause = os.strerror(error.errno) if error.errno else str(error).split("\n")[0]
    return PoisonkitError(f"Cannot write {path}: {cause}. Check the directory's free space and permissions.")
