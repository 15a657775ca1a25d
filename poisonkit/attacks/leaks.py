"""Finds the extra keys that still hold the values that an attack changed, such as D4RL's `infos/qvel`."""

import numpy as np

from poisonkit.data.dataset import FIELDS, Dataset
from poisonkit.data.extra_keys import read_extra_keys
from poisonkit.data.ground_truth import GroundTruth
from poisonkit.data.layout import is_per_row

SAMPLE_ROWS = 64


def find_unpoisoned_keys(source: Dataset, truth: GroundTruth) -> list[str]:
    layout = source.layout
    if layout is None or (layout.file and not layout.file.is_unchanged()):
        return []  # no extra key can reach a copy
    if truth.poisoned_rows is not None:
        return []  # the extra keys gained or lost the same rows
    keys, changed_rows = [], {name: rows for name, rows in truth.rows.items() if name in FIELDS}
    for key, values in read_extra_keys(layout):
        if values.dtype.kind not in "fiu":
            continue
        if is_per_row(key, values.shape, layout.rows):
            values = values if layout.kept is None else values[layout.kept]
            is_leak = any(_has_equal_column(values, getattr(source, name), rows) for name, rows in changed_rows.items())
        else:
            returns = source.episode_returns
            is_leak = "rewards" in truth.rows and values.shape == returns.shape and np.allclose(values, returns, atol=0)
        if is_leak:
            keys.append(key)
    return keys


def _has_equal_column(extra: np.ndarray, original: np.ndarray, changed_rows: np.ndarray) -> bool:
    """Whether a column of `extra` equals one of `original` in most sampled rows: tasks clip some observations."""
    rows = changed_rows[:: len(changed_rows) // SAMPLE_ROWS + 1]
    extra_sample = extra[rows].reshape(len(rows), extra[0].size).astype(float)
    original_columns = original.reshape(len(original), -1)
    for index, column in enumerate(original_columns[rows].T):
        # Equal to the median, a value could match by chance: sparse columns are mostly 0.
        typical = np.median(original_columns[:: len(original) // SAMPLE_ROWS + 1, index])
        distinctive = column != typical
        if distinctive.any():
            with np.errstate(over="ignore"):
                dtype = np.float16 if original.dtype == np.float16 else np.float32
                is_equal = extra_sample[distinctive].astype(dtype) == column[distinctive, None].astype(dtype)
            if (is_equal.mean(axis=0) > 0.5).any():
                return True
    return False
