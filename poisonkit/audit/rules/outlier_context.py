"""Decides whether the outliers of a column are a fault, or structure that their context explains."""

from collections.abc import Iterable

import numpy as np

from poisonkit.audit.columns import get_table
from poisonkit.audit.findings import Severity
from poisonkit.audit.periods import ANGLE_PERIODS
from poisonkit.audit.rules.context import RuleContext
from poisonkit.audit.rules.outliers import Outliers, read_column
from poisonkit.audit.rules.predictability import is_predictable
from poisonkit.audit.rules.runs import Runs, compute_coverage
from poisonkit.audit.transitions import Transitions, mask_rows

MIN_REFERENCE_COUNT = 100  # values other than the centre, to know the range of a sparse column
MIN_REFERENCE_LEVEL_COUNT = 20
MIN_SENTINEL_MAGNITUDE = 999  # in a column with too few values for a range
# The gap ratios that an error needs where the outliers have a legitimate explanation:
MIN_EPISODE_GAP_RATIO = 8  # they fill whole episodes
MIN_COMMON_GAP_RATIO = 15  # most episodes have them, or the column has few levels
MIN_UNVERIFIED_GAP_RATIO = 150  # a parameter of an episode, or a reward stage that few episodes reach
MIN_FINAL_GAP_RATIO = 5000  # the reward of a terminal row


def classify_outliers(
    context: RuleContext, outliers: Outliers, suspect_columns: Iterable[int], excursion_mask: np.ndarray
) -> Severity | None:
    """Return None for ordinary structure. `excursion_mask` marks the rows whose state is far out, but legitimately."""
    data, field = context.data, outliers.field
    rows = outliers.rows if len(outliers.rows) else outliers.next_rows
    mask = mask_rows(rows, len(data))
    runs = Runs.from_mask(mask, data.episode_ends | (not data.in_order))
    if _is_range_unknown(context, outliers, mask) or (len(outliers.rows) and _is_gradual(data, outliers, runs)):
        return None
    if field != "rewards" and _is_across_wrap(outliers):
        return None
    if excursion_mask[rows].mean() > 0.8 and runs.lengths.mean() > 2:
        return None  # another policy, whose actions and rewards are as unusual as its states
    outlier_fractions = (data.episodes.sum_by_episode(mask) / data.episodes.lengths)[data.episodes.row_episodes[rows]]
    if data.in_order and np.mean(outlier_fractions > 0.9) > 0.8:
        min_ratio = MIN_UNVERIFIED_GAP_RATIO if _is_episode_parameter(data, outliers) else MIN_EPISODE_GAP_RATIO
        is_off_grid = (
            context.profiles[field].resolution[outliers.column] == 1 and np.mean(outliers.values % 1 != 0) > 0.5
        )
        return "error" if is_off_grid or outliers.gap_ratio >= min_ratio else "warning"

    is_implausible = outliers.gap_ratio >= MIN_FINAL_GAP_RATIO and np.abs(outliers.values).max() >= 9999
    candidate_masks = [data.finite]
    if data.episode_ends[rows].mean() > 0.9:
        candidate_masks.append(data.terminals if data.terminals[rows].mean() > 0.9 else data.episode_ends)
        if len(rows) > 0.5 * candidate_masks[-1].sum() and (field == "rewards" or not len(outliers.rows)):
            return "error" if len(rows) <= 2 and is_implausible else None  # how the task ends
    # The columns of one fault would predict each other.
    predictors = {
        name: np.setdiff1d(np.arange(len(profile.scale)), list(suspect_columns) if name.endswith(field) else [])
        for name, profile in context.profiles.items()
        if name != "rewards"
    }
    if _is_switched(context, rows, predictors):
        return None
    if len(runs) > 1 and any(is_predictable(context, mask, each, predictors) for each in candidate_masks):
        return None
    if field == "rewards" and data.terminals[rows].all():
        return "error" if is_implausible else "warning"
    return _classify_unpredicted_outliers(context, outliers, runs)


