"""`discontinuity` between two rows: a next state that differs from the following row's state."""

from collections.abc import Iterator

import numpy as np

from poisonkit.audit.findings import Finding
from poisonkit.audit.repairs import InsertBoundary, Relink
from poisonkit.audit.rules.context import RuleContext
from poisonkit.text import format_count

MIN_SUBSAMPLED_FRACTION = 0.04  # of the links inside episodes
MIN_GAP_SIZE = 0.3  # RMS, in typical steps


def check_links(context: RuleContext, excluded_mask: np.ndarray) -> Iterator[Finding]:
    """`excluded_mask` marks the rows that another finding explains."""
    data = context.data
    rows = np.flatnonzero(data.broken & ~excluded_mask & ~np.roll(excluded_mask, -1))
    if not len(rows):
        return
    is_gap = _mask_gaps(context, rows)
    gap_rows, link_rows = rows[is_gap], rows[~is_gap]
    if len(gap_rows):
        spacings = np.diff(gap_rows)
        is_regular = len(spacings) > 0 and np.median(spacings) >= 10 and np.mean(spacings <= 3) < 0.05
        is_subsampled = len(gap_rows) >= MIN_SUBSAMPLED_FRACTION * np.sum(~data.episode_ends) and not is_regular
        cause = "the rows seem to be subsampled" if is_subsampled else "a boundary is missing, or rows were dropped"
        yield Finding(
            "discontinuity",
            f"After {format_count(len(gap_rows), 'row')} the following row starts from another state, although both "
            f"transitions fit the dynamics: {cause}.",
            rows=gap_rows,
            severity="warning" if is_subsampled else "error",
            evidence={"gap_count": len(gap_rows)},
            repair=InsertBoundary(),
        )
    if len(link_rows):
        message = f"{len(link_rows):,} next states differ from the following row's state."
        # Either copy of the state may be the wrong one.
        for field, field_rows in (("next_observations", link_rows), ("observations", link_rows + 1)):
            yield Finding("discontinuity", message, field=field, rows=field_rows, repair=Relink())


def _mask_gaps(context: RuleContext, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the broken links `rows` in which each copy of the state belongs to its own transition."""
    data, model = context.data, context.model
    if model is None:
        # Discrete states link some rows by chance, also after shuffling.
        is_discrete = context.profiles["observations"].is_integer.all()
        return np.full(len(rows), is_discrete and len(rows) >= max(10, MIN_SUBSAMPLED_FRACTION * len(data)))
    first, second = data.next_observations[rows], data.observations[rows + 1]
    exchanged = (
        model.compute_residuals(data.observations[rows], data.actions[rows], second),
        model.compute_residuals(first, data.actions[rows + 1], data.next_observations[rows + 1]),
    )
    logged = np.array([context.distances[rows], context.distances[rows + 1]])
    ratios = (np.array([model.compute_distances(each) for each in exchanged]) + 0.1) / (logged + 0.1)
    sizes = np.sqrt(np.square(model.compute_steps(first, second)).mean(axis=1))
    ordinary_distance = 2 * max(np.quantile(context.distances[data.complete], 0.55) * 3, 1)
    is_gap, is_wrong = ratios.min(axis=0) > 1.2, ratios.min(axis=0) < 0.5
    is_ordinary = logged.max(axis=0) < ordinary_distance
    # If gaps are the rule, only a copy that fits much worse than the other one is wrong.
    if is_gap.sum() >= max(3, 0.15 * len(rows), 1.5 * is_wrong.sum()):
        is_wrong = (ratios.min(axis=0) < 0.2) & ~is_ordinary
        return ~is_wrong | (is_wrong.sum() < 0.05 * is_gap.sum())
    return (ratios.min(axis=0) > 2) & (sizes > MIN_GAP_SIZE) & is_ordinary
