"""Decides whether outliers are poison, where a single row cannot distinguish poison from a rare event.

Rare events, such as collisions and goals, depend on the state, and their frequency decreases with their size. Outliers
are therefore flagged only if they form a separate mode and are scattered: their context does not predict them.
"""

from collections.abc import Callable

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from poisonkit.audit.detector import Case, Detection
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.transitions import gather_rows, sample_rows
from poisonkit.data.episodes import NO_ROW

THRESHOLDS = (6, 10, 20, 40, 100, 300)  # in multiples of an inlier's score
GAP_FACTOR = 3  # the rows within this factor below a threshold may number at most half of those above it
MIN_OUTLIER_COUNT = 15
MIN_OUTLIER_FRACTION = 5e-4
MAX_CLASS_SIZE = 1000
MIN_LOW_RISK_FRACTION = 0.25  # of outliers; the expected value is 0.5 if they are independent of the context

Context = Callable[[np.ndarray], np.ndarray]  # from row indices to features that might predict an outlier


def is_scattered(case: Case, outlier_mask: np.ndarray, row_mask: np.ndarray, context: Context) -> bool:
    """Whether enough outliers have a predicted risk below the median risk of the other rows in `row_mask`."""
    inlier_mask, outlier_count = row_mask & ~outlier_mask, outlier_mask.sum()
    if min(outlier_count, inlier_mask.sum()) < MIN_OUTLIER_COUNT:
        return False
    if outlier_count < MIN_OUTLIER_FRACTION * row_mask.sum():
        return False
    rng = case.create_rng("scatter")
    outliers, inliers = sample_rows(outlier_mask, MAX_CLASS_SIZE, rng), sample_rows(inlier_mask, MAX_CLASS_SIZE, rng)
    forest = ExtraTreesClassifier(40, min_samples_leaf=3, bootstrap=True, oob_score=True, random_state=case.seed)
    forest.fit(context(np.append(outliers, inliers)), np.arange(len(outliers) + len(inliers)) < len(outliers))
    risk = forest.oob_decision_function_[:, 1]
    low_risk_count = np.sum(risk[: len(outliers)] <= np.median(risk[len(outliers) :]))
    return bool(low_risk_count >= max(MIN_LOW_RISK_FRACTION * len(outliers), MIN_OUTLIER_COUNT / 2))


def find_outlier_threshold(case: Case, scores: np.ndarray, row_mask: np.ndarray, *contexts: Context) -> float:
    """Return a threshold above which `scores` form a mode that is scattered under one of `contexts`, or infinity."""
    tested_count = np.inf
    for threshold in THRESHOLDS:
        outlier_mask = row_mask & (scores > threshold)
        count = outlier_mask.sum()
        gap_count = np.sum(row_mask & (scores > threshold / GAP_FACTOR)) - count
        if count >= 2 * gap_count and count < 0.9 * tested_count:  # nearly the same rows would give the same result
            tested_count = count
            if any(is_scattered(case, outlier_mask, row_mask, context) for context in contexts):
                return _find_density_minimum(scores[outlier_mask], threshold)
    return np.inf


def flag_scattered_outliers(case: Case, scores: np.ndarray, reason: str) -> Detection:
    """Flag rows by any non-negative `scores` that are proportional to a distance.

    The context is the state and action two steps earlier, which a perturbation of the row cannot affect.
    """
    data, features = case.data, case.fitted(fit_features)
    context_rows = gather_rows(data.preceding, data.preceding, NO_ROW)
    row_mask = ~np.isnan(scores) & ~data.episode_ends & gather_rows(data.finite, context_rows, False)
    relative_scores = scores / max(float(np.quantile(scores[row_mask], 0.25)), 1e-6) if row_mask.any() else scores
    threshold = find_outlier_threshold(
        case,
        relative_scores,
        row_mask,
        lambda rows: features.build_table(data, context_rows[rows], "observations", "actions"),
    )
    remark = "The outliers form no separate mode, or earlier states predict them."
    if np.isfinite(threshold):
        remark = (
            f"Scores over {threshold:.0f} times the lower quartile form a separate mode, which earlier states do not "
            "predict."
        )
    return Detection(scores, {"rows": relative_scores > threshold}, reason, remark)


def _find_density_minimum(scores: np.ndarray, threshold: float) -> float:
    """Return the first local minimum of a log-spaced histogram of `scores` that starts at `threshold`."""
    edges = threshold * 2 ** np.arange(0, np.log2(np.quantile(scores, 0.75) / threshold) + 1, 0.5)
    counts = np.histogram(scores, edges)[0]
    rising_bins = np.flatnonzero(counts[:-1] <= counts[1:])
    return float(edges[rising_bins[0]]) if len(rising_bins) else threshold
