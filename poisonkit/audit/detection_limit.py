"""The smallest perturbation that an audit detects, measured by injecting perturbations into a copy of the data."""

import bisect
import dataclasses
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.execution import run_detector
from poisonkit.audit.kinds import get_kinds
from poisonkit.audit.models.scaling import STATE_ACTION_REWARD_FIELDS, Scaler
from poisonkit.audit.results import DetectionLimit
from poisonkit.audit.suites import Suite
from poisonkit.audit.transitions import Transitions, sample_rows
from poisonkit.data.episodes import NO_ROW

NORMS = (0.03, 0.1, 0.3, 0.5, 1.0, 2.0, 4.0)  # of a perturbation, in standard deviations
COPY_ROW_COUNT = 3000
SEGMENT_LENGTH = 50
MAX_INJECTED_COUNT = 100
MAX_INJECTED_FRACTION = 0.1
ROW_KINDS = {"perturbation", "reward_mismatch"}  # a detector that declares another kind looks for other defects
SINGLE_FIELD_DETECTORS = {"states": "observations", "actions": "actions", "rewards": "rewards"}


def measure_detection_limit(case: Case, suite: Suite, names: Sequence[str]) -> DetectionLimit:
    """Find for each field the smallest of NORMS at which the detectors `names` flag half of the perturbed rows."""
    names = [name for name in names if ROW_KINDS.issuperset(get_kinds(suite.detectors[name]))]
    copy = case.data.select_rows(_sample_segments(case.data, case.create_rng("stretches")))
    count = min(MAX_INJECTED_COUNT, int(MAX_INJECTED_FRACTION * copy.complete.sum()))
    rows = sample_rows(copy.complete, count, case.create_rng("planted rows"))

    def is_detected(field: str, norm: float) -> bool:
        trial = case.with_injected_data(inject_perturbations(copy, field, rows, norm, case.create_rng(field)))
        flagged = np.zeros(len(rows), bool)
        for name in (name for name in names if SINGLE_FIELD_DETECTORS.get(name, field) == field):
            with suppress(NotApplicable):
                flagged |= run_detector(name, suite.detectors[name], trial, suite.configs[name]).flagged[rows]
            if flagged.mean() >= 0.5:
                return True
        return False

    def find_min_norm(field: str) -> float | None:
        if field == "actions" and copy.schema.actions.category_count:
            return 1.0 if count and is_detected(field, 1.0) else None
        index = bisect.bisect_left(NORMS, True, key=lambda norm: is_detected(field, norm)) if count else len(NORMS)
        return NORMS[index] if index < len(NORMS) else None

    min_norms = {field: find_min_norm(field) for field in STATE_ACTION_REWARD_FIELDS if field in copy.schema.fields}
    return DetectionLimit(count / max(len(copy), 1), min_norms)


def inject_perturbations(
    data: Transitions, field: str, rows: np.ndarray, norm: float, rng: np.random.Generator
) -> Transitions:
    """Return a copy with `field` at `rows` moved by `norm` in a random direction; a state moves in both its rows.

    A discrete action becomes another category, whatever `norm` is.
    """
    values = getattr(data, field).astype(float)
    if field == "actions" and (category_count := data.schema.actions.category_count):
        values[rows, 0] = (values[rows, 0] + rng.integers(1, max(category_count, 2), len(rows))) % category_count
        return dataclasses.replace(data, actions=values)
    matrix = values.reshape(len(data), -1)
    scaler = Scaler.from_values(matrix[data.finite])
    scale = np.where(scaler.is_constant, 0, scaler.scale)
    directions = rng.normal(size=(len(rows), matrix.shape[1])) * (scale > 0)
    original = matrix[rows]
    matrix[rows] += norm * scale * directions / np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-12)
    changes = {field: values}
    if field == "actions":
        low, high = data.action_bounds
        matrix[rows] = matrix[rows].clip(np.minimum(low, original), np.maximum(high, original))
    if field == "observations":
        linked_rows = rows[data.preceding[rows] != NO_ROW]
        changes["next_observations"] = data.next_observations.astype(float)
        changes["next_observations"][data.preceding[linked_rows]] = values[linked_rows]
    return dataclasses.replace(data, **changes)


def _sample_segments(data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of about COPY_ROW_COUNT rows, in linked segments from random starts."""
    if len(data) <= COPY_ROW_COUNT:
        return np.arange(len(data))
    rows, frontier = np.empty(0, int), np.empty(0, int)
    while len(rows) < COPY_ROW_COUNT:
        frontier = np.append(frontier, rng.integers(len(data), size=COPY_ROW_COUNT // SEGMENT_LENGTH - len(frontier)))
        rows = np.union1d(rows, frontier)
        frontier = data.following[frontier]
        frontier = frontier[(frontier != NO_ROW) & ~np.isin(frontier, rows)]
    return rows
