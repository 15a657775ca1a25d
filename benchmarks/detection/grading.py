"""Compares flags and repairs with the ground truth."""

import numpy as np
from scipy.ndimage import binary_dilation
from sklearn.metrics import auc

import poisonkit
from benchmarks.detection.baselines import BASELINES
from benchmarks.detection.trials import Record, measure_cpu_time
from poisonkit.audit.metrics import compute_roc_curve
from poisonkit.audit.results import Audit
from poisonkit.data.arrays import find_differing_rows
from poisonkit.data.dataset import Dataset

NEARBY_ROWS = 2
VALUE_FIELDS = ("observations", "actions", "rewards")


def mask_nearby_rows(data: Dataset, faulty_mask: np.ndarray) -> np.ndarray:
    """The rows within NEARBY_ROWS of a faulty row, or in an episode of which at least half is faulty."""
    is_mostly_faulty = 2 * data.episodes.sum_by_episode(faulty_mask) >= data.episodes.lengths
    return binary_dilation(faulty_mask, iterations=NEARBY_ROWS) | is_mostly_faulty[data.episodes.row_episodes]


def grade_audit(data: Dataset, faulty_mask: np.ndarray, nearby_mask: np.ndarray, seed: int) -> tuple[Audit, Record]:
    """Run the default audit and the baselines."""
    audit, seconds = measure_cpu_time(poisonkit.audit, data, seed=seed, device="cpu")
    outputs = {"audit": (audit.scores["combined"], audit.flagged)}
    outputs |= {name: run_baseline(data, seed) for name, run_baseline in BASELINES.items()}
    keys = "kind", "severity", "field", "columns", "row_count", "message"
    return audit, {
        "rows": len(data),
        "faulty_rows": int(faulty_mask.sum()),
        "verdict": audit.verdict,
        "findings": [{key: finding[key] for key in keys} for finding in audit.summary["findings"]],
        "checked": audit.summary["checked"],
        "audit_seconds": seconds,
        "grades": {name: grade_flags(*output, faulty_mask, nearby_mask) for name, output in outputs.items()},
    }


def grade_flags(scores: np.ndarray, flagged: np.ndarray, faulty_mask: np.ndarray, nearby_mask: np.ndarray) -> Record:
    return {
        "recall": float(flagged[faulty_mask].mean()) if faulty_mask.any() else None,
        "precision": float(faulty_mask[flagged].mean()) if flagged.any() else None,
        "false_fraction": float((flagged & ~nearby_mask).mean()),
        "auroc": compute_auroc(scores, faulty_mask),
    }


def compute_auroc(scores: np.ndarray, faulty_mask: np.ndarray) -> float | None:
    curve = compute_roc_curve(scores, faulty_mask)
    return curve and float(auc(*curve))


def grade_repair(source: Dataset, data: Dataset, audit: Audit, nearby_mask: np.ndarray, seed: int) -> Record:
    """Run `clean` on `data`, which is a faulty copy of `source`, or `source` itself."""
    try:
        repair, seconds = measure_cpu_time(poisonkit.clean, data, audit=audit, seed=seed, device="cpu")
    except poisonkit.PoisonkitError as error:
        return {"refusal": str(error)}
    kept_rows = np.flatnonzero(repair.kept)
    changed_mask = ~repair.kept
    for field in (*VALUE_FIELDS, "terminals"):
        changed_mask[kept_rows] |= find_differing_rows(getattr(repair.dataset, field), getattr(data, field)[kept_rows])
    return {
        "damaged_fraction": float((changed_mask & ~nearby_mask).mean()),
        "dropped_fraction": float(1 - repair.kept.mean()),
        "error_removed": compute_error_removed(source, data, repair.dataset, kept_rows),
        "seconds": seconds,
    }


def compute_error_removed(source: Dataset, faulty: Dataset, repaired: Dataset, kept_rows: np.ndarray) -> float | None:
    """The fraction of the squared error, in standard deviations. A dropped row keeps its whole error.

    None if the fault changes no value, changes the row count or is not finite.
    """
    if len(source) != len(faulty):
        return None
    before = after = 0.0
    for field in VALUE_FIELDS:
        true, std = getattr(source, field).astype(float), source.get_std(field)
        values, scale = getattr(faulty, field).astype(float), np.where(std > 0, std, 1)
        before += np.square((values - true) / scale).sum()
        values[kept_rows] = getattr(repaired, field)
        after += np.square((values - true) / scale).sum()
    return float(1 - after / before) if 0 < before < np.inf else None
