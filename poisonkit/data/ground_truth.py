"""The ground truth of a poisoning: which rows were changed, and what they held."""

from __future__ import annotations

import dataclasses
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats import npz
from poisonkit.data.formats.registry import remove_format_suffix
from poisonkit.data.patch import PATCHED_FIELDS, VERSION, Patch, PatchMismatchError
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.schema import FLAG_FIELDS
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import write_atomically
from poisonkit.serialization import require_supported_version


def get_truth_path(dataset_path: str | Path) -> Path:
    """Return NAME.truth.npz, beside the file NAME.SUFFIX or the directory NAME."""
    path = Path(dataset_path)
    return path.parent / f"{remove_format_suffix(path.name)}.truth.npz"


@dataclass(frozen=True, eq=False)
class GroundTruth:
    rows: dict[str, np.ndarray]  # by field, the source's rows whose values or flags changed, or that were removed
    originals: dict[str, np.ndarray]  # by field, those rows' original values
    chosen: np.ndarray  # (rows,) bool: selected by the attack, even if no value changed
    touched: np.ndarray  # (rows,) bool: is new or holds a changed value or flag, like the neighbour of a state
    content_hash: str  # of the poisoned data
    source_hash: str  # of the data that `restore_source` returns
    poisoned_rows: np.ndarray | None = None  # if the row count changed: each source row's index, or NO_ROW
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as "fault" or "trigger", in JSON types

    @classmethod
    def from_datasets(cls, original: Dataset, poisoned: Dataset, chosen: Mapping[str, np.ndarray]) -> GroundTruth:
        chosen_mask = np.zeros(len(poisoned), bool)
        for chosen_rows in chosen.values():
            chosen_mask[np.asarray(chosen_rows) if len(chosen_rows) else []] = True
        undo = Patch.from_datasets(poisoned, original)
        patch = undo if undo.base_rows is None else Patch.from_datasets(original, poisoned)
        touched = patch.mask_changed_rows(len(poisoned))
        return cls(undo.rows, undo.values, chosen_mask, touched, undo.base_hash, undo.result_hash, undo.base_rows)

    @property
    def _undo_patch(self) -> Patch:
        return Patch(self.rows, self.originals, self.content_hash, self.source_hash, self.poisoned_rows)

    def require_match(self, poisoned: Dataset) -> None:
        if poisoned.content_hash != self.content_hash or len(poisoned) != len(self.touched):
            raise PoisonkitError(
                f"This truth file does not belong to {poisoned.name}: their content hashes differ. "
                "Give the .truth.npz that was written with it."
            )

    def restore_source(self, poisoned: Dataset) -> Dataset:
        """Return the data before this poisoning, with its earlier manifest."""
        self.require_match(poisoned)
        try:
            restored = self._undo_patch.apply(poisoned)
        except PatchMismatchError:
            raise _make_inconsistency_error("The truth file") from None
        return restored.replace(manifest=(poisoned.manifest or {}).get("previous"))

    def save(self, path: str | Path) -> None:
        arrays = {key: np.asarray(getattr(self, key)) for key in ("chosen", "touched", "content_hash", "source_hash")}
        for field, rows in self.rows.items():
            arrays |= {f"{field}_rows": rows, f"{field}_original": self.originals[field]}
        if self.poisoned_rows is not None:
            arrays["poisoned_rows"] = self.poisoned_rows
        if self.details:
            arrays["details"] = np.asarray(json.dumps(self.details))
        with write_atomically(path) as temporary:
            npz.write_archive(temporary, {"truth_version": np.array(self._undo_patch.version), **arrays}.items())

    @classmethod
    def load(cls, path: str | Path) -> GroundTruth:
        path = Path(path)
        if not path.is_file():
            raise PoisonkitError(f"There is no truth file {path}. Give the .truth.npz that `generate` wrote.")
        with translate_read_errors(path):
            not_truth = PoisonkitError(f"{path} is not a truth file. Give the .truth.npz that `generate` wrote.")
            if not zipfile.is_zipfile(path):
                raise not_truth
            with zipfile.ZipFile(path) as archive:
                keys = npz.read_headers(archive, path)
                if "truth_version" not in keys:
                    raise not_truth
                require_supported_version(npz.read_member(archive, "truth_version").item(), VERSION, path)
                arrays = {key: npz.read_member(archive, key) for key in keys}
            rows = {field: arrays[f"{field}_rows"] for field in PATCHED_FIELDS if f"{field}_rows" in arrays}
            originals = {field: arrays[f"{field}_original"] for field in rows}
            hashes = str(arrays["content_hash"]), str(arrays["source_hash"])
            details = json.loads(str(arrays.get("details", "{}")))
            truth = cls(
                rows, originals, arrays["chosen"], arrays["touched"], *hashes, arrays.get("poisoned_rows"), details
            )
            if not truth._is_consistent():
                raise _make_inconsistency_error(str(path))
        return truth

    def _is_consistent(self) -> bool:
        for field, rows in self.rows.items():
            original = self.originals[field]
            kind = "b" if field in (*FLAG_FIELDS, "has_next") else "f"
            if rows.dtype.kind != "i" or original.dtype.kind != kind or rows.shape != original.shape[:1]:
                return False
        row_count = len(self.touched)
        if not self.chosen.dtype == self.touched.dtype == bool or not self.chosen.shape == self.touched.shape == (
            row_count,
        ):
            return False
        if self.poisoned_rows is not None:
            return self.poisoned_rows.dtype.kind == "i" and self.poisoned_rows.ndim == 1
        return np.array_equal(self._undo_patch.mask_changed_rows(row_count), self.touched)


def _make_inconsistency_error(name: str) -> PoisonkitError:
    return PoisonkitError(f"{name} is damaged: its parts do not agree. Run `generate` again.")
