"""Finds gross changes of actions that the sign test misses: too few of them, or some that leave the action likely."""

import numpy as np
import torch
from scipy.stats import binom
from sklearn.ensemble import ExtraTreesRegressor

from poisonkit.audit.detector import Case
from poisonkit.audit.models.base import Residuals
from poisonkit.audit.models.transition import DynamicsModel
from poisonkit.audit.searches.corrections import ActionSmoother, Corrections, compute_corrections
from poisonkit.audit.thresholds.sign_test import MIN_RESIDUAL_NORM, SignTest
from poisonkit.audit.transitions import gather_rows, iterate_chunks

MIN_GAIN = 1.0
MAX_ORDINARY_NORM = 2.0  # of a corrected step, and of the adjacent ones
MIN_JOINT_GAIN = 2.5
MIN_JOINT_COUNT, MIN_JOINT_FRACTION = 15, 3e-4
MIN_ISOLATED_FRACTION, MIN_FEASIBLE_FRACTION = 0.4, 0.85
MIN_PREDICTED_VARIANCE = 0.15  # a fraction of that of the corrections
MAX_FOREST_SIZE = 1000
FLAG_JOINT_GAIN, FLAG_NORM = 1.0, 1.4 * MIN_RESIDUAL_NORM
MIN_SPIKE_GAIN, SPIKE_PROBABILITY = 0.4, 0.15  # and about how often a force on a true row reaches that gain
MAX_SPIKE_COUNT, MIN_SPIKE_FRACTION, MAX_P_VALUE = 60, 0.75, 1e-3
MIN_GAIN_GAP = 2.0


class GrossActionSearch:
    def __init__(self, case: Case, model: DynamicsModel, residuals: Residuals, row_mask: np.ndarray) -> None:
        self._case, self._model, self._norms, self._row_mask = case, model, residuals.norms, row_mask

    def find_rows(self, test: SignTest) -> np.ndarray:
        """Return the indices of the rows to flag."""
        is_gross = np.abs(test.statistics) > MIN_GAIN
        if is_gross.sum() < 3:
            return test.rows[:0]
        rows, smoother = test.rows[is_gross], ActionSmoother(self._case.data, self._model.features, self._row_mask)
        corrections = self._compute_corrections(rows)
        if not self._has_joint_changes(rows, test.weights[is_gross], corrections, smoother):
            return _find_spikes(rows, corrections, smoother)
        corrections = self._compute_corrections(rows := np.flatnonzero(self._row_mask & (self._norms > FLAG_NORM)))
        is_joint = (corrections.joint_gains > FLAG_JOINT_GAIN) & (corrections.remaining_norms < MAX_ORDINARY_NORM)
        return rows[is_joint.numpy() & smoother.mask_feasible_rows(rows, corrections.perturbations)]

    def _compute_corrections(self, rows: np.ndarray) -> Corrections:
        data, model = self._case.data, self._model
        parts = (
            compute_corrections(model, model.features.build_batch(data, chunk), data.source_rows[chunk])
            for chunk in iterate_chunks(rows, model.jacobian_chunk_size)
        )
        return Corrections(*map(torch.cat, zip(*parts, strict=True)))

    def _has_joint_changes(
        self, rows: np.ndarray, weights: np.ndarray, corrections: Corrections, smoother: ActionSmoother
    ) -> bool:
        """Return whether many isolated rows need a feasible change of several columns, which their state predicts.

        A joint limit acts on one column, a contact lasts for several steps or exceeds any action, and a random force
        is not predictable. An attack that follows a gradient is none of these.
        """
        data = self._case.data
        is_gross = (
            (corrections.joint_gains > MIN_JOINT_GAIN) & (corrections.remaining_norms < MAX_ORDINARY_NORM)
        ).numpy()
        adjacent_norms = gather_rows(self._norms, np.stack([data.preceding[rows], data.following[rows]]), np.nan)
        is_joint = is_gross & (adjacent_norms < MAX_ORDINARY_NORM).all(axis=0)
        min_count = max(MIN_JOINT_COUNT, MIN_ISOLATED_FRACTION * is_gross.sum())
        if is_joint.sum() < min_count or weights[is_joint].sum() < MIN_JOINT_FRACTION:
            return False
        rows, perturbations = rows[is_joint][:MAX_FOREST_SIZE], corrections.perturbations[is_joint][:MAX_FOREST_SIZE]
        if smoother.mask_feasible_rows(rows, perturbations).mean() < MIN_FEASIBLE_FRACTION:
            return False
        forest, targets = ExtraTreesRegressor(60, bootstrap=True, oob_score=True, random_state=0), perturbations.numpy()
        forest.fit(self._model.features.build_table(data, rows, "observations"), targets)
        error = np.square(targets - forest.oob_prediction_).mean()
        return bool(error < (1 - MIN_PREDICTED_VARIANCE) * targets.var(axis=0).mean())


def _find_spikes(rows: np.ndarray, corrections: Corrections, smoother: ActionSmoother) -> np.ndarray:
    """Return the rows with the largest gains, if they are distinct and their corrections fit the adjacent actions."""
    gains = corrections.gains.numpy()
    if not (gross_count := np.sum(gains > MIN_GAIN)):
        return rows[:0]
    order = np.argsort(-gains)[: min(gross_count, MAX_SPIKE_COUNT)]
    rows, counts = rows[order], np.arange(1, len(order) + 1)
    gaps = -np.diff(np.append(np.sort(gains)[::-1], 0).clip(MIN_GAIN))[: len(order)]
    spike_counts = np.cumsum(smoother.compute_gains(rows, corrections.perturbations[order]) > MIN_SPIKE_GAIN)
    p_values = binom.sf(spike_counts - 1, counts, SPIKE_PROBABILITY)
    # A gap below the largest gains is further evidence.
    max_p_values = np.where(gaps > MIN_GAIN_GAP, 10 * MAX_P_VALUE, MAX_P_VALUE)
    is_significant = (
        (p_values < max_p_values)
        & (spike_counts >= MIN_SPIKE_FRACTION * counts)
        & ((3 * counts > gross_count) | (gaps > MIN_GAIN_GAP / 3))
    )
    return rows[: counts[is_significant].max(initial=0)]
