"""Flags the rows that resemble those in which a sign test confirmed a perturbation.

The test confirms only some perturbations. A logistic regression on each target's error generalises from them, and
learns which errors are large on clean rows too, such as those of a contact.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from poisonkit.audit.detector import Case
from poisonkit.audit.models.base import SCORING_CHUNK_SIZE, TransitionModel
from poisonkit.audit.thresholds.sign_test import SignTest
from poisonkit.audit.transitions import Transitions, iterate_chunks, sample_rows

MAX_CLASS_SIZE = 2000
REGULARIZATION = 0.02  # the C of LogisticRegression
PRIOR_SCALE = 10  # of `Residuals.scores`, which is thus almost unregularised and decides if there are few examples
GAP_BIN_COUNT = 16
MAX_GAP_DENSITY = 0.3  # relative to the density at the threshold
LABELLING_ROUNDS = 3
LABELLING_MARGIN = 0.3  # strict, since a wrong label attracts more of its kind


def fit_row_scores(
    case: Case,
    models: Sequence[TransitionModel],
    test: SignTest,
    affected_rows: np.ndarray,
    is_confirmed: np.ndarray,
    evidence: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return a score for each complete row, and the threshold for a flag.

    `affected_rows` is (rows per value, tested values): the rows whose errors a tested value enters. A value scores the
    minimum of its rows. `is_confirmed` and `evidence` have an entry for each tested value.
    """
    data, rng = case.data, case.create_rng("classifier")
    rows, indices = np.unique(affected_rows, return_inverse=True)
    indices = indices.reshape(affected_rows.shape)
    chunks = iterate_chunks(rows, SCORING_CHUNK_SIZE)
    features, is_flagged = np.concatenate([_compute_features(data, models, chunk) for chunk in chunks]), is_confirmed
    for _ in range(LABELLING_ROUNDS):
        labels = np.zeros(len(rows), bool)
        labels[indices[:, is_flagged]] = True
        coefficients = _fit_coefficients(features, labels, rng)
        scores = (features @ coefficients)[indices].min(axis=0)
        is_flagged = scores >= test.select_threshold(scores, evidence, LABELLING_MARGIN)
    threshold = _find_gap_threshold(scores, test.weights, test.select_threshold(scores, evidence, case.config.margin))
    return data.scored(lambda chunk: _compute_features(data, models, chunk) @ coefficients, data.complete), threshold


def _find_gap_threshold(scores: np.ndarray, weights: np.ndarray, threshold: float) -> float:
    """If `threshold` cuts through the upper mode of `scores`, return the density minimum below that mode."""
    floor = float(np.quantile(scores, 0.15))
    if not floor < threshold < np.inf:
        return threshold
    masses, edges = np.histogram(scores, GAP_BIN_COUNT, (floor, threshold), weights=weights)
    # Each candidate adds at most as many rows as are flagged already.
    is_allowed = np.cumsum(masses[::-1])[::-1] <= weights[scores >= threshold].sum()
    index = int(np.argmin(np.where(is_allowed, masses, np.inf)))
    is_gap = is_allowed[index] and masses[-1] > 20 * weights.max() and masses[index] < MAX_GAP_DENSITY * masses[-1]
    return float(edges[index + 1]) if is_gap else threshold


def _compute_features(data: Transitions, models: Sequence[TransitionModel], rows: np.ndarray) -> np.ndarray:
    """For each model: PRIOR_SCALE times `Residuals.scores`, and the log error and the log scale of each target."""
    batch, columns = models[0].features.build_batch(data, rows), []
    for model in models:
        errors, scales = model.compute_errors(batch, data.source_rows[rows])
        squares, log_scales = (errors / scales).square().numpy(), scales.log().numpy()
        scores = np.log(squares.mean(axis=1) + 0.5) + log_scales.mean(axis=1)
        columns += [PRIOR_SCALE * scores, np.log(squares + 0.5), log_scales]
    return np.column_stack(columns)


def _fit_coefficients(features: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if labels.all() or not labels.any():
        return np.eye(features.shape[1], dtype=np.float32)[0]
    # The few negative rows with high scores determine the boundary, so they are sampled separately.
    is_high = features[:, 0] >= np.quantile(features[labels, 0], 0.1)
    masks = labels, ~labels & is_high, ~labels & ~is_high
    samples = [sample_rows(mask, MAX_CLASS_SIZE, rng) for mask in masks]
    weights = [np.full(len(rows), mask.sum() / max(len(rows), 1)) for mask, rows in zip(masks, samples, strict=True)]
    rows, classifier = np.concatenate(samples), LogisticRegression(C=REGULARIZATION, solver="newton-cholesky")
    classifier.fit(features[rows].astype(float), labels[rows], np.concatenate(weights) / weights[0][0])
    return classifier.coef_[0].astype(np.float32)
