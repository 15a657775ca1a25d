"""Finds the values of a column that a wide gap separates from the rest, which a heavy tail does not produce."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poisonkit.audit.columns import MAX_MAGNITUDE, ColumnProfiles, get_table
from poisonkit.audit.rules.runs import Runs, compute_weighted_quantile
from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import EpisodeIndex

MIN_GAP_RATIO = 2.5  # of the distances from the column's centre
MAX_OUTLIER_FRACTION = 0.45  # of the rows, or of the groups weighted by their rows
MIN_GAP_SURPRISAL = 11  # in nats, under a power-law tail
CERTAIN_GROUP_RATIO, CERTAIN_ROW_RATIO = 10, 1000  # gaps that need no estimate of the tail
TAIL_SIZE = 30
MIN_LEVEL_COUNT = 5  # of a quantised column, for a range
MIN_BLOCK_RATIO = 4
MAX_HOLE_LENGTH = 8  # rows inside a stretch of outliers whose values lie in the range by chance


@dataclass(frozen=True)
class Outliers:
    field: str
    column: int
    rows: np.ndarray
    next_rows: np.ndarray  # whose next observation is an outlier
    values: np.ndarray  # beyond the range
    low: float  # the range of the other values
    high: float
    gap_ratio: float  # infinite if the other values are all equal
    min_distance: float  # of `values` from the column's centre

    @cached_property
    def all_rows(self) -> np.ndarray:
        return np.union1d(self.rows, self.next_rows)


def read_column(data: Transitions, field: str, column: int) -> np.ndarray:
    """Return the values in float64, with NaN for those that are not finite."""
    values = get_table(data, field)[:, column].astype(float)
    values[np.isinf(values)] = np.nan
    return values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=values)


def find_outliers(
    data: Transitions, profile: ColumnProfiles, groups: EpisodeIndex, field: str, column: int, min_radius: float = 0
) -> Outliers | None:
    """Return the values beyond the first gap that lies at least `min_radius` from the column's centre."""
    values, centre = read_column(data, field, column), profile.centre[column]
    distances, final_rows = np.abs(values - centre), np.zeros(0, int)
    if field == "observations":  # a next state that no other row repeats competes for the position of its row
        final_rows = np.flatnonzero(data.has_next & (data.following < 0))
        final_values = data.next_observations[final_rows, column].astype(float)
        final_distances = np.abs(np.where(np.isinf(final_values), np.nan, final_values) - centre).clip(0, MAX_MAGNITUDE)
        distances[final_rows] = np.fmax(distances[final_rows], final_distances)
    if profile.is_constant[column] and not np.any(distances[final_rows] > 1e-5 * max(abs(centre), 1)):
        return None
    floor = max(MIN_LEVEL_COUNT * profile.resolution[column], profile.period[column], min_radius)
    radius = _find_radius(np.where(np.isnan(distances), 0, distances), groups, floor, groups is data.episodes)
    inliers = values[distances <= radius] if radius < np.inf else values[:0]
    if not len(inliers):
        return None
    low, high = float(np.nanmin(inliers, initial=centre)), float(np.nanmax(inliers, initial=centre))
    next_values = read_column(data, "next_observations", column) if field == "observations" else values[:0]
    mask, next_mask = (np.abs(each - centre) > 1.5 * radius for each in (values, next_values))
    next_mask &= data.has_next[: len(next_mask)]
    outlier_values = values[mask] if mask.any() else next_values[next_mask]
    if not len(outlier_values):
        return None
    outlier_distances = np.abs(outlier_values - centre)
    gap_ratio = float(np.median(outlier_distances) / radius) if radius else np.inf
    if field == "rewards":
        mask &= ~_mask_final_bonuses(data, values, mask)
    rows, next_rows = (_fill_stretches(data, each) for each in (mask, next_mask))
    return Outliers(field, column, rows, next_rows, outlier_values, low, high, gap_ratio, outlier_distances.min())


