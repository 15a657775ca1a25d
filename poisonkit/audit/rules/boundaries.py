"""`false_boundary`: an end flag where the trajectory continues, and a time limit that is stored as a terminal."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import poisson

from poisonkit.audit.findings import Finding
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.repairs import ConvertToTimeouts, RemoveEndFlags
from poisonkit.audit.rules.context import NO_MODEL_REASON, NO_ORDER_REASON, Outcome, RuleContext
from poisonkit.audit.transitions import iterate_chunks, mask_rows
from poisonkit.data.arrays import get_narrower_dtype, hash_rows
from poisonkit.text import format_count

CONTROL_PAIR_COUNT = 8000
MAX_P_VALUE = 2e-3
MIN_TIME_LIMIT = 10


def find_continued_ends(context: RuleContext) -> np.ndarray:
    """Return a mask of the episodes' last rows whose next state is the following row's state, beyond chance."""
    data = context.data
    rows = data.episodes.last_rows[:-1]
    rows = rows[data.finite[rows] & data.finite[rows + 1] & data.in_order]
    if not len(rows):
        return np.zeros(len(data), bool)
    if "next_observations" in data.schema.fields:
        # With few states, an episode often ends in a state in which episodes start.
        dtype = get_narrower_dtype(data.observations, data.next_observations)
        with np.errstate(over="ignore"):
            ends = hash_rows(data.next_observations[rows].astype(dtype))
            starts = hash_rows(data.observations[rows + 1].astype(dtype))
        is_match = ends == starts
        levels, counts = np.unique(starts, return_counts=True)
        indices = np.searchsorted(levels, ends).clip(max=len(levels) - 1)
        expected_count = (np.where(levels[indices] == ends, counts[indices], 0) - is_match).sum() / len(rows)
        is_significant = not expected_count or poisson.sf(is_match.sum() - 1, expected_count) < MAX_P_VALUE
        is_unique = counts[indices] == 1
        is_certain = is_unique & (not context.profiles["observations"].is_integer.all())
        is_chance = not is_significant or expected_count > 0.1 * is_match.sum() or context.model is None
        return mask_rows(rows[is_match & (is_certain | (not is_chance))], len(data))
    return mask_rows(rows[_mask_ordinary_steps(context, rows)], len(data))


def _mask_ordinary_steps(context: RuleContext, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the last rows `rows` that the dynamics connect to the following row, and to few other starts."""
    data, model, rng = context.data, context.model, np.random.default_rng(0)
    if model is None:
        return np.zeros(len(rows), bool)

    def compute_distances(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        residuals = (
            model.compute_residuals(
                data.observations[sources[i]], data.actions[sources[i]], data.observations[targets[i]]
            )
            for i in iterate_chunks(np.arange(len(sources)))
        )
        return np.concatenate([model.compute_distances(each) for each in residuals])

    distances, ordinary = compute_distances(rows, rows + 1), context.distances[data.complete]
    sources, other_ends = rng.choice(rows, (2, CONTROL_PAIR_COUNT))
    targets = (
        other_ends + 1
        if len(rows) > 20
        else rng.choice(np.r_[rows + 1, rng.integers(len(data), size=20)], len(sources))
    )
    is_distinct = np.abs(targets - sources - 1) > (0 if len(rows) > 20 else 5)
    controls = compute_distances(sources[is_distinct], targets[is_distinct])
    for level in (0.98, 0.9, 0.7):
        limit = min(np.quantile(ordinary, level), 5 * np.median(ordinary) + 1) * 1.2
        is_match = distances <= limit
        # A control pair near the limit shows that a match by chance is possible.
        rate = max(np.mean(controls <= limit), np.mean(controls <= 2 * limit) / 4)
        expected_count = rate * len(rows)
        if expected_count < 0.05 * is_match.sum() and poisson.sf(is_match.sum() - 1, expected_count) < MAX_P_VALUE:
            return is_match
    return np.zeros(len(rows), bool)


def check_boundaries(context: RuleContext, continued_mask: np.ndarray) -> Iterator[Outcome]:
    """`continued_mask` marks the end flags with an ordinary step on both sides, and no reset."""
    data = context.data
    if not data.in_order:
        yield Unchecked("false_boundary", NO_ORDER_REASON)
        return
    if context.model is None and "next_observations" not in data.schema.fields:
        yield Unchecked("false_boundary", NO_MODEL_REASON, "timeouts")
    limit_finding = _find_time_limit(context, data.episode_ends)
    reset_count = len(data.episodes) - 1 - continued_mask.sum()
    lengths = data.episodes.lengths
    is_regular = np.mean(lengths == np.median(lengths)) > 0.8
    # One long run that is cut into episodes is legitimate, and so is a robot that is not moved between episodes.
    is_one_run = reset_count < 0.1 * len(data.episodes) and (is_regular or not reset_count)
    for field, mask in (("terminals", data.terminals), ("timeouts", ~data.terminals)):
        rows = np.flatnonzero(continued_mask & mask)
        if len(rows) and not (is_one_run and limit_finding and field == "terminals"):
            is_certain = not is_one_run or (field == "terminals" and "next_observations" in data.schema.fields)
            yield Finding(
                "false_boundary",
                f"The trajectory continues without a reset after {len(rows):,} of "
                f"{format_count(mask[data.episode_ends].sum(), field[:-1])}.",
                field=field,
                rows=rows,
                severity="error" if is_certain else "warning",
                evidence={"continued_count": len(rows), "reset_count": int(reset_count)},
                repair=RemoveEndFlags(),
            )
    if finding := limit_finding if is_one_run else _find_time_limit(context, data.episode_ends & ~continued_mask):
        yield finding


def _find_time_limit(context: RuleContext, end_mask: np.ndarray) -> Finding | None:
    """Return a finding if terminals pile up at one episode length that few episodes exceed."""
    data = context.data
    last_rows = np.flatnonzero(end_mask)
    lengths, is_terminal = np.diff(last_rows, prepend=-1), data.terminals[last_rows]
    levels, counts = np.unique(lengths[is_terminal], return_counts=True)
    is_plausible = (levels >= MIN_TIME_LIMIT) & (levels >= np.quantile(lengths, 0.95, method="lower")) & (counts >= 2)
    if not is_plausible.any():
        return None
    limit = levels[np.argmax(counts * is_plausible)]
    rows, window_size = last_rows[is_terminal & (lengths == limit)], max(2, limit // 10)
    expected_count = (counts[(levels >= limit - window_size) & (levels < limit)].sum() + 0.3) / window_size
    if poisson.sf(len(rows) - 1, expected_count) > MAX_P_VALUE / len(levels) or len(rows) < max(
        5 * expected_count, np.sum(lengths > limit)
    ):
        return None
    if len(rows) < min(3, is_terminal.sum()):
        return None
    # A terminal is right for a finite horizon, if the state tells the remaining time or that the task is done.
    finals, others = data.observations[rows], data.observations[~data.episode_ends]
    with np.errstate(invalid="ignore"):
        has_clock = np.any(
            (finals.min(axis=0) > np.nanmax(others, axis=0)) | (finals.max(axis=0) < np.nanmin(others, axis=0))
        )
    is_certain = len(rows) >= 3 and not has_clock
    return Finding(
        "false_boundary",
        f"{len(rows):,} of {is_terminal.sum():,} terminals come after exactly {limit:,} steps, which "
        f"{'is' if is_certain else 'may be'} a time limit and not a terminal state.",
        field="terminals",
        rows=rows,
        severity="error" if is_certain else "warning",
        evidence={"episode_length": int(limit), "terminal_count": len(rows)},
        repair=ConvertToTimeouts(),
    )
