"""Finds the runs in which a column repeats one value for much longer than it usually does."""

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.columns import PROFILED_FIELDS, Profiles, get_table
from poisonkit.audit.rules.runs import Runs, compute_coverage, group_rows
from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import EpisodeIndex

MIN_RUN_LENGTH = 4
MIN_VISIT_LENGTH = 20
MIN_LENGTH_RATIO = 3  # to the 95th percentile of the column's runs
MAX_VALUE_COUNT = 64  # of the distinct values that are tested as limits


@dataclass(frozen=True)
class ConstantRuns:
    field: str
    column: int
    runs: Runs
    values: np.ndarray  # this and the following masks have one entry per run
    is_limit: np.ndarray  # the column saturates at the value
    is_shared: np.ndarray  # the value is 0, or another run has it
    is_common: np.ndarray  # at least half of the episodes have such a run
    is_whole_episode: np.ndarray
    repeat_fraction: float  # of the rows outside these runs, those that repeat the previous value


def find_constant_runs(data: Transitions, profiles: Profiles) -> list[ConstantRuns]:
    groups, start_mask, results = group_rows(data), np.roll(data.episode_ends, 1), []
    for field in PROFILED_FIELDS if data.in_order else ():
        for column in np.flatnonzero(~profiles[field].is_constant):
            values = np.ascontiguousarray(get_table(data, field)[:, column])
            if not np.any(values[MIN_RUN_LENGTH - 1 :] == values[: 1 - MIN_RUN_LENGTH]):
                continue
            runs = Runs.from_equal_values(values, data.episode_ends)
            min_length = max(MIN_RUN_LENGTH, MIN_LENGTH_RATIO * np.quantile(runs.lengths, 0.95, method="lower"))
            is_long = (runs.lengths >= min_length) & np.isfinite(values[runs.starts])
            run_values, is_whole = values[runs.starts], start_mask[runs.starts] & data.episode_ends[runs.stops - 1]
            is_interior = (
                (run_values != 0) & (np.fmin.reduce(values) < run_values) & (run_values < np.fmax.reduce(values))
            )
            is_long &= ~_mask_ordinary_visits(run_values, runs.lengths, is_long) | (is_whole & is_interior)
            if not is_long.any():
                continue
            repeat_fraction = 1 - 1 / runs.lengths[~is_long].mean() if not is_long.all() else 1.0
            runs, run_values, is_whole = runs.select_runs(is_long), run_values[is_long], is_whole[is_long]
            levels, inverse, counts = np.unique(run_values, return_inverse=True, return_counts=True)
            is_limit, is_common = np.zeros((2, len(levels)), bool)
            for index in np.argsort(-counts, kind="stable")[:MAX_VALUE_COUNT]:
                starts = runs.starts[inverse == index]
                is_limit[index] = is_saturation_value(values, levels[index], starts, groups)
                is_common[index] = len(starts) > 2 and compute_coverage(groups, starts) >= 0.5
            is_shared = (counts > 1)[inverse] | (run_values == 0)
            # Saturation at one value says nothing about the runs at other values.
            is_limit, is_common = is_limit[inverse], is_common[inverse]
            is_other = ~is_common & ~is_limit
            is_pattern = is_whole & is_shared & (np.sum(is_whole & is_shared) > np.sum(is_whole & ~is_shared))
            for is_similar in (is_other & ~is_pattern, is_limit):
                if is_similar.sum() > 2 and compute_coverage(groups, runs.starts[is_similar]) >= 0.5:
                    is_common |= is_similar
            is_common |= runs.lengths.sum() > 0.5 * len(data)  # the column rests most of the time
            masks = is_limit, is_shared, is_common, is_whole
            results.append(ConstantRuns(field, int(column), runs, run_values, *masks, repeat_fraction))
    return results


def _mask_ordinary_visits(run_values: np.ndarray, lengths: np.ndarray, is_long: np.ndarray) -> np.ndarray:
    """Mask the runs at a value that the column often visits briefly, such as a limit, unless they are far longer."""
    mask = np.zeros(len(lengths), bool)
    levels, counts = np.unique(run_values[is_long], return_counts=True)
    for level in levels[np.argsort(-counts, kind="stable")[:MAX_VALUE_COUNT]]:
        is_level = run_values == level
        if np.sum(is_level & ~is_long) >= max(3, 0.25 * np.sum(is_level & is_long)):
            median, high = np.quantile(lengths[is_level], [0.5, 0.8], method="lower")
            mask |= is_level & (lengths < max(MIN_VISIT_LENGTH, min(6 * high, 15 * median)))
    return mask


def is_saturation_value(values: np.ndarray, level: float, rows: np.ndarray, groups: EpisodeIndex) -> bool:
    """Return whether `level` bounds `values` on one side, in the groups that hold `rows` or else in all rows."""
    indices = np.unique(groups.row_episodes[rows])
    group_values = values[Runs(groups.starts[indices], groups.stops[indices]).list_rows()]
    if len(indices) < 3 or np.mean(group_values == level) > 0.95:
        group_values = values[:: 1 + len(values) // 20_000]
    tolerance = 0.001 * len(group_values)
    # Where a column stays at a limit again and again, perturbed rows can lie beyond it.
    is_level = group_values == level
    stay_count = np.sum(is_level[1:] & is_level[:-1])
    if len(rows) >= 3 and 0.25 * is_level.sum() < stay_count < 0.98 * is_level.sum():
        tolerance += 0.5 * is_level.sum()
    others = group_values[np.isfinite(group_values) & ~is_level]
    margin = 0.003 * np.median(np.abs(others - level)) if len(others) else 0  # for rounding in some episodes
    return bool(min(np.sum(group_values < level - margin), np.sum(group_values > level + margin)) <= tolerance)


def mask_suspect_rows(constant_runs: list[ConstantRuns], row_count: int) -> np.ndarray:
    """Return a mask of the rows to keep out of the step model, which would otherwise learn a frozen column."""
    mask = np.zeros(row_count, bool)
    for each in constant_runs:
        rows = each.runs.select_runs(~each.is_limit | ~each.is_common).list_rows()
        if each.field != "rewards" and len(rows) < 0.5 * row_count:
            mask[rows] = True
    return mask if mask.mean() < 0.7 else np.zeros(row_count, bool)