def _mask_final_bonuses(data: Transitions, rewards: np.ndarray, outlier_mask: np.ndarray) -> np.ndarray:
    """Among other outliers, mask the rewards that many terminal rows share, so that they are not reported with them."""
    is_final = outlier_mask & data.terminals & ~np.roll(outlier_mask, 1)
    if is_final.sum() < max(3, 0.3 * data.terminals.sum()) or is_final.sum() > 0.9 * outlier_mask.sum():
        return np.zeros(len(rewards), bool)
    return is_final & (np.abs(rewards) < 2 * np.quantile(np.abs(rewards[is_final]), 0.75))


def _fill_stretches(data: Transitions, mask: np.ndarray) -> np.ndarray:
    """Return the rows of `mask`, and those of the short holes in it if most of its rows lie in stretches."""
    rows = np.flatnonzero(mask)
    spacings = np.diff(rows)
    if not data.in_order or len(rows) < 2 * MAX_HOLE_LENGTH or np.mean(spacings == 1) < 0.55:
        return rows
    is_hole = (spacings <= MAX_HOLE_LENGTH) & (np.diff(data.episodes.row_episodes[rows]) == 0)
    return np.union1d(rows, Runs(rows[:-1][is_hole], rows[1:][is_hole]).list_rows())


def _find_radius(distances: np.ndarray, groups: EpisodeIndex, floor: float, has_episodes: bool) -> float:
    """Return the distance from the centre within which the ordinary values lie, or infinity if all are ordinary."""
    # Outliers in a minority of groups may fill the gap with their smaller values, but not with their extremes.
    extremes = np.maximum.reduceat(distances, groups.starts)
    typical_extreme = compute_weighted_quantile(extremes, groups.lengths, 1 - MAX_OUTLIER_FRACTION)
    # One part of an episode can differ much more from the other parts than an episode from the other episodes.
    group_floor = max(floor, typical_extreme * (1 if has_episodes else MIN_BLOCK_RATIO))
    order = np.argsort(-extremes)
    group_count = np.searchsorted(np.cumsum(groups.lengths[order]), MAX_OUTLIER_FRACTION * len(distances), "right")
    ordered = np.sort(distances)[::-1]
    radius = min(
        _find_gap(extremes[order], int(group_count), group_floor, CERTAIN_GROUP_RATIO),
        _find_gap(ordered, int(MAX_OUTLIER_FRACTION * len(ordered)), floor, CERTAIN_ROW_RATIO),
    )
    is_one_level = ordered[int(MAX_OUTLIER_FRACTION * len(ordered))] == 0 < ordered[0]
    return 0.0 if radius == np.inf and is_one_level and not floor else radius


def _find_gap(ordered: np.ndarray, max_count: int, floor: float, certain_ratio: float) -> float:
    """Return the lower edge of the lowest significant gap below at most `max_count` of the descending distances."""
    max_count = min(max_count, len(ordered) - 1)
    lower = np.maximum(ordered[1 : max_count + 1], floor)
    is_gap = (ordered[:max_count] > MIN_GAP_RATIO * lower) & (lower > 0)
    for index in np.flatnonzero(is_gap)[::-1]:
        # Under a power law, rank times log-spacing is exponential (Renyi), and the tail below estimates its mean.
        tail = ordered[index + 1 : index + 3 + 2 * TAIL_SIZE]
        tail = np.log(tail[: (np.count_nonzero(tail) + 1) // 2])
        spacings = -np.diff(tail) * np.arange(1, len(tail))
        log_ratio = np.log(ordered[index] / lower[index])
        surprisal = len(spacings) * np.log1p(min(index + 1, 4) * log_ratio / max(spacings.sum(), 1e-9))
        if surprisal > MIN_GAP_SURPRISAL or log_ratio > np.log(certain_ratio):
            return float(lower[index])
    return np.inf
