"""`discontinuity` in the timestamps: gaps, rows out of order, and a changed sampling rate."""

from collections.abc import Iterator

import numpy as np

from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.intervals import Intervals
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.repairs import InsertBoundary
from poisonkit.audit.rules.context import Outcome, RuleContext
from poisonkit.audit.rules.links import MIN_SUBSAMPLED_FRACTION
from poisonkit.audit.rules.runs import Runs
from poisonkit.text import format_count

MIN_RATE_RATIO = 1.2
MIN_RATE_CHANGE_LENGTH = 20  # rows
MIN_PAUSE_RATIO = 4  # to the period: so many missing frames would show in the state


def check_timestamps(context: RuleContext) -> Iterator[Outcome]:
    data = context.data
    if data.timestamps is None or not data.in_order:
        return
    if (intervals := data.intervals) is None:
        yield Unchecked("discontinuity", "the timestamps do not advance in most rows", "timeouts")
        return
    period = float(np.median(intervals.durations))
    if intervals.is_gap.any():
        rows, durations = intervals.rows[intervals.is_gap], intervals.durations[intervals.is_gap]
        message = (
            f"The timestamps have {format_count(len(rows), 'gap')} of up to {durations.max():.4g} inside an episode, "
            f"where the usual interval is {period:.4g}"
        )
        severity: Severity = "warning"
        if len(rows) >= max(10, MIN_SUBSAMPLED_FRACTION * len(intervals.rows)):
            message += ": the rows seem to be subsampled"
        elif _is_paused(context, intervals):
            message += ", but the state moves by one step: the system may have been paused"
        else:
            severity = "error"
        evidence = {"gap_count": len(rows), "longest_gap": float(durations.max()), "period": period}
        yield Finding(
            "discontinuity", f"{message}.", rows=rows, severity=severity, evidence=evidence, repair=InsertBoundary()
        )
    if intervals.is_disordered.any():
        rows, backward_count = intervals.rows[intervals.is_disordered], int(np.sum(intervals.durations < 0))
        message = f"The timestamp does not advance after {format_count(len(rows), 'row')} inside an episode."
        # A clock that ticks about once a row repeats some of its values.
        is_coarse = not backward_count and len(rows) >= max(10, MIN_SUBSAMPLED_FRACTION * len(intervals.rows))
        evidence = {"backward_count": backward_count, "repeated_count": len(rows) - backward_count}
        severity = "warning" if is_coarse else "error"
        yield Finding(
            "discontinuity", message, rows=rows, severity=severity, evidence=evidence, repair=InsertBoundary()
        )
    yield from _check_rate(intervals, period)


def _is_paused(context: RuleContext, intervals: Intervals) -> bool:
    """Return whether the gaps are long, and yet the state moves across them as in any other step."""
    data, rows = context.data, intervals.rows[intervals.is_gap]
    if (
        context.model is None
        or np.median((intervals.durations / intervals.periods)[intervals.is_gap]) < MIN_PAUSE_RATIO
    ):
        return False
    residuals = context.model.compute_residuals(
        data.observations[rows], data.actions[rows], data.observations[rows + 1]
    )
    limit = np.quantile(context.distances[data.complete], 0.9)
    return bool(len(rows) >= 3 and np.mean(context.model.compute_distances(residuals) <= limit) > 0.75)


def _check_rate(intervals: Intervals, period: float) -> Iterator[Finding]:
    ratios = intervals.periods / period
    min_ratio = max(MIN_RATE_RATIO, 1 + 3 * np.median(np.abs(intervals.durations / intervals.periods - 1)))
    is_changed = (ratios > min_ratio) | (ratios < 1 / min_ratio)
    runs = Runs.from_mask(is_changed, np.arange(len(ratios)) == len(ratios) - 1)
    indices = runs.select_runs(runs.lengths >= MIN_RATE_CHANGE_LENGTH).list_rows()
    if len(indices):
        low, high = np.quantile(intervals.periods[indices], [0.02, 0.98], method="nearest").tolist()
        other_periods = f"{low:.3g}" if high < MIN_RATE_RATIO * low else f"between {low:.3g} and {high:.3g}"
        message = (
            f"{format_count(len(indices), 'row')} are sampled at another rate: their interval is {other_periods}, "
            f"against {period:.3g} in the others."
        )
        evidence = {"period": period, "min_other_period": low, "max_other_period": high}
        yield Finding("discontinuity", message, rows=intervals.rows[indices], severity="warning", evidence=evidence)
