"""Refuses a preallocated log whose writer stopped early: its unwritten rows would read as transitions."""

import numpy as np

from poisonkit.data.arrays import iterate_blocks
from poisonkit.data.flat.parser import ParsedSource
from poisonkit.errors import PoisonkitError

MIN_ZERO_ROWS = 10  # fewer could be real data in a task with few distinct values


def require_no_zero_tail(source: ParsedSource, name: str) -> None:
    """Refuse trailing rows that are 0 throughout, unless a stored transition leads into them."""
    dataset = source.transitions
    fields = dataset.observations, dataset.actions, dataset.rewards, dataset.next_observations, dataset.terminals
    if any(values[-MIN_ZERO_ROWS:].any() for values in fields) or dataset.timeouts[-1]:
        return
    written_rows = max(_count_rows_before_zeros(values) for values in fields)
    if not written_rows or ("next_observations" in source.layout.columns and dataset.linked[written_rows - 1]):
        return
    raise PoisonkitError(
        f"{name} has only zeros in its last {len(dataset) - written_rows:,} rows, so it was preallocated and "
        f"only partly written. Export its first {written_rows:,} rows."
    )


def _count_rows_before_zeros(values: np.ndarray) -> int:
    for rows in reversed(list(iterate_blocks(values))):
        nonzero_rows = np.nonzero(values[rows])[0]
        if len(nonzero_rows):
            return rows.start + int(nonzero_rows[-1]) + 1
    return 0
