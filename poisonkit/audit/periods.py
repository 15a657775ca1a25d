"""Recognises a column that wraps: it jumps between its two extremes, and otherwise moves in small steps."""

import numpy as np

ANGLE_PERIODS = (2 * np.pi, 360.0)
MIN_WRAP_COUNT = 5  # for a period that is not in ANGLE_PERIODS
Z_LIMITS = (np.inf, 20, 4)  # each is tried, since an outlier hides the true extremes


def estimate_period(before: np.ndarray, after: np.ndarray, centre: float, scale: float, resolution: float) -> float:
    """Return the period of a column whose steps lead from `before` to `after`, or 0 if it does not wrap."""
    steps = np.array([before, after], float)
    with np.errstate(over="ignore"):
        deviations = np.abs(steps - centre).max(axis=0, initial=0) / scale
    previous_count = 0
    for limit in Z_LIMITS:
        is_inlier = deviations < min(limit, 1e6)
        if is_inlier.sum() not in (0, previous_count) and (period := _test_extremes(steps[:, is_inlier], resolution)):
            return period
        previous_count = is_inlier.sum()
    return 0.0


def _test_extremes(steps: np.ndarray, resolution: float) -> float:
    """`steps` has the shape (2, step count)."""
    low, high = steps.min(), steps.max()
    period, sizes = high - low + resolution, np.abs(steps[1] - steps[0])
    angle_period = next((each for each in ANGLE_PERIODS if 0.9 * each < high - low < 1.002 * each), None)
    period = angle_period or period
    is_wrap = sizes > 0.5 * period
    if not (1 if angle_period else MIN_WRAP_COUNT) <= is_wrap.sum() < 0.5 * len(sizes):
        return 0.0
    # Without the period, a wrap is an ordinary step.
    ordinary_sizes, wrap_sizes = sizes[~is_wrap], period - sizes[is_wrap]
    max_size = min(2 * np.quantile(ordinary_sizes, 0.995), 0.3 * period)
    if np.mean(wrap_sizes <= max_size) < (0.6 if angle_period else 0.9):
        return 0.0
    # A switch between two levels also jumps between its extremes, but it rests there.
    if np.mean((steps == low) | (steps == high)) > 0.3:
        return 0.0
    occupancy = np.histogram(steps[0], bins=8, range=(low, high))[0] / len(sizes)
    return float(period) if angle_period or occupancy.min() > 0.02 else 0.0
