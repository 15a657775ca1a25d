"""The change file: what `clean` changed or dropped, from which the source can be restored. It holds only arrays."""

from __future__ import annotations

import dataclasses
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.arrays import freeze_array
from poisonkit.data.dataset import Dataset
from poisonkit.data.episode_keys import is_named_like_boundaries
from poisonkit.data.extra_keys import convert_extra_keys
from poisonkit.data.formats import npz
from poisonkit.data.layout import Layout, is_per_row
from poisonkit.data.patch import Patch, PatchMismatchError
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.schema import FIELDS, FLAG_FIELDS
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import encode_json
from poisonkit.progress import logger
from poisonkit.serialization import require_supported_version

VERSION = 1
MASK_KEYS = (*FLAG_FIELDS, "has_next")
DROPPED_ROWS_PREFIX, WHOLE_KEY_PREFIX = "dropped_rows/", "whole_keys/"  # of the source's extra keys


def get_changes_path(dataset_path: str | Path) -> Path:
    return Path(f"{Path(dataset_path)}.changes.npz")


def is_own_changes(path: Path) -> bool:
    return "changes_version" in npz.list_archive_keys(path)


@dataclass(frozen=True, eq=False)
class Changes:
    """`arrays` is the content of the file, as docs/audit.md lists it. Row indices are those of the source."""

    arrays: dict[str, np.ndarray]

    @classmethod
    def from_datasets(cls, source: Dataset, cleaned: Dataset, kept: np.ndarray, findings: Sequence[Any]) -> Changes:
        arrays = {"kept": kept} | {key: getattr(source, key) for key in MASK_KEYS}
        for key in ("terminal_placeholders", "timestamps"):
            if (values := getattr(source, key)) is not None:
                arrays[key] = values[~kept] if key == "timestamps" else values
        undo = Patch.from_datasets(_insert_dropped_rows(cleaned, arrays), source)
        for field, rows in undo.rows.items():
            arrays |= {f"{field}_rows": rows, f"{field}_original": undo.values[field]}
        for key, values in () if kept.all() else convert_extra_keys(source):
            if is_named_like_boundaries(key):
                arrays[WHOLE_KEY_PREFIX + key] = values
            elif is_per_row(key, values.shape, len(source)):
                arrays[DROPPED_ROWS_PREFIX + key] = values[~kept]
        header = {"changes_version": VERSION, "content_hash": cleaned.content_hash, "source_hash": source.content_hash}
        return cls(
            {key: np.array(value) for key, value in (header | {"findings": encode_json(findings)}).items()} | arrays
        )

    def restore_source(self, cleaned: Dataset) -> Dataset:
        """Return the data before the repair, with its earlier manifest."""
        arrays = self.arrays
        try:
            if cleaned.content_hash != str(arrays["content_hash"]):
                raise PoisonkitError(
                    f"This change file does not belong to {cleaned.name}: their content hashes differ. "
                    "Give the .changes.npz that was written with it."
                )
            base = _insert_dropped_rows(cleaned, arrays)
            rows = {field: arrays[f"{field}_rows"] for field in FIELDS if f"{field}_rows" in arrays}
            originals = {field: arrays[f"{field}_original"] for field in rows}
            restored = Patch(rows, originals, base.content_hash, str(arrays["source_hash"])).apply(base)
            layout = cleaned.layout if arrays["kept"].all() else self._restore_layout(cleaned)
        except (PatchMismatchError, LookupError, TypeError, ValueError):
            raise PoisonkitError(f"The change file of {cleaned.name} is damaged: its parts do not agree.") from None
        return restored.replace(layout=layout, manifest=(cleaned.manifest or {}).get("previous"))

    def save(self, path: Path) -> None:
        npz.write_archive(path, self.arrays.items())

    @classmethod
    def load(cls, path: Path) -> Changes:
        with translate_read_errors(path):
            if not (path.is_file() and zipfile.is_zipfile(path) and is_own_changes(path)):
                raise PoisonkitError(f"There is no change file at {path}. Give the .changes.npz that `clean` wrote.")
            with zipfile.ZipFile(path) as archive:
                keys = npz.read_headers(archive, path)
                require_supported_version(npz.read_member(archive, "changes_version").item(), VERSION, path)
                return cls({key: npz.read_member(archive, key) for key in keys})

    def _restore_layout(self, cleaned: Dataset) -> Layout | None:
        """Return a layout that holds the source's extra keys in memory, since no file has all of their rows."""
        if (layout := cleaned.layout) is None:
            return None
        return Layout(
            "arrays",
            len(self.arrays["kept"]),
            layout.columns,
            inferred_timeouts=None if layout.inferred_timeouts is None else np.empty(0, int),
            extra_arrays=dict(self._restore_extra_keys(cleaned)),
            column_map=layout.column_map,
            timestamp_key=layout.timestamp_key,
        )

    def _restore_extra_keys(self, cleaned: Dataset) -> Iterator[tuple[str, np.ndarray]]:
        for key, values in convert_extra_keys(cleaned):
            if WHOLE_KEY_PREFIX + key in self.arrays:
                yield key, self.arrays[WHOLE_KEY_PREFIX + key]
            elif DROPPED_ROWS_PREFIX + key in self.arrays:
                yield key, _merge_rows(values, self.arrays[DROPPED_ROWS_PREFIX + key], self.arrays["kept"])
            elif is_per_row(key, values.shape, len(cleaned)):
                logger.warning("The change file has no values of %r for the dropped rows, so it is left out.", key)
            else:
                yield key, values


def _insert_dropped_rows(cleaned: Dataset, arrays: dict[str, np.ndarray]) -> Dataset:
    """Return `cleaned` with the source's length and flags, and with zeros in the dropped rows."""
    kept = arrays["kept"]
    changes: dict[str, Any] = {key: arrays[key] for key in MASK_KEYS}
    for field in FIELDS:
        values = getattr(cleaned, field)
        changes[field] = _merge_rows(values, np.zeros((), values.dtype), kept)
    is_filler = ~arrays["has_next"]
    changes["next_observations"][is_filler] = changes["observations"][is_filler]
    for field in FIELDS:
        freeze_array(changes[field])
    has_timestamps = cleaned.timestamps is not None and "timestamps" in arrays
    return dataclasses.replace(
        cleaned,
        **changes,
        terminal_placeholders=arrays.get("terminal_placeholders"),
        timestamps=_merge_rows(np.asarray(cleaned.timestamps), arrays["timestamps"], kept) if has_timestamps else None,
    ).replace(kind="arrays")


def _merge_rows(kept_values: np.ndarray, dropped_values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    values = np.empty((len(kept), *kept_values.shape[1:]), np.result_type(kept_values, dropped_values))
    values[kept], values[~kept] = kept_values, dropped_values
    return values
