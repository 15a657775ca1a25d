"""Decides whether a column of integer actions is discrete."""

import numpy as np

from poisonkit.data.column_map import ColumnMap
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

MAX_INFERRED_CATEGORIES = 32  # more distinct integers are a quantised signal, such as a duty cycle
MAX_CATEGORIES = 4096
MIN_VALID_FRACTION = 0.98  # so that a few corrupted rows do not change how the column is read


def find_valid_indices(values: np.ndarray, category_count: int) -> np.ndarray:
    """Return a mask of the `values` that are integers from 0 to `category_count` - 1."""
    return (values >= 0) & (values < category_count) & (values == np.floor(values))


def infer_categories(actions: np.ndarray) -> range | None:
    """Return 0 to N - 1 if the single column of `actions` holds these indices, of which at least half occur."""
    if actions.shape[1] != 1:
        return None
    values = actions[np.isfinite(actions)]
    counts = np.bincount(values[find_valid_indices(values, MAX_INFERRED_CATEGORIES)].astype(int))
    for count in range(len(counts), 1, -1):
        if counts[count - 1] and 2 * np.count_nonzero(counts[:count]) >= count:
            return range(count) if counts[:count].sum() >= MIN_VALID_FRACTION * len(values) else None
    return None


def require_categories(actions: np.ndarray, name: str) -> range:
    """Return the categories of `actions`, which the source or the user declares to be discrete."""
    if categories := infer_categories(actions):
        return categories
    values = actions[np.isfinite(actions)]
    if actions.shape[1] == 1 and len(values) and not np.any(values % 1):
        start, stop = min(0, int(values.min())), int(values.max()) + 1
        if stop - start <= MAX_CATEGORIES:
            return range(start, stop)
    raise PoisonkitError(
        f"The actions of {name} cannot be discrete: expected one column of integers that span at most "
        f"{MAX_CATEGORIES:,} values."
    )


def read_categories(actions: np.ndarray, parts: list[Column], column_map: ColumnMap, name: str) -> range | None:
    """Return the categories that `column_map` declares, or infer those of an integer column with a notice."""
    if "discrete_actions" in column_map:
        return require_categories(actions, name)
    if "continuous_actions" in column_map or any(part.dtype.kind == "f" for part in parts):
        return None
    if categories := infer_categories(actions):
        reading = f"{len(categories)} discrete actions. If they are a quantity, map them to continuous_actions"
    else:
        reading = "continuous" + (". If they are categories, map them to discrete_actions" * (actions.shape[1] == 1))
    logger.warning("%s has integer actions, which are read as %s.", name, reading)
    return categories
