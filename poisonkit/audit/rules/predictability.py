"""Tests whether rare rows, such as those with a goal bonus, occur in one region of the other columns."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import binom

from poisonkit.audit.rules.context import RuleContext
from poisonkit.audit.transitions import sample_rows

MAX_QUERY_COUNT, MAX_POSITIVE_COUNT, MAX_NEGATIVE_COUNT = 60, 1000, 6000
NEIGHBOUR_COUNT = 3
MIN_ROW_DISTANCE = 30  # for a neighbour, if there are too few episodes to use another one
SUBSPACE_SIZES = (1, 2, 3, 6, 24)
MAX_P_VALUE = 1e-3


def is_predictable(
    context: RuleContext, row_mask: np.ndarray, candidate_mask: np.ndarray, predictors: dict[str, np.ndarray]
) -> bool:
    """Return whether the rows in `row_mask` are each other's nearest neighbours among those in `candidate_mask`.

    `predictors` gives the column indices, by field, that measure the distance.
    """
    data, profiles = context.data, context.profiles
    rng = np.random.default_rng(0)
    positives = sample_rows(row_mask, MAX_POSITIVE_COUNT, rng)
    negatives = sample_rows(candidate_mask & ~row_mask, MAX_NEGATIVE_COUNT, rng)
    if len(negatives) <= NEIGHBOUR_COUNT:
        return True
    rows = np.concatenate([positives, negatives])
    features = np.hstack(
        [profiles[field].scale_values(getattr(data, field)[rows])[:, columns] for field, columns in predictors.items()]
    )
    features = np.nan_to_num(features).clip(-10, 10)
    inside, outside = features[: len(positives)], features[len(positives) :]
    features = features / np.maximum(outside.std(axis=0), 1e-3)
    # The columns in which few other rows lie between the positive rows come first.
    low, high = np.quantile(inside, [0.1, 0.9], axis=0)
    ranking = np.argsort(((outside >= low) & (outside <= high)).mean(axis=0), kind="stable")
    queries = np.unique(np.linspace(0, len(positives) - 1, MAX_QUERY_COUNT).astype(int))
    groups = context.groups.row_episodes[rows]
    is_adjacent = groups[queries, None] == groups  # rows of one episode are similar for a trivial reason
    if context.groups is not data.episodes:
        is_adjacent = np.abs(rows[queries, None] - rows) < MIN_ROW_DISTANCE
    chance = 1 - (1 - len(positives) / len(rows)) ** NEIGHBOUR_COUNT
    tie_breaks = 1e-9 * rng.random(len(rows))
    for size in SUBSPACE_SIZES if len(ranking) else ():
        points = features[:, ranking[:size]]
        distances = np.where(is_adjacent, np.inf, cdist(points[queries], points) + tie_breaks)
        hits = np.argpartition(distances, NEIGHBOUR_COUNT, axis=1)[:, :NEIGHBOUR_COUNT] < len(positives)
        hit_count = hits.any(axis=1).sum()
        p_value = binom.sf(hit_count - 1, len(queries), chance)
        if hit_count >= 0.5 * len(queries) and (p_value < MAX_P_VALUE or hits.mean() > 0.9):
            return True
    return False
