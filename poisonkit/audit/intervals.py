"""The time between consecutive rows, and the rows at which it is irregular."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

WINDOW_SIZE = 15  # intervals, for the local sampling period
MIN_GAP_RATIO = 1.75  # to the local period; one dropped frame gives 2
JITTER_MARGIN = 5  # times the 75th percentile of the relative jitter
MAX_REPEATED_FRACTION = 0.25  # with more repeats, the clock is coarser than the sampling period


@dataclass(frozen=True)
class Intervals:
    """Each array has one entry for each of `rows`."""

    rows: np.ndarray  # those whose timestamp, and that of the following row in the episode, are known
    durations: np.ndarray
    periods: np.ndarray  # the median of the nearby durations
    is_gap: np.ndarray
    is_disordered: np.ndarray  # the time does not advance

    @classmethod
    def from_timestamps(cls, timestamps: np.ndarray, end_mask: np.ndarray) -> Intervals | None:
        """Return None if the timestamps give no sampling period."""
        is_known = np.isfinite(timestamps)
        rows = np.flatnonzero(~end_mask[:-1] & is_known[:-1] & is_known[1:])
        durations = timestamps[rows + 1] - timestamps[rows]
        if len(rows) < 3 or np.mean(durations <= 0) > MAX_REPEATED_FRACTION:
            return None
        periods = median_filter(durations, min(WINDOW_SIZE, len(rows)), mode="mirror")
        periods = np.where(periods > 0, periods, np.median(durations))
        ratios = durations / periods
        min_ratio = max(MIN_GAP_RATIO, 1 + JITTER_MARGIN * np.quantile(np.abs(ratios - 1), 0.75))
        is_disordered = durations <= 0
        # A sample that is stamped late shortens the next intervals, and no frame is missing.
        delays = ratios + np.append(ratios[1:], 1) + np.append(ratios[2:], [1, 1]) - 2
        is_gap = (ratios >= min_ratio) & (delays >= 0.5 * (1 + min_ratio))
        # Two exchanged rows lengthen the intervals on both sides of the negative one.
        is_gap |= (ratios >= min_ratio) & (np.append(durations[1:] < 0, False) | np.append(False, durations[:-1] < 0))
        return cls(rows, durations, periods, is_gap, is_disordered)
