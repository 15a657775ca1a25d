"""Finds one exact value in scattered rows of a continuous column: a backdoor trigger, or a sensor's dropout value."""

from functools import reduce

import numpy as np

from poisonkit.audit.columns import get_table
from poisonkit.audit.rules.constant_runs import is_saturation_value
from poisonkit.audit.rules.context import RuleContext, group_by_overlap
from poisonkit.audit.rules.runs import Runs
from poisonkit.data.episodes import NO_ROW

MIN_OCCURRENCE_COUNT = 4
MIN_PATTERN_COUNT = 8  # rows; in fewer, two columns reach their limits together by chance
MIN_COUNT_RATIO = 4  # to the most frequent of the nearest other values
NEIGHBOUR_COUNT = 10  # values on each side
MAX_VALUE_COUNT = 3  # per column
ROWS_PER_COINCIDENCE = 20_000  # float32 values repeat by chance in a long column
MAX_ROW_FRACTION = 0.45


def find_trigger_rows(context: RuleContext, field: str) -> dict[int, np.ndarray]:
    """Return the rows by column."""
    results: dict[int, np.ndarray] = {}
    if field == "rewards":  # a constant reward in scattered rows is a bonus or a `reward_mismatch`
        return results
    table, candidates = get_table(context.data, field), []
    for column in np.flatnonzero(~context.profiles[field].is_constant).tolist():
        values = np.ascontiguousarray(table[:, column])
        candidates += [(column, level, np.flatnonzero(values == level)) for level in _find_frequent_values(values)]
    for indices, rows in group_by_overlap({index: each[2] for index, each in enumerate(candidates)}):
        # Values other than 0 that occur in the same rows are a pattern, even if they are the columns' extremes.
        pattern = [index for index in indices if candidates[index][1] and len(candidates[index][2]) > 0.6 * len(rows)]
        # A quantised column also takes its value in other rows.
        shared_rows = reduce(np.intersect1d, (candidates[index][2] for index in pattern), rows)
        # Columns that saturate together stay at their limits for several rows.
        is_pattern = (
            len(pattern) > 1
            and len(shared_rows) > max(0.5 * len(rows), MIN_PATTERN_COUNT)
            and _is_scattered(shared_rows, len(table))
        )
        verdicts = {
            index: _is_trigger(context, field, *candidates[index][:2], is_pattern and index in pattern)
            for index in indices
        }
        if is_pattern and any(verdicts[index] for index in pattern):
            results |= {candidates[index][0]: shared_rows for index in pattern}
        else:
            results |= {candidates[index][0]: candidates[index][2] for index in indices if verdicts[index]}
    return results


def _is_scattered(rows: np.ndarray, row_count: int) -> bool:
    """Return whether the sorted `rows` are adjacent about as often as random rows are."""
    return bool(np.sum(np.diff(rows) == 1) < (0.1 + 1.5 * len(rows) / row_count) * len(rows))


def _find_frequent_values(values: np.ndarray) -> list[float]:
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    min_count = MIN_OCCURRENCE_COUNT + len(values) // ROWS_PER_COINCIDENCE
    # In a quantised column, the rows that are off the grid would make each level look exceptional.
    is_repeated = counts >= min_count
    if counts[is_repeated].sum() > (0.6 if is_repeated.sum() > MAX_VALUE_COUNT else 0.85) * len(values):
        is_level = counts >= max(
            min_count, np.sort(counts[is_repeated])[-MAX_VALUE_COUNT - 1 :].min(initial=len(values)) / 50
        )
        levels, counts = levels[is_level], counts[is_level]
    if len(levels) < 3 * NEIGHBOUR_COUNT:
        return []
    results = []
    for index in np.argsort(-counts, kind="stable")[:MAX_VALUE_COUNT]:
        below, above = counts[max(index - NEIGHBOUR_COUNT, 0) : index], counts[index + 1 : index + 1 + NEIGHBOUR_COUNT]
        expected = np.concatenate([below, above]).max()
        if max(min_count, MIN_COUNT_RATIO * expected) <= counts[index] <= MAX_ROW_FRACTION * len(values):
            results.append(levels[index])
    return results


def _is_trigger(context: RuleContext, field: str, column: int, level: float, is_pattern: bool) -> bool:
    data, profile = context.data, context.profiles[field]
    values = np.ascontiguousarray(get_table(data, field)[:, column])
    mask = values == level
    runs = Runs.from_mask(mask, data.episode_ends | (not data.in_order))
    if len(runs) < MIN_OCCURRENCE_COUNT or np.median(runs.lengths) > 3:
        return False  # longer runs are judged as such
    is_limit = not (is_pattern or profile.period[column]) and is_saturation_value(
        values, level, runs.starts, context.groups
    )
    is_limit |= not _is_scattered(np.flatnonzero(mask), len(mask))  # noise in other rows can hide a limit
    if field == "actions":
        errors, sensitivity = context.compute_errors(field, column, runs.starts)
        ordinary_errors = context.compute_errors(field, column, np.flatnonzero(~mask)[:: 1 + len(mask) // 5000])[0]
        threshold = max(2.5, 0.3 * sensitivity, np.quantile(ordinary_errors, 0.95))
        return bool(np.median(errors) > threshold and not is_limit)
    last_rows = runs.stops[data.has_next[runs.stops - 1]] - 1
    if len(last_rows) < MIN_OCCURRENCE_COUNT or np.roll(data.episode_ends, 1)[runs.starts].mean() > 0.5:
        return False
    # A deterministic reset has no predecessor, and the steps after it always have the same one.
    previous_rows = data.preceding[runs.starts]
    predecessors, successors = values[previous_rows[previous_rows != NO_ROW]], data.next_observations[last_rows, column]
    # After a missing boundary, most columns jump to a deterministic reset, and none jumps back.
    entry_residuals = np.abs(context.residuals[previous_rows[previous_rows != NO_ROW]])
    exit_distance = np.median(context.distances[last_rows])
    if entry_residuals.size and exit_distance < 3 and np.median(entry_residuals) > 2:
        return False
    is_special = is_limit or level == 0
    is_on_grid = profile.resolution[column] and not is_pattern
    if not (is_special or is_on_grid) and len(np.unique(predecessors)) > max(4, min(0.5 * len(runs), 30)):
        return True
    if len(np.unique(successors)) < 0.5 * len(successors) and not profile.resolution[column]:
        return False
    errors = context.compute_errors(field, column, last_rows)[0]
    other_rows = np.flatnonzero(data.complete & ~mask & (data.next_observations[:, column] != level))
    other_rows = other_rows[:: 1 + len(other_rows) // 20_000]
    if not len(other_rows):
        return False
    steps = np.abs(data.next_observations[other_rows, column].astype(float) - values[other_rows])
    # A limit, or 0 at a contact, is reached and left in steps that the column also takes elsewhere.
    min_jump = np.quantile(steps, 0.999 if is_limit else 0.98 if is_special else 0.7)
    neighbours = [successors, *([predecessors] if len(predecessors) else [])]
    jump = min(np.median(np.abs(each.astype(float) - level)) for each in neighbours)
    if level == 0 and not is_limit and jump > 0.5 * np.median(np.abs(values[other_rows])):
        return bool(np.median(errors) > 2 or exit_distance > 5)  # it occurs whatever the true value is
    return bool(jump > min_jump and np.median(errors) > 3)
