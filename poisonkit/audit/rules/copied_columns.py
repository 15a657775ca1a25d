"""`copied_column`: a column that repeats another one, in the whole file or in a part of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.repairs import Drop, Keep
from poisonkit.audit.rules.context import Outcome, RuleContext, format_columns, group_by_overlap
from poisonkit.audit.rules.runs import Runs, compute_coverage
from poisonkit.audit.transitions import sample_rows
from poisonkit.text import format_count

SAMPLE_SIZE = 4000  # rows, for finding candidate pairs
TOLERANCE = 0.05  # of a step; a servo that follows its command lags by more than one step
MIN_LEVEL_COUNT = 12  # distinct values, so that two flags do not agree by chance
MAX_CANDIDATES_PER_COLUMN = 2
WHOLE_FILE_FRACTION = 0.95

Column = tuple[str, int]


def check_copied_columns(context: RuleContext) -> Iterator[Outcome]:
    data = context.data
    if len(data) < 2 * MIN_LEVEL_COUNT:
        yield Unchecked("copied_column", f"it needs {2 * MIN_LEVEL_COUNT} rows, and there are {len(data)}")
        return
    row_sets: dict[tuple[str, str, Severity], dict[int, np.ndarray]] = defaultdict(dict)
    sources = {}
    for pair in _find_candidate_pairs(context):
        rows = _find_equal_rows(context, *pair)
        if len(rows) and (classification := _classify_copy(context, *pair, rows)):
            (field, column), (source_field, source_column), severity = classification
            row_sets[field, source_field, severity][column] = rows
            sources[field, column, source_field] = source_column
    for (field, source_field, severity), by_column in row_sets.items():
        for columns, rows in group_by_overlap(by_column):
            source_names = format_columns(data, source_field, [sources[field, each, source_field] for each in columns])
            is_whole = len(rows) >= WHOLE_FILE_FRACTION * len(data)
            message = (
                f"{format_columns(data, field, columns)} {'equals' if len(columns) == 1 else 'equal'} {source_names} "
                f"in {format_count(len(rows), 'row')} of {len(data):,}."
            )
            repair = Keep() if is_whole else Drop()  # no row would be left
            options: dict[str, Any] = {
                "severity": severity,
                "evidence": {"equal_fraction": len(rows) / len(data)},
                "repair": repair,
            }
            yield Finding("copied_column", message, field=field, columns=columns, rows=rows, **options)


def _find_candidate_pairs(context: RuleContext) -> list[tuple[Column, Column]]:
    """Sorting the values of a row puts equal columns side by side, which avoids comparing all pairs."""
    data = context.data
    rows = sample_rows(data.finite[:-1] & data.finite[1:], SAMPLE_SIZE, np.random.default_rng(0))
    fields = ("observations", "actions")
    columns = [(field, column) for field in fields for column in range(getattr(data, field).shape[1])]
    values, next_values = (
        np.hstack([getattr(data, f)[each] for f in fields]).astype(float) for each in (rows, rows + 1)
    )
    order = np.argsort(values, axis=1, kind="stable")
    values, next_values = (np.take_along_axis(each, order, axis=1) for each in (values, next_values))
    differences = np.maximum(np.abs(np.diff(values, axis=1)), np.abs(np.diff(next_values, axis=1)))
    is_match = differences < TOLERANCE * np.abs(next_values - values)[:, 1:]
    pairs = np.sort([order[:, :-1][is_match], order[:, 1:][is_match]], axis=0)
    counts = Counter(zip(*pairs.tolist(), strict=True)).most_common(MAX_CANDIDATES_PER_COLUMN * len(columns))
    min_count = max(1, MIN_LEVEL_COUNT / 2 * len(rows) / len(data))
    return [(columns[first], columns[second]) for (first, second), count in counts if count >= min_count]


def _find_equal_rows(context: RuleContext, first: Column, second: Column) -> np.ndarray:
    """Return the rows of the runs in which both columns agree while they change."""
    data = context.data
    values, other_values = (getattr(data, field)[:, column].astype(float) for field, column in (first, second))
    with np.errstate(invalid="ignore", over="ignore"):
        differences, steps = np.abs(values - other_values), np.abs(np.diff(values, prepend=values[0]))
        steps[np.roll(data.episode_ends, 1)] = 0
        if not data.in_order:  # only an observation has a known step
            is_state = first[0] == "observations"
            steps = np.abs(data.next_observations[:, first[1]] - values) if is_state else 1e-6 * steps
    sample = steps[:: 1 + len(steps) // SAMPLE_SIZE]
    if not np.any(sample > 0):
        return np.zeros(0, int)
    is_near = differences <= 4 * TOLERANCE * np.median(sample[sample > 0])
    # Idle frames at the start of the next episode must not extend a run.
    has_long_episodes = is_near.mean() < WHOLE_FILE_FRACTION and np.median(data.episodes.lengths) >= 2 * MIN_LEVEL_COUNT
    runs = Runs.from_mask(is_near, data.episode_ends & has_long_episodes)
    runs = runs.select_runs(runs.lengths >= MIN_LEVEL_COUNT)
    rows = runs.list_rows()
    steps[runs.starts] = 0
    is_copy = runs.compute_means(differences[rows]) < TOLERANCE * runs.compute_means(np.nan_to_num(steps[rows]))
    is_copy &= runs.compute_means(steps[rows] > differences[rows]) * runs.lengths >= MIN_LEVEL_COUNT - 1
    rows = runs.select_runs(is_copy).list_rows()
    return rows if len(np.unique(values[rows])) >= MIN_LEVEL_COUNT else rows[:0]


def _classify_copy(
    context: RuleContext, first: Column, second: Column, rows: np.ndarray
) -> tuple[Column, Column, Severity] | None:
    """Return the copy, its source and the severity, or None for ordinary structure."""
    is_whole = len(rows) >= WHOLE_FILE_FRACTION * len(context.data)
    if first[0] != second[0]:
        return second, first, "error"
    if is_whole:  # redundant columns are common, such as an achieved goal beside a position
        return second, first, "warning"
    # Two wheels have equal speeds on a straight path; the dynamics then contradict neither column.
    ratios = []
    for column in (first, second):
        errors, sensitivity = context.compute_errors(*column, rows)
        if column[0] == "observations" and context.residuals.shape[1] > 4:  # the model may fit these rows badly
            errors /= np.maximum(np.median(np.abs(context.residuals[rows]), axis=1), 1)
        ratios.append(np.quantile(errors, 0.6) / max(2, 0.3 * sensitivity))
    if max(ratios) < 1:
        return None
    copy, source = (first, second) if ratios[0] > ratios[1] else (second, first)
    return copy, source, "error" if compute_coverage(context.groups, rows) < 0.6 else "warning"
