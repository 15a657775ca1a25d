"""Compares a finished audit with the ground truth."""

import msgspec
import numpy as np
from sklearn.metrics import auc, roc_curve

from poisonkit.audit.findings import mask_flagged_rows
from poisonkit.audit.results import Audit, DetectionMetrics
from poisonkit.errors import PoisonkitError

LOW_FALSE_POSITIVE_RATE = 0.001


def compute_detection_metrics(
    audit: Audit, touched: np.ndarray, control: Audit | None = None
) -> dict[str, DetectionMetrics]:
    """By detector and for "combined". `control` is the audit of the same rows before the attack changed `touched`."""
    if len(audit.flagged) != len(touched):
        raise PoisonkitError("An audit and the mask of touched rows must cover the same rows.")
    if control and len(control.flagged) != len(touched):
        control = None  # a fault added or removed rows, so the control's scores are not of the same rows
    metrics = {}
    for name, scores in audit.scores.items():
        flagged = (
            audit.flagged if name == "combined" else mask_flagged_rows(audit.findings.get(name, ()), audit.case.data)
        )
        true_positive_count = int(np.sum(flagged & touched))
        control_scores = control.scores.get(name) if control else None
        metrics[name] = msgspec.structs.replace(
            _compute_ranking_metrics(scores, touched),
            control_auroc=None if control_scores is None else _compute_ranking_metrics(control_scores, touched).auroc,
            precision=_compute_ratio(true_positive_count, int(flagged.sum())),
            recall=None if np.isnan(scores).all() else _compute_ratio(true_positive_count, int(touched.sum())),
        )
    return metrics


def compute_roc_curve(scores: np.ndarray, touched: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the false and true positive rates at every threshold. A row whose score is NaN ranks last."""
    if touched.all() or not touched.any() or np.isnan(scores).all():
        return None
    finite_scores = np.nan_to_num(scores, nan=np.finfo(scores.dtype).min).astype(float) / 4  # differences stay finite
    false_positive_rates, true_positive_rates, _ = roc_curve(touched, finite_scores, drop_intermediate=False)
    return false_positive_rates, true_positive_rates


def _compute_ranking_metrics(scores: np.ndarray, touched: np.ndarray) -> DetectionMetrics:
    if (curve := compute_roc_curve(scores, touched)) is None:
        return DetectionMetrics()
    false_positive_rates, recalls = curve
    true_positives, false_positives = recalls[1:] * touched.sum(), false_positive_rates[1:] * (~touched).sum()
    return DetectionMetrics(
        auroc=float(auc(false_positive_rates, recalls)),
        average_precision=float(np.diff(recalls) @ (true_positives / (true_positives + false_positives))),
        recall_at_low_fpr=float(recalls[false_positive_rates <= LOW_FALSE_POSITIVE_RATE].max()),
    )


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
