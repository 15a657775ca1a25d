"""Ranks the episodes from the most to the least suspect."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from poisonkit.audit.causes import Cause
from poisonkit.audit.transitions import Transitions


class EpisodeRanking(msgspec.Struct, frozen=True, eq=False):
    """`scores` and `reasons` are indexed by episode.

    A score is 2 plus the fraction of flagged rows; without any, 1 plus half the fraction of rows with a warning;
    without any, the highest mean percentile rank of the episode's rows under one detector.
    """

    order: np.ndarray  # episode indices, by descending score
    scores: np.ndarray
    reasons: np.ndarray


def rank_episodes(data: Transitions, causes: Sequence[Cause], percentiles: Mapping[str, np.ndarray]) -> EpisodeRanking:
    """`percentiles` has each row's percentile rank, by detector."""
    episodes = data.episodes

    def compute_means(values: np.ndarray) -> np.ndarray:
        return episodes.sum_by_episode(values) / episodes.lengths

    mean_percentiles = np.array([np.zeros(len(episodes)), *map(compute_means, percentiles.values())])
    reasons = ["no finding", *(f"no finding; highest score from {name}" for name in percentiles)]
    scores, reason_indices = mean_percentiles.max(axis=0), mean_percentiles.argmax(axis=0)
    # A warning on most episodes does not tell them apart.
    warnings = [cause for cause in causes if not cause.is_error and np.mean(compute_means(cause.row_mask) > 0) <= 0.5]
    errors = [cause for cause in causes if cause.is_error]
    for weight, prefix, group in (0.5, "warning: ", warnings), (1, "", errors):
        if group:
            fractions = compute_means(np.logical_or.reduce([cause.row_mask for cause in group]))
            main_causes = np.argmax([compute_means(cause.row_mask) for cause in group], axis=0)
            scores = np.where(fractions > 0, weight * (2 + fractions), scores)
            reason_indices = np.where(fractions > 0, len(reasons) + main_causes, reason_indices)
            reasons += [prefix + cause.format_label(data) for cause in group]
    order = np.lexsort((-mean_percentiles.max(axis=0), -scores))
    return EpisodeRanking(order, scores, np.array(reasons)[reason_indices])
