"""Encodes a Dataset's arrays with the keys, dtypes and shapes of its source: the inverse of the parser."""

from collections.abc import Iterator

import numpy as np

from poisonkit.data.arrays import is_representable
from poisonkit.data.dataset import Dataset
from poisonkit.data.extra_keys import convert_extra_keys
from poisonkit.data.flat.aliases import get_width
from poisonkit.data.layout import Column, Layout
from poisonkit.data.schema import FIELDS
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger


def get_output_columns(dataset: Dataset) -> dict[str, Column]:
    """Return the columns of a flat copy, keyed like `Layout.columns`: the source's, or D4RL's if it was not flat."""
    layout = dataset.layout or Layout("arrays", len(dataset))
    inferred, stored = layout.inferred_timeouts, dataset.schema.fields
    if not layout.columns:
        needed = [*(field for field in FIELDS if field in stored), "terminals", "timeouts"]
    else:
        has_new_ends = inferred is not None and (
            layout.has_episode_ends
            or layout.columns.keys().isdisjoint(("terminals", "ends"))
            or layout.kept is not None
            or not np.array_equal(inferred, np.flatnonzero(dataset.timeouts))
        )
        is_needed = {
            "rewards": "rewards" in stored,
            "timeouts": has_new_ends,
            "terminals": "ends" not in layout.columns and (dataset.terminals.any() or bool(layout.source_keys)),
        }
        needed = [field for field in is_needed if is_needed[field] and field not in layout.columns]
    if dataset.timestamps is not None and layout.timestamp_key is None:
        needed.append("timestamps")
    return layout.columns | {field: _make_default_column(dataset, field) for field in needed}


def get_field_values(dataset: Dataset, field: str) -> np.ndarray:
    """Return `field` as a source stores it. A key of `Layout.columns` gives the whole field that it is part of."""
    field = field.partition(":")[0]
    if field == "ends":
        return dataset.terminals | dataset.timeouts
    if field == "timeouts" and not (dataset.layout and dataset.layout.columns):
        return dataset.timeouts & ~dataset.terminals  # Gymnasium may set both, which d3rlpy's `MDPDataset` rejects
    if field == "actions" and dataset.categories:
        return dataset.actions + dataset.categories.start
    return dataset.restore_next_observations() if field == "next_observations" else getattr(dataset, field)


def encode_column(dataset: Dataset, field: str, column: Column) -> np.ndarray:
    values = get_field_values(dataset, field).reshape(len(dataset), -1)
    values = values[:, column.start : column.start + get_width(column)].reshape(len(dataset), *column.shape[1:])
    if is_representable(values, column.dtype):
        return values.astype(column.dtype, copy=False)
    logger.warning("%r is written as %s, because %s cannot hold its values.", column.key, values.dtype, column.dtype)
    return values


def export_arrays(dataset: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each key of a flat copy with its values: the transitions as the source stores them, then its extra keys."""
    columns = get_output_columns(dataset)
    for field, column in columns.items():
        yield column.key, encode_column(dataset, field, column)
    column_keys = {column.key for column in columns.values()}
    yield from ((key, values) for key, values in convert_extra_keys(dataset) if key not in column_keys)


def find_first_broken_link(dataset: Dataset) -> int | None:
    """Return the first row inside an episode whose next observation is not the following row's observation."""
    broken = ~dataset.linked & ~dataset.episode_ends
    return int(broken.argmax()) if broken.any() else None


def check_flat_output(dataset: Dataset, *, per_transition: bool) -> None:
    if "next_observations" in get_output_columns(dataset):
        return
    if (
        per_transition
        or find_first_broken_link(dataset) is not None
        or (dataset.has_next == dataset.episode_ends).any()
    ):
        raise PoisonkitError(
            f"{dataset.name} stores no next_observations, so a next state cannot differ from the following row's "
            "state. Leave out --per-transition (per_transition=), or add next_observations to the source."
        )


def _make_default_column(dataset: Dataset, field: str) -> Column:
    values = getattr(dataset, field)
    return Column(
        field, np.dtype(np.int64) if field == "actions" and dataset.categories else values.dtype, values.shape
    )
