"""`discontinuity` inside a transition: a missing boundary, dropped frames, a stored reset or a stale first state."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from poisonkit.audit.findings import Finding
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.repairs import DiscardNextState, InsertBoundary
from poisonkit.audit.rules.context import NO_MODEL_REASON, NO_ORDER_REASON, Outcome, RuleContext
from poisonkit.audit.rules.jump_scores import JumpScorer, find_adjacent_rows
from poisonkit.audit.rules.jump_search import DOUBTFUL_RATIO, MIN_DISTANCE_RATIO, find_jumps, get_base_threshold
from poisonkit.audit.transitions import mask_rows
from poisonkit.text import format_count

MIN_EDGE_DISTANCE = 4  # under the step model
MIN_EDGE_JUMP = 0.7  # RMS, in column scales: a smaller change to an episode's first or last state is a perturbation


def check_jumps(
    context: RuleContext, scorer: JumpScorer | None, excluded_mask: np.ndarray, continued_mask: np.ndarray
) -> Iterator[Outcome]:
    """`continued_mask` marks the last rows of the episodes whose final state is the next episode's first."""
    data = context.data
    if scorer is None or scorer.typical_jump_score < 2:
        reason = NO_MODEL_REASON if scorer is None else "an ordinary step changes the state as much as a jump does"
        yield Unchecked("discontinuity", reason if data.in_order else NO_ORDER_REASON, "observations")
        return
    rows, scores, is_jump = find_jumps(context, scorer, excluded_mask)
    is_first, is_last = np.roll(data.episode_ends, 1)[rows], data.episode_ends[rows]
    previous_rows, following_rows = find_adjacent_rows(context, rows)
    sizes = _measure_steps(context, rows)
    # If most episodes start or end with such a step, it is how the task resets or terminates.
    is_odd_edge = is_jump & (sizes > MIN_EDGE_JUMP) & (scores > 0.5 * scorer.typical_jump_score)
    is_odd_edge &= context.distances[rows] > 2 * MIN_DISTANCE_RATIO * context.distances[previous_rows]
    # In data that mostly rests, the first steps of all episodes are large.
    first_steps = _measure_steps(context, data.episodes.starts[data.complete[data.episodes.starts]])
    is_odd_edge &= ~is_first | (sizes > 2 * np.median(first_steps) if len(first_steps) > 2 else True)
    is_odd_first, is_odd_last = (
        is_odd_edge & mask & (np.sum(is_odd_edge & mask) < 0.5 * len(data.episodes)) for mask in (is_first, is_last)
    )
    is_large = scores > DOUBTFUL_RATIO * get_base_threshold(scorer)
    is_large &= context.distances[rows] > MIN_EDGE_DISTANCE
    # Among false end flags, a few steps are large by chance.
    is_continued = (is_first & continued_mask[rows - 1]) | (is_last & continued_mask[rows])
    if np.sum(is_large & is_continued) < 0.5 * continued_mask.sum():
        is_large &= is_odd_edge | ((scores > 0.5 * scorer.typical_jump_score) & (sizes > 0.5 * MIN_EDGE_JUMP))
    is_stale = is_odd_first | (is_large & is_first & continued_mask[rows - 1])
    is_reset = (is_odd_last & ~data.terminals[rows]) | (is_large & is_last & continued_mask[rows])
    # A step with one neighbour may as well be one side of a spike.
    is_inner = is_jump & ~is_first & ~is_last & (previous_rows != following_rows)
    # If most continued episodes have one of these causes, the rest have it too, with a smaller jump.
    reset_mask, stale_mask = mask_rows(rows[is_reset], len(data)), mask_rows(rows[is_stale], len(data))
    for mask, similar_mask in ((reset_mask, continued_mask), (stale_mask, np.roll(continued_mask, 1))):
        if np.sum(mask & similar_mask) > max(0.5 * similar_mask.sum(), 2):
            mask |= similar_mask & (context.distances > 2)

    def describe_jumps(mask: np.ndarray) -> dict[str, float]:
        return {"jump_count": int(mask.sum()), "median_jump_size": float(np.median(sizes[mask]))}

    if is_inner.any():
        message = (
            f"The state jumps after {format_count(is_inner.sum(), 'row')} inside an episode, typically by "
            f"{np.median(sizes[is_inner]):.2g} standard deviations: a boundary is missing, or frames were dropped."
        )
        options: dict[str, Any] = {"evidence": describe_jumps(is_inner), "repair": InsertBoundary()}
        yield Finding("discontinuity", message, field="next_observations", rows=rows[is_inner], **options)
    if is_reset.any():
        message = f"In {format_count(reset_mask.sum(), 'episode')}, the last next state is a reset and not a step."
        options = {"evidence": describe_jumps(is_reset), "repair": DiscardNextState()}
        yield Finding("discontinuity", message, field="next_observations", rows=np.flatnonzero(reset_mask), **options)
    if is_stale.any():
        message = f"In {format_count(stale_mask.sum(), 'episode')}, the first observation does not lead to the second."
        yield Finding(
            "discontinuity",
            message,
            field="observations",
            rows=np.flatnonzero(stale_mask),
            evidence=describe_jumps(is_stale),
        )


def _measure_steps(context: RuleContext, rows: np.ndarray) -> np.ndarray:
    """Return the RMS step of each of `rows`, in column scales."""
    data, profile = context.data, context.profiles["observations"]
    with np.errstate(over="ignore"):
        steps = profile.subtract_values(data.next_observations[rows], data.observations[rows]) / profile.scale
        return np.sqrt(np.square(steps[:, ~profile.is_constant]).mean(axis=1))
