"""A cross-fitted regression on transitions, and its residuals."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.detector import Case
from poisonkit.audit.models.features import Features
from poisonkit.audit.models.linear import sample_evenly
from poisonkit.audit.models.regression import Regression
from poisonkit.audit.models.scaling import Batch
from poisonkit.audit.transitions import Transitions, iterate_chunks, mask_rows
from poisonkit.data.arrays import freeze_array

FOLD_BLOCK_SIZE = 25  # adjacent rows are strongly correlated, so they share a fold
MIN_FOLD_EPISODES = 10  # with fewer, half of the episodes do not cover the states of the others
MIN_STEPS, ROWS_PER_STEP = 150, 80  # a fit has at most MIN_STEPS + rows / ROWS_PER_STEP steps
SCORING_CHUNK_SIZE = 2048
CALIBRATED_NORM_QUANTILE = 0.8  # about the 20% quantile of `Residuals.norms` if the predicted scales are correct


@dataclass(frozen=True)
class Residuals:
    """Arrays of shape (rows, target blocks), with NaN for a row that was not scored."""

    mean_squares: np.ndarray  # of the errors, each divided by its predicted scale
    log_scales: np.ndarray  # the mean log of those scales

    @cached_property
    def norms(self) -> np.ndarray:
        """The root mean square error of each row; about 1 for an inlier."""
        return freeze_array(np.sqrt(self.mean_squares.mean(axis=1)))

    @cached_property
    def scores(self) -> np.ndarray:
        """Includes the predicted scale, since a perturbed input can inflate it."""
        return freeze_array(np.log(self.norms**2 + 0.5) + self.log_scales.mean(axis=1))


@dataclass(frozen=True, eq=False)
class TransitionModel:
    """Subclasses define the inputs and the targets."""

    features: Features
    regression: Regression
    target_order: np.ndarray
    row_folds: np.ndarray | None = None  # for each row of the fitted data, the fold that did not train on it
    scale_factor: float = 1.0  # calibrates the predicted scales on held-out rows

    @staticmethod
    def split_batch(features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets."""
        raise NotImplementedError

    def compute_errors(self, batch: Batch, source_rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return whitened errors and predicted scales. `source_rows` selects the fold that held out each row."""
        errors, scales = self._apply_folds(self.regression.compute_errors, batch, source_rows)
        return errors, self.scale_factor * scales

    def compute_residuals(self, data: Transitions, row_mask: np.ndarray | None = None) -> Residuals:
        """Score the rows in `row_mask`, by default `data.complete`."""
        means = self.regression.block_means
        mean_squares, log_scales = np.full((2, len(data), means.shape[1]), np.nan, np.float32)
        for rows in iterate_chunks(np.flatnonzero(data.complete if row_mask is None else row_mask), SCORING_CHUNK_SIZE):
            errors, scales = self.compute_errors(self.features.build_batch(data, rows), data.source_rows[rows])
            mean_squares[rows], log_scales[rows] = (errors / scales).square() @ means, scales.log() @ means
        return Residuals(freeze_array(mean_squares), freeze_array(log_scales))

    def compute_unwhitened_errors(self, batch: Batch, source_rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Like `compute_errors`, in the targets' units and order."""
        errors, scales = self.compute_errors(batch, source_rows)
        unwhitening = torch.linalg.inv(self.regression.y_map)[:, np.argsort(self.target_order)]
        return errors @ unwhitening, (scales.square() @ unwhitening.square()).sqrt()

    def fit_networks(self, case: Case, rows: np.ndarray, x: np.ndarray, y: np.ndarray, effort: float = 1) -> Self:
        """Return a copy trained on `x` and `y`, the inputs and targets of the row indices `rows`.

        `effort` multiplies the number of steps, and its square root the width.
        """
        data = case.data
        row_folds = _assign_folds(data, rows) if len(data) < case.effort.cross_fit_below else None
        row_masks = [np.ones(len(rows), bool)] if row_folds is None else [row_folds[rows] != fold for fold in (0, 1)]
        steps = int(effort * min(case.effort.steps, MIN_STEPS + len(data) / ROWS_PER_STEP)) + 1
        width, rng = int(effort**0.5 * case.effort.width) + (effort < 1), case.create_rng("networks")
        regression = self.regression.fit(torch.from_numpy(x), torch.from_numpy(y), row_masks, steps, width, rng)
        model = dataclasses.replace(self, regression=regression, row_folds=row_folds)
        norms = model.compute_residuals(data, mask_rows(sample_evenly(rows), len(data))).norms
        # A low quantile, because most rows may be perturbed.
        scale_factor = float(np.nanquantile(norms, 0.2)) / CALIBRATED_NORM_QUANTILE
        return dataclasses.replace(model, scale_factor=max(1.0, scale_factor))

    def _apply_folds(
        self, function: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]], batch: Batch, source_rows: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        x, y = self.split_batch(self.features, batch)
        y = y[:, self.target_order]
        # A model of a reference scores other data, which may be longer.
        folds = np.zeros(1, int) if self.row_folds is None else self.row_folds.take(source_rows, mode="wrap")
        if folds.min() == folds.max():
            return function(x, y, int(folds[0]))
        groups = [np.flatnonzero(folds == fold) for fold in (0, 1)]
        order = np.argsort(np.concatenate(groups))
        results = [function(x[group], y[group], fold) for fold, group in enumerate(groups)]
        first, second = (torch.cat(parts)[order] for parts in zip(*results, strict=True))
        return first, second


def _assign_folds(data: Transitions, rows: np.ndarray) -> np.ndarray | None:
    """Alternate episodes, or else blocks of rows. Return None if neither divides the row indices `rows` evenly."""
    candidates = [np.arange(len(data)) // FOLD_BLOCK_SIZE % 2]
    if data.in_order and len(data.episodes) >= MIN_FOLD_EPISODES:
        candidates.insert(0, data.episodes.row_episodes % 2)
    return next((folds.astype(np.int8) for folds in candidates if 0.3 < folds[rows].mean() < 0.7), None)
