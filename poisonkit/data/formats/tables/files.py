"""Recognises table files, and stores the records of those that have no metadata in a JSON file beside them."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from poisonkit.data import limits
from poisonkit.data.column_map import get_natural_sort_key
from poisonkit.data.formats.signatures import read_first_bytes
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
SIDECAR_NAME = "poisonkit.json"


class Sidecar(msgspec.Struct):
    sha256: str  # of the files as they were written
    records: dict[str, str]


def has_parquet_signature(path: Path) -> bool:
    return read_first_bytes(path).startswith(b"PAR1")


def list_table_files(directory: Path) -> list[Path]:
    """Return the table files directly in `directory`, in the order of `sort_file_names`."""
    names = [path.name for path in directory.iterdir() if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]
    limits.require_at_most(len(names), limits.MAX_EPISODES, "files", directory.name)
    return [directory / name for name in sort_file_names(names) if not name.startswith(".")]


def require_one_file_type(paths: list[Path], name: str) -> None:
    if len({path.suffix.lower() in PARQUET_SUFFIXES for path in paths}) > 1:
        raise PoisonkitError(f"{name} holds both text and Parquet files. Move one kind to another directory.")


def sort_file_names(names: Iterable[str]) -> list[str]:
    """Sorts `run-2.csv` before `run-2-2.csv`, and both before `run-10.csv`."""
    return sorted(names, key=lambda name: (get_natural_sort_key(name.rpartition(".")[0]), name))


def get_sidecar_path(path: Path) -> Path:
    return path / SIDECAR_NAME if path.is_dir() else path.with_name(f"{path.name}.{SIDECAR_NAME}")


def write_sidecar(path: Path, records: Mapping[str, str]) -> None:
    sidecar = Sidecar(_hash_files(path), dict(records))
    get_sidecar_path(path).write_text(json.dumps(msgspec.to_builtins(sidecar), indent=2), encoding="utf-8")


def read_sidecar(sidecar_path: Path) -> Sidecar | None:
    if not sidecar_path.is_file():
        return None
    with translate_read_errors(sidecar_path):
        limits.require_at_most(sidecar_path.stat().st_size, 4 * limits.MAX_RECORD_BYTES, "bytes", sidecar_path.name)
        return msgspec.json.decode(sidecar_path.read_bytes(), type=Sidecar)


def is_unchanged_output(path: Path) -> bool:
    """Return whether poisonkit wrote `path`, and no file of it has been edited or added since."""
    sidecar = read_sidecar(get_sidecar_path(path))
    return sidecar is not None and sidecar.sha256 == _hash_files(path)


def _hash_files(path: Path) -> str:
    hasher = hashlib.sha256()
    for file in sorted(set(path.iterdir()) - {path / SIDECAR_NAME}) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            hasher.update(hashlib.file_digest(stream, "sha256").digest())
    return hasher.hexdigest()
