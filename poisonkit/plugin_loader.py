"""Executes plug-in code: the files that the user names, and the entry points of installed packages."""

import hashlib
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

ENTRY_POINT_GROUP = "poisonkit.plugins"

PluginPaths = str | Path | Iterable[str | Path]

# The file or entry point that is executing, so that a registry can tell where an entry comes from.
current_origin: ContextVar[str | None] = ContextVar("current_origin", default=None)

_lock = threading.RLock()
_has_scanned_entry_points = False


@dataclass(frozen=True)
class PluginFile:
    """A file with its source, so that a worker on another machine can execute the same code."""

    path: Path
    source: bytes = field(repr=False)

    @property
    def module_name(self) -> str:
        return f"poisonkit_plugin_{hashlib.sha256(bytes(self.path)).hexdigest()[:12]}"

    def execute_source(self) -> ModuleType:
        # Not importlib's loader: its bytecode cache misses an edit of equal length within one second.
        module = ModuleType(self.module_name)
        module.__file__ = str(self.path)
        with _lock, _set_origin(str(self.path)):
            sys.modules[self.module_name] = module
            exec(compile(self.source, self.path, "exec"), vars(module))
            vars(module)["__plugin_file__"] = self
        return module

    def import_module(self) -> ModuleType:
        """Like `execute_source`, unless this process has already executed the same source."""
        with _lock:
            module = sys.modules.get(self.module_name)
            return module if module and getattr(module, "__plugin_file__", None) == self else self.execute_source()


def find_plugin_file(definition: object) -> PluginFile | None:
    """The plug-in file that defines a class or a function, if any."""
    return getattr(sys.modules.get(definition.__module__), "__plugin_file__", None)


def load_plugin_file(path: str | Path) -> ModuleType:
    resolved_path = Path(path).expanduser().resolve()
    if resolved_path.suffix != ".py" or not resolved_path.is_file():
        raise PoisonkitError(f"There is no plug-in file {path}. Give the path of a .py file.")
    return PluginFile(resolved_path, resolved_path.read_bytes()).execute_source()


def load_plugins(paths: PluginPaths) -> list[Path]:
    """Execute each file, which registers its entries for the rest of the process. Returns the paths."""
    unique_paths = list(dict.fromkeys(map(Path, [paths] if isinstance(paths, str | Path) else paths)))
    for path in unique_paths:
        load_plugin_file(path)
    return unique_paths


def load_entry_points() -> None:
    """Import the modules in ENTRY_POINT_GROUP, once. A broken package must not stop commands that do not use it."""
    global _has_scanned_entry_points
    with _lock:
        if _has_scanned_entry_points:
            return
        _has_scanned_entry_points = True
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            try:
                with _set_origin(entry_point.value):
                    entry_point.load()
            except PoisonkitError as error:
                logger.warning("%s", error)


@contextmanager
def _set_origin(origin: str) -> Iterator[None]:
    """Also reports an exception as a failure of that plug-in, with the line at which it was raised."""
    token = current_origin.set(origin)
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == origin]
        location = f" at line {lines[-1]}" if lines else ""
        raise PoisonkitError(f"Loading {origin} failed{location} with {type(error).__name__}: {error}") from error
    finally:
        current_origin.reset(token)
