"""The rows in which one dataset differs from another."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from poisonkit.data.arrays import find_differing_rows, freeze_array, hash_rows
from poisonkit.data.dataset import FIELDS, Dataset
from poisonkit.data.episodes import NO_ROW
from poisonkit.data.formats import npz
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.transition_arrays import ARRAY_FIELDS
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import write_atomically
from poisonkit.serialization import require_supported_version

VERSION = 2  # version 1 changes values only; a patch that does no more is still stored as that
PATCHED_FIELDS = (*ARRAY_FIELDS, "timestamps")
# Release 0.1.0 stored a patch as the truth file of the opposite change.
RELEASE_0_1_KEYS = {
    "truth_version": "patch_version",
    "content_hash": "base_hash",
    "source_hash": "result_hash",
    **{f"{field}_original": f"{field}_values" for field in FIELDS},
}


class PatchMismatchError(PoisonkitError):
    def __init__(self, dataset_name: str) -> None:
        super().__init__(f"A stored patch is damaged, or is not for {dataset_name}: the content hashes differ.")


@dataclass(frozen=True, eq=False)
class Patch:
    rows: dict[str, np.ndarray]  # by field, the indices of the result's rows that differ
    values: dict[str, np.ndarray]  # by field, the result's values in those rows
    base_hash: str  # the content hash of the dataset that it applies to
    result_hash: str  # that of the dataset that `apply` returns
    base_rows: np.ndarray | None = None  # if the row counts differ: each result row's index in the base, or NO_ROW

    @classmethod
    def from_datasets(cls, base: Dataset, result: Dataset) -> Patch:
        base_rows = None if len(base) == len(result) else _match_rows(base, result)
        rows, values = {}, {}
        for field, old in _get_arrays(base, base_rows).items():
            new = getattr(result, field)
            if old is new or new is None:
                continue
            changed = find_differing_rows(_get_bit_view(new), _get_bit_view(old.astype(new.dtype, copy=False)))
            if old.dtype != new.dtype:
                changed |= find_differing_rows(new, old)
            if field == "next_observations":
                changed &= result.has_next  # a filler is not data
            if changed.any():
                rows[field], values[field] = np.flatnonzero(changed), new[changed]
        return cls(rows, values, base.content_hash, result.content_hash, base_rows)

    @property
    def version(self) -> int:
        return 1 if self.base_rows is None and self.rows.keys() <= set(FIELDS) else VERSION

    def mask_changed_rows(self, row_count: int) -> np.ndarray:
        """Return a mask of the result's rows that are changed or new."""
        mask = np.zeros(row_count, bool) if self.base_rows is None else self.base_rows == NO_ROW
        for rows in self.rows.values():
            mask[rows] = True
        return mask

    def apply(self, base: Dataset) -> Dataset:
        """Raises PatchMismatchError unless `base` and the result have the recorded hashes."""
        if base.content_hash != self.base_hash:
            raise PatchMismatchError(base.name)
        try:
            old_arrays = _get_arrays(base, self.base_rows)
            arrays = {} if self.base_rows is None else dict(old_arrays)
            for field in self.rows.keys() & old_arrays.keys():  # a copy may have been saved without its timestamps
                old, new = old_arrays[field], self.values[field]
                arrays[field] = old.astype(np.result_type(old, new))
                arrays[field][self.rows[field]] = new
        except (IndexError, ValueError):
            raise PatchMismatchError(base.name) from None
        result = replace_arrays(base, arrays)
        if result.content_hash != self.result_hash:
            raise PatchMismatchError(base.name)
        return result if self.base_rows is None else result.replace(layout=None)  # extra keys lack the new rows

    def save(self, path: Path) -> None:
        header = {"patch_version": self.version, "base_hash": self.base_hash, "result_hash": self.result_hash}
        arrays = {key: np.asarray(value) for key, value in header.items()}
        if self.base_rows is not None:
            arrays["base_rows"] = self.base_rows
        for field, rows in self.rows.items():
            arrays |= {f"{field}_rows": rows, f"{field}_values": self.values[field]}
        with write_atomically(path) as temporary:
            npz.write_archive(temporary, arrays.items())

    @classmethod
    def load(cls, path: Path) -> Patch:
        with translate_read_errors(path), zipfile.ZipFile(path) as archive:
            keys = npz.read_headers(archive, path)
            arrays = {RELEASE_0_1_KEYS.get(key, key): npz.read_member(archive, key) for key in keys}
            require_supported_version(arrays["patch_version"].item(), VERSION, path)
            rows = {field: arrays[f"{field}_rows"] for field in PATCHED_FIELDS if f"{field}_rows" in arrays}
            values = {field: arrays[f"{field}_values"] for field in rows}
            return cls(rows, values, str(arrays["base_hash"]), str(arrays["result_hash"]), arrays.get("base_rows"))


def replace_arrays(dataset: Dataset, arrays: Mapping[str, np.ndarray]) -> Dataset:
    """Like `Dataset.replace`, but it freezes `arrays` and updates the fillers of rows without a next observation."""
    arrays = dict(arrays)
    observations, has_next = (arrays.get(field, getattr(dataset, field)) for field in ("observations", "has_next"))
    if arrays.keys() & {"observations", "has_next"} and not has_next.all():
        next_observations = arrays.get("next_observations", dataset.next_observations)
        arrays["next_observations"] = np.where(has_next[:, None], next_observations, observations)
    if dataset.terminal_placeholders is not None and not np.array_equal(has_next, dataset.has_next):
        arrays["terminal_placeholders"] = np.full_like(observations[~has_next], np.nan)
    return dataset.replace(**{field: freeze_array(values) for field, values in arrays.items()})


def _get_arrays(dataset: Dataset, rows: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """NO_ROW in `rows` selects the last row, whose values the patch then overwrites where they differ."""
    arrays = {field: values for field in PATCHED_FIELDS if (values := getattr(dataset, field)) is not None}
    return arrays if rows is None else {field: values[rows] for field, values in arrays.items()}


def _match_rows(base: Dataset, result: Dataset) -> np.ndarray:
    """For each row of `result`, an equal row of `base` or NO_ROW. The k-th occurrence is matched with the k-th."""
    base_hashes, hashes = (hash_rows(*_get_arrays(dataset).values()) for dataset in (base, result))
    base_order, order = np.argsort(base_hashes, kind="stable"), np.argsort(hashes, kind="stable")
    base_hashes, hashes = base_hashes[base_order], hashes[order]
    positions = np.searchsorted(base_hashes, hashes) + np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    is_matched = positions < np.searchsorted(base_hashes, hashes, side="right")
    base_rows = np.full(len(result), NO_ROW)
    base_rows[order[is_matched]] = base_order[positions[is_matched]]
    return base_rows


def _get_bit_view(values: np.ndarray) -> np.ndarray:
    """Comparing bits also finds -0.0 against 0.0, which the content hash distinguishes."""
    return values.view(f"i{values.dtype.itemsize}")
