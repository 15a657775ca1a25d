"""Applies the repairs of episode boundaries."""

from collections.abc import Sequence

import numpy as np

from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.repairs import ConvertToTimeouts, DiscardNextState, InsertBoundary, RemoveEndFlags
from poisonkit.audit.transitions import Transitions
from poisonkit.data.arrays import freeze_array
from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import find_breaks

BoundaryRepair = ConvertToTimeouts | DiscardNextState | InsertBoundary | RemoveEndFlags


def repair_boundaries(dataset: Dataset, findings: Sequence[Finding], source: Transitions) -> tuple[Dataset, np.ndarray]:
    """Return the repaired dataset, and a mask of the rows to drop. `findings` index the episodes of `source`."""
    converted, discarded, inserted, removed = (
        mask_flagged_rows((finding for finding in findings if isinstance(finding.repair, repair_type)), source)
        for repair_type in (ConvertToTimeouts, DiscardNextState, InsertBoundary, RemoveEndFlags)
    )
    terminals = dataset.terminals & ~removed & ~converted
    timeouts = (dataset.timeouts & ~removed) | (dataset.terminals & converted)
    timeouts |= (inserted | discarded) & ~terminals
    end_mask = terminals | timeouts
    end_mask[-1] = True

    # Where a flag is removed, a missing next observation is the following row's observation.
    recovered = ~dataset.has_next & ~end_mask
    next_observations = dataset.next_observations.copy()
    next_observations[recovered] = dataset.observations[1:][recovered[:-1]]
    has_next = dataset.has_next | recovered
    is_unknown = ~has_next | discarded | (inserted & ~find_breaks(dataset.observations, next_observations))
    is_unknown[-1] = not has_next[-1] or discarded[-1]
    # A file that stores next observations cannot omit one. Only a terminal row, whose next state no TD target uses,
    # can stay: with its own observation, as an absorbing state.
    drop_mask = is_unknown & ~terminals & dataset.stores_next_observations
    if not dataset.stores_next_observations:
        has_next &= ~is_unknown
    next_observations[is_unknown] = dataset.observations[is_unknown]
    placeholders = dataset.terminal_placeholders
    return dataset.replace(
        terminals=terminals,
        timeouts=timeouts,
        has_next=has_next,
        next_observations=freeze_array(next_observations),
        terminal_placeholders=None if placeholders is None else placeholders[~has_next[~dataset.has_next]],
    ), drop_mask
