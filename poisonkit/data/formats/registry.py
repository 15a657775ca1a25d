"""The registered formats, and the choice among them for an input or an output."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from poisonkit.data.column_map import UnmatchedPatternError
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.episodic_formats import EPISODIC_FORMATS
from poisonkit.data.formats.hdf5 import Hdf5Format
from poisonkit.data.formats.minari.storage import is_minari_id
from poisonkit.data.formats.npz import NpzFormat
from poisonkit.data.formats.signatures import diagnose_content
from poisonkit.data.formats.tables.format import ParquetFormat, TableDirectoryFormat, TextFormat
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError
from poisonkit.registry import Registry

DEFAULT_FORMAT = "hdf5"


def _validate_format(name: str, entry: Format) -> None:
    if not isinstance(entry, Format):
        raise PoisonkitError(f"The format {name!r} is {entry!r}; expected an instance of a subclass of Format.")
    suffixes = entry.suffixes
    if not isinstance(suffixes, tuple) or not all(
        suffix[:1] == "." and suffix == suffix.lower() for suffix in suffixes
    ):
        raise PoisonkitError(f"suffixes of {name!r} is {suffixes!r}; expected a lower-case tuple such as ('.csv',).")


FORMATS: Registry[Format] = Registry(
    "format",
    {
        "hdf5": Hdf5Format(),
        "npz": NpzFormat(),
        "csv": TextFormat("csv", ",", (".csv", ".txt")),
        "tsv": TextFormat("tsv", "\t", (".tsv",)),
        "parquet": ParquetFormat(),
        "tables": TableDirectoryFormat(),
        **EPISODIC_FORMATS,
    },
    _validate_format,
)


def detect_format(path: Path) -> str:
    """Return the format of the existing `path`. Later entries go first, so a plug-in can specialise HDF5 or zip."""
    with translate_read_errors(path):
        for name in reversed(list(FORMATS)):
            if FORMATS[name].can_read(path):
                return name
    if path.is_dir():
        raise PoisonkitError(f"{path} is neither a dataset directory nor holds CSV, TSV or Parquet files. Give one.")
    raise diagnose_content(
        path, f"is in none of the formats {', '.join(FORMATS)}. Convert it, or load a plug-in that adds its format."
    )


def accepts_column_map(name: str) -> bool:
    return "map" in FORMATS.get_config_type(name).__struct_fields__


def read_dataset(path: Path, settings: Mapping[str, Any] | None = None) -> Dataset:
    """Read `path` in its detected format, whose config is parsed from `settings`."""
    name = detect_format(path)
    if "map" in (settings or {}) and not accepts_column_map(name):
        raise UnmatchedPatternError(f"{path} is in {name} format, which takes no column map. Leave out --map.")
    config = FORMATS.parse_config(name, settings or {})
    with translate_read_errors(path):
        dataset = FORMATS[name].read(path, config)
    if not isinstance(dataset, Dataset):
        raise PoisonkitError(f"read of the format {name!r} returned a {type(dataset).__name__}; expected a Dataset.")
    dataset_name = path.name if dataset.name == "arrays" else dataset.name
    return dataset.replace(
        name=dataset_name,
        kind="path",
        path=(dataset.path or path).absolute(),
        column_map=getattr(config, "map", None) or None,
    )


def find_copy_format(source: object) -> str | None:
    """Return the format in which a copy of `source`, a Dataset or a path, is written by default, if it has one."""
    name = None
    if isinstance(source, Dataset) and source.layout:
        name = source.layout.format
    elif isinstance(source, str | Path) and source != "":
        with suppress(PoisonkitError, RuntimeError):  # reading the source reports the error
            name = detect_format(Path(source).expanduser())
        name = name or ("minari" if is_minari_id(str(source)) else None)
    return name if name and name in FORMATS and FORMATS[name].is_writable else None


def resolve_format(path: Path, format: str | None, source: object = None) -> str:
    """Return the format of the output `path`: `format`, else that of `source` if the name suits it, else the name's."""
    matching_format = find_format_by_name(path)
    is_unclaimed = matching_format is None or FORMATS[matching_format].is_directory
    if format is None and (name := find_copy_format(source)):
        accepts_any_name = FORMATS[name].is_directory and not FORMATS[name].default_suffix
        format = name if FORMATS[name].is_output_name(path) or (accepts_any_name and is_unclaimed) else None
    format = format or matching_format or DEFAULT_FORMAT
    entry = FORMATS.get_entry(format)
    if not entry.is_writable:
        raise PoisonkitError(f"The format {format!r} is read-only. Write another one, such as {DEFAULT_FORMAT}.")
    if not (entry.is_output_name(path) or not entry.suffixes or (format == DEFAULT_FORMAT and is_unclaimed)):
        raise PoisonkitError(
            f"{path.name} is a misleading name for a file in {format} format. End it in {entry.default_suffix}."
        )
    return format


def get_default_suffix(source: str, format: str | None = None) -> str:
    """Return the suffix for a copy of `source` in `format`, by default the source's own."""
    return FORMATS.get_entry(format or find_copy_format(source) or DEFAULT_FORMAT).default_suffix


def remove_format_suffix(name: str) -> str:
    """Remove only the suffix of a registered format: `rate0.5` has none."""
    suffixes = [suffix for entry in FORMATS.values() for suffix in entry.suffixes if name.lower().endswith(suffix)]
    return name[: -max(map(len, suffixes))] if suffixes else name


def find_format_by_name(path: Path) -> str | None:
    return next((name for name, entry in FORMATS.items() if entry.is_output_name(path)), None)
