"""Reads the columns of each field of a table as one array."""

import numpy as np
import pyarrow as pa

from poisonkit.data import limits
from poisonkit.data.arrow import get_element_type
from poisonkit.data.column_map import format_keys, normalize_name
from poisonkit.data.flat.aliases import DONE_KEYS
from poisonkit.data.flattening import build_column_names, join_columns, make_printable
from poisonkit.data.formats.tables.cells import is_text_type
from poisonkit.data.formats.tables.columns import FieldColumns
from poisonkit.data.formats.tables.stored import StoredTable
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

_FLAT_FLAG_KEYS = {"terminals": "terminals", "timeouts": "timeouts", "episode_ends": "episode_terminals"}


def read_vectors(stored: StoredTable, keys: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a new matrix of the columns `keys`, and a name for each of its columns."""
    parts = {key: stored.read_numbers(key) for key in keys}
    widths = [values.size // len(values) for values in parts.values()]
    limits.require_at_most(sum(widths), limits.MAX_WIDTH, f"values in a row of {format_keys(keys[:3])}", stored.name)
    names = (
        build_column_names(key, values.shape[1]) if values.ndim > 1 else [make_printable(key)]
        for key, values in parts.items()
    )
    return join_columns(list(parts.values())), tuple(name for group in names for name in group)


def read_timestamps(stored: StoredTable, key: str, is_mapped: bool) -> np.ndarray | None:
    if (seconds := stored.read_seconds(key)) is None:
        problem = f"The column {key!r} of {stored.name} holds neither numbers nor ISO 8601 times"
        if is_mapped:
            raise PoisonkitError(f"{problem}. Convert it, or remove timestamps from the column map.")
        logger.warning("%s, so no timestamps are read.", problem)
    return seconds


def get_flag_keys(columns: FieldColumns) -> dict[str, str]:
    """Return the flag columns by their key in flat arrays. A `done` column keeps that key: it may include timeouts."""
    keys: dict[str, str] = {}
    for field, flat_key in _FLAT_FLAG_KEYS.items():
        for key in columns.get(field, ()):
            is_done = normalize_name(key).removeprefix("is_").removeprefix("next_") in DONE_KEYS
            keys["done" if is_done and field != "timeouts" and "done" not in keys else flat_key] = key
    return keys


def read_flags(stored: StoredTable, key: str) -> np.ndarray:
    """An empty cell is a flag that is not set."""
    values = stored.read_numbers(key)
    if values.size != len(values):
        raise stored.make_cell_error(key, 0, "one flag")
    flags = values.reshape(-1) == 1
    if values.dtype != bool and (invalid := ~flags & (np.nan_to_num(values.reshape(-1)) != 0)).any():
        raise stored.make_cell_error(key, int(invalid.argmax()), "0, 1, true or false")
    return flags


def has_integer_actions(stored: StoredTable, keys: list[str], actions: np.ndarray) -> bool:
    """Text has no types, and spreadsheets write 1.0 as 1, so there the values decide."""
    kinds = [get_element_type(stored.table[key].type) for key in keys]
    if stored.dialects or any(map(is_text_type, kinds)):
        return not any((block != np.floor(block))[block == block].any() for block in (actions[:100], actions))
    return all(pa.types.is_integer(kind) or pa.types.is_boolean(kind) for kind in kinds)
