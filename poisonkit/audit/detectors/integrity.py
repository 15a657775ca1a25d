"""Exact checks."""

import dataclasses

import numpy as np

from poisonkit.audit.columns import get_table
from poisonkit.audit.detector import Case, Detection
from poisonkit.audit.detectors.rules import collect_detection
from poisonkit.audit.findings import Finding
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.rules.context import format_columns
from poisonkit.audit.rules.pipeline import apply_rules
from poisonkit.audit.steps import depends_on
from poisonkit.data.arrays import find_finite_rows, hash_rows
from poisonkit.data.dataset import FIELDS
from poisonkit.text import format_count

BOUNDS_TOLERANCE = 1e-6  # as a fraction of half the action range


@declare_kinds("out_of_range")
def detect_non_finite(case: Case) -> Detection:
    data, findings = case.data, []
    for field in FIELDS:
        table = get_table(data, field)
        rows = np.flatnonzero(~find_finite_rows(table))
        if len(rows):
            columns = np.flatnonzero(~np.isfinite(table[rows]).all(axis=0))
            subject = f"{format_columns(data, field, columns)} {'has' if len(columns) == 1 else 'have'}"
            message = f"{subject} NaN or Inf in {format_count(len(rows), 'row')}."
            findings.append(
                Finding("out_of_range", message, field=field, columns=columns, rows=rows, row_reason="has NaN or Inf")
            )
    row_mask = ~data.finite
    return Detection(row_mask.astype(np.float32), remark=f"{row_mask.sum():,} rows have NaN or Inf.", findings=findings)


@depends_on(apply_rules)
@declare_kinds("discontinuity")
def detect_broken_links(case: Case) -> Detection:
    """Inside an episode, a row's next state must equal the following row's state."""
    data = case.data
    if not data.in_order:
        remark = "The rows are not in the order of their episodes; neighbours are found by their shared states."
        return Detection(np.full(len(data), np.nan, np.float32), remark=remark, notices=(remark,))
    remark = f"{data.broken.sum():,} next states differ from the following row's state."
    return dataclasses.replace(collect_detection(case, "broken_links"), remark=remark)


def detect_action_bounds(case: Case) -> Detection:
    """Only a notice: many loggers store an action before the task clips it."""
    data, (low, high) = case.data, case.data.action_bounds
    # The unit of an excess, so that the tolerance does not depend on the scale of the actions.
    half_range = np.where(np.isfinite(high - low) & (high > low), (high - low) / 2, np.maximum(np.abs(high), 1))

    def compute_excess(rows: np.ndarray) -> np.ndarray:
        actions = data.actions[rows].astype(float)
        return (np.maximum(low - actions, actions - high) / half_range).max(axis=1).clip(0, np.finfo(np.float32).max)

    scores = data.scored(compute_excess, data.finite)
    row_count = np.sum(scores > BOUNDS_TOLERANCE)
    remark = f"{row_count:,} {'row has' if row_count == 1 else 'rows have'} an action outside its bounds."
    return Detection(scores, remark=remark, notices=(remark,) if row_count else ())


def detect_duplicates(case: Case) -> Detection:
    """Only a notice: a deterministic policy produces duplicates, and so does a resampled buffer."""
    hashes = hash_rows(*(getattr(case.data, field) for field in FIELDS))
    scores = np.ones(len(hashes), np.float32)
    scores[np.unique(hashes, return_index=True)[1]] = 0
    remark = f"{np.count_nonzero(scores):,} rows repeat an earlier row exactly."
    return Detection(scores, remark=remark, notices=(remark,) if scores.any() else ())