def _classify_unpredicted_outliers(context: RuleContext, outliers: Outliers, runs: Runs) -> Severity | None:
    is_garbage = np.count_nonzero(np.diff(outliers.values > outliers.high)) > 0.3 * len(outliers.values)
    is_stage = outliers.field == "rewards" and len(runs) <= 2 < runs.lengths.max() and not is_garbage
    if is_stage and outliers.gap_ratio < MIN_UNVERIFIED_GAP_RATIO:
        return "warning"
    if len(runs) <= 5 or compute_coverage(context.groups, runs.starts) <= 0.5:
        return "error"
    if not (is_garbage or len(np.unique(outliers.values)) <= 2 or np.median(runs.lengths) == 1):
        return None  # a second mode, which most episodes enter
    return "error" if outliers.gap_ratio >= MIN_COMMON_GAP_RATIO else "warning"


def _is_range_unknown(context: RuleContext, outliers: Outliers, mask: np.ndarray) -> bool:
    """Return whether the other values are too few for a range, as in a flag, a rare contact or a sparse reward."""
    if np.median(np.abs(outliers.values)) >= MIN_SENTINEL_MAGNITUDE:
        return False
    values = get_table(context.data, outliers.field)[:, outliers.column]
    rows = np.flatnonzero(~mask & (values != context.profiles[outliers.field].centre[outliers.column]))
    if compute_coverage(context.groups, rows) < compute_coverage(context.groups, np.flatnonzero(mask)) / 3:
        return True  # the values that give the range are the unusual ones
    values = values[rows]
    if len(values) < (1 if outliers.field == "rewards" else min(MIN_REFERENCE_COUNT, 0.1 * len(mask))):
        return True
    level_count = max(len(np.unique(each)) for each in (values, outliers.values))
    return outliers.gap_ratio < MIN_COMMON_GAP_RATIO and level_count < MIN_REFERENCE_LEVEL_COUNT


def _is_across_wrap(outliers: Outliers) -> bool:
    """Return whether the outliers are angles just across the end of the range, in a column that seldom wraps."""
    low, high = min(outliers.low, outliers.values.min()), max(outliers.high, outliers.values.max())
    return any(
        start - 1e-3 <= low and high <= start + period + 1e-3 and high - low > 0.95 * period
        for period in ANGLE_PERIODS
        for start in (0, -period / 2)
    )


def _is_gradual(data: Transitions, outliers: Outliers, runs: Runs) -> bool:
    """Return whether the excursions `runs` proceed and end in steps that are small beside their size."""
    values, rows = read_column(data, outliers.field, outliers.column), outliers.rows
    # A disturbance may start an excursion abruptly, but only a fault also ends it so.
    exits, entries, inner = (each[~data.episode_ends[each]] for each in (runs.stops - 1, runs.starts - 1, rows))
    edges = exits if len(exits) else entries
    if not data.in_order or not len(edges) or not len(inner):
        return False
    excursions = np.maximum(outliers.values - outliers.high, outliers.low - outliers.values)
    edge_step, inner_step = (np.quantile(np.abs(values[each + 1] - values[each]), 0.75) for each in (edges, inner))
    return bool(max(edge_step, inner_step) < 0.4 * np.quantile(excursions, 0.75))


def _is_episode_parameter(data: Transitions, outliers: Outliers) -> bool:
    """Return whether the column varies between episodes much more than inside them, like a goal."""
    values, starts = read_column(data, outliers.field, outliers.column), data.episodes.starts
    widths = np.nan_to_num(np.fmax.reduceat(values, starts) - np.fmin.reduceat(values, starts))
    return bool(np.quantile(widths, 0.99) <= 0.1 * (outliers.high - outliers.low))


def _is_switched(context: RuleContext, rows: np.ndarray, predictors: dict[str, np.ndarray]) -> bool:
    """Return whether an integer column, such as a gripper command, has one of its values only around `rows`."""
    for field, columns in predictors.items():
        for column in columns[context.profiles[field].is_integer[columns]]:
            values = getattr(context.data, field)[:, column]
            is_level = values == np.median(values[rows])
            if len(rows) >= 10 and is_level[rows].sum() > 0.8 * max(len(rows), is_level.sum()):
                return True
    return False
