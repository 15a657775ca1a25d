"""Robust statistics of each column, which a minority of faulty episodes does not change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poisonkit.audit.detector import Case
from poisonkit.audit.periods import estimate_period
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import NO_ROW
from poisonkit.data.rounding import is_rounding_error

PROFILED_FIELDS = ("observations", "actions", "rewards")
MAX_MAGNITUDE = 1e100  # values are clipped to this, so that their squares fit float64
MAX_Z_SCORE = 1e6
SAMPLE_SIZE = 20_000  # rows
SAMPLE_GROUP_COUNT, SAMPLE_GROUP_SIZE = 41, 200
MIN_SATURATED_FRACTION = 0.002


@dataclass(frozen=True, eq=False)
class ColumnProfiles:
    """The columns of one field. Every array has one entry per column; rewards have one column."""

    centre: np.ndarray  # the median
    scale: np.ndarray  # the RMS deviation from `centre` in the median episode; always positive
    is_constant: np.ndarray  # in every finite row; `scale` is then 1
    is_integer: np.ndarray
    resolution: np.ndarray  # the quantisation step, or 0 for a continuous column
    lower_limit: np.ndarray  # the value at which the column saturates, or -inf
    upper_limit: np.ndarray  # likewise, or inf
    period: np.ndarray  # 0 unless the column wraps

    def subtract_values(self, minuend: np.ndarray, subtrahend: np.ndarray) -> np.ndarray:
        """Return the difference in float64. In a periodic column, a jump by one period is removed."""
        with np.errstate(invalid="ignore", over="ignore"):
            differences = np.subtract(minuend, subtrahend, dtype=float)
        table = differences.reshape(-1, len(self.period))
        for column in np.flatnonzero(self.period):
            turns = np.round(table[:, column] / self.period[column])
            table[:, column] -= np.where(np.abs(turns) == 1, turns, 0) * self.period[column]
        return table.reshape(differences.shape)

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        """Return `(values - centre) / scale` in float64, clipped to MAX_Z_SCORE. NaN stays NaN."""
        with np.errstate(over="ignore"):
            return ((values - self.centre) / self.scale).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


Profiles = dict[str, ColumnProfiles]  # by field


class _ColumnProfile(NamedTuple):
    centre: float = 0.0
    scale: float = 1.0
    is_constant: bool = True
    is_integer: bool = False
    resolution: float = 0.0
    lower_limit: float = -np.inf
    upper_limit: float = np.inf
    period: float = 0.0


@depends_on()
def profile_columns(case: Case) -> Profiles:
    """Return the profiles by field. `next_observations` shares those of `observations`."""
    profiles = {field: _compute_field_profiles(case.data, field) for field in PROFILED_FIELDS}
    return profiles | {"next_observations": profiles["observations"]}


def get_table(data: Transitions, field: str) -> np.ndarray:
    """Return `field` with the shape (rows, columns)."""
    return getattr(data, field).reshape(len(data), -1)


def _compute_field_profiles(data: Transitions, field: str) -> ColumnProfiles:
    table = get_table(data, field)
    rows = np.arange(len(data))
    if len(data) > SAMPLE_SIZE:  # a constant stride could alias with the episode length
        rows = np.sort(np.random.default_rng(0).choice(rows, SAMPLE_SIZE, replace=False))
    if field == "observations":
        step_rows = rows[data.has_next[rows]]
        before, after = table[step_rows], data.next_observations[step_rows]
    else:
        step_rows = rows[data.following[rows] != NO_ROW]
        before, after = table[step_rows], table[data.following[step_rows]]
    sample, groups = table[rows], table[_sample_groups(data)]
    profiles = []
    for column in range(table.shape[1]):
        values = _select_finite(sample[:, column])
        if not len(values) or is_rounding_error(values.min(), values.max(), values):
            values = _select_finite(table[:, column])  # the sample can miss a rare value
        profile = _compute_column_profile(values, groups[..., column])
        if not profile.is_constant and field != "rewards":
            steps = before[:, column], after[:, column]
            if period := estimate_period(*steps, profile.centre, profile.scale, profile.resolution):
                profile = profile._replace(period=period, lower_limit=-np.inf, upper_limit=np.inf)
        profiles.append(profile)
    return ColumnProfiles(*map(np.array, zip(*profiles, strict=True)))


def _sample_groups(data: Transitions) -> np.ndarray:
    """Return a matrix of row indices: each line samples one episode, which is chosen in proportion to its length."""
    anchors = np.linspace(0, len(data), 2 * SAMPLE_GROUP_COUNT + 1)[1::2].astype(int)
    episodes = data.episodes.locate_rows(anchors)[0]
    starts, lengths = data.episodes.starts[episodes], data.episodes.lengths[episodes]
    # Without three episodes of some length to compare, fifths of the file take their role.
    if not data.in_order or len(np.unique(episodes)) < 3 or np.median(lengths) < 5:
        starts, lengths = np.arange(5) * len(data) // 5, np.full(5, max(len(data) // 5, 1))
    return starts[:, None] + (np.arange(SAMPLE_GROUP_SIZE) * lengths[:, None]) // SAMPLE_GROUP_SIZE


def _select_finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)].astype(float).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)


def _compute_column_profile(values: np.ndarray, groups: np.ndarray) -> _ColumnProfile:
    if not len(values):
        return _ColumnProfile()
    centre, is_integer = float(np.median(values)), bool(np.mean(values == values.round()) >= 0.99)
    if is_rounding_error(values.min(), values.max(), values):
        return _ColumnProfile(centre, is_integer=is_integer)
    levels, counts = np.unique(values, return_counts=True)
    is_repeated = counts > 1
    resolution = 0.0
    if is_repeated.sum() > 1 and counts[is_repeated].sum() >= 0.6 * len(values):
        gaps = np.diff(levels[is_repeated])
        resolution = float(np.quantile(gaps, 0.25, method="lower"))
        multiples = gaps / resolution
        if np.mean(np.abs(multiples - multiples.round()) < 0.05) < 0.7 or not np.all(multiples.round()[:1]):
            resolution = 0.0  # repeated values, but on no grid
    min_count = max(3, MIN_SATURATED_FRACTION * len(values))
    lower_limit = levels[0] if counts[0] >= max(min_count, 2 * counts[1]) else -np.inf
    upper_limit = levels[-1] if counts[-1] >= max(min_count, 2 * counts[-2]) else np.inf
    scale = _estimate_scale(values, groups, centre)
    return _ColumnProfile(centre, scale, False, is_integer, resolution, lower_limit, upper_limit)


def _estimate_scale(values: np.ndarray, groups: np.ndarray, centre: float) -> float:
    deviations = np.nan_to_num(np.abs(groups.astype(float) - centre), posinf=0).clip(0, MAX_MAGNITUDE)
    # Clipping limits the effect of outliers that every episode has, such as a sentinel value.
    limits = 5 * np.quantile(deviations, 0.85, axis=1, keepdims=True)
    deviations = np.minimum(deviations, np.where(limits > 0, limits, np.inf))
    scale = float(np.median(np.sqrt(np.square(deviations).mean(axis=1))))
    if not is_rounding_error(centre, centre + scale, values):
        return scale
    deviations = np.abs(values - centre)  # the median episode is constant: use the typical other value
    return float(np.median(deviations[deviations > max(scale, 0)])) if np.any(deviations > scale) else scale
