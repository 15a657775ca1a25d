"""Tests each episode for a lag or a negated action, also where the defect is too weak to raise the episode's misfit.

Such a transform has no estimated parameter, and it predicts how each row's error changes. The test measures which
fraction of that change occurs: 1 where the transform is right, and -1 where the logged values are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from poisonkit.audit.diagnosis.model import MAX_BATCH_ROWS, Model, convert_to_misfits, sum_squares
from poisonkit.audit.diagnosis.table import SHORT_LAGS, Transform
from poisonkit.audit.transitions import iterate_chunks

MAX_NEGATED_COLUMNS = 32
MIN_EPISODE_COUNT = 4
MIN_WINDOW_LENGTH, SCREENED_ROW_COUNT = 24, 40_000
MAX_WINDOW_LENGTH = 400
MAX_SMOOTHING = 0.95
MIN_FRACTION, MAX_FRACTION = 0.5, 1.6
MIN_GAINS = {"observations": 0.2, "rewards": 1.0}  # nats per row
MAX_ORDINARY_FRACTION = -0.5  # in the median episode; above it, the model does not know the effect
MAX_REMAINING_EXCESS = 0.7
SIGNIFICANCE = 0.005  # of one transform over all episodes, if it had no effect on any


class Match(NamedTuple):
    transform: Transform
    episodes: np.ndarray
    gain: float  # nats per row
    error_ratio: float
    is_precise: bool = True


class _Effects(NamedTuple):
    """Each array has one entry for each episode."""

    fractions: np.ndarray
    t_statistics: np.ndarray
    gains: np.ndarray
    misfits: np.ndarray  # as logged
    remaining_misfits: np.ndarray


def find_exact_transforms(model: Model, open_mask: np.ndarray) -> Iterator[Match]:
    """Test the episodes that lie within `open_mask`. An episode gets its best lag, or else any negated actions."""
    data = model.problem.table.data
    episodes = data.episodes
    open_counts = episodes.sum_by_episode(open_mask)
    indices = np.flatnonzero(open_counts >= np.maximum(MIN_WINDOW_LENGTH, 0.9 * (episodes.lengths - 1)))
    if len(indices) < MIN_EPISODE_COUNT:
        return
    screen = _Windows(model, open_mask, indices, max(MIN_WINDOW_LENGTH, SCREENED_ROW_COUNT // len(indices)))
    candidates, min_t_statistic = list(_list_candidates(model)), norm.isf(SIGNIFICANCE / len(indices))
    gains = np.zeros((len(candidates), len(indices)))
    for transform, candidate_gains in zip(candidates, gains, strict=True):
        # The linear fit predicts the change of the errors more cheaply.
        effects = screen.measure_effects(transform, model.linear or model)
        is_suspect = (effects.fractions > 0) & (effects.t_statistics > 1)
        if not is_suspect.any() or np.median(effects.fractions) > MAX_ORDINARY_FRACTION:
            continue
        typical_misfit = np.median(effects.misfits)
        windows = _Windows(model, open_mask, indices[is_suspect], MAX_WINDOW_LENGTH, screen.smoothing)
        effects = windows.measure_effects(transform, model)
        is_match = (effects.fractions > MIN_FRACTION) & (effects.fractions < MAX_FRACTION)
        is_match &= effects.gains > MIN_GAINS[model.problem.target_field]
        # A transform also improves some episodes that have another, grosser defect.
        excess, remaining = effects.misfits - typical_misfit, effects.remaining_misfits - typical_misfit
        is_match &= remaining < np.maximum(MAX_REMAINING_EXCESS, 0.6 * excess)
        candidate_gains[is_suspect] = effects.gains * (is_match & (effects.t_statistics > min_t_statistic))
    best = gains.argmax(axis=0)
    for index, transform in enumerate(candidates):
        is_accepted = (gains[index] > 0) & (best == index if transform.lag else best >= len(SHORT_LAGS))
        if is_accepted.any():
            gain = float(gains[index, is_accepted].mean())
            yield Match(transform, indices[is_accepted], gain, float(np.sqrt(1 + 2 * gain)))


def _list_candidates(model: Model) -> Iterator[Transform]:
    table = model.problem.table
    for lag in SHORT_LAGS:
        yield Transform.create_identity(table.column_count, lag)
    columns = np.intersect1d(model.problem.repairable_columns, table.list_columns("actions"))
    for column in columns[:MAX_NEGATED_COLUMNS, None]:
        yield Transform.create_identity(table.column_count).append_affine(column, -1, 0)


class _Windows:
    """The errors of at most `length` consecutive rows from the middle of each of the episodes `indices`."""

    def __init__(
        self, model: Model, open_mask: np.ndarray, indices: np.ndarray, length: int, smoothing: np.ndarray | None = None
    ) -> None:
        episodes = model.problem.table.data.episodes
        lengths = np.minimum(episodes.lengths[indices], min(length, MAX_WINDOW_LENGTH))
        starts = episodes.starts[indices] + (episodes.lengths[indices] - lengths) // 2
        groups = np.repeat(np.arange(len(indices)), lengths)
        rows = np.arange(len(groups)) + (starts - lengths.cumsum() + lengths)[groups]
        self._model, self._rows, self._groups = model, rows[open_mask[rows]], groups[open_mask[rows]]
        self._group_count, self._has_previous = len(indices), np.diff(self._groups, prepend=-1) == 0
        identity = Transform.create_identity(model.problem.table.column_count)
        self._logged = {fit: self._compute_errors(fit, identity) for fit in {model, model.linear or model}}
        if smoothing is None:  # each target's autocorrelation
            errors = self._logged[model].clip(-3, 3)
            smoothing = ((errors[1:] * errors[:-1]).sum(axis=0) / (sum_squares(errors.T) + 1e-9)).clip(0, MAX_SMOOTHING)
        self.smoothing = smoothing
        self._errors = self._remove_bias(self._logged[model])

    def measure_effects(self, transform: Transform, fit: Model) -> _Effects:
        changes = self._remove_bias(self._compute_errors(fit, transform) - self._logged[fit])
        before, after = sum_squares(self._errors), sum_squares(self._errors + changes)
        # Rows that neither version explains count less.
        weights = 1 / (1 + np.minimum(before, after) / (2 * changes.shape[1] + 4))
        weights /= np.sqrt(1 + sum_squares(changes) / (25 * changes.shape[1]))
        gains, expected = weights * (before - after) / 2, weights * sum_squares(changes) / 2
        totals, squares, expected_totals, counts = (
            np.bincount(self._groups, each, self._group_count) for each in (gains, gains**2, expected, None)
        )
        deviations = np.sqrt((squares - totals**2 / counts.clip(1)).clip(1e-12))
        misfits, remaining = (
            np.bincount(self._groups, convert_to_misfits(each), self._group_count) / counts.clip(1)
            for each in (self._errors, self._errors + changes)
        )
        fractions = totals / expected_totals.clip(1e-9)
        return _Effects(fractions, totals / deviations, totals / counts.clip(1), misfits, remaining)

    def _compute_errors(self, fit: Model, transform: Transform) -> np.ndarray:
        """Those of `fit`, whitened as the flexible model's are."""
        chunks = iterate_chunks(self._rows, MAX_BATCH_ROWS)
        errors = [fit.compute_raw_errors(fit.gather_repaired(rows, transform), rows) for rows in chunks]
        return np.concatenate(errors) @ self._model.whitening

    def _remove_bias(self, errors: np.ndarray) -> np.ndarray:
        """Subtract the part that the previous error predicts, which a hidden state or the model's bias causes."""
        innovations = (errors - self.smoothing * np.roll(errors, 1, axis=0)) / np.sqrt(1 - self.smoothing**2)
        return np.where(self._has_previous[:, None], innovations, errors)
