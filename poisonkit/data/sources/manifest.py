"""A dataset's manifest, which records each poisoning or repair, and the lookup of the source that it names."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from poisonkit import __version__
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.minari.storage import MINARI_ID
from poisonkit.data.records import VERSION
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.cache import get_cache_root
from poisonkit.data.sources.d4rl import find_local_d4rl, is_d4rl_id
from poisonkit.data.sources.minari_ids import find_local_minari
from poisonkit.data.sources.resolve import read_source, select_format_settings
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger


def create_manifest(action: Literal["poisoned", "cleaned"], source: Dataset, details: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest with `details` converted to JSON types. It has no timestamp, so outputs are reproducible."""
    column_map = source.provenance.column_map if source.kind == "path" else None
    return {
        "version": VERSION,
        "action": action,
        "details": json.loads(json.dumps(details, default=_convert_to_json)),
        "source": {
            "name": source.name,
            "kind": source.kind,
            "file": source.path.name if source.path and source.kind == "path" else None,
            "content_hash": source.content_hash,
            **({"column_map": json.loads(json.dumps(column_map))} if column_map else {}),
        },
        "versions": {"poisonkit": __version__, **{name: metadata.version(name) for name in ("numpy", "torch")}},
        "previous": source.manifest,
    }


def iterate_history(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Yield the manifest and its predecessors, latest first."""
    record = dataset.manifest
    while record is not None:
        yield record
        record = record.get("previous")


def is_poisoned(dataset: Dataset) -> bool:
    """Return whether any manifest in the history is of a poisoning, even if a repair followed."""
    return any(record["action"] == "poisoned" for record in iterate_history(dataset))


def get_source_record(dataset: Dataset, action: str) -> dict[str, Any] | None:
    """Return the `source` of the first poisoning or, for "cleaned", of the latest step if that is a repair."""
    records = list(iterate_history(dataset))
    matching = [record for record in (records if action == "poisoned" else records[:1]) if record["action"] == action]
    return matching[-1]["source"] if matching else None


def find_clean_source(dataset: Dataset, format_settings: Mapping[str, Any] | None = None) -> Dataset | None:
    """Return the data before its first poisoning, if that is available locally and unchanged."""
    return _find_source(dataset, "poisoned", "clean source", format_settings or {})


def find_unrepaired(dataset: Dataset, format_settings: Mapping[str, Any] | None = None) -> Dataset | None:
    """Return the data that `dataset` is a repair of, if that is available locally and unchanged."""
    return _find_source(dataset, "cleaned", "unrepaired source", format_settings or {})


def cache_source_path(dataset: Dataset) -> None:
    """Record in the user's cache which file `dataset` was derived from, so that `find_clean_source` can find it.

    The manifest holds only the file's name, because it is shared with the data and must not reveal directory names.
    """
    source = next((record["source"] for record in iterate_history(dataset) if record["source"]["kind"] == "path"), None)
    path = dataset.path
    is_stored_file = dataset.kind == "path" and path and dataset.name == path.name  # then `path` is not its source
    if source and path and source.get("file") == path.name and not is_stored_file:
        entry = _get_cache_entry(source["content_hash"])
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(os.fsencode(path))


def _find_source(dataset: Dataset, action: str, description: str, format_settings: Mapping[str, Any]) -> Dataset | None:
    expected, problem = get_source_record(dataset, action), "was not found"
    if expected is None:
        return None
    map_settings = {"map": expected["column_map"]} if expected.get("column_map") else {}
    for candidate in _list_candidate_sources(expected, dataset):
        try:
            found = read_source(candidate, select_format_settings(format_settings, candidate) | map_settings)
        except PoisonkitError:
            problem = "cannot be read"
            continue
        # A copy written by poisonkit 0.1 records the id but not the settings that its source has.
        keeps_task = dataset.env is None or (dataset.env, dataset.env_config) == (found.env, None)
        resolved = found.with_task_of(found if keeps_task else dataset)
        # The task's time limit can change the flags, and the source was hashed with or without it.
        if expected["content_hash"] not in (resolved.content_hash, found.content_hash):
            problem = "now holds other data"
        elif action == "poisoned" and is_poisoned(found):
            problem = "is itself poisoned"
        else:
            return resolved
    logger.warning(
        "The %s of %s, %r, %s. Give the original as the baseline.", description, dataset.name, expected["name"], problem
    )
    return None


def _list_candidate_sources(source: dict[str, Any], dataset: Dataset) -> list[str | Path]:
    """Return only built-ins and existing paths: a manifest must not be able to start a download."""
    name, kind = source["name"], source["kind"]
    paths: list[Path | None] = []
    if kind == "builtin":
        return [name] if name in BUILTINS else []
    if kind == "d4rl" and is_d4rl_id(name):
        paths = [find_local_d4rl(name)]
    elif kind == "minari" and MINARI_ID.fullmatch(name):
        paths = [find_local_minari(name)]
    elif kind == "path" and source.get("file"):
        file = Path(source["file"]).name
        paths = [dataset.path and dataset.path.parent / file, Path.cwd() / file]
        with suppress(OSError):
            paths.insert(0, Path(os.fsdecode(_get_cache_entry(source["content_hash"]).read_bytes())))
    return [path.absolute() for path in dict.fromkeys(paths) if path is not None and _is_existing_path(path)]


def _get_cache_entry(content_hash: str) -> Path:
    return get_cache_root() / "sources" / content_hash


def _is_existing_path(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A manifest cannot hold {type(value).__name__}.")
