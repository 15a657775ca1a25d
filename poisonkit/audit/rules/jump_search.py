"""Selects the steps that are jumps, and not impacts, disturbances or the two sides of a spike."""

import numpy as np

from poisonkit.audit.rules.context import RuleContext
from poisonkit.audit.rules.jump_causes import mask_resets, mask_skipped_frames
from poisonkit.audit.rules.jump_scores import JumpScorer, find_adjacent_rows
from poisonkit.audit.rules.runs import MIN_EPISODE_COUNT
from poisonkit.audit.statistics import estimate_tail_limit

MIN_SCORE, CLEAR_SCORE = 4.5, 16.0
MIN_CANDIDATE_SCORE = 2.5  # for a step with other evidence
DOUBTFUL_RATIO = 0.75  # to the threshold
MIN_DISTANCE_RATIO = 1.5  # to the adjacent steps
NEARBY_OFFSETS, MIN_NEARBY_RATIO = (-4, -3, -2, 2, 3, 4), 1.3
MAX_ORDINARY_DISTANCE = 3


def get_base_threshold(scorer: JumpScorer) -> float:
    return float(np.clip(0.5 * scorer.typical_jump_score, MIN_SCORE, CLEAR_SCORE))


def find_jumps(context: RuleContext, scorer: JumpScorer, excluded_mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the candidate rows, their scores, and a mask of the jumps among them."""
    data, distances, threshold = context.data, context.distances, get_base_threshold(scorer)
    previous_rows, following_rows = find_adjacent_rows(context, np.arange(len(data)))
    is_peak = distances > np.maximum(
        MIN_DISTANCE_RATIO * np.maximum(distances[previous_rows], distances[following_rows]), 1
    )
    rows = np.flatnonzero(is_peak & ~excluded_mask)
    scores = scorer.compute_scores(rows)
    tail_limit = estimate_tail_limit(scores[scores < threshold])
    # If jumps score far higher than the threshold, it can leave a margin above the tail of the real steps.
    threshold = max(threshold, min(2 * tail_limit, 0.25 * scorer.typical_jump_score))
    if not scorer.is_position.any():  # nothing else tells a large disturbance from a jump
        max_threshold = max(0.9 * scorer.typical_jump_score, 2 * MIN_SCORE)
        threshold = max(threshold, min(tail_limit, max_threshold))
    is_candidate = scores > max(MIN_CANDIDATE_SCORE, min(0.15 * scorer.typical_jump_score, 0.6 * threshold))
    rows, scores = rows[is_candidate], scores[is_candidate]

    # A step with one neighbour is compared with the steps at the same end of the other episodes.
    is_one_sided = (previous_rows == following_rows)[rows]
    thresholds = np.where(is_one_sided, max(threshold, 0.7 * scorer.typical_jump_score), threshold)
    for edge_rows in (data.episodes.starts, data.episodes.last_rows - ~data.has_next[data.episodes.last_rows]):
        edge_rows = edge_rows[data.complete[edge_rows]]
        if len(edge_rows) >= MIN_EPISODE_COUNT:
            typical_score = np.median(scorer.compute_scores(edge_rows[:: 1 + len(edge_rows) // 200]))
            thresholds[np.isin(rows, edge_rows)] += 2 * max(typical_score, 0)
    is_doubtful = scores > np.where(is_one_sided, 1, DOUBTFUL_RATIO) * thresholds
    is_jump = np.zeros(len(rows), bool)
    is_jump[is_doubtful] = _select_jumps(context, scorer, rows[is_doubtful], (scores > thresholds)[is_doubtful])

    is_jump |= ~is_one_sided & (scores > MIN_SCORE) & mask_skipped_frames(context, scorer.features.model, rows)
    # Where nearby steps fit as badly, the linear model fails, as in a fast swing.
    nearby_rows = (rows[:, None] + NEARBY_OFFSETS).clip(0, len(data) - 1)
    is_isolated = distances[rows] > MIN_NEARBY_RATIO * distances[nearby_rows].max(axis=1)
    is_jump &= is_isolated | is_one_sided | (scores > 2 * threshold)
    start_states = data.observations[data.episodes.starts]
    if len(start_states) < MIN_EPISODE_COUNT:  # all boundaries may be missing
        start_states = np.vstack([start_states, data.next_observations[rows[is_jump]]])
    return rows, scores, is_jump | (~is_one_sided & mask_resets(context, rows, start_states))


def _select_jumps(context: RuleContext, scorer: JumpScorer, rows: np.ndarray, is_strong: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` whose step is a jump, and neither an impact nor one side of a spike."""
    scores, excess = scorer.score_rows(rows)
    # A disturbance or a wrong action moves the state only as an action can.
    unactuated = scorer.features.model.compute_unactuated_fractions(context.residuals[rows])
    is_isolated = (unactuated > 0.3) | (unactuated * context.distances[rows] > MAX_ORDINARY_DISTANCE)
    for adjacent_rows in find_adjacent_rows(context, rows):
        adjacent_scores, adjacent_excess = scorer.score_rows(adjacent_rows)
        excess_ratios = np.linalg.norm(adjacent_excess, axis=1) / np.maximum(np.linalg.norm(excess, axis=1), 1e-9)
        is_isolated &= (excess_ratios < 0.6) | ((excess_ratios < 1) & (adjacent_scores < 0.25 * scores))
    is_excessive = excess > scorer.excess_limits
    fractions = is_excessive.sum(axis=1) / np.isfinite(scorer.excess_limits).sum()
    # An impact changes the velocities, which are half of the columns at most, and no position.
    is_broad, is_certain = fractions > 0.5, fractions >= 0.75
    if scorer.is_position.any():
        position_fractions = is_excessive[:, scorer.is_position].mean(axis=1)
        is_certain = (position_fractions > 0.5) & (is_excessive.sum(axis=1) > 1)
        is_broad = is_certain | (is_broad & (position_fractions > 0))
    is_clear = is_strong & is_isolated & is_broad
    if np.sum(is_strong & is_isolated & ~is_broad) > is_clear.sum():
        return is_clear & is_certain
    if is_clear.sum() < 3:
        return is_clear
    # Beside several clear jumps, a similar but doubtful one probably has the same cause.
    return is_clear | (is_isolated & (fractions >= 0.25) & (scores > 0.3 * np.median(scores[is_clear])))
