"""Digests of code, so that a cached result is not reused after the code that produced it has changed."""

import hashlib
import inspect
import site
import sys
from collections.abc import Iterable, Mapping, Set
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

PACKAGE = "poisonkit"
SCALAR_TYPES = (type(None), type(...), int, float, complex, str, bytes, range, slice, PurePath, np.generic, np.dtype)


@cache
def hash_package_source(*patterns: str) -> str:
    """Of the files in this package that match the glob `patterns`."""
    return _hash_files(path for pattern in patterns for path in Path(__file__).parent.glob(pattern))


def is_builtin(definition: object) -> bool:
    return _get_package_name(definition) == PACKAGE


def hash_code(definition: object) -> str:
    """Of a plug-in's function, class or callable object, and of the code and values that it refers to.

    It reads bytecode, so it also covers a notebook's definitions, and ignores comments. An installed plug-in counts by
    its package's source, and other installed packages by their versions. It cannot see a file that the code reads, or
    a module that it imports within a function.
    """
    inner = definition
    while isinstance(inner, partial):
        inner = inner.func
    describer = _Describer(_get_package_name(inner))
    return hashlib.sha256(repr(describer.describe_value(definition)).encode(errors="backslashreplace")).hexdigest()[:16]


class _Describer:
    def __init__(self, plugin_package: str) -> None:
        self._plugin_package = plugin_package
        self._visited: dict[int, tuple[int, object]] = {}  # holding each object keeps its id unique

    def describe_value(self, value: Any) -> Any:
        if isinstance(value, SCALAR_TYPES):
            return repr(value)
        if isinstance(value, tuple):
            return tuple(map(self.describe_value, value))
        if isinstance(value, Set):  # its order differs between processes
            return sorted(repr(_Describer(self._plugin_package).describe_value(item)) for item in value)
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return (
                value.co_code,
                value.co_exceptiontable,
                value.co_names,
                signature,
                self.describe_value(value.co_consts),
            )
        if id(value) in self._visited:
            return "reference", self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        if isinstance(value, list):
            return list(map(self.describe_value, value))
        if isinstance(value, Mapping):
            return [(self.describe_value(key), self.describe_value(item)) for key, item in list(value.items())]
        if isinstance(value, type | FunctionType | ModuleType):
            return self._describe_definition(value)
        return self.describe_value(type(value)), self.describe_value(self._get_state(value))

    def _describe_definition(self, value: Any) -> Any:
        package = _get_package_name(value)
        is_generated_class = isinstance(value, type) and package in ("abc", "types") and not _is_exported(value)
        if isinstance(value, ModuleType) or (_is_library(package) and not is_generated_class):
            name = getattr(value, "__qualname__", value.__name__)
            # A library's decorator or factory may enclose the plug-in's code or values.
            return (
                package,
                name,
                self._get_version(package),
                self.describe_value(_read_closure(value) if "<locals>" in name else ()),
            )
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if not name.startswith("__") or callable(item)}
            defaults = getattr(value, "__struct_defaults__", ())
            return self.describe_value((value.__bases__, tuple(sorted(members.items())), defaults))
        names = sorted(set(_list_names(value.__code__)))
        scopes = [(value.__globals__, _read_closure(value))]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        modules: set[ModuleType] = set()
        for scope, enclosed in scopes:  # grows by the plug-in's modules, whose attributes are among `names`
            values = [*enclosed, *(scope[name] for name in names if name in scope and not name.startswith("__"))]
            parts += values
            for item in values:
                if isinstance(item, ModuleType) and item not in modules and not _is_library(_get_package_name(item)):
                    modules.add(item)
                    scopes.append((vars(item), ()))
        return self.describe_value(tuple(parts))

    def _get_state(self, value: Any) -> Any:
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget
        if isinstance(value, cached_property):
            return value.func
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return str(value.dtype), value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
            return value.dtype, value.shape, content
        if wrapped := getattr(value, "__wrapped__", None):  # staticmethod, classmethod and functools.cache
            return wrapped
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            return getattr(value, "__name__", None)
        if _get_package_name(value) in sys.stdlib_module_names - {"types"}:
            return getattr(value, "_value_", None)  # loggers, locks and streams hold the state of the process
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        return getattr(value, "__dict__", None), [getattr(value, name, None) for name in slots]

    def _get_version(self, package: str) -> str | None:
        if package == PACKAGE or package in sys.stdlib_module_names or not _is_library(package):
            return None
        if package == self._plugin_package:
            return _hash_installed_source(package)
        return str(getattr(sys.modules[package], "__version__", None))


def _is_library(package: str) -> bool:
    """Its objects are not traversed, since they lead to registries and other state of the process."""
    if package == PACKAGE or package in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    directories = *site.getsitepackages(), site.getusersitepackages()
    return package != "__main__" and path.startswith(directories)


@cache
def _hash_installed_source(package: str) -> str:
    path = Path(str(sys.modules[package].__file__))
    return _hash_files(path.parent.rglob("*.py") if path.stem == "__init__" else [path])


def _hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


def _get_package_name(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    definition = value if isinstance(value, type | FunctionType | MethodType) else type(value)
    return str(definition.__module__).partition(".")[0]


def _is_exported(kind: type) -> bool:
    """False for a class from `type(...)` or `types.new_class`, whose `__module__` names the module that built it."""
    return kind in vars(sys.modules[kind.__module__]).values()


def _list_names(code: CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _read_closure(function: object) -> tuple[Any, ...]:
    cells = getattr(function, "__closure__", None) or ()
    return tuple(cell.cell_contents for cell in cells if cell != CellType())  # an empty cell has no contents
