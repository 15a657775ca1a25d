"""Converts the exceptions of file libraries to errors that name the file and the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from poisonkit.errors import PoisonkitError


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception from reading `path` to PoisonkitError: the libraries share no base class."""
    try:
        yield
    except PoisonkitError:
        raise
    except PermissionError as error:
        raise PoisonkitError(f"Cannot read {path}: permission denied. Check its permissions.") from error
    except MemoryError as error:
        raise PoisonkitError(f"{path} does not fit in the free memory. Use a smaller part of it.") from error
    except Exception as error:
        cause = str(error).split("\n")[0][:200] or type(error).__name__
        if isinstance(error, OSError) and error.errno == errno.EAGAIN:
            raise PoisonkitError(f"Another program is writing to {path}. Close it there first.") from error
        if "unable to lock file" in str(error):
            raise PoisonkitError(f"Cannot lock {path} ({cause}). Set HDF5_USE_FILE_LOCKING=FALSE.") from error
        raise PoisonkitError(f"{path} is truncated or damaged ({cause}). Copy or download it again.") from error
