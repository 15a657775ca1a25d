"""Applies the repairs that recover true values exactly: an affine map, a permutation of columns, and a shift."""

from collections.abc import Sequence

import numpy as np

from poisonkit.audit.causes import get_base_field
from poisonkit.audit.findings import Finding
from poisonkit.audit.repairs import InvertAffine, PermuteColumns, Repair, ShiftField
from poisonkit.audit.transitions import Transitions, mask_rows
from poisonkit.data.arrays import find_differing_states
from poisonkit.data.episodes import NO_ROW

Arrays = dict[str, np.ndarray]  # writable, by field


def apply_transforms(
    arrays: Arrays, data: Transitions, transforms: Sequence[tuple[Finding, np.ndarray]], invalid_masks: Arrays
) -> np.ndarray:
    """Rewrite `arrays` for each pair of a finding and its rows. Return a mask of the rows left without a true value.

    `data` has the links between rows. `invalid_masks` marks by field the values that another finding drops.
    """
    lost_mask = np.zeros(len(data), bool)
    # A map of columns names the rows as they were logged, so it precedes the shifts.
    for finding, rows in sorted(transforms, key=lambda pair: isinstance(pair[0].repair, ShiftField)):
        field, columns = str(finding.field), finding.list_columns(data)
        if isinstance(finding.repair, ShiftField):
            invalid_mask = invalid_masks[str(get_base_field(finding))]
            lost_mask[_shift_rows(arrays, data, field, rows, columns, finding.repair.lag, invalid_mask)] = True
        elif field == "observations":
            _invert_states(arrays, data, finding.repair, rows, columns)
        else:
            _invert_rows(arrays[field], finding.repair, rows, columns)
        if field == "next_observations":
            rows = rows[(data.following[rows] != NO_ROW) & ~lost_mask[rows]]
            arrays["observations"][data.following[rows]] = arrays[field][rows]
    return lost_mask


def invert_values(table: np.ndarray, repair: Repair, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the true values of `table[rows][:, columns]`."""
    if isinstance(repair, PermuteColumns):
        return table[np.ix_(rows, np.asarray(repair.source_columns))]
    assert isinstance(repair, InvertAffine)
    return (table[np.ix_(rows, columns)] - np.array(repair.offsets, float)) / np.array(repair.factors, float)


def _invert_rows(values: np.ndarray, repair: Repair, rows: np.ndarray, columns: np.ndarray) -> None:
    table = values.reshape(len(values), -1)
    table[np.ix_(rows, columns)] = invert_values(table, repair, rows, columns)


def _invert_states(arrays: Arrays, data: Transitions, repair: Repair, rows: np.ndarray, columns: np.ndarray) -> None:
    """Invert the observations at `rows`, their copies, and the next observations that no following row holds."""
    states, next_states = arrays["observations"], arrays["next_observations"]
    _invert_rows(states, repair, rows, columns)
    unlinked_rows = rows[(data.following[rows] == NO_ROW) & data.has_next[rows]]
    if 2 * data.broken[rows].sum() <= len(rows) or _is_transformed_too(arrays, repair, unlinked_rows, columns):
        _invert_rows(next_states, repair, unlinked_rows, columns)
    # A link that the transform broke, at the edge of its rows, is restored exactly from the copy that was true.
    link_rows = np.union1d(rows[data.broken[rows]], rows[data.broken[rows - 1]] - 1)
    first, second = next_states[link_rows], states[link_rows + 1]
    gaps = np.abs(data.next_observations[link_rows] - data.observations[link_rows + 1]).max(axis=1)
    link_rows = link_rows[np.abs(first - second).max(axis=1) < 0.1 * gaps]
    is_next_true = ~find_differing_states(next_states[link_rows], data.next_observations[link_rows])
    states[link_rows[is_next_true] + 1] = next_states[link_rows[is_next_true]]
    next_states[link_rows] = states[link_rows + 1]
    rows = rows[data.preceding[rows] != NO_ROW]
    next_states[data.preceding[rows]] = states[rows]


def _is_transformed_too(arrays: Arrays, repair: Repair, rows: np.ndarray, columns: np.ndarray) -> bool:
    """Whether inverting the next observations at `rows` brings them closer to the repaired observations."""
    states, next_states = (arrays[field][np.ix_(rows, columns)] for field in ("observations", "next_observations"))
    inverted = invert_values(arrays["next_observations"], repair, rows, columns)
    return bool(np.nansum(np.abs(inverted - states)) < np.nansum(np.abs(next_states - states)))


def _shift_rows(
    arrays: Arrays,
    data: Transitions,
    field: str,
    rows: np.ndarray,
    columns: np.ndarray,
    lag: int,
    invalid_mask: np.ndarray,
) -> np.ndarray:
    """Shift within each run of consecutive `rows` of one episode. Return the rows that are left without a value."""
    is_run_start = np.append(True, (np.diff(rows) > 1) | data.episode_ends[rows[:-1]])
    runs, indices = is_run_start.cumsum(), np.arange(len(rows)) + lag
    has_value = (indices >= 0) & (indices < len(rows)) & (runs.take(indices, mode="clip") == runs)
    has_value[has_value] = ~invalid_mask[rows[has_value] + lag]
    target_rows, lost_rows = rows[has_value], rows[~has_value]
    for name in (field, "next_observations") if field == "observations" else (field,):
        table = arrays[name].reshape(len(data), -1)
        table[np.ix_(target_rows, columns)] = table[np.ix_(target_rows + lag, columns)]
    if field == "next_observations":  # the following row holds a copy of each lost state
        copy_rows = data.following[lost_rows]
        return np.append(lost_rows, copy_rows[copy_rows != NO_ROW])
    if field != "observations":
        return lost_rows
    # The row before a run holds a copy of the run's first state.
    first_rows = rows[is_run_start & (data.preceding[rows] != NO_ROW)]
    arrays["next_observations"][data.preceding[first_rows]] = arrays["observations"][first_rows]
    first_rows = first_rows[mask_rows(lost_rows, len(data))[first_rows]]
    return np.append(lost_rows, data.preceding[first_rows])
