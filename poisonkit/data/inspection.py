"""Describes how a dataset was read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poisonkit.data.arrays import iterate_blocks
from poisonkit.data.dataset import Dataset
from poisonkit.data.flat.aliases import list_parts
from poisonkit.data.formats.registry import detect_format
from poisonkit.data.layout import Layout
from poisonkit.data.schema import FIELDS, FLAG_FIELDS


def describe_dataset(dataset: Dataset, notices: Sequence[str] = ()) -> dict[str, Any]:
    """Return a JSON-compatible summary. `notices` are the messages that reading `dataset` logged."""
    layout, schema, lengths = dataset.layout or Layout("arrays", len(dataset)), dataset.schema, dataset.episodes.lengths
    fields: list[str] = [field for field in ("observations", "actions", "rewards") if field in schema.fields]
    columns = {field: _describe_columns(getattr(dataset, field), schema.get_column_names(field)) for field in fields}
    if dataset.timestamps is not None:
        columns["timestamps"] = _describe_columns(dataset.timestamps, ["timestamps"])
    # A plug-in format builds its dataset from arrays.
    is_plugin_file = layout.format == "arrays" and dataset.kind == "path"
    notes = [note for note in layout.notes if not any(note in notice for notice in notices)]
    return {
        "source": dataset.name,
        "format": detect_format(dataset.path) if is_plugin_file and dataset.path else layout.format,
        "env": dataset.env,
        "note": dataset.note,
        "history": dataset.manifest and dataset.manifest["action"],
        "content_hash": dataset.content_hash,
        "rows": len(dataset),
        "episodes": len(lengths),
        "episode_lengths": {"min": int(lengths.min()), "median": float(np.median(lengths)), "max": int(lengths.max())},
        "terminal_episodes": int(dataset.terminals.sum()),
        "category_count": schema.actions.category_count,
        "keys": _list_source_keys(layout),
        "columns": columns,
        "missing_fields": [field for field in (*FIELDS, *FLAG_FIELDS) if field not in schema.fields],
        "notices": [*notices, *notes],
        "ignored_keys": list(layout.ignored_keys),
    }


def _list_source_keys(layout: Layout) -> dict[str, list[str]]:
    """Return the source's columns or keys by field. It is empty for a format that fixes them."""
    if layout.source_keys is not None:
        return layout.source_keys
    return {
        field: [part.key for part in list_parts(layout.columns, field)] for field in layout.columns if ":" not in field
    }


def _describe_columns(values: np.ndarray, names: Sequence[str]) -> list[dict[str, Any]]:
    """The range of a column is that of its finite values, or None if it has none."""
    matrix = values.reshape(len(values), -1)
    low, high, finite_counts = np.full(len(names), np.inf), np.full(len(names), -np.inf), np.zeros(len(names), int)
    for rows in iterate_blocks(matrix):
        block = np.ascontiguousarray(matrix[rows].T)
        is_finite = np.isfinite(block)
        low = np.minimum(low, block.min(axis=1, where=is_finite, initial=np.inf))
        high = np.maximum(high, block.max(axis=1, where=is_finite, initial=-np.inf))
        finite_counts += is_finite.sum(axis=1)
    return [
        {
            "name": name,
            "min": minimum if count else None,
            "max": maximum if count else None,
            "non_finite": len(values) - count,
        }
        for name, minimum, maximum, count in zip(
            names, low.tolist(), high.tolist(), finite_counts.tolist(), strict=True
        )
    ]
